"""A `run` step with one command."""

import itertools
from pathlib import Path

from hpcdl.spec.base import format_duration
from hpcdl.spec.steps import RunStep
from hpcdl.steps.command_kind import CommandKind
from hpcdl.steps.commands import Exit
from hpcdl.steps.file_watch import SavedWork
from hpcdl.steps.job import Job, StepFailed
from hpcdl.steps.ranks import run_with_restarts
from hpcdl.steps.repair import start_anew_if_damaged
from hpcdl.train.watchdog import Silence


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
