"""The base class and the value types that workflow and site files share."""

import re
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)

from hpcdl.spec.descriptions import add_descriptions
from hpcdl.spec.scalars import as_text


class Model(BaseModel):
    """A mapping in a workflow or site file. It is frozen, refuses unknown keys, and is built on first use for speed.

    `model_dump(mode="json", by_alias=True, exclude_defaults=True)` must validate back to an equal object. That dump
    identifies a step, so a key added later with a default leaves stored runs valid.

    The docstring below each key is its description for users: see `descriptions.py`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, json_schema_extra=add_descriptions)

    @model_validator(mode="before")
    @classmethod
    def _note_keys(cls, data: Any, info: ValidationInfo) -> Any:
        # An error about an unknown key does not say which model refused it, and the suggestion needs that.
        if info.context and "keys" in info.context and isinstance(data, dict):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            for key in data.keys() - set(known):
                info.context["keys"].setdefault(key, []).extend(known)
        return data

    def dump(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)


_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_WITH_UNITS = re.compile(r"(\d+(?:\.\d+)?) *([dhms]) *")
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")


def parse_duration(value: Any) -> float:
    text = value.strip() if isinstance(value, str) else ""
    if clock := _CLOCK.fullmatch(text):
        seconds = float(sum(int(part or 0) * unit for part, unit in zip(clock.groups(), _UNITS.values(), strict=True)))
    elif text and not _WITH_UNITS.sub("", text):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in _WITH_UNITS.findall(text))
    else:
        raise ValueError(f"{value!r} is not a time; write it like 90s, 2h30m, 12:00:00 or 1-00:00:00")
    if seconds <= 0:
        raise ValueError("a time must be more than zero")
    return seconds


def format_duration(seconds: float) -> str:
    """A duration as people read it, such as `2h30m` or `45s`."""
    if seconds < 10:
        return f"{round(seconds, 1):g}s"
    left, parts = round(seconds), []
    for unit, size in _UNITS.items():
        count, left = divmod(left, size)
        if count:
            parts.append(f"{count}{unit}")
    return "".join(parts)


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


def _check_function(reference: str, info: ValidationInfo) -> str:
    if not re.fullmatch(r"(?s).+\.py:[^\W\d]\w*", reference):
        raise ValueError(f"'{reference}' should name a function as file.py:function")
    locate = (info.context or {}).get("function")
    return locate(reference) if locate else reference


def is_installed(reference: str) -> bool:
    """Whether a reference has the form `package.module:name`, and so names no file."""
    return ".py:" not in reference and bool(re.fullmatch(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*", reference))


def check_callable(reference: str, info: ValidationInfo) -> str:
    if is_installed(reference):
        return reference
    if ".py:" not in reference:
        raise ValueError(f"'{reference}' should name a function as file.py:function, or as package.module:name")
    return _check_function(reference, info)


def _word(value: Any) -> Any:
    return as_text(value) if isinstance(value, int | float) else value


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Duration = Annotated[
    float,
    BeforeValidator(parse_duration),
    PlainSerializer(lambda seconds: f"{seconds:f}s", return_type=str),
    WithJsonSchema({"type": "string", "examples": ["90s", "2h30m", "12:00:00"]}),
]
"""A number of seconds, written like `2h30m`."""

Integer = Annotated[int, BeforeValidator(_refuse_bool)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_refuse_bool)]
Natural = Annotated[int, Field(ge=0), BeforeValidator(_refuse_bool)]

Word = Annotated[str, BeforeValidator(_word, json_schema_input_type=str | float | bool)]
"""Text, which may be written as a number or as true or false."""
Texts = Annotated[list[str], BeforeValidator(as_list, json_schema_input_type=str | list[str])]
"""One text or a list of them."""

FunctionRef = Annotated[str, AfterValidator(_check_function)]
"""`file.py:function`. The engine checks it, freezes the file, and hands a step the absolute path of the copy."""

CallableRef = Annotated[str, AfterValidator(check_callable)]
"""A `FunctionRef`, or `package.module:name` for a function or class that is installed where the step runs."""
