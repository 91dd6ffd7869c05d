"""A workflow file: its params, its steps and their order."""

import graphlib
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from hpcdl.errors import HpcdlError, suggest
from hpcdl.spec.base import Model, Word, as_list
from hpcdl.spec.document import Document, Place, as_typed
from hpcdl.spec.ensemble import as_template
from hpcdl.spec.params import resolve_params
from hpcdl.spec.references import (
    BadReference,
    Lookup,
    descend,
    from_environment,
    in_round,
    is_deferred,
    references_in,
    substitute,
)
from hpcdl.spec.repeat import Repeat, Round, without_carried_nulls
from hpcdl.spec.scalars import as_text
from hpcdl.spec.script import has_script
from hpcdl.spec.search import has_command
from hpcdl.spec.shell import compile_script
from hpcdl.spec.steps import KIND_MODELS, STEP_MODELS, TEMPLATE_KEYS, Step, StepName
from hpcdl.spec.track import read_track
from hpcdl.spec.validation import Mistakes, validate

MAX_STEPS = 10_000

Problem = tuple[Place, str]


def _run_name(name: str) -> str:
    if not re.fullmatch(r"[^./\0][^/\0]{0,99}", name):
        raise ValueError("the name becomes a folder, so it has 1 to 100 characters, no / and no leading dot")
    return name


class Outline(Model):
    name: Annotated[Word, AfterValidator(_run_name)] | None = None
    params: dict[str, Any] | None = None
    track: Any = None
    steps: Annotated[dict[StepName, dict[Any, Any]], Field(min_length=1)]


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
    """Steps that only come first, as their round does. When one of them reruns, this step need not."""

    @property
    def follows(self) -> list[str]:
        return list(dict.fromkeys([*self.needs, *self.waits]))


class Workflow:
    """Building one checks what the order of steps depends on. `check.check_workflow` checks the rest."""

    def __init__(self, document: Document, file: Path, overrides: Mapping[str, Any], environ: Mapping[str, str]):
        self.document, self.file, self.folder, self.environ = document, file, file.parent, environ
        if not isinstance(document.data, dict):
            raise document.error((), "a workflow is a mapping with the key 'steps'")
        self.params = resolve_params(document, overrides, environ)
        try:
            name = substitute(document.data.get("name"), self.lookup, ("name",))
        except BadReference as error:
            raise document.error(error.place, str(error)) from None
        outline = validate(Outline, {**document.data, "name": name}, document)
        self.repeats = {
            name: Repeat.read(name, document, self.lookup) for name, data in outline.steps.items() if "repeat" in data
        }
        total = len(outline.steps) + sum(len(one.spec.steps) * one.spec.rounds - 1 for one in self.repeats.values())
        if total > MAX_STEPS:
            raise document.error(("steps",), f"{total:,} steps are more than the limit of {MAX_STEPS:,}")
        self.name = outline.name or (file.parent.name if file.stem == "workflow" else file.stem) or "workflow"
        self.track = read_track(document, self.lookup)
        self.problems: list[Problem] = []
        self._written: dict[str, Repeat | None] = dict.fromkeys(outline.steps)
        """Every name in the file, with the repeat that it stands in."""
        self._check_repeats()
        sources = {source.name: source for source in self._read_steps(outline.steps)}
        self.steps = {name: sources[name] for name in self._order(sources)}
        """Each comes after those that it follows."""

    def lookup(self, name: str) -> Any:
        """The references that are known before anything runs."""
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

        `from_steps` is asked as `value_of` says.
        """
        source = self.steps[name]
        lookup = partial(self.value_of, round=source.round, from_steps=from_steps)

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

    def value_of(self, reference: str, round: Round | None, from_steps: Lookup) -> Any:
        """The value of a reference that stands in a round, or outside all.

        `from_steps` gets a repeated step with its round, as `steps.fit.3.out`, and `$(rounds.fit.out)` as
        `steps.fit.3.rounds`.
        """
        scope, step, *rest = reference.split(".")
        if scope in ("steps", "rounds"):
            if problem := self._step_problem(reference):
                raise BadReference(problem)
            return from_steps(
                ".".join(["steps", self._seen_from(step, round), *(rest if scope == "steps" else [scope])])
            )
        if scope != "round":
            return self.lookup(reference)
        if round is None:
            raise BadReference(f"$({reference}) can only stand in the steps of a repeat")
        written, read_in = round.carried(reference)
        value = substitute(written, partial(self.value_of, round=read_in, from_steps=from_steps))
        return _part_of_carried(value, reference)

    def steps_behind(self, reference: str, round: Round | None) -> list[str]:
        """Those that must be done before the reference has a value."""
        scope, step = reference.split(".")[:2]
        if scope == "round" and round and step in round.repeat.spec.carry:
            written, read_in = round.carried(reference)
            return [need for _, inner in references_in(written) for need in self.steps_behind(inner, read_in)]
        if scope not in ("steps", "rounds") or step not in self._written or step in self.repeats:
            return []
        if scope == "rounds" and (repeat := self._written[step]):
            return [in_round(step, number + 1) for number in range(self._last_round(repeat, round))]
        return [self._seen_from(step, round)]

    def steps_of_until(self, round: Round | None) -> list[str]:
        """Those that must be done before `until` can be read in this round."""
        references = references_in(round.repeat.spec.until) if round else ()
        return [need for _, name in references for need in self.steps_behind(name, round)]

    def ends_with(self, round: Round, from_steps: Lookup) -> bool:
        """Whether the repeat's `until` is true in this round."""
        place = (*round.repeat.place, "until")
        try:
            value = substitute(round.repeat.spec.until, partial(self.value_of, round=round, from_steps=from_steps))
        except BadReference as error:
            raise self.document.error(place, str(error)) from None
        if round.repeat.spec.until is not None and not isinstance(value, bool):
            shown = f"the text {value[:60]!r}" if isinstance(value, str) else as_text(value)[:60] or "null"
            raise self.document.error(place, f"expected true or false, but round {round.number} gave {shown}")
        return bool(value)

    def named(self, name: str) -> list[str]:
        """The steps that a user's word means: one step, a repeated step in all its rounds, or a whole repeat."""
        if name in self.steps:
            return [name]
        if not (repeat := self.repeats.get(name) or self._written.get(name)):
            hint = suggest(name, self.steps if "." in name else self._written)
            raise HpcdlError(f"{self.document.name} has no step '{name}'{hint}")
        steps = repeat.spec.steps if name in self.repeats else [name]
        return [in_round(step, number + 1) for number in range(repeat.spec.rounds) for step in steps]

    def with_upstream(self, names: set[str]) -> set[str]:
        wanted = set(names)
        for name in reversed(self.steps):
            if name in wanted:
                wanted.update(self.steps[name].follows)
        return wanted

    def _last_round(self, repeat: Repeat, round: Round | None) -> int:
        """Outside the repeat it is the last that may take place. The engine knows if `until` ends it sooner."""
        return round.number if round and round.repeat is repeat else repeat.spec.rounds

    def _seen_from(self, step: str, round: Round | None) -> str:
        repeat = self._written[step]
        return in_round(step, self._last_round(repeat, round)) if repeat else step

    def _step_problem(self, reference: str) -> str | None:
        """What is wrong with a reference that starts with `steps` or `rounds`."""
        scope, step, *rest = reference.split(".")
        if step not in self._written:
            return f"there is no step '{step}'{suggest(step, self._written)}"
        if step in self.repeats:
            steps = ", ".join(self.repeats[step].spec.steps)
            return f"$({reference}): a repeat has no output of its own; name one of its steps: {steps}"
        if scope == "rounds" and not self._written[step]:
            return f"$({reference}): step {step} is in no repeat; its output is $(steps.{step}.out)"
        if scope == "rounds" and rest != ["out"]:
            return f"$({reference}): the rounds of a step only have 'out', a folder with the output of each"
        if rest != ["out"] and not (len(rest) > 1 and rest[0] == "results"):
            return f"$({reference}): a step has no '{'.'.join(rest)}'{suggest('.'.join(rest), ['out', 'results.KEY'])}"
        return None

    def _check_repeats(self) -> None:
        """Notes the names of their steps. Raises Mistakes for what would be a mistake in every one of those."""
        problems: list[Problem] = []
        for repeat in self.repeats.values():
            for name, data in repeat.spec.steps.items():
                if name in self._written:
                    problems.append(((*repeat.place, "steps", name), "another step of the workflow has this name"))
                if "repeat" in data:
                    problems.append(((*repeat.place, "steps", name, "repeat"), "a repeat cannot hold another"))
                self._written.setdefault(name, repeat)
        for repeat in self.repeats.values():
            for place, reference in repeat.own_references():
                if problem := self._carry_problem(repeat, place[len(repeat.place) :], reference):
                    problems.append((place, problem))
        if problems:
            raise Mistakes(self.document, problems)

    def _carry_problem(self, repeat: Repeat, place: Place, reference: str) -> str | None:
        """What is wrong with a reference in `carry` or `until`."""
        scope, name = reference.split(".")[:2]
        is_first = place[2:3] == ("first",)
        if is_first and (scope == "round" or (scope in ("steps", "rounds") and name in repeat.spec.steps)):
            return f"$({reference}) has no value before the first round"
        if place[0] == "carry" and scope == "round" and name != "number":
            return f"$({reference}): a carried value cannot be made from another; have a step pass it on"
        try:
            value = self.value_of(reference, Round(repeat, 1) if scope == "round" else None, lambda name: f"$({name})")
        except BadReference as error:
            return str(error)
        if place[0] == "until" and not (_is_awaited_result(value) or isinstance(value, bool)):
            return f"expected true or false, which $({reference}) is not"
        return None

    def _read_steps(self, steps: Mapping[str, dict[str, Any]]) -> Iterator[StepSource]:
        for name, data in steps.items():
            if name in self.repeats:
                yield from self._unroll(self.repeats[name])
            else:
                yield self._read_step(name, data, ("steps", name), None)

    def _unroll(self, repeat: Repeat) -> Iterator[StepSource]:
        """The steps that open a round wait for those that close the one before, and for what `until` needs."""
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
            waits += self.steps_of_until(round)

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
            if other not in self._written:
                self.problems.append(((*place, "after"), f"there is no step '{other}'{suggest(other, self._written)}"))
                continue
            needs += [self._seen_from(step, round) for step in self._steps_of(other)]
        needs += [need for _, text in references for need in self.steps_behind(text, round)]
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


def _part_of_carried(value: Any, reference: str) -> Any:
    """Before the run, a result that is still awaited stands for all its parts."""
    scope, name, *rest = reference.split(".")
    try:
        return descend({name: value}, reference, 1)
    except BadReference:
        for length in range(len(rest)):
            with suppress(BadReference):
                if _is_awaited_result(outer := descend({name: value}, ".".join([scope, name, *rest[:length]]), 1)):
                    return outer
        raise


def _is_awaited_result(value: Any) -> bool:
    return isinstance(value, str) and is_deferred(value) and ".results." in value


def _step_references(data: Mapping[str, Any]) -> Iterator[tuple[Place, str]]:
    for key, value in data.items():
        if key in ("run", "setup") and isinstance(value, str):
            yield from (((key,), name) for name in compile_script(value).variables)
        elif key == "search" and isinstance(value, dict):
            yield from (((key, *place), name) for place, name in _step_references(value))
        else:
            yield from references_in(value, (key,))


def _whole_collection(text: str, lookup: Lookup) -> Any:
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
