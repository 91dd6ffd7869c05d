"""The members of an ensemble, and the mean and spread of their results."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from xml.etree.ElementTree import Element

from hpcdl.report.charts import ChartSeries, chart
from hpcdl.report.markup import facts, figure, note, table
from hpcdl.report.training import Lines, is_metric
from hpcdl.report.wording import count, is_number, number, shortened
from hpcdl.spec.foreach import describe_item
from hpcdl.spec.references import references_in
from hpcdl.spec.scalars import as_text
from hpcdl.spec.space import as_key

Member = dict[str, Any]
"""An entry of `members` in the step's results.json."""

_MOST_METRICS, _MOST_ROWS, _MOST_CURVES, _MOST_VALUES = 6, 200, 48, 8


class EnsembleView:
    def __init__(self, members: list[Member], train: dict[str, Any]) -> None:
        """`train` holds the step's keys, with their references to items."""
        self._members, self._all_keys = members, list(members[0]["item"])
        seeds = {"seed", *(name.split(".")[1] for _, name in references_in(train.get("seed")))}
        self._keys = [key for key in self._all_keys if key not in seeds and len(self._groups([key])) > 1]
        """The keys of the items that tell settings apart. Seeds only repeat a setting, and are not among them."""
        found = [key for member in members for key, value in member["results"].items() if _is_score(key, value)]
        self._metrics = sorted(dict.fromkeys(found), key=lambda key: not key.startswith("val_"))[:_MOST_METRICS]

    def facts(self) -> Element:
        entries = [(f"{metric}, mean ± spread", _summary(self._members, metric)) for metric in self._metrics[:2]]
        return facts([("members", number(len(self._members))), *entries])

    def figures(self, lines_of: Callable[[str], Lines]) -> Iterator[Element | None]:
        """The curves and tables. `lines_of` gives the metrics.jsonl of the member with a name."""
        yield from self._curves(lines_of)
        for key in self._keys if self._metrics else ():
            yield self._by_value(key, self._metrics[0])
        yield self._means()
        rows = (
            [
                member["name"],
                *(shortened(as_text(member["item"].get(key)), 60) for key in self._all_keys),
                *(number(member["results"].get(key)) for key in ("epoch", *self._metrics)),
            ]
            for member in self._members[:_MOST_ROWS]
        )
        title = "Members" if len(self._members) <= _MOST_ROWS else f"The first {_MOST_ROWS} members"
        yield figure(title, table(["member", *self._all_keys, "epoch", *self._metrics], rows), wide=True)

    def _groups(self, keys: Sequence[str]) -> list[tuple[dict[str, Any], list[Member]]]:
        """The members, grouped by their values of these keys."""
        groups: dict[str, tuple[dict[str, Any], list[Member]]] = {}
        for member in self._members:
            values = {key: member["item"].get(key) for key in keys}
            groups.setdefault(as_key(values), (values, []))[1].append(member)
        found = list(groups.values())
        are_numbers = all(is_number(value) for values, _ in found for value in values.values())
        return sorted(found, key=lambda group: list(group[0].values())) if are_numbers else found

    def _means(self) -> Element:
        groups = [group for key in self._keys for group in self._groups([key])]
        if len(self._keys) > 1 and len(settings := self._groups(self._keys)) < len(self._members):
            groups += settings
        rows = (
            [_label(values) or "all", number(len(some)), *(_summary(some, metric) for metric in self._metrics)]
            for values, some in [({}, self._members), *groups[:_MOST_ROWS]]
        )
        remark = note("The spread is the standard deviation over the members of a row.")
        return figure("Mean ± spread", table(["values", "members", *self._metrics], rows), remark, wide=True)

    def _by_value(self, key: str, metric: str) -> Element | None:
        if len(groups := self._groups([key])) > _MOST_VALUES:
            dots = [(member["item"].get(key), member["results"].get(metric)) for member in self._members]
            return chart(f"{metric} by {key}", [ChartSeries("", dots, "dots")], key, "auto")
        scores = list(enumerate(_scores(some, metric) for _, some in groups))
        series = [
            ChartSeries("members", [(place, score) for place, some in scores for score in some], "dots"),
            ChartSeries("mean", [(place, statistics.fmean(some)) for place, some in scores if some], "guide"),
        ]
        names = [shortened(as_text(values[key]), 36 // len(groups)) for values, _ in groups]
        return chart(f"{metric} by {key}", series, key, x_names=names)

    def _curves(self, lines_of: Callable[[str], Lines]) -> Iterator[Element | None]:
        """A chart for each metric. Members of one setting share a colour, if there are few enough settings."""
        groups = self._groups(self._keys or self._all_keys)
        groups = groups if len(groups) <= _MOST_VALUES else [({}, self._members)]
        each = _MOST_CURVES // len(groups)
        drawn = [
            (shortened(_label(values), 40), place, lines_of(member["name"]))
            for place, (values, some) in enumerate(groups)
            for member in some[:each]
        ]
        for metric in self._metrics:
            series = [
                ChartSeries(label, [(line.get("epoch"), line.get(metric)) for line in lines], colour=place)
                for label, place, lines in drawn
            ]
            yield chart(f"{metric} by epoch", series, "epoch")
        if len(drawn) < len(self._members):
            yield note(f"The curves are those of {len(drawn)} of the {count(len(self._members), 'member')}.")


def failed_members(failed: Sequence[Member]) -> Element:
    listed = "; ".join(f"{member['name']} ({_label(member['item'])})" for member in failed)
    return note(f"{count(len(failed), 'member')} failed, and no mean counts them: {shortened(listed, 600)}")


def _label(values: dict[str, Any]) -> str:
    return shortened(describe_item(values), 120)


def _is_score(key: str, value: Any) -> bool:
    return key in ("loss", "val_loss") or (is_metric(key, value) and key != "epochs_trained")


def _scores(members: Sequence[Member], metric: str) -> list[float]:
    return [score for member in members if is_number(score := member["results"].get(metric))]


def _summary(members: Sequence[Member], metric: str) -> str:
    if not (scores := _scores(members, metric)):
        return "none"
    spread = f" ± {statistics.pstdev(scores):.2g}" if len(scores) > 1 else ""
    return number(statistics.fmean(scores)) + spread + f" (of {len(scores)})" * (len(scores) < len(members))
