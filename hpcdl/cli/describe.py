"""A step's state in a few words, for `run` and `status` alike."""

import time

from hpcdl.engine.status import RunView, StepView
from hpcdl.spec.base import format_duration
from hpcdl.store.events import read_failures
from hpcdl.store.records import ProgressRecord

_MOST_FAILURES = 8
_CAUSES = {
    "node_failure": "node failure",
    "preempted": "preemption",
    "oom": "out of memory",
    "disk_full": "full disk",
    "nan": "NaN",
    "damaged_input": "damaged input",
}


def elapsed(step: StepView) -> str:
    spans = [(attempt.ended or time.time()) - attempt.started for attempt in step.ran if attempt.started]
    return format_duration(max(sum(spans), 0)) if spans else ""


def detail(step: StepView) -> str:
    message = step.message.partition("\n")[0]
    if step.state == "done":
        return message if step.ran else f"up to date; {message}" if message.startswith("warning") else "up to date"
    if step.state == "waiting" and step.blocked_by:
        return f"needs {', '.join(step.blocked_by)}"
    if step.state == "running" and step.progress and not message:
        return _progress(step.progress)
    if step.state == "queued" and len(step.ran) > 1 and not message:
        return f"attempt {step.ran[-1].number}"
    return message or (step.reason if step.state in ("waiting", "queued") else "")


def _progress(progress: ProgressRecord) -> str:
    """The progress text with its count, unless the text has one already or there is nothing to count yet."""
    text = progress.text
    if not progress.total or "/" in text or (text and not progress.done):
        return text
    share = f"{progress.done:,}/{progress.total:,}"
    return f"{text} ({share})" if text else share


def describe_failure(cause: str | None, effect: str, message: str) -> str:
    return f"{_CAUSES.get(cause or '', cause)} ({effect}): " + message.partition("\n")[0]


def failure_lines(view: RunView, name: str) -> list[str]:
    """A line for each failure of a step, in order, whether it ended a job or was recovered from within one."""
    found = []
    for attempt in view.steps[name].ran:
        events = view.folder.step(name).attempt(attempt).events
        found += [(event.time, event.cause, "restart", event.message) for event in read_failures(events)]
        if attempt.ended and attempt.outcome not in ("ok", "cancelled"):
            found.append((attempt.ended, attempt.cause, f"end of attempt {attempt.number}", attempt.message))
    lines = [
        f"{time.strftime('%b %d %H:%M:%S', time.localtime(moment))}  {describe_failure(cause, effect, message)}"
        for moment, cause, effect, message in found[-_MOST_FAILURES:]
    ]
    return [f"… {len(found) - len(lines)} more; see --json"] * (len(found) > len(lines)) + lines
