"""GRIB 1 and 2, with cfgrib's names, dimensions and coordinates. No index file is written.

Each variable has coordinates of its own, so one file may mix levels and steps. A name that occurs on several types of
level is put behind that type, as in `isobaricInhPa/t`.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.readers.base import Options, Reader, Region, Variable, in_memory, needs_extra, region_shape
from hpcdl.data.readers.coordinates import with_coordinates
from hpcdl.errors import HpcdlError

with needs_extra("GRIB", "grib"):
    import eccodes
    from cfgrib import dataset, messages

_KIND_KEYS = ("typeOfLevel", "stepType", "md5GridSection")
_CF = ("parameter", "time", "geography", "vertical")


class Grib(Reader):
    """The reader of a GRIB file, which decodes one message at a time."""

    kind = "GRIB"

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path, options)
        self._stream = messages.FileStream(str(path), errors="raise")
        # Workers get the places of the messages from the survey, and need no coordinates.
        self._is_described, self._notes = not options.notes, options.notes
        if self._is_described:
            self._notes["fields"] = {name: self._locate(field) for name, (field, _) in self._scanned.items()}
            self._notes["coordinates"] = list(self._shared.names())

    def names(self) -> Iterable[str]:
        return [*self._notes["fields"], *self._notes["coordinates"]]

    def attributes(self, name: str) -> Mapping[str, Any] | None:
        if not name:
            first = self._stream[None]
            return {f"GRIB_{key}": first[key] for key in dataset.GLOBAL_ATTRIBUTES_KEYS if key in first}
        return self._scanned[name][0].attributes if name in self._scanned else self._shared.attributes(name)

    def variable(self, name: str) -> Variable | None:
        if name in self._notes["coordinates"]:
            return self._shared.variable(name)
        if not (located := self._notes["fields"].get(name)):
            return None
        if located["problem"]:
            raise HpcdlError(located["problem"])
        shape, places = tuple(located["shape"]), np.array(located["places"])

        def read(region: Region) -> np.ndarray:
            chosen, grid = places[region[: places.ndim - 1]], shape[places.ndim - 1 :]
            values = np.full(region_shape(region), np.nan, np.float32)
            for at in np.ndindex(chosen.shape[:-1]):
                if chosen[at][0] >= 0:
                    values[at] = self._values(tuple(chosen[at].tolist()), grid)[region[len(at) :]]
            return values

        variable = Variable(shape, np.dtype(np.float32), read, tuple(located["dims"]), located["units"])
        if not self._is_described:
            return variable
        field, coordinates = self._scanned[name]
        return with_coordinates(_GribArrays(self.path, {**coordinates, "": field}), "", variable)

    def _values(self, place: Any, grid: tuple[int, ...]) -> np.ndarray:
        values = np.asarray(dataset.get_values_in_order(self._stream[place], grid), np.float32).reshape(grid)
        return np.where(values == messages.MISSING_VAUE_INDICATOR, np.float32(np.nan), values)

    def _locate(self, field: Any) -> dict[str, Any]:
        """The notes by which workers read a field.

        They have each message's offset and its number among the fields there, or -1 where the file has no message.
        """
        stored = field.data
        outer, grid = stored.shape[: -stored.geo_ndim], stored.shape[-stored.geo_ndim :]
        places, is_ambiguous = np.full((*outer, 2), -1), len(stored.index.field_ids_index) > len(stored.field_id_index)
        for at, (first, *others) in stored.field_id_index.items():
            places[at] = first if isinstance(first, tuple) else (first, 0)
            for other in others:
                is_ambiguous |= not np.array_equal(self._values(first, grid), self._values(other, grid), equal_nan=True)
        return {
            "shape": list(stored.shape),
            "dims": list(field.dimensions),
            "units": field.attributes.get("units", ""),
            "places": places.tolist(),
            "problem": "different messages have the same time, level and member; keep one, as with grib_copy"
            * is_ambiguous,
        }

    @cached_property
    def _scanned(self) -> dict[str, tuple[Any, dict[str, Any]]]:
        """cfgrib's variables, each with its coordinates."""
        try:
            # Without dataType, a control run and the other members of an ensemble make one variable.
            index = dataset.open_fileindex(self._stream, "", dataset.compute_index_keys(), ignore_keys=["dataType"])
        except (eccodes.PrematureEndOfFileError, EOFError):
            raise HpcdlError("it is truncated inside a message") from None
        found = []
        for part in _kinds(index, ("paramId", *_KIND_KEYS)):
            _, field, coordinates = dataset.build_variable_components(part, _CF, errors="ignore")
            names = [field.attributes.get(key, "unknown") for key in ("GRIB_cfVarName", "GRIB_shortName")]
            name = next((each for each in names if each not in ("unknown", "undef")), "unknown")
            found.append(([name, *(str(part.getone(key)) for key in (*_KIND_KEYS, "paramId"))], field, coordinates))
        scanned = {}
        for words, field, coordinates in found:
            alike = [other for other, _, _ in found if other[0] == words[0]]
            telling = [word for at, word in enumerate(words) if len({other[at] for other in alike}) > 1]
            scanned["/".join([*telling, words[0]])] = field, coordinates
        return scanned

    @cached_property
    def _shared(self) -> "_GribArrays":
        """The coordinates that all variables which have them agree on."""
        every = [pair for _, coordinates in self._scanned.values() for pair in coordinates.items()]
        first = dict(every)
        differing = {name for name, each in every if not np.array_equal(each.data, first[name].data)}
        return _GribArrays(self.path, {name: each for name, each in first.items() if name not in differing})


def _kinds(index: Any, keys: tuple[str, ...]) -> Iterator[Any]:
    """The parts of an index whose messages agree in these keys."""
    if not keys:
        return iter([index])
    return itertools.chain(*(_kinds(index.subindex({keys[0]: value}), keys[1:]) for value in index[keys[0]]))


class _GribArrays(Reader):
    """cfgrib's coordinates, which it holds in memory."""

    def __init__(self, path: Path, variables: Mapping[str, Any]) -> None:
        super().__init__(path, Options())
        self._variables = variables

    def names(self) -> Iterable[str]:
        return list(self._variables)

    def attributes(self, name: str) -> Mapping[str, Any] | None:
        return self._variables[name].attributes if name in self._variables else None

    def variable(self, name: str) -> Variable | None:
        if (stored := self._variables.get(name)) is None:
            return None
        return replace(in_memory(stored.data), dims=stored.dimensions, units=stored.attributes.get("units", ""))
