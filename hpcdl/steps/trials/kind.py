"""The base class of searches and ensembles, which cut their job's ranks into slots."""

import itertools
import sys
from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from hpcdl.errors import HpcdlError
from hpcdl.spec.framework import framework_of
from hpcdl.spec.train import TrainSpec
from hpcdl.spec.validation import problems_with
from hpcdl.steps import groups
from hpcdl.steps.commands import Command
from hpcdl.steps.job import Job
from hpcdl.steps.kind import Demand, S
from hpcdl.steps.train import OnRanks
from hpcdl.steps.trials.executor import TrialExecutor
from hpcdl.steps.trials.slot import SlotContext
from hpcdl.steps.trials.source import TrialSource
from hpcdl.train.task import EXIT_STOPPED, rank_environment


class OnSlots(OnRanks[S]):
    elastic = True
    noun: ClassVar[str]
    ranks_key: ClassVar[str]

    @abstractmethod
    def slot_ranks(self, ranks: int) -> int:
        """The ranks of one slot, in a job with so many `ranks`."""

    @property
    @abstractmethod
    def count(self) -> int:
        """The number of the step's trainings."""

    def demand(self, ranks: int) -> Demand:
        size = self.slot_ranks(ranks)
        if size > ranks:
            raise HpcdlError(
                f"{self.ranks_key} is {size}, but the job has {ranks} rank{'s' * (ranks != 1)}; "
                "ask for more in resources, with nodes or ranks_per_node"
            )
        for train in self.trainings:
            self._check_fit(train, size)
        return replace(super().demand(ranks), slots=min(self.count, ranks // size), slot_ranks=size)

    def ranks_in(self, ranks: int) -> int:
        return ranks if ranks >= self.slot_ranks(ranks) else 0

    def data(self) -> Path | None:
        """The dataset to stage, if all trainings have the same. Otherwise each reads its own in place."""
        names = {train.data for train in self.trainings}
        return self.path(names.pop()) if len(names) == 1 else None

    def ready_to_run(self, keys: dict[str, Any], job: Job) -> TrainSpec:
        """A training with absolute paths and frozen code. Raises HpcdlError if it cannot start."""
        keys = self.with_absolute_paths(keys, ("data", "init"))
        for place, problem in problems_with(TrainSpec, keys).items():
            raise HpcdlError(f"{'.'.join(map(str, ('train', *place)))}: {problem}")
        train = TrainSpec.model_validate(keys, context={"function": self.frozen})
        self._check_fit(train, self.slot_ranks(job.ranks))
        return train

    def train_all(self, job: Job, source: TrialSource, *, isolate: bool, warm_up: dict[str, str] | None = None) -> None:
        """Runs all the source's trainings. With `warm_up`, workers start with those variables before any is known."""
        if source.waiting and (data := self.data()):
            job.stage(data, whole=True)
        attempt, numbers = job.folders.attempt, itertools.count(1)
        attempt.item_logs.mkdir(exist_ok=True)
        first = TrainSpec.model_validate(self.trainings[0].dump(), context={"function": self.frozen})
        argv = [sys.executable, "-P", "-m", "hpcdl.train.search", framework_of(first), first.device]
        while source.waiting:
            job.raise_if_ending()
            job.place(None)  # so that a slot's nodes are close to each other
            defaults = rank_environment(*job.machine_load())
            command = Command(argv, str(attempt.output), {}, defaults, stop_code=EXIT_STOPPED, alone_without_mpi=True)
            with job.launches() as launches:
                context = SlotContext(job, launches, attempt.scratch / "search", command, numbers)
                TrialExecutor(source, context, self.slot_ranks(job.ranks), isolate).work(warm_up)

    def _check_fit(self, train: TrainSpec, ranks: int) -> None:
        try:
            groups.check_fit(train, ranks)
        except HpcdlError as error:
            problem = str(error).partition(";")[0].replace("the job has", f"a {self.noun} has")
            raise HpcdlError(f"{problem}; set the ranks of a {self.noun} with {self.ranks_key}") from None
