"""Finds the frames of XYZ files and LAMMPS dumps. ASE would stop at a blank line, and accept a frame that is cut."""

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from hpcdl.data.readers.base import as_text
from hpcdl.data.readers.truncation import check_last_number
from hpcdl.errors import HpcdlError

_SMALLEST_STRETCH, _LARGEST_STRETCH, _FEWEST_STRETCHES = 1 << 13, 1 << 20, 128
_MOST_LAYOUTS = 1 << 12
_DIGITS = re.compile(rb'(?<=[=" .])-?\d+')


@dataclass(frozen=True)
class TextFrame:
    """The lines of one frame, and the number of the first."""

    line: int
    lines: list[bytes]
    layout: bytes
    """A key that is equal for frames that have the same variables, shapes and types."""
    timestep: int | None = None

    @property
    def text(self) -> str:
        return as_text(b"".join(self.lines))


Splitter = Callable[[bytes, BinaryIO, int], TextFrame]
"""Reads one frame, given its first line, the file behind that, and that line's number."""


def split_xyz(first: bytes, file: Any, line: int) -> TextFrame:
    if not first.strip().isdigit():
        raise HpcdlError(f"line {line:,} should have the number of atoms of a frame, and has '{_shown(first)}'")
    lines = [first, file.readline()]
    lines += _atoms(file, int(first), line, line + 2)
    while file.peek(3).startswith(b"VEC"):
        lines.append(file.readline())
    layout = _DIGITS.sub(b"0", lines[1])
    # ASE ignores further columns, and so would read the wrong ones after a value that is split in two.
    if (declared := re.search(rb'Properties="?([^\s"]+)', lines[1])) and int(first):
        columns = sum(int(count) for count in declared[1].split(b":")[2::3] if count.isdigit())
        if len(lines[2].split()) != columns:
            raise HpcdlError(f"line {line + 2:,} has {len(lines[2].split())} values, and 'Properties' names {columns}")
    return TextFrame(line, lines, layout)


def split_lammps(first: bytes, file: Any, line: int) -> TextFrame:
    if not first.startswith(b"ITEM:"):
        raise HpcdlError(f"line {line:,} should begin a frame with 'ITEM:', and has '{_shown(first)}'")
    lines = [first]
    while not lines[-1].startswith(b"ITEM: ATOMS") and len(lines) < 16:
        lines.append(file.readline())
    items = {name.strip(): value.strip() for name, value in itertools.pairwise(lines)}
    count, timestep, columns = items.get(b"ITEM: NUMBER OF ATOMS", b""), items.get(b"ITEM: TIMESTEP", b""), lines[-1]
    if not (count.isdigit() and timestep.isdigit() and columns.startswith(b"ITEM: ATOMS")):
        raise HpcdlError(f"the header of the frame from line {line:,} is truncated or damaged, or not one of atoms")
    return TextFrame(line, lines + _atoms(file, int(count), line, line + len(lines)), columns, int(timestep))


def _atoms(file: BinaryIO, count: int, frame_line: int, line: int) -> list[bytes]:
    rows = list(itertools.islice(file, count))
    if len(rows) < count:
        raise HpcdlError(
            f"it is truncated: the frame from line {frame_line:,} has {len(rows):,} of its {count:,} atoms"
        )
    widths = [len(row.split()) for row in rows]
    if len(set(widths)) > 1:
        usual = max(dict.fromkeys(widths), key=widths.count)
        at = next(at for at, width in enumerate(widths) if width != usual)
        raise HpcdlError(
            f"the frame from line {frame_line:,} is truncated or damaged: line {line + at:,} has {widths[at]} values, "
            f"and its other atoms have {usual}"
        )
    return rows


def _shown(line: bytes) -> str:
    return " ".join(as_text(line[:60]).split())


def frames_from(path: Path, split: Splitter, offset: int, line: int) -> Iterator[TextFrame]:
    return (frame for _, frame in _placed_frames(path, split, offset, line))


def _placed_frames(path: Path, split: Splitter, offset: int, line: int) -> Iterator[tuple[int, TextFrame]]:
    with open(path, "rb") as file:
        file.seek(offset)
        while first := file.readline():
            start, first = file.tell() - len(first), first.removeprefix(b"\xef\xbb\xbf")
            if first.strip():
                yield start, (frame := split(first, file, line))
                line += len(frame.lines)
            else:
                line += 1


def scan(
    path: Path, split: Splitter, on_new_layout: Callable[[TextFrame, int], None]
) -> tuple[dict[str, Any], list[int]]:
    """Goes once through a trajectory.

    Returns the first frame of each stretch with its offset and line, and the frames' timesteps if they have any.
    """
    size = min(_LARGEST_STRETCH, max(_SMALLEST_STRETCH, path.stat().st_size // _FEWEST_STRETCHES))
    starts, places, layouts, timesteps, count = list[int](), list[list[int]](), set[bytes](), list[int](), 0
    for offset, frame in _placed_frames(path, split, 0, 1):
        if not places or offset - places[-1][0] >= size:
            starts.append(count)
            places.append([offset, frame.line])
        if frame.layout not in layouts:
            on_new_layout(frame, count)
            layouts.update([frame.layout] * (len(layouts) < _MOST_LAYOUTS))
        timesteps += [] if frame.timestep is None else [frame.timestep]
        count += 1
    check_last_number(path)
    return {"starts": [*starts, count], "places": places}, timesteps
