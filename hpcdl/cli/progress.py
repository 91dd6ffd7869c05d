"""Shows a run as it goes: a line for each event, and on a terminal a live table of the unfinished steps below."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hpcdl.cli.describe import describe_failure, detail, elapsed
from hpcdl.engine.run import Run
from hpcdl.engine.status import RunView, StepView, view_run
from hpcdl.store.events import read_failures

_PLAIN_PERIOD = 10.0
_TABLE_ROWS = 15
_SHOWN_BYTES = 64_000


@contextmanager
def progress_display(live: bool) -> Iterator[Callable[[Run], None]]:
    if not (live and sys.stdout.isatty()):
        events = _Events(print, with_progress=True)
        yield lambda run: events.tell(run, view_run(run.dir, run.plan, run.states))
        return
    from rich.live import Live

    with Live(transient=True, refresh_per_second=8) as table:
        events = _Events(lambda line: table.console.out(line, highlight=False), with_progress=False)

        def show(run: Run) -> None:
            view = view_run(run.dir, run.plan, run.states)
            events.tell(run, view)
            table.update(_table(view, table.console.width))

        yield show


class _Events:
    def __init__(self, say: Callable[[str], None], with_progress: bool) -> None:
        self.say, self.with_progress = say, with_progress
        self.told: set[tuple[Any, ...]] = set()
        self.progress_at: dict[str, float] = {}

    def tell(self, run: Run, view: RunView) -> None:
        width = _name_width(view)
        for name in view.plan.targets:
            step = view.steps[name]
            if name not in view.reached:
                continue
            for key, text in self._events(run, name, step):
                if (name, key) not in self.told:
                    self.told.add((name, key))
                    self.progress_at[name] = time.monotonic()
                    self.say(f"{time.strftime('%H:%M:%S')}  {name:<{width}}  {text}".rstrip())
                    if key == "done" and run.workflow.steps[name].data.get("show"):
                        self._show_output(run, name, step)

    def _events(self, run: Run, name: str, step: StepView) -> Iterator[tuple[Any, str]]:
        is_local = run.on_this_machine
        for attempt in step.ran:
            why = step.reason if attempt is step.ran[0] else f"attempt {attempt.number}"
            if attempt.job and not is_local:
                yield (attempt.token, "queued"), f"queued as job {attempt.job} ({why})"
            if attempt.job and (is_local or attempt.started):
                nodes = ", ".join(attempt.nodes[:4]) + (", …" if len(attempt.nodes) > 4 else "")
                yield (attempt.token, "started"), f"started ({why})" if is_local else f"started on {nodes}"
            if attempt.outcome is None or attempt.restarts:
                for number, failure in enumerate(read_failures(run.dir.step(name).attempt(attempt).events)):
                    yield (attempt.token, number), describe_failure(failure.cause, "restart", failure.message)
            if attempt.outcome not in (None, "ok") and (attempt is not step.ran[-1] or step.state == "waiting"):
                cause = attempt.message.partition("\n")[0]
                yield (attempt.token, "ended"), f"attempt {attempt.number} ended ({attempt.outcome}): {cause}"
        if step.state == "done":
            yield (
                "done",
                f"done in {elapsed(step)}{': ' * bool(step.message)}{detail(step)}" if step.ran else detail(step),
            )
        elif step.state in ("failed", "cancelled"):
            yield step.state, f"{step.state}{': ' * bool(step.message)}{detail(step)}"
        elif self._is_progress_due(name) and detail(step) and (step.state == "running" or step.message):
            yield detail(step), detail(step)

    def _is_progress_due(self, name: str) -> bool:
        return self.with_progress and time.monotonic() - self.progress_at.get(name, 0) > _PLAIN_PERIOD

    def _show_output(self, run: Run, name: str, step: StepView) -> None:
        commit = run.states[name].commit
        for attempt in step.attempts:
            output = run.dir.step(name).attempt(attempt).output
            if commit and attempt.token == commit.id and output.exists():
                with output.open("rb") as file:
                    file.seek(max(0, output.stat().st_size - _SHOWN_BYTES))
                    for line in run.secrets.hide(file.read().decode(errors="replace")).splitlines():
                        self.say(f"    {line}")


def _name_width(view: RunView) -> int:
    return min(max(map(len, view.plan.targets)), 30)


def _table(view: RunView, columns: int) -> Any:
    """The table of unfinished steps. Columns have fixed widths, so only the last is cut on a narrow screen."""
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    open_steps = [(name, view.steps[name]) for name in view.plan.targets if name in view.reached]
    open_steps = [(name, step) for name, step in open_steps if step.state in ("running", "queued", "waiting")]
    open_steps.sort(key=lambda entry: entry[1].state == "waiting")
    time_width = max([len("9m59s"), *(len(elapsed(step)) for _, step in open_steps[:_TABLE_ROWS])])
    bar_width = min(columns // 8, 20)
    table = Table.grid(padding=(0, 2), expand=True)
    for width in (min(_name_width(view), columns // 4), len("running"), time_width, bar_width):
        table.add_column(width=width, no_wrap=True)
    table.add_column(ratio=1, no_wrap=True)
    for name, step in open_steps[:_TABLE_ROWS]:
        style = {"running": "cyan", "queued": "yellow", "waiting": "dim"}[step.state]
        progress = step.progress
        bar = ProgressBar(progress.total, progress.done, width=bar_width) if progress and progress.total else ""
        table.add_row(Text(name, "bold"), Text(step.state, style), elapsed(step), bar, Text(detail(step)))
    if len(open_steps) > _TABLE_ROWS:
        table.add_row("…", "", "", "", f"and {len(open_steps) - _TABLE_ROWS:,} more")
    return table
