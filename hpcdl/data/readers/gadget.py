"""Gadget's binary snapshots, formats 1 and 2 in either byte order, under the names of its HDF5 layout."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np

from hpcdl.data.readers.base import Options, Reader, Region, Unsupported, Variable, plain
from hpcdl.errors import HpcdlError

_HEADER = np.dtype(
    [
        ("NumPart_ThisFile", "u4", 6),
        ("MassTable", "f8", 6),
        ("Time", "f8"),
        ("Redshift", "f8"),
        ("Flag_Sfr", "i4"),
        ("Flag_Feedback", "i4"),
        ("NumPart_Total", "u4", 6),
        ("Flag_Cooling", "i4"),
        ("NumFilesPerSnapshot", "i4"),
        ("BoxSize", "f8"),
        ("Omega0", "f8"),
        ("OmegaLambda", "f8"),
        ("HubbleParam", "f8"),
        ("Flag_StellarAge", "i4"),
        ("Flag_Metals", "i4"),
        ("NumPart_Total_HighWord", "u4", 6),
    ]
)
_ALL, _GAS = range(6), range(1)
# Label in format 2: HDF5 name, particle types, numbers per particle.
_BLOCKS = {
    "POS": ("Coordinates", _ALL, 3),
    "VEL": ("Velocities", _ALL, 3),
    "ID": ("ParticleIDs", _ALL, 1),
    "MASS": ("Masses", _ALL, 1),
    "U": ("InternalEnergy", _GAS, 1),
    "RHO": ("Density", _GAS, 1),
    "NE": ("ElectronAbundance", _GAS, 1),
    "NH": ("NeutralHydrogenAbundance", _GAS, 1),
    "HSML": ("SmoothingLength", _GAS, 1),
    "SFR": ("StarFormationRate", _GAS, 1),
    "AGE": ("StellarFormationTime", range(4, 5), 1),
    "POT": ("Potential", _ALL, 1),
    "ACCE": ("Acceleration", _ALL, 3),
    "ENDT": ("RateOfChangeOfEntropy", _GAS, 1),
    "TSTP": ("TimeStep", _ALL, 1),
}


def particle_type(name: str) -> int | None:
    match = re.match(r"PartType(\d+)/", name)
    return int(match[1]) if match else None


def no_particles(name: str) -> Variable:
    """An empty variable, for a block of a type of particles that the header says there are none of."""
    width = next((width for known, _, width in _BLOCKS.values() if name.endswith(f"/{known}")), 1)
    empty = np.empty((0, width)[: 1 + (width > 1)], np.float32)
    return Variable(empty.shape, empty.dtype, empty.__getitem__, is_absent=True)


def is_standard_block(name: str) -> bool:
    return any(name.endswith(f"/{known}") for known, _, _ in _BLOCKS.values())


def equal_masses(mass: float, count: int) -> Variable:
    """The masses of a type whose particles all weigh the same. A snapshot has those only in its header."""
    masses = np.broadcast_to(np.float64(mass), count)
    return Variable((count,), masses.dtype, lambda region: masses[region])


class Gadget(Reader):
    """The reader of one file of a binary snapshot."""

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path, options)
        with open(path, "rb") as file:
            first = file.read(4)
            self._order: Literal["<", ">"] = "<" if int.from_bytes(first, "little") in (8, 256) else ">"
            labelled = 8 in first
            self.kind = f"Gadget format {2 if labelled else 1}"
            blocks = list(self._blocks(file, labelled))
            file.seek(blocks[0][1])
            header = np.frombuffer(file.read(_HEADER.itemsize), _HEADER.newbyteorder(self._order))[0]
        self._header = {name: plain(np.array(header[name])) for name in _HEADER.names or ()}
        self._counts: list[int] = self._header["NumPart_ThisFile"].tolist()
        self.parts_expected = int(self._header["NumFilesPerSnapshot"])
        self._variables: dict[str, Variable | str] = {}
        masses = self._header["MassTable"]
        weighed = [kind for kind in _ALL if self._counts[kind] and not masses[kind]]
        required = ["POS", "VEL", "ID"] * any(self._counts) + ["MASS"] * bool(weighed)
        # Format 1 names no block, and what follows the density depends on how the code was compiled.
        gas = ["U", "RHO"] + ["HSML"] * (not self._header["Flag_Cooling"] and len(blocks) == len(required) + 4)
        labels = [label for label, _, _ in blocks[1:]] if labelled else required + gas * bool(self._counts[0])
        if not labelled and len(blocks) <= len(required):
            raise HpcdlError(f"it is truncated: it ends before its {required[len(blocks) - 1]} block")
        for label, (_, offset, size) in zip(labels, blocks[1:], strict=False):
            name, kinds, width = _BLOCKS.get(label) or self._guess(label, size)
            self._add(name, weighed if label == "MASS" else list(kinds), width, offset, size)
        for kind in _ALL:
            if self._counts[kind] and masses[kind]:
                self._variables[f"PartType{kind}/Masses"] = equal_masses(masses[kind], self._counts[kind])

    def names(self) -> Iterable[str]:
        return sorted(self._variables)

    def groups(self) -> Iterable[str]:
        return ["Header"]

    def attributes(self, name: str) -> Mapping[str, Any] | None:
        return self._header if name == "Header" else None

    def has_none_of(self, name: str) -> bool:
        return (kind := particle_type(name)) is not None and kind < 6 and not self._counts[kind]

    def variable(self, name: str) -> Variable | None:
        if isinstance(found := self._variables.get(name), str):
            raise Unsupported(found)
        return found

    def _blocks(self, file: BinaryIO, labelled: bool) -> Iterator[tuple[str, int, int]]:
        """Yields each block's label, offset and size.

        A block is a Fortran record, with its size before and after it.
        """
        position, end, label = 0, self.content_path.stat().st_size, None
        while position < end:
            file.seek(position)
            marker = file.read(4)
            size = int.from_bytes(marker, "little" if self._order == "<" else "big")
            start = file.read(4)
            # The size of a block of 4 GiB or more has wrapped around.
            while position + size + 8 <= end and (file.seek(position + 4 + size), file.read(4))[1] != marker:
                size += 1 << 32
            if position + size + 8 > end:
                raise HpcdlError(f"it is truncated or damaged: the block at byte {position:,} has no end")
            if labelled and label is None:
                label = start.decode("latin-1").strip("\0 ")
            else:
                yield label or "", position + 4, size
                label = None
            position += size + 8
        if label is not None:
            raise HpcdlError(f"it is truncated: its {label} block is absent")

    def _guess(self, label: str, size: int) -> tuple[str, range, int]:
        """The name, particle types and width of an unknown block. It gets no types unless its size leaves no doubt."""
        fits = {
            (tuple(kind for kind in kinds if self._counts[kind]), width, itemsize): (label, kinds, width)
            for kinds in (_ALL, _GAS, range(4, 5), range(0, 5, 4))
            for width in (1, 3)
            for itemsize in (4, 8)
            if size == sum(self._counts[kind] for kind in kinds) * width * itemsize
        }
        return next(iter(fits.values())) if len(fits) == 1 else (label, range(0), 1)

    def _add(self, name: str, kinds: list[int], width: int, offset: int, size: int) -> None:
        numbers = sum(self._counts[kind] for kind in kinds) * width
        for kind in filter(self._counts.__getitem__, kinds):
            if size not in (4 * numbers, 8 * numbers):
                problem = f"its block has {size:,} bytes, which does not fit the {numbers:,} numbers in the header"
                self._variables[f"PartType{kind}/{name}"] = problem
                continue
            dtype = np.dtype(f"{self._order}{'u' if name == 'ParticleIDs' else 'f'}{size // numbers}")
            shape = (self._counts[kind], width)[: 1 + (width > 1)]
            self._variables[f"PartType{kind}/{name}"] = self._stored(shape, dtype, offset)
            offset += math.prod(shape) * dtype.itemsize

    def _stored(self, shape: tuple[int, ...], dtype: np.dtype, offset: int) -> Variable:
        def read(region: Region) -> np.ndarray:
            rows, width = region[0], math.prod(shape[1:])
            begin = offset + rows.start * width * dtype.itemsize
            array = np.fromfile(self.content_path, dtype, (rows.stop - rows.start) * width, offset=begin)
            return plain(array.reshape(rows.stop - rows.start, *shape[1:])[(slice(None, None, rows.step), *region[1:])])

        return Variable(shape, np.dtype(dtype.name), read)
