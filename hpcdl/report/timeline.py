"""A row for each step: when it was queued, staged, worked and failed."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from xml.etree.ElementTree import Element

from hpcdl.report.axes import axis_for
from hpcdl.report.history import JobHistory, importance
from hpcdl.report.markup import legend, note, svg, table, tag
from hpcdl.report.wording import count, shortened, timestamp
from hpcdl.spec.base import format_duration

_WIDTH, _ROW, _LETTER, _LETTERS = 1100, 24, 7.5, 24
_MOST_ROWS, _MOST_FAILURES, _MOST_SHAPES = 40, 30, 300
_LONG_PAUSE = 60.0
_PHASES = {
    "queue": ("queue", "in the queue"),
    "setup": ("setup", "setup"),
    "staging": ("staging", "staging"),
    "starting": ("starting", "starting"),
    "working": ("useful", "working"),
    "replaced": ("replaced", "work since replaced"),
    "lost": ("lost", "work lost"),
}


class _Clock:
    """Time since the first job, without the long pauses in which there was none."""

    def __init__(self, jobs: list[JobHistory]) -> None:
        busy = _joined(((span.start, span.end) for job in jobs for span in job.spans), _LONG_PAUSE)
        self.begun = busy[0][0]
        self.pauses = [(start, start - end) for (_, end), (start, _) in pairwise(busy)]
        """The end time and the length of each pause."""
        self._skipped = [0.0, *accumulate(length for _, length in self.pauses)]
        self.length = self.at(busy[-1][1])

    def at(self, time: float) -> float:
        return time - self.begun - self._skipped[bisect_right(self.pauses, time, key=lambda pause: pause[0])]


def _joined(spans: Iterable[tuple[float, float]], gap: float) -> list[tuple[float, float]]:
    """The intervals in order, with those that are at most `gap` apart merged."""
    joined: list[tuple[float, float]] = []
    for start, end in sorted(spans):
        if joined and start - joined[-1][1] <= gap:
            joined[-1] = (joined[-1][0], max(joined[-1][1], end))
        else:
            joined.append((start, end))
    return joined


def timeline(jobs: list[JobHistory]) -> Iterator[Element]:
    rows: dict[str, list[JobHistory]] = defaultdict(list)
    for job in jobs:
        if job.spans:
            rows[job.step].append(job)
    if not rows:
        yield note("No job has been submitted.")
        return
    shown = sorted(rows, key=lambda name: importance(rows[name]), reverse=True)[:_MOST_ROWS]
    clock = _Clock(jobs)
    yield tag("div.scroll.timeline", _draw({name: rows[name] for name in rows if name in shown}, jobs, clock))
    seen = {"replaced" if span.use == "replaced" else span.phase for job in jobs for span in job.spans}
    marks = [("failure", "failure or restart")] * any(job.failures for job in jobs)
    marks += [("guide", "a pause without jobs, cut out")] * bool(clock.pauses)
    yield legend([*(entry for phase, entry in _PHASES.items() if phase in seen), *marks])
    omitted = f" Of {len(rows):,} steps, those with failures or the most node-hours have a row each."
    yield note(f"From {timestamp(clock.begun)}.{omitted * (len(rows) > _MOST_ROWS)}")
    yield from _failures(jobs)


def _draw(rows: dict[str, list[JobHistory]], all_jobs: list[JobHistory], clock: _Clock) -> Element:
    others = [(s.start, s.end) for job in all_jobs if job.step not in rows for s in job.spans if s.use]
    names = [shortened(name, _LETTERS) for name in [*rows, *["other steps"] * bool(others)]]
    left = 12 + _LETTER * max(map(len, names))
    base, axis = _ROW * len(names) + 2, axis_for([clock.length], "time", margin=0)

    def x_at(seconds: float) -> float:
        return round(left + min(max(axis.share(seconds), 0), 1) * (_WIDTH - 20 - left), 1)

    shapes = [tag("text.name", name, x=0, y=row * _ROW + 16) for row, name in enumerate(names)]
    for value, label in axis.marks:
        shapes.append(tag("path.grid", d=f"M{x_at(value)} 0V{base}"))
        shapes.append(tag("text", label, x=x_at(value), y=base + 14, text_anchor="middle"))
    for end, length in clock.pauses[-_MOST_SHAPES:]:
        tip = tag("title", f"no job for {format_duration(length)}, until {timestamp(end)}")
        shapes.append(tag("path.guide", tip, d=f"M{x_at(clock.at(end))} 0V{base}"))
    for start, end in _joined(((x_at(clock.at(start)), x_at(clock.at(end))) for start, end in others), 1):
        shapes.append(tag("rect.others", x=start, y=len(rows) * _ROW + 4, width=max(end - start, 1.0), height=16))
    for row, jobs in enumerate(rows.values()):
        top = row * _ROW + 4
        for job in jobs:
            about = f"attempt {job.attempt.number}, job {job.attempt.job}, {count(len(job.attempt.nodes), 'node')}"
            for span in job.spans:
                style, words = _PHASES["replaced" if span.use == "replaced" else span.phase]
                start, end = x_at(clock.at(span.start)), x_at(clock.at(span.end))
                if end - start >= 0.5 or span.phase == "working":
                    tip = tag("title", f"{words} {format_duration(span.end - span.start)} ({about})")
                    shapes.append(tag(f"rect.{style}", tip, x=start, y=top, width=max(end - start, 1.0), height=16))
        for failure in [failure for job in jobs for failure in job.failures][-_MOST_SHAPES:]:
            diamond = f"M{x_at(clock.at(failure.time))} {top + 1}l7 7l-7 7l-7 -7z"
            shapes.append(tag("path.failure", tag("title", f"{failure.outcome}; {failure.then}"), d=diamond))
    return svg(_WIDTH, base + 20, "When each step ran", shapes)


def _failures(jobs: list[JobHistory]) -> Iterator[Element]:
    found = sorted(((failure, job) for job in jobs for failure in job.failures), key=lambda entry: entry[0].time)
    rows = []
    for failure, job in found[-_MOST_FAILURES:]:
        cause = shortened(failure.message.partition("\n")[0], 300)
        rows.append([timestamp(failure.time), job.step, str(job.attempt.number), failure.outcome, failure.then, cause])
    if rows:
        yield table(["when", "step", "attempt", "what", "then", "message"], rows)
    if len(found) > len(rows):
        yield note(f"The last {len(rows)} of {len(found):,} failures.")
