"""`hpcdl doctor`."""

import enum
from pathlib import Path
from typing import Annotated

import typer

from hpcdl.cli.common import SiteOption, short_path
from hpcdl.cli.exit_codes import STEP_FAILED
from hpcdl.report.wording import count


class FrameworkChoice(enum.StrEnum):
    keras = "keras"
    torch = "torch"
    none = "none"


def doctor(
    workflow: Annotated[Path | None, typer.Argument(metavar="[WORKFLOW]", show_default=False)] = None,
    step: Annotated[str | None, typer.Argument(metavar="[STEP]", help="Try its resources, setup and software.")] = None,
    site: SiteOption = None,
    dir: Annotated[Path | None, typer.Option(metavar="DIR", help="A folder that the compute nodes see.")] = None,
    wait: Annotated[str, typer.Option(metavar="TIME", help="How long to wait for the job.")] = "30m",
    framework: Annotated[
        FrameworkChoice | None, typer.Option(help="The one to load. Default: each that is installed.")
    ] = None,
) -> None:
    """Try a site with a tiny job.

    It checks the scheduler, launcher, MPI, storage and GPUs.
    """
    from hpcdl.engine.doctor import SiteCheck
    from hpcdl.spec.base import parse_duration

    try:
        patience = parse_duration(wait)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--wait") from None
    if workflow and not step:
        raise typer.BadParameter("name the step whose software to try", param_hint="STEP")
    site_check = SiteCheck(
        site, dir, patience, framework and framework.value, (workflow, step) if workflow and step else None
    )
    print(f"Trying site {site_check.site.name}")
    failed = 0
    for check in site_check.checks():
        print(f"{'ok' if check.advice is None else 'FAILED':<6}  {check.name:<12}  {check.finding}")
        if check.advice is not None:
            failed += 1
            print(f"{'':<22}→ {check.advice}")
    if failed:
        print(f"{count(failed, 'check')} failed. The job's files are in {short_path(site_check.folder)}.")
        raise typer.Exit(STEP_FAILED)
    site_check.remove_files()
    print("The site works.")
