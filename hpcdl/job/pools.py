"""Ways to run many commands, or Python functions, side by side in one job."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from dataclasses import replace

from hpcdl.job.binding import Binding
from hpcdl.job.executors import ProcessExecutor, RetryingExecutor
from hpcdl.job.launcher import Launcher
from hpcdl.job.launches import end_all
from hpcdl.job.slots import Slot, cut_slots
from hpcdl.job.software_worker import SoftwareExecutor
from hpcdl.job.worker_group import WorkerGroup, WorkerSpec
from hpcdl.steps.commands import Command, Exit, Shape


class SlotPool:
    """Implements `steps.job.CommandPool`. Leaving the block ends whatever still runs."""

    def __init__(self, launcher: Launcher, shape: Shape, count: int, launcher_name: str | None) -> None:
        self._launcher, self._shape, self._launcher_name = launcher, shape, launcher_name
        self._count = min(count, launcher.site.max_launches or count) if shape.ranks else count
        self._slots = cut_slots(launcher.resources, shape, self._count)
        self._free = deque(self._slots)
        self._lost: frozenset[str] = frozenset()
        self._running: dict[Future[Exit], WorkerGroup] = {}

    def __enter__(self) -> "SlotPool":
        nodes = {node for slot in self._slots for node, _, _ in slot.bindings}
        if not all(map(self._launcher.is_here, nodes)):
            self._launcher.start_agents(nodes)  # each command finds out if its own are lacking
        return self

    def __exit__(self, *_: object) -> None:
        end_all(self._running.copy().values())

    @property
    def size(self) -> int:
        """The number of slots. One with a lost node is dropped, and when none is left the other nodes are cut anew."""
        launcher = self._launcher
        if self._lost != launcher.health.lost:
            self._lost = launcher.health.lost
            self._slots = list(filter(self._is_whole, self._slots))
            if not self._slots and (nodes := [node for node in launcher.resources.nodes if node not in self._lost]):
                self._slots = cut_slots(replace(launcher.resources, nodes=nodes), self._shape, self._count)
                self._free.extend(self._slots)
        return max(len(self._slots), 1)

    def submit(self, command: Command) -> Future[Exit]:
        while not self._is_whole(slot := self._free.popleft()) and self._slots:
            pass
        command = self._launcher.in_software(replace(command, own_log=not self._shape.ranks))
        group = self._launcher.start(WorkerSpec(command, slot, bool(self._shape.ranks), self._launcher_name))
        ended: Future[Exit] = Future()
        self._running[ended] = group

        def free(done: Future[Exit]) -> None:
            del self._running[ended]
            self._free.append(slot)
            if error := done.exception():
                ended.set_exception(error)
            else:
                ended.set_result(done.result())

        group.future.add_done_callback(free)
        return ended

    def abandon(self, submitted: Future[Exit]) -> None:
        if group := self._running.get(submitted):
            group.abandon()

    def _is_whole(self, slot: Slot) -> bool:
        return self._lost.isdisjoint(node for node, _, _ in slot.bindings)


@contextmanager
def function_pool(
    launcher: Launcher, env: Mapping[str, str], on_loss: Callable[[Exit], None] = lambda exit: None
) -> Iterator[tuple[Executor, int]]:
    """An executor with a worker for each core of the job, and the number of workers."""
    cores, nodes = launcher.resources.cores, launcher.resources.nodes
    env = {**env, **Binding(threads=1).thread_environment({**launcher.process_context.environ, **env})}

    def wrapped(workers: Executor) -> Executor:
        return RetryingExecutor(SoftwareExecutor(workers, launcher.software) if launcher.software else workers, on_loss)

    if all(map(launcher.is_here, nodes)):
        with _process_pool(launcher, env) as executor:
            yield wrapped(executor), cores
        return
    from hpcdl.job.parsl_executor import executor_across_nodes

    with executor_across_nodes(launcher, cores, env) as executor:
        yield wrapped(executor), cores * len(nodes)


@contextmanager
def _process_pool(launcher: Launcher, env: Mapping[str, str]) -> Iterator[Executor]:
    own = dict(os.environ)
    os.environ.update({**launcher.process_context.environ, **env})  # workers are spawned on demand, and inherit it
    executor, closed = ProcessExecutor(launcher.resources.cores), threading.Event()

    def end_workers() -> None:
        while not (closed.wait(0.1) or launcher.stop_signal.ending.is_set()):
            pass
        executor.shutdown()

    ender = threading.Thread(target=end_workers, daemon=True)
    ender.start()
    try:
        yield executor
    finally:
        closed.set()
        ender.join()
        os.environ.clear()
        os.environ.update(own)
