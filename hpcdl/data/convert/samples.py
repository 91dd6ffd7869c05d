"""Computes the samples of a piece block by block, and leaves out those that a split or a filter does not keep."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hpcdl.data import functions
from hpcdl.data.convert import blocks
from hpcdl.data.convert.columns import OpenInput
from hpcdl.data.convert.layout import Layout
from hpcdl.data.convert.plan import BLOCK_BYTES, Piece
from hpcdl.data.convert.rechunk_plan import ScratchCopies
from hpcdl.data.convert.recipe import Recipe
from hpcdl.data.convert.series import Series
from hpcdl.data.convert.series_end import SeriesEnd
from hpcdl.data.convert.survey import SampleForm, SurveyedInput
from hpcdl.data.ragged import Ragged
from hpcdl.data.readers.base import plain_dtype
from hpcdl.errors import HpcdlError

_SAMPLES_PER_BLOCK = 1 << 16


@dataclass(frozen=True)
class KeptSamples:
    """The samples of one block that go into the dataset."""

    origins: np.ndarray
    """Each sample's index in its file."""
    arrays: dict[str, Any]
    """The samples by field. Those of a ragged field are a `Ragged`."""
    lengths: dict[str, np.ndarray]
    """For each padded field, the samples' lengths before padding."""
    cut: dict[str, int]
    """For each padded field, how many samples were truncated."""
    dropped: int
    reasons: dict[str, int]
    """How many were dropped for a missing value, by field."""


class Sampler(AbstractContextManager["Sampler"]):
    """Computes the samples of pieces. It keeps the last piece's inputs open, since the next often has the same."""

    def __init__(self, recipe: Recipe, layout: Layout, copies: ScratchCopies | None = None) -> None:
        self._recipe, self._layout, self._copies = recipe, layout, copies or {}
        self._open: dict[str, OpenInput] = {}

    def __exit__(self, *_: object) -> None:
        self.series([])

    def series(self, inputs: Sequence[SurveyedInput], end: SeriesEnd | None = None) -> Series:
        for name in self._open.keys() - {each.input.name for each in inputs}:
            self._open.pop(name).close()
        for each in inputs:
            if each.input.name not in self._open:
                copies = {key: copy for (number, key), copy in self._copies.items() if number == each.number}
                substitutes: dict[str, Any] = {**copies, **each.constants}
                opened = OpenInput(each.input, self._recipe, each.notes, each.adjustments, substitutes, each.identity)
                self._open[each.input.name] = opened
        return Series(self._recipe, self._layout, [(self._open[each.input.name], each) for each in inputs], end)

    def kept(self, piece: Piece, names: Sequence[str]) -> Iterator[KeptSamples]:
        """Yields a piece's kept samples of the named fields. Other fields are computed only if a filter needs them."""
        layout, series = self._layout, self.series(piece.inputs, piece.end)
        most = min(_SAMPLES_PER_BLOCK, max(1, BLOCK_BYTES // (layout.sample_bytes + piece.ragged_bytes)))
        most = max(most, layout.tiles) if layout.whole_rows else most
        start = piece.samples.start
        for local, box in blocks.boxes(piece.samples, layout.mesh, most):
            rows = range(local.start + piece.first_row, local.stop + piece.first_row)
            tiles = int(np.prod([len(along) for along in box]))
            origins = np.arange(start, start + len(rows) * tiles)
            start += len(origins)
            drawn = piece.lottery.selects(origins) if piece.lottery else np.ones(len(origins), bool)
            if drawn.any():
                wanted = self._recipe.fields if self._recipe.filters else names
                found = {name: self._field(series, name, rows, box, tiles) for name in wanted}
                keep, flags = self._choose(series, piece, found, drawn)
                chosen = slice(None) if keep.all() else keep
                lengths = {name: _flat(each)[chosen] for name in names if (each := found[name].lengths) is not None}
                arrays = {name: self._chosen(name, found[name], chosen) for name in names}
                cut = {
                    name: int(places[keep].astype(bool).sum())
                    for (kind, name), places in flags.items()
                    if kind == "cut"
                }
                reasons = {
                    name: int(places[drawn].astype(bool).sum())
                    for (kind, name), places in flags.items()
                    if kind == "missing" and self._recipe.fields[name].missing == "drop"
                }
                dropped = int(drawn.sum() - keep.sum())
                yield KeptSamples(origins[chosen] + piece.skipped, arrays, lengths, cut, dropped, reasons)

    def _chosen(self, name: str, block: blocks.Block, chosen: slice | np.ndarray) -> np.ndarray | Ragged:
        spec = self._recipe.fields[name]
        samples = replace(blocks.as_ragged(block.data), indexes=spec.indexes) if spec.ragged else _flat(block.data)
        return samples[chosen]

    def _field(self, series: Series, name: str, rows: range, box: blocks.Box, tiles: int) -> blocks.Block:
        if not self._layout.whole_rows or tiles == self._layout.tiles:
            return blocks.broadcast(series.field(name, rows, box), len(rows), tiles)
        # A split cuts through this row.
        whole = blocks.broadcast(series.field(name, rows, tuple(map(range, self._layout.mesh))), 1, self._layout.tiles)
        first = int(np.ravel_multi_index([along.start for along in box], self._layout.mesh))
        part = (slice(None), slice(first, first + tiles))
        flags = {flag: places[part] for flag, places in whole.flags.items()}
        return blocks.Block(whole.data[part], flags, None if whole.lengths is None else whole.lengths[part])

    def _choose(
        self, series: Series, piece: Piece, found: dict[str, blocks.Block], drawn: np.ndarray
    ) -> tuple[np.ndarray, dict[blocks.Flag, np.ndarray]]:
        fields, keep = self._recipe.fields, drawn.copy()
        flags = {flag: places.ravel() for flag, places in blocks.merge_flags([b.flags for b in found.values()]).items()}
        for (kind, name), places in flags.items():
            # A forecast that cannot be made is no reason to refuse the files.
            if (kind == "missing" and fields[name].missing == "drop") or (piece.end and kind != "cut"):
                keep &= places == 0
        # A value that overflowed must not reach `where`, which could take it for a reason to leave the sample out.
        incomplete = np.any([places > 0 for (kind, _), places in flags.items() if kind == "missing"], axis=0)
        self._refuse("overflow", series, flags, keep & ~incomplete)
        if self._recipe.where and keep.any():
            arrays = {name: _flat(block.data)[keep] for name, block in found.items()}
            keep[keep] = _apply_where(self._recipe.where, arrays, int(keep.sum()), piece.name)
        self._refuse("missing", series, flags, keep)
        return keep, flags

    def _refuse(self, kind: str, series: Series, flags: dict[blocks.Flag, np.ndarray], keep: np.ndarray) -> None:
        for (found, name), places in flags.items():
            if found == kind and (hit := places[keep & (places > 0)]).size:
                raise HpcdlError(f"{series.place(int(hit[0]) - 1, name)}: {self._explain(kind, name)}")

    def _explain(self, kind: str, name: str) -> str:
        if kind == "missing":
            return (
                "a value is missing (NaN, infinite, empty, a fill value, out of the valid range, or never written); "
                "set 'missing' to drop, nan or a number, or to mask to keep it out of statistics and losses"
            )
        dtype = self._layout.fields[name].dtype
        problem = "is too large for" if dtype.kind == "f" else "is not a whole number in the range of"
        return f"a value {problem} {dtype}, so the cast would overflow or cut it; choose another 'dtype'"


def _flat(array: np.ndarray) -> np.ndarray:
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])


def _apply_where(where: str, arrays: dict[str, np.ndarray], count: int, file: str) -> np.ndarray:
    try:
        mask = np.asarray(functions.call(where, arrays))
    except HpcdlError as error:
        raise HpcdlError(f"{file}: where: {error}") from error.__cause__
    if mask.shape != (count,) or mask.dtype != bool:
        raise HpcdlError(
            f"{file}: 'where' must return one true or false for each of {count} samples, "
            f"not {mask.dtype} of the shape {mask.shape}"
        )
    return mask


def probe(recipe: Recipe, layout: Layout, name: str, inputs: list[SurveyedInput]) -> SampleForm | None:
    """What a field's `map` gives for the first sample of a series that it is called on, if there is one."""
    spec = recipe.fields[name]
    reaches = [0, *(end for other in spec.from_ for end in layout.fields[other].reach)]
    rows = range(-min(reaches), sum(each.rows for each in inputs) - max(reaches))
    samples, empty = range(rows.start * layout.tiles, rows.stop * layout.tiles), None
    if not any(layout.fields[other].tiled for other in spec.from_) or layout.whole_rows:
        places = ((range(row, row + 1), tuple(map(range, layout.mesh))) for row in rows)
    else:
        places = (place for place in blocks.boxes(samples, layout.mesh, 1))
    with Sampler(recipe, layout) as sampler:
        series = sampler.series(inputs)
        for row, box in places:
            arguments = series.arguments(name, row, box)
            for result in itertools.filterfalse(lambda each: each is None, series.call_map(name, arguments, row)):
                assert result is not None
                form: SampleForm = {"shape": list(result.shape), "dtype": plain_dtype(result.dtype).str}
                if result.size or not spec.takes_any_length:
                    return form
                empty = form
    return empty
