"""Learns what became of the live jobs. A job's own record says how it ended; the scheduler, only whether it lives."""

import os
import time
from collections.abc import Collection
from contextlib import suppress

from hpcdl.cluster.providers.base import JobStatus, Unanswered
from hpcdl.engine.conclude import conclude
from hpcdl.engine.run import Run
from hpcdl.spec.base import format_duration
from hpcdl.steps.commands import log_tail
from hpcdl.store.records import HEARTBEAT, Attempt, Claim, JobRecord, Outcome, ProgressRecord, Result, last_beat
from hpcdl.store.run_dir import AttemptDir

_ENDINGS = {
    "walltime": "reached its time limit",
    "preempted": "was preempted",
    "killed": "ended abruptly",
    "oom": "ran out of memory",
    "hang": "was ended, as its supervisor was frozen",
}


def observe(run: Run, ask: bool, outlived: Collection[str] = ()) -> None:
    """Updates the live attempts from their records, and if `ask` from the scheduler.

    `outlived` are the steps whose successor has started, which proves that the job before it has ended.
    """
    for name, attempt in list(run.live()):
        _read_records(run, name, attempt)
    if ask:
        for name, attempt in run.live():
            if attempt.job is None:
                attempt.job = next(iter(find_job(run, name, attempt) or ()), None)
    statuses = _poll_scheduler(run) if ask else {}
    for name, attempt in list(run.live()):
        status = statuses.get(attempt.job or "")
        if name in outlived and (status is None or status.state != "ended"):
            status = JobStatus("ended", status.reason if status else None, "its successor has started")
        if status:
            _apply_status(run, name, attempt, status, name in outlived)
    for name in run.states:
        run.save(name)


def find_job(run: Run, name: str, job: JobRecord) -> list[str] | None:
    """The ids of the jobs that were submitted for this record, or None if the scheduler does not answer."""
    try:
        return run.provider(job.pool).find(run.job_name(name, job.token))
    except Unanswered:
        return None


def cancel_job(run: Run, name: str, job: JobRecord) -> bool:
    """Cancels a job, under both ids if it was submitted twice. Returns whether the scheduler has answered."""
    ids = [job.job] if job.job and job.submissions <= 1 else find_job(run, name, job)
    with suppress(Unanswered):
        if ids is not None:
            run.provider(job.pool).cancel(ids)
            return True
    return False


def give_up(run: Run, name: str, attempt: Attempt, outcome: Outcome, message: str) -> None:
    """Ends an attempt in place of its job. A job that starts later loses its claim, and an existing result stands."""
    folder = run.dir.step(name).attempt(attempt)
    Claim(token=attempt.token, time=time.time()).create(folder.claim)
    verdict = None if run.dir.cancelled.exists() else Result.read(folder.verdict)
    (verdict or Result(outcome=outcome, time=time.time(), message=message)).create(folder.result)
    folder.disk_reserve.unlink(missing_ok=True)
    _read_records(run, name, attempt)


def _poll_scheduler(run: Run) -> dict[str, JobStatus]:
    by_pool: dict[str | None, list[str]] = {}
    for _, attempt in run.live():
        if attempt.job:
            by_pool.setdefault(None if run.provider().attaches else attempt.pool, []).append(attempt.job)
    statuses: dict[str, JobStatus] = {}
    for pool, jobs in by_pool.items():
        with suppress(Unanswered):
            statuses |= run.provider(pool).status(jobs)
    return statuses


def _read_records(run: Run, name: str, attempt: Attempt) -> None:
    step = run.dir.step(name)
    if attempt.started is None and (claim := Claim.read(step.attempt(attempt).claim)) and claim.job:
        attempt.token, attempt.nodes, attempt.started = claim.token, claim.nodes, claim.time
        attempt.job = claim.job if run.provider().attaches else attempt.job or claim.job
        run.states[name].state, run.states[name].message = "running", ""
    folder = step.attempt(attempt)
    if result := Result.read(folder.result):
        if missing := _not_yet_visible(run, name, result):
            attempt.missing_since = attempt.missing_since or time.time()
            if time.time() - attempt.missing_since < run.site.file_grace:
                return
            waited = format_duration(run.site.file_grace)
            problem = f"the job ended well, but {missing} did not show up within {waited} (file_grace of the site)"
            result = Result(outcome="error", time=result.time, message=problem, final=True)
        progress = ProgressRecord.read(folder.progress)
        attempt.progressed = bool(progress and progress.saved)
        conclude(run, name, result)


def _not_yet_visible(run: Run, name: str, result: Result) -> str | None:
    if result.commit is None:
        return None
    out = run.dir.step(name).committed_out(result.commit)
    return next((str(path) for path in (out, *map(out.joinpath, result.files)) if not os.path.lexists(path)), None)


def _apply_status(run: Run, name: str, attempt: Attempt, status: JobStatus, outlived: bool) -> None:
    folder = run.dir.step(name).attempt(attempt)
    if folder.result.exists():
        _read_records(run, name, attempt)
        return
    if status.state in ("queued", "running") and not status.reason:
        attempt.missing_since = None
        if attempt.started is None:
            run.states[name].message = status.detail if status.state == "queued" else ""
        else:
            _end_if_silent(run, name, attempt, folder, status)
        return
    if not (status.reason or outlived or _has_been_silent(run, attempt, folder, status)):
        return
    if status.host_lost:
        Result.of_lost_host(status.host_lost).create(folder.verdict)
    # What is left of the job must not work beside the next one.
    if (status.state == "running" or run.on_this_machine) and not cancel_job(run, name, attempt):
        return
    _read_records(run, name, attempt)
    if attempt.outcome is None:
        give_up(run, name, attempt, *_diagnose(run, attempt, folder, status))


def _end_if_silent(run: Run, name: str, attempt: Attempt, folder: AttemptDir, status: JobStatus) -> None:
    """Cancels a job that the scheduler keeps although its heartbeat has stopped. Local jobs have a keeper for that."""
    beat, now = last_beat(folder.progress), time.time()
    if attempt.silent_since is None or beat != attempt.heartbeat or status.suspended:
        attempt.silent_since, attempt.heartbeat = now, beat
    if run.on_this_machine:
        return
    if status.state == "queued" and now - attempt.silent_since > max(run.site.file_grace, 2 * HEARTBEAT):
        verdict = Result.of_requeue(attempt.job)
    elif now - attempt.silent_since > run.site.heartbeat_timeout:
        verdict = Result.of_silence(format_duration(run.site.heartbeat_timeout))
    else:
        return
    verdict.create(folder.verdict)
    cancel_job(run, name, attempt)


def _has_been_silent(run: Run, attempt: Attempt, folder: AttemptDir, status: JobStatus) -> bool:
    """Whether a job that the scheduler no longer shows as alive has also had no heartbeat for long enough."""
    beat = last_beat(folder.progress)
    if attempt.missing_since is None or beat != attempt.heartbeat:
        attempt.missing_since, attempt.heartbeat = time.time(), beat
    patience = run.site.file_grace
    if status.state == "unknown":
        patience = max(patience, 10 * run.site.poll_interval, 3 * HEARTBEAT if attempt.started else 0)
    return time.time() - attempt.missing_since >= patience


def _diagnose(run: Run, attempt: Attempt, folder: AttemptDir, status: JobStatus) -> tuple[Outcome, str]:
    said = f" ({status.detail})" if status.detail else ""
    if run.dir.cancelled.exists() or status.reason == "cancelled":
        return "cancelled", "" if run.dir.cancelled.exists() else f"job {attempt.job} was cancelled{said}"
    if status.reason and status.reason in _ENDINGS:
        return status.reason, f"the job {_ENDINGS[status.reason]}{said}"
    if attempt.started is None and status.state == "ended" and status.reason != "node_failure":
        tail = log_tail(folder.log)
        lines = [f"the job ended before hpcdl started in it{said}", *(f"  | {line}" for line in tail.splitlines())]
        return "error", "\n".join(lines)
    return "node_failure", f"job {attempt.job} was lost without leaving {folder.result.name}{said}"
