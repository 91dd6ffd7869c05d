"""A job's part in keeping outputs whole: it sets damaged parts aside, lists what it has made, and compares the two."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hpcdl.data.manifest import find_manifest, stored_files
from hpcdl.steps.job import Folders
from hpcdl.steps.kind import Kind
from hpcdl.store.inventory import FileRecord, Files, Inventory, is_whole, list_files, with_digests
from hpcdl.store.records import Commit, Repair

PartOf = Callable[[str], str]
"""From a file of an output, the file or folder that is made again with it. Empty for the whole output."""


def set_damage_aside(folders: Folders, part_of: PartOf = lambda file: "") -> set[str]:
    """For a step whose attempts all add to one folder. What is left of each part moves to the attempt's folder."""
    inventory = Inventory(folders.version.lasting_out)
    parts = set(map(part_of, inventory.damaged()))
    for part in parts:
        move_aside(inventory.out / part, folders)
    if parts:
        inventory.forget(lambda file: part_of(file) in parts)
    return parts


def move_aside(path: Path, folders: Folders) -> None:
    if path.exists():
        aside = folders.attempt.damaged / path.relative_to(folders.step.path / "versions")
        aside.parent.mkdir(parents=True, exist_ok=True)
        path.rename(aside)


def listed_in_manifest(out: Path) -> Files:
    """What the manifest of a conversion's output lists."""
    manifest = find_manifest(out)
    listed = stored_files(manifest) if manifest else []
    return {file["path"]: FileRecord(file["bytes"], digest=file["xxh3"]) for file in listed}


def record_files(inventory: Inventory, files: Files, listed: Files, known: Files, seconds: float) -> None:
    """Stores the files with their digests. Those in `listed` or `known` are not read for that."""
    for name in files.keys() & listed.keys():
        if files[name].size == listed[name].size:
            files[name] = files[name]._replace(digest=listed[name].digest)
    inventory.replace(with_digests(inventory.out, files, known, seconds))


def commit_output(kind: Kind[Any], folders: Folders, out: Path, seconds: float) -> tuple[Commit, str]:
    """Lists a finished output's files, hashing them for about so many seconds. The text tells of a repair."""
    inventory, repair = Inventory(out), Repair.read(folders.version.repair)
    names = os.listdir(out)
    # Items were listed as they finished, unless an earlier release ran them.
    files = dict(inventory.files) if kind.resolved.items is not None else {}
    files.update(list_files(out, kind.folder, set(names) - {name.partition("/")[0] for name in files}))
    before = {name: FileRecord(*record) for name, record in repair.files.items()} if repair else {}
    record_files(inventory, files, listed_in_manifest(out) if kind.resolved.kind == "convert" else {}, before, seconds)
    if repair and _restore(repair.commit.out, before, inventory):
        return repair.commit, "repaired, with the same content"
    commit = Commit(id=folders.attempt.token, version=folders.version.id, out=out.name, entries=len(names))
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
        if not is_whole(path := committed.out / name, before[name]):  # made elsewhere, and not behind a link
            path.parent.mkdir(parents=True, exist_ok=True)
            (made.out / name).replace(path)
    committed.replace(before | {name: made.files[name] for name in lost})
    if committed.out != made.out:
        shutil.rmtree(made.out, ignore_errors=True)
        made.path.unlink()
    return True
