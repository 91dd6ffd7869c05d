"""`hpcdl cancel`."""

from hpcdl.cli.common import DirArgument, short_path
from hpcdl.report.wording import count


def cancel(dir: DirArgument) -> None:
    """Stop a run and all its jobs. Finished work is kept."""
    from hpcdl.engine.cancel import cancel as cancel_run
    from hpcdl.engine.run import Run
    from hpcdl.report.write import leave_report
    from hpcdl.store.run_dir import RunDir

    folder = RunDir(dir)
    jobs = cancel_run(folder)
    leave_report(Run(folder))
    if jobs:
        print(f"Cancelled {count(jobs, 'job')}. Go on with: hpcdl run {short_path(folder.path)}")
    else:
        print("No job was running.")
