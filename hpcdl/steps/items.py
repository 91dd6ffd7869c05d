"""The folders of a step's items. An item is finished exactly when its folder has been renamed into the output.

A version takes finished items from the others of its lineage by hard links. A large output to which it only adds
items is instead renamed as a whole when the step has succeeded, and a symbolic link takes its place.
"""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hpcdl.faults import fault_point
from hpcdl.spec.foreach import describe_item
from hpcdl.steps.job import Folders
from hpcdl.steps.repair import move_to_damaged
from hpcdl.store.atomic import link_or_copy, point_link, read_record, write_record
from hpcdl.store.hashes import hash_value
from hpcdl.store.inventory import Files, Inventory, list_files
from hpcdl.store.records import Commit, Repair
from hpcdl.store.run_dir import StepDir, VersionDir, items_record_of

_FILES_TO_LINK = 200
"""An earlier output with at most so many files is linked and not moved, so it stays usable without a job."""


@dataclass(frozen=True)
class Item:
    name: str
    values: dict[str, Any]
    fingerprint: str
    """A hash of the item's values and of the input files that only it reads."""

    @property
    def label(self) -> str:
        return describe_item(self.values)


def extent_of_items(items: Sequence[str], allow_failures: int | str) -> dict[str, str]:
    """The extent of a step with items. `items` are their values as text."""
    return {
        "the number of items": str(len(items)),
        "the set of items": hash_value(sorted(items)),
        "allow_failures": str(allow_failures),
    }


def names_of_items(step: StepDir, keys: Sequence[str], *, store: bool = False) -> list[str]:
    """The folder names of the items with these keys.

    New items get the next numbers. A stored number is never given again, even after its item is dropped.
    """
    numbers = (read_record(step.item_numbers) or {}).get("numbers", {})
    known = len(numbers)
    names = [f"{numbers.setdefault(key, len(numbers)):04}" for key in keys]
    if store and len(numbers) > known:
        write_record(step.item_numbers, {"numbers": numbers})
    return names


class ItemFolders:
    """The folders in which one version's items run and are kept."""

    def __init__(self, folders: Folders, project: Path, resumable: bool) -> None:
        self.folders, self.project, self.resumable = folders, project, resumable
        self.out = folders.version.lasting_out
        self._added = folders.version.work / "added"
        """Holds the version's own items while an earlier output is moved into the place of their folder."""
        self._earlier: tuple[VersionDir, Files] | None = None
        _take_back(folders.version)
        self.out.mkdir(parents=True, exist_ok=True)
        folders.version.work.mkdir(exist_ok=True)
        self._finish_move()
        self._inventory, self._damaged = self._look_at(folders.version)
        for name in self._damaged:
            move_to_damaged(folders.version, self.out / name)
        self._inventory.forget(lambda file: _item_of(file) in self._damaged)
        self._given_up = folders.version.work / f"failed-since-{folders.first_number}"

    def register(
        self, values: Sequence[dict[str, Any]], keys: Sequence[str], files: Sequence[Mapping[str, str] | None]
    ) -> list[Item]:
        """Names the items, and records them in the version's items.json."""
        names = names_of_items(self.folders.step, keys, store=True)
        items = [
            Item(name, own_values, hash_value([key, own]) if own else key)
            for name, own_values, key, own in zip(names, values, keys, files, strict=True)
        ]
        listed = {item.name: {"values": item.values, "fingerprint": item.fingerprint} for item in items}
        write_record(self.folders.version.items, {"items": listed, "lists_files": True})
        return items

    def unfinished(self, items: Sequence[Item]) -> list[Item]:
        """The items that have yet to run, after taking over the undamaged ones from the lineage's other versions."""
        finished, wanted = set(os.listdir(self.out)), {item.name: item for item in items}
        held = {each: set(os.listdir(each.lasting_out)) for each in self.folders.siblings if _has_own_out(each)}
        for sibling in sorted(held, key=lambda each: -len(held[each])):
            theirs = (read_record(sibling.items) or {}).get("items", {})
            usable = {name for name in held[sibling] - finished if name in wanted and name in theirs}
            if not (usable := {name for name in usable if theirs[name]["fingerprint"] == wanted[name].fingerprint}):
                continue
            inventory, damaged = self._look_at(sibling)
            self._damaged |= damaged
            usable -= damaged
            finished |= usable
            if usable == held[sibling] and not self._earlier and len(inventory.files) > _FILES_TO_LINK:
                self._earlier = sibling, {file: of for file, of in inventory.files.items() if _item_of(file) in usable}
            else:
                self._link(inventory, [wanted[name] for name in sorted(usable)])
        return [item for item in items if item.name not in finished]

    def complete(self) -> Path:
        """Completes and returns the output of a step that has succeeded. Until then no earlier output is changed."""
        if self._earlier:
            earlier, files = self._earlier
            self._inventory.add(files)
            if earlier.commit.exists():
                earlier.commit.replace(earlier.former_commit)
            self.out.rename(self._added)
            fault_point("items.moving")
            earlier.lasting_out.rename(self.out)
            fault_point("items.moved")
            self._finish_move()
        return self.out

    def write_results(self, results: Mapping[str, Any]) -> None:
        """Writes the results.json of the whole step, beside its items."""
        write_record(self.out / "results.json", results)
        self._inventory.add(dict(list_files(self.out, self.project, ["results.json"])))

    def _finish_move(self) -> None:
        """Completes the move of an earlier output into this version, also after a kill.

        The earlier `out` becomes a link to this one, as files and links may mention it.
        """
        if self._added.exists():
            uncommitted = [each for each in self.folders.siblings if each.items.exists() and not each.commit.exists()]
            for sibling in [sibling for sibling in uncommitted if not sibling.lasting_out.exists()]:
                point_link(sibling.lasting_out, self.out)
            for name in os.listdir(self._added):
                (self._added / name).rename(self.out / name)
            self._added.rmdir()

    def _link(self, theirs: Inventory, items: Sequence[Item]) -> None:
        files: dict[str, Files] = {}
        for file, record in theirs.files.items():
            files.setdefault(_item_of(file), {})[file] = record
        for item in items:
            copy = self._folder(item, 0)
            shutil.copytree(theirs.out / item.name, copy, symlinks=True, copy_function=link_or_copy)
            self._inventory.add(files[item.name])
            copy.rename(self.out / item.name)

    def start(self, item: Item, number: int) -> Path:
        """The folder that this try of an item writes to. It is empty, unless the command is resumable."""
        if not self.resumable:
            folder = self._folder(item, number)
            folder.mkdir(parents=True)
            return folder
        tail = Path(item.fingerprint, item.name)
        folder = self.folders.version.work / tail
        if folder.is_symlink():
            folder.unlink()
        folder.parent.mkdir(exist_ok=True)
        if item.name in self._damaged:  # in a run that was copied with `cp -rL`, links to it have become folders
            self._damaged.remove(item.name)
            for version in (self.folders.version, *self.folders.siblings):
                if not (version.work / tail).is_symlink():
                    move_to_damaged(version, version.work / tail)
        for begun in (sibling.work / tail for sibling in self.folders.siblings):
            if not folder.exists() and begun.is_dir() and not begun.is_symlink():
                begun.rename(folder)
        folder.mkdir(exist_ok=True)
        return folder

    def keep(self, item: Item, folder: Path) -> None:
        """Marks an item as finished, by listing its files and renaming its folder into the output."""
        if not folder.exists():
            folder.mkdir()
        self._inventory.add(dict(list_files(folder.parent, self.project, [item.name])))
        folder.rename(self.out / item.name)
        # The command may have written the path of its folder into its files.
        folder.symlink_to(f"../../{self.out.name}/{item.name}")

    def _look_at(self, version: VersionDir) -> tuple[Inventory, set[str]]:
        """The inventory of a version's items, and the names of the items that lack files or are not in it."""
        inventory, record = Inventory(version.lasting_out), read_record(version.items)
        unlisted = set(os.listdir(inventory.out)) - set(map(_item_of, inventory.files))
        if record and "lists_files" not in record:  # an earlier release ran them
            inventory.files.update(list_files(inventory.out, self.project, unlisted))
            unlisted.clear()
        # What is not named by a number was put there by the user.
        return inventory, {*filter(str.isdecimal, unlisted), *map(_item_of, inventory.damaged())}

    def give_up(self, item: Item) -> None:
        """Records an allowed failure. The jobs that follow this one skip the item, and a new `run` tries it again."""
        self._given_up.mkdir(exist_ok=True)
        (self._given_up / item.name).touch()

    def given_up(self) -> set[str]:
        return set(os.listdir(self._given_up)) if self._given_up.exists() else set()

    def _folder(self, item: Item, number: int) -> Path:
        return self.folders.version.work / f"{self.folders.number}.{number}" / item.name


def _has_own_out(version: VersionDir) -> bool:
    return version.lasting_out.is_dir() and not version.lasting_out.is_symlink()


def _take_back(version: VersionDir) -> None:
    """Reopens a version whose items were moved to a later one. It gets its old commit if it gets its old files."""
    if commit := Commit.read(version.former_commit):
        files = Inventory(version.lasting_out).files
        if commit.totals and len(files) >= commit.totals[0]:
            Repair(commit=commit, files=dict(files)).write(version.repair)
        version.former_commit.unlink()
    if version.lasting_out.is_symlink():
        version.lasting_out.unlink()


def _item_of(file: str) -> str:
    return file.partition("/")[0]


def values_of_item(file: Path) -> Mapping[str, Any] | None:
    """The values of the item that wrote the file, if one did."""
    found = items_record_of(file)
    return _listed_items(found[0]).get(found[1], {}).get("values") if found else None


@cache
def _listed_items(record: Path) -> dict[str, Any]:
    return dict((read_record(record) or {}).get("items", {}))
