"""How the repeats of a run stand, and each round's results. It only reads."""

import re
import statistics
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from hpcdl.spec.references import in_round
from hpcdl.store.flatten import flatten
from hpcdl.store.json_files import RESULTS_FILE, read_json
from hpcdl.store.records import SETTLED, PlannedRepeat

if TYPE_CHECKING:
    from hpcdl.engine.status import RunView

_TRAINING_KEYS = r"loss|val_.*"
_SHOWN = {
    "convert": r"samples\..*",
    "train": _TRAINING_KEYS,
    "script": _TRAINING_KEYS,
    "ensemble": _TRAINING_KEYS,
    "predict": r"errors\..*",
    "scale": r"recommended\..*",
    "search": r"best\.value",
    "command search": r"best\.value",
}
"""For each kind of step, the keys of results.json that are shown by round. Of a command, all are."""
_MOST_KEYS_PER_STEP, _DEEPEST = 50, 4

Series = dict[int, float]
"""A result by round."""


@dataclass(frozen=True)
class RepeatView:
    run: "RunView"
    name: str
    plan: PlannedRepeat

    def steps(self, number: int) -> list[str]:
        return [in_round(step, number) for step in self.plan.steps]

    @cached_property
    def round(self) -> int:
        """The number of the first round that is not done, or else of the last that took place."""
        for number in range(1, self.plan.rounds + 1):
            states = {self.run.steps[name].state for name in self.steps(number)}
            if states != {"done"}:
                return number - ("skipped" in states)
        return self.plan.rounds

    @property
    def is_over(self) -> bool:
        return all(self.run.steps[name].state in SETTLED for name in self.steps(self.round))

    @property
    def summary(self) -> str:
        if not self.is_over:
            return f"round {self.round} of {'at most ' * self.plan.has_until}{self.plan.rounds}"
        if self.round < self.plan.rounds:
            return f"ended by until after round {self.round} of {self.plan.rounds}"
        return f"{self.round} round{'s' * (self.round > 1)} done"

    @property
    def unreached(self) -> list[str]:
        """The steps of later rounds that have not run."""
        later = (name for number in range(self.round, self.plan.rounds) for name in self.steps(number + 1))
        steps = ((name, self.run.steps[name]) for name in later)
        return [name for name, step in steps if not step.ran and step.state in ("waiting", "cancelled", "skipped")]

    @cached_property
    def results(self) -> dict[str, dict[str, Series]]:
        """The numbers in the results.json of the finished steps, by step, key and round."""
        found: dict[str, dict[str, Series]] = {step: {} for step in self.plan.steps}
        for number in range(1, self.round + 1):
            for step in self.plan.steps:
                for key, value in self._numbers(step, number).items():
                    if key in found[step] or len(found[step]) < _MOST_KEYS_PER_STEP:
                        found[step].setdefault(key, {})[number] = value
        return found

    def as_json(self) -> dict[str, Any]:
        results = {
            step: {key: [series.get(at + 1) for at in range(self.round)] for key, series in keys.items()}
            for step, keys in self.results.items()
        }
        return {"round": self.round, "rounds": self.plan.rounds, "results": results}

    def _numbers(self, step: str, number: int) -> dict[str, float]:
        name, kind = in_round(step, number), self.plan.steps[step]
        if self.run.steps[name].state != "done":
            return {}
        try:
            results = read_json(self.run.folder.step(name).out / RESULTS_FILE)
            parts = [member["results"] for member in results["members"]] if kind == "ensemble" else [results]
        except (OSError, ValueError, LookupError):
            return {}
        numbers = list(map(_numbers_in, parts))
        keys = [key for key in next(iter(numbers), ()) if re.fullmatch(_SHOWN.get(kind, ".*"), key)]
        if kind != "ensemble":
            return {key: numbers[0][key] for key in keys}
        keys = [key for key in keys if all(key in one for one in numbers)]
        return {f"mean {key}": statistics.fmean(one[key] for one in numbers) for key in keys}


def _numbers_in(results: Any) -> dict[str, float]:
    values = flatten(results, lists=False, depth=_DEEPEST)
    return {key: value for key, value in values if key and type(value) in (int, float) and abs(value) < 1e300}
