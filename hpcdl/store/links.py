"""The symbolic links in outputs. Their targets are described so that they are found again after a move."""

import os
import re
from pathlib import Path

from hpcdl.store.atomic import temporary_beside
from hpcdl.store.run_dir import run_holding

_IN_SOME_RUN = re.compile(r".*/(steps/[^/]+/versions/.+)", re.DOTALL)


def describe_link(link: Path, out: Path, project: Path) -> str:
    """A link's target as `out:PATH`, `run:PATH` or `project:PATH`, from the first that holds it, or as `to:TEXT`."""
    text, run = os.readlink(link), run_holding(out)
    if not link.exists() and (moved := _IN_SOME_RUN.fullmatch(text)) and (run / moved[1]).exists():
        text = str(run / moved[1])  # the run was moved before its files were first listed
    given = link.parent / text
    target = Path(os.path.realpath(given.parent), given.name) if given.name != ".." else given.resolve()
    for name, root in _roots(out, project).items():
        for path in (Path(os.path.realpath(given)), target) if name == "out" else (target,):
            if path.is_relative_to(root):
                return f"{name}:{path.relative_to(root)}"
    return f"to:{text}"


def repoint(link: Path, described: str, out: Path, project: Path) -> bool:
    """Points an absolute link at its target's present place. Returns whether it had to be changed."""
    name, _, rest = described.partition(":")
    if name not in ("out", "run", "project") or not link.is_symlink() or not os.path.isabs(text := os.readlink(link)):
        return False
    target = _roots(out, project)[name] / rest
    if text == str(target) or not os.path.lexists(target) or os.path.realpath(link) == os.path.realpath(target):
        return False
    if link.exists() and rest != "." and link.resolve().name != target.resolve().name:
        return False  # the user has pointed it at something else
    (temporary := temporary_beside(link)).symlink_to(target)
    temporary.replace(link)
    return True


def step_linked_to(described: str) -> str | None:
    return described.split("/")[1] if described.startswith("run:steps/") else None


def _roots(out: Path, project: Path) -> dict[str, Path]:
    return {"out": out, "run": run_holding(out), "project": project.resolve()}
