"""Ways to run many commands, or Python functions, side by side in one job."""

import math
import os
import queue
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace

from hpcdl.job.binding import Binding
from hpcdl.job.launcher import Launcher
from hpcdl.job.process import run_process
from hpcdl.job.slots import Slot, cut_slots, processes_per_machine
from hpcdl.job.software_worker import InSoftware
from hpcdl.job.stop_signal import StopSignal
from hpcdl.job.workers import Processes, Repeating, WorkerLost
from hpcdl.steps.commands import Command, Exit, Shape
from hpcdl.steps.job import CommandPool

_GUARD = 'read group && ! read more && kill -s KILL -- "-$group"'


@dataclass
class _Pool:
    size: int
    start: Callable[[Command], Future[Exit]]

    def submit(self, command: Command) -> Future[Exit]:
        return self.start(command)


@contextmanager
def command_pool(launcher: Launcher, shape: Shape, count: int, launcher_name: str | None) -> Iterator[CommandPool]:
    if shape.ranks or count == 1 or all(map(launcher.is_here, launcher.resources.nodes)):
        with _slot_pool(launcher, shape, count, launcher_name) as pool:
            yield pool
        return
    from hpcdl.job.across_nodes import executor_across_nodes

    nodes = len(launcher.resources.nodes)
    workers = min(processes_per_machine(launcher.resources, shape), math.ceil(count / nodes))
    binding = launcher.resources.binding(0, workers, shape)
    stop_signal = launcher.stop_signal.for_many(workers * nodes)
    with executor_across_nodes(launcher, workers, {}) as executor:

        def start(command: Command) -> Future[Exit]:
            return _exit_of(
                executor.submit(_run_in_worker, launcher.in_software(command), binding, stop_signal), launcher
            )

        yield _Pool(workers * nodes, start)


@contextmanager
def _slot_pool(launcher: Launcher, shape: Shape, count: int, launcher_name: str | None) -> Iterator[CommandPool]:
    if shape.ranks:
        count = min(count, launcher.site.max_launches or count)
    slots = cut_slots(launcher.resources, shape, count)
    free: queue.SimpleQueue[Slot] = queue.SimpleQueue()
    for slot in slots:
        free.put(slot)
    abandoned, lock = threading.Event(), threading.Lock()

    def is_whole(slot: Slot) -> bool:
        return launcher.health.lost.isdisjoint(node for node, _, _ in slot.bindings)

    def take() -> Slot:
        """A slot with a lost node is dropped. When none is left, the surviving nodes are cut anew."""
        nonlocal slots
        with lock:
            while True:
                if not any(map(is_whole, slots)):
                    nodes = [node for node in launcher.resources.nodes if node not in launcher.health.lost]
                    slots = cut_slots(replace(launcher.resources, nodes=nodes), shape, count)
                    for slot in slots:
                        free.put(slot)
                if is_whole(slot := free.get()):
                    return slot

    def run(command: Command) -> Exit:
        slot = take()
        if abandoned.is_set():
            free.put(slot)
            return Exit(-signal.SIGTERM)
        try:
            return launcher.run(command, slot, shape, launcher_name, abandoned.is_set)
        finally:
            free.put(slot)

    with ThreadPoolExecutor(len(slots)) as threads:
        try:
            yield _Pool(len(slots), lambda command: threads.submit(run, command))
        finally:
            abandoned.set()


def _exit_of(task: Future[Exit], launcher: Launcher) -> Future[Exit]:
    """A lost worker is one more way for a command to end."""
    ended: Future[Exit] = Future()

    def settle(task: Future[Exit]) -> None:
        try:
            ended.set_result(launcher.without_secrets(task.result()))
        except WorkerLost as loss:
            ended.set_result(loss.exit)
        except Exception as error:
            ended.set_exception(error)

    task.add_done_callback(settle)
    return ended


def _run_in_worker(command: Command, binding: Binding, stop_signal: StopSignal) -> Exit:
    environ = {**command.defaults, **os.environ, **command.env}
    environ = replace(binding, index=int(os.environ["PARSL_WORKER_RANK"])).apply(environ)
    # Should this worker die, its command must not work on beside the one that takes its place.
    with subprocess.Popen(["/bin/sh", "-c", _GUARD], stdin=subprocess.PIPE, bufsize=0, start_new_session=True) as guard:

        def tell(line: object) -> None:
            assert guard.stdin
            guard.stdin.write(f"{line}\n".encode())

        try:
            exit = run_process(command, environ, os.getcwd(), stop_signal, started=tell)
        finally:
            guard.kill()
    return replace(exit, node=environ.get("HPCDL_NODE"))


@contextmanager
def function_pool(
    launcher: Launcher, env: Mapping[str, str], on_loss: Callable[[Exit], None] = lambda exit: None
) -> Iterator[tuple[Executor, int]]:
    cores, nodes = launcher.resources.cores, launcher.resources.nodes
    env = {**env, **Binding(threads=1).thread_environment({**launcher.process_context.environ, **env})}

    def wrapped(workers: Executor) -> Executor:
        return Repeating(InSoftware(workers, launcher.software) if launcher.software else workers, on_loss)

    if all(map(launcher.is_here, nodes)):
        with _process_pool(launcher, env) as executor:
            yield wrapped(executor), cores
        return
    from hpcdl.job.across_nodes import executor_across_nodes

    with executor_across_nodes(launcher, cores, env) as executor:
        yield wrapped(executor), cores * len(nodes)


@contextmanager
def _process_pool(launcher: Launcher, env: Mapping[str, str]) -> Iterator[Executor]:
    own = dict(os.environ)
    os.environ.update({**launcher.process_context.environ, **env})  # workers are spawned on demand, and inherit it
    executor, closed = Processes(launcher.resources.cores), threading.Event()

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
