"""`hpcdl run`."""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hpcdl.cli.common import SetOption, SiteOption, print_warnings, short_path
from hpcdl.cli.exit_codes import INTERRUPTED, STEP_FAILED
from hpcdl.errors import HpcdlError

if TYPE_CHECKING:
    from hpcdl.engine.status import RunView


def run(
    workflow: Annotated[Path, typer.Argument(metavar="WORKFLOW", help="A workflow file, or a run directory.")],
    steps: Annotated[
        list[str] | None, typer.Argument(metavar="[STEP]...", help="Only these and what they need.")
    ] = None,
    site: SiteOption = None,
    dir: Annotated[Path | None, typer.Option(metavar="DIR", help="The run directory. Default: runs/NAME.")] = None,
    settings: SetOption = None,
    force: Annotated[list[str] | None, typer.Option(metavar="STEP", help="Do this step again.")] = None,
    keep: Annotated[list[str] | None, typer.Option(metavar="STEP", help="Accept an edit; keep the work.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan and job scripts; write nothing.")] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Return at once; the run finishes alone.")] = False,
    once: Annotated[bool, typer.Option("--once", help="One turn of the engine, as for cron.")] = False,
    here: Annotated[bool, typer.Option("--here", help="Use the allocation that this shell is in.")] = False,
) -> None:
    """Run or resume a workflow."""
    from hpcdl.cli.progress import progress_display
    from hpcdl.engine.driver import driving, follow, is_handed_over
    from hpcdl.engine.planning import RunOptions, draft_plan
    from hpcdl.engine.status import view_run
    from hpcdl.report.write import reporting
    from hpcdl.tracking.processes import tracking

    if dry_run + detach + once > 1:
        raise HpcdlError("choose one of --dry-run, --detach and --once")
    options = RunOptions(workflow, site, dir, {}, settings or (), steps or (), force or (), keep or (), here, dry_run)
    if dry_run:
        from hpcdl.cli.dry_run import show_dry_run

        print_warnings((draft := draft_plan(options)).run.warnings)
        return show_dry_run(draft)
    # A shell starts background commands with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    driven = reporting(driving(options, once=once, detach=detach))
    with driven if detach else tracking(driven, print) as current:
        where = short_path(current.dir.path)
        print(f"{current.plan.name} on site {current.site.name}, in {where}")
        print_warnings(current.warnings)
        try:
            with progress_display(live=not (once or detach)) as show:
                current = follow(current, show, (lambda _: True) if once else is_handed_over if detach else None)
        except KeyboardInterrupt:
            if current.on_this_machine:
                print(f"\nStopped. Finished work is kept; go on with: hpcdl run {where}", file=sys.stderr)
            else:
                print(f"\nThe jobs go on. Come back with: hpcdl run {where}", file=sys.stderr)
                print(f"Or stop them with: hpcdl cancel {where}", file=sys.stderr)
            raise typer.Exit(INTERRUPTED) from None
        _conclude(view_run(current.dir, current.plan, current.states), where)
        if detach and current.workflow.track.trackers:
            print(f"Send its metrics to the trackers with: hpcdl sync {where}")


def _conclude(view: "RunView", where: str) -> None:
    wanted = {name: view.reached[name] for name in view.plan.targets if name in view.reached}
    for repeat in view.repeats:
        print(f"{repeat.name}: {repeat.summary}.")
    if view.state == "done":
        if any(step.ran for step in wanted.values()):
            print(f"Done. The outputs are in {short_path(view.folder.step('NAME').out)}.")
            print(f"The report is {short_path(view.folder.report)}.")
        else:
            print(f"Nothing to do: {'the step is' if len(wanted) == 1 else f'all {len(wanted)} steps are'} up to date.")
    elif view.state in ("failed", "cancelled"):
        for name, step in wanted.items():
            if step.state == "failed":
                print(f"error: step {name} failed: {step.message}", file=sys.stderr)
                if step.ran:
                    print(f"Its log: hpcdl logs {where} {name}", file=sys.stderr)
        if blocked := [name for name, step in wanted.items() if step.state == "waiting"]:
            print(f"Not started: {', '.join(blocked)}.", file=sys.stderr)
        if view.state == "cancelled":
            print(f"The run was cancelled. Go on with: hpcdl run {where}", file=sys.stderr)
        raise typer.Exit(STEP_FAILED)
    else:
        print(f"The run goes on. Follow it with: hpcdl status {where}")
