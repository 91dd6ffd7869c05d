"""Applies and undoes the normalization that a manifest describes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hpcdl.data import buffers

_CACHED_VALUES = 1 << 16


class Normalizer:
    """The normalization of one field, whose samples have this `shape`."""

    def __init__(self, encoding: Mapping[str, Any], shape: tuple[int, ...]) -> None:
        steps, statistics = encoding["normalize"], encoding["statistics"]
        self.takes_log = "log1p" in steps
        self.is_scaled = steps != ["log1p"]
        low, high = np.array(statistics["min"]), np.array(statistics["max"])
        if "standardize" in steps:
            offset, scale = np.array(statistics["mean"]), np.array(statistics["std"])
        else:
            offset, scale = low, high - low
        constant = low == high
        axis = encoding["channel_axis"]
        layout = () if axis is None else (-1,) + (1,) * (len(shape) - 1 - axis)
        self.offset = np.where(constant, low, offset).reshape(layout)
        self.scale = np.where(constant, 1.0, scale).reshape(layout)
        # In float32, the rounding of a large offset would swamp a small spread.
        self._needs_double = self.is_scaled and bool(np.any(np.abs(self.offset) > 16 * self.scale))
        self._needs_double |= self.is_scaled and not 1e-30 < self.scale.min() <= self.scale.max() < 1e30

    def apply(self, samples: np.ndarray) -> np.ndarray:
        """Normalizes samples, and returns float32."""
        precision = np.float64 if self._needs_double else np.result_type(samples.dtype, np.float32)
        offset, scale = self.offset.astype(precision), self.scale.astype(precision)
        result = buffers.empty(samples.shape, np.dtype(np.float32))
        step = max(1, _CACHED_VALUES * len(samples) // max(1, samples.size))
        for start in range(0, len(samples), step):
            part = result[start : start + step]
            values = part if precision == np.float32 else np.empty(part.shape, precision)
            values[...] = samples[start : start + step]
            if self.takes_log:
                np.log1p(values, out=values)
            if self.is_scaled:
                values -= offset
                values /= scale
            if values is not part:
                part[...] = values
        return result

    def undo(self, values: np.ndarray) -> np.ndarray:
        """Turns normalized values back into the source's units, and returns float64."""
        result = values.astype(np.float64)
        if self.is_scaled:
            result = result * self.scale + self.offset
        return np.expm1(result) if self.takes_log else result


def is_padding(lengths: np.ndarray, shape: tuple[int, ...], axis: int) -> np.ndarray:
    """A mask of the padding in an array of this shape. `lengths` has the length 1 on the padded axis."""
    positions = np.arange(shape[axis]).reshape((-1,) + (1,) * (len(shape) - 1 - axis))
    return np.broadcast_to(positions >= lengths, shape)
