"""A `run` step with `foreach`, whose items all run in one job."""

import collections
import queue
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hpcdl.spec.references import substitute
from hpcdl.spec.scalars import as_text
from hpcdl.steps.command_code import kind_of_code
from hpcdl.steps.commands import Exit
from hpcdl.steps.file_watch import SavedWork, ScriptWatch
from hpcdl.steps.items import Item, ItemFolders, extent_of_items
from hpcdl.steps.job import CommandPool, Job, OutOfTime, StepFailed
from hpcdl.steps.kind import Demand
from hpcdl.steps.retry import MOST_TRIES
from hpcdl.steps.run import RunKind
from hpcdl.steps.tally import Tally
from hpcdl.store.hashes import FileHashes, hash_value


class ForeachKind(RunKind):
    elastic = True

    @cached_property
    def items(self) -> list[dict[str, Any]]:
        return self.resolved.items or []

    def extent(self, hashes: FileHashes) -> dict[str, str]:
        parts = extent_of_items([self.portable(values) for values in self.items], self.step.allow_failures)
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
        return replace(one, max_cores=one.min_cores * max(len(self.items), 1))

    def perform(self, job: Job) -> tuple[Path, str]:
        hashes = FileHashes(job.folders.step.hashes)
        keys = [hash_value(self.portable(values)) for values in self.items]
        files = [self._own_files(values, hashes) if self._reads_own_files else None for values in self.items]
        folders = ItemFolders(job.folders, self.folder, self.step.resumable)
        items = folders.register(self.items, keys, files)
        tally = Tally(self.step, job, folders, items, "item")
        runner = _ItemRunner(self, job, folders, tally)
        if tally.todo:
            self.stage(job)
            job.enter_phase("working")
            watch = SavedWork(job.folders.version.work, job, self.step.resumable, once=True)
            try:
                with job.pool(self.shape(job.ranks), len(tally.todo)) as pool:
                    runner.work_through(pool, watch)
            finally:
                watch.look()
        summary = tally.conclude(runner.remark)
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
        """The hashes of the files that only this item reads. A change in one reruns only this item."""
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
    """Submits a step's items to a pool, keeps those that finish, and retries those that fail."""

    def __init__(self, kind: ForeachKind, job: Job, folders: ItemFolders, tally: Tally) -> None:
        self.kind, self.job, self.folders, self.tally = kind, job, folders, tally
        self.remark = ""
        self.waiting = collections.deque((item, 1) for item in tally.todo)
        self.scripts = ScriptWatch(kind)

    def work_through(self, pool: CommandPool, watch: SavedWork) -> None:
        tally = self.tally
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
            self.job.report(f"{len(tally.failed)} failed" if tally.failed else "", tally.done, tally.total)
            if not running:
                return
            watch.look_now_and_then()
            try:
                future = ended.get(timeout=0.2)
            except queue.Empty:
                if not self.kind.step.signal:
                    self.job.raise_if_ending()
                continue
            self._settle(running.pop(future), future.result())

    def _may_start(self) -> bool:
        tally = self.tally
        self.job.raise_if_ending()
        if self.job.warned and self.kind.step.signal:
            tally.halt = tally.halt or OutOfTime()
        if not tally.halt and (name := self.scripts.changed()):
            tally.halt = StepFailed(f"{name} changed while the items ran; run again to use it", final=True)
        return tally.halt is None

    def _settle(self, this: _Try, exit: Exit) -> None:
        tally = self.tally
        if exit.ok:
            self.job.raise_if_ending()  # it may have answered the scheduler's SIGTERM with 0
            self.remark = self.remark or (exit.remark and f"; in item {this.item.name}, {exit.remark}")
            tally.keep(this.item, this.folder)
            return
        if exit.stopped:
            tally.halt = tally.halt or OutOfTime()
            return
        self.job.raise_if_ended_with_job(exit)
        subject = f"item {this.item.name} ({this.item.label})"
        problem = StepFailed.of(exit, subject, ours=False)
        if problem.final:
            tally.halt = problem
        elif exit.is_from_outside and self.job.retries.spend(subject, exit) < MOST_TRIES:
            self.job.recover(exit, subject, ours=False)
            self.waiting.appendleft((this.item, this.number + 1))
        elif tally.may_retry(this.item):
            self.waiting.appendleft((this.item, this.number + 1))
        else:
            tally.fail(this.item, problem, others_wait=bool(self.waiting))
