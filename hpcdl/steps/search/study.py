"""The decisions of a search: which trial comes next, which goes on, and when all is in vain."""

import collections
import json
import logging
import math
import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcdl.spec.search import SearchSpec
from hpcdl.spec.space import describe_point
from hpcdl.steps.job import Job, StepFailed
from hpcdl.steps.search.halving import cost, goes_on
from hpcdl.steps.search.trial_store import State, Trial, TrialStore
from hpcdl.store.atomic import read_record

if TYPE_CHECKING:
    from hpcdl.steps.search.sampler import TrialSampler

log = logging.getLogger(__name__)

_HOPELESS = 5


class Study:
    def __init__(self, spec: SearchSpec, job: Job) -> None:
        self.spec, self._job = spec, job
        self.trial_store = trial_store = TrialStore(job.folders, spec.count)
        self.kept = len(trial_store.ended)
        self.waiting = collections.deque(number for number in range(spec.count) if number not in trial_store.ended)
        self.check_early_failures()

    @cached_property
    def _sampler(self) -> "TrialSampler":
        from hpcdl.steps.search.sampler import TrialSampler  # Optuna is too slow to load for the login node's commands

        return TrialSampler(self.spec, self.trial_store.all())

    def next_trial(self) -> Trial:
        number = self.waiting.popleft()
        if number not in self.trial_store.begun:
            self.trial_store.remember(Trial(number, self._sampler.propose(number)))
        return self.trial_store.begun[number]

    def judge(self, trial: Trial, curve: list[float | None], out: Path) -> bool:
        """Whether the trial goes on from the rung at which `curve` ends. If not, it has ended."""
        value, others = curve[-1], (other for other in self.trial_store.all() if other is not trial)
        passes = value is not None and goes_on(self.spec, len(curve), value, others)
        trial.curve = curve
        if passes:
            self.trial_store.remember(trial)
        else:
            self.end(trial, "pruned", out)
        return passes

    def end(self, trial: Trial, state: State, out: Path | None, message: str = "") -> None:
        """`out` holds what its last run wrote, if it had one."""
        history, metric = _history(out) if out else [], self.spec.metric
        trial.curve = max([line.get(metric) for line in history], trial.curve, key=len)
        trial.epochs, trial.seconds = len(trial.curve), round(sum(line["seconds"] for line in history), 3)
        if state in ("complete", "pruned"):
            # Under early_stopping a trial's model is that of its best epoch, and so is its value.
            results = read_record(out / "results.json") if out and state == "complete" else None
            last = results.get(metric) if results else trial.curve[-1]
            if last is not None and math.isfinite(last):
                trial.value = last
            else:
                state, message = "nan", f"{metric} is not finite after epoch {trial.epochs}"
        trial.state, trial.message = state, message
        sampler = self._sampler  # made from the trial store as it was
        self.trial_store.close(trial, out)
        sampler.learn(trial)
        self._job.saved += 1
        how = message.partition("\n")[0] or f"{metric} {trial.value:.4g} after epoch {trial.epochs}"
        log.info("trial %d (%s): %s; %s", trial.trial, describe_point(trial.params), state, how)
        self.check_early_failures()

    def check_early_failures(self) -> None:
        ended, first = self.trial_store.ended, range(min(_HOPELESS, self.spec.count))
        if all(number in ended for number in first) and all(trial.has_crashed for trial in ended.values()):
            record = self.trial_store.set_aside(self._job.folders.number)
            which = "the only trial" if len(first) == 1 else f"the first {len(first)} trials all"
            raise StepFailed(
                f"{which} crashed, so the search stops (they are listed in {record})\n"
                f"with {describe_point(ended[0].params)}, {ended[0].message}",
                "oom" if all(trial.state == "oom" for trial in ended.values()) else "error",
            )

    def best(self) -> Trial | None:
        """One that was stopped early counts only if none got further."""
        scored = [(trial, trial.value) for trial in self.trial_store.ended.values() if trial.value is not None]
        ranked = [
            ((-math.inf if trial.state == "complete" else -trial.epochs, cost(self.spec, value), trial.trial), trial)
            for trial, value in scored
        ]
        return min(ranked)[1] if ranked else None

    def states(self) -> dict[str, int]:
        return dict(sorted(collections.Counter(trial.state for trial in self.trial_store.ended.values()).items()))


def _history(out: Path) -> list[dict[str, Any]]:
    """The whole lines of metrics.jsonl."""
    if "metrics.jsonl" not in os.listdir(out):  # listing makes a network file system drop what it has cached
        return []
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().split("\n")[:-1]]
