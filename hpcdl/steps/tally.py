"""Counts a step's items as they finish or fail, and says how the step has ended."""

import collections
from collections.abc import Sequence
from pathlib import Path

from hpcdl.faults import fault_point
from hpcdl.spec.steps import ItemStep
from hpcdl.steps.items import Item, ItemFolders
from hpcdl.steps.job import Job, OutOfTime, StepFailed

_MOST_FAILURES_IN_A_ROW = 10


class Tally:
    def __init__(self, step: ItemStep, job: Job, folders: ItemFolders, items: Sequence[Item], noun: str) -> None:
        self._job, self._folders, self._noun, self._retries = job, folders, noun, step.retries
        unfinished, given_up = folders.unfinished(items), folders.given_up()
        self.todo = [item for item in unfinished if item.name not in given_up]
        self.failed = [item for item in unfinished if item.name in given_up]
        self.total, self._allowed = len(items), step.failures_allowed(len(items))
        self.done = self._from_before = len(items) - len(unfinished)
        self.halt: StepFailed | None = None
        """The reason why no further item starts, once there is one."""
        self._first_failure: StepFailed | None = None
        self._errors: collections.Counter[str] = collections.Counter()
        self._streak = 0

    def keep(self, item: Item, folder: Path) -> None:
        self._folders.keep(item, folder)
        self.done, self._streak = self.done + 1, 0
        self._job.saved += 1
        fault_point("item.kept", done=self.done)

    def may_retry(self, item: Item) -> bool:
        """Counts an error of the item's own, and says whether the step's `retries` allow another try."""
        self._errors[item.name] += 1
        return self._errors[item.name] <= self._retries

    def fail(self, item: Item, problem: StepFailed, *, others_wait: bool) -> None:
        self.failed.append(item)
        if len(self.failed) <= self._allowed:
            self._folders.give_up(item)
            self._job.saved += 1
        self._first_failure = self._first_failure or problem
        self._streak += 1
        if len(self.failed) > self._allowed and self._streak >= _MOST_FAILURES_IN_A_ROW and others_wait:
            self.halt = self._too_many(f"; the rest were not started, as {self._streak} failed in a row")

    def conclude(self, remark: str = "") -> str:
        """The step's summary. Raises StepFailed unless it has succeeded."""
        if self.halt and not isinstance(self.halt, OutOfTime):
            raise self.halt
        if len(self.failed) > self._allowed:
            raise self._too_many()
        if self.halt:
            raise self.halt
        kept = f", {self._from_before} of them from before" if self._from_before else ""
        failures = f"; {self._failures()}" if self.failed else ""
        return f"{self.done} {self._noun}{'s' * (self.done != 1)}{kept}{remark}{failures}"

    def _failures(self) -> str:
        names = sorted(item.name for item in self.failed)
        listed = ", ".join(names[:10]) + (", …" if len(names) > 10 else "")
        allowed = f", {self._allowed} allowed" if self._allowed else ""
        return f"{len(names)} of {self.total} {self._noun}s failed{allowed} ({listed})"

    def _too_many(self, remark: str = "") -> StepFailed:
        first = self._first_failure or StepFailed("")
        # Each item has had its retries.
        failure = StepFailed(
            f"{self._failures()}{remark}\n{first}", "oom" if first.cause == "oom" else "error", final=True
        )
        failure.cause, failure.rank, failure.node = first.cause, first.rank, first.node
        return failure
