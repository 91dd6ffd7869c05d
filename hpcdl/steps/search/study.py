"""The decisions of a search: which trial comes next, which is pruned, which is best, and when to give up."""

import collections
import logging
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from hpcdl.spec.search import BaseSearch
from hpcdl.spec.space import describe_point
from hpcdl.steps.job import Job, StepFailed
from hpcdl.steps.search.halving import cost, goes_on
from hpcdl.steps.search.trial_store import State, Trial, TrialStore

if TYPE_CHECKING:
    from hpcdl.steps.search.sampler import TrialSampler

log = logging.getLogger(__name__)

_EARLY_TRIALS = 5
_STATES: dict[str, State] = {"oom": "oom", "nan": "nan"}


class Study:
    def __init__(self, spec: BaseSearch, job: Job, left_out: Sequence[str] = ()) -> None:
        """`left_out` are patterns of the files that are not kept of a trial."""
        self.spec, self._job = spec, job
        self.trial_store = trial_store = TrialStore(job.folders, spec.count, left_out)
        self.kept = len(trial_store.ended)
        self.waiting = collections.deque(number for number in range(spec.count) if number not in trial_store.ended)
        self.check_early_failures()

    @cached_property
    def _sampler(self) -> "TrialSampler":
        from hpcdl.steps.search.sampler import TrialSampler  # Optuna is too slow to load for the login node's commands

        return TrialSampler(self.spec, self.trial_store.all())

    def trial(self, number: int) -> Trial:
        """The trial that is about to run. Its values are sampled the first time."""
        if number not in self.trial_store.begun:
            self.trial_store.remember(Trial(number, self._sampler.propose(number)))
        return self.trial_store.begun[number]

    def passes(self, trial: Trial, curve: list[float | None]) -> bool:
        """Whether the trial goes on from the rung at which `curve` ends. If not, the caller ends it."""
        value, others = curve[-1], (other for other in self.trial_store.all() if other is not trial)
        trial.curve = curve
        if passes := value is not None and goes_on(self.spec, len(curve), value, others):
            self.trial_store.remember(trial)
        return passes

    def fail(self, trial: Trial, failure: StepFailed, out: Path | None) -> None:
        self.end(trial, _STATES.get(failure.cause, "crashed"), out, str(failure))

    def end(self, trial: Trial, state: State, out: Path | None, message: str = "", value: float | None = None) -> None:
        """Records the end of a trial. `out` holds its files, if it ran. The caller has set its curve and seconds."""
        metric, trial.epochs = self.spec.metric, len(trial.curve)
        after = f" after epoch {trial.epochs}" if trial.epochs else ""
        if state in ("complete", "pruned"):
            if value is not None and math.isfinite(value):
                trial.value = value
            else:
                state, message = "nan", f"{metric} is not finite{after}"
        trial.state, trial.message = state, message
        sampler = self._sampler  # made from the trial store as it was
        self.trial_store.close(trial, out)
        sampler.learn(trial)
        self._job.saved += 1
        how = message.partition("\n")[0] or f"{metric} {trial.value:.4g}{after}"
        log.info("trial %d (%s): %s; %s", trial.trial, describe_point(trial.params), state, how)
        self.check_early_failures()

    def check_early_failures(self) -> None:
        """Raises StepFailed if the first trials have all crashed, as the rest would too."""
        ended, first = self.trial_store.ended, range(min(_EARLY_TRIALS, self.spec.count))
        if all(number in ended for number in first) and all(trial.has_crashed for trial in ended.values()):
            record = self.trial_store.forget_crashed(self._job.folders.number)
            which = "the only trial" if len(first) == 1 else f"the first {len(first)} trials all"
            raise StepFailed(
                f"{which} crashed, so the search stops (they are listed in {record})\n"
                f"with {describe_point(ended[0].params)}, {ended[0].message}",
                "oom" if all(trial.state == "oom" for trial in ended.values()) else "error",
            )

    def best(self) -> Trial | None:
        """The best trial so far. A pruned trial counts only if none got further."""
        scored = [(trial, trial.value) for trial in self.trial_store.ended.values() if trial.value is not None]
        ranked = [
            ((-math.inf if trial.state == "complete" else -trial.epochs, cost(self.spec, value), trial.trial), trial)
            for trial, value in scored
        ]
        return min(ranked)[1] if ranked else None

    def states(self) -> dict[str, int]:
        return dict(sorted(collections.Counter(trial.state for trial in self.trial_store.ended.values()).items()))

    def report(self, running: int) -> None:
        parts = [f"best {self.spec.metric} {best.value:.4g}"] if (best := self.best()) else []
        parts += [f"{count} {state}" for state, count in self.states().items() if state != "complete"]
        self._job.report(", ".join([*parts, f"{running} running"]), len(self.trial_store.ended), self.spec.count)
