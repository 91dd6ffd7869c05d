"""Samples that differ in their number of rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, overload

import numpy as np


@dataclass(frozen=True)
class Ragged:
    """A sequence of samples whose rows lie end to end in `values`, with `counts` rows in each."""

    values: np.ndarray
    counts: np.ndarray
    indexes: str | None = None
    """The field whose row numbers the values are, counted within each sample."""

    @classmethod
    def of(cls, samples: Sequence[np.ndarray]) -> "Ragged":
        filled = [sample for sample in samples if len(sample)] or samples[:1]
        join: Any = np.ma.concatenate if any(map(np.ma.isMaskedArray, filled)) else np.concatenate
        return cls(join(filled), np.array([len(sample) for sample in samples]))

    @cached_property
    def offsets(self) -> np.ndarray:
        """The first row of each sample, and then the number of rows."""
        return offsets_of(self.counts)

    def __len__(self) -> int:
        return len(self.counts)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.values[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    @overload
    def __getitem__(self, samples: int) -> np.ndarray: ...

    @overload
    def __getitem__(self, samples: slice | list[int] | np.ndarray) -> "Ragged": ...

    def __getitem__(self, samples: Any) -> Any:
        firsts, counts = self.offsets[:-1][samples], self.counts[samples]
        if not counts.ndim:
            return self.values[firsts : firsts + counts]
        if isinstance(samples, slice) and samples.step in (None, 1) and len(counts):
            return Ragged(self.values[firsts[0] : firsts[-1] + counts[-1]], counts, self.indexes)
        return Ragged(self.values[row_numbers(firsts, counts)], counts, self.indexes)

    def with_values(self, values: np.ndarray) -> "Ragged":
        return replace(self, values=values)

    def sample_of(self, row: int) -> int:
        return int(np.searchsorted(self.offsets, row, side="right")) - 1

    def first_outside(self, indexed: "Ragged") -> tuple[int, str] | None:
        """Finds the first sample with a value that is no row number of `indexed`.

        Returns its number and the problem.
        """
        limits = np.repeat(indexed.counts, self.counts).reshape(-1, *[1] * (self.values.ndim - 1))
        outside = np.argwhere((self.values < 0) | (self.values >= limits))
        if not len(outside):
            return None
        sample, value = self.sample_of(outside[0, 0]), self.values[tuple(outside[0])]
        return sample, f"it has the index {value}, but '{self.indexes}' has {indexed.counts[sample]:,} rows there"


def offsets_of(counts: np.ndarray) -> np.ndarray:
    """The first row of each sample with these numbers of rows, and then the number of all rows."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def row_numbers(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The numbers in runs with these starts and lengths, one run after another."""
    shifts = np.repeat(firsts - (np.cumsum(counts, dtype=np.int64) - counts), counts)
    return shifts + np.arange(len(shifts))


def values_of(samples: np.ndarray | Ragged) -> np.ndarray:
    """An array with an entry for each row if the samples are ragged, and else for each sample."""
    return samples.values if isinstance(samples, Ragged) else samples
