"""Finds the fields whose samples have values in common, so that a shard can store those once.

An entry is one tile of one row of a field, without its window. Entries and samples are numbered alike, by row and then
by tile, so the sample with the number n has the entries n + k * tiles, for the k of its shift and window.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hpcdl.data.convert.layout import Layout
from hpcdl.data.convert.recipe import Recipe, digest
from hpcdl.data.convert.survey import SurveyedInput
from hpcdl.data.readers.base import TEXT

ShapeAndType = tuple[tuple[int, ...], np.dtype]
"""The shape and the type of a sample."""

# The keys of a field that leave the values of its rows as they are.
_VIEW_KEYS = {"shift", "window", "normalize", "channel_axis", "store"}
_SMALLEST_STATIC = 256


@dataclass(frozen=True)
class SharedArray:
    """The entries that one or several fields take their samples from. Its repr is hashed into the keys of shards."""

    rows: dict[str, range]
    """For each field, the rows that a sample takes, counted from the first that any of them takes."""
    shape: tuple[int, ...]
    """The shape of one entry."""
    dtype: np.dtype
    tiles: int
    static: Literal["", "file", "all"] = ""
    """Whether all rows are the same, within each "file" or in "all" files. `tiles` is then the field's own number."""

    @property
    def name(self) -> str:
        """The array's name in a shard, which no field can have."""
        return f"@rows/{min(self.rows)}"

    @property
    def entry_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def extra(self) -> int:
        """How many entries a run of samples takes beyond one for each, or in all if the field is static."""
        return self.tiles if self.static else (max(each.stop for each in self.rows.values()) - 1) * self.tiles


def find_shared(
    recipe: Recipe,
    layout: Layout,
    forms: Mapping[str, ShapeAndType],
    static: Collection[str],
    files: Sequence[SurveyedInput],
) -> list[SharedArray]:
    """The arrays that samples can share. `forms` has the shape and the type of each stored field."""
    origins, groups = _origins(recipe, layout, files), dict[str, dict[str, range]]()
    everywhere, shared = _same_in_all_files(recipe, files), list[SharedArray]()
    for name, (shape, dtype) in forms.items():
        each = layout.fields[name]
        if recipe.fields[name].ragged:
            continue
        if name in static:
            scope: Literal["file", "all"] = "all" if name in everywhere else "file"
            rows = (sum if name in everywhere else max)(file.rows for file in files)
            is_repeated = rows > 1 or (layout.tiles > 1 and not each.tiled)
            if is_repeated and math.prod(shape) * dtype.itemsize >= _SMALLEST_STATIC:
                shared.append(SharedArray({name: range(1)}, shape, dtype, layout.tiles if each.tiled else 1, scope))
        else:
            origin, shift = origins[name]
            # Each field of text numbers its own classes.
            group = groups.setdefault(name if each.dtype == TEXT else origin, {})
            group[name] = range(shift, shift + (recipe.fields[name].window or 1))
    for group in groups.values():
        if sum(map(len, group.values())) > 1:
            low, first = min(each.start for each in group.values()), min(group)
            taken = {name: range(each.start - low, each.stop - low) for name, each in group.items()}
            shape, dtype = forms[first]
            shared.append(SharedArray(taken, shape[bool(recipe.fields[first].window) :], dtype, layout.tiles))
    return shared


def _origins(recipe: Recipe, layout: Layout, files: Sequence[SurveyedInput]) -> dict[str, tuple[str, int]]:
    """For each field: a key that those with the same rows share, and its shift along those rows."""
    origins: dict[str, tuple[str, int]] = {}
    for name, spec in recipe.fields.items():
        keys = {key: value for key, value in spec.dump().items() if key not in _VIEW_KEYS}
        parent, dtype = spec.from_[0] if len(spec.from_) == 1 else None, layout.fields[name].dtype
        only_shifts = keys.keys() <= {"from", "missing"} and isinstance(spec.missing, str)
        if parent and only_shifts and not recipe.fields[parent].window and layout.fields[parent].dtype == dtype:
            origins[name] = origins[parent][0], origins[parent][1] + spec.shift
        else:
            origins[name] = digest(keys, dtype, [_adjustment_digest(name, file) for file in files]), spec.shift
    return origins


def _same_in_all_files(recipe: Recipe, files: Sequence[SurveyedInput]) -> set[str]:
    names: set[str] = set()
    for name, spec in recipe.fields.items():
        is_common = name in files[0].input.shared or f"{name}/0" in files[0].constants
        if (is_common and len({_adjustment_digest(name, file) for file in files}) == 1) or (
            spec.from_ and names.issuperset(spec.from_)
        ):
            names.add(name)
    return names


def _adjustment_digest(name: str, file: SurveyedInput) -> str:
    """A digest of how a file's source is reordered and converted for a field, or "" if it is not."""
    parts = [*file.adjustments.items(), *((key, each.identity) for key, each in file.constants.items())]
    own = {key.removeprefix(name): part for key, part in parts if key.startswith(f"{name}/")}
    return digest(own) if own else ""
