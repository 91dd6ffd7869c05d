"""`group_by`: presents the rows of a long table that have one value in a column as one sample."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from hpcdl.data.ragged import Ragged, row_numbers
from hpcdl.data.readers.base import TEXT, Region, Variable
from hpcdl.errors import HpcdlError

if TYPE_CHECKING:
    from hpcdl.data.convert.columns import Column

_ROWS_PER_READ = 1 << 18


@dataclass(frozen=True)
class RowGroups:
    """The groups of a table, in the order of their first rows. Each is one or several runs of adjacent rows."""

    column: str
    rows: int
    keys: np.ndarray
    runs: Ragged
    """For each group, the first row and the length of each of its runs."""

    @classmethod
    def find(cls, column: str, variable: Variable) -> "RowGroups":
        if len(variable.shape) != 1 or variable.jagged is not None:
            raise HpcdlError("it must be a column, with one number or text in each row")
        rows, starts, keys = variable.shape[0], [np.empty(0, np.int64)], [np.empty(0, variable.dtype)]
        for start in range(0, rows, _ROWS_PER_READ):
            block = variable.read((slice(start, min(rows, start + _ROWS_PER_READ)),))
            values = np.ma.getdata(block)
            missing = np.ma.getmaskarray(block) | (values == "" if variable.dtype == TEXT else values != values)
            if missing.any():
                raise HpcdlError(f"row {start + missing.argmax()} has no value, so it is in no group")
            if values.dtype.kind == "f" and (large := np.abs(values) >= 2.0**53).any():
                raise HpcdlError(
                    f"row {start + large.argmax()} has a float too large to tell groups apart; store the column as "
                    "integers, or name it in the 'text' of 'table'"
                )
            changes = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
            starts.append(start + changes)
            keys.append(values[changes])
        firsts, names = np.concatenate(starts), np.concatenate(keys)
        _, first_run, numbers = np.unique(names, return_index=True, return_inverse=True)
        runs = np.stack([firsts, np.diff(firsts, append=rows)], axis=1)[np.argsort(first_run[numbers], kind="stable")]
        order = np.argsort(first_run)
        return cls(column, rows, names[first_run[order]], Ragged(runs, np.bincount(numbers)[order]))

    def variable(self, column: "Column", place: str, *, keeps_rows: bool) -> Variable:
        """The column with an entry for each group: all its rows, or else the value that they have in common."""
        if column.variable.jagged is not None:
            raise HpcdlError("its rows differ in length already, so 'group_by' cannot gather them")
        if column.rows != self.rows:
            raise HpcdlError(f"it has {column.rows:,} rows, and '{self.column}' of 'group_by' has {self.rows:,}")
        count, dtype = len(self.keys), column.variable.dtype
        if keeps_rows:
            return Variable((count,), dtype, lambda region: self._read(column, region[0]), jagged=column.shape)

        def common(region: Region) -> np.ndarray:
            rows = self._read(column, region[0])
            firsts = rows.values[rows.offsets[:-1]]
            if (row := _first_difference(rows.values, np.repeat(firsts, rows.counts, axis=0))) is not None:
                raise HpcdlError(
                    f"{place}: it differs between the rows whose {self.column} is "
                    f"{self.keys[region[0]][rows.sample_of(row)]}; to keep all rows of a group, say 'ragged: true'"
                )
            return firsts[(slice(None), *region[1:])]

        return Variable((count, *column.shape), dtype, common)

    def _read(self, column: "Column", groups: slice) -> Ragged:
        """The rows of some groups. It reads the table in blocks, and only the blocks that have such rows."""
        runs = self.runs[groups]
        wanted = row_numbers(*runs.values.T)
        order = np.argsort(wanted, kind="stable")
        rows = wanted[order]
        parts = [
            np.asanyarray(column.read(range(int(some[0]), int(some[-1]) + 1)))[some - some[0]]
            for some in np.split(rows, np.flatnonzero(np.diff(rows // _ROWS_PER_READ)) + 1)
        ]
        values = Ragged.of(parts).values[np.argsort(order, kind="stable")]
        return Ragged(values, np.add.reduceat(runs.values[:, 1], runs.offsets[:-1]))


def _first_difference(one: Any, other: Any) -> int | None:
    """The first row in which they differ. Missing values are equal to each other."""
    values = [np.ma.getdata(each) for each in (one, other)]
    missing = [np.ma.getmaskarray(each) | (data != data) for each, data in zip((one, other), values, strict=True)]
    differing = np.argwhere((missing[0] != missing[1]) | ((values[0] != values[1]) & ~missing[0]))
    return int(differing[0, 0]) if len(differing) else None
