"""Parsl's executor, with one pool of workers on each of the job's nodes."""

import collections
import logging
import shlex
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from parsl.executors import HighThroughputExecutor
from parsl.providers import LocalProvider

from hpcdl.errors import HpcdlError
from hpcdl.job.executors import WorkerLost
from hpcdl.job.launcher import Launcher
from hpcdl.job.launches import end_all
from hpcdl.job.slots import Slot
from hpcdl.job.worker_group import WorkerGroup, WorkerSpec
from hpcdl.steps.commands import Command, Exit
from hpcdl.steps.job import StepFailed
from hpcdl.steps.retry import MOST_TRIES, RetryBudget
from hpcdl.store.address import own_address

log = logging.getLogger(__name__)

T = TypeVar("T")

_START_TIME = 300.0
_LONGEST_SILENCE = 60
_PARSL = "parsl.executors.high_throughput"


class _Adapter(Executor):
    def __init__(self, parsl: Any, launcher: Launcher) -> None:
        self.parsl, self.launcher, self.nodes = parsl, launcher, launcher.resources.nodes

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def settle(task: Future[T]) -> None:
            if (error := task.exception()) is None:
                future.set_result(task.result())
            elif type(error).__name__ in ("ManagerLost", "WorkerLost"):
                # Asking the nodes takes too long for Parsl's result thread.
                threading.Thread(target=blame, args=(error,), daemon=True).start()
            else:
                future.set_exception(error)

        def blame(error: BaseException) -> None:
            exit = Exit(-signal.SIGKILL, unexplained=True, node=getattr(error, "hostname", None))
            try:
                if type(error).__name__ == "ManagerLost":
                    nodes = [node for node in self.nodes if _short(node) == _short(exit.node or "")]
                    exit = replace(exit, lost=self.launcher.lost_among(nodes or self.nodes))
            finally:
                future.set_exception(WorkerLost(exit))

        self.parsl.submit(fn, {}, *args, **kwargs).add_done_callback(settle)
        return future


def _short(host: str) -> str:
    return host.partition(".")[0]


@contextmanager
def executor_across_nodes(launcher: Launcher, workers: int, env: Mapping[str, str]) -> Iterator[Executor]:
    """Starts Parsl's executor on the job's nodes.

    The nodes' agents start its pools. There is no DataFlowKernel, and so no usage tracking.
    """
    worker_logs = f"{tempfile.gettempdir()}/hpcdl-workers-{launcher.job}"
    launcher.leftovers.append(worker_logs)
    silence = int(min(launcher.site.heartbeat_timeout, _LONGEST_SILENCE))
    parsl = HighThroughputExecutor(
        label="workers",
        provider=LocalProvider(init_blocks=0),
        interchange_launch_cmd=[sys.executable, "-P", "-m", f"{_PARSL}.interchange"],
        address=own_address(launcher.site.address_interface),
        encrypted=True,
        max_workers_per_node=workers,
        cores_per_worker=1e-6,
        heartbeat_period=max(1, silence // 6),
        heartbeat_threshold=silence,
        worker_logdir_root=worker_logs,
    )
    parsl.run_dir = str(launcher.scratch)
    parsl.start()
    closing = threading.Event()
    keeper = threading.Thread(target=_keep_pools, args=(launcher, parsl, env, closing), daemon=True)
    keeper.start()
    try:
        _await_first_pool(parsl)
        yield _Adapter(parsl, launcher)
    except Exception as error:
        raise _explain(error) from error.__cause__
    finally:
        closing.set()
        keeper.join(60)
        parsl.shutdown()


def _keep_pools(launcher: Launcher, parsl: Any, env: Mapping[str, str], closing: threading.Event) -> None:
    """Starts a pool on each node, and another in the place of one that ends."""
    line = parsl.launch_cmd
    for folder in (str(parsl.cert_dir), parsl.worker_logdir):
        line = line.replace(folder, shlex.quote(folder))
    arguments = [word.replace("{block_id}", "0") for word in shlex.split(line)[1:]]
    argv = [sys.executable, "-P", "-m", f"{_PARSL}.process_worker_pool", *arguments]
    # Parsl replaces a worker that is killed, so only a frozen one is.
    command = Command(argv, str(launcher.scratch / "workers.log"), env, if_frozen="kill")
    pools: dict[str, tuple[WorkerGroup, float]] = {}
    retries, lasted = RetryBudget(), collections.Counter[str]()
    problem: Exception = StepFailed("no pool of workers is left", "node_failure")

    def start(node: str) -> None:
        pools[node] = launcher.start(WorkerSpec(command, Slot(0, [(node, 1, None)]), False)), time.monotonic()

    try:
        launcher.start_agents(launcher.resources.nodes)
        for node in launcher.resources.nodes:
            start(node)
        while pools and not closing.wait(0.2):
            for node, (pool, started) in list(pools.items()):
                if exit := pool.exit():
                    del pools[node]
                    problem = StepFailed(exit.describe(f"the pool of workers on {node}"), "node_failure")
                    lasted[node] += time.monotonic() - started > _START_TIME
                    has_tries = not exit.lost and retries.spend(node, exit, (lasted[node],)) < MOST_TRIES
                    if has_tries and not launcher.stop_signal.ending.is_set():
                        log.warning("%s; starting another", str(problem).partition("\n")[0])
                        start(node)
    except (HpcdlError, OSError) as error:
        problem = error
    if not closing.is_set():
        parsl.set_bad_state_and_fail_all(problem)
    end_all(pool for pool, _ in pools.values())


def _await_first_pool(parsl: Any) -> None:
    end_by = time.monotonic() + _START_TIME
    while not parsl.connected_managers():
        if parsl.bad_state_is_set:
            raise parsl.executor_exception
        if time.monotonic() > end_by:
            raise StepFailed(
                f"no worker reached {parsl.address} within {_START_TIME:.0f} s; "
                "name the nodes' network as address_interface in the site file"
            )
        time.sleep(0.2)


def _explain(error: Exception) -> Exception:
    """The HpcdlError that Parsl has wrapped in one of its own, if there is one."""
    for cause in (error, error.__cause__):
        if isinstance(inner := getattr(cause, "exception", None), HpcdlError):
            return inner
    return error
