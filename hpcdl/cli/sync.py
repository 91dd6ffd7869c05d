"""`hpcdl sync`."""

import sys

import typer

from hpcdl.cli.common import LatestDirArgument, latest_run, short_path
from hpcdl.cli.exit_codes import STEP_FAILED
from hpcdl.errors import HpcdlError
from hpcdl.report.wording import count


def sync(dir: LatestDirArgument = None) -> None:
    """Send a run's metrics to the trackers that its workflow names."""
    from hpcdl.engine.run import Run
    from hpcdl.store.run_dir import RunDir
    from hpcdl.tracking.processes import send_once

    run = Run(RunDir(dir or latest_run()))
    if not run.workflow.track.trackers:
        raise HpcdlError(
            f"{short_path(run.dir.path)} was run without a tracker. Add one to {run.plan.file}, such as "
            "track: {tensorboard: true}, and run it again; that repeats no step"
        )
    outcomes = send_once(run)
    for name, outcome in outcomes.items():
        if outcome.points:
            print(f"{name}: sent {count(outcome.points, 'point')} of {count(outcome.runs, 'run')}")
        if outcome.problem:
            print(f"error: could not send to {name}: {outcome.problem}", file=sys.stderr)
        elif not outcome.points:
            print(f"{name}: up to date")
    if any(outcome.problem for outcome in outcomes.values()):
        raise typer.Exit(STEP_FAILED)
