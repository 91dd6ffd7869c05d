"""Per-channel moments, gathered by the block and merged by Chan's formula, which is stable under large offsets."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

_CACHED_VALUES = 1 << 16
_WORTH_COUNTING = 1 << 18


@dataclass
class Moments:
    """The running statistics of a field's channels."""

    rows: np.ndarray
    """Count, mean, summed squared deviations, minimum and maximum, with one column per channel."""

    @classmethod
    def empty(cls, channels: int) -> "Moments":
        return cls(np.tile([[0.0], [0.0], [0.0], [np.inf], [-np.inf]], channels))

    def add(self, samples: np.ndarray, axis: int | None, padding: np.ndarray | None, log: bool) -> None:
        """Adds samples whose channels are on `axis`. NaN and padding are left out, and `log` applies log1p first."""
        channels = self.rows.shape[1]
        is_narrow = samples.dtype.kind in "iu" and samples.dtype.itemsize <= 2
        if is_narrow and padding is None and samples.size >= channels * _WORTH_COUNTING:
            each = [samples] if axis is None else np.moveaxis(samples, axis, 0)
            self.merge(Moments(np.transpose([_from_histogram(channel, log) for channel in each])))
            return
        values = _by_channel(samples, axis)
        skipped = None if padding is None else _by_channel(padding, axis)
        step = max(16, _CACHED_VALUES // values.shape[1])
        for start in range(0, len(values), step):
            part = values[start : start + step].T.astype(np.float64, order="C")
            if log:
                np.log1p(part, out=part)
            if skipped is not None:
                part[skipped[start : start + step].T] = np.nan
            low, high = np.fmin.reduce(part, axis=1, initial=np.inf), np.fmax.reduce(part, axis=1, initial=-np.inf)
            count, total = np.full(len(part), float(part.shape[1])), part.sum(axis=1)
            if np.isnan(total).any():
                count, total = np.count_nonzero(part == part, axis=1).astype(float), np.nansum(part, axis=1)
            mean = total / np.maximum(count, 1)
            part -= mean[:, np.newaxis]
            part *= part
            squares = part.sum(axis=1) if count.min() == part.shape[1] else np.nansum(part, axis=1)
            self.merge(Moments(np.array([count, mean, squares, low, high])))

    def merge(self, other: "Moments") -> None:
        (count, mean, squares, low, high), new = self.rows, other.rows
        share, gap = new[0] / np.maximum(count + new[0], 1), new[1] - mean
        squares = squares + new[2] + gap * (gap * count * share)
        self.rows = np.array([count + new[0], mean + gap * share, squares, np.fmin(low, new[3]), np.fmax(high, new[4])])

    def summary(self) -> dict[str, Any]:
        count, mean, squares, low, high = self.rows
        columns = {"count": count.astype(int), "mean": mean, "std": np.sqrt(squares / count), "min": low, "max": high}
        return {key: column.tolist() for key, column in columns.items()}


def _from_histogram(values: np.ndarray, log: bool) -> list[float]:
    """The moments of narrow integers. Counting them is several times as fast as taking the logarithm of each."""
    unsigned = values.view(f"u{values.itemsize}")
    counts = np.zeros(256**values.itemsize, np.int64)
    for part in _parts(unsigned):
        found = np.bincount(part.ravel())
        counts[: len(found)] += found
    present = np.flatnonzero(counts)
    numbers, weights = present.astype(unsigned.dtype).view(values.dtype).astype(np.float64), counts[present]
    numbers = np.log1p(numbers) if log else numbers
    mean = (weights * numbers).sum() / values.size
    return [values.size, mean, (weights * (numbers - mean) ** 2).sum(), numbers.min(), numbers.max()]


def _parts(array: np.ndarray) -> Iterator[np.ndarray]:
    """Cuts an array into views that fit in the cache."""
    step = _CACHED_VALUES * len(array) // array.size
    for start in range(0, len(array), step or 1):
        yield from [array[start : start + step]] if step else _parts(array[start])


def _by_channel(samples: np.ndarray, axis: int | None) -> np.ndarray:
    return samples.reshape(-1, 1) if axis is None else np.moveaxis(samples, axis, -1).reshape(-1, samples.shape[axis])
