"""A workflow file: its params, its steps and their order."""

import graphlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from hpcdl.errors import HpcdlError, suggest
from hpcdl.spec.base import Model, Word, as_list
from hpcdl.spec.document import Document, Place, Problem, as_typed
from hpcdl.spec.ensemble import as_template
from hpcdl.spec.params import resolve_params
from hpcdl.spec.references import (
    BadReference,
    Lookup,
    descend,
    from_environment,
    in_round,
    references_in,
    substitute,
)
from hpcdl.spec.repeat import Repeat, Round, without_carried_nulls
from hpcdl.spec.resolver import Resolver
from hpcdl.spec.script import has_script
from hpcdl.spec.search import has_command
from hpcdl.spec.shell import compile_script
from hpcdl.spec.steps import KIND_MODELS, STEP_MODELS, TEMPLATE_KEYS, Step, StepName
from hpcdl.spec.track import read_track
from hpcdl.spec.validation import Mistakes, validate

MAX_STEPS = 10_000


def _run_name(name: str) -> str:
    if not re.fullmatch(r"[^./\0][^/\0]{0,99}", name):
        raise ValueError("the name becomes a folder, so it has 1 to 100 characters, no / and no leading dot")
    return name


class WorkflowSpec(Model):
    """The top level of a workflow file. `track` and each step are checked later, with their references filled in."""

    name: Annotated[Word, AfterValidator(_run_name)] | None = None
    """The name of the run directory, `runs/NAME`. Default: the file's name, or its folder's if the file is
    `workflow.yaml`."""
    params: dict[str, Any] | None = None
    """Named values that steps use as `$(params.NAME)`, and that `--set NAME=VALUE` overrides. A value may use
    `$(env.X)` and other params."""
    track: Any = None
    """The [experiment trackers](tracking.md) that get the run's metrics."""
    steps: Annotated[dict[StepName, dict[Any, Any]], Field(min_length=1)]
    """The steps, by name. A name has up to 100 letters, digits, `_` and `-`."""


@dataclass(frozen=True)
class StepSource:
    """A step as it is written. One in a repeat has a source for each round."""

    name: str
    kind: str
    data: dict[str, Any]
    references: tuple[tuple[Place, str], ...]
    after: tuple[str, ...]
    needs: tuple[str, ...]
    """The steps in `after` and in references."""
    place: Place
    round: Round | None
    waits: tuple[str, ...] = ()
    """Steps of the round before, which must be done first. When one of them reruns, this step need not."""

    @property
    def follows(self) -> list[str]:
        return list(dict.fromkeys([*self.needs, *self.waits]))


class Workflow:
    """A workflow file's steps, in order. It checks only what that order depends on; `check_workflow` does the rest."""

    def __init__(self, document: Document, file: Path, overrides: Mapping[str, Any], environ: Mapping[str, str]):
        self.document, self.file, self.folder, self.environ = document, file, file.parent, environ
        if not isinstance(document.data, dict):
            raise document.error((), "a workflow is a mapping with the key 'steps'")
        self.params = resolve_params(document, overrides, environ)
        try:
            name = substitute(document.data.get("name"), self.lookup, ("name",))
        except BadReference as error:
            raise document.error(error.place, str(error)) from None
        outline = validate(WorkflowSpec, {**document.data, "name": name}, document)
        self.repeats = {
            name: Repeat.read(name, document, self.lookup) for name, data in outline.steps.items() if "repeat" in data
        }
        total = len(outline.steps) + sum(len(one.spec.steps) * one.spec.rounds - 1 for one in self.repeats.values())
        if total > MAX_STEPS:
            raise document.error(("steps",), f"{total:,} steps are more than the limit of {MAX_STEPS:,}")
        self.name = outline.name or (file.parent.name if file.stem == "workflow" else file.stem) or "workflow"
        self.track = read_track(document, self.lookup)
        self.problems: list[Problem] = []
        self.resolver = Resolver(document, outline.steps, self.repeats, self.lookup)
        sources = {source.name: source for source in self._read_steps(outline.steps)}
        self.steps = {name: sources[name] for name in self._order(sources)}
        """By name, with each step after those that it follows."""

    def lookup(self, name: str) -> Any:
        """The value of a reference that is known before anything runs: a param, or an environment variable."""
        scope = name.partition(".")[0]
        if scope == "params":
            return descend(self.params, name, 1)
        if scope == "env":
            return from_environment(name, self.environ)
        if scope in ("steps", "rounds", "round", "item", "self", "trial"):
            raise BadReference(f"$({name}) is not known here; use $(params.X) or $(env.X)")
        hint = suggest(scope, ["params", "item", "env", "self", "steps", "round", "rounds", "trial"])
        raise BadReference(f"$({name}) is no reference{hint} (for the shell's own, add spaces: $( {name} ))")

    def resolve(
        self, name: str, from_steps: Lookup, function: Callable[[str], str] | None = None
    ) -> tuple[Step, dict[str, Any]]:
        """The typed step, and the values of the references that stay in its TEMPLATE_KEYS. Raises Mistakes.

        `from_steps` is asked as `Resolver.value_of` says.
        """
        source = self.steps[name]
        lookup = partial(self.resolver.value_of, round=source.round, from_steps=from_steps)

        def fill(key: str, value: Any) -> Any:
            # A whole list or mapping may come from one param. Its entries become references of their own.
            if key == "train" and source.kind == "script":
                return {k: v if k == "script" else substitute(v, lookup, (key, k)) for k, v in value.items()}
            if key == "train" and source.kind == "ensemble":
                return as_template(value, lookup)
            if key == "search" and source.kind == "command search":
                return {k: fill(k, v) if k == "run" else substitute(v, lookup, (key, k)) for k, v in value.items()}
            if key not in TEMPLATE_KEYS:
                return substitute(value, lookup, (key,))
            if key != "setup" and isinstance(value, str) and (whole := _whole_collection(value, lookup)):
                return whole
            return value

        try:
            references = [reference for _, reference in source.references]
            written = without_carried_nulls(source.data, lookup, references) if source.round else source.data
            data = {key: fill(key, value) for key, value in written.items()}
            values = {}
            templates = (*TEMPLATE_KEYS, "train") if source.kind in ("script", "ensemble") else TEMPLATE_KEYS
            unfilled = {key: data[key] for key in templates if key in data}
            unfilled |= {"search": {"run": data["search"]["run"]}} if source.kind == "command search" else {}
            for place, reference in _step_references(unfilled):
                if not reference.startswith(("item.", "self.", "trial.")):
                    values[reference] = substitute(f"$({reference})", lookup, place)
        except BadReference as error:
            raise Mistakes(self.document, [((*source.place, *error.place), str(error))]) from None
        return validate(KIND_MODELS[source.kind], data, self.document, source.place, function), values

    def named(self, name: str) -> list[str]:
        """The steps that a user's word means: one step, a repeated step in all its rounds, or a whole repeat."""
        if name in self.steps:
            return [name]
        if not (repeat := self.repeats.get(name) or self.resolver.written.get(name)):
            hint = suggest(name, self.steps if "." in name else self.resolver.written)
            raise HpcdlError(f"{self.document.name} has no step '{name}'{hint}")
        steps = repeat.spec.steps if name in self.repeats else [name]
        return [in_round(step, number + 1) for number in range(repeat.spec.rounds) for step in steps]

    def with_upstream(self, names: set[str]) -> set[str]:
        """These steps, and all that they follow, directly or not."""
        wanted = set(names)
        for name in reversed(self.steps):
            if name in wanted:
                wanted.update(self.steps[name].follows)
        return wanted

    def _read_steps(self, steps: Mapping[str, dict[str, Any]]) -> Iterator[StepSource]:
        for name, data in steps.items():
            if name in self.repeats:
                yield from self._unroll(self.repeats[name])
            else:
                yield self._read_step(name, data, ("steps", name), None)

    def _unroll(self, repeat: Repeat) -> Iterator[StepSource]:
        """The steps of all rounds. A round's first steps wait for the previous round's last, and for `until`."""
        waits: list[str] = []
        for number in range(1, repeat.spec.rounds + 1):
            round = Round(repeat, number)
            sources = [
                self._read_step(in_round(name, number), data, (*repeat.place, "steps", name), round)
                for name, data in repeat.spec.steps.items()
            ]
            own = set(round.steps)
            yield from (replace(one, waits=tuple(waits)) if own.isdisjoint(one.needs) else one for one in sources)
            needed = {need for source in sources for need in source.needs}
            waits = [name for name in round.steps if name not in needed]
            waits += self.resolver.steps_of_until(round)

    def _read_step(self, name: str, data: dict[str, Any], at: Place, round: Round | None) -> StepSource:
        data = {key: as_typed(value) if key in ("run", "env") else value for key, value in data.items()}
        if has_command(data):
            data["search"] = {**data["search"], "run": as_typed(data["search"]["run"])}
        kinds = [key for key in data if key in STEP_MODELS]
        if len(kinds) != 1:
            self.problems.append(_kind_problem(at, data, kinds))
        references = tuple(_step_references(data))
        try:
            after = [str(other) for other in as_list(substitute(data.get("after", []), self.lookup))]
        except BadReference as error:
            after = []
            self.problems.append(((*at, "after"), str(error)))
        named = [(at, other) for other in after]
        named += [(round.repeat.place[:-1], other) for other in round.repeat.after] if round else []
        needs = []
        for place, other in named:
            if other not in self.resolver.written:
                hint = suggest(other, self.resolver.written)
                self.problems.append(((*place, "after"), f"there is no step '{other}'{hint}"))
                continue
            needs += [self.resolver.seen_from(step, round) for step in self._steps_of(other)]
        needs += [need for _, text in references for need in self.resolver.steps_behind(text, round)]
        kind = "" if len(kinds) != 1 else "script" if has_script(data) else kinds[0]
        kind = "ensemble" if kind == "train" and "foreach" in data else kind
        kind = "command search" if kind == "search" and has_command(data) else kind
        after = [other for _, other in named]
        return StepSource(name, kind, data, references, tuple(after), tuple(dict.fromkeys(needs)), at, round)

    def _steps_of(self, name: str) -> list[str]:
        return list(self.repeats[name].spec.steps) if name in self.repeats else [name]

    def _order(self, sources: dict[str, StepSource]) -> list[str]:
        try:
            return list(graphlib.TopologicalSorter({name: one.follows for name, one in sources.items()}).static_order())
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            problem = f"steps wait for each other in a circle: {' → '.join(circle[:12])}"
            if len(circle) == 2:
                problem = "the step waits for itself; its own folder is $(self.out)"
            if all(sources[name].round for name in circle):
                problem += "; carry brings a value from the round before"
            raise Mistakes(self.document, [*self.problems, (sources[circle[0]].place, problem)]) from None


def _step_references(data: Mapping[str, Any]) -> Iterator[tuple[Place, str]]:
    for key, value in data.items():
        if key in ("run", "setup") and isinstance(value, str):
            yield from (((key,), name) for name in compile_script(value).variables)
        elif key == "search" and isinstance(value, dict):
            yield from (((key, *place), name) for place, name in _step_references(value))
        else:
            yield from references_in(value, (key,))


def _whole_collection(text: str, lookup: Lookup) -> Any:
    """If the text is one reference to a list or mapping, that with a reference in place of each entry. Else None."""
    if not re.fullmatch(r"\$\((params|steps|round)\.[\w.-]+\)", text):
        return None
    try:
        value = lookup(text[2:-1])
    except BadReference:
        return None
    if isinstance(value, dict):
        return {key: f"{text[:-1]}.{key})" for key in value}
    return [f"{text[:-1]}.{index})" for index in range(len(value))] if isinstance(value, list) else None


def _kind_problem(at: Place, data: Mapping[str, Any], kinds: list[str]) -> Problem:
    if kinds:
        return (*at, kinds[1]), f"a step has one kind, but this has {' and '.join(kinds)}"
    for key in data:
        if key not in STEP_MODELS["run"].model_fields and (hint := suggest(key, [*STEP_MODELS, "repeat"])).endswith(
            "?"
        ):
            return (*at, key), f"unknown key{hint}"
    return at, f"a step needs one of the keys {', '.join(STEP_MODELS)}"
