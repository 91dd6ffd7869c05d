"""ADIOS2's BP4 and BP5 folders. A variable's first axis counts the steps in which it was written."""

import math
import struct
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.readers.base import (
    TEXT,
    Options,
    Ragged,
    Reader,
    Region,
    Unsupported,
    Variable,
    as_text,
    needs_extra,
    region_shape,
)
from hpcdl.errors import HpcdlError

with needs_extra("ADIOS2", "adios2"):
    import adios2
    from adios2.stream import type_adios_to_numpy

_INDEX_HEADER = 64


class Adios(Reader):
    """The reader of a BP4 or BP5 folder."""

    kind = "ADIOS2"

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path, options)
        if not options.notes:
            _check_index(path)
            options.notes["shapes"] = {}
        self._shapes = options.notes["shapes"]
        self._adios = adios2.Adios()
        io = self._adios.declare_io("hpcdl")
        io.set_parameters({"Threads": "1"})
        # The default transport waits for ever at the end of a short file, for a writer to add to it.
        io.add_transport("File", {"Library": "fstream"})
        self._file = adios2.FileReader(io, str(path))
        self._listed = self._file.available_variables()

    def close(self) -> None:
        with suppress(RuntimeError):  # which repeats the error of a read
            self._file.close()

    def names(self) -> Iterable[str]:
        return [name.strip("/") for name in self._listed]

    def attributes(self, name: str) -> Mapping[str, Any] | None:
        places = {key: key.strip("/").rpartition("/") for key in self._file.available_attributes()}
        found = {own: self._file.read_attribute(key) for key, (owner, _, own) in places.items() if owner == name}
        return found if found or not name or name in self.names() else None

    def variable(self, name: str) -> Variable | None:
        if not (key := next((each for each in self._listed if each.strip("/") == name), None)):
            return None
        if "complex" in (kind := self._listed[key]["Type"]):
            raise Unsupported("its type is complex")
        dtype = TEXT if kind == "string" else np.dtype(type_adios_to_numpy(kind))
        steps, attributes = int(self._listed[key]["AvailableStepsCount"]), self.attributes(name) or {}
        units = as_text(np.ravel(attributes.get("units", attributes.get("unit", "")))[0])
        if self._listed[key]["SingleValue"] == "true":

            def read_values(region: Region) -> np.ndarray:
                found = [self._file.read(key, step_selection=[step, 1]) for step in range(steps)[region[0]]]
                return np.array(found, dtype).ravel()

            return Variable((steps,), dtype, read_values, ("step",), units)
        if key not in self._shapes:
            self._shapes[key] = self._measure(key, steps)
        shapes = self._shapes[key]
        if len({tuple(shape[1:]) for shape in shapes}) > 1:
            raise Unsupported("its shape changes from step to step, on other axes than its first")

        def box(step: int, start: list[int], count: list[int]) -> np.ndarray:
            if not math.prod(count):
                return np.empty(count, dtype)
            try:
                return self._file.read(key, start, count, step_selection=[step, 1]).reshape(count)
            except (RuntimeError, ValueError, OSError) as error:
                cause = (
                    str(error).rpartition("> : ")[2].partition("\x1b")[0]
                )  # without its colours and its place in C++
                raise HpcdlError(f"its data is truncated or damaged at step {step}: {cause}") from None

        def read_rows(region: Region) -> Ragged:
            return Ragged.of([box(step, [0] * len(shapes[0]), shapes[step]) for step in range(steps)[region[0]]])

        def read(region: Region) -> np.ndarray:
            start, count = [part.start for part in region[1:]], [part.stop - part.start for part in region[1:]]
            block = np.empty(region_shape(region), dtype)
            for at, step in enumerate(range(steps)[region[0]]):
                block[at] = box(step, start, count)[tuple(slice(None, None, part.step) for part in region[1:])]
            return block

        if len(shapes) > 1:
            return Variable((steps,), dtype, read_rows, ("step",), units, jagged=tuple(shapes[0][1:]))
        return Variable((steps, *shapes[0]), dtype, read, ("step", *[""] * len(shapes[0])), units)

    def _measure(self, key: str, steps: int) -> list[list[int]]:
        """A variable's shape in each step, or the one shape of all steps.

        Raises if a step is incomplete, since ADIOS2 would read zeros where no rank has written.
        """
        stored = self._file.inquire_variable(key)
        if not self._listed[key]["Shape"]:
            raise Unsupported("it is a local array, whose blocks have no places in a whole; give a 'reader' function")
        shapes: list[list[int]] = []
        for step in range(self._file.num_steps()):
            # BP5 numbers only the variable's own steps, and answers with stray memory beyond the last.
            if len(shapes) == steps:
                break
            if not (blocks := self._file.engine.blocks_info(key, step)):
                continue
            shapes.append(shape := list(stored.shape(step)))
            written = sum(math.prod(map(int, block["Count"].split(","))) for block in blocks)
            if written < math.prod(shape):
                raise HpcdlError(f"step {step} has only {written:,} of its {math.prod(shape):,} values")
        if len(shapes) != steps:
            raise HpcdlError(f"it has data for {len(shapes)} of its {steps} steps")
        return shapes if any(shape != shapes[0] for shape in shapes) else shapes[:1]


def _check_index(folder: Path) -> None:
    """Raises if the index is truncated. ADIOS2 would take it for that of a running simulation, and show fewer steps."""
    index, size = _part(folder, "md.idx").read_bytes(), _part(folder, "md.0").stat().st_size
    try:
        order, version, is_open = ">" if index[36] else "<", index[37], index[38 if index[37] == 4 else 39]
        at, end = _INDEX_HEADER, _INDEX_HEADER if version == 4 else 0
        while at < len(index):
            if version == 4:
                end, at = struct.unpack_from(f"{order}Q", index, at + 40)[0], at + 64
            else:
                kind, length = struct.unpack_from(f"{order}cQ", index, at)
                end = sum(struct.unpack_from(f"{order}2Q", index, at + 9)) if kind == b"s" else end
                at += 9 + length
    except (IndexError, struct.error):
        at = -1
    if at != len(index):
        raise HpcdlError("it is truncated: md.idx ends inside a record")
    if is_open:
        raise HpcdlError("it may be truncated: its writer is still at work, or ended without closing it")
    if end != size:
        raise HpcdlError(f"it is truncated: md.idx describes {end:,} bytes of md.0, which has {size:,}")
    if version == 5:
        layouts, at = _part(folder, "mmd.0").read_bytes(), 0
        while at + 16 <= len(layouts):
            at += 16 + sum(struct.unpack_from(f"{order}2Q", layouts, at))
        if at != len(layouts) or (end and not layouts):
            raise HpcdlError("it is truncated: mmd.0 ends inside a record")


def _part(folder: Path, name: str) -> Path:
    if not (folder / name).is_file():
        raise HpcdlError(f"it is truncated: its {name} is absent")
    return folder / name
