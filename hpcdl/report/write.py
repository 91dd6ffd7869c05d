"""Writes the report: on request, when the foreground command ends, and when a job ends with no such command."""

import logging
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from hpcdl.engine.run import Run
from hpcdl.engine.status import RunView, view_run
from hpcdl.errors import HpcdlError
from hpcdl.store.atomic import replacing
from hpcdl.store.lease import is_held

log = logging.getLogger(__name__)

_REDRAWS = 3
_FRESH_FOR = 60.0


def write_report(run: Run, path: Path) -> RunView:
    from hpcdl.report.page import render

    view = view_run(run.dir)
    current = run if view.plan.id == run.plan.id else Run(run.dir, view.plan)
    page = render(view, {name: step.kind for name, step in current.workflow.steps.items()})
    with replacing(path, durable=False) as temporary:
        temporary.write_text(page, "utf-8", "backslashreplace")
    return view


def leave_report(run: Run) -> None:
    """Writes the run's report.html. It only warns if that fails, as no run should fail for its report."""
    try:
        for _ in range(_REDRAWS):
            # If the run ended while this was drawn, it may have replaced the last job's page.
            if _is_over(write_report(run, run.dir.report)) or not _is_over(view_run(run.dir)):
                return
    except Exception as error:
        log.warning("could not write %s: %s", run.dir.report, getattr(error, "strerror", None) or error)


def leave_report_from_job(run: Run) -> None:
    """Writes the report as a job ends, unless the foreground command will, or a live run has a fresh one."""
    # Only on its own machine can a job be sure that the holder is alive, and so will write the report.
    with suppress(OSError, HpcdlError):
        if run.on_this_machine and is_held(run.dir.driver_lease):
            return
        run.load()
        if any(run.live()) and time.time() - run.dir.report.stat().st_mtime < _FRESH_FOR:
            return
    leave_report(run)


@contextmanager
def reporting(driving: AbstractContextManager[Run]) -> Iterator[Run]:
    """Wraps `driving`, and writes the report when the block has ended, in whatever way."""
    run = None
    try:
        with driving as run:
            yield run
    finally:
        if run:
            leave_report(run)


def _is_over(view: RunView) -> bool:
    return view.state in ("done", "failed", "cancelled")
