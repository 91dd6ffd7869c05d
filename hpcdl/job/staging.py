"""Brings a step's data to the nodes, and takes it away again."""

import logging
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from hpcdl.cluster.mpi import has_mpi4py
from hpcdl.cluster.providers.local import virtual_node_folder
from hpcdl.cluster.tiers import filled_by_scheduler, staged_path
from hpcdl.data.staging.nodes import DOES_NOT_FIT, SHARED_OUT
from hpcdl.errors import HpcdlError
from hpcdl.job.launcher import Launcher
from hpcdl.job.slots import Slot
from hpcdl.steps.commands import Command, Exit
from hpcdl.steps.job import StepFailed
from hpcdl.store.hashes import hash_value
from hpcdl.store.records import TaskRecord

log = logging.getLogger(__name__)
_REMOVAL_TIME = 120.0


class TierTooSmall(StepFailed):
    pass


class Interrupted(StepFailed):
    def __init__(self, exit: Exit) -> None:
        super().__init__(exit.describe("staging"))
        self.exit = exit


@dataclass(frozen=True)
class DataStaging:
    """A step's data, which is staged again whenever the nodes change."""

    launcher: Launcher
    task: TaskRecord
    owner: str
    source: Path
    whole: bool
    optional: bool
    """Whether the data may be read from the shared file system if it does not fit."""
    taken: int = 0
    """The bytes of the tier that staged software takes."""

    def stage(self) -> None:
        launcher = self.launcher
        if tier := self.task.tier:
            if not self.task.here and launcher.site.storage[tier].kind == "folder":
                launcher.leftovers.append(str(tier_folder(launcher, tier, self.owner)))
            try:
                return stage_to_tier(launcher, self.source, tier, self.owner, self.whole, self.taken)
            except TierTooSmall as problem:
                if not self.optional:
                    raise
                log.warning("%s; reading from the shared file system instead", problem)
        launcher.data, launcher.data_is_shared_out = dict.fromkeys(launcher.resources.nodes, str(self.source)), False


def tier_folder(launcher: Launcher, tier: str, owner: str) -> Path:
    """The folder on a tier that holds all the copies that `owner` makes."""
    if launcher.site.storage[tier].path is None and launcher.site.is_local:
        return virtual_node_folder(os.environ)
    return staged_path(launcher.site, tier, owner, os.environ)


def stage_to_tier(launcher: Launcher, source: Path, tier: str, owner: str, whole: bool, taken: int = 0) -> None:
    storage, folder = launcher.site.storage[tier], tier_folder(launcher, tier, owner)
    if filled_by_scheduler(storage):
        launcher.data = dict.fromkeys(launcher.resources.nodes, str(folder))
        return
    copy = hash_value(str(source))[:12]
    own_folders = launcher.site.is_local and storage.scope == "node"
    launcher.data = {
        node: str(folder / node / copy if own_folders else folder / copy) for node in launcher.resources.nodes
    }
    options = ["--whole"] if whole or storage.scope == "shared" else []
    options += ["--capacity", str(storage.capacity - taken)] if storage.capacity else []
    nodes = launcher.resources.nodes[:1] if storage.scope == "shared" else launcher.resources.nodes
    summary = copy_to_nodes(launcher, source, Slot(0, [(node, 1, None) for node in nodes]), options)
    launcher.data_is_shared_out = SHARED_OUT in summary
    log.info("%s", summary)


def copy_to_nodes(launcher: Launcher, source: Path, slot: Slot, options: list[str]) -> str:
    """Copies a folder to each node's `launcher.data`. Returns the summary that staging printed."""
    return run_staging(launcher, [sys.executable, "-P", "-m", "hpcdl.data.staging", str(source), *options], slot)


def run_staging(launcher: Launcher, argv: list[str], slot: Slot) -> str:
    """Runs a program that behaves as `hpcdl.data.staging` does, once on each node of the slot."""
    output = launcher.scratch / "staging.log"
    defaults = {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"} if launcher.site.is_local else {}
    if len(slot.bindings) == 1 or not has_mpi4py():  # each node then reads its whole copy by itself
        exit = launcher.run_plain(Command(argv, str(output), {"WORLD_SIZE": "1"}), slot)
    else:
        exit = launcher.run_ranks(Command(argv, str(output), {}, defaults), slot)
    if exit.code == DOES_NOT_FIT:
        raise TierTooSmall(exit.tail.rpartition("\n")[2], final=True)
    if not exit.ok:
        raise Interrupted(exit) if exit.is_accident else StepFailed.of(exit, "staging", ours=False)
    return output.read_text(errors="replace").strip().rpartition("\n")[2].removeprefix("[0] ")


def remove_leftovers(launcher: Launcher) -> None:
    if launcher.leftovers:
        remove_folders(launcher, launcher.leftovers, launcher.one_per_node())


def remove_folders(launcher: Launcher, folders: list[str], slot: Slot) -> None:
    """Removes folders from nodes. A failure only warns, as the job has yet to write its result."""
    if all(launcher.is_here(node) for node, _, _ in slot.bindings):
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        return
    command = Command(["rm", "-rf", "--", *folders], str(launcher.scratch / "removal.log"), timeout=_REMOVAL_TIME)
    try:
        exit = launcher.run_plain(command, slot)
    except (HpcdlError, OSError) as error:
        log.warning("could not remove the job's folders from its nodes: %s", error)
        return
    if not exit.ok and not launcher.stop_signal.ending.is_set():
        log.warning("%s", exit.describe("removing the job's folders from its nodes"))
