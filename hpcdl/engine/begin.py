"""Puts a new plan in the place of a run's old one, without harming jobs that are still at work."""

import shlex
import time

from hpcdl.engine.advance import LEASE_WAIT
from hpcdl.engine.cancel import CANCEL_WAIT
from hpcdl.engine.observe import cancel_job, give_up, observe
from hpcdl.engine.planning import Draft, store_code
from hpcdl.engine.preview import preview
from hpcdl.engine.run import Run
from hpcdl.engine.submit import drop_successor
from hpcdl.errors import HpcdlError
from hpcdl.store.lease import lease
from hpcdl.store.records import Plan


def begin(draft: Draft) -> None:
    """Stores a new plan, once the jobs that it supersedes have ended."""
    new, folder = draft.run, draft.run.dir
    store_code(draft)
    end_by = time.monotonic() + CANCEL_WAIT
    while True:
        with lease(folder.engine_lease, LEASE_WAIT):
            old = Plan.read(folder.plan)
            ending = _cancel_superseded(Run(folder, old), new) if old else []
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


def _cancel_superseded(old: Run, new: Run) -> list[str]:
    """Cancels the jobs that the new plan supersedes. Returns the steps whose jobs have not ended yet."""
    old.load()
    observe(old, ask=True)
    superseded = _superseded(old, new) if any(old.live()) else []
    for name, state in old.states.items():
        if name in superseded or not state.live:
            drop_successor(old, name)
        if name in superseded and (attempt := state.live) and cancel_job(old, name, attempt) and attempt.job is None:
            give_up(old, name, attempt, "cancelled", "")
        old.save(name)
    return [name for name in superseded if old.states[name].live]


def _superseded(old: Run, new: Run) -> list[str]:
    """The steps whose live jobs the new plan has no use for. Raises HpcdlError if cancelling one needs `--force`."""
    if old.dir.cancelled.exists():
        return [name for name, _ in old.live()]
    previews = preview(new)
    moves = (old.site.name, old.site.scheduler, old.plan.here) != (new.site.name, new.site.scheduler, new.plan.here)
    superseded = []
    for name, attempt in old.live():
        step_preview = previews.get(name)
        if step_preview and step_preview.action == "running" and not moves:
            old.states[name].aliases = new.states[name].aliases
            continue
        # A job that seems gone already has nothing to lose.
        if not new.plan.force and attempt.missing_since is None and attempt.job is not None:
            why = "the site changed" if moves else step_preview.reason if step_preview else "the step is gone"
            keep = (
                f", --keep {name} to let it go on"
                if step_preview and step_preview.action != "skip" and not moves
                else ""
            )
            raise HpcdlError(
                f"job {attempt.job} is still working on step {name}, and this run would replace it: {why}.\n"
                f"Add --force {name if step_preview else 'STEP'} to cancel the job{keep}, "
                f"or stop the run with: hpcdl cancel {shlex.quote(str(old.dir.path))}"
            )
        superseded.append(name)
    return superseded
