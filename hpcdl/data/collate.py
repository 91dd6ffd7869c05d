"""Turns the ragged fields of a batch into plain arrays, padded or end to end, and a model's outputs back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hpcdl.data.ragged import Ragged
from hpcdl.spec.collate import SUFFIXES, Collate

_SHORTEST_ROUNDED = 8


def collate(arrays: Mapping[str, Any], how: Collate, few_lengths: bool = False) -> dict[str, np.ndarray]:
    """Pads or concatenates the ragged fields of a batch, and adds FIELD_mask or FIELD_batch for each.

    With `few_lengths`, padding goes up to 8, 12, 16, 24, 32, … rows, for frameworks that compile each shape.
    """
    if how not in SUFFIXES:
        raise ValueError(f"collate is 'pad' or 'concat', not {how!r}")
    batch = {}
    for name, array in arrays.items():
        if not isinstance(array, Ragged):
            batch[name] = array
            continue
        if how == "concat":
            batch[name] = _renumbered(array, arrays[array.indexes]) if array.indexes else array.values
            added = np.repeat(np.arange(len(array)), array.counts)
        else:
            longest = int(array.counts.max(initial=1))
            real = np.arange(_rounded(longest) if few_lengths else longest) < array.counts[:, np.newaxis]
            dtype = np.int64 if array.indexes else array.values.dtype
            batch[name], added = np.zeros((*real.shape, *array.values.shape[1:]), dtype), real.astype(np.float32)
            batch[name][real] = array.values
        # A field with missing values has a mask of its own, which is padded with zeros like any field.
        if name + SUFFIXES[how] not in arrays and not _is_mask(name, arrays):
            batch[name + SUFFIXES[how]] = added
    return batch


def uncollate(output: np.ndarray, counts: np.ndarray, how: Collate) -> Ragged:
    """Takes the samples out of an output that is laid out like a collated field. Raises ValueError if it is not."""
    check_layout(output.shape, counts, how)
    return Ragged(output if how == "concat" else output[np.arange(output.shape[1]) < counts[:, np.newaxis]], counts)


def check_layout(shape: tuple[int, ...], counts: np.ndarray, how: Collate) -> None:
    """Raises ValueError unless an array of this shape has a place for each row of these samples."""
    if how == "concat" and shape[:1] != (rows := int(counts.sum()),):
        raise ValueError(f"its first axis must have the {rows} rows of all samples")
    longest = int(counts.max(initial=0))
    if how == "pad" and (len(shape) < 2 or shape[0] != len(counts) or shape[1] < longest):
        raise ValueError(f"its first two axes must be the {len(counts)} samples and their rows, of up to {longest}")


def with_added_shapes(shapes: Mapping[str, tuple[Any, ...]], how: Collate) -> dict[str, tuple[Any, ...]]:
    """The shapes of a sample's fields, and of the arrays that `collate` adds. A ragged one starts with None."""
    ragged = {name: shape for name, shape in shapes.items() if shape[:1] == (None,)}
    added = (name + SUFFIXES[how] for name in ragged if not _is_mask(name, ragged))
    return dict(shapes) | {name: (None,) for name in added if name not in shapes}


def _is_mask(name: str, fields: Mapping[str, Any]) -> bool:
    return name.endswith("_mask") and name.removesuffix("_mask") in fields


def _renumbered(indexes: Ragged, indexed: Ragged) -> np.ndarray:
    """Turns row numbers within samples into those within the whole batch, with the rows on the last axis."""
    shifts = np.repeat(indexed.offsets[:-1], indexes.counts)
    return np.add(indexes.values.T, shifts, dtype=np.int64, order="C", casting="unsafe")


def _rounded(length: int) -> int:
    power = 1 << (max(length, _SHORTEST_ROUNDED) - 1).bit_length()
    return power * 3 // 4 if _SHORTEST_ROUNDED < length <= power * 3 // 4 else power
