"""Keeps the slots of a job busy with trials, and deals with what happens to their processes."""

import collections
import logging
import shutil
import time
from collections.abc import Callable
from dataclasses import replace

from hpcdl.errors import HpcdlError
from hpcdl.spec.train import TrainSpec
from hpcdl.steps.commands import Exit
from hpcdl.steps.job import OutOfTime, StepFailed
from hpcdl.steps.retry import MOST_TRIES
from hpcdl.steps.search.slot import SlotContext, TrialRun, TrialSlot
from hpcdl.steps.search.study import Study
from hpcdl.steps.search.trial_store import State, Trial
from hpcdl.train.search.channel import Assignment, TrialEvent
from hpcdl.train.task import Task

log = logging.getLogger(__name__)

_TICK = 0.01
_LOOK_EVERY = 0.5
_STATES: dict[str, State] = {"oom": "oom", "nan": "nan"}


class TrialExecutor:
    """One layout of the job's ranks."""

    def __init__(self, study: Study, context: SlotContext, train_of: Callable[[Trial], TrainSpec]) -> None:
        self._study, self._context, self._job, self._train_of = study, context, context.job, train_of
        size = study.spec.ranks
        self._slots = [TrialSlot(n, range(n * size, (n + 1) * size), context) for n in range(context.job.ranks // size)]
        self._saved: collections.Counter[int] = collections.Counter()
        """The checkpoints of each trial's failed runs."""
        self._was_stopped = False
        self._next_look = 0.0

    def work(self) -> None:
        """Returns when no trial is left, or when lost nodes call for another layout."""
        self._job.enter("starting")
        if not self._is_closing and all(train.strategy == "sync" for train in self._study.spec.examples):
            for slot in self._slots[: len(self._study.waiting)]:
                slot.warm_up()  # the framework loads there while Optuna loads here
        while True:
            for slot in self._slots:
                self._supply(slot)
            if all(slot.is_vacated() and not slot.run for slot in self._slots):
                break
            time.sleep(_TICK * max(1, len(self._slots) / 100))
            for slot in self._slots:
                while slot.mailbox and slot.watch and (note := slot.mailbox.next_note()):
                    self._hear(slot, note)
            for slot in self._slots:
                if failure := slot.failure():
                    self._handle_failure(slot, *failure)
            self._look()
        self._report()
        if self._study.waiting and self._is_closing:
            self._job.check()
            raise OutOfTime

    @property
    def _is_closing(self) -> bool:
        return self._was_stopped or self._job.warned

    def _supply(self, slot: TrialSlot) -> None:
        if self._is_closing and not slot.watch:
            self._put_back(slot)
            slot.release()
        while not slot.run and self._study.waiting and not self._is_closing:
            trial = self._study.next_trial()
            try:
                slot.run = self._prepare(trial, slot)
            except HpcdlError as error:  # values between those that were checked before the run
                self._study.end(trial, "crashed", None, f"trial {trial.trial} cannot start: {error}")
        if slot.run:
            slot.advance()
        else:
            slot.dismiss()

    def _prepare(self, trial: Trial, slot: TrialSlot) -> TrialRun:
        job, spec, train = self._job, self._study.spec, self._train_of(trial)
        trial.slot, trial.nodes = slot.number, slot.nodes
        number = next(self._context.numbers)
        attempt, folder = job.folders.attempt, self._context.folder / f"run-{number}"
        (folder / "out").mkdir(parents=True)
        work, earlier = self._study.trial_store.work(trial)
        task = Task(
            "train",
            train.dump(),
            folder / "out",
            work,
            earlier,
            job.control / "progress" / number,
            job.control / "stop",
        )
        task = replace(
            task, gpu_aware_mpi=job.site.gpu_aware_mpi, failure_interval=job.failure_interval, can_relaunch=True
        )
        rungs = [rung for rung in spec.rungs if len(trial.curve) < rung < train.epochs]
        order = Assignment(
            trial.trial, str(folder / "task.json"), str(attempt.item_log(trial.name)), spec.metric, rungs
        )
        return TrialRun(trial, train, task, order)

    def _put_back(self, slot: TrialSlot) -> None:
        if slot.run and slot.run.trial.state == "running":
            self._study.waiting.appendleft(slot.run.trial.trial)

    def _hear(self, slot: TrialSlot, note: TrialEvent) -> None:
        assert slot.run and slot.mailbox
        trial, out = slot.run.trial, slot.run.task.out
        if note.event == "no metric":
            raise StepFailed(f"search.metric: {note.message}", final=True)
        if note.event == "rung":
            slot.mailbox.decide(len(note.curve), self._study.judge(trial, note.curve, out))
            return
        if trial.state == "running" and note.event == "stopped":
            self._was_stopped = True
            self._put_back(slot)
        elif trial.state == "running":
            self._study.end(trial, "nan" if note.event == "nan" else "complete", out, note.message)
        if trial.state != "running":
            _discard(slot.run)
        slot.release()
        if note.replace_worker or self._study.spec.isolate:
            slot.dismiss()

    def _handle_failure(self, slot: TrialSlot, exit: Exit, subject: str) -> None:
        run, watch, was_used, job = slot.run, slot.watch, slot.is_used, self._job
        assert run and watch
        slot.clear()
        trial, failure = run.trial, StepFailed.of(exit, subject)
        if failure.final:
            raise failure
        self._saved[trial.trial] += watch.latest["saved"]
        wanted = run.task.wanted_environment(exit.code)
        tries = 0 if wanted else job.retries.spend(trial.name, exit, (self._saved[trial.trial],))
        has_tries_left = tries < (MOST_TRIES if exit.is_from_outside else 2)
        self._was_stopped |= exit.stopped
        if not self._is_closing:
            job.check_blame(exit)
        if self._is_closing:
            pass  # it may have been ended with the job, so it is not blamed
        elif exit.lost or (exit.is_accident and has_tries_left):
            self._leave(set(job.recover(exit, subject)) | set(exit.lost))
        elif wanted:
            slot.environment |= wanted
        elif exit.out_of_memory and was_used:
            log.warning("%s ran out of memory after other trials; trying it in new processes", subject)
        elif trial.state == "running":
            self._study.end(trial, _STATES.get(failure.cause, "crashed"), run.task.out, str(failure))
        if trial.state != "running":
            _discard(run)
        elif slot in self._slots and not self._is_closing:
            # Only this slot is sure to have new processes, and none that still write the trial's checkpoints.
            slot.run = self._prepare(trial, slot)
        else:
            self._study.waiting.appendleft(trial.trial)

    def _leave(self, lost: set[str]) -> None:
        """Closes the slots on lost nodes, or all of them if the remaining nodes can be cut into more."""
        kept = [slot for slot in self._slots if lost.isdisjoint(slot.nodes)]
        if lost and len(kept) < self._job.ranks // self._study.spec.ranks:
            kept = []
        for slot in self._slots:
            if slot not in kept:
                self._put_back(slot)
                slot.clear()
        self._slots = kept

    def _look(self) -> None:
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _LOOK_EVERY
        for slot in self._slots:
            slot.look()
        if any(slot.watch and slot.watch.latest["phase"] == "working" for slot in self._slots):
            self._job.enter("working")
        self._report()

    def _report(self) -> None:
        study, best = self._study, self._study.best()
        parts = [f"best {study.spec.metric} {best.value:.4g}"] if best else []
        parts += [f"{count} {state}" for state, count in study.states().items() if state != "complete"]
        running = sum(slot.run is not None for slot in self._slots)
        self._job.report(", ".join([*parts, f"{running} running"]), len(study.trial_store.ended), study.spec.count)


def _discard(run: TrialRun) -> None:
    """Nothing resumes from an ended trial, and the checkpoints of a thousand would fill a quota."""
    for folder in (run.task.work, run.task.out):
        shutil.rmtree(folder, ignore_errors=True)
