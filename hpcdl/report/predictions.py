"""Predicted against true: dots for numbers, and a table for classes."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element

from hpcdl.report.charts import ChartSeries, chart
from hpcdl.report.markup import facts, figure, note, tag
from hpcdl.report.wording import number, percent, shortened

_NARROW_CLASSES = 3


def prediction_facts(results: dict[str, Any]) -> Iterator[Element]:
    """Split by split, since an error that includes the training split flatters the model."""
    weights = results.get("weights", {})
    for split, found in results["splits"].items():
        scores = [
            (f"{label * (target in weights)}{key} of {target}, {split}", number(value))
            for label, errors in (("weighted ", found["errors"]), ("unweighted ", found.get("errors_unweighted", {})))
            for target, of in errors.items()
            for key, value in of.items()
        ]
        yield facts([(f"samples, {split}", number(found["samples"])), *scores])
    for target, label in weights.items():
        yield note(f"The scores of {target} are weighted by {label}, unless they are marked as unweighted.")
    for warning in results.get("warnings", []):
        yield note(f"Warning: {warning}")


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
