"""One turn of the engine. The foreground command, an ending job and cron all call it, and it is safe to repeat."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from hpcdl.engine.conclude import adopt
from hpcdl.engine.local_cores import free_cores, share_cores
from hpcdl.engine.observe import cancel_job, give_up, observe
from hpcdl.engine.requests import job_spec_of
from hpcdl.engine.resolve import FromSteps, resolve
from hpcdl.engine.rounds import is_skipped, link_last_rounds
from hpcdl.engine.run import Run
from hpcdl.engine.submit import Ready, drop_successor, has_room_in_queue, start_attempt, submit_again
from hpcdl.engine.versions import changes, choose_version, hashes_for, reason_to_run, usable_commit
from hpcdl.errors import HpcdlError
from hpcdl.spec.references import BadReference
from hpcdl.store.lease import lease
from hpcdl.store.records import Identity
from hpcdl.store.run_dir import RunDir

LEASE_WAIT = 600.0
_REMEMBERED_FILES = 10


@contextmanager
def leased_run(folder: RunDir, known: Run | None = None) -> Iterator[Run]:
    """Takes the engine's lease, and gives the run with its present states. `known` is reused if it has the plan."""
    with lease(folder.engine_lease, LEASE_WAIT):
        plan = folder.read_plan()
        run = known if known and known.plan.id == plan.id else Run(folder, plan)
        run.load()
        yield run


def advance(run: Run, *, ask: bool = True, in_job: bool = False, outlived: Collection[str] = ()) -> None:
    """Takes one turn, under `leased_run`. Without `ask`, it only submits newly ready steps, and polls no scheduler.

    `outlived` are the steps whose successor has started.
    """
    observe(run, ask, outlived)
    is_cancelled = run.dir.cancelled.exists()
    _begin_plan(run)
    if is_cancelled:
        _cancel(run, ask)
    else:
        may_submit = not in_job or run.site.submit_from_jobs
        _start(run, _ready_steps(run, ask), in_job, may_submit)
        link_last_rounds(run)
        for name, attempt in list(run.live()) if ask and may_submit else ():
            if attempt.job is None:
                submit_again(run, name, attempt, in_job)
    for name, state in run.states.items():
        is_next = state.successor and state.state == "waiting" and all(map(run.is_done, run.plan.needs[name]))
        if ask and not state.live and not is_next:
            drop_successor(run, name)
        run.save(name)


def _begin_plan(run: Run) -> None:
    """Resets the states that were decided under an earlier plan."""
    for state in run.states.values():
        if state.plan != run.plan.id:
            state.plan, state.tries_from = run.plan.id, len(state.attempts) - bool(state.live)
            if not state.live:
                state.state, state.version, state.reason, state.message = "waiting", None, "", ""


def _cancel(run: Run, ask: bool) -> None:
    """Cancels the run's jobs. Successors go first, or the end of a job would release them."""
    for name, state in run.states.items():
        if state.state == "waiting" and name in run.plan.targets:
            state.state = "cancelled"
        if ask:
            drop_successor(run, name)
    for name, attempt in list(run.live()) if ask else ():
        if cancel_job(run, name, attempt) and attempt.job is None:
            give_up(run, name, attempt, "cancelled", "")


def _ready_steps(run: Run, ask: bool) -> list[Ready]:
    """The steps that can start now. On the way, steps whose output exists already are marked as done."""
    ready: list[Ready] = []
    targets = set(run.plan.targets)
    room = free_cores(run) if run.site.is_local else 0 if run.plan.here and any(run.live()) else len(run.states)
    for name, state in run.states.items():
        if state.state != "waiting" or not all(map(run.is_done, run.plan.needs[name])):
            continue
        is_turned_away = state.message and not ask and not state.successor and len(state.attempts) == state.tries_from
        if state.reason and (name not in targets or len(ready) >= room or is_turned_away):
            continue
        try:
            step = _prepare(run, name)
        except (HpcdlError, BadReference) as error:
            state.reason = state.reason or "its inputs are not in order"
            if name in targets:
                state.state, state.message = "failed", str(error)
            continue
        if step and name in targets:
            ready.append(step)
    return ready


def _prepare(run: Run, name: str) -> Ready | None:
    state, step = run.states[name], run.dir.step(name)
    if is_skipped(run, name, FromSteps(run)):
        state.state = "skipped"
        return None
    kind, hashes = resolve(run, name), hashes_for(run, name)
    identity = kind.identify(hashes)
    step.path.mkdir(parents=True, exist_ok=True)
    version = choose_version(run, name, identity)
    commit = usable_commit(run, name, version, hashes, "engine")
    hashes.save()
    if commit:
        if name in run.plan.keep:
            commit.write(step.version(commit.version).commit)
        if (stored := Identity.read(step.identity)) is None or stored.model_dump() != identity.model_dump():
            identity.write(step.identity)
        adopt(run, name, commit)
        state.message = state.message or kind.warning_about(step.committed_out(commit))
        return None
    for script, digest in run.plan.scripts.get(name, {}).items():
        if identity.lineage.get(f"the file {script}") != digest:
            raise HpcdlError(f"{script} changed after the run was started; run again to use it")
    if len(state.attempts) > state.tries_from and state.version and version not in (None, state.version):
        raise HpcdlError(f"between two of its jobs, {changes(Identity.require(step.identity), identity)}; run again")
    state.version = version or state.version
    state.reason = state.reason or reason_to_run(run, name, identity, version)
    del state.damaged[_REMEMBERED_FILES:]
    return Ready(name, job_spec_of(run, kind), identity, version)


def _start(run: Run, ready: list[Ready], in_job: bool, may_submit: bool) -> None:
    cores = share_cores(run, ready) if run.site.is_local else {}
    for step in ready:
        state = run.states[step.name]
        if state.successor:
            has_room = True
        elif run.site.is_local:
            has_room = step.name in cores
        elif run.plan.here:
            has_room = not any(run.live())
        else:
            has_room = may_submit and (step.job_spec.fit.chain or not in_job) and has_room_in_queue(run, step.job_spec)
        if has_room:
            start_attempt(run, step, cores.get(step.name), in_job)
