"""Any other format, through the user's function from a path to a mapping of arrays."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data import functions
from hpcdl.data.readers.base import (
    Options,
    Reader,
    Variable,
    in_memory,
    member_of,
    members,
    plain,
    plain_dtype,
    time_unit,
)
from hpcdl.errors import HpcdlError


@lru_cache(1)
def _call(function: str, path: Path, version: tuple[int, ...]) -> Mapping[Any, Any]:
    """Calls the user's reader.

    The result is cached, so that a worker reads a file once and not for each of its shards.
    """
    content = functions.call(function, path)
    if not hasattr(content, "keys"):
        raise HpcdlError(f"{Path(function).name} must return a mapping of arrays, not {type(content).__name__}")
    return content


class Custom(Reader):
    """The reader of a file that the user's function reads. Nested mappings act as groups."""

    kind = "read by a function"

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path, options)
        status = path.stat()
        self._content = _call(options.function or "", path, (status.st_ino, status.st_size, status.st_ctime_ns))

    def _walk(self, group: Mapping[Any, Any], prefix: str) -> Iterable[tuple[str, Any]]:
        for key in group.keys():  # noqa: SIM118
            yield f"{prefix}{key}", (value := group[key])
            if isinstance(value, Mapping):
                yield from self._walk(value, f"{prefix}{key}/")

    def names(self) -> Iterable[str]:
        leaves = [(name, value) for name, value in self._walk(self._content, "") if not isinstance(value, Mapping)]
        return [name + member for name, value in leaves for member in members(_dtype(value) or np.dtype(float))]

    def _find(self, group: Any, name: str) -> tuple[Any, str] | None:
        """Looks a name up in nested mappings.

        Returns the value, and the rest of the name, which may be a member of it.
        """
        for key in group.keys():  # noqa: SIM118
            if f"{name}/".startswith(f"{key}/"):
                value, rest = group[key], name.removeprefix(str(key))
                if found := self._find(value, rest[1:]) if rest and isinstance(value, Mapping) else (value, rest):
                    return found
        return None

    def attributes(self, name: str) -> Mapping[str, Any] | None:
        found = self._find(self._content, name) if name else None
        return found[0] if found and isinstance(found[0], Mapping) else None

    def variable(self, name: str) -> Variable | None:
        if not (found := self._find(self._content, name)) or isinstance(found[0], Mapping):
            return None
        value, member = found
        dtype = _dtype(value)
        if dtype is not None and dtype.names:
            return member_of(value.shape, dtype, value.__getitem__, member)
        if member:
            return None
        if dtype is None or dtype.hasobject or isinstance(value, np.ndarray | np.generic) or len(value.shape) < 2:
            return in_memory(value)
        # Something that is read on demand, such as an h5py dataset. One that unpacks gives another type than it names.
        if all(value.shape):
            dtype = np.asanyarray(value[(slice(0, 1),) * len(value.shape)]).dtype
        return Variable(
            tuple(value.shape), plain_dtype(dtype), lambda at: plain(np.asanyarray(value[at])), units=time_unit(dtype)
        )


def _dtype(value: Any) -> np.dtype | None:
    return value.dtype if isinstance(getattr(value, "dtype", None), np.dtype) else None
