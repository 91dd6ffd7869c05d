"""Finds and reads what a step has written, also while it is still writing."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcdl.engine.status import RunView
from hpcdl.store.atomic import read_record
from hpcdl.store.json_files import read_json, read_lines
from hpcdl.store.records import TaskRecord


class StepOutputs:
    """The committed output of a step that is done, or else what its jobs under this plan have made so far."""

    def __init__(self, view: RunView, name: str) -> None:
        step, folder = view.steps[name], view.folder.step(name)
        self._task = folder.attempt(step.attempts[-1]).task if step.attempts else None
        self.folders = [folder.out] if step.state == "done" else []
        self._items: Path | None = None
        if step.state != "done" and step.ran and (version := step.ran[-1].version):
            self.folders = [*folder.version(version).outs(), *folder.attempt(step.ran[-1]).earlier_outs()]
            self._items = folder.version(version).items

    def spec(self) -> dict[str, Any]:
        """The keys of the step, as its last job was given them."""
        task = TaskRecord.read(self._task) if self._task else None
        return task.step.spec if task else {}

    def record(self, name: str) -> dict[str, Any]:
        """The record that hpcdl wrote under this name. Empty if there is none."""
        path = self._newest(name)
        return (read_record(path) if path else None) or {}

    def value(self, name: str) -> Any:
        """The value in a JSON file that a command wrote. None if the file is missing or incomplete."""
        with suppress(ValueError):
            return read_json(path) if (path := self._newest(name)) else None
        return None

    def planned_items(self) -> dict[str, dict[str, Any]]:
        """The values of all the items of an unfinished step, by name."""
        items = (read_record(self._items) if self._items else None) or {}
        return {name: item["values"] for name, item in items.get("items", {}).items()}

    def items_with(self, name: str, among: int) -> list[str]:
        """The names of the items that have this file, `among` so many of the first finished ones."""
        found = {item for folder in self.folders if folder.is_dir() for item in os.listdir(folder) if item.isdecimal()}
        return [item for item in sorted(found, key=int)[:among] if self.has(f"{item}/{name}")]

    def has(self, name: str) -> bool:
        return self._newest(name) is not None

    def lines(self, name: str) -> list[dict[str, Any]]:
        """The objects in a JSON Lines file, without a line that is cut off."""
        return list(read_lines(path).values()) if (path := self._newest(name)) else []

    def _newest(self, name: str) -> Path | None:
        found = [folder / name for folder in self.folders if (folder / name).is_file()]
        return max(found, key=lambda path: path.stat().st_mtime_ns, default=None)
