"""Puts the sections together as one page that needs no network and runs no script."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, tostring

from hpcdl.engine.round_status import RepeatView
from hpcdl.engine.status import RunView
from hpcdl.errors import HpcdlError
from hpcdl.report.cost import headline, node_hours
from hpcdl.report.graph import step_graph
from hpcdl.report.history import JobHistory, read_history
from hpcdl.report.markup import badge, note, tag
from hpcdl.report.outputs import StepOutputs
from hpcdl.report.results import RENDERERS, has_results
from hpcdl.report.rounds import rounds
from hpcdl.report.timeline import timeline
from hpcdl.report.wording import count, shortened, timestamp
from hpcdl.spec.references import split_round

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_MOST_ERRORS, _MOST_RESULTS = 10, 20


def render(view: RunView, kinds: dict[str, str]) -> str:
    now, plan = time.time(), view.plan
    jobs = cache(partial(read_history, view, now))
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{plan.name}: {view.state}"),
        tag("style", Path(__file__).with_name("style.css").read_text()),
    )
    outlook = " The run is not over; hpcdl report draws it again." * (view.state in ("running", "queued", "waiting"))
    body = tag(
        "body",
        tag("h1", plan.name, badge(view.state)),
        note(f"On site {plan.site.get('name', 'local')}, in {view.folder.path}, as of {timestamp(now)}.{outlook}"),
        _drawn(lambda: [headline(view, jobs())]),
        _errors(view),
        _section("Steps", lambda: step_graph(view)),
        (_rounds(repeat, jobs) for repeat in view.repeats),
        _section("Timeline", lambda: timeline(jobs())),
        _section("Node-hours", lambda: node_hours(view, jobs())),
        _results(view, kinds),
    )
    return "<!doctype html>\n" + tostring(tag("html", head, body, lang="en"), "unicode", "html") + "\n"


def _errors(view: RunView) -> Iterator[Element]:
    failed = [(name, step) for name, step in view.steps.items() if step.state == "failed"]
    for name, step in failed[:_MOST_ERRORS]:
        yield tag("section.failed", tag("h2", name, badge("failed")), tag("pre", shortened(step.message, 8000)))
    if len(failed) > _MOST_ERRORS:
        yield note(f"{count(len(failed) - _MOST_ERRORS, 'more step')} failed; hpcdl status lists them.")


def _rounds(repeat: RepeatView, jobs: Callable[[], list[JobHistory]]) -> Element | None:
    return _section([repeat.name, tag("span.note", repeat.summary)], lambda: rounds(repeat, jobs()))


def _results(view: RunView, kinds: dict[str, str]) -> Iterator[Element | None]:
    found = [(name, StepOutputs(view, name)) for name in view.steps if kinds[name] in RENDERERS]
    found = [(name, outputs) for name, outputs in found if has_results(kinds[name], outputs)]
    latest = {split_round(name)[0]: split_round(name)[1] for name, _ in found}
    by_age = sorted(dict(found), key=lambda name: latest[split_round(name)[0]] - split_round(name)[1])
    by_age.sort(key=lambda name: kinds[name] == "run")  # commands make way for trainings and predictions
    for name, outputs in (entry for entry in found if entry[0] in by_age[:_MOST_RESULTS]):
        title = [name, tag("span.note", kinds[name]), badge(view.steps[name].state)]
        yield _section(title, partial(RENDERERS[kinds[name]], outputs))
    if len(found) > _MOST_RESULTS:
        order = ", counting from the latest round" * bool(view.repeats)
        yield note(f"Only the results of the first {_MOST_RESULTS} of {len(found):,} steps are drawn{order}.")


def _section(title: Any, draw: Callable[[], Iterable[Element]]) -> Element | None:
    content = _drawn(draw)
    return tag("section", tag("h2", title), content) if content else None


def _drawn(draw: Callable[[], Iterable[Element]]) -> list[Element]:
    """A section's content, or a note on why it could not be drawn, so that a damaged file does not cost the page."""
    try:
        return list(draw())
    except Exception as error:
        cause = error if isinstance(error, HpcdlError | OSError) else f"{type(error).__name__}: {error}"
        return [tag("p.note.broken", f"This could not be drawn: {cause}")]
