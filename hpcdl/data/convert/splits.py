"""Which split a file or a sample goes to."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from hpcdl.data.order import Permutation

T = TypeVar("T")

_DRAW = 1 << 12


def in_order(names: Mapping[str, T]) -> dict[str, T]:
    """Training first and testing last, however the keys were written."""
    rank = {"train": 0, "val": 1, "valid": 1, "validation": 1, "test": 3}
    return dict(sorted(names.items(), key=lambda item: (rank.get(item[0], 2), item[0])))


def bounds(shares: Mapping[str, float], count: int) -> dict[str, range]:
    total = sum(shares.values())
    cuts = [0, *(int(count * share / total + 0.5 + 1e-9) for share in itertools.accumulate(shares.values()))]
    return {name: range(start, stop) for name, (start, stop) in zip(shares, itertools.pairwise(cuts), strict=True)}


def deal(shares: Mapping[str, float]) -> Iterator[str]:
    """The split of each file in turn. It never looks ahead, so files added at the end move none.

    Every split gets one of the first files. Each later round starts at another place, lest a split always get the same
    value of a parameter that the files cycle through.
    """
    sizes = (size for size in range(1, 101) if all(abs(s * size - round(s * size)) < 1e-4 for s in shares.values()))
    period, counts = max(len(shares), next(sizes, 100)), dict.fromkeys(shares, 0)
    for number in itertools.count():
        turn = []
        for _ in range(period):
            dealt = sum(counts.values()) + 1
            name = max(shares, key=lambda name: (not counts[name], round(shares[name] * dealt - counts[name], 9)))
            counts[name] += 1
            turn.append(name)
        start = int(Permutation(period, "deal", number)[np.array(0)]) if number else 0
        yield from turn[start:] + turn[:start]


@dataclass(frozen=True)
class Lottery:
    """A random split. Lots are drawn a few thousand at a time, so the shares are exact and the draw is local."""

    shares: dict[str, float]
    split: str
    before: int
    """The units in earlier files. A unit is a row with all its tiles, or a single tile."""
    total: int
    samples_per_unit: int

    def for_file(self, skipped: int, samples: int) -> "Lottery":
        """The draw for the first samples of a later file. It forgets what follows them, so that they can be reused."""
        before = self.before + skipped // self.samples_per_unit
        end = before + -(-samples // self.samples_per_unit)
        return replace(self, before=before, total=min(self.total, end + -end % _DRAW))

    def wins(self, samples: np.ndarray) -> np.ndarray:
        """`samples` ascend."""
        draws, tickets = np.divmod(self.before + samples // self.samples_per_unit, _DRAW)
        numbers, starts = np.unique(draws, return_index=True)
        won = []
        for number, part in zip(numbers.tolist(), np.split(tickets, starts[1:]), strict=True):
            size = min(_DRAW, self.total - number * _DRAW)
            lots, prize = Permutation(size, "split", number)[part], bounds(self.shares, size)[self.split]
            won.append((lots >= prize.start) & (lots < prize.stop))
        return np.concatenate(won)
