"""Cancels a run, and waits until its jobs have ended."""

import time

from hpcdl.engine.advance import advance, leased_run
from hpcdl.engine.observe import observe
from hpcdl.engine.run import Run
from hpcdl.errors import HpcdlError
from hpcdl.store.atomic import write_record
from hpcdl.store.run_dir import RunDir

CANCEL_WAIT = 180.0
"""The seconds to wait for a cancelled job to end."""


def cancel(folder: RunDir) -> int:
    """Cancels the run's jobs, and waits until none is left. Returns the number of steps that had one."""
    run = Run(folder)
    with leased_run(folder, run) as run:
        observe(run, ask=False)
        count = len(list(run.live()))
        write_record(folder.cancelled, {"time": time.time()})
    end_by = time.monotonic() + CANCEL_WAIT
    while True:
        with leased_run(folder, run) as run:
            if not folder.cancelled.exists():
                return count
            advance(run)
        left = [name for name, state in run.states.items() if state.live or state.successor]
        if not left:
            return count
        if time.monotonic() > end_by:
            raise HpcdlError(
                f"the scheduler has not confirmed the end of step {left[0]}. Its job stops by itself, "
                "as the run is marked as cancelled; cancel again to check"
            )
        time.sleep(min(run.site.poll_interval, 2))
