"""Works out every field's shape and type, and the tiles and rows that a sample takes, before anything is read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from hpcdl.data.convert.recipe import Recipe
from hpcdl.data.convert.survey import SampleForm, Survey
from hpcdl.data.readers import errors_at
from hpcdl.data.readers.base import TEXT
from hpcdl.data.readers.gadget import is_standard_block
from hpcdl.errors import HpcdlError
from hpcdl.spec.field import FieldSpec

_LENGTHS_DIFFER = "its rows differ in length; bring them to one with 'pad', or keep them with 'ragged: true'"


@dataclass(frozen=True)
class FieldLayout:
    """The shape and type of one field's samples, and the rows and tiles that they come from."""

    given_dtype: np.dtype
    """The type of a sample before any `map` or cast, widened so that it can hold the value of `missing`."""
    shape: tuple[int, ...] = ()
    dtype: np.dtype = TEXT
    counts: tuple[int, ...] = ()
    """The number of tiles along each axis that the field's own `tile` cuts."""
    tiled: bool = False
    reach: tuple[int, int] = (0, 0)
    """The first and the last row that a sample reads, relative to its own."""
    pad_axis: int | None = None
    channel_axis: int | None = None
    """The axis of the channels, counted from the end."""

    @property
    def bytes(self) -> int:
        return sample_bytes(self.shape, self.dtype)


@dataclass(frozen=True)
class Layout:
    """The layouts of all fields. Its repr is hashed into the keys of finished shards, so its names must stay."""

    fields: dict[str, FieldLayout] = field(default_factory=dict)
    mesh: tuple[int, ...] = ()
    """The number of tiles of a row, along each axis that has several."""
    whole_rows: bool = False
    """Whether a row must be built whole before it is cut into tiles."""
    sample_bytes: int = 0
    """The memory that making one sample takes, roughly, without the `ragged_bytes` of its file."""

    @property
    def tiles(self) -> int:
        return math.prod(self.mesh)

    @property
    def reach(self) -> tuple[int, int]:
        reaches = [0, *(end for each in self.fields.values() for end in each.reach)]
        return min(reaches), max(reaches)


Probe = Callable[[str, Layout], SampleForm]
"""Calls a field's `map` on one sample."""


def sample_bytes(shape: Sequence[int], dtype: np.dtype) -> int:
    return math.prod(16 if size < 0 else size for size in shape) * (dtype.itemsize or 32)


def lay_out(recipe: Recipe, surveys: Sequence[tuple[str, Survey]], probe: Probe) -> Layout:
    layout, inputs_of_maps = Layout(), 0
    for source in sorted(set.intersection(*(set(found["absent"]) for _, found in surveys))):
        if not is_standard_block(source):  # with no file to check it against, it may be misspelt
            raise HpcdlError(f"no file has the variable '{source}', or any particle of its type")
    for name, spec in recipe.fields.items():
        parents = [layout.fields[other] for other in spec.from_]
        shape, dtype = _common_form(name, spec, surveys) if spec.source else ((), TEXT)
        if spec.clock:
            shape, dtype = (2 * len(spec.clock),), np.dtype(np.float32)
        with errors_at(f"field '{name}'"):
            if parents and not spec.map:
                shape, dtype = _stacked_form(spec, parents)
            reaches = [end for parent in parents for end in parent.reach] or [0]
            reach = (min(reaches) + spec.shift, max(reaches) + spec.shift + (spec.window or 1) - 1)
            tiled = any(parent.tiled for parent in parents)
            each = FieldLayout(_with_fill_value(dtype, spec), tiled=tiled, reach=reach)
            if parents and not spec.map:
                each = replace(each, pad_axis=_inherited_padding(parents), channel_axis=parents[0].channel_axis)
            one_mesh = any(found["forms"][name].get("one_mesh") for _, found in surveys if name in found["forms"])
            if spec.stacked and not spec.map and not one_mesh:
                each = replace(each, channel_axis=-1)
        if spec.map:
            inputs_of_maps += sample_bytes(shape, dtype)
            form = probe(name, replace(layout, fields={**layout.fields, name: each}))
            shape, dtype = tuple(form["shape"]), np.dtype(form["dtype"])
            inputs_of_maps += sample_bytes(shape, dtype) * spec.ragged
        with errors_at(f"field '{name}'"):
            each = _finish(spec, each, shape, _with_fill_value(dtype, spec))
        layout = _add(layout, name, spec, each)
    own = sum(each.bytes for each in layout.fields.values())
    return replace(layout, sample_bytes=max(1, own + inputs_of_maps // layout.tiles))


def _common_form(name: str, spec: FieldSpec, surveys: Sequence[tuple[str, Survey]]) -> tuple[tuple[int, ...], np.dtype]:
    forms: dict[tuple[tuple[int, ...], str], str] = {}
    # A file without rows has no say, if any other has.
    filled = [each for each in surveys if each[1]["rows"] and not each[1]["forms"].get(name, {}).get("absent")]  # type: ignore[call-overload]
    for file, survey in filled or surveys:
        if name in survey["lacking"]:
            raise HpcdlError(f"field '{name}': other files have it, but {survey['lacking'][name]}")
        if form := survey["forms"].get(name):
            forms.setdefault((tuple(form["shape"]), form["dtype"]), file)
    if not forms:
        raise HpcdlError(f"field '{name}': no file has the value {spec.source}")
    ((shape, dtype), first), *others = forms.items()
    for (other_shape, other_dtype), file in others:
        if other_shape != shape and not spec.map:
            raise HpcdlError(
                f"field '{name}': samples of {spec.source!r} have the shape {shape} in {first}, "
                f"but {other_shape} in {file}"
                + "; if their lengths are meant to differ, say 'ragged: true'"
                * (other_shape[1:] == shape[1:])
            )
        if (np.dtype(dtype) == TEXT) != (np.dtype(other_dtype) == TEXT):
            text, numbers = (first, file) if np.dtype(dtype) == TEXT else (file, first)
            raise HpcdlError(f"field '{name}': {spec.source!r} is text in {text}, but numbers in {numbers}")
    return shape, np.result_type(*(np.dtype(dtype) for _, dtype in forms))


def _stacked_form(spec: FieldSpec, parents: list[FieldLayout]) -> tuple[tuple[int, ...], np.dtype]:
    shapes = [(-1, *parent.shape[1:]) if spec.takes_any_length and parent.shape else parent.shape for parent in parents]
    if len(set(shapes)) > 1:
        listed = ", ".join(f"'{name}' {parent.shape}" for name, parent in zip(spec.from_, parents, strict=True))
        raise HpcdlError(f"fields with different shapes cannot be stacked: {listed}")
    if len({parent.dtype == TEXT for parent in parents}) > 1:
        raise HpcdlError("text and numbers cannot be stacked; store the text as a field of its own")
    if -1 in shapes[0] and not spec.takes_any_length:
        raise HpcdlError(_LENGTHS_DIFFER)
    if spec.takes_any_length and any(parent.pad_axis is not None for parent in parents):
        raise HpcdlError("it is made from a field that is padded already")
    return (*shapes[0], *[len(parents)] * spec.stacked), np.result_type(*(parent.dtype for parent in parents))


def _inherited_padding(parents: list[FieldLayout]) -> int | None:
    axes = {parent.pad_axis for parent in parents} - {None}
    if len(axes) > 1:
        raise HpcdlError("it is made from fields that are padded on different axes")
    return axes.pop() if axes else None


def _with_fill_value(dtype: np.dtype, spec: FieldSpec) -> np.dtype:
    """A type that holds both the values of `dtype` and the number that is stored for missing ones."""
    if dtype == TEXT or spec.missing in ("error", "drop"):
        return dtype
    if isinstance(spec.missing, str) or spec.missing != int(spec.missing) or dtype.kind == "f":
        wide = np.result_type(dtype, np.float32) if dtype.kind != "f" else dtype
        return (
            wide if isinstance(spec.missing, str) or abs(spec.missing) <= float(np.finfo(wide).max) else np.dtype(float)
        )
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if low <= spec.missing <= high:
        return dtype
    return np.result_type(dtype, np.min_scalar_type(int(spec.missing)) if abs(spec.missing) < 2**63 else float)


def _finish(spec: FieldSpec, each: FieldLayout, shape: tuple[int, ...], dtype: np.dtype) -> FieldLayout:
    pad_axis, channel_axis = each.pad_axis, each.channel_axis
    if spec.pad:
        if len(shape) <= (spec.stacked and not spec.map) or dtype == TEXT:
            raise HpcdlError("'pad' needs samples that are rows of numbers")
        shape, pad_axis = (spec.pad, *shape[1:]), 0
    if spec.ragged:
        shape = _ragged_shape(spec, shape, dtype)
    elif -1 in shape and (spec.store or spec.window or spec.tile or spec.dtype):
        raise HpcdlError(_LENGTHS_DIFFER)
    if 0 in shape:
        raise HpcdlError(f"its samples are empty: they have the shape {shape}")
    counts = _count_tiles(spec, each, shape) if spec.tile else ()
    shape = (*spec.tile, *shape[len(spec.tile) :])
    if spec.window:
        shape, pad_axis = (spec.window, *shape), None if pad_axis is None else pad_axis + 1
    if spec.channel_axis is not None:
        if not -len(shape) <= spec.channel_axis < len(shape):
            raise HpcdlError(f"there is no channel_axis {spec.channel_axis} in samples of the shape {shape}")
        channel_axis = spec.channel_axis % len(shape) - len(shape)
        if shape[channel_axis] == -1:
            raise HpcdlError(f"channel_axis {spec.channel_axis} is the ragged axis, so it cannot hold channels")
    if dtype == TEXT and (spec.normalize or spec.missing == "nan" or isinstance(spec.missing, float)):
        raise HpcdlError("it is text, which becomes class numbers: it takes no 'normalize', and 'missing' no float")
    if dtype == TEXT and spec.missing == "mask":
        raise HpcdlError("it is text, which cannot be masked; 'missing: -1' gives empty text that class number")
    if dtype != TEXT:
        dtype = np.dtype(spec.dtype or ("float32" if spec.grid and not spec.map else dtype))
    sizes = {"shape": shape, "counts": counts, "tiled": each.tiled or bool(counts)}
    return replace(each, dtype=dtype, pad_axis=pad_axis, channel_axis=channel_axis, **sizes)  # type: ignore[arg-type]


def _ragged_shape(spec: FieldSpec, shape: tuple[int, ...], dtype: np.dtype) -> tuple[int, ...]:
    if len(shape) <= (spec.stacked and not spec.map):
        hint = "; if a whole file is one sample, say 'per: file', and if some of its rows are, 'group_by'"
        raise HpcdlError("'ragged' needs samples with rows, and these are single values" + hint * (not spec.map))
    if spec.indexes and (dtype == TEXT or np.dtype(spec.dtype or dtype).kind not in "iu"):
        kind = "text" if dtype == TEXT else spec.dtype or dtype.name
        raise HpcdlError(f"'indexes' needs integers, not {kind}; for whole numbers in floats, say 'dtype: int32'")
    if spec.indexes and len(shape) > 2:
        raise HpcdlError(f"a row of 'indexes' is one number or a list of them, not an array of the shape {shape[1:]}")
    return (-1, *shape[1:])


def _count_tiles(spec: FieldSpec, each: FieldLayout, shape: tuple[int, ...]) -> tuple[int, ...]:
    if each.tiled or each.pad_axis is not None:
        raise HpcdlError("'tile' cannot cut what is made from a tiled or padded field")
    stacked = spec.stacked and not spec.map and not spec.grid
    if len(spec.tile) > len(shape) - stacked:
        raise HpcdlError(
            f"the tile {spec.tile} has more axes than a sample, whose shape is {shape[: len(shape) - stacked]}; "
            "if the whole variable is one sample, say 'per: file'"
        )
    if any(size % tile for size, tile in zip(shape, spec.tile, strict=False)):
        raise HpcdlError(
            f"the tile {spec.tile} does not divide samples of the shape {shape}; trim them with a slice of the source"
        )
    return tuple(size // tile for size, tile in zip(shape, spec.tile, strict=False))


def _add(layout: Layout, name: str, spec: FieldSpec, each: FieldLayout) -> Layout:
    if spec.tile:
        mesh = tuple(count for count in each.counts if count > 1)
        for other, known in layout.fields.items():
            if known.counts and mesh != layout.mesh:
                raise HpcdlError(
                    f"fields '{other}' and '{name}' are cut into different numbers of tiles: "
                    f"{known.counts} and {each.counts}"
                )
        layout = replace(layout, mesh=mesh, whole_rows=layout.whole_rows or bool(spec.map or spec.grid or spec.from_))
    return replace(layout, fields={**layout.fields, name: each})
