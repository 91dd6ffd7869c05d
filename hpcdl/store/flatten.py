"""Turns nested mappings into values with dotted names, such as `train.optimizer.lr`."""

import math
from collections.abc import Iterator
from typing import Any


def flatten(value: Any, name: str = "", *, lists: bool = True, depth: float = math.inf) -> Iterator[tuple[str, Any]]:
    """The values in nested mappings, by dotted name, down to `depth` levels. Step identities are built from this.

    With `lists`, a list of mappings is opened too, by each mapping's `name` or else by its index. The names are then
    also a value of their own, as their order may matter.
    """
    if lists and isinstance(value, list) and value and all(isinstance(entry, dict) for entry in value):
        named = {entry["name"]: entry for entry in value if isinstance(entry.get("name"), str)}
        if name and len(named) == len(value) > 1:
            yield name, list(named)
        value = named if len(named) == len(value) else dict(enumerate(value))
    if isinstance(value, dict) and (value or not name) and depth > 0:
        for key, inner in value.items():
            yield from flatten(inner, f"{name}.{key}" if name else str(key), lists=lists, depth=depth - 1)
    else:
        yield name, value
