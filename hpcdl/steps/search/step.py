"""`search` steps: what identifies one, what it needs, and what it leaves."""

import itertools
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hpcdl.errors import HpcdlError
from hpcdl.spec.framework import framework_of
from hpcdl.spec.space import describe_point
from hpcdl.spec.steps import SearchStep
from hpcdl.spec.train import TrainSpec
from hpcdl.spec.validation import problems_with
from hpcdl.steps import groups
from hpcdl.steps.commands import Command
from hpcdl.steps.job import Job, StepFailed
from hpcdl.steps.kind import Demand
from hpcdl.steps.search.slot import SlotContext
from hpcdl.steps.search.study import Study
from hpcdl.steps.search.trial_executor import TrialExecutor
from hpcdl.steps.search.trial_store import TRIALS_FILE, Trial
from hpcdl.steps.train import OnRanks, TrainKind
from hpcdl.store.atomic import point_link, write_record
from hpcdl.store.hashes import FileHashes
from hpcdl.train.task import EXIT_STOPPED, rank_environment


class SearchKind(OnRanks[SearchStep]):
    outside_lineage = (
        *("search.trials", "search.ranks", "search.isolate"),
        *(f"search.{key}" for key in TrainKind.outside_lineage if key != "train.epochs"),
    )
    elastic = True

    def demand(self, ranks: int) -> Demand:
        spec = self.step.search
        if spec.ranks > ranks:
            raise HpcdlError(
                f"search.ranks is {spec.ranks}, but the job has {ranks} rank{'s' * (ranks != 1)}; "
                "ask for more in resources, with nodes or ranks_per_node"
            )
        for train in spec.examples:
            self._check_fit(train)
        return super().demand(ranks)

    def ranks_in(self, ranks: int) -> int:
        return ranks if ranks >= self.step.search.ranks else 0

    def inputs(self) -> Iterable[str]:
        examples = self.step.search.examples
        for data in dict.fromkeys(train.data for train in examples):
            yield from self.dataset_files(data, self._key("data"))
        for init in dict.fromkeys(train.init for train in examples if train.init):
            yield from self.existing(init, self._key("init"))

    def data(self) -> Path | None:
        """Trials with different datasets read them where they are."""
        names = {train.data for train in self.step.search.examples}
        return self.path(names.pop()) if len(names) == 1 else None

    def extent(self, hashes: FileHashes) -> dict[str, str]:
        return {"search.trials": str(self.step.search.count)}

    def perform(self, job: Job) -> tuple[Path, str]:
        study, attempt = Study(self.step.search, job), job.folders.attempt
        if study.waiting and (data := self.data()):
            job.stage(data, whole=True)
        attempt.item_logs.mkdir(exist_ok=True)
        folder, numbers = attempt.scratch / "search", itertools.count(1)
        first = self.with_frozen_code().search.train
        argv = [sys.executable, "-P", "-m", "hpcdl.train.search", framework_of(first), first.device]
        while study.waiting:
            job.check()
            job.place(None)  # so that a slot's nodes are close to each other
            env, defaults = self.environment(self.lookup(study.trial_store.out)), rank_environment(*job.crowding())
            command = Command(argv, str(attempt.output), env, defaults, stop_code=EXIT_STOPPED, alone_without_mpi=True)
            with job.launches() as launches:
                TrialExecutor(study, SlotContext(job, launches, folder, command, numbers), self._train_of).work()
        return study.trial_store.out, self._conclude(study)

    def _check_fit(self, train: TrainSpec) -> None:
        try:
            groups.check_fit(train, self.step.search.ranks)
        except HpcdlError as error:
            problem = str(error).partition(";")[0].replace("the job has", "a trial has")
            raise HpcdlError(f"{problem}; set the ranks of a trial with search.ranks") from None

    def _key(self, name: str) -> str:
        return f"search.{'space' if name in self.step.search.space else 'train'}.{name}"

    def _train_of(self, trial: Trial) -> TrainSpec:
        keys = self.step.search.keys_of(trial.params)
        keys |= {key: str(self.path(keys[key])) for key in ("data", "init") if keys.get(key)}
        for place, problem in problems_with(TrainSpec, keys).items():
            raise HpcdlError(f"{'.'.join(map(str, ('train', *place)))}: {problem}")
        train = TrainSpec.model_validate(keys, context={"function": self.frozen})
        self._check_fit(train)
        return train

    def _conclude(self, study: Study) -> str:
        spec, out, best = study.spec, study.trial_store.out, study.best()
        states = ", ".join(f"{count} {state}" for state, count in study.states().items())
        if best is None:
            first = study.trial_store.ended[0]
            raise StepFailed(
                f"no trial gave a finite {spec.metric} ({states}; see {out / TRIALS_FILE})\n"
                f"with {describe_point(first.params)}, {first.message}",
                final=True,
            )
        train = TrainSpec.model_validate(spec.keys_of(best.params))
        warnings = [] if best.state == "complete" else ["no trial trained to its end, so the best is a pruned one"]
        own = {"trial": best.trial, "value": best.value, "params": best.params, "train": train.dump()}
        results: dict[str, Any] = {
            "best": train.model_dump(mode="json", by_alias=True) | own,
            "metric": spec.metric,
            "goal": spec.goal or "min",
            "space": {key: axis.dump() for key, axis in spec.space.items()},
            "rungs": spec.rungs,
            "trials": spec.count,
            "states": study.states(),
            "epochs": sum(trial.epochs for trial in study.trial_store.ended.values()),
        }
        point_link(out / "best", out / "trials" / best.name)
        write_record(out / "results.json", results | ({"warnings": warnings} if warnings else {}))
        kept = f"; {study.kept} from before" if study.kept else ""
        summary = f"best {spec.metric} {best.value:.4g} with {describe_point(best.params)} ({states}{kept})"
        return "; warning: ".join([summary, *warnings])
