"""ROOT's TTrees and RNTuples, flat or jagged. A variable is `tree/branch`."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import awkward
import numpy as np
import uproot

from hpcdl.data.readers.base import TEXT, Options, Ragged, Reader, Region, Unsupported, Variable, plain, plain_dtype
from hpcdl.data.readers.truncation import check_size

_TABLES = ("TTree", "TNtuple", "TNtupleD", "ROOT::RNTuple")


class Root(Reader):
    """The reader of a ROOT file, through uproot."""

    kind = "ROOT"

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path, options)
        # An open file, because uproot would take a colon in the path for the start of an object's name.
        self._stream = open(path, "rb")  # noqa: SIM115
        try:
            self._file = uproot.open(self._stream, array_cache=None)
            check_size(path, self._file.file.fEND)
        except BaseException:
            self._stream.close()
            raise

    def close(self) -> None:
        self._file.close()
        self._stream.close()

    @cached_property
    def _tables(self) -> list[str]:
        return [name for name, kind in self._file.classnames(cycle=False).items() if kind in _TABLES]

    def names(self) -> Iterable[str]:
        return [
            f"{table}/{name}{member}"
            for table in self._tables
            for name in self._file[table].keys()  # noqa: SIM118
            for member in _leaves(self._file[table][name])
        ]

    def variable(self, name: str) -> Variable | None:
        steps = name.split("/")
        depth = next((n for n in range(1, len(steps)) if "/".join(steps[:n]).partition(";")[0] in self._tables), 0)
        if not depth:
            return None
        try:
            table = self._file["/".join(steps[:depth])]
        except KeyError:
            return None
        branch, member = _branch(table, steps[depth:]), None
        if branch is None and len(steps) > depth + 1:
            branch, member = _branch(table, steps[depth:-1]), steps[-1]
        if branch is None or (member and f"/{member}" not in _leaves(branch)):
            return None

        def entries(start: int, stop: int) -> Any:
            array = branch.array(entry_start=start, entry_stop=stop)
            return array[member] if member else array

        rows = int(branch.num_entries)
        jagged, item, dtype = _describe(entries(0, min(rows, 1)).type.content)

        def read(region: Region) -> np.ndarray | Ragged:
            wanted = region[0]
            array = entries(wanted.start, wanted.stop)[:: wanted.step or 1]
            if jagged:
                return Ragged(_to_numpy(awkward.flatten(array, axis=1), dtype), awkward.to_numpy(awkward.num(array)))
            return _to_numpy(array, dtype)[(slice(None), *region[1:])]

        return Variable((rows,), dtype, read, jagged=item) if jagged else Variable((rows, *item), dtype, read)


def _branch(table: Any, steps: list[str]) -> Any:
    try:
        return table["/".join(steps)]
    except KeyError:
        return None


def _leaves(branch: Any) -> list[str]:
    """The members of a leaf list, each with a leading slash; one empty name for any other branch."""
    interpretation = getattr(branch, "interpretation", None)
    dtype = getattr(getattr(interpretation, "content", interpretation), "to_dtype", None)
    return [f"/{name}" for name in getattr(getattr(dtype, "base", None), "names", None) or ()] or [""]


def _describe(entry: Any) -> tuple[bool, tuple[int, ...], np.dtype]:
    """Whether an entry is a list, and the shape and type of its items."""
    jagged, shape, inner = False, list[int](), entry
    while not isinstance(inner, awkward.types.NumpyType):
        if inner.parameter("__array__") in ("string", "bytestring"):
            return jagged, tuple(shape), TEXT
        if isinstance(inner, awkward.types.RegularType):
            shape.append(inner.size)
        elif isinstance(inner, awkward.types.ListType) and not (jagged or shape):
            jagged = True
        elif not isinstance(inner, awkward.types.OptionType):
            raise Unsupported("it holds objects or lists of lists; name one of its members, or give a 'reader'")
        inner = inner.content
    return jagged, tuple(shape), plain_dtype(np.dtype(inner.primitive))


def _to_numpy(array: Any, dtype: np.dtype) -> np.ndarray:
    return plain(np.array(array.to_list(), object) if dtype == TEXT else awkward.to_numpy(array))
