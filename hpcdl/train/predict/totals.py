"""What the scores need to know of some samples, in a form that adds up over batches, ranks and launches."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np

Key = tuple[str | int, ...]


class Totals:
    """Sums and notes by key, in the order of their first mention.

    Each sum carries its rounding error along (Knuth's two-sum), so it does not depend on where a prediction was cut.
    """

    def __init__(self) -> None:
        self._sums: dict[Key, tuple[np.ndarray, np.ndarray]] = {}
        self.notes: dict[Key, Any] = {}
        """Values by key that JSON can hold. A later one replaces an earlier one."""

    def add(self, key: Key, values: Any, error: Any = 0.0) -> None:
        """Adds to a sum. `error` is what `values` have already lost to rounding."""
        values = np.asarray(values, np.float64)
        before, lost = self._sums.get(key, (0.0, 0.0))
        with np.errstate(all="ignore"):
            total = before + values
            added = total - before
            self._sums[key] = total, lost + error + ((before - (total - added)) + (values - added))

    def add_fractions(self, key: Key, values: list[Fraction]) -> None:
        rounded = [float(value) for value in values]
        self.add(key, rounded, np.array([float(a - Fraction(b)) for a, b in zip(values, rounded, strict=True)]))

    def sum(self, key: Key, default: Any = 0.0) -> Any:
        if key not in self._sums:
            return default
        total, lost = self._sums[key]
        return total + np.where(np.isfinite(total), lost, 0.0)

    def fractions(self, key: Key) -> list[Fraction] | None:
        """A key's sums with twice the usual digits. None if there are none, or one is not finite."""
        pairs = np.transpose(self._sums.get(key, ([math.nan], [math.nan])))
        return [Fraction(total) + Fraction(lost) for total, lost in pairs] if np.isfinite(pairs).all() else None

    def __contains__(self, key: Key) -> bool:
        return key in self._sums

    def noted(self, *prefix: str | int) -> Iterator[tuple[Key, Any]]:
        """The notes whose keys begin so, each with the rest of its key."""
        return ((key[len(prefix) :], note) for key, note in self.notes.items() if key[: len(prefix)] == prefix)

    def dump(self) -> dict[str, Any]:
        sums = [[key, total.tolist(), lost.tolist()] for key, (total, lost) in self._sums.items()]
        return {"sums": sums, "notes": list(self.notes.items())}

    def merge(self, dump: dict[str, Any]) -> None:
        for key, total, lost in dump["sums"]:
            self.add(tuple(key), total, np.array(lost))
        self.notes |= {tuple(key): note for key, note in dump["notes"]}
