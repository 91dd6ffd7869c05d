"""`repeat`: steps that run once in each round, and the values that one round carries to the next.

A repeat is unrolled when the workflow is read. Its step `fit` becomes the ordinary steps `fit.1`, `fit.2`, ….
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from hpcdl.errors import suggest
from hpcdl.spec.base import Count, Model, Texts
from hpcdl.spec.document import Document, Place
from hpcdl.spec.references import REFERENCE, BadReference, Lookup, in_round, references_in, substitute
from hpcdl.spec.steps import StepName
from hpcdl.spec.validation import Mistakes, validate

MAX_ROUNDS = 1_000

_COMMANDS: tuple[Place, ...] = (("run",), ("search", "run"), ("train", "script"))


def _carried_name(name: str) -> str:
    if name == "number":
        raise ValueError("$(round.number) counts the rounds, so a carried value needs another name")
    if not re.fullmatch(r"[\w-]+", name):
        raise ValueError("a carried value's name has letters, digits, _ and -")
    return name


def _condition(value: Any) -> Any:
    if not (value is None or isinstance(value, bool) or (isinstance(value, str) and REFERENCE.fullmatch(value))):
        raise ValueError("expected one reference to a value that is true or false, as in $(steps.STEP.results.KEY)")
    return value


class Carried(Model):
    """A value that each round hands to the next."""

    first: Any = None
    """The value in round 1. Default: `null`."""
    then: Any
    """The value in each later round. References in it are read in the round before."""


class RepeatSpec(Model):
    rounds: Annotated[Count, Field(le=MAX_ROUNDS)]
    """The number of rounds, up to 1,000. Raising it later runs only the new ones. It may come from a param, but not
    from a step's result."""
    until: Annotated[str | bool | None, BeforeValidator(_condition)] = None
    """One reference to a result that is `true` or `false`. The first round in which it is true is the last. Any other
    value is an error."""
    carry: dict[Annotated[str, AfterValidator(_carried_name)], Carried] = Field(default_factory=dict)
    """Values that one round hands to the next, by name. A step reads one as `$(round.NAME)`. Each has `first` and
    `then`, and none may refer to another."""
    steps: Annotated[dict[StepName, dict[Any, Any]], Field(min_length=1)]
    """The steps of one round, of any kind but `repeat`. Their names must be unique in the whole workflow. Those of
    every round count towards the limit of 10,000 steps."""


class RepeatStep(Model):
    repeat: RepeatSpec
    """Runs several steps [again and again, in rounds](rounds.md)."""
    after: Texts = Field(default_factory=list)
    """Steps that all the repeated steps wait for."""


@dataclass(frozen=True)
class Repeat:
    name: str
    spec: RepeatSpec
    after: list[str]

    @classmethod
    def read(cls, name: str, document: Document, lookup: Lookup) -> "Repeat":
        """Reads the repeat that is the step `name` of a workflow file. Raises Mistakes."""
        at, data = ("steps", name), dict(document.data["steps"][name])
        try:
            data["after"] = substitute(data.get("after", []), lookup, ("after",))
            if isinstance(keys := data["repeat"], dict) and "rounds" in keys:
                data["repeat"] = {**keys, "rounds": substitute(keys["rounds"], lookup, ("repeat", "rounds"))}
        except BadReference as error:
            raise Mistakes(document, [((*at, *error.place), str(error))]) from None
        step = validate(RepeatStep, data, document, at)
        return cls(name, step.repeat, step.after)

    @property
    def place(self) -> Place:
        return ("steps", self.name, "repeat")

    def own_references(self) -> Iterator[tuple[Place, str]]:
        """The references in `until` and `carry`, with their places."""
        yield from references_in(self.spec.until, (*self.place, "until"))
        for name, carried in self.spec.carry.items():
            yield from references_in(dict(carried), (*self.place, "carry", name))


@dataclass(frozen=True)
class Round:
    repeat: Repeat
    number: int

    @property
    def steps(self) -> list[str]:
        return [in_round(step, self.number) for step in self.repeat.spec.steps]

    @property
    def previous(self) -> "Round | None":
        return Round(self.repeat, self.number - 1) if self.number > 1 else None

    def carried(self, reference: str) -> tuple[Any, "Round | None"]:
        """The value that `$(round.NAME…)` stands for as it is written, and the round in which that is read."""
        name, carry = reference.split(".")[1], self.repeat.spec.carry
        if reference == "round.number":
            return self.number, None
        if name not in carry:
            raise BadReference(f"$({reference}): the repeat carries no '{name}'{suggest(name, ['number', *carry])}")
        return (carry[name].then, self.previous) if self.previous else (carry[name].first, None)


def without_carried_nulls(data: dict[str, Any], lookup: Lookup, references: Collection[str]) -> dict[str, Any]:
    """A step's keys without those whose whole value is a carried null. Raises BadReference where one cannot stand."""
    needed = dict.fromkeys(_COMMANDS, "there is no command") | {("foreach",): "there are no items"}
    if "self.data" in references:
        needed |= dict.fromkeys([("data",), ("train", "data")], "$(self.data) has no value")

    def without(value: Any, place: Place) -> Any:
        if isinstance(value, dict):
            nulls = [key for key in value if _is_carried_null(value[key], lookup)]
            for key in (key for key in nulls if (*place, key) in needed):
                raise BadReference(f"{value[key]} is null, so {needed[*place, key]}", (*place, key))
            return {key: without(inner, (*place, key)) for key, inner in value.items() if key not in nulls}
        if isinstance(value, list):
            return [without(inner, (*place, index)) for index, inner in enumerate(value)]
        # The references of a script are checked where its shell syntax is known.
        if isinstance(value, str) and place not in (*_COMMANDS, ("setup",)) and not REFERENCE.fullmatch(value):
            for found in (found[0] for found in REFERENCE.finditer(value) if _is_carried_null(found[0], lookup)):
                raise BadReference(f"{found} is null, so it cannot be part of a text; carry the whole text", place)
        return value

    return dict(without(data, ()))


def _is_carried_null(value: Any, lookup: Lookup) -> bool:
    if not (isinstance(value, str) and value.startswith("$(round.") and REFERENCE.fullmatch(value)):
        return False
    try:
        return lookup(value[2:-1]) is None
    except BadReference:  # it is reported, with its place, when the value is filled in
        return False
