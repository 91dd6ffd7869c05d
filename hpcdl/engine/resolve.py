"""Fills in a step's references from the plan and from the steps that are done."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from hpcdl.engine.rounds import gather_rounds, last_made
from hpcdl.engine.run import Run
from hpcdl.errors import HpcdlError
from hpcdl.spec.ensemble import problems_of_members
from hpcdl.spec.foreach import RangeOrGlob
from hpcdl.spec.references import BadReference, descend, split_reference
from hpcdl.spec.steps import EnsembleStep, ItemStep, ScaleStep, Step
from hpcdl.spec.validation import Mistakes
from hpcdl.steps.kind import Kind
from hpcdl.steps.table import kind_for
from hpcdl.store.json_files import RESULTS_FILE, read_json
from hpcdl.store.records import Resolved


class FromSteps:
    """Looks up references to steps that are done. With `scratch`, which makes a folder, the run is not written to."""

    def __init__(self, run: Run, scratch: Callable[[], Path] | None = None) -> None:
        self._run, self._scratch, self._results = run, scratch, cache(_read_results)
        self.rounds: dict[str, str] = {}
        """The folders of `$(rounds.STEP.out)` that were asked for."""

    def __call__(self, reference: str) -> Any:
        asked, what = split_reference(reference)
        name = last_made(self._run, asked)
        if what == "rounds":
            self.rounds[name] = self.rounds.get(name) or str(gather_rounds(self._run.dir, name, self._scratch))
            return self.rounds[name]
        if not (commit := self._run.states[name].commit):
            raise BadReference(f"step {name} has no output")
        out = self._run.dir.step(name).committed_out(commit)
        if what == "out":
            return str(out)
        return descend(self._results(out, name), reference.replace(f".{asked}.", f".{name}.", 1), 3 + name.count("."))


def resolve(run: Run, name: str, scratch: Callable[[], Path] | None = None) -> Kind[Any]:
    """A step with its references and items filled in. The steps that it needs must be done."""
    source, from_steps = run.workflow.steps[name], FromSteps(run, scratch)
    needs = [last_made(run, need) for need in source.needs]
    commits = {need: commit for need in needs if (commit := run.states[need].commit)}
    outs = {need: str(run.dir.step(need).committed_out(commit)) for need, commit in commits.items()}
    functions = {}

    def note_function(reference: str) -> str:
        if reference in run.plan.functions:
            functions[reference] = run.plan.functions[reference]
        return reference

    step, values = run.workflow.resolve(name, from_steps, note_function)
    try:
        items = step.items(run.workflow.folder) if isinstance(step, ItemStep) else None
    except HpcdlError as error:
        raise run.workflow.document.error((*source.place, "foreach"), str(error)) from None
    if isinstance(step, EnsembleStep) and (
        found := problems_of_members(step.train, values, items or [], note_function)
    ):
        raise Mistakes(run.workflow.document, [((*source.place, *place), text) for place, text in found.items()])
    known = {"outs": outs, "commits": {need: commit.id for need, commit in commits.items()}, "functions": functions}
    known["rounds"] = from_steps.rounds
    return kind_for(
        resolve_own_keys(run, name, step, values).model_copy(update={"items": _as_stored(items), **known}), run.dir
    )


def resolve_own_keys(run: Run, name: str, step: Step, values: Mapping[str, Any]) -> Resolved:
    """A step's own keys and values, without its items and what it takes from other steps."""
    spec = step.model_dump(mode="json", by_alias=True, exclude_defaults=True, exclude={"foreach"})
    axes = step.foreach if isinstance(step, ItemStep) and isinstance(step.foreach, dict) else {}
    if isinstance(step, ItemStep) and step.foreach is not None:
        spec["foreach"] = []
    if isinstance(step, ScaleStep):
        values = {**values, "the site": run.site.name}  # so that one site's timings are never taken for another's
    return Resolved(
        name=name,
        kind=run.workflow.steps[name].kind,
        spec=spec,
        values=_as_stored(values),
        file_keys=[key for key, axis in axes.items() if isinstance(axis, RangeOrGlob) and axis.glob],
        folder=str(run.workflow.folder),
        hidden=[f"env.{variable}" for variable in run.plan.hidden or () if f"env.{variable}" in values],
    )


def _as_stored(value: Any) -> Any:
    """A value as the job will read it from JSON, where all keys are text."""
    return json.loads(json.dumps(value))


def _read_results(out: Path, step: str) -> Any:
    try:
        return read_json(out / RESULTS_FILE)
    except FileNotFoundError:
        raise BadReference(f"step {step} left no results.json in {out}") from None
    except (OSError, ValueError) as error:
        raise BadReference(f"{out / RESULTS_FILE} cannot be read as JSON: {error}") from None
