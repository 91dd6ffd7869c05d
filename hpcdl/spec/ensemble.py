"""The `train` part of a step with `foreach`: a template, from which each item makes one training."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, ValidationInfo

from hpcdl.spec.document import Place
from hpcdl.spec.foreach import Item, describe_item
from hpcdl.spec.references import BadReference, Lookup, descend, references_in, substitute
from hpcdl.spec.train import TrainSpec
from hpcdl.spec.validation import error_at_places, problems_with


def varies(value: Any) -> bool:
    """Whether a part of the template differs between members."""
    return any(name.startswith("item.") for _, name in references_in(value))


def as_template(value: Any, lookup: Lookup, place: Place = ("train",)) -> Any:
    """Fills in the references that all members share, unless the result would later be taken for a reference."""
    if isinstance(value, dict):
        return {key: as_template(inner, lookup, (*place, key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [as_template(inner, lookup, (*place, index)) for index, inner in enumerate(value)]
    if varies(value):
        return value
    filled = substitute(value, lookup, place)
    return value if any(references_in(filled)) else filled


def _known_problems(keys: Any, unknown: list[Place], function: Callable[[str], str] | None) -> dict[Place, str]:
    """The problems with a `train` mapping, except those that depend on the values at the `unknown` places."""
    return {
        place: text
        for place, text in problems_with(TrainSpec, keys, function).items()
        if text.startswith("unknown key") or not any(place[: len(at)] == at[: len(place)] for at in unknown)
    }


def _check_template(template: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
    locate = (info.context or {}).get("function")
    function = locate and (lambda reference: reference if varies(reference) else locate(reference))
    if problems := _known_problems(template, [place for place, _ in references_in(template)], function):
        raise error_at_places(problems)
    return template


Template = Annotated[
    dict[str, Any],
    BeforeValidator(lambda keys: keys, json_schema_input_type=TrainSpec),
    AfterValidator(_check_template),
]


def member_keys(template: Mapping[str, Any], values: Mapping[str, Any], item: Item) -> dict[str, Any]:
    """The `train` mapping of one member. `values` are those of the references that are not to its item."""
    return dict(substitute(template, lambda name: descend(item, name, 1) if name.startswith("item.") else values[name]))


def problems_of_members(
    template: Mapping[str, Any], values: Mapping[str, Any], items: list[Item], function: Callable[[str], str]
) -> dict[Place, str]:
    """For each place in the step, the first member's problem there. `function` is called on each FunctionRef."""
    problems: dict[Place, str] = {}
    for item in items:
        try:
            keys = member_keys(template, values, item)
        except BadReference as error:
            problems.setdefault(("train", *error.place), str(error))
            continue
        unknown = [place for place, name in references_in(keys) if ".results." in name]
        for place, text in _known_problems(keys, unknown, function).items():
            problems.setdefault(("train", *place), f"with {describe_item(item)}: {text}")
    return problems
