"""Submits jobs so that a crash at any moment never leads to two that work: the intent is written first."""

import secrets
import shutil
import time
from dataclasses import dataclass

from hpcdl.cluster.providers.base import QueueFull, Refused, Unanswered
from hpcdl.engine.observe import cancel_job, find_job, give_up
from hpcdl.engine.requests import Wish, job_request, wish_of
from hpcdl.engine.run import Run
from hpcdl.errors import HpcdlError
from hpcdl.faults import fault_point
from hpcdl.steps.table import kind_for
from hpcdl.store.records import Attempt, Identity, JobRecord, TaskRecord

_MOST_SUBMISSIONS = 6


@dataclass(frozen=True)
class Ready:
    """A step that has all it needs, and work to do."""

    name: str
    wish: Wish
    identity: Identity
    version: str | None


def start_attempt(run: Run, ready: Ready, cores: int | None, in_job: bool) -> None:
    """Hands the step to its waiting successor, or else submits a job."""
    state, wish, step = run.states[ready.name], ready.wish, run.dir.step(ready.name)
    if state.successor and state.successor.shape != wish.shape:
        drop_successor(run, ready.name)
        state.successor = None
    job, state.successor = state.successor or _new_job(wish, len(state.attempts) + 1), None
    attempt = Attempt(**job.model_dump(), version=ready.version, cores=cores, gpus=wish.uses_gpus)
    step.attempt(attempt).create(private_logs=bool(run.secrets.pattern))
    TaskRecord(
        step=wish.kind.resolved,
        identity=ready.identity,
        site=wish.job_site.dump(),
        here=run.plan.here,
        nodes=wish.nodes,
        ranks_per_node=wish.ranks_per_node,
        walltime=wish.fit.walltime,
        cores=cores,
        tier=wish.tier,
        software_tier=wish.software_tier,
        spare_nodes=wish.all_nodes - wish.nodes,
        avoid=state.failed_nodes,
    ).write(step.attempt(attempt).task)
    state.attempts.append(attempt)
    state.state, state.message = "queued", ""
    if attempt.submissions:
        run.save(ready.name)
        if attempt.job and state.failed_nodes:
            run.provider(attempt.pool).avoid(attempt.job, job_request(run, wish, attempt))
    else:
        _submit(run, ready.name, wish, in_job)
    if ready.version:
        ready.identity.write(step.identity)


def submit_again(run: Run, name: str, attempt: Attempt, in_job: bool) -> None:
    """For an intent whose job cannot be found. Should the first one turn up after all, only one wins the claim."""
    if time.time() - attempt.submitted < (
        0 if run.on_this_machine else 2 * run.site.poll_interval * attempt.submissions
    ):
        return
    if (found := find_job(run, name, attempt)) is None or found:
        attempt.job = found[0] if found else None
    elif attempt.submissions >= _MOST_SUBMISSIONS:
        give_up(run, name, attempt, "error", f"no job after {attempt.submissions} tries: {run.states[name].message}")
    else:
        _submit(run, name, wish_of_attempt(run, name, attempt), in_job)


def wish_of_attempt(run: Run, name: str, attempt: Attempt) -> Wish:
    return wish_of(run, kind_for(TaskRecord.require(run.dir.step(name).attempt(attempt).task).step, run.dir))


def queue_successor(run: Run, name: str, attempt: Attempt) -> None:
    """It waits in the queue while this job runs, and takes over however this one ends. A refusal is no error.

    If the scheduler gave no answer, the successor is left without an id, and a later call tries again.
    """
    state, provider = run.states[name], run.provider(attempt.pool)
    if not (provider.chains and run.site.submit_from_jobs) or (state.successor and state.successor.job):
        return
    if state.successor and (found := find_job(run, name, state.successor)) != []:
        state.successor.job = found[0] if found else None
        run.save(name)
        return
    wish = wish_of_attempt(run, name, attempt)
    if not state.successor and not (wish.fit.chain and has_room_in_queue(run, wish)):
        return
    job = state.successor = state.successor or _new_job(wish, attempt.number + 1)
    job.submissions, job.submitted = job.submissions + 1, time.time()
    run.save(name)
    run.dir.step(name).attempt(job).create(private_logs=bool(run.secrets.pattern))
    try:
        job.job = provider.submit(job_request(run, wish, job, after=attempt.job))
    except Unanswered:
        pass
    except HpcdlError:
        drop_successor(run, name)
    run.save(name)


def drop_successor(run: Run, name: str) -> None:
    """One that cannot be cancelled now is tried again later. Should it start, it finds nothing to do."""
    state = run.states[name]
    if state.successor and cancel_job(run, name, state.successor):
        shutil.rmtree(run.dir.step(name).attempt(state.successor).path, ignore_errors=True)
        state.successor = None


def has_room_in_queue(run: Run, wish: Wish) -> bool:
    jobs = [job for state in run.states.values() for job in (state.live, state.successor) if job]
    return wish.fit.jobs is None or sum(job.queue == wish.fit.queue for job in jobs) < wish.fit.jobs


def _new_job(wish: Wish, number: int) -> JobRecord:
    pool = wish.kind.step.resources.pool
    return JobRecord(number=number, token=secrets.token_hex(6), shape=wish.shape, pool=pool, queue=wish.fit.queue)


def _submit(run: Run, name: str, wish: Wish, in_job: bool) -> None:
    state = run.states[name]
    attempt = state.attempts[-1]
    attempt.submissions, attempt.submitted = attempt.submissions + 1, time.time()
    run.save(name)
    fault_point("submit.before", step=name)
    try:
        job = run.provider(attempt.pool).submit(job_request(run, wish, attempt))
        fault_point("submit.after", step=name)
        attempt.job = job
    except Unanswered as error:
        attempt.submitted, state.message = time.time(), str(error)
    except HpcdlError as error:
        can_wait = isinstance(error, QueueFull) or (in_job and isinstance(error, Refused))
        if not can_wait:
            give_up(run, name, attempt, "error", str(error))
            state.state = "failed"
        elif attempt.submissions == 1:
            # No job was made. The login node may succeed where a job did not, and a full queue empties.
            shutil.rmtree(run.dir.step(name).attempt(state.attempts.pop()).path, ignore_errors=True)
            state.state, state.message = "waiting", f"{error}; `hpcdl run` tries again"
    run.save(name)
