"""Draws a step's results, with one renderer for each kind of step."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any
from xml.etree.ElementTree import Element

from hpcdl.report.commands import curve_figures, result_facts
from hpcdl.report.ensemble import EnsembleView, failed_members
from hpcdl.report.maps import map_figures
from hpcdl.report.markup import facts, note, tag
from hpcdl.report.outputs import StepOutputs
from hpcdl.report.placement import groups_on_switches, pipeline_stages
from hpcdl.report.predictions import lead_figures, prediction_facts, prediction_figures
from hpcdl.report.scale import scale_section
from hpcdl.report.search import SearchView
from hpcdl.report.training import training_facts, training_figures
from hpcdl.report.wording import is_number

_MOST_ITEMS = 48


def _device(record: dict[str, Any]) -> Iterator[Element]:
    if device := record.get("device"):
        yield facts([("device", str(device))])


def _training(outputs: StepOutputs) -> Iterator[Element]:
    lines = [line for line in outputs.lines("metrics.jsonl") if is_number(line.get("epoch"))]
    if len(fits := {line.get("fit") for line in lines}) > 1:
        lines = [line for line in lines if line.get("fit") == lines[-1].get("fit")]
        yield note(f"The last of the script's {len(fits):,} calls of fit.")
    yield training_facts(lines) if lines else note("No epoch has ended in this run.")
    yield from _device(outputs.record("results.json"))
    layout = outputs.record("layout.json")
    yield tag("div.figures", lines and training_figures(lines), groups_on_switches(layout), pipeline_stages(layout))


def _ensemble(outputs: StepOutputs) -> Iterator[Element]:
    results, planned = outputs.record("results.json"), outputs.planned_items()
    finished = [(name, item, outputs.record(f"{name}/results.json")) for name, item in planned.items()]
    members = results.get("members") or [
        {"name": name, "item": item, "results": own} for name, item, own in finished if own
    ]
    if planned:
        yield note(f"{len(members):,} of {len(planned):,} members have finished.")
    if failed := results.get("failed"):
        yield failed_members(failed)
    if members:
        ensemble = EnsembleView(members, outputs.spec().get("train", {}))
        yield ensemble.facts()
        yield tag("div.figures", ensemble.figures(lambda name: outputs.lines(f"{name}/metrics.jsonl")))


def _command(outputs: StepOutputs) -> Iterator[Element]:
    if (numbers := result_facts(outputs.value("results.json"))) is not None:
        yield numbers
    names = [""] if outputs.has("metrics.jsonl") else outputs.items_with("metrics.jsonl", _MOST_ITEMS)
    files = {name: outputs.lines(os.path.join(name, "metrics.jsonl")) for name in names}
    if figures := [figure for figure in curve_figures(files) if figure is not None]:
        yield tag("div.figures", figures)
        if len(names) == _MOST_ITEMS:
            yield note(f"Only the first {_MOST_ITEMS} items are drawn.")


def _search(outputs: StepOutputs) -> Iterator[Element]:
    search = SearchView(outputs.lines("trials.jsonl"), outputs.record("results.json") or outputs.spec()["search"])
    yield search.facts()
    yield tag("div.figures", search.figures())


def _scale(outputs: StepOutputs) -> Iterator[Element]:
    if results := outputs.record("results.json"):
        yield from scale_section(results)


def _prediction(outputs: StepOutputs) -> Iterator[Element]:
    if results := outputs.record("results.json"):
        yield from prediction_facts(results)
        yield from _device(results)
    if comparison := outputs.record("comparison.json"):
        parts = [part for part in (*lead_figures(results), *prediction_figures(comparison)) if part is not None]
        yield tag("div.figures" + ".large" * ("leads" in results), sorted(parts, key=lambda part: part.tag == "p"))
        yield from map_figures(comparison.get("maps", []))


def has_results(kind: str, outputs: StepOutputs) -> bool:
    if kind != "run":
        return bool(outputs.folders)
    with suppress(OSError):
        is_written = outputs.has("metrics.jsonl") or result_facts(outputs.value("results.json")) is not None
        return is_written or bool(outputs.items_with("metrics.jsonl", _MOST_ITEMS))
    return False


RENDERERS: dict[str, Callable[[StepOutputs], Iterator[Element]]] = {
    "train": _training,
    "script": _training,
    "ensemble": _ensemble,
    "run": _command,
    "search": _search,
    "command search": _search,
    "predict": _prediction,
    "scale": _scale,
}
