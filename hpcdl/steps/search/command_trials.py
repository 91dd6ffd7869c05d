"""Runs the trials of a search over a command in a pool, and stops those that are pruned at a rung."""

import itertools
import queue
import shutil
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from hpcdl.spec.references import BadReference
from hpcdl.spec.steps import CommandSearchStep
from hpcdl.steps.command_kind import CommandKind
from hpcdl.steps.commands import Exit
from hpcdl.steps.file_watch import ScriptWatch
from hpcdl.steps.job import CommandPool, Job, StepFailed
from hpcdl.steps.retry import MOST_TRIES
from hpcdl.steps.search.command_files import read_curve, read_value
from hpcdl.steps.search.study import Study
from hpcdl.steps.search.trial_store import Trial
from hpcdl.store.json_files import BadOutput

_TICK = 0.2
_FILES_PER_SECOND = 100
"""The most reads of metrics.jsonl in a second, over all running trials."""


@dataclass
class _TrialTry:
    trial: Trial
    out: Path
    started: float = field(default_factory=time.monotonic)
    has_lost: bool = False


class CommandTrials:
    def __init__(self, kind: CommandKind[CommandSearchStep], job: Job, study: Study, pool: CommandPool) -> None:
        self._kind, self._job, self._study, self._pool = kind, job, study, pool
        self._running: dict[Future[Exit], _TrialTry] = {}
        self._ended: queue.SimpleQueue[Future[Exit]] = queue.SimpleQueue()
        self._numbers = itertools.count(1)
        self._next_look = 0.0

    def work(self) -> None:
        study, scripts, edited = self._study, ScriptWatch(self._kind), None
        self._job.folders.attempt.item_logs.mkdir(exist_ok=True)
        while True:
            self._job.raise_if_ending()
            while (
                study.waiting and len(self._running) < self._pool.size and not (edited := edited or scripts.changed())
            ):
                self._start(study.trial(study.waiting.popleft()))
            study.report(len(self._running))
            if not self._running:
                break
            try:
                future = self._ended.get(timeout=_TICK)
            except queue.Empty:
                pass
            else:
                self._settle(self._running.pop(future), future.result())
            self._look()
        if edited:
            raise StepFailed(f"{edited} changed while the trials ran; run again to use it", final=True)

    def _start(self, trial: Trial) -> None:
        folders = self._job.folders
        out = self._study.trial_store.work(trial)[0] / f"out-{folders.number}.{next(self._numbers)}"
        try:
            command = self._kind.command(self._kind.lookup(out, trial.params), folders.attempt.item_log(trial.name))
        except BadReference as error:  # values that came from an earlier step
            self._study.end(trial, "crashed", None, f"trial {trial.trial} cannot start: {error}")
            return
        out.mkdir(parents=True)
        future = self._pool.submit(command)
        self._running[future] = _TrialTry(trial, out)
        future.add_done_callback(self._ended.put)

    def _look(self) -> None:
        """Judges each trial at the rungs that it has newly reached. A restarted trial is not judged twice."""
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + max(_TICK, len(self._running) / _FILES_PER_SECOND)
        spec = self._study.spec
        for future, this in self._running.items():
            rungs = [rung for rung in spec.rungs if rung > len(this.trial.curve)]
            if this.has_lost or future.done() or not rungs:
                continue
            with suppress(BadOutput):  # it is told when the command has ended
                curve = read_curve(this.out, spec.metric, has_ended=False)
                if len(curve) >= (self._kind.step.search.epochs or 0):
                    continue  # stopping it now would save nothing, and lose its files
                if not all(self._study.passes(this.trial, curve[:rung]) for rung in rungs if rung <= len(curve)):
                    this.has_lost = True
                    self._pool.abandon(future)

    def _settle(self, this: _TrialTry, exit: Exit) -> None:
        job, study, trial, subject = self._job, self._study, this.trial, f"trial {this.trial.trial}"
        trial.seconds, trial.nodes = round(time.monotonic() - this.started, 3), [exit.node] if exit.node else []
        if this.has_lost:
            if exit.lost:
                job.recover(exit, subject, ours=False)
            study.end(trial, "pruned", this.out, value=trial.curve[-1])
        elif exit.ok:
            job.raise_if_ending()  # it may have answered the scheduler's SIGTERM with 0
            self._complete(this)
        else:
            job.raise_if_ended_with_job(exit)
            failure = StepFailed.of(exit, subject, ours=False)
            if failure.final:
                raise failure
            if exit.is_from_outside and job.retries.spend(subject, exit) < MOST_TRIES:
                job.recover(exit, subject, ours=False)
                study.waiting.appendleft(trial.trial)
                return
            study.fail(trial, failure.with_message(self._kind.secrets.hide(str(failure))), this.out)
        shutil.rmtree(this.out.parent, ignore_errors=True)
        # The command may have written the path of its folder into its files.
        with suppress(FileExistsError):
            this.out.parent.mkdir(exist_ok=True)
            this.out.symlink_to(f"../../{study.trial_store.out.name}/trials/{trial.name}")

    def _complete(self, this: _TrialTry) -> None:
        study, trial = self._study, this.trial
        try:
            trial.curve = read_curve(this.out, study.spec.metric, has_ended=True)
            value = read_value(this.out, study.spec.metric)
        except BadOutput as error:
            study.end(trial, "crashed", this.out, self._kind.secrets.hide(f"trial {trial.trial}: {error}"))
        else:
            study.end(trial, "complete", this.out, value=value)
