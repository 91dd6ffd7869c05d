"""Turns pydantic's errors into messages with file, line and the nearest right spelling."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import InitErrorDetails

from hpcdl.errors import HpcdlError, suggest
from hpcdl.spec.document import Document, Place, Problem

M = TypeVar("M", bound=BaseModel)

_MOST_SHOWN = 20
_REQUIRED = "this key is required"
_EXPECTED = {
    "string_type": "text",
    "int_type": "a whole number",
    "int_parsing": "a whole number",
    "int_from_float": "a whole number",
    "float_type": "a number",
    "float_parsing": "a number",
    "bool_type": "true or false",
    "bool_parsing": "true or false",
    "list_type": "a list",
    "tuple_type": "a list",
    "dict_type": "a mapping",
    "model_type": "a mapping",
    "model_attributes_type": "a mapping",
}


class Mistakes(HpcdlError):
    """Everything that is wrong with a document, in the order of its lines."""

    def __init__(self, document: Document, problems: Collection[Problem]) -> None:
        self.problems = sorted(dict.fromkeys(problems), key=lambda problem: document.line(problem[0]))
        lines = [document.describe(*problem) for problem in self.problems[:_MOST_SHOWN]]
        if len(self.problems) > _MOST_SHOWN:
            lines.append(f"… and {len(self.problems) - _MOST_SHOWN} more")
        super().__init__("\n".join(lines))


def validate(
    model: type[M], data: Any, document: Document, at: Place = (), function: Callable[[str], str] | None = None
) -> M:
    """Makes a `model` of the data at the place `at`, or raises Mistakes. `function` may rewrite each FunctionRef."""
    if isinstance(result := _model_or_problems(model, data, function), dict):
        raise Mistakes(document, [((*at, *place), text) for place, text in result.items()])
    return result


def problems_with(model: type[M], data: Any, function: Callable[[str], str] | None = None) -> dict[Place, str]:
    """What keeps data that is in no document from being a `model`. `function` is as for `validate`."""
    return result if isinstance(result := _model_or_problems(model, data, function), dict) else {}


def _model_or_problems(model: type[M], data: Any, function: Callable[[str], str] | None) -> M | dict[Place, str]:
    known_keys: dict[Any, list[str]] = {}
    try:
        return model.model_validate(data, context={"keys": known_keys, "function": function})
    except ValidationError as failure:
        return _problems(failure, data, known_keys)


def error_at_places(problems: Mapping[Place, str]) -> ValidationError:
    """An error for a validator to raise. Unlike a ValueError, it says where inside the value each mistake is."""
    details = [
        InitErrorDetails(type="value_error", loc=place, input=None, ctx={"error": ValueError(text)})
        for place, text in problems.items()
    ]
    return ValidationError.from_exception_data("keys", details)


def _problems(failure: ValidationError, data: Any, known_keys: Mapping[Any, list[str]]) -> dict[Place, str]:
    by_place: dict[Place, list[Any]] = {}
    for error in failure.errors(include_url=False):
        by_place.setdefault(_place_of(error, data), []).append(error)
    problems = {place: _explain(place, errors, known_keys) for place, errors in by_place.items()}
    for place, errors in by_place.items():
        # A union reports every form that did not fit. The one that got furthest is what the user meant.
        wrong_form = all(error["type"] in (*_EXPECTED, "literal_error") for error in errors)
        has_deeper = any(len(other) > len(place) and other[: len(place)] == place for other in by_place)
        is_misspelt = errors[0]["type"] == "missing" and any(
            other[:-1] == place[:-1] and text.endswith(f"'{place[-1]}'?") for other, text in problems.items()
        )
        if (wrong_form and has_deeper) or is_misspelt:
            del problems[place]
    return problems


def _place_of(error: Mapping[str, Any], data: Any) -> Place:
    """The error's location without the names of union members and validators that pydantic puts in."""
    place = []
    for part in error["loc"]:
        in_list = isinstance(data, list) and isinstance(part, int) and part < len(data)
        if in_list or (isinstance(data, dict) and part in data):
            place.append(part)
            data = data[part]
    return (*place, error["loc"][-1]) if _is_missing(error) else tuple(place)


def _is_missing(error: Mapping[str, Any]) -> bool:
    return bool(error["type"] == "missing" or (error["loc"] and error["msg"].endswith(_REQUIRED)))


def _explain(place: Place, errors: Sequence[Any], known_keys: Mapping[Any, list[str]]) -> str:
    by_type = {error["type"]: error for error in reversed(errors)}
    value = errors[0]["input"]
    if by_type.keys() & {"extra_forbidden", "invalid_key"}:
        return f"unknown key{suggest(place[-1], dict.fromkeys(known_keys.get(place[-1], [])), most=20)}"
    if "missing" in by_type:
        return _REQUIRED
    choices = [
        choice.strip("'")
        for error in errors
        if error["type"] == "literal_error"
        for choice in re.split(r", | or ", error["ctx"]["expected"])
    ]
    if choices and suggest(value, choices).endswith("?"):
        return f"{_show(value)} is not a choice{suggest(value, choices)}"
    for error in errors:
        if error["type"] not in (*_EXPECTED, "literal_error"):
            text = error["msg"].removeprefix("Value error, ")
            return text if error["type"] == "value_error" else re.sub(r"^(Input|String|List|Dictionary) ", "", text)
    expected = " or ".join(dict.fromkeys([*choices, *(_EXPECTED[kind] for kind in by_type if kind in _EXPECTED)]))
    needs_quotes = "string_type" in by_type and isinstance(value, int | float)
    return f"expected {expected}, not {_show(value)}{'; put it in quotes' if needs_quotes else ''}"


def _show(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    if value is None or isinstance(value, bool):
        return "an empty value" if value is None else str(value).lower()
    return repr(value if len(str(value)) < 60 else f"{str(value)[:57]}…")
