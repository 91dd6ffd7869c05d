"""The folders of items. An item is finished exactly when its folder has been renamed into the output."""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from hpcdl.spec.scalars import as_text
from hpcdl.steps.job import Folders
from hpcdl.steps.repair import set_aside
from hpcdl.store.atomic import link_or_copy, read_record, write_record
from hpcdl.store.hashes import hash_value
from hpcdl.store.inventory import Files, Inventory, list_files
from hpcdl.store.run_dir import VersionDir, items_record_of


@dataclass(frozen=True)
class Item:
    name: str
    values: dict[str, Any]
    fingerprint: str
    """Of its values and its own input files."""

    @property
    def label(self) -> str:
        return ", ".join(f"{key}={as_text(value)}" for key, value in self.values.items())


class ItemFolders:
    def __init__(self, folders: Folders, project: Path, resumable: bool) -> None:
        self.folders, self.project, self.resumable = folders, project, resumable
        self.out = folders.version.lasting_out
        self.out.mkdir(parents=True, exist_ok=True)
        folders.version.work.mkdir(exist_ok=True)
        self._inventory, self._damaged = self._look_at(folders.version)
        for name in self._damaged:
            set_aside(folders.version, self.out / name)
        self._inventory.forget(lambda file: _item_of(file) in self._damaged)
        self._given_up = folders.version.work / f"failed-since-{folders.first_number}"

    def register(
        self, values: Sequence[dict[str, Any]], keys: Sequence[str], files: Sequence[Mapping[str, str] | None]
    ) -> list[Item]:
        """Gives new items the next numbers. A number is never given again, even after its item is dropped."""
        numbers = (read_record(self.folders.step.item_numbers) or {}).get("numbers", {})
        known = len(numbers)
        items = [
            Item(f"{numbers.setdefault(key, len(numbers)):04}", own_values, hash_value([key, own]) if own else key)
            for own_values, key, own in zip(values, keys, files, strict=True)
        ]
        if len(numbers) > known:
            write_record(self.folders.step.item_numbers, {"numbers": numbers})
        listed = {item.name: {"values": item.values, "fingerprint": item.fingerprint} for item in items}
        write_record(self.folders.version.items, {"items": listed, "lists_files": True})
        return items

    def unfinished(self, items: Sequence[Item]) -> list[Item]:
        """First takes over the items that other versions of this lineage have finished, and that are whole."""
        finished = set(os.listdir(self.out))
        for sibling in self.folders.siblings:
            theirs = (read_record(sibling.items) or {}).get("items", {})
            usable = set(os.listdir(sibling.lasting_out)) - finished if sibling.lasting_out.is_dir() else set()
            if not usable:
                continue
            inventory, damaged = self._look_at(sibling)
            files: dict[str, Files] = {}
            for file, record in inventory.files.items():
                files.setdefault(_item_of(file), {})[file] = record
            self._damaged |= damaged
            usable -= damaged
            for item in items:
                if item.name in usable and theirs.get(item.name, {}).get("fingerprint") == item.fingerprint:
                    copy = self._folder(item, 0)
                    shutil.copytree(sibling.lasting_out / item.name, copy, symlinks=True, copy_function=link_or_copy)
                    self._inventory.add(files[item.name])
                    copy.rename(self.out / item.name)
                    finished.add(item.name)
        return [item for item in items if item.name not in finished]

    def start(self, item: Item, number: int) -> Path:
        """Where this try writes: an empty folder, unless the command is resumable."""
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
                    set_aside(version, version.work / tail)
        for begun in (sibling.work / tail for sibling in self.folders.siblings):
            if not folder.exists() and begun.is_dir() and not begun.is_symlink():
                begun.rename(folder)
        folder.mkdir(exist_ok=True)
        return folder

    def keep(self, item: Item, folder: Path) -> None:
        if not folder.exists():
            folder.mkdir()
        self._inventory.add(dict(list_files(folder.parent, self.project, [item.name])))
        folder.rename(self.out / item.name)
        # The command may have written the path of its folder into its files.
        folder.symlink_to(f"../../{self.out.name}/{item.name}")

    def _look_at(self, version: VersionDir) -> tuple[Inventory, set[str]]:
        """The files of a version's items, and the items that lack some or are not in the list."""
        inventory, record = Inventory(version.lasting_out), read_record(version.items)
        unlisted = set(os.listdir(inventory.out)) - set(map(_item_of, inventory.files))
        if record and "lists_files" not in record:  # an earlier release ran them
            inventory.files.update(list_files(inventory.out, self.project, unlisted))
            unlisted.clear()
        # What is not named by a number was put there by the user.
        return inventory, {*filter(str.isdecimal, unlisted), *map(_item_of, inventory.damaged())}

    def give_up(self, item: Item) -> None:
        """An allowed failure is not tried again by the jobs that follow this one, only by a new `run`."""
        self._given_up.mkdir(exist_ok=True)
        (self._given_up / item.name).touch()

    def given_up(self) -> set[str]:
        return set(os.listdir(self._given_up)) if self._given_up.exists() else set()

    def _folder(self, item: Item, number: int) -> Path:
        return self.folders.version.work / f"{self.folders.number}.{number}" / item.name


def _item_of(file: str) -> str:
    return file.partition("/")[0]


def values_of_item(file: Path) -> Mapping[str, Any] | None:
    """The values of the item that wrote the file, if one did."""
    found = items_record_of(file)
    return _listed_items(found[0]).get(found[1], {}).get("values") if found else None


@cache
def _listed_items(record: Path) -> dict[str, Any]:
    return dict((read_record(record) or {}).get("items", {}))
