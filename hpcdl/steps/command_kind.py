"""What all kinds of step that run a user's command share."""

import logging
import os
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from hpcdl.errors import HpcdlError
from hpcdl.spec.references import Lookup
from hpcdl.spec.shell import Script, compile_script
from hpcdl.spec.steps import CommandSearchStep, RunStep
from hpcdl.steps.command_code import command_words, kind_of_code
from hpcdl.steps.commands import Command, Shape
from hpcdl.steps.job import Job
from hpcdl.steps.kind import Demand, Kind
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
    """A step that runs a user's command. It finds the command's inputs and code, and builds its `Command`."""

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
        """The step's `gpu_binding`. Code written for torchrun or Horovod picks its GPU by its local rank."""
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
        """The words of the command and its setup that may name code."""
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
