"""`search` steps: what identifies one, what it needs, and what it leaves."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

from hpcdl.spec.space import describe_point
from hpcdl.spec.steps import SearchStep
from hpcdl.spec.train import TrainSpec
from hpcdl.steps.job import Job, StepFailed
from hpcdl.steps.search.study import Study
from hpcdl.steps.search.trainings import TrainingTrials
from hpcdl.steps.search.trial_store import TRIALS_FILE
from hpcdl.steps.train import TrainKind
from hpcdl.steps.trials.kind import OnSlots
from hpcdl.store.atomic import point_link, write_record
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
        spec, study = self.step.search, Study(self.step.search, job)
        env = self.environment(self.lookup(study.trial_store.out))
        trials = TrainingTrials(study, lambda point: self.ready_to_run(spec.keys_of(point), job), env)
        # The framework loads in the workers while Optuna loads here.
        warm_up = env if all(train.strategy == "sync" for train in self.trainings) else None
        self.train_all(job, trials, isolate=spec.isolate, warm_up=warm_up)
        return study.trial_store.out, self._conclude(study)

    def _key(self, name: str) -> str:
        return f"search.{'space' if name in self.step.search.space else 'train'}.{name}"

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
