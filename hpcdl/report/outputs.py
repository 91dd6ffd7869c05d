"""Finds and reads what a step has written, also while it is still writing."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcdl.engine.status import RunView
from hpcdl.store.atomic import read_record
from hpcdl.store.records import TaskRecord


class Outputs:
    """The committed output of a step that is done; else what its jobs under this plan have made so far."""

    def __init__(self, view: RunView, name: str) -> None:
        step, folder = view.steps[name], view.folder.step(name)
        self._task = folder.attempt(step.attempts[-1]).task if step.attempts else None
        self.folders = [folder.out] if step.state == "done" else []
        if step.state != "done" and step.ran and (version := step.ran[-1].version):
            set_aside = folder.attempt(step.ran[-1]).scratch.glob("out-*")  # by a restart within the job
            self.folders = [*folder.version(version).outs(), *set_aside]

    def keys(self) -> dict[str, Any]:
        """Those that the step's last job was given."""
        task = TaskRecord.read(self._task) if self._task else None
        return task.step.spec if task else {}

    def record(self, name: str) -> dict[str, Any]:
        path = self._newest(name)
        return (read_record(path) if path else None) or {}

    def lines(self, name: str) -> list[dict[str, Any]]:
        """Of a JSON Lines file, without one that is cut off."""
        path, lines = self._newest(name), []
        for line in path.read_bytes().splitlines() if path else ():
            with suppress(ValueError):
                lines.append(json.loads(line))
        return lines

    def _newest(self, name: str) -> Path | None:
        found = [folder / name for folder in self.folders if (folder / name).is_file()]
        return max(found, key=lambda path: path.stat().st_mtime_ns, default=None)
