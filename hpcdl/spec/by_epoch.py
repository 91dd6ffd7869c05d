"""Keys of `train` that take one whole number, or the numbers from certain epochs on."""

from collections.abc import Mapping
from functools import partial
from typing import Any, TypeVar

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema

Value = TypeVar("Value")
_NUMBER = {"type": "integer", "minimum": 1}


def by_epoch(what: str, example: str) -> tuple[Any, ...]:
    """Pydantic's annotations for a key that is a number or `{epoch: number}`. Epochs are sorted, and count from 1."""
    return (
        PlainValidator(partial(_parse, what, example)),
        PlainSerializer(lambda value: {str(e): n for e, n in value.items()} if isinstance(value, dict) else value),
        WithJsonSchema({"anyOf": [_NUMBER, {"type": "object", "additionalProperties": _NUMBER}]}),
    )


def from_epochs(value: int | dict[int, int]) -> dict[int, int]:
    """The numbers of a key, by the epoch from which each holds. Epochs count from 1."""
    return value if isinstance(value, dict) else {1: value}


def in_epoch(values: Mapping[int, Value], epoch: int) -> Value:
    """The value that holds in an epoch, of values by the epoch from which each holds."""
    return values[max(first for first in values if first <= epoch)]


def _whole(value: Any) -> int | None:
    """The value as a whole number, or None. It may be text, as JSON's keys and environment variables are."""
    if isinstance(value, str) and value.isdecimal():
        return int(value)
    return int(value) if type(value) is int or (type(value) is float and value.is_integer()) else None


def _parse(what: str, example: str, value: Any) -> int | dict[int, int]:
    def positive(given: Any) -> int:
        if (number := _whole(given)) is None or number < 1:
            raise ValueError(f"expected a whole number from 1, or epochs and {what}s as in {example}, not {given!r}")
        return number

    if not isinstance(value, dict):
        return positive(value)
    numbers: dict[int, int] = {}
    for key, given in value.items():
        if (epoch := _whole(key)) is None or epoch < 0:
            raise ValueError(f"{key!r} is not the number of an epoch; write {what}s as in {example}")
        if epoch in numbers:
            raise ValueError(f"epoch {epoch} is given twice")
        numbers[epoch] = positive(given)
    if min(numbers, default=2) > 1:
        raise ValueError(f"the first epoch has no {what}; write {what}s as in {example}")
    # A mapping that begins at 0 counts epochs as Keras's callbacks do.
    return {epoch + 1 - min(numbers): numbers[epoch] for epoch in sorted(numbers)}
