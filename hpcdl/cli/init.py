"""`hpcdl init`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

from hpcdl.cli.common import short_path
from hpcdl.errors import HpcdlError, suggest
from hpcdl.shipped import shipped_folder

_NOT_COPIED = {"__pycache__", "runs"}


def init(
    example: Annotated[str | None, typer.Argument(metavar="[EXAMPLE]", help="Default: climate_forecast.")] = None,
    folder: Annotated[Path | None, typer.Argument(metavar="[FOLDER]", help="Default: the example's name.")] = None,
) -> None:
    """Copy an example workflow to start from."""
    examples = {file.parent.name: file.parent for file in sorted(shipped_folder("workflows").glob("*/workflow.yaml"))}
    example = example or "climate_forecast"
    if example not in examples:
        raise HpcdlError(f"there is no example '{example}'{suggest(example, examples)}")
    folder = folder or Path(example)
    source = examples[example]
    found = (file.relative_to(source) for file in sorted(source.rglob("*")) if file.is_file())
    files = [file for file in found if _NOT_COPIED.isdisjoint(file.parts[:-1])]
    if taken := [folder / file for file in files if (folder / file).exists()]:
        raise HpcdlError(f"{taken[0]} exists already; name another folder")
    for file in files:
        _copy(source / file, folder / file)
    print(f"Copied {', '.join(map(str, files))} to {folder}.")
    print(f"Run it with: hpcdl run {short_path((folder / 'workflow.yaml').absolute())}")
    print(f"The examples are: {', '.join(examples)}.")


def _copy(source: Path, target: Path) -> None:
    """Copies a file with only its execute bits, so that a copy from a read-only installation can be edited."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    if source.stat().st_mode & 0o111:
        mode = target.stat().st_mode
        target.chmod(mode | (mode & 0o444) >> 2)
