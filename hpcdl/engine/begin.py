"""Puts a new plan in the place of a run's old one, without harming jobs that are still at work."""

import shlex
import time

from hpcdl.engine.advance import LEASE_WAIT, advance, holding
from hpcdl.engine.observe import cancel_job, give_up, observe
from hpcdl.engine.planning import Draft, store_code
from hpcdl.engine.preview import preview
from hpcdl.engine.run import Run
from hpcdl.engine.submit import drop_successor
from hpcdl.errors import HpcdlError
from hpcdl.store.atomic import write_record
from hpcdl.store.lease import lease
from hpcdl.store.records import Plan
from hpcdl.store.run_dir import RunDir

_ENDING_TIME = 180.0


def begin(draft: Draft) -> None:
    new, folder = draft.run, draft.run.dir
    store_code(draft)
    end_by = time.monotonic() + _ENDING_TIME
    while True:
        with lease(folder.engine_lease, LEASE_WAIT):
            old = Plan.read(folder.plan)
            ending = _clear_the_way(Run(folder, old), new) if old else []
            if not ending:
                _store_secrets(old, new)
                new.plan.write(folder.plan)
                folder.cancelled.unlink(missing_ok=True)
                return
        if time.monotonic() > end_by:
            raise HpcdlError(f"the job of step {ending[0]} was cancelled but has not ended; try again in a while")
        time.sleep(new.site.poll_interval)


def _store_secrets(old: Plan | None, new: Run) -> None:
    exposed = [old.environ[name] for name in new.secrets.values if name in old.environ] if old else []
    new.secrets.model_copy(update={"former": sorted({*new.secrets.former, *exposed})}).store(new.dir.secrets)
    for name in new.dir.stored_steps() if exposed else ():
        new.dir.step(name).make_private()


def _clear_the_way(old: Run, new: Run) -> list[str]:
    """The steps whose jobs must end first."""
    old.load()
    observe(old, ask=True)
    doomed = _superseded(old, new) if any(old.live()) else []
    for name, state in old.states.items():
        if name in doomed or not state.live:
            drop_successor(old, name)
        if name in doomed and (attempt := state.live) and cancel_job(old, name, attempt) and attempt.job is None:
            give_up(old, name, attempt, "cancelled", "")
        old.save(name)
    return [name for name in doomed if old.states[name].live]


def _superseded(old: Run, new: Run) -> list[str]:
    if old.dir.cancelled.exists():
        return [name for name, _ in old.live()]
    verdicts = preview(new)
    moves = (old.site.name, old.site.scheduler, old.plan.here) != (new.site.name, new.site.scheduler, new.plan.here)
    doomed = []
    for name, attempt in old.live():
        verdict = verdicts.get(name)
        if verdict and verdict.action == "running" and not moves:
            old.states[name].aliases = new.states[name].aliases
            continue
        # A job that seems gone already has nothing to lose.
        if not new.plan.force and attempt.missing_since is None and attempt.job is not None:
            why = "the site changed" if moves else verdict.reason if verdict else "the step is gone"
            keep = f", --keep {name} to let it go on" if verdict and verdict.action != "skip" and not moves else ""
            raise HpcdlError(
                f"job {attempt.job} is still working on step {name}, and this run would replace it: {why}.\n"
                f"Add --force {name if verdict else 'STEP'} to cancel the job{keep}, "
                f"or stop the run with: hpcdl cancel {shlex.quote(str(old.dir.path))}"
            )
        doomed.append(name)
    return doomed


def cancel(folder: RunDir) -> int:
    """Returns when no job is left, with the number of steps that had one."""
    run = Run(folder)
    with holding(folder, run) as run:
        observe(run, ask=False)
        count = len(list(run.live()))
        write_record(folder.cancelled, {"time": time.time()})
    end_by = time.monotonic() + _ENDING_TIME
    while True:
        with holding(folder, run) as run:
            if not folder.cancelled.exists():
                return count
            advance(run)
        left = [name for name, state in run.states.items() if state.live or state.successor]
        if not left:
            return count
        if time.monotonic() > end_by:
            raise HpcdlError(
                f"the scheduler has not confirmed the end of step {left[0]}. Its job stops by itself, "
                "as the run is marked as cancelled; cancel again to check"
            )
        time.sleep(min(run.site.poll_interval, 2))
