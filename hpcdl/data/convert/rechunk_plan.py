"""Decides which sources are rechunked before shards are written, and has workers do it a few inputs at a time."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from hpcdl.data.convert.columns import OpenInput
from hpcdl.data.convert.layout import Layout
from hpcdl.data.convert.plan import BLOCK_BYTES, Piece
from hpcdl.data.convert.rechunk import Corner, Rechunked
from hpcdl.data.convert.recipe import Recipe, digest
from hpcdl.data.convert.survey import Survey, SurveyedInput

_SMALLEST_BAND = 2 << 20

ScratchCopies = dict[tuple[int, str], Rechunked]
"""Scratch copies, by the number of the input and the key of the source."""


def plan_copies(folder: Path, surveys: Sequence[Survey], layout: Layout, pieces: Sequence[Piece]) -> ScratchCopies:
    """The scratch copies to make: one for each source whose chunks span far more rows than are read together."""
    together: dict[int, int] = {}
    for piece in pieces:
        samples = min(len(piece.samples), max(1, BLOCK_BYTES // layout.sample_bytes))
        together[piece.file] = max(together.get(piece.file, 1), samples // layout.tiles)
    copies = {}
    for number, rows in together.items():
        for key, form in surveys[number]["chunked"].items():
            shape, dtype, along = form["shape"], np.dtype(form["dtype"]), min(form["chunks"][0], form["shape"][0])
            if along >= 2 * rows and along * math.prod(shape[1:]) * dtype.itemsize >= _SMALLEST_BAND:
                path = folder / f".{digest(number, form['content'])}.tmp"
                copies[number, key] = Rechunked.of(path, shape, dtype, form["chunks"])
    return copies


def copies_for(shards: Sequence[Sequence[Piece]], copies: ScratchCopies) -> list[ScratchCopies]:
    """The copies that each of these shards reads."""
    by_input: dict[int, ScratchCopies] = {}
    for (number, key), copy in copies.items():
        by_input.setdefault(number, {})[number, key] = copy
    numbers = [dict.fromkeys(each.number for piece in pieces for each in piece.inputs) for pieces in shards]
    return [{key: copy for number in some for key, copy in by_input.get(number, {}).items()} for some in numbers]


def in_batches(needs: Sequence[ScratchCopies], most_bytes: int) -> Iterator[list[int]]:
    """Groups shards, given the copies that each needs, so that a group's copies fit `most_bytes`.

    A shard whose own copies are larger makes a group by itself.
    """
    run, sizes = list[int](), dict[Path, int]()
    for number, need in enumerate(needs):
        new = {each.path: each.bytes for each in need.values() if each.path not in sizes}
        if new and sizes and sum(sizes.values()) + sum(new.values()) > most_bytes:
            yield run
            run, sizes, new = [], {}, {each.path: each.bytes for each in need.values()}
        run.append(number)
        sizes |= new
    yield run


def write_slab(recipe: Recipe, file: SurveyedInput, key: str, copy: Rechunked, corner: Corner) -> None:
    name, _, position = key.partition("/")
    rows, *within = copy.region(corner)
    with OpenInput(file.input, recipe, file.notes, file.adjustments) as opened:
        column = (opened.columns(name) or [])[int(position)]
        copy.write(corner, np.asanyarray(column.read(range(rows.start, rows.stop), tuple(within))))
