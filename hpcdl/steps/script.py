"""A `train` step that runs an unchanged script."""

import itertools
import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras.script.task import DEFAULTS, OWN_CODE, RUNNER, SUMMARY_FILE, TASK_VARIABLE, ScriptTask
from hpcdl.spec.shell import compile_script
from hpcdl.spec.steps import ScriptStep
from hpcdl.steps.command_kind import BASH
from hpcdl.steps.commands import Command, Exit, Shape
from hpcdl.steps.job import Job
from hpcdl.steps.kind import Demand, Kind
from hpcdl.steps.ranks import ProgressWatch, run_with_restarts
from hpcdl.steps.repair import start_anew_if_damaged
from hpcdl.store.atomic import read_record, write_record
from hpcdl.train.task import EXIT_STOPPED, rank_environment
from hpcdl.usercode import with_local_imports

_FIRST_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|\\.|[^\s"'\\])+""")


class ScriptKind(Kind[ScriptStep]):
    def demand(self, ranks: int) -> Demand:
        return Demand(ranks, gpus=None, ranks=ranks, keeps_cores=True)

    def inputs(self) -> Iterable[str]:
        self.existing(self._file, "train.script")
        for pattern in self.step.inputs:
            yield from self.matches(pattern, self.lookup())
        if self.step.train.data is not None:
            yield from self.existing(self.step.train.data, "train.data")

    def scripts(self) -> list[str]:
        if self.is_made_upstream(self._file) or not self.path(self._file).is_file():
            return []
        return self.relative_names(with_local_imports(Path(os.path.normpath(self.path(self._file)))))

    def data(self) -> Path | None:
        return None if self.step.train.data is None else self.path(self.step.train.data)

    def perform(self, job: Job) -> tuple[Path, str]:
        # What the script saved in an earlier job, such as its best model so far, it may load in a later one.
        out, work = job.folders.version.lasting_out, job.folders.version.work
        start_anew_if_damaged(job.folders.version)
        for folder in (out, work):
            folder.mkdir(parents=True, exist_ok=True)
        job.place(1)
        if data := self.data():
            if not data.is_dir():
                raise HpcdlError(f"train.data: {data} is not a folder")
            job.stage(data, whole=True)
        launches = itertools.count(1)
        run_with_restarts(job, lambda: (self._launch(job, out, next(launches)), "the script"))
        summary = read_record(work / SUMMARY_FILE) or {}
        return out, "; warning: ".join([summary.get("text", ""), *summary.get("warnings", [])])

    def _launch(self, job: Job, out: Path, number: int) -> Exit:
        attempt, lookup = job.folders.attempt, self.lookup(out)
        write_record(
            out / "layout.json", {"groups": job.place(1), **({"switches": job.switches} if job.switches else {})}
        )
        task_file, progress = attempt.scratch / f"task-{number}.json", job.control / "progress" / number
        ScriptTask(out, job.folders.version.work, progress, job.control / "stop", job.failure_interval).write(task_file)
        words = self.step.train.script
        script = compile_script(words)
        # Python stays a word of its own, which the job replaces with that of the step's software.
        python, *runner = RUNNER
        arguments = script.text if isinstance(words, str) else script.text.removeprefix("exec -- ")
        command = Command(
            [*BASH, f'exec "$0" {shlex.join(runner)} {arguments}', python],
            str(attempt.output),
            self.environment(lookup) | script.environment(lookup) | {TASK_VARIABLE: str(task_file)},
            rank_environment(*job.machine_load()) | DEFAULTS,
            stop_code=EXIT_STOPPED,
        )
        watch = ProgressWatch(job, progress)

        def look() -> str | None:
            """Outside `fit`, a slow script cannot be told from a stuck one, so only `hang_timeout` ends it."""
            hung = watch.look()
            return None if watch.latest["text"] == OWN_CODE and not job.hang_timeout else hung

        try:
            return job.run(command, Shape(job.ranks), look)
        finally:
            watch.look()

    @property
    def _file(self) -> str:
        words = self.step.train.script
        if isinstance(words, str):
            first = _FIRST_WORD.match(words)
            words = shlex.split(first[0]) if first else [words]
        return self.with_known_values(words[0])
