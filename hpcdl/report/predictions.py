"""A prediction's errors, also by lead, and predicted against true: dots for numbers, and a table for classes."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element

from hpcdl.report.charts import ChartSeries, chart
from hpcdl.report.markup import facts, figure, note, tag
from hpcdl.report.wording import count, number, percent, shortened

_NARROW_CLASSES, _MOST_LEAD_CHARTS = 3, 12
_FORECASTS = {"rmse": "model", "persistence": "persistence", "climatology": "climatology"}
_DAY = 86400
_TIME_UNITS = {"years": 365.25 * _DAY, "months": 30.44 * _DAY, "days": _DAY, "hours": 3600, "minutes": 60, "seconds": 1}


def prediction_facts(results: dict[str, Any]) -> Iterator[Element]:
    """The scores of each split. They are not pooled, since the training split would flatter the model."""
    weights, at = results.get("weights", {}), " at lead 1" * ("leads" in results)
    for split, found in results["splits"].items():
        scores = [
            (f"{label * (target in weights)}{key} of {target}{at}, {split}", number(value))
            for label, errors in (("weighted ", found["errors"]), ("unweighted ", found.get("errors_unweighted", {})))
            for target, of in errors.items()
            for key, value in of.items()
        ]
        yield facts([(f"samples, {split}", number(found["samples"])), *scores])
    if members := results.get("members"):
        yield note(f"The predictions are the mean of {count(members, 'member')}.")
    for target, label in weights.items():
        yield note(f"The scores of {target} are weighted by {label}, unless they are marked as unweighted.")
    for warning in results.get("warnings", []):
        yield note(f"Warning: {warning}")


def lead_figures(results: dict[str, Any]) -> Iterator[Element | None]:
    step, unit = _step_length(results.get("step", {}).get("seconds"))
    charts = []
    for split, found in results.get("splits", {}).items():
        for target, leads in found.get("leads", {}).items():
            parts = {f"{target}, {name}": each for name, each in leads.get("channels", {}).items()} or {target: leads}
            kind = "weighted RMSE" if target in results.get("weights", {}) else "RMSE"
            for name, errors in list(parts.items())[:_MOST_LEAD_CHARTS]:
                series = [
                    ChartSeries(label, [(step * lead, error) for lead, error in enumerate(errors[key], 1)])
                    for key, label in _FORECASTS.items()
                ]
                title = f"{name}: {kind}{' in ' * bool(errors['units'])}{errors['units']}, {split}"
                charts.append(chart(title, series, f"lead in {unit}", "count", "amount"))
    if any(each is not None for each in charts):
        yield from charts
        yield note(
            "Persistence repeats the last input, and the climatology is the training split's mean for that time."
        )


def _step_length(seconds: float | None) -> tuple[int, str]:
    """A forecast's step in the largest unit of which it is a whole number. Months and years are approximate."""
    for unit, length in _TIME_UNITS.items() if seconds else ():
        count = round((seconds or 0) / length)
        if count and abs((seconds or 0) - count * length) <= {"years": 6 * _DAY, "months": 0.6 * _DAY}.get(
            unit, 0.001 * length
        ):
            return count, unit
    return 1, "steps"


def prediction_figures(comparison: dict[str, Any]) -> Iterator[Element | None]:
    splits: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for panel in comparison["panels"]:
        if "confusion" in panel:
            yield _confusion(panel)
        elif panel["points"]:
            splits[panel["target"]].append(panel)
    for target, panels in splits.items():
        dots = [ChartSeries(_name(panel), panel["points"], "dots") for panel in panels]
        true = [value for panel in panels for value, _ in panel["points"]]
        perfect = ChartSeries("perfect", [(end, end) for end in (min(true), max(true))], "guide")
        yield chart(f"{target}: predicted against true", [*dots, perfect], "true", "linear", "linear")
    if splits:
        yield note("The dots are up to 500 values of each split, drawn at random. The scores are of all values.")


def _name(panel: dict[str, Any]) -> str:
    return panel["split"] if panel["r2"] is None else f"{panel['split']}, R² {panel['r2']:.3f}"


def _confusion(panel: dict[str, Any]) -> Element:
    names = [shortened(name, 12) for name in panel["classes"]]
    head = tag("tr", tag("th", "true ↓"), (tag("th", name) for name in names))
    rows = (
        tag("tr", tag("th", name), (_cell(cell, sum(row)) for cell in row))
        for name, row in zip(names, panel["confusion"], strict=True)
    )
    return figure(
        f"{panel['target']}: predicted against true, {panel['split']}",
        tag("div.scroll", tag("table.confusion", head, rows)),
        wide=len(names) > _NARROW_CLASSES,
    )


def _cell(amount: int, row: int) -> Element:
    share = f"--share:{0.6 * amount / (row or 1):.2f}"
    return tag("td", f"{amount:,}", style=share, title=f"{percent(amount, row)} of this true class" if row else None)
