"""Watches the files of a running command: its scripts for edits, and its folder for saved work."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcdl.steps.job import Job
from hpcdl.steps.kind import Kind
from hpcdl.store.hashes import hash_file


class ScriptWatch:
    """Notices an edit of a step's scripts. They are run in place, and a job may start its command many times."""

    def __init__(self, kind: Kind[Any]) -> None:
        self._paths = {name: kind.path(name) for name in kind.scripts()}
        self._seen = {name: (_stamp(path), hash_file(path)) for name, path in self._paths.items()}

    def changed(self) -> str | None:
        """The name of a script whose content has changed, if there is one."""
        for name, (stamp, digest) in self._seen.items():
            if (now := _stamp(path := self._paths[name])) != stamp:
                if not path.is_file() or hash_file(path) != digest:
                    return name
                self._seen[name] = (now, digest)
        return None


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(FileNotFoundError):
        stat = os.stat(path)
        return stat.st_size, stat.st_ctime_ns
    return None


class SavedWork:
    """Counts changes in a resumable command's folder as saved work, in `job.saved`."""

    _PERIOD = 30.0
    _FILES_PER_SECOND = 20

    def __init__(self, folder: Path, job: Job, resumable: bool, *, once: bool = False) -> None:
        """With `once`, watching ends at the first change, for a folder that is too large to walk again and again."""
        self.folder, self.job, self.watching, self.once = folder, job, resumable, once
        self.before = self._contents()
        self.due = time.monotonic() + self._PERIOD

    def look_now_and_then(self) -> None:
        if time.monotonic() >= self.due:
            self.look()
            self.due = time.monotonic() + max(self._PERIOD, len(self.before) / self._FILES_PER_SECOND)

    def look(self) -> None:
        if (contents := self._contents()) - self.before:
            self.job.saved += 1
            self.before, self.watching = contents, not self.once

    def _contents(self) -> set[tuple[str, int, int]]:
        found = set()
        for folder, _, files in os.walk(self.folder) if self.watching else ():
            for path in (os.path.join(folder, file) for file in files):
                try:
                    stat = os.lstat(path)
                except FileNotFoundError:
                    continue
                found.add((path, stat.st_size, stat.st_mtime_ns))
        return found
