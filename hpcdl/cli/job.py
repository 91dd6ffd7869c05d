"""`python -m hpcdl job`, which a job script runs. It ties the supervisor to the engine."""

import logging
import sys
from pathlib import Path


def job(dir: Path, step: str, token: str) -> None:
    from hpcdl.engine.entry import enter
    from hpcdl.engine.run import Run
    from hpcdl.job.supervisor import Supervisor
    from hpcdl.report.write import leave_report_from_job
    from hpcdl.store.run_dir import RunDir

    logging.getLogger("hpcdl").setLevel(logging.INFO)
    entry = enter(RunDir(dir), step, token)
    if entry is None:
        leave_report_from_job(Run(RunDir(dir)))  # a successor may have found that the step failed for good
        return
    supervisor = Supervisor(entry.run.dir, entry.folder, entry.task, entry.allocation, entry.resources)
    result = supervisor.supervise(
        lambda: entry.prepare(supervisor.kind), lambda result: entry.look_back(supervisor.kind, result)
    )
    if result is None:
        sys.exit(143)
    if result.outcome != "ok" and result.message:
        logging.getLogger("hpcdl").error("%s", result.message.partition("\n  | ")[0])
    entry.finish(result)
    leave_report_from_job(entry.run)
