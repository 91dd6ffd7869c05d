"""A job's part in repairs: it moves damaged parts away, lists the new files, and compares them with the lost."""

import os
import shutil
from pathlib import Path
from typing import Any

from hpcdl.data.manifest import find_manifest, stored_files
from hpcdl.steps.job import Folders
from hpcdl.steps.kind import Kind
from hpcdl.store.atomic import temporary_beside
from hpcdl.store.inventory import FileRecord, Files, Inventory, is_whole, list_files, totals, with_digests
from hpcdl.store.records import Commit, Repair
from hpcdl.store.run_dir import VersionDir


def move_to_damaged(version: VersionDir, path: Path) -> None:
    """Moves a file or folder of a version to the same place under the version's `damaged`."""
    if path.exists():
        aside = version.damaged / path.relative_to(version.path)
        aside.parent.mkdir(parents=True, exist_ok=True)
        if aside.exists():
            aside.rename(temporary_beside(version.damaged))
        path.rename(aside)


def start_anew_if_damaged(version: VersionDir, *, surely: bool = False) -> None:
    """Clears a damaged output that all attempts add to, and its work, as a command must not resume from it."""
    inventory = Inventory(version.lasting_out)
    if surely or inventory.damaged():
        move_to_damaged(version, version.work)
        move_to_damaged(version, version.lasting_out)
        inventory.replace({})


def undo_repair(version: VersionDir, *, has_items: bool) -> None:
    """Restores the damaged parts and the commit, for `--keep` after a repair that did not finish."""
    repair, out = Repair.require(version.repair), version.lasting_out
    aside = version.damaged / out.name
    if aside.is_dir() and has_items:
        out.mkdir(exist_ok=True)
        for item in aside.iterdir():
            if not (out / item.name).exists():
                item.rename(out / item.name)
    elif aside.is_dir():
        if out.exists():
            out.rename(temporary_beside(out))
        aside.rename(out)
    Inventory(version.path / repair.commit.out).replace(_files_before(repair))
    repair.commit.write(version.commit)


def _files_before(repair: Repair | None) -> Files:
    return {name: FileRecord(*record) for name, record in repair.files.items()} if repair else {}


def listed_in_manifest(out: Path) -> Files:
    """The files that a dataset's manifest lists, with their checksums."""
    manifest = find_manifest(out)
    listed = stored_files(manifest) if manifest else []
    return {file["path"]: FileRecord(file["bytes"], digest=file["xxh3"]) for file in listed}


def record_files(inventory: Inventory, files: Files, listed: Files, known: Files, seconds: float) -> None:
    """Stores the files in the inventory with their digests. Those in `listed` or `known` are not read for that."""
    for name in files.keys() & listed.keys():
        if files[name].size == listed[name].size:
            files[name] = files[name]._replace(digest=listed[name].digest)
    inventory.replace(with_digests(inventory.out, files, known, seconds))


def commit_output(kind: Kind[Any], folders: Folders, out: Path, seconds: float) -> tuple[Commit, str]:
    """Lists a finished output's files, and hashes them for about so many seconds.

    Returns the commit, and after a repair a remark on whether the content is the same.
    """
    inventory, repair = Inventory(out), Repair.read(folders.version.repair)
    names = os.listdir(out)
    # Items were listed as they finished.
    files = dict(inventory.files) if kind.resolved.items is not None else {}
    files.update(list_files(out, kind.folder, set(names) - {name.partition("/")[0] for name in files}))
    before = _files_before(repair)
    record_files(inventory, files, listed_in_manifest(out) if kind.resolved.kind == "convert" else {}, before, seconds)
    if repair and _restore(repair.commit.out, before, inventory):
        Inventory(folders.step.committed_out(repair.commit)).repoint_links(kind.folder)
        return repair.commit, "repaired, with the same content"
    commit = Commit(id=folders.attempt.token, version=folders.version.id, out=out.name, entries=len(names))
    commit.totals = totals(inventory.files)
    inventory.repoint_links(kind.folder)
    return commit, "made again, and not known to be the same as before" if repair else ""


def _restore(folder: str, before: Files, made: Inventory) -> bool:
    """Whether all that was lost has come back with the same content.

    Files that were made in another folder then move into the committed one, to which later steps' files may refer.
    """

    def is_same(name: str) -> bool:
        old, new = before[name], made.files.get(name)
        return new is not None and old.size == new.size and bool(old.digest) and old.digest == new.digest

    def is_untouched(name: str) -> bool:
        return before[name].time != 0 and before[name][:2] == made.files[name][:2]

    committed = Inventory(made.out.with_name(folder))
    if committed.out != made.out:
        lost = sorted(name for name, record in before.items() if not is_whole(committed.out / name, record))
    elif before.keys() == made.files.keys():
        lost = [name for name in before if not is_untouched(name)]
    else:
        return False
    if not all(map(is_same, lost)):
        return False
    for name in lost:
        if not is_whole(path := committed.out / name, before[name]):  # it was made in the other folder
            path.parent.mkdir(parents=True, exist_ok=True)
            (made.out / name).replace(path)
    committed.replace(before | {name: made.files[name] for name in lost})
    if committed.out != made.out:
        shutil.rmtree(made.out, ignore_errors=True)
        made.path.unlink()
    return True
