"""The trials of a search."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from typing import Any
from xml.etree.ElementTree import Element

from hpcdl.report.charts import ChartSeries, chart
from hpcdl.report.markup import facts, figure, table
from hpcdl.report.wording import is_number, number, shortened
from hpcdl.spec.search import BaseSearch

Trial = dict[str, Any]

_MOST_PARAMS, _MOST_CHOICES, _LISTED, _MOST_CURVES = 12, 8, 10, 48
_SCORED = {"complete": "complete", "pruned": "stopped early"}
_STATES = {**_SCORED, "nan": "scored NaN", "oom": "out of memory", "crashed": "crashed"}


class SearchView:
    def __init__(self, trials: list[Trial], keys: dict[str, Any]) -> None:
        self._trials, self._space = trials, keys["space"]
        self._metric = keys.get("metric", BaseSearch.model_fields["metric"].default)
        self._is_more_better = keys.get("goal") == "max"
        self._scored = [trial for trial in trials if trial["state"] in _SCORED and is_number(trial.get("value"))]
        self._complete = [trial for trial in self._scored if trial["state"] == "complete"]
        self._params = list(dict.fromkeys(key for trial in trials for key in trial["params"]))[:_MOST_PARAMS]

    def facts(self) -> Element:
        states = Counter(trial["state"] for trial in self._trials)
        entries = [("trials", number(len(self._trials)))]
        entries += [(_STATES.get(state, state), number(amount)) for state, amount in states.most_common()]
        entries += [(f"best {self._metric}", number(best["value"])) for best in self._best()[:1]]
        return facts(entries)

    def figures(self) -> Iterator[Element | None]:
        series = self._dots(lambda trial: trial["trial"])
        ordered = sorted((trial["trial"], trial["value"]) for trial in self._complete)
        bests = accumulate((value for _, value in ordered), max if self._is_more_better else min)
        edges = pairwise([*(place for place, _ in ordered), max((t["trial"] for t in self._scored), default=0)])
        stairs = [(edge, best) for both, best in zip(edges, bests, strict=True) for edge in both]
        series.append(ChartSeries("best so far", stairs, "guide"))
        yield chart(f"{self._metric} by trial", series, "trial")
        yield self._curves()
        yield from map(self._by_param, self._params)
        if best := self._best()[:_LISTED]:
            rows = ([str(t["trial"]), *map(number, [t["value"], t["epochs"]]), self._values(t)] for t in best)
            yield figure("Best trials", table(["trial", self._metric, "epochs", "values"], rows), wide=True)
        if failed := [trial for trial in self._trials if trial["state"] not in _SCORED]:
            rows = (
                [str(t["trial"]), t["state"], self._values(t), shortened(t.get("message", "").partition("\n")[0], 300)]
                for t in failed[:_LISTED]
            )
            title = "Failed trials" if len(failed) <= _LISTED else f"The first {_LISTED} failed trials"
            yield figure(title, table(["trial", "state", "values", "message"], rows), wide=True)

    def _best(self) -> list[Trial]:
        return sorted(self._complete, key=lambda trial: trial["value"], reverse=self._is_more_better)

    def _dots(self, x_of: Callable[[Trial], Any]) -> list[ChartSeries]:
        return [
            ChartSeries(
                name, [(x_of(trial), trial["value"]) for trial in self._scored if trial["state"] == state], "dots"
            )
            for state, name in _SCORED.items()
        ]

    def _curves(self) -> Element | None:
        drawn = {trial["trial"]: trial for trial in [*self._best()[:_LISTED], *self._scored]}
        series = [
            ChartSeries(name, list(enumerate(trial.get("curve", []), 1)), colour=place)
            for place, (state, name) in enumerate(_SCORED.items())
            for trial in list(drawn.values())[:_MOST_CURVES]
            if trial["state"] == state
        ]
        some = f", {_MOST_CURVES} trials" * (len(drawn) > _MOST_CURVES)
        return chart(f"{self._metric} by epoch{some}", series, "epoch")

    def _by_param(self, key: str) -> Element | None:
        title, values = f"{self._metric} by {key}", [trial["params"].get(key) for trial in self._scored]
        are_numbers = all(map(is_number, values))
        choices = list(dict.fromkeys(map(number, sorted(values, key=float if are_numbers else str))))
        if len(choices) <= _MOST_CHOICES and (not are_numbers or "choice" in self._space.get(key, ())):
            dots = self._dots(lambda trial: choices.index(number(trial["params"].get(key))))
            return chart(title, dots, key, x_names=[shortened(choice, 36 // len(choices)) for choice in choices])
        are_whole = all(isinstance(value, int) for value in values)
        return chart(title, self._dots(lambda trial: trial["params"].get(key)), key, "count" if are_whole else "auto")

    def _values(self, trial: Trial) -> str:
        return shortened(", ".join(f"{key} = {number(value)}" for key, value in trial["params"].items()), 300)
