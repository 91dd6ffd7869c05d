"""The measurements and predictions of a `scale` step."""

from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element

from hpcdl.report.charts import ChartSeries, chart
from hpcdl.report.markup import facts, figure, note, table, tag
from hpcdl.report.wording import count, number
from hpcdl.spec.base import format_duration

Row = dict[str, Any]

_CHARTS = {
    "efficiency": ("Efficiency of a node", 1),
    "walltime_seconds": ("Walltime, hours", 1 / 3600),
    "node_hours": ("Node-hours", 1),
}
"""For each key of a prediction: its chart's title, and the factor to that unit."""


def scale_section(results: dict[str, Any]) -> Iterator[Element]:
    chosen, noise = results["recommended"], results["noise_scale"]
    entries = [
        ("recommended", count(chosen["nodes"], "node") + " (extrapolated)" * chosen["extrapolated"]),
        ("strategy", chosen["strategy"] + f", {chosen['groups']} groups" * (chosen["groups"] > 1)),
        ("batch_size", number(chosen["batch_size"])),
        ("epochs", number(chosen["epochs"])),
        ("walltime", chosen["walltime"] + f", in {chosen['jobs']} jobs" * (chosen["jobs"] > 1)),
        ("node-hours", number(chosen["node_hours"])),
        ("gradient noise scale", _with_ends(noise["estimate"], noise["low"], noise["high"]) if noise else "unknown"),
        ("a larger batch pays up to", number(results["largest_useful_batch"])),
        ("device", results["device"]),
    ]
    yield facts(entries)
    yield tag("div.figures", _figures(results))
    yield note("Dashed lines and rows marked * are extrapolated. Shades and brackets are 90% intervals.")
    yield note("The predictions assume:")
    yield tag("ul.note", (tag("li", assumption) for assumption in results["assumptions"]))


def _figures(results: dict[str, Any]) -> Iterator[Element | None]:
    most, share = max(row["nodes"] for row in results["measured"]), results["fit"]["samples_per_rank"]
    timed = [row for row in results["measured"] if row["strategy"] == "sync" and row["samples_per_rank"] == share]
    series = _curve("fit", results["weak_scaling"], "step_seconds", 1, most, 0)
    series.append(ChartSeries("timed", [(row["nodes"], row["step_seconds"]) for row in timed], "dots", colour=2))
    yield chart(f"Seconds for a sync step, {count(share, 'sample')} a rank", series, "nodes", "auto")
    for key, (title, factor) in _CHARTS.items():
        strategies = enumerate(results["predictions"].items())
        series = [part for colour, (name, rows) in strategies for part in _curve(name, rows, key, factor, most, colour)]
        yield chart(title, series, "nodes", "auto", "amount" if key == "efficiency" else "auto")
    for name, rows in results["predictions"].items():
        if rows:
            yield figure(f"Predictions for {name}", _table(rows), wide=True)


def _curve(name: str, rows: list[Row], key: str, factor: float, most_timed: int, colour: int) -> list[ChartSeries]:
    def points(some: list[Row], suffix: str = "") -> list[tuple[int, float]]:
        return [(row["nodes"], row[key + suffix] * factor) for row in some]

    return [
        ChartSeries("", points(rows, "_low") + points(rows[::-1], "_high"), "area", colour),
        ChartSeries(name, points([row for row in rows if row["nodes"] <= most_timed]), "line", colour),
        ChartSeries("", points([row for row in rows if row["nodes"] >= most_timed]), "dashes", colour),
    ]


def _table(rows: list[Row]) -> Element:
    def cells(row: Row) -> Iterator[str]:
        yield number(row["nodes"]) + "*" * row["extrapolated"]
        yield from (number(row[key]) for key in settings)
        for key in ("step_seconds", "efficiency", "walltime_seconds", "node_hours"):
            ends = (row[key + suffix] for suffix in ("", "_low", "_high"))
            yield _with_ends(*ends, is_time=key == "walltime_seconds")

    settings = [key for key in ("groups", "batch_size", "epochs") if key in rows[0]]
    head = ["nodes", *settings, "step, seconds", "efficiency", "walltime", "node-hours"]
    return table(head, (list(cells(row)) for row in rows))


def _with_ends(*values: float, is_time: bool = False) -> str:
    value, low, high = (format_duration(one) if is_time else number(float(f"{one:.3g}")) for one in values)
    return value if low == high else f"{value} ({low} to {high})"
