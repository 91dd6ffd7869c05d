"""What each job of a run did when, and what came of it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from hpcdl.engine.status import RunView
from hpcdl.store.events import Event, read_events
from hpcdl.store.records import LONG_SILENCE, Attempt, Claim, ProgressRecord
from hpcdl.store.run_dir import AttemptDir, lineage_of

Use = Literal["useful", "overhead", "lost", "replaced"]


@dataclass(frozen=True)
class TimeSpan:
    start: float
    end: float
    phase: str
    """`queue`, a phase of `store.events`, or `lost` for work that a failure undid."""
    use: Use | None
    """What came of the time. None in the queue, which costs nothing."""


@dataclass(frozen=True)
class Failure:
    time: float
    outcome: str
    message: str
    then: str


@dataclass
class JobHistory:
    step: str
    attempt: Attempt
    gpus: int = 0
    spans: list[TimeSpan] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)

    def node_hours(self, use: Use | None = None) -> float:
        return len(self.attempt.nodes) * self.hours(use)

    def hours(self, use: Use | None = None) -> float:
        return sum(span.end - span.start for span in self.spans if span.use and use in (None, span.use)) / 3600


def importance(jobs: list[JobHistory]) -> tuple[bool, float]:
    """A key that ranks steps by failures and then node-hours, where there is no room to show all."""
    return any(job.failures for job in jobs), sum(job.node_hours() for job in jobs)


def read_history(view: RunView, now: float) -> list[JobHistory]:
    """The history of each job, including those of steps that the workflow no longer has."""
    steps = {name: step.attempts for name, step in view.steps.items()}
    dropped = [name for name in view.folder.stored_steps() if name not in steps]
    steps |= {name: view.folder.step(name).read_state().attempts for name in dropped}
    jobs = []
    for name, attempts in steps.items():
        lineage, free_from = _current_lineage(view, name), 0.0
        for attempt in attempts:
            claim = Claim.read(view.folder.step(name).attempt(attempt).claim)
            job = JobHistory(name, attempt, claim.gpus if claim else 0)
            # A successor waits in the queue while the job before it runs, and that delays nothing.
            queued, started = max(attempt.submitted, free_from), attempt.started or attempt.ended or now
            if attempt.submitted and queued < started:
                job.spans.append(TimeSpan(queued, started, "queue", None))
            is_replaced = name in dropped or bool(attempt.version and lineage_of(attempt.version) != lineage)
            _follow(job, view.folder.step(name).attempt(attempt), "replaced" if is_replaced else "useful", now)
            free_from = job.spans[-1].end if job.spans else free_from
            jobs.append(job)
    return jobs


def _current_lineage(view: RunView, name: str) -> str | None:
    if (step := view.steps.get(name)) is None or not step.attempts:
        return None
    if step.state == "done" and (out := view.folder.step(name).out).is_symlink():
        return lineage_of(out.readlink().parent.name)
    return next((lineage_of(attempt.version) for attempt in reversed(step.attempts) if attempt.version), None)


def _follow(job: JobHistory, folder: AttemptDir, use: Use, now: float) -> None:
    attempt, end = job.attempt, job.attempt.ended or now
    has_failed = attempt.outcome not in (None, "ok")
    if attempt.started is not None:
        progress = None if attempt.outcome == "ok" else ProgressRecord.read(folder.progress)
        if progress and end - progress.time > LONG_SILENCE:
            end = progress.time  # a lost job gets its `ended` only when somebody looks, which may be days later
        end = max(end, attempt.started)
        events = read_events(folder.events)
        first = Event(time=attempt.started, event="starting" if events else "working")
        last = Event(time=end, event="failure" if has_failed else "working", saved_at=progress and progress.saved_at)
        job.spans += _spans([first, *events, last], use)
        job.failures += [
            Failure(min(event.time, end), event.cause or event.outcome or "error", event.message, "the job went on")
            for event in events
            if event.event == "failure"
        ]
    if has_failed:
        job.failures.append(Failure(end, attempt.cause or attempt.outcome or "", attempt.message, "the job ended"))


def _spans(events: list[Event], use: Use) -> Iterator[TimeSpan]:
    """The phases between the events, of which the first and last are the job's start and end."""
    begun, ended = events[0].time, events[-1].time
    undone = list(_undone(events))
    for event, following in pairwise(events):
        start, end = (min(max(edge.time, begun), ended) for edge in (event, following))
        if event.event in ("working", "failure"):
            safe = min((max(since, start) for since, until in undone if since < end <= until), default=end)
            parts = [TimeSpan(start, safe, "working", use), TimeSpan(safe, end, "lost", "lost")]
        else:
            parts = [TimeSpan(start, end, event.event, "overhead")]
        yield from (part for part in parts if part.end > part.start)


def _undone(events: list[Event]) -> Iterator[tuple[float, float]]:
    """The intervals whose work was lost: from the last save before a failure to the restart or the job's end.

    A failure of one item or group, which no restart of the whole step follows, counts as losing nothing.
    """
    failure = None
    for event in events:
        failure = event if event.event == "failure" else failure
        if failure and (event.event not in ("working", "failure") or event is failure is events[-1]):
            yield failure.saved_at or 0, event.time
            failure = None
