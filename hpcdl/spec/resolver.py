"""What a reference means where it stands in a workflow: its value, and the steps that it waits for."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from hpcdl.errors import suggest
from hpcdl.spec.document import Document, Place, Problem
from hpcdl.spec.references import BadReference, Lookup, descend, in_round, is_deferred, references_in, substitute
from hpcdl.spec.repeat import Repeat, Round
from hpcdl.spec.scalars import as_text
from hpcdl.spec.validation import Mistakes


class Resolver:
    """Resolves the references to steps, rounds and carried values. It leaves all others to `lookup`."""

    def __init__(self, document: Document, names: Iterable[str], repeats: Mapping[str, Repeat], lookup: Lookup):
        self.document, self.repeats, self.lookup = document, repeats, lookup
        self.written: dict[str, Repeat | None] = dict.fromkeys(names)
        """Every name in the file, with the repeat that it stands in."""
        self._check_repeats()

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
                ".".join(["steps", self.seen_from(step, round), *(rest if scope == "steps" else [scope])])
            )
        if scope != "round":
            return self.lookup(reference)
        if round is None:
            raise BadReference(f"$({reference}) can only stand in the steps of a repeat")
        written, read_in = round.carried(reference)
        value = substitute(written, partial(self.value_of, round=read_in, from_steps=from_steps))
        return _part_of_carried(value, reference)

    def steps_behind(self, reference: str, round: Round | None) -> list[str]:
        """The steps that must be done before the reference has a value."""
        scope, step = reference.split(".")[:2]
        if scope == "round" and round and step in round.repeat.spec.carry:
            written, read_in = round.carried(reference)
            return [need for _, inner in references_in(written) for need in self.steps_behind(inner, read_in)]
        if scope not in ("steps", "rounds") or step not in self.written or step in self.repeats:
            return []
        if scope == "rounds" and (repeat := self.written[step]):
            return [in_round(step, number + 1) for number in range(self._last_round(repeat, round))]
        return [self.seen_from(step, round)]

    def steps_of_until(self, round: Round | None) -> list[str]:
        """The steps that must be done before `until` can be read in this round."""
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

    def seen_from(self, step: str, round: Round | None) -> str:
        """The step that a name means inside a round, or outside all: `fit.3` for `fit` in round 3."""
        repeat = self.written[step]
        return in_round(step, self._last_round(repeat, round)) if repeat else step

    def _last_round(self, repeat: Repeat, round: Round | None) -> int:
        """The current round, or outside the repeat its last one. Only the engine knows if `until` ends it sooner."""
        return round.number if round and round.repeat is repeat else repeat.spec.rounds

    def _step_problem(self, reference: str) -> str | None:
        """What is wrong with a reference that starts with `steps` or `rounds`."""
        scope, step, *rest = reference.split(".")
        if step not in self.written:
            return f"there is no step '{step}'{suggest(step, self.written)}"
        if step in self.repeats:
            steps = ", ".join(self.repeats[step].spec.steps)
            return f"$({reference}): a repeat has no output of its own; name one of its steps: {steps}"
        if scope == "rounds" and not self.written[step]:
            return f"$({reference}): step {step} is in no repeat; its output is $(steps.{step}.out)"
        if scope == "rounds" and rest != ["out"]:
            return f"$({reference}): the rounds of a step only have 'out', a folder with the output of each"
        if rest != ["out"] and not (len(rest) > 1 and rest[0] == "results"):
            return f"$({reference}): a step has no '{'.'.join(rest)}'{suggest('.'.join(rest), ['out', 'results.KEY'])}"
        return None

    def _check_repeats(self) -> None:
        """Adds the repeats' steps to `written`. Raises Mistakes for wrong names, and wrong `carry` or `until`."""
        problems: list[Problem] = []
        for repeat in self.repeats.values():
            for name, data in repeat.spec.steps.items():
                if name in self.written:
                    problems.append(((*repeat.place, "steps", name), "another step of the workflow has this name"))
                if "repeat" in data:
                    problems.append(((*repeat.place, "steps", name, "repeat"), "a repeat cannot hold another"))
                self.written.setdefault(name, repeat)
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


def _part_of_carried(value: Any, reference: str) -> Any:
    """The part of a carried value that a reference names. A result that is not there yet stands for all its parts."""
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
