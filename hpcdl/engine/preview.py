"""What a plan would do to a run, worked out without writing anything."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from hpcdl.engine.requests import JobSpec, job_spec_of
from hpcdl.engine.resolve import FromSteps, resolve
from hpcdl.engine.rounds import is_skipped
from hpcdl.engine.run import Run
from hpcdl.engine.versions import changes, choose_version, hashes_for, reason_to_run, usable_commit
from hpcdl.errors import HpcdlError
from hpcdl.spec.references import BadReference
from hpcdl.store.records import Identity, TaskRecord


@dataclass(frozen=True)
class StepPreview:
    action: Literal["done", "running", "run", "fail", "skip"]
    reason: str = ""
    job_spec: JobSpec | None = None


def preview(run: Run) -> dict[str, StepPreview]:
    """What the plan would do with each step. This changes the run's states in memory."""
    run.load()
    previews: dict[str, StepPreview] = {}
    with ExitStack() as stack:

        def scratch() -> Path:
            return Path(stack.enter_context(TemporaryDirectory()))

        for name, state in run.states.items():
            state.state = "waiting" if state.state == "skipped" else state.state
            try:
                previews[name] = _preview_step(run, name, previews, scratch)
            except (HpcdlError, BadReference) as error:
                previews[name] = StepPreview("fail", str(error))
    return previews


def _preview_step(run: Run, name: str, earlier: dict[str, StepPreview], scratch: Callable[[], Path]) -> StepPreview:
    def unfinished(names: Iterable[str]) -> list[str]:
        return [other for other in names if earlier[other].action not in ("done", "skip")]

    source, state = run.workflow.steps[name], run.states[name]
    is_decided = not unfinished(run.workflow.resolver.steps_of_until(source.round.previous)) if source.round else False
    if is_skipped(run, name, FromSteps(run, scratch) if is_decided else None):
        state.state = "skipped"
        return StepPreview("skip", "until ends the repeat before its round")
    if pending := unfinished(source.needs):
        is_new = not run.dir.step(name).identity.exists()
        reason = "forced" if name in run.plan.force else "first run" if is_new else f"{pending[0]} runs before it"
        return StepPreview("run", reason)
    kind = resolve(run, name, scratch)
    hashes = hashes_for(run, name)
    identity = kind.identify(hashes)
    version = choose_version(run, name, identity)
    if state.live and name not in run.plan.force and _is_same(run, name, identity, version):
        return StepPreview("running", f"job {state.live.job}")
    if commit := usable_commit(run, name, version, hashes, "preview"):
        is_current = state.commit and state.commit.id == commit.id
        state.commit = commit
        return StepPreview("done", "" if is_current else "an earlier output fits")
    return StepPreview("run", reason_to_run(run, name, identity, version), job_spec_of(run, kind))


def _is_same(run: Run, name: str, identity: Identity, version: str | None) -> bool:
    live = run.states[name].attempts[-1]
    if version and live.version:
        return version == live.version
    return name in run.plan.keep or not changes(
        TaskRecord.require(run.dir.step(name).attempt(live).task).identity, identity
    )
