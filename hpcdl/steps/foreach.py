"""A `run` step with items, packed into one job."""

import collections
import os
import queue
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hpcdl.faults import fault_point
from hpcdl.spec.references import substitute
from hpcdl.spec.scalars import as_text
from hpcdl.steps.code import kind_of_code
from hpcdl.steps.commands import Exit
from hpcdl.steps.items import Item, ItemFolders
from hpcdl.steps.job import CommandPool, Job, OutOfTime, StepFailed
from hpcdl.steps.kind import Demand
from hpcdl.steps.retry import MOST_TRIES
from hpcdl.steps.run import RunKind, SavedWork
from hpcdl.store.hashes import FileHashes, hash_file, hash_value

_HOPELESS_STREAK = 10


class ForeachKind(RunKind):
    elastic = True

    @cached_property
    def items(self) -> list[dict[str, Any]]:
        return self.resolved.items or []

    def extent(self, hashes: FileHashes) -> dict[str, str]:
        parts = {
            "the number of items": str(len(self.items)),
            "the set of items": hash_value(sorted(map(self.portable, self.items))),
            "allow_failures": str(self.step.allow_failures),
        }
        for values in self.items if self._reads_own_files else ():
            parts |= self._own_files(values, hashes)
        return parts

    def find_inputs(self) -> None:
        super().find_inputs()
        for pattern in self._item_patterns:
            for values in self.items:
                self.matches(pattern, self.lookup(item=values))

    def demand(self, ranks: int) -> Demand:
        one = super().demand(ranks)
        return replace(one, most=one.least * max(len(self.items), 1))

    def perform(self, job: Job) -> tuple[Path, str]:
        hashes = FileHashes(job.folders.step.hashes)
        keys = [hash_value(self.portable(values)) for values in self.items]
        files = [self._own_files(values, hashes) if self._reads_own_files else None for values in self.items]
        folders = ItemFolders(job.folders, self.folder, self.step.resumable)
        items = folders.register(self.items, keys, files)
        todo = folders.unfinished(items)
        tally = _ItemRunner(self, job, folders, len(items), len(items) - len(todo))
        ran, given_up = len(todo), folders.given_up()
        tally.failed = [item for item in todo if item.name in given_up]
        todo = [item for item in todo if item.name not in given_up]
        if todo:
            self.stage(job)
            job.enter("working")
            watch = SavedWork(job.folders.version.work, job, self.step.resumable, once=True)
            try:
                with job.pool(self.shape(job.ranks), len(todo)) as pool:
                    tally.work_through(todo, pool, watch)
            finally:
                watch.look()
        summary = tally.conclude(ran)
        return folders.complete(), summary

    @cached_property
    def _item_patterns(self) -> list[str]:
        return [pattern for pattern in self.step.inputs if "$(item." in pattern]

    @cached_property
    def _item_words(self) -> list[str]:
        """The command's words that may name an item's own script or program. A number alone names none."""
        words = [word for word in self.words if "$(item." in word and word.count("$(") == word.count("$(item.")]
        keys = set(self.items[0] if self.items else ())
        keys -= {key for item in self.items for key in keys if not isinstance(item.get(key), int | float)}
        numbers = {f"$(item.{key})" for key in keys}
        return [word for word in words if word not in numbers]

    @cached_property
    def _reads_own_files(self) -> bool:
        return bool(self._item_patterns or self._item_words or self.resolved.file_keys)

    def _own_files(self, values: dict[str, Any], hashes: FileHashes) -> dict[str, str]:
        """The files that only this item reads. A change in one reruns it alone."""
        lookup = self.lookup(item=values)
        names = [name for pattern in self._item_patterns for name in self.matches(pattern, lookup)]
        names += [values[key] for key in self.resolved.file_keys if self.path(values[key]).is_file()]
        for word in (as_text(substitute(word, lookup)) for word in self._item_words):
            if kind_of_code(word, self.folder):
                names += self.with_imports(word)
        return self.hash_files(names, hashes) if names else {}


@dataclass(frozen=True)
class _Try:
    item: Item
    number: int
    folder: Path


class _ItemRunner:
    """Feeds a pool with items, and keeps the ones that finish."""

    def __init__(self, kind: ForeachKind, job: Job, folders: ItemFolders, total: int, done: int) -> None:
        self.kind, self.job, self.folders, self.total, self.done = kind, job, folders, total, done
        self.allowed = kind.step.failures_allowed(total)
        self.failed: list[Item] = []
        self.first_failure: StepFailed | None = None
        self.errors: collections.Counter[str] = collections.Counter()
        self.remark = ""
        self.streak = 0
        self.halt: StepFailed | None = None
        self.waiting: collections.deque[tuple[Item, int]] = collections.deque()
        self.scripts = {name: (_stamp(kind.path(name)), hash_file(kind.path(name))) for name in kind.scripts()}

    def work_through(self, todo: list[Item], pool: CommandPool, watch: SavedWork) -> None:
        self.waiting.extend((item, 1) for item in todo)
        self.job.folders.attempt.item_logs.mkdir(exist_ok=True)
        running: dict[Future[Exit], _Try] = {}
        ended: queue.SimpleQueue[Future[Exit]] = queue.SimpleQueue()
        while True:
            while self.waiting and len(running) < pool.size and self._may_start():
                item, number = self.waiting.popleft()
                this = _Try(item, number, self.folders.start(item, number))
                log = self.job.folders.attempt.item_log(item.name)
                future = pool.submit(self.kind.command(self.kind.lookup(this.folder, item.values), log))
                running[future] = this
                future.add_done_callback(ended.put)
            self.job.report(f"{len(self.failed)} failed" if self.failed else "", self.done, self.total)
            if not running:
                return
            watch.look_now_and_then()
            try:
                future = ended.get(timeout=0.2)
            except queue.Empty:
                if not self.kind.step.signal:
                    self.job.check()
                continue
            self._settle(running.pop(future), future.result())

    def _may_start(self) -> bool:
        self.job.check()
        if self.job.warned and self.kind.step.signal:
            self.halt = self.halt or OutOfTime()
        for name, (stamp, digest) in self.scripts.items():
            path = self.kind.path(name)
            if _stamp(path) != stamp and not self.halt:
                self.scripts[name] = (_stamp(path), digest)
                if not path.is_file() or hash_file(path) != digest:
                    self.halt = StepFailed(f"{name} changed while the items ran; run again to use it", final=True)
        return self.halt is None

    def _settle(self, this: _Try, exit: Exit) -> None:
        if exit.ok:
            self.job.check()  # it may have answered the scheduler's SIGTERM with 0
            self.folders.keep(this.item, this.folder)
            self.done, self.streak = self.done + 1, 0
            self.job.saved += 1
            self.remark = self.remark or (exit.remark and f"; in item {this.item.name}, {exit.remark}")
            fault_point("item.kept", done=self.done)
            return
        if exit.stopped:
            self.halt = self.halt or OutOfTime()
            return
        self.job.check_blame(exit)
        subject = f"item {this.item.name} ({this.item.label})"
        problem = StepFailed.of(exit, subject, ours=False)
        if problem.final:
            self.halt = problem
        elif exit.is_from_outside and self.job.retries.spend(subject, exit) < MOST_TRIES:
            self.job.recover(exit, subject, ours=False)
            self.waiting.appendleft((this.item, this.number + 1))
        elif self.errors[this.item.name] < self.kind.step.retries:
            self.errors[this.item.name] += 1
            self.waiting.appendleft((this.item, this.number + 1))
        else:
            self.failed.append(this.item)
            if len(self.failed) <= self.allowed:
                self.folders.give_up(this.item)
                self.job.saved += 1
            self.first_failure = self.first_failure or problem
            self.streak += 1
            if len(self.failed) > self.allowed and self.streak >= _HOPELESS_STREAK and self.waiting:
                self.halt = self._too_many(f"; the rest were not started, as {self.streak} failed in a row")

    def conclude(self, ran: int) -> str:
        if self.halt and not isinstance(self.halt, OutOfTime):
            raise self.halt
        if len(self.failed) > self.allowed:
            raise self._too_many()
        if self.halt:
            raise self.halt
        kept = f", {self.total - ran} of them from before" if ran < self.total else ""
        return f"{self.done} item{'s' * (self.done != 1)}{kept}{self.remark}" + (
            f"; {self._failures()}" if self.failed else ""
        )

    def _failures(self) -> str:
        names = sorted(item.name for item in self.failed)
        listed = ", ".join(names[:10]) + (", …" if len(names) > 10 else "")
        allowed = f", {self.allowed} allowed" if self.allowed else ""
        return f"{len(names)} of {self.total} items failed{allowed} ({listed})"

    def _too_many(self, remark: str = "") -> StepFailed:
        first = self.first_failure or StepFailed("")
        # Each item has had its retries.
        failure = StepFailed(
            f"{self._failures()}{remark}\n{first}", "oom" if first.cause == "oom" else "error", final=True
        )
        failure.cause, failure.rank, failure.node = first.cause, first.rank, first.node
        return failure


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        stat = os.stat(path)
        return stat.st_size, stat.st_ctime_ns
    return None
