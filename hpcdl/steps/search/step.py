"""A `search` step over a training: what identifies it, and what it needs."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from hpcdl.spec.steps import SearchStep
from hpcdl.spec.train import TrainSpec
from hpcdl.steps.job import Job
from hpcdl.steps.search.results import conclude
from hpcdl.steps.search.study import Study
from hpcdl.steps.search.trainings import TrainingTrials
from hpcdl.steps.search.trial_store import Trial
from hpcdl.steps.train import TrainKind
from hpcdl.steps.trials.kind import OnSlots
from hpcdl.store.hashes import FileHashes


class SearchKind(OnSlots[SearchStep]):
    outside_lineage = (
        *("search.trials", "search.ranks", "search.isolate"),
        *(f"search.{key}" for key in TrainKind.outside_lineage if key != "train.epochs"),
    )
    noun, ranks_key = "trial", "search.ranks"

    @cached_property
    def trainings(self) -> list[TrainSpec]:
        return self.step.search.examples

    @property
    def count(self) -> int:
        return self.step.search.count

    def slot_ranks(self, ranks: int) -> int:
        return self.step.search.ranks

    def inputs(self) -> Iterable[str]:
        for data in dict.fromkeys(train.data for train in self.trainings):
            yield from self.dataset_files(data, self._key("data"))
        for init in dict.fromkeys(train.init for train in self.trainings if train.init):
            yield from self.one_model(init, self._key("init"))

    def extent(self, hashes: FileHashes) -> dict[str, str]:
        return {"search.trials": str(self.count)}

    def perform(self, job: Job) -> tuple[Path, str]:
        spec, study = self.step.search, Study(self.step.search, job, left_out=(".*", "checkpoints"))
        env = self.environment(self.lookup(study.trial_store.out))
        trials = TrainingTrials(study, lambda point: self.ready_to_run(spec.keys_of(point), job), env)
        # The framework loads in the workers while Optuna loads here.
        warm_up = env if all(train.strategy == "sync" for train in self.trainings) else None
        self.train_all(job, trials, isolate=spec.isolate, warm_up=warm_up)
        return study.trial_store.out, conclude(study, self._keys_of)

    def _key(self, name: str) -> str:
        return f"search.{'space' if name in self.step.search.space else 'train'}.{name}"

    def _keys_of(self, best: Trial) -> dict[str, Any]:
        train = TrainSpec.model_validate(self.step.search.keys_of(best.params))
        return train.model_dump(mode="json", by_alias=True) | {"train": train.dump()}
