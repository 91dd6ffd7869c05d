"""Puts the rows of a series in time order, resolves overlaps, and finds the gaps that no sample may span."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from hpcdl.data.convert.recipe import digest
from hpcdl.data.convert.survey import SurveyedInput
from hpcdl.data.convert.times import Times, time_tolerance
from hpcdl.data.convert.units import IncompatibleUnits, UnknownUnits, is_date
from hpcdl.errors import HpcdlError
from hpcdl.spec.convert import ConvertSpec

# Calendar months differ by a tenth, and thirds of a month by a fifth.
_UNEVENNESS = 0.25
_IGNORE = "'times: ignore' takes the rows as they come"


@dataclass(frozen=True)
class _Run:
    """Rows that follow each other in a file and in time."""

    file: SurveyedInput
    start: int
    times: np.ndarray


@dataclass
class Timeline:
    """The inputs in the order of conversion. With `join`, a file may be cut short, or come in several runs of rows."""

    inputs: list[SurveyedInput] = field(default_factory=list)
    reordered: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    repeated_rows: int = 0

    def runs(self, join: bool) -> list[list[list[int]]]:
        """Each unbroken run of rows, as its parts: the number of a file, a first row and a count."""
        runs: list[list[list[int]]] = []
        filled = [each for each in self.inputs if each.rows]
        for before, each in zip([None, *filled], filled, strict=False):
            goes_on = join and before and before.input.split == each.input.split and 0 not in each.breaks
            for start, stop in itertools.pairwise(sorted({0, *each.breaks, each.rows})):
                if start or not goes_on:
                    runs.append([])
                runs[-1].append([each.number, each.skipped + start, stop - start])
        return runs


def arrange(
    spec: ConvertSpec, inputs: Sequence[SurveyedInput], times: Sequence[Times | None], reaches: bool
) -> Timeline:
    """Puts the inputs on a timeline. `reaches` is whether a sample takes more than one row."""
    if spec.times == "ignore" or not (spec.join or reaches):
        return Timeline(list(inputs))
    timeline = Timeline()
    for _, group in itertools.groupby(range(len(inputs)), lambda at: inputs[at].input.split if spec.join else at):
        series = [(inputs[at], times[at]) for at in group]
        filled = [(file, each) for file, each in series if file.rows]
        if not (common := _in_common_units(spec, filled, timeline)):
            timeline.inputs += [file for file, _ in series]
            continue
        runs = [_Run(file, 0, each.values) for (file, _), each in zip(filled, common, strict=True)]
        runs = _in_order(spec, runs, common, timeline) if spec.join else runs
        breaks = _breaks(runs, common[0], timeline) if reaches else np.empty(0, int)
        for run, start in zip(runs, itertools.accumulate((len(run.times) for run in runs), initial=0), strict=False):
            own = breaks[np.searchsorted(breaks, start) : np.searchsorted(breaks, start + len(run.times))] - start
            is_whole = len(run.times) == run.file.rows
            identity = run.file.identity if is_whole else digest(run.file.identity, run.start, len(run.times))
            parts = {"skipped": run.start, "rows": len(run.times), "breaks": tuple(own.tolist())}
            timeline.inputs.append(replace(run.file, identity=identity, **parts))  # type: ignore[arg-type]
    return timeline


def _in_common_units(
    spec: ConvertSpec, series: list[tuple[SurveyedInput, Times | None]], timeline: Timeline
) -> list[Times] | None:
    """The times of a series' files in the first one's units, or None if they do not tell the rows' order."""
    timed = [(file, each) for file, each in series if each]
    if not timed:
        return None
    (leader, first), common, problem = timed[0], [], ""
    for file, each in series:
        try:
            if each is None:
                problem = f"{file.input.name} has no time, though {leader.input.name} has"
            elif not np.isfinite(each.values).all():
                problem = f"{each.name} has missing values in {file.input.name}"
            else:
                common.append(each.like(first))
        except (UnknownUnits, IncompatibleUnits) as error:
            problem = f"{first.name} in {file.input.name} cannot be compared with that in {leader.input.name}: {error}"
            if isinstance(error, IncompatibleUnits) and each and is_date(each.units) and is_date(first.units):
                raise HpcdlError(f"{problem}; {_IGNORE}") from None
    if problem := problem or _why_no_order(spec, [each for _, each in timed], common):
        timeline.warnings.append(f"{problem}, so the order of the rows was not checked")
        return None
    return common


def _why_no_order(spec: ConvertSpec, given: list[Times], common: list[Times]) -> str:
    """Why these times cannot give an order, or "" if they can."""
    first = common[0]
    if any(len(each.values) > 1 and not np.ptp(each.values) for each in common) and not spec.overlap:
        return f"{first.name} stays the same from row to row"
    starts_again = len(common) > 1 and all(each.values[0] == first.values[0] for each in common)
    is_count = not is_date(first.units) or all(each.values[0] in (0, 1) for each in given)
    if starts_again and is_count and not spec.overlap:
        return f"{first.name} starts at {first.values[0]:g} in every file"
    return ""


def _in_order(spec: ConvertSpec, files: list[_Run], common: list[Times], timeline: Timeline) -> list[_Run]:
    slack, unit = time_tolerance(common), common[0]
    rows = [_rows_in_order(spec, file, slack, unit) for file in files]
    times = [file.times[some] for file, some in zip(files, rows, strict=True)]
    order = sorted(range(len(files)), key=lambda at: times[at][0])
    if moved := [files[at] for place, at in enumerate(order) if place != at]:
        timeline.reordered.append(f"the files by {unit.name} ({moved[0].file.input.name} comes earlier)")
    if shuffled := [file for file, some in zip(files, rows, strict=True) if (np.diff(some) < 0).any()]:
        timeline.reordered.append(f"the rows by {unit.name} in {shuffled[0].file.input.name}")
    kept, unfinished = [np.ones(len(some), bool) for some in rows], list[int]()
    for later in order:
        unfinished = [at for at in unfinished if times[at][-1] >= times[later][0] - slack]
        for earlier in unfinished:
            if not spec.overlap:
                names = f"{files[earlier].file.input.name} and {files[later].file.input.name}"
                raise _overlap(f"overlaps in {names}", unit, times[earlier][-1], times[later][0])
            winner, loser = (earlier, later) if spec.overlap == "first" else (later, earlier)
            kept[loser] &= ~_covered(times[loser], times[winner], slack)
        unfinished.append(later)
    owners = np.concatenate([np.full(each.sum(), at) for at, each in enumerate(kept)])
    places = np.concatenate([some[each] for some, each in zip(rows, kept, strict=True)])
    by_time = np.argsort(np.concatenate([some[each] for some, each in zip(times, kept, strict=True)]), kind="stable")
    owners, places = owners[by_time], places[by_time]
    timeline.repeated_rows += sum(len(file.times) for file in files) - len(places)
    edges = [0, *(np.flatnonzero((np.diff(owners) != 0) | (np.diff(places) != 1)) + 1).tolist(), len(places)]
    runs = [(files[owners[start]], int(places[start]), stop - start) for start, stop in itertools.pairwise(edges)]
    return [_Run(file.file, first, file.times[first : first + count]) for file, first, count in runs]


def _rows_in_order(spec: ConvertSpec, file: _Run, slack: float, unit: Times) -> np.ndarray:
    """A file's rows in time order, with one for each time where a restarted simulation has written some twice."""
    order = np.argsort(file.times, kind="stable")
    is_new = np.diff(file.times[order], prepend=-np.inf) > slack
    if not is_new.all() and not spec.overlap:
        at = int(np.argmax(np.diff(file.times) <= slack))
        raise _overlap(f"repeats in {file.file.input.name}", unit, file.times[at], file.times[at + 1])
    return (np.maximum if spec.overlap == "last" else np.minimum).reduceat(order, np.flatnonzero(is_new))


def _covered(times: np.ndarray, others: np.ndarray, slack: float) -> np.ndarray:
    """A mask of the times that are among `others`, or between two of them that have no gap in between."""
    after = np.searchsorted(others, times - slack)
    ends, steps = np.concatenate([[-np.inf], others, [np.inf]]), np.diff(others)
    longest = (1 + _UNEVENNESS) * (regular_step(steps) or steps.max()) if len(steps) else 0
    return (ends[after + 1] <= times + slack) | (ends[after + 1] - ends[after] <= longest)


def _overlap(problem: str, unit: Times, end: float, start: float) -> HpcdlError:
    return HpcdlError(
        f"{unit.name} {problem}: it goes back from {unit.format(end)} to {unit.format(start)}; "
        f"'overlap: first' or 'overlap: last' says whose rows to keep, and {_IGNORE}"
    )


def _breaks(runs: list[_Run], unit: Times, timeline: Timeline) -> np.ndarray:
    """The rows of the series that do not come one regular step after the row before."""
    times = np.concatenate([run.times for run in runs]).astype(np.float64)
    steps, name = np.diff(times), runs[0].file.input.name
    if not len(steps):
        return np.empty(0, int)
    if 2 * (steps < 0).sum() > len(steps):
        timeline.warnings.append(f"{unit.name} runs backwards in {name}, so a shift looks into the past")
        steps = -steps
    if not (step := regular_step(steps)):
        timeline.warnings.append(
            f"the steps of {unit.name} are uneven in {name}{' and the files joined to it' * (len(runs) > 1)}, "
            "so windows and shifts span different lengths of time"
        )
        return np.empty(0, int)
    breaks = np.flatnonzero(np.abs(steps - step) > _UNEVENNESS * step) + 1
    if len(breaks):
        ends, at = np.cumsum([len(run.times) for run in runs]), breaks[0]
        names = dict.fromkeys(runs[np.searchsorted(ends, row, "right")].file.input.name for row in (at - 1, at))
        timeline.gaps.append(f"from {unit.format(times[at - 1])} to {unit.format(times[at])} in {' and '.join(names)}")
    return breaks


def regular_step(steps: np.ndarray) -> float | None:
    """The usual step of a time axis, or None if it is irregular.

    It is the shortest step that is common, provided that most steps are like it or all are multiples of it.
    """
    forward = np.sort(steps[steps > 0])
    counts = np.searchsorted(forward, forward * (1 + _UNEVENNESS), "right") - np.arange(len(forward))
    for share in (0.25, 0.5):
        if not (common := np.flatnonzero(counts >= share * len(forward))).size:
            break
        step = float(forward[common[0] + counts[common[0]] // 2])
        ratios = forward / step
        if (np.abs(ratios - 1) <= _UNEVENNESS).mean() >= 0.5:
            return step
        if (np.abs(ratios - np.maximum(1, ratios.round())) <= 0.1).all():
            return step
    return None
