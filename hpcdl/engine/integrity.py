"""Checks that a finished output still has all its files."""

import operator
import os
import time
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Literal

from hpcdl.data.manifest import MANIFEST
from hpcdl.engine.run import Run
from hpcdl.errors import HpcdlError
from hpcdl.steps.job import StepFailed
from hpcdl.steps.kind import links_of_rounds
from hpcdl.steps.repair import listed_in_manifest, record_files, start_anew_if_damaged
from hpcdl.store.atomic import temporary_beside
from hpcdl.store.inventory import Files, Inventory, list_files, totals
from hpcdl.store.links import step_linked_to
from hpcdl.store.records import Commit, Repair, Resolved
from hpcdl.store.run_dir import VersionDir

Checker = Literal["preview", "engine", "job"]
"""Who checks an output. A preview writes nothing, and an engine on a login node checks only a sample of the files."""

ANY_FILE = "."
"""Stands for files whose names are not known."""

_LOGIN_NODE_FILES = 5_000
_NAMED = 3


def damaged_files(run: Run, name: str, commit: Commit, checker: Checker, suspects: Sequence[str] = ()) -> list[str]:
    """The missing or cut files of a step's output. An output without a list of its files is listed as it is."""
    return _damaged_of(Inventory(run.dir.step(name).committed_out(commit)), run, name, commit, checker, suspects)


def _damaged_of(
    inventory: Inventory, run: Run, name: str, commit: Commit, checker: Checker, suspects: Sequence[str] = ()
) -> list[str]:
    out, most = inventory.out, None if checker == "job" or run.on_this_machine else _LOGIN_NODE_FILES
    if not out.is_dir():
        return [ANY_FILE]
    if not _is_listed(inventory, commit):
        if len(os.listdir(out)) < commit.entries:
            return [ANY_FILE]
        try:
            inventory.files = listed = _listed(run, name, out)
        except HpcdlError:
            return [MANIFEST]
        found = dict(islice(list_files(out, run.workflow.folder), most))
        if len(found) != most and commit.totals and any(map(operator.lt, totals(found), commit.totals)):
            return [ANY_FILE]
        if len(found) != most and checker != "preview":
            lost = {file: listed[file] for file in inventory.damaged()}
            record_files(inventory, found | lost, listed, {}, seconds=0)
            commit.totals = totals(inventory.files)
            commit.write(VersionDir(out.parent).commit)
    if checker != "preview":
        inventory.repoint_links(run.workflow.folder, quick=checker != "job")
    return inventory.damaged(most, suspects)


def _is_listed(inventory: Inventory, commit: Commit) -> bool:
    return commit.totals is not None and len(inventory.files) >= commit.totals[0]


def accept_as_it_is(run: Run, name: str, commit: Commit) -> list[str]:
    """Lists the output's files anew, for `--keep`. Returns those that were missing or cut short."""
    inventory = Inventory(run.dir.step(name).committed_out(commit))
    if lost := _damaged_of(inventory, run, name, commit, "job"):
        record_files(inventory, dict(list_files(inventory.out, run.workflow.folder)), {}, inventory.files, seconds=0)
        commit.totals = totals(inventory.files)
    return lost


def _listed(run: Run, name: str, out: Path) -> Files:
    return listed_in_manifest(out) if run.workflow.steps[name].kind == "convert" else {}


def describe_damage(files: Sequence[str]) -> str:
    if list(files) == [ANY_FILE]:
        return "was removed, or part of it"
    named = ", ".join(files[:_NAMED]) + (f" and {len(files) - _NAMED:,} more" if len(files) > _NAMED else "")
    return f"has files that are missing or cut short ({named})"


def check_inputs(run: Run, step: Resolved) -> None:
    """Raises StepFailed if a file is damaged in the outputs that a step needs, or in those that they link to."""
    ended = [attempt.ended or 0 for name in step.outs.keys() & run.states for attempt in run.states[name].attempts]
    # What another node has just written may show up late here.
    visible_by = 0 if run.on_this_machine else min(max(ended, default=0), time.time()) + run.site.file_grace
    while (damaged := _damaged_inputs(run, step)) and time.time() < visible_by:
        time.sleep(1)
    if damaged:
        failure = StepFailed("; ".join(f"the output of {name} {describe_damage(damaged[name])}" for name in damaged))
        failure.cause, failure.damaged = "damaged_input", {name: files[:_NAMED] for name, files in damaged.items()}
        raise failure


def _damaged_inputs(run: Run, step: Resolved) -> dict[str, list[str]]:
    damaged: dict[str, list[str]] = {}
    outs = {name: Path(out) for name, out in step.outs.items()}
    for name in (names := list(outs)):
        commit, inventory = Commit.read(VersionDir(outs[name].parent).commit), Inventory(outs[name])
        is_committed = commit and commit.out == outs[name].name
        if files := _damaged_of(inventory, run, name, commit, "job") if commit and is_committed else [ANY_FILE]:
            damaged[name] = files
        for other in set(map(step_linked_to, inventory.links.values())) - {step.name, *outs}:
            if other in run.states and run.is_done(other) and (linked := run.states[other].commit):
                outs[other] = run.dir.step(other).committed_out(linked)
                names.append(other)
    for name, link in links_of_rounds(step):  # or a glob would pass over that round in silence
        if os.path.realpath(link) != os.path.realpath(outs[name]):
            damaged.setdefault(name, [ANY_FILE])
    return damaged


def note_repair(version: VersionDir, commit: Commit, linked_now: Mapping[str, str]) -> None:
    """Records what a committed output held before a job repairs it, to compare the new files with."""
    inventory = Inventory(version.path / commit.out)
    if version.damaged.exists():
        version.damaged.rename(temporary_beside(version.damaged))
    if _is_listed(inventory, commit) and linked_now == commit.linked:
        Repair(commit=commit, files=dict(inventory.files)).write(version.repair)
    else:
        version.repair.unlink(missing_ok=True)
    if inventory.out == version.lasting_out:
        if commit.totals and not _is_listed(inventory, commit):  # nothing tells which parts are whole
            start_anew_if_damaged(version, surely=True)
        version.commit.unlink()  # or it would vouch for what this attempt leaves unfinished
