"""Checks that a finished output still has all its files."""

import os
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Literal

from hpcdl.data.manifest import MANIFEST
from hpcdl.engine.run import Run
from hpcdl.errors import HpcdlError
from hpcdl.steps.job import StepFailed
from hpcdl.steps.repair import listed_in_manifest, record_files
from hpcdl.store.inventory import Files, Inventory, list_files
from hpcdl.store.records import Commit, Repair, Resolved
from hpcdl.store.run_dir import VersionDir

Checker = Literal["preview", "engine", "job"]
"""A preview writes nothing. Only a job, or an engine on the jobs' own machine, looks at any number of files."""

ANY_FILE = "."
"""Stands for files whose names are not known."""

_LOGIN_NODE_FILES = 5_000
_NAMED = 3


def damaged_files(run: Run, name: str, commit: Commit, checker: Checker, suspects: Sequence[str] = ()) -> list[str]:
    """The missing or cut files of a step's output. One from before files were listed is listed as it is found."""
    out = run.dir.step(name).committed_out(commit)
    most = None if checker == "job" or run.on_this_machine else _LOGIN_NODE_FILES
    inventory = Inventory(out)
    if not out.is_dir() or (not inventory.exists and len(os.listdir(out)) < commit.entries):
        return [ANY_FILE]
    if not inventory.exists:
        try:
            inventory.files = listed = _listed(run, name, out)
        except HpcdlError:
            return [MANIFEST]
        found = {} if checker == "preview" else dict(islice(list_files(out, run.workflow.folder), most))
        if checker != "preview" and len(found) != most:
            lost = {file: listed[file] for file in inventory.damaged()}
            record_files(inventory, found | lost, listed, {}, seconds=0)
    return inventory.damaged(most, suspects)


def accept_as_it_is(run: Run, name: str, commit: Commit) -> list[str]:
    """Lists the output's files anew, for `--keep`. Gives those that were missing or cut short."""
    lost = damaged_files(run, name, commit, "job")
    if lost:
        inventory = Inventory(run.dir.step(name).committed_out(commit))
        record_files(inventory, dict(list_files(inventory.out, run.workflow.folder)), {}, inventory.files, seconds=0)
    return lost


def _listed(run: Run, name: str, out: Path) -> Files:
    return listed_in_manifest(out) if run.workflow.steps[name].kind == "convert" else {}


def describe_damage(files: Sequence[str]) -> str:
    if list(files) == [ANY_FILE]:
        return "was removed, or part of it"
    named = ", ".join(files[:_NAMED]) + (f" and {len(files) - _NAMED:,} more" if len(files) > _NAMED else "")
    return f"has files that are missing or cut short ({named})"


def check_inputs(run: Run, step: Resolved) -> None:
    """In a job, before it starts work: looks at every file of the outputs that the step needs."""
    damaged: dict[str, list[str]] = {}
    for name, out in step.outs.items():
        path = Path(out)
        commit = Commit.read(VersionDir(path.parent).commit)
        if files := damaged_files(run, name, commit, "job") if commit and commit.out == path.name else [ANY_FILE]:
            damaged[name] = files
    if damaged:
        failure = StepFailed("; ".join(f"the output of {name} {describe_damage(damaged[name])}" for name in damaged))
        failure.cause, failure.damaged = "damaged_input", {name: files[:_NAMED] for name, files in damaged.items()}
        raise failure


def note_repair(version: VersionDir, commit: Commit, linked_now: Mapping[str, str]) -> None:
    """Before a job works on a version that has a commit: keeps what the output held, to compare the new files with."""
    inventory = Inventory(version.path / commit.out)
    if inventory.exists and linked_now == commit.linked:
        Repair(commit=commit, files=dict(inventory.files)).write(version.repair)
    else:
        version.repair.unlink(missing_ok=True)
    if inventory.out == version.lasting_out:
        version.commit.unlink()  # or it would vouch for what this attempt leaves unfinished
