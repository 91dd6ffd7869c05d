"""The node-hours and GPU-hours of a run, by step and by what came of them."""

from collections import defaultdict
from collections.abc import Iterator
from xml.etree.ElementTree import Element

from hpcdl.engine.status import RunView
from hpcdl.report.history import JobHistory, Use, importance
from hpcdl.report.markup import badge, facts, legend, note, stacked_bar, table
from hpcdl.report.wording import number, percent, shortened
from hpcdl.spec.base import format_duration

_MOST_ROWS = 100
_USES: dict[Use, str] = {
    "useful": "useful",
    "overhead": "setup, staging and starting",
    "lost": "lost to failures",
    "replaced": "since replaced",
}


def headline(view: RunView, jobs: list[JobHistory]) -> Element:
    done = sum(step.state == "done" for step in view.steps.values())
    wanted = sum(step.state != "skipped" for step in view.steps.values())
    entries = [("steps done", f"{done:,} of {wanted:,}"), ("jobs", number(len(jobs)))]
    if total := _node_hours(jobs):
        entries += [
            ("node-hours", rounded_hours(total)),
            ("of them useful", percent(_node_hours(jobs, "useful"), total)),
        ]
    if gpu_hours := _gpu_hours(jobs):
        entries.append(("GPU-hours", rounded_hours(gpu_hours)))
    failures = [failure for job in jobs for failure in job.failures if failure.outcome not in ("walltime", "cancelled")]
    return facts([*entries, ("failures", number(len(failures)))])


def node_hours(view: RunView, jobs: list[JobHistory]) -> Iterator[Element]:
    if total := _node_hours(jobs):
        parts = [(use, _node_hours(jobs, use)) for use in _USES]
        cuts = [(use, f"{_USES[use]} {percent(hours, total)}", hours) for use, hours in parts if hours]
        yield stacked_bar(cuts)
        yield legend((use, text) for use, text, _ in cuts)
    own: dict[str, list[JobHistory]] = defaultdict(list)
    for job in jobs:
        own[job.step].append(job)
    names = list(dict.fromkeys([*view.reached, *own]))
    costliest = set(sorted(names, key=lambda name: importance(own[name]), reverse=True)[:_MOST_ROWS])
    head = ["step", "state", "jobs", "nodes", "queued", "ran", "node-hours", "useful", ""]
    rows = {name: _row(view, name, own[name]) for name in names if name in costliest}
    if _gpu_hours(jobs):
        head.insert(-1, "GPU-hours")
        for name, row in rows.items():
            row.insert(-1, rounded_hours(hours) if (hours := _gpu_hours(own[name])) else "")
    yield table(head, rows.values())
    if len(names) > _MOST_ROWS:
        yield note(
            f"The {_MOST_ROWS} of {len(names):,} steps with failures or the most node-hours. The totals are of all."
        )


def _row(view: RunView, name: str, jobs: list[JobHistory]) -> list[str | Element]:
    cells: list[str | Element] = [""] * 6
    if jobs:
        spans, hours = [span for job in jobs for span in job.spans], _node_hours(jobs)
        queued, ran = (sum(s.end - s.start for s in spans if bool(s.use) == paid) for paid in (False, True))
        nodes = max(len(job.attempt.nodes) for job in jobs)
        useful = percent(_node_hours(jobs, "useful"), hours) if hours else ""
        cells = [number(len(jobs)), number(nodes), *map(format_duration, (queued, ran)), rounded_hours(hours), useful]
    if (step := view.steps.get(name)) is None:
        return [name, "", *cells, "no longer in the workflow"]
    text = step.message.partition("\n")[0] or (step.progress.text if step.progress else "")
    text = text or f"needs {', '.join(step.blocked_by)}" * bool(step.blocked_by)
    return [name, badge(step.state), *cells, shortened(text, 300)]


def _node_hours(jobs: list[JobHistory], use: Use | None = None) -> float:
    return sum(job.node_hours(use) for job in jobs)


def _gpu_hours(jobs: list[JobHistory]) -> float:
    return sum(job.gpus * job.hours() for job in jobs)


def rounded_hours(hours: float) -> str:
    if 0 < hours < 0.0001:
        return "<0.0001"
    return f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}" if hours >= 0.01 else f"{hours:.4f}"
