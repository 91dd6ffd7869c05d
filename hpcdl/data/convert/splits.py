"""Decides which split a file or a sample goes to."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from hpcdl.data.permutation import Permutation

T = TypeVar("T")

_DRAW = 1 << 12


def in_order(names: Mapping[str, T]) -> dict[str, T]:
    """Sorts splits so that training comes first and testing last, however the keys were written."""
    rank = {"train": 0, "val": 1, "valid": 1, "validation": 1, "test": 3}
    return dict(sorted(names.items(), key=lambda item: (rank.get(item[0], 2), item[0])))


def bounds(shares: Mapping[str, float], count: int) -> dict[str, range]:
    """Cuts range(count) into a consecutive part for each split, by their shares."""
    total = sum(shares.values())
    cuts = [0, *(int(count * share / total + 0.5 + 1e-9) for share in itertools.accumulate(shares.values()))]
    return {name: range(start, stop) for name, (start, stop) in zip(shares, itertools.pairwise(cuts), strict=True)}


def splits_of_files(shares: Mapping[str, float]) -> Iterator[str]:
    """Yields the split of each file in turn.

    It never looks ahead, so files that are added at the end move no others.

    Every split gets one of the first files. Each later cycle starts at a random place, so that a split does not always
    get the same value of a parameter that the files cycle through.
    """
    sizes = (size for size in range(1, 101) if all(abs(s * size - round(s * size)) < 1e-4 for s in shares.values()))
    period, counts = max(len(shares), next(sizes, 100)), dict.fromkeys(shares, 0)
    for number in itertools.count():
        cycle = []
        for _ in range(period):
            assigned = sum(counts.values()) + 1
            name = max(shares, key=lambda name: (not counts[name], round(shares[name] * assigned - counts[name], 9)))
            counts[name] += 1
            cycle.append(name)
        start = int(Permutation(period, "deal", number)[np.array(0)]) if number else 0
        yield from cycle[start:] + cycle[:start]


@dataclass(frozen=True)
class Lottery:
    """One split's part of a random split. Its repr is hashed into the keys of pieces, so its names must stay.

    The units are shuffled a few thousand at a time, so the shares are exact and a piece needs only its own shuffles.
    """

    shares: dict[str, float]
    split: str
    before: int
    """How many units the earlier files have. A unit is a row with all its tiles, or a single tile."""
    total: int
    samples_per_unit: int

    def for_file(self, skipped: int, samples: int) -> "Lottery":
        """The same draw for the first `samples` of a later file.

        It leaves out how many units follow, so that the file's shards stay valid when more files are added.
        """
        before = self.before + skipped // self.samples_per_unit
        end = before + -(-samples // self.samples_per_unit)
        return replace(self, before=before, total=min(self.total, end + -end % _DRAW))

    def selects(self, samples: np.ndarray) -> np.ndarray:
        """A mask of those of the ascending `samples` that belong to this split."""
        draws, positions = np.divmod(self.before + samples // self.samples_per_unit, _DRAW)
        numbers, starts = np.unique(draws, return_index=True)
        selected = []
        for number, part in zip(numbers.tolist(), np.split(positions, starts[1:]), strict=True):
            size = min(_DRAW, self.total - number * _DRAW)
            shuffled, wanted = Permutation(size, "split", number)[part], bounds(self.shares, size)[self.split]
            selected.append((shuffled >= wanted.start) & (shuffled < wanted.stop))
        return np.concatenate(selected)
