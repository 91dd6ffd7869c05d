"""A `search` step over a command: what identifies it, and what it needs."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hpcdl.spec.references import REFERENCE, BadReference, descend
from hpcdl.spec.scalars import as_text
from hpcdl.spec.space import Point
from hpcdl.spec.steps import CommandSearchStep
from hpcdl.steps.command_kind import CommandKind
from hpcdl.steps.job import Job
from hpcdl.steps.kind import Demand
from hpcdl.steps.search.command_files import read_results
from hpcdl.steps.search.command_trials import CommandTrials
from hpcdl.steps.search.results import conclude
from hpcdl.steps.search.study import Study
from hpcdl.steps.search.trial_store import Trial
from hpcdl.store.hashes import FileHashes
from hpcdl.store.json_files import BadOutput


class CommandSearchKind(CommandKind[CommandSearchStep]):
    outside_lineage = ("search.trials", "cores", "gpus", "gpu_binding", "timeout")
    elastic = True

    def extent(self, hashes: FileHashes) -> dict[str, str]:
        return {"search.trials": str(self.step.search.count)}

    def demand(self, ranks: int) -> Demand:
        one = super().demand(ranks)
        return replace(one, max_cores=one.min_cores * self.step.search.count)

    @cached_property
    def words(self) -> list[str]:
        """The command's words with each choice of the space filled in, since a choice may name a script."""
        points = self.step.search.examples
        return list(dict.fromkeys(_with_point(word, point) for word in super().words for point in points))

    def perform(self, job: Job) -> tuple[Path, str]:
        spec, study = self.step.search, Study(self.step.search, job)
        if study.waiting:
            self.stage(job)
            job.enter_phase("working")
            with job.pool(self.shape(job.ranks), len(study.waiting)) as pool:
                CommandTrials(self, job, study, pool).work()

        def results_of(best: Trial) -> dict[str, Any]:
            try:
                return {"results": read_results(study.trial_store.out / "trials" / best.name)}
            except BadOutput:  # it was pruned as it wrote them
                return {"results": {}}

        has_curves = any(trial.curve for trial in study.trial_store.ended.values())
        warning = f"no trial wrote {spec.metric} to metrics.jsonl, so none could be stopped early"
        return study.trial_store.out, conclude(study, results_of, [warning] if spec.rungs and not has_curves else [])


def _with_point(word: str, point: Point) -> str:
    def value(found: re.Match[str]) -> str:
        with suppress(BadReference):  # as in a comment
            return as_text(descend(point, found[1], 1)) if found[1].startswith("trial.") else found[0]
        return found[0]

    return REFERENCE.sub(value, word)
