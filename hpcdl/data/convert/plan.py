"""Cuts the work into pieces.

A piece depends on its own input alone, never on the number of workers or of files. Statistics are merged piece by
piece, so they come out the same however the pieces were gathered.
"""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hpcdl.data.convert.layout import Layout
from hpcdl.data.convert.periods import rows_in_periods
from hpcdl.data.convert.recipe import digest
from hpcdl.data.convert.series_end import FORECAST, SeriesEnd
from hpcdl.data.convert.splits import Lottery, bounds, in_order, splits_of_files
from hpcdl.data.convert.survey import SurveyedInput
from hpcdl.errors import HpcdlError
from hpcdl.spec.convert import ConvertSpec

# Small datasets get small shards, so that workers and nodes can still share them out.
SMALLEST_SHARD, LARGEST_SHARD = 64 << 10, 128 << 20
_PIECES_PER_INPUT = 16
BLOCK_BYTES = 32 << 20


@dataclass(frozen=True)
class Piece:
    """A run of samples from one file. It is the unit that workers convert and that shards are made of."""

    file: int
    samples: range
    """The samples' numbers among the used rows of the file, by row and then by tile."""
    inputs: list[SurveyedInput]
    """The file, and the neighbours that windows and shifts reach into."""
    first_row: int
    """The row at which the file begins, if the rows of `inputs` are laid end to end."""
    lottery: Lottery | None = None
    skipped: int = 0
    """How many of the file's samples come before those that are used."""
    end: SeriesEnd | None = None
    """How the series is continued, if these samples reach past its end."""
    number: int = 0
    """The number of its first sample, if the rows of all inputs were one series."""

    @property
    def name(self) -> str:
        starts = itertools.accumulate((each.rows for each in self.inputs), initial=0)
        at_start = (each for each, start in zip(self.inputs, starts, strict=False) if start == self.first_row)
        return next(each.input.name for each in at_start if each.rows)

    @property
    def ragged_bytes(self) -> int:
        return max(each.ragged_bytes for each in self.inputs)

    @cached_property
    def key(self) -> str:
        identities = [each.identity for each in self.inputs]
        return digest(identities, self.first_row, self.samples, self.lottery, *filter(None, [self.end]))


def plan(
    spec: ConvertSpec, layout: Layout, inputs: Sequence[SurveyedInput], end: SeriesEnd | None
) -> tuple[dict[str, list[Piece]], int]:
    """The pieces of each split, and how many samples are left out because they would span a gap in time.

    With `end`, a split that reaches the end of a series has a second entry, for the samples that forecasts start from.
    """
    cutter = _Cutter(inputs, layout, spec.shard_size, end)
    pieces = (_by_period if spec.periods else _by_share)(spec, cutter)
    forecasts = {name + FORECAST: [piece for piece in some if piece.end] for name, some in pieces.items()}
    pieces = {name: [piece for piece in some if not piece.end] for name, some in pieces.items()}
    return pieces | {name: some for name, some in forecasts.items() if some}, cutter.at_gaps


def _by_period(spec: ConvertSpec, cutter: "_Cutter") -> dict[str, list[Piece]]:
    inputs, tiles, names = cutter.inputs, cutter.layout.tiles, list(spec.periods)
    numbers = rows_in_periods(spec.periods, inputs)
    fixed = [each.input.split for each in inputs]
    pieces: dict[str, list[Piece]] = {name: [] for name in in_order(dict.fromkeys([*filter(None, fixed), *names]))}
    rows = Counter[str]()
    for split, series in _series(spec, fixed):
        if split:
            rows[split] += (count := sum(inputs[at].rows for at in series))
            pieces[split] += cutter.cut(series, range(count * tiles))
            continue
        periods = np.concatenate([numbers.get(at, np.empty(0, int)) for at in series])
        edges = np.flatnonzero(np.diff(periods, prepend=-2, append=-2)).tolist()
        for start, stop in itertools.pairwise(edges):
            if periods[start] >= 0:
                rows[name := names[periods[start]]] += stop - start
                pieces[name] += cutter.cut(series, range(start * tiles, stop * tiles))
    for name in (name for name, found in pieces.items() if not found):
        raise _empty(spec, cutter, name, f"it has {rows[name]:,} rows")
    return pieces


def _by_share(spec: ConvertSpec, cutter: "_Cutter") -> dict[str, list[Piece]]:
    inputs, layout, tiles = cutter.inputs, cutter.layout, cutter.layout.tiles
    shares = in_order({name: share for name, share in spec.split.items() if isinstance(share, float)})
    free = [each for each in inputs if not each.input.split]
    method = spec.split_by or ("file" if len(inputs) > 1 and not spec.join else "order")
    method = "file" if len(shares) == 1 else method
    if method == "random" and layout.reach != (0, 0):
        raise HpcdlError("with a shift or window, a random split would put the same rows on both sides")
    assigned = (
        dict(zip(dict.fromkeys(each.number for each in free), splits_of_files(shares), strict=False))
        if method == "file"
        else {}
    )
    fixed = [each.input.split or assigned.get(each.number) for each in inputs]
    pieces: dict[str, list[Piece]] = {
        name: [] for name in in_order(dict.fromkeys(filter(None, fixed), 0.0) | (shares if free else {}))
    }
    # Tiles of one row stay together, unless that row is all there is.
    rows = sum(each.rows for each in free)
    unit = 1 if rows == 1 else tiles
    total, before = rows * tiles // unit, 0
    for split, series in _series(spec, fixed):
        size = sum(inputs[at].rows for at in series) * tiles
        if split:
            pieces[split] += cutter.cut(series, range(size))
            continue
        for name, part in bounds(shares, total).items():
            if method == "order":
                within = range(max(0, (part.start - before) * unit), min(size, (part.stop - before) * unit))
                pieces[name] += cutter.cut(series, within)
            else:
                pieces[name] += cutter.cut(series, range(size), Lottery(shares, name, before, total, unit))
        before += size // unit
    for name in (name for name, found in pieces.items() if not found):
        reason = f"{len(free)} files are split by file" if method == "file" else f"{rows:,} rows are split by {method}"
        reason = (
            reason if name in shares and len(shares) > 1 else f"its files have {sum(e.rows for e in inputs):,} rows"
        )
        raise _empty(spec, cutter, name, reason)
    return pieces


def _series(spec: ConvertSpec, splits: Sequence[str | None]) -> Iterator[tuple[str | None, list[int]]]:
    """Yields the positions of the inputs that form each series, after the split that they all have, if any."""
    for (split, _), group in itertools.groupby(range(len(splits)), lambda at: (splits[at], spec.join or at)):
        yield split, list(group)


def _empty(spec: ConvertSpec, cutter: "_Cutter", name: str, reason: str) -> HpcdlError:
    low, high = cutter.layout.reach
    span = f", and a sample spans {high - low + 1} rows{'' if spec.join else ' of one file'}" if high > low else ""
    gaps = f", and {cutter.at_gaps:,} would span a gap in time ('times: ignore' allows that)" * bool(cutter.at_gaps)
    return HpcdlError(f"split '{name}' would be empty: {reason}{span}{gaps}")


@dataclass
class _Cutter:
    """Cuts ranges of a series into pieces, and counts the samples that gaps in time take away."""

    inputs: Sequence[SurveyedInput]
    layout: Layout
    shard_size: int | None
    end: SeriesEnd | None
    at_gaps: int = 0

    def cut(self, series: list[int], within: range, lottery: Lottery | None = None) -> Iterator[Piece]:
        """The pieces whose samples, with all the rows they reach, lie `within` these samples of the series."""
        tiles, (low, high) = self.layout.tiles, self.layout.reach
        starts = [0, *itertools.accumulate(self.inputs[at].rows for at in series)]
        breaks = [
            (start + row) * tiles for at, start in zip(series, starts, strict=False) for row in self.inputs[at].breaks
        ]
        edges = [within.start, *(each for each in breaks if within.start < each < within.stop), within.stop]
        spans = [range(begin - low * tiles, end - high * tiles) for begin, end in itertools.pairwise(edges)]
        self.at_gaps += len(range(spans[0].start, spans[-1].stop)) - sum(map(len, spans))
        ends: list[SeriesEnd | None] = [None] * len(spans)
        if self.end and within and within.stop == starts[-1] * tiles:
            spans.append(range(max(spans[-1].start, spans[-1].stop), within.stop - self.end.rows_needed * tiles))
            ends.append(self.end)
        for span, end in (each for each in zip(spans, ends, strict=True) if each[0]):
            for place in range(
                bisect.bisect_right(starts, span[0] // tiles) - 1, bisect.bisect_right(starts, span[-1] // tiles)
            ):
                file, start = self.inputs[series[place]], starts[place]
                first, last = max(span.start - start * tiles, 0), min(span.stop - start * tiles, file.rows * tiles)
                step = self._step(file.rows * tiles, self.layout.sample_bytes + file.ragged_bytes)
                for edge in range(first - first % step, last, step) if first < last else ():
                    samples = range(max(first, edge), min(last, edge + step))
                    left = bisect.bisect_right(starts, start + samples[0] // tiles + low) - 1
                    right = bisect.bisect_right(starts, start + samples[-1] // tiles + high)
                    number = self._rows_before[series[place]] * tiles + samples.start
                    draw = lottery and lottery.for_file(start * tiles, samples.stop)
                    inputs = [self.inputs[each] for each in series[left:right]]
                    yield Piece(
                        file.number, samples, inputs, start - starts[left], draw, file.skipped * tiles, end, number
                    )

    @cached_property
    def _rows_before(self) -> list[int]:
        return [0, *itertools.accumulate(each.rows for each in self.inputs)]

    def _step(self, samples: int, sample_bytes: int) -> int:
        layout = self.layout
        size = min(max(samples * sample_bytes // _PIECES_PER_INPUT, SMALLEST_SHARD), LARGEST_SHARD)
        step = max(1, min(size, self.shard_size or size) // sample_bytes)
        if layout.whole_rows or step >= layout.tiles:
            return max(1, step // layout.tiles) * layout.tiles
        # Tiles that are neighbours in the file are read in one go.
        run = layout.mesh[-1]
        return max(1, step // run) * run if run * sample_bytes <= (self.shard_size or BLOCK_BYTES) else step
