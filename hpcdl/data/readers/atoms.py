"""Trajectories of atoms, through ASE and under its names. A frame is a sample, and what each atom has is ragged."""

import bisect
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.readers import atoms_text, atoms_vasp
from hpcdl.data.readers.base import (
    TEXT,
    Coordinate,
    Options,
    Ragged,
    Reader,
    Region,
    Unsupported,
    Variable,
    needs_extra,
)
from hpcdl.data.readers.text import Text
from hpcdl.data.readers.truncation import tail_of
from hpcdl.errors import HpcdlError

with needs_extra("a trajectory of atoms", "atoms"):
    import ase.io
    from ase.io.extxyz import per_atom_properties, read_xyz
    from ase.io.lammpsrun import read_lammps_dump_text

Frame = dict[str, tuple[bool, np.ndarray]]
"""One frame's variables by name: whether each has a row for each atom, and its values."""

_ASE_UNITS = {"positions": "angstrom", "cell": "angstrom", "forces": "eV/angstrom", "stress": "eV/angstrom3"}
_ASE_UNITS |= dict.fromkeys(["energy", "free_energy", "energies"], "eV")
_LAMMPS_UNITS = {
    "metal": {"positions": "angstrom", "cell": "angstrom", "forces": "eV/angstrom", "velocities": "angstrom/ps"},
    "real": {"positions": "angstrom", "cell": "angstrom", "forces": "kcal/mol/angstrom", "velocities": "angstrom/fs"},
}
# The fields of a block are read one after another, so its stretches should stay at hand.
_CACHED_STRETCHES, _ATOMS_PER_STRETCH = 64, 1 << 13
_VASP_STEPS_PER_READ = 64


class Trajectory(Reader):
    """A file of frames, which is parsed in stretches of consecutive frames.

    `parse` gives the frames of one stretch. The notes have each stretch's first frame, and then the number of frames.
    """

    def __init__(self, path: Path, options: Options, kind: str, parse: Callable[[int], list[Frame]]) -> None:
        super().__init__(path, options)
        self.kind, self._notes = kind, options.notes
        self._stretch = lru_cache(_CACHED_STRETCHES)(lambda number: _gathered(parse(number), self._notes["forms"]))
        self.units: Mapping[str, str] = _ASE_UNITS
        self.coordinates: tuple[Coordinate, ...] = ()
        self.other_variable: Callable[[str], Variable | None] = lambda name: None

    def close(self) -> None:
        self._stretch.cache_clear()

    def names(self) -> Iterable[str]:
        return list(self._notes["forms"])

    def variable(self, name: str) -> Variable | None:
        if not (form := self._notes["forms"].get(name)):
            return self.other_variable(name)
        if form["problem"]:
            raise Unsupported(form["problem"])
        starts, dtype, shape = self._notes["starts"], np.dtype(form["dtype"]), tuple(form["shape"])

        def read(region: Region) -> np.ndarray | Ragged:
            rows = region[0]
            first, last = (bisect.bisect_right(starts, row) - 1 for row in (rows.start, rows.stop - 1))
            parts = [self._stretch(number)[name] for number in range(first, last + 1)]
            joined = Ragged(
                Ragged.of([part.values for part in parts]).values, np.concatenate([part.counts for part in parts])
            )
            block = joined[rows.start - starts[first] : rows.stop - starts[first] : rows.step]
            return block if form["per_atom"] else block.values[(slice(None), *region[1:])]

        jagged, further = (shape, ()) if form["per_atom"] else (None, shape)
        dims, units = ("frame", *[""] * len(further)), self.units.get(name, "")
        return Variable((starts[-1], *further), dtype, read, dims, units, jagged, coordinates=self.coordinates)


def _frame(atoms: Any) -> Frame:
    results = atoms.calc.results if atoms.calc else {}
    frame = {name: (True, values) for name, values in atoms.arrays.items()}
    frame |= {name: (name in per_atom_properties, values) for name, values in results.items()}
    frame |= {"cell": (False, atoms.cell.array), "pbc": (False, atoms.pbc)}
    frame |= {f"info/{name}" if name in frame else name: (False, value) for name, value in atoms.info.items()}
    found = {}
    for name, (per_atom, values) in frame.items():
        array = np.asarray(values, object if isinstance(values, dict) else None)
        is_text = per_atom and array.dtype == object
        if is_text or array.dtype.kind in "biufU":
            found[name] = per_atom, array.astype(TEXT) if is_text else array
    return found


def _note_forms(forms: dict[str, Any], frame: Frame, number: int) -> None:
    """Adds a frame's variables to `forms`, and widens their types to fit it."""
    for name, (per_atom, values) in frame.items():
        shape, dtype = list(values.shape[per_atom:]), TEXT if values.dtype.kind == "U" else values.dtype
        form = forms.setdefault(name, {"per_atom": per_atom, "shape": shape, "dtype": dtype.str, "problem": ""})
        if (form["per_atom"], form["shape"], form["dtype"] == TEXT.str) == (per_atom, shape, dtype == TEXT):
            form["dtype"] = np.promote_types(form["dtype"], dtype).str
        elif not form["problem"]:
            form["problem"] = f"in frame {number:,} it has another shape or type than before: {values.tolist()!s:.60}"


def _gathered(frames: list[Frame], forms: Mapping[str, Any]) -> dict[str, Ragged]:
    """Joins frames, variable by variable. What a frame lacks is missing, and a value of the whole frame is one row."""
    found = {}
    for name, form in forms.items():
        if form["problem"]:
            continue
        dtype, rows = np.dtype(form["dtype"]), []
        for frame in frames:
            if name in frame:
                values = frame[name][1].astype(dtype, casting="same_kind", copy=False)
                rows.append(values if form["per_atom"] else values[np.newaxis])
            else:
                blank = np.zeros((len(frame["positions"][1]) if form["per_atom"] else 1, *form["shape"]), dtype)
                rows.append(blank if dtype == TEXT else np.ma.array(blank, mask=True))
        found[name] = Ragged.of(rows)
    return found


def _open_text(
    path: Path, options: Options, kind: str, split: atoms_text.Splitter, read: Callable[[str], Frame]
) -> Trajectory:
    """Opens a trajectory whose frames `split` finds. Its scan has ASE parse only one frame of each layout."""
    notes = options.notes

    def parse(frame: atoms_text.TextFrame, number: int) -> Frame:
        try:
            return read(frame.text)
        except (ValueError, TypeError, IndexError, KeyError, OSError, RuntimeError) as error:
            cause = f"{error} is no chemical element" if isinstance(error, KeyError) else " ".join(str(error).split())
            raise HpcdlError(f"frame {number:,}, from line {frame.line:,}, is damaged: {cause}") from None

    def parse_stretch(at: int) -> list[Frame]:
        numbers = range(*notes["starts"][at : at + 2])
        frames = atoms_text.frames_from(path, split, *notes["places"][at])
        if len(found := [parse(frame, number) for number, frame in zip(numbers, frames, strict=False)]) < len(numbers):
            raise HpcdlError("it changed while it was being converted")
        return found

    timesteps: list[int] = []
    if not notes:
        forms: dict[str, Any] = {}
        found, timesteps = atoms_text.scan(
            path, split, lambda frame, number: _note_forms(forms, parse(frame, number), number)
        )
        notes.update(found, forms=forms)
    reader = Trajectory(path, options, kind, parse_stretch)
    if timesteps:  # Only the survey needs them.
        reader.coordinates = (Coordinate("timestep", (0,), np.array(timesteps), role="time", is_dimension=True),)
    return reader


def open_xyz(path: Path, options: Options) -> Reader:
    def read(text: str) -> Frame:
        atoms, comment = next(read_xyz(io.StringIO(text), 0)), text.split("\n", 2)[1]
        if not re.search(r"\b(Properties|Lattice) ?=", comment):  # ASE takes each word of a title for a flag
            keys = re.findall(r"([^\s,=]+)\s*=", comment)
            atoms.info = {key: value for key, value in atoms.info.items() if value is not True or key in keys}
        return _frame(atoms)

    def column(name: str) -> Variable | None:
        """A column of a single frame, which is also a text table if its comment names the columns."""
        if name in next(atoms_text.frames_from(path, atoms_text.split_xyz, 0, 1)).text.split("\n", 2)[1]:
            with suppress(HpcdlError):
                return Text(path, Options(notes=options.notes.setdefault("table", {}))).variable(name)
        return None

    reader = _open_text(path, options, "XYZ", atoms_text.split_xyz, read)
    if options.notes["starts"][-1] == 1:
        reader.other_variable = column
    return reader


def open_lammps(path: Path, options: Options) -> Reader:
    def read(text: str) -> Frame:
        atoms = read_lammps_dump_text(io.StringIO(text), 0, units="ASE")  # which leaves the numbers as they are
        frame, columns = _frame(atoms), text.partition("ITEM: ATOMS")[2].partition("\n")[0].split()
        if "x" not in columns and ("xs" in columns or "xu" not in columns):
            if "quaternions" in frame:
                raise HpcdlError("ASE loses scaled positions beside the quaternions c_q; dump x y z instead")
            frame["positions"] = True, atoms.positions + atoms.get_celldisp().ravel()  # ASE leaves the box's corner out
        if frame.pop("momenta", None):
            frame["velocities"] = True, atoms.get_velocities()
        # ASE makes up an energy of 0, and takes type 1 for hydrogen.
        for name in ["energy", *["numbers"] * {"element", "mass"}.isdisjoint(columns)]:
            frame.pop(name, None)
        return frame

    reader = _open_text(path, options, "LAMMPS dump", atoms_text.split_lammps, read)
    with open(path, errors="replace") as file:
        item, style = file.readline().strip(), file.readline().strip()
    reader.units = _LAMMPS_UNITS.get(style, {}) if item == "ITEM: UNITS" else {}
    return reader


def _open_frames(path: Path, options: Options, kind: str, frames: Callable[[slice], Iterable[Any]]) -> Reader:
    """Opens a trajectory of which `frames` can give any slice."""
    notes = options.notes
    if "forms" not in notes:
        forms: dict[str, Any] = {}
        starts, count, atoms = [0], 0, 0
        try:
            for each in frames(slice(None)):
                _note_forms(forms, _frame(each), count)
                count, atoms = count + 1, atoms + len(each)
                if atoms >= _ATOMS_PER_STRETCH:
                    starts.append(count)
                    atoms = 0
        except (ValueError, IndexError, KeyError, OSError, AssertionError) as error:
            raise HpcdlError(f"it is truncated or damaged after {count:,} frames: {error}") from None
        if not count:
            raise HpcdlError("it is truncated, or holds no frame")
        notes.update(forms=forms, starts=sorted({*starts, count}))
    return Trajectory(path, options, kind, lambda at: list(map(_frame, frames(slice(*notes["starts"][at : at + 2])))))


def open_traj(path: Path, options: Options) -> Reader:
    def frames(some: slice) -> Iterator[Any]:
        with ase.io.Trajectory(path) as file:
            yield from (file[number] for number in range(len(file))[some])

    return _open_frames(path, options, "ASE trajectory", frames)


def _open_vasp(path: Path, options: Options, output: atoms_vasp.VaspFormat) -> Reader:
    if output.ending.encode() not in tail_of(path):
        raise HpcdlError(f"it is truncated, or VASP did not finish: its end lacks '{output.ending}'")
    if "offsets" not in options.notes:
        options.notes["offsets"] = output.step_offsets(path)
    offsets = options.notes["offsets"]

    def frames(some: slice) -> Iterator[Any]:
        steps = range(len(offsets) - 1)[some]
        for first in range(0, len(steps), _VASP_STEPS_PER_READ):
            excerpt = output.excerpt(path, offsets, steps[first : first + _VASP_STEPS_PER_READ])
            yield from ase.io.iread(excerpt, slice(None), output.ase_name, parallel=False)

    return _open_frames(path, options, output.kind, frames)


def open_outcar(path: Path, options: Options) -> Reader:
    return _open_vasp(path, options, atoms_vasp.OUTCAR)


def open_vasprun(path: Path, options: Options) -> Reader:
    return _open_vasp(path, options, atoms_vasp.VASPRUN)
