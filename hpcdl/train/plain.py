"""Turns a callback's attributes into JSON and arrays, and back, with their types."""

import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np


class NotPlain(Exception):
    """A value is not made of numbers, text, arrays and the standard containers."""


def encode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """A value as JSON that keeps its types. Its arrays are copied into `arrays`."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OUSMmV":
        name = f"callbacks/{len(arrays)}"
        arrays[name] = np.array(value, value.dtype.newbyteorder("="))
        return {"array" if isinstance(value, np.ndarray) else "scalar": name}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) is dict:
        return {"dict": [[encode(key, arrays), encode(item, arrays)] for key, item in value.items()]}
    if type(value) is deque:
        return {"deque": [[encode(item, arrays) for item in value], value.maxlen]}
    if type(value) in (list, tuple, set):
        return {type(value).__name__: [encode(item, arrays) for item in value]}
    raise NotPlain


def decode(encoded: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if not isinstance(encoded, dict):
        return encoded
    ((kind, content),) = encoded.items()
    if kind in ("array", "scalar"):
        return arrays[content].copy() if kind == "array" else arrays[content][()]
    if kind == "float":
        return float(content)
    if kind == "dict":
        return {decode(key, arrays): decode(item, arrays) for key, item in content}
    if kind == "deque":
        return deque((decode(item, arrays) for item in content[0]), content[1])
    return {"list": list, "tuple": tuple, "set": set}[kind](decode(item, arrays) for item in content)


def finite(value: Any) -> Any:
    """A value for a results file: plain lists and numbers, with None for NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    value = value if isinstance(value, str | list | None) else np.asarray(value).tolist()
    if isinstance(value, list):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
