"""How a run stands. It only reads, so it works on a run directory that belongs to someone else."""

import re
import time
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hpcdl.cluster.providers.local import LocalProvider
from hpcdl.engine.round_status import RepeatView
from hpcdl.spec.base import format_duration
from hpcdl.spec.site import Site
from hpcdl.store.events import read_failures
from hpcdl.store.records import LONG_SILENCE, SETTLED, Attempt, Claim, Plan, ProgressRecord, Result, State, StepState
from hpcdl.store.run_dir import RunDir

_SHOWN_OF_FAILURES = {"time", "cause", "rank", "node", "message"}
_SHOWN = {"job", "outcome", "nodes", "restarts", "started", "ended", "cause", "rank", "node", "message"}


@dataclass(frozen=True)
class StepView:
    state: State
    blocked_by: list[str]
    reason: str
    message: str
    attempts: list[Attempt]
    ran: list[Attempt]
    """The attempts under the current plan."""
    progress: ProgressRecord | None


@dataclass(frozen=True)
class RunView:
    folder: RunDir
    plan: Plan
    steps: dict[str, StepView]

    @property
    def state(self) -> State:
        wanted = [self.steps[name] for name in self.plan.targets]
        states = {step.state for step in wanted}
        can_start = any(step.state == "waiting" and not step.blocked_by for step in wanted)
        order: tuple[State, ...] = ("running", "queued", *(() if can_start else ("failed", "cancelled")), "waiting")
        return next((state for state in order if state in states), "done")

    @cached_property
    def repeats(self) -> list[RepeatView]:
        return [RepeatView(self, name, plan) for name, plan in self.plan.repeats.items()]

    @cached_property
    def reached(self) -> dict[str, StepView]:
        """The steps, without those of rounds that are skipped or still to come."""
        later = {name for repeat in self.repeats for name in repeat.unreached}
        return {name: step for name, step in self.steps.items() if name not in later}

    def as_json(self) -> dict[str, Any]:
        steps = {
            name: {
                "state": step.state,
                "blocked_by": step.blocked_by,
                "reason": step.reason,
                "message": step.message,
                "attempts": [self._attempt_as_json(name, attempt) for attempt in step.attempts],
            }
            for name, step in self.steps.items()
        }
        repeats = {"repeats": {repeat.name: repeat.as_json() for repeat in self.repeats}} if self.repeats else {}
        return {"state": self.state, "dir": str(self.folder.path), "steps": steps, **repeats}

    def _attempt_as_json(self, name: str, attempt: Attempt) -> dict[str, Any]:
        folder = self.folder.step(name).attempt(attempt)
        fields = attempt.model_dump(include=_SHOWN)
        failures = [failure.model_dump(include=_SHOWN_OF_FAILURES) for failure in read_failures(folder.events)]
        return {**fields, "failures": failures, "log": str(folder.output if folder.output.exists() else folder.log)}


def view_run(folder: RunDir, plan: Plan | None = None, states: dict[str, StepState] | None = None) -> RunView:
    """How a run stands. An engine that has just taken a turn passes its `plan` and `states`, which spares reading."""
    plan = plan or folder.read_plan()
    view = RunView(folder, plan, {})
    for name, needs in plan.needs.items():
        state = states[name] if states else _current_state(folder, plan, name)
        live, ran = state.live, state.attempts[state.tries_from :]
        if state.plan != plan.id and not live:
            state, ran = StepState(attempts=state.attempts), []
        blocked_by = [need for need in needs if view.steps[need].state not in SETTLED and state.state not in SETTLED]
        progress = ProgressRecord.read(folder.step(name).attempt(live).progress) if live else None
        # A plan from before variables were hidden has their values in its reasons.
        reason = state.reason if plan.hidden is not None else re.sub(r"(env\.\w+ changed) from .*", r"\1", state.reason)
        view.steps[name] = StepView(state.state, blocked_by, reason, state.message, state.attempts, ran, progress)
    return view


def _current_state(folder: RunDir, plan: Plan, name: str) -> StepState:
    """The stored state, with what a live job has written since the engine's last turn."""
    state = folder.step(name).read_state()
    if not (attempt := state.live):
        return state
    records = folder.step(name).attempt(attempt)
    if (claim := Claim.read(records.claim)) and claim.job:
        attempt.nodes, attempt.started, attempt.job = claim.nodes, claim.time, attempt.job or claim.job
        state.state, state.message = "running", ""
    attempt.restarts = len(read_failures(records.events))
    site = Site.model_validate(plan.site)
    if attempt.job and (site.is_local or plan.here):
        if LocalProvider(site, folder.scheduler).status([attempt.job])[attempt.job].state == "ended":
            now = folder.step(name).read_state()
            if not now.live or now.live.token != attempt.token:
                return now
            state.state, state.message = "waiting", "its job has ended; `hpcdl run` goes on from here"
    elif (progress := ProgressRecord.read(records.progress)) and time.time() - progress.time > LONG_SILENCE:
        state.message = f"no sign of life for {format_duration(time.time() - progress.time)}; `hpcdl run` finds out why"
    if result := Result.read(records.result):
        attempt.end(result)
    return state
