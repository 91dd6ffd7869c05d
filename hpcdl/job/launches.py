"""Commands that run beside each other on parts of a job, each of which can end alone."""

import bisect
import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from concurrent.futures import wait

from hpcdl.job.launcher import Launcher
from hpcdl.job.slots import Slot, cut_slots
from hpcdl.job.standby import Standbys
from hpcdl.job.worker_group import ENDING_TIME, WorkerGroup, WorkerSpec
from hpcdl.steps.commands import Command, Shape

_ENDING_TIME_PER_GROUP = 0.02


def end_all(groups: Iterable[WorkerGroup]) -> None:
    """Ends these groups. One that takes too long is not waited for, so that the step's own failure gets reported."""
    running = [group for group in groups if not group.future.done()]
    for group in running:
        group.abandon()
    wait([group.future for group in running], ENDING_TIME + _ENDING_TIME_PER_GROUP * len(running))


class JobLaunches:
    """Implements `steps.job.Launches`. Leaving the block ends whatever still runs."""

    def __init__(self, launcher: Launcher, standbys: Standbys, ranks: int, launcher_name: str | None) -> None:
        self._launcher, self._standbys, self._launcher_name = launcher, standbys, launcher_name
        self._bindings = list(cut_slots(launcher.resources, Shape(ranks), 1)[0].bindings)
        self._firsts = list(itertools.accumulate((processes for _, processes, _ in self._bindings), initial=0))
        self._numbers = itertools.count()
        self._started: list[WorkerGroup] = []
        self.move({})

    def __enter__(self) -> "JobLaunches":
        self._launcher.start_agents(self._launcher.resources.nodes)  # each group finds out if its own are lacking
        return self

    def __exit__(self, *_: object) -> None:
        end_all(self._started)

    def start(self, command: Command, ranks: range) -> WorkerGroup:
        bindings = []
        for index in range(bisect.bisect(self._firsts, ranks.start) - 1, bisect.bisect_left(self._firsts, ranks.stop)):
            (node, processes, binding), first = self._bindings[index], self._firsts[index]
            shared = range(max(first, ranks.start), min(first + processes, ranks.stop))
            own = binding and dataclasses.replace(binding, index=binding.index + shared.start - first)
            bindings.append((node, len(shared), own))
        return self._start(command, Slot(next(self._numbers), bindings), as_ranks=True)

    def start_helper(self, command: Command, node: str) -> WorkerGroup:
        return self._start(command, Slot(next(self._numbers), [(node, 1, None)]), as_ranks=False)

    def move(self, spares: Mapping[str, str]) -> None:
        self._bindings = [(spares.get(node, node), processes, binding) for node, processes, binding in self._bindings]
        self.node_of_rank = [node for node, processes, _ in self._bindings for _ in range(processes)]

    def _start(self, command: Command, slot: Slot, as_ranks: bool) -> WorkerGroup:
        spec = WorkerSpec(self._launcher.in_software(command), slot, as_ranks, self._launcher_name)
        self._started.append(self._standbys.start(spec))
        return self._started[-1]
