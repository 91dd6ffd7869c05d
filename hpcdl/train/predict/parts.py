"""A prediction's parts: HDF5 files in the work folder, each with a run of rows that one rank has predicted.

A part is named START-STOP-BYTES.h5, so a listing of the folder tells what is done and what has been cut short.
"""

import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from hpcdl.data.ragged import Ragged, offsets_of, values_of
from hpcdl.errors import HpcdlError
from hpcdl.store.atomic import sync, temporary_beside
from hpcdl.train.group import Group
from hpcdl.train.predict.totals import Totals
from hpcdl.train.predict.trained_model import Columns

_NAME = re.compile(r"(\d+)-(\d+)-(\d+)\.h5")
_CHUNK_BYTES = 1 << 18


class PredictedPart(NamedTuple):
    """The rows of a finished part, and the bytes of its file."""

    start: int
    stop: int
    size: int

    @property
    def name(self) -> str:
        return f"{self.start}-{self.stop}-{self.size}.h5"


@dataclass(frozen=True)
class OutputColumn:
    """What a prediction has for every sample under one name."""

    dtype: np.dtype
    shape: tuple[int, ...]
    """The shape of a sample at one lead, or of one row of a ragged sample."""
    lengths: np.ndarray | None = None
    """The rows of each sample, if the column is ragged."""


class PartWriter:
    """Writes one part from consecutive batches, lead by lead. Nothing counts as done before `close`."""

    def __init__(self, folder: Path, start: int, most: int, leads: int) -> None:
        """The part begins at row `start`, and gets no more than `most` samples."""
        self._path, self._most, self._leads = temporary_beside(folder / str(start)), most, leads
        self._file, self.rows, self.totals = h5py.File(self._path, "w", locking=False), range(start, start), Totals()
        self._arrays: dict[str, Any] = {}
        self._lengths: dict[str, list[np.ndarray]] = {}

    def write(self, rows: range, lead: int, columns: Columns) -> None:
        self.rows = range(self.rows.start, rows.stop)
        for name, column in columns.items():
            values = values_of(column)
            if name not in self._arrays:
                self._arrays[name] = self._create(values, len(rows))
            array = self._arrays[name]
            _check_shapes(name, array.shape[2:], values.shape[1:])
            if not lead:
                array.resize(len(array) + len(values), axis=0)
            if values.size:
                array[len(array) - len(values) :, lead] = values
            if isinstance(column, Ragged):
                self._lengths.setdefault(name, []).append(column.counts)

    def close(self) -> PredictedPart:
        for number, name in enumerate(self._arrays):
            if name in self._lengths:
                self._file[f"lengths{number}"] = np.concatenate(self._lengths[name], dtype=np.int64)
        about = {"columns": list(self._arrays), "totals": self.totals.dump()}
        self._file["about"] = np.frombuffer(json.dumps(about).encode(), np.uint8)
        self._file.close()
        sync(self._path)
        part = PredictedPart(self.rows.start, self.rows.stop, self._path.stat().st_size)
        self._path.replace(self._path.with_name(part.name))
        return part

    def _create(self, values: np.ndarray, samples: int) -> Any:
        shape, expected = values.shape[1:], self._most * len(values) // samples
        fitting = _CHUNK_BYTES // max(1, self._leads * values.itemsize * math.prod(shape))
        chunks = tuple(max(1, length) for length in (min(fitting, expected), 1, *shape))
        return self._file.create_dataset(
            f"values{len(self._arrays)}",
            (0, self._leads, *shape),
            values.dtype,
            maxshape=(None,) * len(chunks),
            chunks=chunks,
        )


def find_parts(folder: Path, group: Group) -> list[PredictedPart]:
    """Lists the whole parts in order, on all ranks, and removes the cut ones.

    A rank of an earlier launch may have left a part that overlaps another. That one is ignored.
    """
    if group.leads:
        folder.mkdir(parents=True, exist_ok=True)
    whole = []
    for name in group.broadcast(os.listdir(folder) if group.leads else None)[group.rank :: group.size]:
        with suppress(OSError):
            if (found := _NAME.fullmatch(name)) and (folder / name).stat().st_size == int(found[3]):
                whole.append(PredictedPart(*map(int, found.groups())))
            else:
                (folder / name).unlink()
    parts: list[PredictedPart] = []
    for part in sorted(part for some in group.all_gather(whole) for part in some):
        if not parts or part.start >= parts[-1].stop:
            parts.append(part)
    return parts


class PartReader:
    """Reads any rows from the parts of a whole prediction."""

    def __init__(self, folder: Path, parts: Sequence[PredictedPart], group: Group) -> None:
        """All ranks call it, and share the reading of the parts' descriptions."""
        self._folder, self._parts, self._starts = folder, parts, np.array([part.start for part in parts])
        totals, described = Totals(), []
        for part in parts[len(parts) * group.rank // group.size : len(parts) * (group.rank + 1) // group.size]:
            with self._open(part) as file:
                about = json.loads(file["about"][()].tobytes())
                totals.merge(about["totals"])
                described.append({name: _describe(file, number) for number, name in enumerate(about["columns"])})
        self.totals = Totals()
        """The totals of all parts, on the leader."""
        for dump in group.gather(totals.dump()):
            self.totals.merge(dump)
        self.columns = _joined([each for each in group.all_gather(_joined(described)) if each])
        self._offsets = {
            name: offsets_of(column.lengths) for name, column in self.columns.items() if column.lengths is not None
        }

    def read(self, name: str, rows: np.ndarray, leads: slice) -> np.ndarray:
        """Reads these samples of a column in the given order, with the leads on the second axis.

        Ragged ones lie end to end.
        """
        order, lengths, key = np.argsort(rows), self.columns[name].lengths, f"values{list(self.columns).index(name)}"
        ascending, pieces = rows[order], []
        numbers = np.searchsorted(self._starts, ascending, "right") - 1
        for some, number in zip(np.split(ascending, _jumps(numbers, 0)), np.unique(numbers).tolist(), strict=True):
            part = self._parts[number]
            with self._open(part) as file:
                array = file[key]
                for low, high in pairwise([0, *_jumps(some, 1), len(some)]):
                    ends = np.array([part.start, some[low], some[high - 1] + 1])
                    first, start, stop = ends if lengths is None else self._offsets[name][ends]
                    pieces.append(array[start - first : stop - first, leads])
        values = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
        if np.array_equal(rows, ascending):
            return values
        return values[np.argsort(order if lengths is None else np.repeat(order, lengths[ascending]), kind="stable")]

    def _open(self, part: PredictedPart) -> Any:
        return h5py.File(self._folder / part.name, locking=False)


def _jumps(numbers: np.ndarray, step: int) -> list[int]:
    return list((np.flatnonzero(np.diff(numbers) != step) + 1).tolist())


def _describe(file: Any, number: int) -> OutputColumn:
    values, lengths = file[f"values{number}"], file.get(f"lengths{number}")
    return OutputColumn(values.dtype, values.shape[2:], None if lengths is None else lengths[()])


def _joined(described: Sequence[Mapping[str, OutputColumn]]) -> dict[str, OutputColumn]:
    """The columns of consecutive parts as one."""
    columns = {}
    for name, first in described[0].items() if described else ():
        pieces = [each[name] for each in described]
        for piece in pieces:
            _check_shapes(name, first.shape, piece.shape)
        lengths = [piece.lengths for piece in pieces if piece.lengths is not None]
        dtype = np.result_type(*{piece.dtype for piece in pieces})
        columns[name] = OutputColumn(dtype, first.shape, np.concatenate(lengths) if lengths else None)
    return columns


def _check_shapes(name: str, one: tuple[int, ...], other: tuple[int, ...]) -> None:
    if one != other:
        raise HpcdlError(f"the model's output '{name}' has the shape {one} for some samples, and {other} for others")
