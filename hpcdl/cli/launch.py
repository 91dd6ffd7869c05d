"""`hpcdl launch`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from hpcdl.cli.common import SiteOption
from hpcdl.cli.exit_codes import STEP_FAILED

SETTINGS = {"allow_interspersed_args": False}
"""Makes all that follows the script's name an argument of the script."""


def launch(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A single-process Keras script.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]", help="The script's own.")] = None,
    ranks: Annotated[
        int | None, typer.Option("-n", "--ranks", metavar="N", min=1, help="Default: one per GPU, or else per node.")
    ] = None,
    site: SiteOption = None,
) -> None:
    """Run an unchanged Keras script data-parallel.

    It runs on this machine, or in the allocation that you are in.
    """
    from hpcdl.job.script_here import launch_here

    def show(output: bytes) -> None:
        sys.stdout.buffer.write(output)
        sys.stdout.buffer.flush()

    exit = launch_here(script, arguments or [], ranks, site, show)
    if exit.ok:
        return
    if exit.was_killed or exit.hung or exit.lost or exit.unexplained:
        print(f"error: {exit.describe('the script').splitlines()[0]}", file=sys.stderr)
        raise typer.Exit(STEP_FAILED)
    raise typer.Exit(exit.code or STEP_FAILED)
