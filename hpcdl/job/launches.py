"""Commands that run beside each other on parts of a job, each of which can end alone."""

import dataclasses
import itertools
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait

from hpcdl.job.launcher import Launcher
from hpcdl.job.slots import Slot, cut_slots
from hpcdl.steps.commands import Command, Exit, GiveUp, Shape

_ENDING_TIME = 60.0
_ENDING_TIME_PER_RANK = 0.02


class RunningCommand:
    """Implements `steps.job.Running`."""

    def __init__(self, work: Callable[[GiveUp], Exit]) -> None:
        self._abandoned: bool | str = False
        self._future: Future[Exit] = Future()
        threading.Thread(target=self._run, args=(work,), daemon=True).start()

    def _run(self, work: Callable[[GiveUp], Exit]) -> None:
        try:
            self._future.set_result(work(lambda: self._abandoned))
        except Exception as error:
            self._future.set_exception(error)

    def exit(self, patience: float = 0) -> Exit | None:
        return self._future.result() if wait([self._future], patience).done else None

    @property
    def has_ended(self) -> bool:
        return self._future.done()

    def abandon(self, hung: str = "") -> None:
        self._abandoned = self._abandoned or hung or True

    def wait(self, seconds: float = _ENDING_TIME) -> None:
        wait([self._future], seconds)


class JobLaunches:
    """Implements `steps.job.Launches`. Leaving the block ends whatever still runs."""

    def __init__(self, launcher: Launcher, ranks: int, launcher_name: str | None) -> None:
        self._launcher, self._launcher_name = launcher, launcher_name
        self._whole = cut_slots(launcher.resources, Shape(ranks), 1)[0]
        self._numbers = itertools.count()
        self._started: list[RunningCommand] = []
        self.node_of_rank = [node for node, processes, _ in self._whole.bindings for _ in range(processes)]

    def __enter__(self) -> "JobLaunches":
        return self

    def __exit__(self, *_: object) -> None:
        for running in self._started:
            running.abandon()
        # One that is slower still is left to end by itself, so that the step's own failure is what gets reported.
        deadline = time.monotonic() + _ENDING_TIME + _ENDING_TIME_PER_RANK * len(self.node_of_rank)
        for running in self._started:
            running.wait(max(0.0, deadline - time.monotonic()))

    def start(self, command: Command, ranks: range) -> RunningCommand:
        bindings, first = [], 0
        for node, processes, binding in self._whole.bindings:
            if binding and (shared := range(max(first, ranks.start), min(first + processes, ranks.stop))):
                bindings.append(
                    (node, len(shared), dataclasses.replace(binding, index=binding.index + shared.start - first))
                )
            first += processes
        slot, command = Slot(next(self._numbers), bindings), self._launcher.in_software(command)
        return self._begin(lambda give_up: self._launcher.run_ranks(command, slot, self._launcher_name, give_up))

    def start_beside(self, command: Command, node: str) -> RunningCommand:
        slot, command = Slot(next(self._numbers), [(node, 1, None)]), self._launcher.in_software(command)
        return self._begin(lambda give_up: self._launcher.run_plain(command, slot, give_up))

    def move(self, spares: Mapping[str, str]) -> None:
        bindings = [(spares.get(node, node), processes, binding) for node, processes, binding in self._whole.bindings]
        self._whole = dataclasses.replace(self._whole, bindings=bindings)
        self.node_of_rank = [spares.get(node, node) for node in self.node_of_rank]

    def _begin(self, work: Callable[[GiveUp], Exit]) -> RunningCommand:
        self._started = [*(running for running in self._started if not running.has_ended), RunningCommand(work)]
        return self._started[-1]
