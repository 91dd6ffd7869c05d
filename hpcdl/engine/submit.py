"""Submits jobs so that a crash at any moment never leads to two that work: the intent is written first."""

import secrets
import shutil
import time
from dataclasses import dataclass

from hpcdl.cluster.providers.base import QueueFull, Refused, Unanswered
from hpcdl.engine.observe import cancel_job, find_job, give_up
from hpcdl.engine.requests import JobSpec, job_request, job_spec_of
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
    job_spec: JobSpec
    identity: Identity
    version: str | None


def start_attempt(run: Run, ready: Ready, cores: int | None, in_job: bool) -> None:
    """Hands the step to its waiting successor, or else submits a job."""
    state, job_spec, step = run.states[ready.name], ready.job_spec, run.dir.step(ready.name)
    if state.successor and state.successor.shape != job_spec.shape:
        drop_successor(run, ready.name)
        state.successor = None
    job, state.successor = state.successor or _new_job(job_spec, len(state.attempts) + 1), None
    attempt = Attempt(**job.model_dump(), version=ready.version, cores=cores, gpus=job_spec.uses_gpus)
    step.attempt(attempt).create(private_logs=bool(run.secrets.pattern))
    TaskRecord(
        step=job_spec.kind.resolved,
        identity=ready.identity,
        site=job_spec.job_site.dump(),
        here=run.plan.here,
        nodes=job_spec.nodes,
        ranks_per_node=job_spec.ranks_per_node,
        walltime=job_spec.fit.walltime,
        cores=cores,
        tier=job_spec.tier,
        software_tier=job_spec.software_tier,
        spare_nodes=job_spec.all_nodes - job_spec.nodes,
        avoid=state.failed_nodes,
    ).write(step.attempt(attempt).task)
    state.attempts.append(attempt)
    state.state, state.message = "queued", ""
    if attempt.submissions:
        run.save(ready.name)
        if attempt.job and state.failed_nodes:
            run.provider(attempt.pool).avoid(attempt.job, job_request(run, job_spec, attempt))
    else:
        _submit(run, ready.name, job_spec, in_job)
    if ready.version:
        ready.identity.write(step.identity)


def submit_again(run: Run, name: str, attempt: Attempt, in_job: bool) -> None:
    """Resubmits an attempt whose job cannot be found. If the first job turns up after all, only one wins the claim."""
    if time.time() - attempt.submitted < (
        0 if run.on_this_machine else 2 * run.site.poll_interval * attempt.submissions
    ):
        return
    if (found := find_job(run, name, attempt)) is None or found:
        attempt.job = found[0] if found else None
    elif attempt.submissions >= _MOST_SUBMISSIONS:
        give_up(run, name, attempt, "error", f"no job after {attempt.submissions} tries: {run.states[name].message}")
    else:
        _submit(run, name, job_spec_of_attempt(run, name, attempt), in_job)


def job_spec_of_attempt(run: Run, name: str, attempt: Attempt) -> JobSpec:
    return job_spec_of(run, kind_for(TaskRecord.require(run.dir.step(name).attempt(attempt).task).step, run.dir))


def queue_successor(run: Run, name: str, attempt: Attempt) -> None:
    """Queues a job that waits while this one runs, and takes over however this one ends. A refusal is no error.

    If the scheduler gave no answer, the successor is left without an id, and a later call tries again.
    """
    state, provider = run.states[name], run.provider(attempt.pool)
    if not (provider.chains and run.site.submit_from_jobs) or (state.successor and state.successor.job):
        return
    if state.successor and (found := find_job(run, name, state.successor)) != []:
        state.successor.job = found[0] if found else None
        run.save(name)
        return
    job_spec = job_spec_of_attempt(run, name, attempt)
    if not state.successor and not (job_spec.fit.chain and has_room_in_queue(run, job_spec)):
        return
    job = state.successor = state.successor or _new_job(job_spec, attempt.number + 1)
    job.submissions, job.submitted = job.submissions + 1, time.time()
    run.save(name)
    run.dir.step(name).attempt(job).create(private_logs=bool(run.secrets.pattern))
    try:
        job.job = provider.submit(job_request(run, job_spec, job, after=attempt.job))
    except Unanswered:
        pass
    except HpcdlError:
        drop_successor(run, name)
    run.save(name)


def drop_successor(run: Run, name: str) -> None:
    """Cancels a step's successor, or leaves that to a later turn. If it starts meanwhile, it finds nothing to do."""
    state = run.states[name]
    if state.successor and cancel_job(run, name, state.successor):
        shutil.rmtree(run.dir.step(name).attempt(state.successor).path, ignore_errors=True)
        state.successor = None


def has_room_in_queue(run: Run, job_spec: JobSpec) -> bool:
    jobs = [job for state in run.states.values() for job in (state.live, state.successor) if job]
    return job_spec.fit.jobs is None or sum(job.queue == job_spec.fit.queue for job in jobs) < job_spec.fit.jobs


def _new_job(job_spec: JobSpec, number: int) -> JobRecord:
    pool = job_spec.kind.step.resources.pool
    return JobRecord(
        number=number, token=secrets.token_hex(6), shape=job_spec.shape, pool=pool, queue=job_spec.fit.queue
    )


def _submit(run: Run, name: str, job_spec: JobSpec, in_job: bool) -> None:
    state = run.states[name]
    attempt = state.attempts[-1]
    attempt.submissions, attempt.submitted = attempt.submissions + 1, time.time()
    run.save(name)
    fault_point("submit.before", step=name)
    try:
        job = run.provider(attempt.pool).submit(job_request(run, job_spec, attempt))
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
