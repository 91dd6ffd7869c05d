"""`hpcdl validate`."""

from pathlib import Path
from typing import Annotated

import typer

from hpcdl.cli.common import SetOption, SiteOption, print_warnings
from hpcdl.report.wording import count


def validate(
    workflow: Annotated[Path, typer.Argument(metavar="WORKFLOW", show_default=False)],
    site: SiteOption = None,
    settings: SetOption = None,
) -> None:
    """Check a workflow, its files and its fit to the site."""
    from hpcdl.engine.planning import RunOptions, draft_plan

    run = draft_plan(RunOptions(workflow, site, settings=settings or (), dry=True)).run
    print_warnings(run.warnings)
    print(f"{workflow} is valid for site {run.site.name}: {count(len(run.plan.needs), 'step')}.")
