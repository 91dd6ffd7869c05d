"""Variables made from variables, without reading them: sliced, reordered, converted, or laid end to end."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np

from hpcdl.data.readers.base import TEXT, Coordinate, Ragged, Region, Variable
from hpcdl.errors import HpcdlError
from hpcdl.spec.source import Index


class Adjustment(TypedDict, total=False):
    """What is done to a variable so that it matches the reference, in this order."""

    time_axis: str
    """The name of a first axis of length 1, for a file of one time that leaves it out."""
    axis: str
    """This file's name for the dimension that the field's `axis` names."""
    transpose: list[int]
    linear: list[list[float]]
    """The factor, offset and divisor that convert its units: one set, or one for each column."""
    dtype: str
    take: dict[str, list[int]]
    """By axis, the indices that are read in place of the slice's."""


def adjusted(variable: Variable, adjustment: Adjustment, index: Index = ()) -> Variable:
    """A variable with an adjustment applied, and then the source's slice."""
    if "transpose" in adjustment:
        variable = _transposed(variable, adjustment["transpose"])
    if "linear" in adjustment:
        variable = _converted(variable, np.array(adjustment["linear"]).T, np.dtype(adjustment["dtype"]))
    for key, places in adjustment.get("take", {}).items():
        parts, axis = full_index(index, variable), int(key)
        parts[axis] = 0 if isinstance(parts[axis], int) else slice(None)
        variable, index = _taken(variable, axis, np.array(places)), tuple(parts)
    return sliced(variable, index)


def with_time_axis(variable: Variable, name: str) -> Variable:
    def moved(each: Coordinate) -> Coordinate:
        if each.role == "time" and not each.axes:
            return replace(each, axes=(0,), values=each.values.reshape(1), is_dimension=each.name == name)
        return replace(each, axes=tuple(axis + 1 for axis in each.axes))

    return replace(
        variable,
        shape=(1, *variable.shape),
        dims=(name, *variable.dims),
        chunks=variable.chunks and (1, *variable.chunks),
        coordinates=tuple(map(moved, variable.coordinates)),
        read=lambda region: variable.read(region[1:])[np.newaxis],
    )


def _transposed(variable: Variable, order: list[int]) -> Variable:
    def read(region: Region) -> Any:
        return variable.read(tuple(region[order.index(axis)] for axis in range(len(order)))).transpose(order)

    def arranged(each: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(each[axis] for axis in order) if each else ()

    coordinates = tuple(replace(each, axes=tuple(map(order.index, each.axes))) for each in variable.coordinates)
    shape, dims, chunks = arranged(variable.shape), arranged(variable.dims), arranged(variable.chunks)
    return replace(variable, shape=shape, dims=dims, chunks=chunks, coordinates=coordinates, read=read)


def _converted(variable: Variable, linear: np.ndarray, dtype: np.dtype) -> Variable:
    def convert(values: np.ndarray, region: Region) -> np.ndarray:
        factor, offset, divisor = linear[:, region[-1]] if linear.shape[1] > 1 else linear[:, 0]
        with np.errstate(over="ignore"):
            return np.asarray((np.ma.filled(values.astype(np.float64), np.nan) * factor + offset) / divisor, dtype)

    def read(region: Region) -> Any:
        block = variable.read(region)
        return replace(block, values=convert(block.values, ())) if isinstance(block, Ragged) else convert(block, region)

    return replace(variable, dtype=dtype, read=read)


def _taken(variable: Variable, axis: int, places: np.ndarray) -> Variable:
    is_table = bool(variable.column_units) and axis == 1

    def read(region: Region) -> Any:
        def between(low: int, high: int) -> Any:
            return variable.read((*region[:axis], slice(low, high + 1), *region[axis + 1 :]))

        wanted = places[region[axis]]
        if is_table:  # the columns in between may hold text
            return _join([between(at, at) for at in wanted.tolist()], axis, variable.dtype)
        low = int(wanted.min())
        block = between(low, int(wanted.max()))
        if isinstance(block, Ragged):
            return Ragged.of([block[at : at + 1].values for at in (wanted - low).tolist()])
        is_reversed = bool((np.diff(wanted) == -1).all())
        return np.flip(block, axis) if is_reversed else block.take(wanted - low, axis)

    return replace(variable, shape=(*variable.shape[:axis], len(places), *variable.shape[axis + 1 :]), read=read)


def full_index(index: Index, variable: Variable) -> list[int | slice]:
    """An index with one entry for each axis of the variable."""
    given = [part for part in index if part is not ...]
    if variable.jagged is not None and (len(given) > 1 or any(isinstance(part, int) for part in given)):
        raise HpcdlError("its rows differ in length, so a slice can only choose a range of rows; use 'pad' or 'map'")
    if len(given) > len(variable.shape):
        raise HpcdlError(f"the slice has {len(given)} axes, and the shape is {variable.shape}")
    at = index.index(...) if ... in index else len(index)
    return [*given[:at], *[slice(None)] * (len(variable.shape) - len(given)), *given[at:]]


def sliced(variable: Variable, index: Index) -> Variable:
    if not index:
        return variable
    chosen: list[range | int] = []
    for axis, (size, part) in enumerate(zip(variable.shape, full_index(index, variable), strict=True)):
        if isinstance(part, int) and not -size <= part < size:
            raise HpcdlError(f"axis {axis} has no index {part}: the shape is {variable.shape}")
        chosen.append(range(size)[part])

    def read(region: Region) -> Any:
        parts, wanted, after = iter(region), list[slice](), list[Any]()
        for along in chosen:
            places = along[next(parts)] if isinstance(along, range) else range(along, along + 1)
            low, high = sorted((places[0], places[-1]))
            wanted.append(slice(low, high + 1, abs(places.step)))
            after.append(slice(None, None, 1 if places.step > 0 else -1) if isinstance(along, range) else 0)
        block = variable.read(tuple(wanted))
        return block[after[0]] if isinstance(block, Ragged) else block[(*after, ...)]

    shape = tuple(len(along) for along in chosen if isinstance(along, range))
    dims = tuple(name for name, along in zip(variable.dims, chosen, strict=False) if isinstance(along, range))
    chunks = tuple(
        -(-size // abs(along.step))
        for size, along in zip(variable.chunks, chosen, strict=False)
        if isinstance(along, range)
    )
    return replace(variable, shape=shape, dims=dims, chunks=chunks, read=read)


def concatenated(parts: Sequence[Variable], axis: int) -> Variable:
    first = parts[0]
    for part in parts:
        if (part.shape[:axis], part.shape[axis + 1 :]) != (first.shape[:axis], first.shape[axis + 1 :]):
            raise HpcdlError(f"parts with the shapes {first.shape} and {part.shape} cannot be joined on axis {axis}")
        if (part.dtype == TEXT, part.jagged, len(part.shape)) != (first.dtype == TEXT, first.jagged, len(first.shape)):
            raise HpcdlError("it has different types in different parts")
    dtype = np.result_type(*(part.dtype for part in parts))

    def read(region: Region) -> Any:
        start, stop, step = region[axis].start, region[axis].stop, region[axis].step or 1
        blocks = []
        for part in parts:
            size = part.shape[axis]
            low, high = start if start >= 0 else start % step, min(stop, size)
            if low < high:
                blocks.append(part.read((*region[:axis], slice(low, high, step), *region[axis + 1 :])))
            start, stop = start - size, stop - size
        if first.jagged is not None:
            return Ragged(_join([b.values for b in blocks], 0, dtype), np.concatenate([b.counts for b in blocks]))
        return _join(blocks, axis, dtype)

    shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
    return replace(first, shape=shape, dtype=dtype, read=read)


def _join(blocks: list[np.ndarray], axis: int, dtype: np.dtype) -> np.ndarray:
    join: Any = np.ma.concatenate if any(np.ma.isMaskedArray(block) for block in blocks) else np.concatenate
    joined = blocks[0] if len(blocks) == 1 else join(blocks, axis)
    return joined if dtype == TEXT else joined.astype(dtype, copy=False)
