"""What follows from the end of an attempt: a commit, another try, or failure."""

from collections.abc import Mapping

from hpcdl.engine.run import Run
from hpcdl.faults import fault_point
from hpcdl.steps.retry import MOST_TRIES
from hpcdl.store.atomic import point_link
from hpcdl.store.events import read_failures
from hpcdl.store.records import Commit, Result, State, StepState, TaskRecord

_EXTERNAL_OUTCOMES = ("walltime", "preempted", "node_failure", "killed", "hang")


def conclude(run: Run, name: str, result: Result) -> None:
    state = run.states[name]
    attempt = state.attempts[-1]
    attempt.end(result)
    failures = read_failures(run.dir.step(name).attempt(attempt).events)
    attempt.restarts = len(failures)
    attempt.lost = sorted({*attempt.lost, *(node for failure in failures for node in failure.lost)})
    state.message = result.message
    if attempt.progressed:
        state.worked = attempt.version
    if result.outcome == "ok" and attempt.version:
        version = run.dir.step(name).version(attempt.version)
        if result.commit:
            result.commit.doubt = "" if name in run.plan.keep else result.commit.doubt
            result.commit.write(version.commit)
            fault_point("engine.committed", step=name)
        adopt(run, name, Commit.require(version.commit))
        if _inputs_were_made_again(run, name):
            _decide_again(state)
    elif result.damaged:
        earlier = [each.message for each in state.attempts[state.tries_from : -1] if each.cause == "damaged_input"]
        if result.message in earlier or len(earlier) >= MOST_TRIES:
            state.state = "failed"
            state.message += f" again after a repair; if a step removes them, add --keep {next(iter(result.damaged))}"
        else:
            _repair_first(run, name, result.damaged)
    elif result.outcome == "cancelled":
        state.state = "cancelled"
    else:
        state.state = _after_failure(run, name, result)


def adopt(run: Run, name: str, commit: Commit) -> None:
    """Makes a committed output the step's current one."""
    step, state = run.dir.step(name), run.states[name]
    if step.out.resolve() != step.committed_out(commit):
        point_link(step.out, step.committed_out(commit))
    state.state, state.commit, state.version, state.worked = "done", commit, commit.version, commit.version


def _repair_first(run: Run, name: str, damaged: Mapping[str, list[str]]) -> None:
    """Has the damaged steps decided again, and the steps after them, since a repair may give other content."""
    affected = {other for other in damaged if other in run.states}
    for other in affected:
        run.states[other].damaged = damaged[other]
    for other, needs in run.plan.needs.items():
        if affected.intersection(needs):
            affected.add(other)
        if other == name or (other in affected and run.is_done(other)):
            _decide_again(run.states[other])


def _decide_again(state: StepState) -> None:
    state.state, state.version, state.reason = "waiting", None, ""


def _inputs_were_made_again(run: Run, name: str) -> bool:
    """Whether a step that this one needs was rerun meanwhile, because another job found it damaged."""
    task = TaskRecord.read(run.dir.step(name).attempt(run.states[name].attempts[-1]).task)
    used = task.step.commits if task else {}
    return any(
        state.state != "done" or (state.commit and state.commit.id != used[need])
        for need in used
        if (state := run.states.get(need))
    )


def _after_failure(run: Run, name: str, result: Result) -> State:
    state = run.states[name]
    if result.outcome not in _EXTERNAL_OUTCOMES or result.final:
        errors = sum(attempt.outcome in ("error", "oom") for attempt in state.attempts[state.tries_from :])
        errors -= sum(attempt.cause == "damaged_input" for attempt in state.attempts[state.tries_from :])
        task = TaskRecord.read(run.dir.step(name).attempt(state.attempts[-1]).task)
        return "waiting" if task and not result.final and errors <= task.step.spec.get("retries", 0) else "failed"
    if run.plan.here and result.outcome == "walltime":
        state.message = "the allocation is about to end; run again in another one to go on"
        return "failed"
    if _tries_without_progress(state) < MOST_TRIES:
        return "waiting"
    advice = "; give it a longer walltime" if result.outcome == "walltime" else ""
    state.message = f"{MOST_TRIES} jobs in a row saved no work; the last: {result.message}{advice}"
    return "failed"


def _tries_without_progress(state: StepState) -> int:
    count = 0
    for attempt in reversed(state.attempts[state.tries_from :]):
        if attempt.progressed or attempt.outcome not in _EXTERNAL_OUTCOMES:
            break
        count += 1
    return count
