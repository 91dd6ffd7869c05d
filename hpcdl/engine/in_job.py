"""The engine's part in a job: claiming the attempt at its start, and moving the run on at its end."""

import itertools
import logging
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpcdl.cluster.providers.base import Allocation
from hpcdl.engine.advance import advance, leased_run
from hpcdl.engine.integrity import check_inputs, note_repair
from hpcdl.engine.rounds import previous_version
from hpcdl.engine.run import Run
from hpcdl.engine.submit import queue_successor
from hpcdl.engine.versions import changes, choose_version, linked_now, usable_commit
from hpcdl.errors import HpcdlError
from hpcdl.faults import fault_point
from hpcdl.job.slots import JobResources, find_resources
from hpcdl.spec.site import Site
from hpcdl.steps.job import Folders, StepFailed
from hpcdl.steps.kind import Kind
from hpcdl.store.hashes import FileHashes
from hpcdl.store.records import Attempt, Claim, Commit, Identity, Result, TaskRecord
from hpcdl.store.run_dir import AttemptDir, RunDir

log = logging.getLogger(__name__)

_HANDOVER_TIME = 180.0


@dataclass
class ClaimedAttempt:
    """An attempt that this job owns."""

    run: Run
    name: str
    attempt: Attempt
    folder: AttemptDir
    task: TaskRecord
    allocation: Allocation
    resources: JobResources
    identity: Identity
    """The step's identity as last worked out. After `prepare`, none of its hashes is unknown."""

    def prepare(self, kind: Kind[Any]) -> Folders | None:
        """Checks that the inputs are undamaged and as submitted. Returns None if the output exists already."""
        step = self.run.dir.step(self.name)
        hashes = FileHashes(step.hashes)
        identity = self.identity = kind.identify(hashes)
        hashes.save()
        with leased_run(self.run.dir, self.run) as run:
            state = run.states[self.name]
            attempt = state.attempts[self.attempt.number - 1]
            wanted = attempt.version or (state.version if attempt.number > state.tries_from + 1 else None)
            version = choose_version(run, self.name, identity)
            assert version
            changed = changes(self.task.identity, identity)
            if version != wanted and (wanted or changed):
                raise StepFailed(f"while the job waited, {changed or 'its inputs changed'}; run again", final=True)
            if attempt.version is None:
                attempt.version = state.version = version
                identity.write(step.identity)
                run.save(self.name)
            is_forced = self.name in run.plan.force
        if usable_commit(run, self.name, version, hashes, "job"):
            return None
        check_inputs(run, self.task.step)
        own = step.version(version)
        if commit := Commit.read(own.commit):
            note_repair(own, commit, linked_now(commit, hashes))
        others = [other for other in step.versions() if other.id != version and not is_forced]
        previous = previous_version(run, self.name)
        return Folders(step, self.folder, attempt.number, state.tries_from + 1, own, others, previous, is_forced)

    def finish(self, result: Result) -> None:
        fault_point("job.before_result", step=self.name)
        result.create(self.folder.result)
        fault_point("job.after_result", step=self.name)
        turn_from_job(self.run)

    def note_changed_inputs(self, kind: Kind[Any], result: Result) -> None:
        """Notes in the commit which inputs were edited while the job ran.

        The output is kept, but is never taken for that of the unedited files.
        """
        if not (commit := result.commit):
            return
        hashes = FileHashes(self.run.dir.step(self.name).hashes)
        try:
            commit.linked = {path: hashes.of(Path(path)) for path in kind.linked}
            commit.doubt = changes(self.identity, kind.identify(hashes))
            hashes.save()
        except HpcdlError as error:
            commit.doubt = f"an input went missing ({error})"
        if commit.doubt:
            result.message = "; ".join(filter(None, [result.message, f"{commit.doubt} while it ran"]))


def claim_attempt(folder: RunDir, name: str, token: str) -> ClaimedAttempt | None:
    """Claims the attempt with this token, and queues a successor.

    Returns None if the job has nothing to do: it lost the claim, or the step ended without it.
    """
    run = Run(folder)
    allocation = run.provider().allocation()
    if allocation is None:
        turn_from_job(run)
        return None
    attempt = _await_own_attempt(run, name, token)
    if attempt is None:
        return None
    own = folder.step(name).attempt(attempt)
    task = TaskRecord.require(own.task)
    nodes = task.choose_nodes(allocation.nodes)
    resources = find_resources(Site.model_validate(task.site), allocation)
    gpus = resources.gpus * len(nodes)
    if resources.one_machine:
        gpus = min(resources.gpus, task.step.spec.get("resources", {}).get("gpus", gpus) * len(nodes)) * attempt.gpus
    if not Claim(token=token, job=allocation.job, nodes=nodes, gpus=gpus, time=time.time()).create(own.claim):
        if (claim := Claim.read(own.claim)) and claim.job == allocation.job:
            Result.of_requeue(claim.job).create(own.verdict)
        return None
    fault_point("job.claimed", step=name)
    if run.provider().chains and not _ensure_successor(run, name, token, allocation.job):
        threading.Thread(target=_retry_successor, args=(Run(folder), name, token, allocation.job), daemon=True).start()
    return ClaimedAttempt(run, name, attempt, own, task, allocation, resources, task.identity)


def _ensure_successor(run: Run, name: str, token: str, job: str) -> bool:
    """Tries to queue this job's successor. Returns False if that should be tried again."""
    with suppress(HpcdlError, OSError), leased_run(run.dir, run) as run:
        state = run.states[name]
        if not state.live or state.live.token != token or run.dir.cancelled.exists():
            return True
        state.live.job = job
        queue_successor(run, name, state.live)
        return state.successor is None or state.successor.job is not None
    return False


def _retry_successor(run: Run, name: str, token: str, job: str) -> None:
    """Keeps trying to queue a successor. Without one, nobody would go on after a sudden end of this job."""
    for tries in itertools.count(1):
        time.sleep(min(5 * tries * run.site.poll_interval, _HANDOVER_TIME))
        if _ensure_successor(run, name, token, job):
            return


def _await_own_attempt(run: Run, name: str, token: str) -> Attempt | None:
    """Waits for this job's attempt to appear in the step's state, as other hosts' writes may show up late."""
    end_by = time.monotonic() + 2 * run.site.file_grace
    while time.monotonic() < end_by:
        state = run.dir.step(name).read_state()
        if run.dir.cancelled.exists() or (state.successor and state.successor.token == token):
            with leased_run(run.dir, run) as run:
                state = run.states.get(name, state)
                is_next = state.successor and state.successor.token == token
                advance(run, in_job=True, outlived=[name] if is_next else [])
        if own := next((attempt for attempt in state.attempts if attempt.token == token), None):
            return own if own.outcome is None and not run.dir.cancelled.exists() else None
        if state.plan == run.plan.id and state.state in ("done", "failed", "cancelled", "skipped"):
            break
        time.sleep(0.5)
    return None


def turn_from_job(known: Run) -> None:
    """Takes a turn of the engine from a job, unless only the foreground command can follow this provider's jobs."""
    end_by = time.monotonic() + _HANDOVER_TIME
    while known.provider().attaches and time.monotonic() < end_by:
        try:
            with leased_run(known.dir, known) as known:
                advance(known, in_job=True)
        except HpcdlError as error:
            log.warning("could not move the run on: %s", error)
            return
        # Once this job has ended, there may be nobody left to repeat a submission that got no answer.
        if all(attempt.job for _, attempt in known.live()) or not known.site.submit_from_jobs:
            return
        time.sleep(known.site.poll_interval)
