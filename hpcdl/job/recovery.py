"""Decides whether a failure is worth a restart within the job, and which nodes take the place of lost ones."""

import dataclasses
import logging
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from hpcdl.job.launcher import Launcher
from hpcdl.steps.commands import Exit
from hpcdl.steps.job import StepFailed
from hpcdl.steps.retry import MOST_TRIES, RetryBudget
from hpcdl.store.events import Event, Phase, append_event

log = logging.getLogger(__name__)

_MOST_STALLS, _MOST_ACCIDENTS = 3, 20
_DAY = 86400.0


class Recovery:
    def __init__(self, launcher: Launcher, events: Path, spares: Sequence[str], min_nodes: int) -> None:
        self._launcher, self._events, self._spares, self._min_nodes = launcher, events, list(spares), min_nodes
        self._started, self._restarts = time.monotonic(), 0
        self.retries = RetryBudget()
        self._lock = threading.Lock()
        self._phase: Phase | None = None

    @property
    def failure_interval(self) -> float:
        # Even on one node, something ends a job about once a day.
        expected = min(_DAY, self._launcher.site.node_mtbf / len(self._launcher.resources.nodes))
        return min(expected, (time.monotonic() - self._started) / self._restarts) if self._restarts else expected

    def enter_phase(self, phase: Phase) -> None:
        if phase != self._phase:
            self._phase = phase
            append_event(self._events, Event(time=time.time(), event=phase))

    def check_restarts(self, exit: Exit, failure: StepFailed, subject: str, saved: int, done: int) -> None:
        """Raises `failure` if `subject` keeps failing, with no checkpoint in between and without getting further."""
        tries = self.retries.spend(subject, exit, (saved, done))
        if tries >= MOST_TRIES:
            # Other nodes may help, if the step has ever moved on these.
            failure.final = failure.outcome == "hang" and not saved
            if exit.unexplained and not exit.hung and saved:
                failure.outcome = failure.cause = "node_failure"
            raise failure.with_message(f"{tries} launches in a row got no further; the last: {failure}")
        if tries > 1 and exit.unexplained and not self._launcher.site.is_local:
            self._launcher.stop_signal.ending.wait(
                self._launcher.site.command_timeout
            )  # the scheduler may be overloaded

    def check_command_restarts(self, exit: Exit, failure: StepFailed) -> None:
        """Raises `failure` once a user's command has been restarted too often in this job.

        Any write of such a command looks like progress, even a line in a log, so `check_restarts` might never stop it.
        """
        kind, most = ("hangs", _MOST_STALLS) if exit.stalled else ("accidents", _MOST_ACCIDENTS)
        if self.retries.spend(kind, exit) >= most:
            failure.final = True
            raise failure.with_message(f"{most} {kind} in one job; the last: {failure}")

    def restart(self, failure: StepFailed, saved_at: float | None) -> dict[str, str | None]:
        """Records the failure, and returns each lost node's spare, if it has one. Raises if too few nodes are left."""
        with self._lock:
            changes = self._replace_nodes()
            self._record(failure, changes, saved_at)
        return changes

    def _replace_nodes(self) -> dict[str, str | None]:
        resources, lost = self._launcher.resources, self._launcher.health.lost
        self._spares = [node for node in self._spares if node not in lost]
        leaving = [node for node in resources.nodes if node in lost]
        changes = {node: self._spares.pop(0) if self._spares else None for node in leaving}
        nodes = [new for node in resources.nodes if (new := changes.get(node, node))]
        self._launcher.resources = dataclasses.replace(resources, nodes=nodes)
        if leaving and len(nodes) < self._min_nodes:
            advice = "; resources.spare_nodes or min_nodes would let it go on" if self._min_nodes > 1 else ""
            problem = StepFailed(f"the job lost {', '.join(leaving[:10])}{advice}", "node_failure")
            problem.node = leaving[0]
            raise problem
        return changes

    def _record(self, failure: StepFailed, changes: dict[str, str | None], saved_at: float | None) -> None:
        self._restarts += 1
        moves = [f"; {new} takes the place of {old}" if new else f"; without {old}" for old, new in changes.items()]
        log.warning("%s; going on in this job%s", str(failure).partition("\n")[0], "".join(moves))
        details = {key: getattr(failure, key) for key in ("outcome", "cause", "rank", "node")} | {"saved_at": saved_at}
        event = Event(time=time.time(), event="failure", message=str(failure), lost=tuple(changes), **details)
        append_event(self._events, event)
        if self._phase != "working":
            self._phase = None  # so that it is noted when it begins again
