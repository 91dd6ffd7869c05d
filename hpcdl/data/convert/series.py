"""Computes fields for any rows and tiles of inputs that follow each other."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from hpcdl.data import functions
from hpcdl.data.clock import clock_values, times_after
from hpcdl.data.convert import blocks
from hpcdl.data.convert.blocks import Block, Box
from hpcdl.data.convert.columns import Column, OpenInput
from hpcdl.data.convert.grid import Particles
from hpcdl.data.convert.layout import Layout
from hpcdl.data.convert.recipe import Recipe
from hpcdl.data.convert.series_end import SeriesEnd
from hpcdl.data.convert.survey import SurveyedInput
from hpcdl.data.readers.base import TEXT, Ragged, Region, Unsupported, plain_dtype
from hpcdl.errors import HpcdlError


class Series:
    """The rows of some open inputs, numbered as one sequence."""

    def __init__(
        self, recipe: Recipe, layout: Layout, inputs: Sequence[tuple[OpenInput, SurveyedInput]], end: SeriesEnd | None
    ) -> None:
        """`end` says how to continue the series, if rows past its last may be asked for."""
        self._end = end
        self._recipe, self._layout = recipe, layout
        self._inputs = [opened for opened, _ in inputs]
        self._times = [each.times for _, each in inputs]
        self._starts = [0, *itertools.accumulate(each.rows for _, each in inputs)]
        self._shifts = [each.skipped - start for (_, each), start in zip(inputs, self._starts, strict=False)]
        self._recent: dict[str, tuple[object, Block]] = {}
        self._per_file: dict[str, tuple[object, Block]] = {}

    def place(self, row: int, name: str) -> str:
        """Names the file, the field and the sample of a row, for a message."""
        number = bisect.bisect_right(self._starts, min(row, self._starts[-1] - 1)) - 1
        given, source = self._inputs[number].input, self._recipe.fields[name].source
        file = given.companions[name][0] if given.companions.get(name) else given.name
        return f"{file}: field '{name}'{f' ({source})' if source else ''}, sample {row + self._shifts[number]}"

    def field(self, name: str, rows: range, box: Box) -> Block:
        """A field's samples for these rows and tiles, with its shift and window applied."""
        if name in self._recent and self._recent[name][0] == (rows, box):
            return self._recent[name][1]
        self._recent.pop(name, None)
        spec = self._recipe.fields[name]
        wanted = range(rows.start + spec.shift, rows.stop + spec.shift + (spec.window or 1) - 1)
        if spec.source:
            parts = [self._from_input(name, number, part, box) for number, part in self._parts(wanted)]
            if beyond := self._beyond(wanted):
                last = self._from_input(name, *self._last_row(), box)
                parts.append(blocks.broadcast(replace(last, flags={}), len(beyond), last.data.shape[1]))
            block = blocks.join_rows(parts)
        elif spec.clock:
            block = self._cast(name, Block(self._clock(spec.clock, wanted)[:, np.newaxis]), wanted)
        elif spec.map:
            block = self._finish(name, self._mapped(name, self.arguments(name, wanted, box), wanted), wanted)
        else:
            block = self._finish(name, self._stacked(name, wanted, box), wanted)
        block = blocks.window(block, spec.window) if spec.window else block
        self._recent[name] = ((rows, box), block)
        return block

    def arguments(self, name: str, rows: range, box: Box) -> list[Block]:
        """The blocks that a field's `map` is called on. For a field with a source, the rows must lie in one input."""
        spec = self._recipe.fields[name]
        if spec.source:
            return [self._read(name, next(self._parts(rows))[0], rows, box)]
        parents = [self.field(other, rows, box) for other in spec.from_]
        return [blocks.broadcast(parent, len(rows), max(each.data.shape[1] for each in parents)) for parent in parents]

    def call_map(self, name: str, arguments: list[Block], rows: range) -> Iterator[np.ndarray | None]:
        """Yields the result of a field's `map` for each sample, or None for one that will not be kept."""
        spec = self._recipe.fields[name]
        function = spec.map or ""
        rejected = np.any([argument.rejected() for argument in arguments], axis=0)
        for at, skip in zip(np.ndindex(rejected.shape), rejected.ravel().tolist(), strict=True):
            try:
                # Copies, because the function may change its arguments in place.
                copies = (each.data[at].copy() for each in arguments)
                result = None if skip else functions.call(function, *copies, **spec.args)
                if np.ma.is_masked(result):
                    result = np.ma.filled(np.ma.asanyarray(result) * 1.0, np.nan)
                if not skip:
                    plain_dtype((result := np.asarray(result)).dtype)
            except (Unsupported, ValueError):
                problem = f"'map' must return one array, number or text, not {result!r:.60}"
                raise HpcdlError(f"{self.place(rows[at[0]], name)}: {problem}") from None
            except HpcdlError as error:
                raise HpcdlError(f"{self.place(rows[at[0]], name)}: {error}") from error.__cause__
            yield result

    def _parts(self, rows: range) -> Iterator[tuple[int, range]]:
        for number, (start, stop) in enumerate(itertools.pairwise(self._starts)):
            if part := range(max(start, rows.start), min(stop, rows.stop)):
                yield number, part

    def _clock(self, cycles: list[str], rows: range) -> np.ndarray:
        values = []
        for number, part in self._parts(rows):
            times = self._times[number]
            assert times
            values.append(clock_values(cycles, times.values[np.array(part) + self._shifts[number]], times.stored()))
        if beyond := self._beyond(rows):
            number, (last,) = self._last_row()
            times = self._times[number]
            assert self._end and times
            time, own = times.stored(), np.full(len(beyond), times.values[last + self._shifts[number]])
            if self._end.step_seconds:
                time["step"], time["uneven"] = self._end.step_seconds / time["seconds"][0], self._end.uneven
            values.append(clock_values(cycles, times_after(own, np.array(beyond) - last, time), time))
        return np.concatenate(values)

    def _beyond(self, rows: range) -> range:
        return range(max(rows.start, self._starts[-1]), rows.stop)

    def _last_row(self) -> tuple[int, range]:
        return next(self._parts(range(self._starts[-1] - 1, self._starts[-1])))

    def _from_input(self, name: str, number: int, rows: range, box: Box) -> Block:
        spec, columns = self._recipe.fields[name], self._inputs[number].columns(name)

        def compute(rows: range) -> Block:
            if columns is None:
                return self._unlabelled(name, rows, box)
            block = self._read(name, number, rows, box)
            return self._finish(name, self._mapped(name, [block], rows) if spec.map else block, rows)

        if any(column.axis is not None for column in columns or []):
            return compute(rows)
        key = (number, box if spec.tile else None)
        if name not in self._per_file or self._per_file[name][0] != key:
            self._per_file.pop(name, None)
            self._per_file[name] = (key, compute(rows[:1]))
        block = self._per_file[name][1]
        return blocks.broadcast(block, len(rows), block.data.shape[1])

    def _unlabelled(self, name: str, rows: range, box: Box) -> Block:
        spec, layout = self._recipe.fields[name], self._layout.fields[name]
        shape = layout.shape[bool(spec.window) :]
        if -1 in shape:
            block = Block(blocks.as_objects(Ragged(np.empty((0, *shape[1:]), layout.dtype), np.zeros(1, int))))
            return block.flagged(("missing", name), np.full((1, 1), spec.ragged and spec.missing == "drop"), rows)
        size = (1, np.prod([len(along) for along in box], dtype=int) if spec.tile else 1)
        value = "" if layout.dtype == TEXT else 0 if spec.missing == "drop" else float(blocks.fill_value(spec))
        stacked = spec.stacked and not spec.map
        lengths = np.full((*size, *[1] * (len(shape) - stacked), *shape[-1:] * stacked), spec.pad)
        block = Block(np.full((*size, *shape), value), {}, lengths if spec.pad else None)
        block = block.flagged(("missing", name), np.full(size, spec.missing == "drop"), rows)
        return self._cast(name, block, rows)

    def _read(self, name: str, number: int, rows: range, box: Box) -> Block:
        """Reads a field's sources from one input. They are padded and tiled, unless a `map` or a grid comes first."""
        spec, opened = self._recipe.fields[name], self._inputs[number]
        if spec.grid:
            return Block(Particles(opened, name, spec, spec.grid).mesh()[np.newaxis, np.newaxis])
        local = range(rows.start + self._shifts[number], rows.stop + self._shifts[number])
        parts = [self._read_column(name, column, local, rows, box) for column in opened.columns(name) or []]
        return self._stack(name, parts, rows) if spec.stacked else parts[0]

    def _stack(self, name: str, parts: list[Block], rows: range) -> Block:
        if parts[0].data.dtype != object:
            return blocks.stack(parts)
        raggeds, tiles = [blocks.as_ragged(part.data) for part in parts], parts[0].data.shape[1]
        for other in raggeds:
            if (differ := np.flatnonzero(other.counts != raggeds[0].counts)).size:
                place = self.place(rows[differ[0] // tiles], name)
                raise HpcdlError(f"{place}: rows of different lengths cannot be stacked")
        data = blocks.as_objects(raggeds[0].with_values(np.stack([each.values for each in raggeds], axis=-1)), tiles)
        return Block(data, blocks.merge_flags([part.flags for part in parts]))

    def _read_column(self, name: str, column: Column, local: range, rows: range, box: Box) -> Block:
        spec, dtype = self._recipe.fields[name], self._layout.fields[name].given_dtype
        tile = [] if spec.map else spec.tile
        values = column.read(local, self._region(name, box) if tile else ())
        rows = rows[:1] if column.axis is None else rows
        if column.variable.is_absent and spec.takes_any_length and not spec.map:
            shape = self._layout.fields[name].shape
            values = np.empty((1, 0, *shape[bool(spec.window) + 1 : len(shape) - spec.stacked]), dtype)
        if isinstance(values, Ragged):
            data, mask = blocks.handle_missing(values.values, spec, dtype)
            ragged, mask = Ragged(data, values.counts), blocks.rows_with(mask, values.counts)
            padded = spec.pad and not spec.map
            block = self._padded(name, ragged, rows, 1) if padded else Block(blocks.as_objects(ragged))
        else:
            data, mask = blocks.handle_missing(values, spec, dtype)
            block = Block(blocks.split_tiles(data, tile))
            if spec.pad and not spec.map:
                block = self._padded(name, blocks.as_ragged(block.data), rows, 1)
            elif spec.ragged and not spec.map:
                block = _as_ragged(block)
        return block.flagged(("missing", name), None if mask is None else blocks.split_tiles(mask, tile), rows)

    def _region(self, name: str, box: Box) -> Region:
        ranges, counts = iter(box), self._layout.fields[name].counts
        tiles = [next(ranges) if count > 1 else range(1) for count in counts]
        sizes = self._recipe.fields[name].tile
        return tuple(slice(along.start * size, along.stop * size) for along, size in zip(tiles, sizes, strict=True))

    def _padded(self, name: str, ragged: Ragged, rows: range, tiles: int) -> Block:
        block, was_cut = blocks.pad(ragged, self._recipe.fields[name].pad or 0, tiles)
        return block.flagged(("cut", name), was_cut, rows)

    def _stacked(self, name: str, rows: range, box: Box) -> Block:
        spec, parents = self._recipe.fields[name], self.arguments(name, rows, box)
        if spec.pad:
            padded = [self._padded(name, blocks.as_ragged(each.data), rows, each.data.shape[1]) for each in parents]
            flags = blocks.merge_flags([each.flags for each in parents + padded])
            parents = [replace(each, flags=flags) for each in padded]
        elif spec.ragged:
            parents = [*map(_as_ragged, parents)]
        return self._stack(name, parents, rows) if spec.stacked else parents[0]

    def _mapped(self, name: str, arguments: list[Block], rows: range) -> Block:
        spec, layout = self._recipe.fields[name], self._layout.fields[name]
        shape = list(layout.shape[bool(spec.window) :])
        shape[: len(spec.tile)] = [count * size for count, size in zip(layout.counts, spec.tile, strict=True)]
        size = arguments[0].data.shape[:2]
        results, varies = [], spec.takes_any_length
        for number, result in enumerate(self.call_map(name, arguments, rows)):
            if result is None:
                result = np.zeros([max(0, each) for each in shape], layout.dtype)
            elif varies and not result.size:
                result = np.zeros((0, *shape[1:]), layout.dtype)
            same = result.ndim == len(shape) and list(result.shape[varies:]) == shape[varies:]
            if not same or (result.dtype.kind in "SU") != (layout.dtype == TEXT):
                hint = "; only the first axis may vary, so give edges as (edges, 2)" if spec.indexes else ""
                raise HpcdlError(
                    f"{self.place(rows[number // size[1]], name)}: 'map' gave {result.dtype.name} of the shape "
                    f"{result.shape}, but {layout.dtype.name} of the shape {tuple(shape)} for the first sample{hint}"
                )
            results.append(result.astype(str) if result.dtype.kind == "S" else result)
        flags = [argument.flags for argument in arguments]
        if spec.ragged:
            return Block(blocks.as_objects(Ragged.of(results), size[1]), blocks.merge_flags(flags))
        if not spec.pad:
            return Block(np.stack(results).reshape(*size, *shape), blocks.merge_flags(flags))
        block = self._padded(name, Ragged.of(results), rows, size[1])
        return replace(block, flags=blocks.merge_flags([*flags, block.flags]))

    def _finish(self, name: str, block: Block, rows: range) -> Block:
        spec, layout = self._recipe.fields[name], self._layout.fields[name]
        if spec.map or spec.grid or spec.from_:
            data = blocks.split_tiles(block.data[:, 0], spec.tile) if spec.tile else block.data

            def handle_missing(values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
                dtype = values.dtype if values.dtype.kind != "f" else np.result_type(values.dtype, layout.dtype)
                return blocks.handle_missing(values, spec, dtype)

            # Marks only what arose here, so that a parent's `drop` or error is not taken for this field's.
            data, mask = blocks.by_value(data, handle_missing)
            block = blocks.broadcast(replace(block, data=data), *data.shape[:2])
            if mask is not None:
                block = block.flagged(
                    ("missing", name), mask.reshape(*data.shape[:2], -1).any(2) & ~block.rejected(), rows
                )
        return self._cast(name, block, rows)

    def _cast(self, name: str, block: Block, rows: range) -> Block:
        dtype = self._layout.fields[name].dtype
        is_read_as_such = block.data.dtype == object and not self._recipe.fields[name].ragged
        if dtype in (TEXT, block.data.dtype) or is_read_as_such:
            return block
        data, lost = blocks.by_value(block.data, lambda values: blocks.cast(values, dtype))
        return replace(block, data=data).flagged(("overflow", name), lost, rows)


def _as_ragged(block: Block) -> Block:
    return Block(blocks.as_objects(blocks.as_ragged(block.data), block.data.shape[1]), block.flags)
