"""The foreground of a run: it turns the engine until there is nothing left to wait for."""

import errno
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from hpcdl.engine.advance import advance, leased_run
from hpcdl.engine.begin import begin
from hpcdl.engine.cancel import cancel
from hpcdl.engine.planning import Draft, RunOptions, draft_plan
from hpcdl.engine.run import Run
from hpcdl.errors import HpcdlError
from hpcdl.store.lease import LeaseBusy, lease
from hpcdl.store.records import Plan, TaskRecord
from hpcdl.store.run_dir import RunDir

_SLOWEST_POLL = 60.0
_CLEAN_UP_TIME = 10.0
_FULL_DISK_TIME = 30.0


@contextmanager
def driving(options: RunOptions, *, once: bool = False, detach: bool = False) -> Iterator[Run]:
    """Checks and stores the plan, and holds the driver's lease during the block, so that a run has one driver."""
    draft = None if _uses_stored_plan(options, once) else draft_plan(options)
    run = draft.run if draft else Run(RunDir(options.path))
    if once or detach:
        _check_unattended(run, draft if detach else None)
    with ExitStack() as stack:
        try:
            stack.enter_context(lease(run.dir.driver_lease, wait=0))
        except LeaseBusy as busy:
            where = shlex.quote(str(run.dir.path))
            raise HpcdlError(f"{busy.holder} is running {where} already; see: hpcdl status {where}") from None
        except OSError as error:
            raise HpcdlError(f"cannot use {run.dir.path} as the run directory: {error.strerror}") from None
        if draft and not (once and _is_stored(draft)):
            begin(draft)
        yield run


def _uses_stored_plan(options: RunOptions, once: bool) -> bool:
    """Whether to go on without reading the user's files: for `run DIR` while jobs work, and for `--once`."""
    if options != RunOptions(options.path) or not RunDir(options.path).plan.is_file():
        return False
    run = Run(RunDir(options.path))
    run.load()
    is_at_work = any(run.live()) and not run.dir.cancelled.exists() and not run.on_this_machine
    return once or is_at_work


def _is_stored(draft: Draft) -> bool:
    """Whether the same plan is stored and unfinished. Storing it again would make each `--once` retry failed steps."""
    stored = Plan.read(draft.run.dir.plan)
    if stored is None or stored.model_dump(exclude={"id"}) != draft.run.plan.model_dump(exclude={"id"}):
        return False
    run = Run(draft.run.dir, stored)
    run.load()
    return not all(map(run.is_done, stored.targets))


def _check_unattended(run: Run, draft: Draft | None) -> None:
    if not run.provider().attaches:
        why = "--here works" if run.plan.here else f"site {run.site.name} submits through Parsl, which follows jobs"
        raise HpcdlError(f"{why} only while hpcdl stays running; use tmux in place of --detach and --once")
    if draft is None:
        return
    barred = [job_spec.fit.queue for job_spec in draft.job_specs.values() if not job_spec.fit.chain]
    if barred or not run.site.submit_from_jobs:
        where = f"in queue {barred[0]} of" if barred else "on"
        raise HpcdlError(
            f"--detach needs jobs to submit jobs, which they may not {where} site {run.site.name}. "
            "Keep hpcdl running (in tmux, say), or start with --once and have cron call: "
            f"hpcdl run --once {shlex.quote(str(run.dir.path))}"
        )


def turn(run: Run, ask: bool = True) -> Run:
    """Takes one turn of the engine. On a full disk it waits a little, as a failing job frees its disk reserve."""
    end_by = time.monotonic() + _FULL_DISK_TIME
    while True:
        try:
            with leased_run(run.dir, run) as run:
                advance(run, ask=ask)
            return run
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or time.monotonic() > end_by:
                raise
            time.sleep(0.5)


def follow(run: Run, show: Callable[[Run], None], until: Callable[[Run], bool] | None = None) -> Run:
    """Takes turns until the run is over or `until` is true. Ctrl-C cancels local jobs, but not a scheduler's."""
    delay, ask_at, changed_at, before = run.site.poll_interval, 0.0, 0.0, None
    try:
        while True:
            started = time.monotonic()
            ask = run.on_this_machine or started >= ask_at
            run = turn(run, ask)
            show(run)
            if (until or is_over)(run):
                break
            now = [(state.state, len(state.attempts), state.live and state.live.job) for state in run.states.values()]
            if now != before:
                delay, changed_at, before = run.site.poll_interval, started, now
                ask_at = min(ask_at, time.monotonic() + delay)
            if ask:
                ask_at, delay = time.monotonic() + delay, min(delay * 1.5, _SLOWEST_POLL, 30 * run.site.poll_interval)
            pause = min(run.site.poll_interval, 1)
            if run.on_this_machine:  # where the turns take their time from the steps
                pause = min(0.05 + 0.03 * (started - changed_at), 0.3)
            time.sleep(max(pause, min(4 * (time.monotonic() - started), 2 * pause + len(run.states) / 2000)))
    except KeyboardInterrupt:
        if run.on_this_machine:
            cancel(run.dir)
            _clean_up_jobs(turn(run))
        raise
    if until is None:
        run = turn(run) if any(state.successor for state in run.states.values()) else run
        _clean_up_jobs(run)
    return run


def is_over(run: Run) -> bool:
    def can_start(name: str) -> bool:
        return run.states[name].state == "waiting" and all(map(run.is_done, run.plan.needs[name]))

    return not any(run.live()) and not any(map(can_start, run.plan.targets))


def is_handed_over(run: Run) -> bool:
    """Whether the scheduler holds the jobs that will carry the run on."""
    live = [attempt for _, attempt in run.live()]
    return all(attempt.job for attempt in live) if live else is_over(run)


def _clean_up_jobs(run: Run) -> None:
    """Waits for local jobs to exit and removes what they staged, so that nothing outlasts the command."""
    if not run.on_this_machine:
        return
    last = {name: state.attempts[-1] for name, state in run.states.items() if state.attempts}
    jobs, end_by = [attempt.job for attempt in last.values() if attempt.job], time.monotonic() + _CLEAN_UP_TIME
    while any(job.state == "running" for job in run.provider().status(jobs).values()) and time.monotonic() < end_by:
        time.sleep(0.01)
    run.provider().cancel(jobs)  # clears away what killed jobs left
    if run.plan.here:
        from hpcdl.job.here import remove_shared_copies

        tasks = [TaskRecord.require(run.dir.step(name).attempt(attempt).task) for name, attempt in last.items()]
        if staged := [task for task in tasks if task.here and task.tier in run.site.storage]:
            tiers = {task.tier for task in staged if task.tier}
            remove_shared_copies(run.site, run.dir, tiers, max(task.nodes + task.spare_nodes for task in staged))
