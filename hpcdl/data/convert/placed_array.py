"""Places the entries of shared arrays in one shard, and describes each field as a view of them."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from hpcdl.data.convert.sharing import SharedArray
from hpcdl.data.manifest import Placement
from hpcdl.data.shards import first_entries

# What a part of a virtual dataset takes in the file, and more, since it is also slow to write.
_BYTES_PER_PART = 256
_REPEATS_WORTH_NESTING = 32

Write = tuple[str, int, np.ndarray]
"""An array of the shard, an index on its first axis, and the values from there on."""


@dataclass(frozen=True)
class ViewRun:
    """One mapping of a virtual dataset: `count` samples from `at` on are the entries of `source` from `first` on."""

    source: str
    at: int
    first: int
    count: int
    slot: int | None = None
    """For a field with a window, the index in the window that this run fills."""


class PlacedArray:
    """A shared array as one shard stores it."""

    def __init__(self, array: SharedArray, stretches: np.ndarray, windowed: Mapping[str, bool]) -> None:
        """`stretches` lists the shard's runs of samples, each as (number of the first, count, file)."""
        self.array, self._windowed = array, windowed
        numbers, counts, files = stretches.T
        self._samples, skipped = int(counts.sum()), numbers[1:] - (numbers + counts)[:-1]
        if array.static:
            owners = np.unique(files * (array.static == "file"), return_inverse=True)[1]
            positions, phases = owners * array.tiles, numbers % array.tiles
            goes_on = (np.diff(owners) == 0) & (skipped % array.tiles == 0)
            self.entries = int(owners.max() + 1) * array.tiles
        else:
            # Samples that are closer than their rows reach share entries. Others come right after each other.
            positions, phases = np.cumsum([0, *(counts[:-1] + np.minimum(skipped, array.extra))]), 0 * numbers
            goes_on = skipped == 0
            self.entries = int(positions[-1] + counts[-1]) + array.extra
        self._period = array.tiles if array.static else 0
        self.runs = np.stack([np.cumsum(counts) - counts, positions, phases], axis=1)[np.append(True, ~goes_on)]
        self._written = np.zeros(self.entries, bool)

    @property
    def saves_space(self) -> bool:
        """Whether sharing makes the shard smaller. It may not if most samples are left out, or there are very few."""
        slots, size = sum(map(len, self.array.rows.values())), self.array.entry_bytes
        parts = slots * len(self.runs) * (2 * math.isqrt(self._samples // len(self.runs)) if self._period else 1)
        return self.entries * size + parts * _BYTES_PER_PART < slots * self._samples * size

    def writes(self, start: int, arrays: Mapping[str, np.ndarray]) -> Iterator[Write]:
        """The writes of the entries that are new in a block, whose first sample has the number `start` in the shard."""
        count = len(arrays[min(self.array.rows)])
        firsts = first_entries(self.runs, np.arange(start, start + count), self._period)
        for name, rows in self.array.rows.items():
            for slot, row in enumerate(rows):
                values, entries = (
                    arrays[name][:, slot] if self._windowed[name] else arrays[name],
                    firsts + self._at(row),
                )
                new = np.flatnonzero(~self._written[entries])
                entries, once = np.unique(entries[new], return_index=True)
                self._written[entries] = True
                for part in _consecutive(entries):
                    samples = new[once[part]]
                    is_slice = (np.diff(samples) == 1).all()
                    chosen = values[samples[0] : samples[-1] + 1] if is_slice else values[samples]
                    yield self.array.name, int(entries[part.start]), chosen

    def fills(self) -> Iterator[Write]:
        """The writes of zeros for the entries that no sample has."""
        entries = np.flatnonzero(~self._written)
        for part in _consecutive(entries):
            shape = (part.stop - part.start, *self.array.shape)
            yield self.array.name, int(entries[part.start]), np.broadcast_to(self.array.dtype.type(0), shape)

    def placements(self, stored: Placement) -> dict[str, Placement]:
        """The manifest's placement of each field, given that of the `stored` entries."""
        return {
            name: {
                "view": {
                    "array": self.array.name,
                    "stored": stored,
                    "entries": self.entries,
                    "first": self._at(rows.start),
                    "step": self.array.tiles,
                    "window": len(rows),
                    "period": self._period,
                }
            }
            for name, rows in self.array.rows.items()
        }

    def views(self) -> dict[str, list[ViewRun]]:
        """The virtual datasets of the fields, after any that they refer to."""
        counts = np.diff(self.runs[:, 0], append=self._samples)
        runs = np.column_stack([self.runs, counts]).tolist()
        if self._period:
            return self._repeating(runs)
        return {
            name: [
                ViewRun(self.array.name, at, position + self._at(row), count, slot if self._windowed[name] else None)
                for at, position, _, count in runs
                for slot, row in enumerate(rows)
            ]
            for name, rows in self.array.rows.items()
        }

    def _repeating(self, runs: list[list[int]]) -> dict[str, list[ViewRun]]:
        """The virtual datasets of a static field, whose entries repeat.

        HDF5 needs a mapping for each repeat, so n repeats are made of √n mappings that each hold √n.
        """
        views, parts, period = dict[str, list[ViewRun]](), list[ViewRun](), self._period
        for at, position, phase, count in runs:
            source, first, length, stop = self.array.name, position, period, at + count
            if count // period > _REPEATS_WORTH_NESTING:
                repeats = math.isqrt(count // period)
                source, first, length = f"{self.array.name}@{position}x{repeats}", 0, repeats * period
                views[source] = [ViewRun(self.array.name, each, position, period) for each in range(0, length, period)]
            for begin in range(at - phase, stop, length):
                low, high = max(begin, at), min(begin + length, stop)
                parts.append(ViewRun(source, low, first + low - begin, high - low))
        return views | {min(self.array.rows): parts}

    def _at(self, row: int) -> int:
        return row * self.array.tiles


def _consecutive(numbers: np.ndarray) -> Iterator[slice]:
    edges = [0, *(np.flatnonzero(np.diff(numbers) != 1) + 1).tolist(), len(numbers)] if len(numbers) else []
    return itertools.starmap(slice, itertools.pairwise(edges))


def stretches_of(numbers: np.ndarray, file: int) -> np.ndarray:
    """The runs among a file's samples with these ascending numbers, as `PlacedArray` takes them."""
    starts = np.flatnonzero(np.diff(numbers, prepend=-2) != 1)
    return np.stack([numbers[starts], np.diff(starts, append=len(numbers)), np.full(len(starts), file)], axis=1)
