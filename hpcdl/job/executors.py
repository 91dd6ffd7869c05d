"""Executors in which a lost worker costs only the task that it held."""

import multiprocessing
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import (
    BrokenExecutor,
    CancelledError,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
    wait,
)
from typing import Any, TypeVar

from hpcdl.cluster.processes import ProcessMonitor
from hpcdl.steps.commands import FROZEN, Exit
from hpcdl.steps.job import StepFailed
from hpcdl.steps.retry import MOST_TRIES, RetryBudget
from hpcdl.usercode import follow_python_path

T = TypeVar("T")


class WorkerLost(Exception):
    def __init__(self, exit: Exit) -> None:
        self.exit = exit


class ProcessExecutor(Executor):
    """Worker processes on this node. Each is its own pool, as a ProcessPoolExecutor fails all tasks if one dies."""

    def __init__(self, count: int) -> None:
        # Threads start the workers. After vfork, exec fails if an import sets an environment variable meanwhile.
        subprocess._USE_VFORK = False  # type: ignore[misc]
        self._threads, self._own = ThreadPoolExecutor(count), threading.local()
        self._pools: list[ProcessPoolExecutor] = []
        self._closed = threading.Event()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return self._threads.submit(self._call, fn, args, kwargs)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Kills the workers."""
        self._closed.set()
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in multiprocessing.active_children():
            worker.kill()
        self._threads.shutdown()
        for pool in self._pools:
            pool.shutdown(wait=False)

    def _call(self, fn: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        own, hung = self._own, ""
        if not getattr(own, "pool", None):
            own.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), follow_python_path)
            own.process = None
            self._pools.append(own.pool)
        monitor = None
        try:
            future = own.pool.submit(fn, *args, **kwargs)
            own.process = own.process or next(iter(own.pool._processes.values()))
            monitor = ProcessMonitor(own.process.pid, with_children=False)
            while not wait([future], 0.5).done:
                if self._closed.is_set() or (hung := hung or (FROZEN if monitor.frozen() else "")):
                    own.process.kill()
            return future.result()
        except BrokenExecutor:
            own.pool = None
        if self._closed.is_set():
            raise CancelledError  # `shutdown` has killed it, which is no failure to report
        code = (own.process and own.process.exitcode) or -9
        for_memory = bool(monitor and monitor.ran_out_of_memory(code))
        raise WorkerLost(Exit(code, hung=hung, killed_for_memory=for_memory, unexplained=True))


class RetryingExecutor(Executor):
    """Gives the task of a lost worker to another. `on_loss` is called for each loss, and may raise to end the task."""

    def __init__(self, inner: Executor, on_loss: Callable[[Exit], None]) -> None:
        self._inner, self._on_loss, self._retries = inner, on_loss, RetryBudget()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        outer: Future[T] = Future()
        outer.set_running_or_notify_cancel()

        def start() -> None:
            self._inner.submit(fn, *args, **kwargs).add_done_callback(settle)

        def settle(inner: Future[T]) -> None:
            try:
                outer.set_result(inner.result())
            except WorkerLost as loss:
                # Not in the thread that delivers everyone's results.
                threading.Thread(target=repeat, args=(loss.exit,), daemon=True).start()
            except BaseException as error:
                outer.set_exception(error)

        def repeat(exit: Exit) -> None:
            try:
                if (tries := self._retries.spend(outer, exit)) >= MOST_TRIES:
                    raise StepFailed.of(exit, f"{tries} workers in a row were lost over one task; the last", ours=False)
                self._on_loss(exit)
                start()
            except Exception as error:
                outer.set_exception(error)

        start()
        return outer
