"""A training's curves, its speed, and where its time went."""

import statistics
from collections.abc import Iterator
from itertools import accumulate
from typing import Any
from xml.etree.ElementTree import Element

from hpcdl.report.charts import ChartSeries, chart
from hpcdl.report.markup import facts, figure, legend, note, stacked_bar, tag
from hpcdl.report.wording import is_number, number, percent, with_prefix
from hpcdl.spec.base import format_duration

Lines = list[dict[str, Any]]

_MOST_METRICS = 9
_SETTINGS = {
    "learning_rate": "Learning rate",
    "batch_size": "Batch size",
    "rollout": "Rollout steps",
    "loss_scale": "Loss scale",
}
_NOT_METRICS = ("fit", "epoch", "seconds", "loss", *_SETTINGS)
_SHARE_FOR_ADVICE = 0.25
_PARTS = {"data": "Reading data", "compute": "Computing", "communication": "Communication", "waiting": "Waiting"}
_REMEDIES = {
    "data": "stage the dataset, leave more cores to each rank, or lighten `augment`",
    "communication": "try a larger batch, `gradient_lag` or `gradient_compression`",
    "waiting": "look for a slow node or stage, or let groups go at their own pace with `hybrid`",
}
_REMEDIES_ACROSS_GROUPS = _REMEDIES | {
    "communication": "try a larger batch, more `servers`, or a strategy with a long `period`",
    "waiting": "look for a slow node, make the groups smaller, or loosen `max_staleness`",
}


def training_facts(lines: Lines) -> Element:
    entries = [("epochs", number(lines[-1]["epoch"]))]
    entries += [(f"last {key}", number(lines[-1][key])) for key in ("loss", "val_loss") if key in lines[-1]]
    if seconds := _total(lines, "seconds"):
        entries.append(("time in epochs", format_duration(seconds)))
    if speed := _median(lines, "samples_per_second"):
        entries.append(("samples/s, median", number(speed)))
    if speed := _median(lines, "flop_per_second"):
        entries.append(("estimated, median", with_prefix(speed, "FLOP/s")))
    return facts(entries)


def training_figures(lines: Lines) -> Iterator[Element | None]:
    epochs = [line["epoch"] for line in lines]

    def series(name: str, key: str, xs: list[Any] = epochs) -> ChartSeries:
        return ChartSeries(name, [(x, line.get(key)) for x, line in zip(xs, lines, strict=True)])

    def both(key: str, xs: list[Any] = epochs) -> list[ChartSeries]:
        return [series("training", key, xs), series("validation", f"val_{key}", xs)]

    yield chart("Loss by epoch", both("loss"), "epoch")
    if all(is_number(line.get("seconds")) for line in lines):
        clock = list(accumulate(line["seconds"] for line in lines))
        yield chart("Loss by time", both("loss", clock), "time in epochs", "time")
    metrics = list(dict.fromkeys(key.removeprefix("val_") for key in lines[-1] if is_metric(key, lines[-1][key])))
    for metric in metrics[:_MOST_METRICS]:
        yield chart(metric, both(metric), "epoch")
    yield chart("Samples per second", [series("", "samples_per_second")], "epoch", y_scale="amount")
    yield chart("Estimated FLOP per second", [series("", "flop_per_second")], "epoch", y_scale="amount")
    for key, title in _SETTINGS.items():
        if len({line[key] for line in lines if is_number(line.get(key))}) > 1:
            yield chart(title, [series("", key)], "epoch", y_scale="amount")
    staleness = [series("mean, in updates", "staleness_mean"), series("largest lead, in rounds", "staleness_max")]
    yield chart("Staleness", staleness, "epoch", y_scale="amount")
    yield _samples_by_group(lines)
    if len(metrics) > _MOST_METRICS:
        yield note(f"{len(metrics) - _MOST_METRICS} more metrics are in metrics.jsonl.")
    yield _step_time(lines)


def is_metric(key: str, value: Any) -> bool:
    is_timing = key.endswith(("_seconds", "_per_second")) or key.startswith("staleness_")
    return is_number(value) and not is_timing and key.removeprefix("val_") not in _NOT_METRICS


def _samples_by_group(lines: Lines) -> Element | None:
    counts = [line["group_samples"] for line in lines if line.get("group_samples")]
    # A training may resume with another number of groups.
    totals = [sum(group) for group in zip(*(row for row in counts if len(row) == len(counts[-1])), strict=True)]
    return chart("Samples by group", [ChartSeries("", list(enumerate(totals)), "dots")], "group", y_scale="amount")


def _step_time(lines: Lines) -> Element | None:
    parts = {name: _total(lines, f"{name}_seconds") for name in _PARTS}
    if not (total := sum(parts.values())):
        return None
    cuts = [(name, f"{name} {percent(part, total)}", part) for name, part in parts.items()]
    key = legend((style, text) for style, text, _ in cuts)
    verdict = _bottleneck(parts, _REMEDIES_ACROSS_GROUPS if "group_samples" in lines[-1] else _REMEDIES)
    return figure("Where a step's time went", tag("p.verdict", verdict), stacked_bar(cuts), key, wide=True)


def _bottleneck(parts: dict[str, float], remedies: dict[str, str]) -> list[str | Element]:
    total, worst = sum(parts.values()), max(remedies, key=parts.__getitem__)
    subject, remedy = _PARTS[worst], remedies[worst]
    share, computing = percent(parts[worst], total), percent(parts["compute"], total)
    if parts[worst] > parts["compute"]:
        text = f"{subject} is the bottleneck, with {share} of a step: {remedy}."
    elif parts[worst] >= _SHARE_FOR_ADVICE * total:
        text = f"Computing takes {computing} of a step, but {subject.lower()} takes {share}: {remedy}."
    else:
        text = f"Computing is the bottleneck, with {computing} of a step; nothing else takes more than {share}."
    return [tag("code", piece) if place % 2 else piece for place, piece in enumerate(text.split("`"))]


def _total(lines: Lines, key: str) -> float:
    return sum(line[key] for line in lines if is_number(line.get(key)))


def _median(lines: Lines, key: str) -> float | None:
    values = [line[key] for line in lines if is_number(line.get(key))]
    return statistics.median(values) if values else None
