"""A `run` step with one command, and what all steps that run a command share."""

import itertools
import logging
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from hpcdl.errors import HpcdlError
from hpcdl.spec.base import format_duration
from hpcdl.spec.references import Lookup
from hpcdl.spec.shell import Script, compile_script
from hpcdl.spec.steps import CommandSearchStep, RunStep
from hpcdl.steps.code import command_words, kind_of_code
from hpcdl.steps.commands import Command, Exit, Shape
from hpcdl.steps.job import Job, StepFailed
from hpcdl.steps.kind import Demand, Kind
from hpcdl.steps.ranks import run_with_restarts
from hpcdl.steps.repair import start_anew_if_damaged
from hpcdl.store.hashes import hash_file
from hpcdl.train.watchdog import Silence
from hpcdl.usercode import with_local_imports

BASH = ("bash", "-e", "-o", "pipefail", "-c")

_PICKS_ITS_GPU = re.compile(
    r"[\"']LOCAL_RANK[\"']"
    r"|^\s*(from|import)\s+(lightning|pytorch_lightning|lightning_fabric|accelerate|deepspeed|horovod)\b"
    r"|^\s*from\s+transformers\s+import\s[^=:]*?Trainer\b",
    re.MULTILINE,
)

log = logging.getLogger(__name__)


C = TypeVar("C", bound=RunStep | CommandSearchStep)


class CommandKind(Kind[C]):
    """Knows a command's inputs, its code and its shape."""

    def inputs(self) -> Iterable[str]:
        for pattern in self.step.inputs:
            if "$(item." not in pattern:
                yield from self.matches(pattern, self.lookup())
        yield from self._code("program")
        if self.step.data is not None:
            yield from self.existing(self.step.data, "data")

    def scripts(self) -> list[str]:
        return list(dict.fromkeys(file for script in self._code("script") for file in self.with_imports(script)))

    def data(self) -> Path | None:
        return None if self.step.data is None else self.path(self.step.data)

    def demand(self, ranks: int) -> Demand:
        shape = self.shape(ranks)
        least = max(shape.processes, shape.cores or 1)
        gpus = shape.gpus_each if shape.ranks else shape.gpus or 0
        return Demand(least, least if shape.cores else None, gpus, shape.ranks)

    def shape(self, all_ranks: int) -> Shape:
        return Shape(all_ranks if self.step.ranks == "all" else self.step.ranks or 0, self.step.cores, self.step.gpus)

    def stage(self, job: Job) -> None:
        if data := self.data():
            if not data.is_dir():
                raise HpcdlError(f"data: {data} is not a folder")
            job.stage(data, whole=True)

    def command(self, lookup: Lookup, log: Path) -> Command:
        env = self.environment(lookup) | self._script.environment(lookup)
        argv, step = [*BASH, self._script.text], self.step
        return Command(argv, str(log), env, {}, step.timeout, step.signal_number, gpu_binding=self._gpu_binding)

    @cached_property
    def _gpu_binding(self) -> str:
        """Code that was written for torchrun or Horovod takes its local rank as the index of its GPU."""
        if not self.step.ranks:
            return "own"
        files = [name for name in self.scripts() if name.endswith(".py")]
        files += [word for word in self.words if word.endswith(".py") and self.is_made_upstream(word)]
        code = {name: self.path(name).read_text(errors="replace") for name in files if self.path(name).is_file()}
        code["the command"] = self._script.text
        user = next((name for name, text in code.items() if _PICKS_ITS_GPU.search(text)), None)
        binding = self.step.gpu_binding or ("local_rank" if user else "own")
        why = "" if self.step.gpu_binding or not user else f", as {user} picks its GPU by local rank"
        log.info("gpu_binding: %s%s", binding, why)
        return binding

    def with_imports(self, script: str) -> list[str]:
        return self.relative_names(with_local_imports(self.path(script), [self.folder]))

    @cached_property
    def _script(self) -> Script:
        return compile_script(self.step.run)

    @cached_property
    def words(self) -> list[str]:
        own = command_words(self.step.run)
        # What `setup` sources from elsewhere, such as conda's script, belongs to the site.
        words = command_words(self.step.run, self.step.setup) if self.step.setup else own
        return [
            self.with_known_values(word)
            for word in words
            if word in own or not self.with_known_values(word).startswith(("/", "~"))
        ]

    def _code(self, kind: str) -> list[str]:
        outside = [word for word in self.words if not self.is_made_upstream(word)]
        return [os.path.normpath(word) for word in outside if kind_of_code(word, self.folder) == kind]


class RunKind(CommandKind[RunStep]):
    outside_lineage = (
        "foreach",
        "cores",
        "gpus",
        "gpu_binding",
        "timeout",
        "allow_failures",
        "resumable",
        "signal",
        "show",
    )

    def perform(self, job: Job) -> tuple[Path, str]:
        self.stage(job)
        start_anew_if_damaged(job.folders.version)
        out = job.folders.version.lasting_out if self.step.resumable else job.folders.new_out()
        out.mkdir(parents=True, exist_ok=True)
        log, launches = job.folders.attempt.output, itertools.count()

        def once() -> tuple[Exit, str]:
            if earlier := next(launches):
                job.enter_phase("starting")
                if not self.step.resumable:
                    job.folders.attempt.set_aside(out, earlier)
            job.enter_phase("working")
            watch, silence = SavedWork(out, job, self.step.resumable), Silence()

            def look() -> str | None:
                watch.look_now_and_then()
                if (limit := job.hang_timeout) and silence.look(_size(log)) > limit:
                    return f"printed nothing for {format_duration(limit)} (hang_timeout of the step)"
                return None

            try:
                exit = job.run(self.command(self.lookup(out), log), self.shape(job.ranks), look)
            finally:
                watch.look()
            # Repeating hours of work for a kill that nothing explains is left to `retries`.
            is_explained = exit.lost or exit.hung or (self.step.data and exit.met_damaged_copy)
            if not (exit.ok or exit.stopped or (exit.is_from_outside and (self.step.resumable or is_explained))):
                raise StepFailed.of(exit, "the command", ours=False)
            return exit, "the command"

        return out, run_with_restarts(job, once, ours=False).remark


def _size(log: Path) -> int:
    return log.stat().st_size if log.exists() else 0


class ScriptWatch:
    """Scripts are not frozen, so a job that starts its command many times must notice an edit."""

    def __init__(self, kind: Kind[Any]) -> None:
        self._paths = {name: kind.path(name) for name in kind.scripts()}
        self._seen = {name: (_stamp(path), hash_file(path)) for name, path in self._paths.items()}

    def changed(self) -> str | None:
        """The name of one whose content is no longer the same."""
        for name, (stamp, digest) in self._seen.items():
            if (now := _stamp(path := self._paths[name])) != stamp:
                if not path.is_file() or hash_file(path) != digest:
                    return name
                self._seen[name] = (now, digest)
        return None


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        stat = os.stat(path)
        return stat.st_size, stat.st_ctime_ns
    return None


class SavedWork:
    """A resumable command makes progress as long as it changes its folder."""

    _PERIOD = 30.0
    _FILES_PER_SECOND = 20

    def __init__(self, folder: Path, job: Job, resumable: bool, *, once: bool = False) -> None:
        """`once` is for a folder that is too large to walk again and again."""
        self.folder, self.job, self.watching, self.once = folder, job, resumable, once
        self.before = self._contents()
        self.due = time.monotonic() + self._PERIOD

    def look_now_and_then(self) -> None:
        if time.monotonic() >= self.due:
            self.look()
            self.due = time.monotonic() + max(self._PERIOD, len(self.before) / self._FILES_PER_SECOND)

    def look(self) -> None:
        if (contents := self._contents()) - self.before:
            self.job.saved += 1
            self.before, self.watching = contents, not self.once

    def _contents(self) -> set[tuple[str, int, int]]:
        found = set()
        for folder, _, files in os.walk(self.folder) if self.watching else ():
            for path in (os.path.join(folder, file) for file in files):
                try:
                    stat = os.lstat(path)
                except FileNotFoundError:
                    continue
                found.add((path, stat.st_size, stat.st_mtime_ns))
        return found
