"""What several commands share: options, paths and tables."""

import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from hpcdl.errors import HpcdlError

SiteOption = Annotated[str | None, typer.Option("--site", metavar="SITE", help="A site's name, or a site file.")]
SetOption = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Give a param a value.")]
DirArgument = Annotated[Path, typer.Argument(metavar="DIR", help="A run directory.", show_default=False)]
LatestDirArgument = Annotated[
    Path | None, typer.Argument(metavar="[DIR]", help="A run directory. Default: the latest.")
]


def short_path(path: Path) -> str:
    """A path, relative if it lies in the current folder, and quoted to paste into a shell."""
    return shlex.quote(os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path))


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def latest_run() -> Path:
    """The current folder if it is a run, or else the run that was started last in the default place."""
    from hpcdl.spec.site_files import load_site
    from hpcdl.store.run_dir import RunDir

    if RunDir(".").plan.is_file():
        return Path()
    root = Path(os.path.expanduser(load_site(None, placeholders=True).run_root or "runs"))
    plans = [plan for folder in root.glob("*") if (plan := RunDir(folder).plan).is_file()]
    if not plans:
        raise HpcdlError(f"there is no run in {root.absolute()}; name a run directory")
    return max(plans, key=lambda plan: plan.stat().st_mtime).parent


def print_warnings(warnings: list[str]) -> None:
    for warning in dict.fromkeys(warnings):
        print(f"warning: {warning}", file=sys.stderr)
