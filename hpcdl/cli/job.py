"""`python -m hpcdl job`, which a job script runs. It ties the supervisor to the engine."""

import logging
import sys
from pathlib import Path


def job(dir: Path, step: str, token: str) -> None:
    from hpcdl.engine.in_job import claim_attempt
    from hpcdl.engine.run import Run
    from hpcdl.job.supervisor import Supervisor
    from hpcdl.report.write import leave_report_from_job
    from hpcdl.store.run_dir import RunDir

    logging.getLogger("hpcdl").setLevel(logging.INFO)
    claimed = claim_attempt(RunDir(dir), step, token)
    if claimed is None:
        leave_report_from_job(Run(RunDir(dir)))  # a successor may have found that the step failed for good
        return
    supervisor = Supervisor(claimed.run.dir, claimed.folder, claimed.task, claimed.allocation, claimed.resources)
    result = supervisor.supervise(
        lambda: claimed.prepare(supervisor.kind), lambda result: claimed.note_changed_inputs(supervisor.kind, result)
    )
    if result is None:
        sys.exit(143)
    if result.outcome != "ok" and result.message:
        logging.getLogger("hpcdl").error("%s", result.message.partition("\n  | ")[0])
    claimed.finish(result)
    leave_report_from_job(claimed.run)
