"""Assigns trials to the slots of a job, and handles their events and failures."""

import collections
import logging
import time
from dataclasses import replace

from hpcdl.steps.commands import Exit
from hpcdl.steps.job import OutOfTime, StepFailed
from hpcdl.steps.retry import MOST_TRIES
from hpcdl.steps.trials.slot import SlotContext, TrialRun, TrialSlot
from hpcdl.steps.trials.source import TrialSource
from hpcdl.train.search.channel import Assignment, TrialEvent
from hpcdl.train.task import Task

log = logging.getLogger(__name__)

_TICK = 0.01
_LOOK_EVERY = 0.5


class TrialExecutor:
    """Runs trials on one division of the job's ranks into slots of `size`. `isolate` gives each new processes."""

    def __init__(self, source: TrialSource, context: SlotContext, size: int, isolate: bool) -> None:
        self._source, self._context, self._job, self._size, self._isolate = source, context, context.job, size, isolate
        self._slots = [TrialSlot(n, range(n * size, (n + 1) * size), context) for n in range(context.job.ranks // size)]
        self._saved: collections.Counter[int] = collections.Counter()
        """The number of checkpoints that each trial's failed runs have saved."""
        self._was_stopped = False
        self._next_look = 0.0

    def work(self, warm_up: dict[str, str] | None) -> None:
        """Runs trials until none is left, or until lost nodes call for another division into slots."""
        self._job.enter_phase("starting")
        if warm_up is not None and not self._is_closing:
            for slot in self._slots[: len(self._source.waiting)]:
                slot.warm_up(warm_up)
        while True:
            for slot in self._slots:
                self._assign(slot)
            if all(slot.has_no_leftovers() and not slot.run for slot in self._slots):
                break
            time.sleep(_TICK * max(1, len(self._slots) / 100))
            for slot in self._slots:
                while slot.mailbox and slot.watch and (note := slot.mailbox.next_note()):
                    self._on_event(slot, note)
            for slot in self._slots:
                if failure := slot.failure():
                    self._handle_failure(slot, *failure)
            self._look()
        self._report()
        if self._source.waiting and self._is_closing:
            self._job.raise_if_ending()
            raise OutOfTime

    @property
    def _is_closing(self) -> bool:
        return self._was_stopped or self._job.warned

    def _assign(self, slot: TrialSlot) -> None:
        if self._is_closing and not slot.watch:
            self._put_back(slot)
            slot.release()
        while not slot.run and self._source.waiting and not self._is_closing:
            slot.run = self._prepare(self._source.waiting.popleft(), slot)
        if slot.run:
            slot.advance()
        else:
            slot.dismiss()

    def _prepare(self, trial: int, slot: TrialSlot) -> TrialRun | None:
        job, number = self._job, next(self._context.numbers)
        (folder := self._context.folder / f"run-{number}").mkdir(parents=True)
        if not (training := self._source.begin(trial, folder, slot.number, slot.nodes)):
            return None
        progress, stop = job.control / "progress" / number, job.control / "stop"
        task = Task("train", training.train.dump(), training.out, training.work, training.earlier, progress, stop)
        task = replace(
            task,
            gpu_aware_mpi=job.site.gpu_aware_mpi,
            failure_interval=job.failure_interval,
            can_relaunch=True,
            kept_at=training.kept_at,
        )
        own_log = job.folders.attempt.item_log(f"{trial:04}")
        order = Assignment(trial, str(folder / "task.json"), str(own_log), training.metric, list(training.rungs))
        return TrialRun(training, task, order)

    def _put_back(self, slot: TrialSlot) -> None:
        if slot.run and not self._source.has_ended(slot.run.training.number):
            self._source.waiting.appendleft(slot.run.training.number)

    def _on_event(self, slot: TrialSlot, note: TrialEvent) -> None:
        assert slot.run and slot.mailbox
        source, training = self._source, slot.run.training
        if note.event == "no metric":
            raise StepFailed(f"search.metric: {note.message}", final=True)
        if note.event == "rung":
            slot.mailbox.decide(len(note.curve), source.passes(training, note.curve))
            return
        if not source.has_ended(training.number):
            if note.event == "stopped":
                self._was_stopped = True
            else:
                source.end(training, _not_finite(note.message) if note.event == "nan" else None)
        self._put_back(slot)
        if source.has_ended(training.number):
            source.discard(training)
        slot.release()
        if note.replace_worker or self._isolate:
            slot.dismiss()

    def _handle_failure(self, slot: TrialSlot, exit: Exit, subject: str) -> None:
        run, watch, was_used, job, source = slot.run, slot.watch, slot.is_used, self._job, self._source
        assert run and watch
        slot.clear()
        trial, failure = run.training.number, StepFailed.of(exit, subject)
        if failure.final:
            raise failure
        self._saved[trial] += watch.latest["saved"]
        wanted = run.task.wanted_environment(exit.code)
        tries = 0 if wanted else job.retries.spend(trial, exit, (self._saved[trial],))
        has_tries_left = tries < (MOST_TRIES if exit.is_from_outside else 2)
        self._was_stopped |= exit.stopped
        if not self._is_closing:
            job.raise_if_ended_with_job(exit)
        if self._is_closing:
            pass  # it may have been ended with the job, so it is not blamed
        elif exit.lost or (exit.is_accident and has_tries_left):
            self._close_slots(set(job.recover(exit, subject)) | set(exit.lost))
        elif wanted:
            slot.environment |= wanted
        elif exit.out_of_memory and was_used:
            log.warning("%s ran out of memory in processes that had trained before; trying it in new ones", subject)
        elif not source.has_ended(trial):
            source.end(run.training, failure)
        if source.has_ended(trial):
            source.discard(run.training)
        elif slot in self._slots and not self._is_closing:
            # Only this slot is sure to have new processes, and none that still write the trial's checkpoints.
            slot.run = self._prepare(trial, slot)
        else:
            source.waiting.appendleft(trial)

    def _close_slots(self, lost: set[str]) -> None:
        """Closes the slots on lost nodes, or all of them if the remaining nodes can be cut into more."""
        kept = [slot for slot in self._slots if lost.isdisjoint(slot.nodes)]
        if lost and len(kept) < self._job.ranks // self._size:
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
            self._job.enter_phase("working")
        self._report()

    def _report(self) -> None:
        busy = [slot for slot in self._slots if slot.run]
        self._source.report([slot.watch.latest["text"] if slot.watch else "starting" for slot in busy])


def _not_finite(message: str) -> StepFailed:
    failure = StepFailed(message)
    failure.cause = "nan"
    return failure
