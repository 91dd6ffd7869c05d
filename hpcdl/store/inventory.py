"""The list of an output's files, with their sizes and hashes. It is kept beside the output's folder."""

import json
import os
import random
import re
import stat
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hpcdl.store.atomic import FORMAT, replacing
from hpcdl.store.hashes import checksum
from hpcdl.store.links import describe_link, repoint
from hpcdl.store.run_dir import VersionDir

_NO_SIZE = -1
_NOT_OUTPUT = re.compile(r"__pycache__|\.nfs[0-9a-f]+|\..*\.[0-9a-f]{12}\.tmp")
_THREADS = 8
_LINKS_TRIED = 50
_FILES_PER_THREAD = 5_000
_ALWAYS_HASHED_FILES, _ALWAYS_HASHED_BYTES = 2_000, 256 << 20


class FileRecord(NamedTuple):
    size: int
    """Negative for a link or an empty folder, of which only the presence counts."""
    time: int = 0
    digest: str = ""
    """The checksum of a file, or the target of a link. Empty if the file was not read."""


Files = dict[str, FileRecord]
"""Files by their paths within the output."""


class Inventory:
    """The list of an output's files. It is stored as JSON Lines, so that each item can append its own."""

    def __init__(self, out: Path) -> None:
        self.out, self.path = out, VersionDir(out.parent).inventory(out.name)
        self.files: Files = {}
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with suppress(ValueError):  # a kill cut it short
                self.files |= {name: FileRecord(*record) for name, record in json.loads(line)["files"].items()}

    def add(self, files: Files) -> None:
        self.files |= files
        with self.path.open("a") as lines:
            lines.write(_line(files))

    def replace(self, files: Files) -> None:
        self.files = files
        with replacing(self.path) as temporary:
            temporary.write_text(_line(files))

    def forget(self, which: Callable[[str], bool]) -> None:
        self.replace({name: record for name, record in self.files.items() if not which(name)})

    def damaged(self, most: int | None = None, suspects: Collection[str] = ()) -> list[str]:
        """The files that are missing or cut short. With `most`, it checks the suspects and so many random others."""
        names = list(self.files)
        if most is not None and len(names) > most:
            names = list({*random.Random().sample(names, most), *(self.files.keys() & suspects)})
        if len(names) <= _FILES_PER_THREAD:
            return sorted(self._damaged_of(names))
        with ThreadPoolExecutor(_THREADS) as threads:  # each look waits for a file server
            found = threads.map(self._damaged_of, (names[first::_THREADS] for first in range(_THREADS)))
            return sorted(name for some in found for name in some)

    @property
    def links(self) -> dict[str, str]:
        return {name: record.digest for name, record in self.files.items() if record.size == _NO_SIZE}

    def repoint_links(self, project: Path, *, quick: bool = False) -> None:
        """Mends absolute links after the run or project has moved. If `quick`, it stops if the first are right."""
        has_moved = False
        for number, (name, target) in enumerate(self.links.items()):
            if quick and number >= _LINKS_TRIED and not has_moved:
                return
            has_moved |= repoint(self.out / name, target, self.out, project)

    def _damaged_of(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not is_whole(f"{self.out}/{name}", self.files[name])]


def _line(files: Files) -> str:
    """One line of the list. It starts with its line break, as the line before it may have been cut short."""
    return "\n" + json.dumps({"format": FORMAT, "files": files}, separators=(",", ":"))


def is_whole(path: str | Path, record: FileRecord) -> bool:
    try:
        return os.lstat(path).st_size >= record.size or os.stat(path).st_size >= record.size
    except (FileNotFoundError, NotADirectoryError):
        return False


def totals(files: Files) -> tuple[int, int]:
    """The number of files, and their bytes."""
    return len(files), sum(max(0, record.size) for record in files.values())


def is_unchanged(path: Path, record: FileRecord) -> bool:
    status = path.stat()
    return (status.st_size, status.st_mtime_ns) == record[:2]


def list_files(out: Path, project: Path, names: Iterable[str] | None = None) -> Iterator[tuple[str, FileRecord]]:
    """The files in an output, or under these `names` in it. Links are not followed."""

    def walk(name: str) -> Iterator[tuple[str, FileRecord]]:
        if _NOT_OUTPUT.fullmatch(name.rpartition("/")[2]):
            return
        with suppress(FileNotFoundError, PermissionError):
            status = os.lstat(path := f"{out}/{name}")
            if stat.S_ISLNK(status.st_mode):
                yield name, FileRecord(_NO_SIZE, digest=describe_link(Path(path), out, project))
            elif stat.S_ISDIR(status.st_mode):
                for inner in os.listdir(path):
                    yield from walk(f"{name}/{inner}")
            elif stat.S_ISREG(status.st_mode):
                yield name, FileRecord(status.st_size, status.st_mtime_ns)

    for name in os.listdir(out) if names is None else names:
        is_empty = True
        for found in walk(name):
            is_empty = False
            yield found
        if is_empty and (out / name).is_dir() and not _NOT_OUTPUT.fullmatch(name):
            yield name, FileRecord(_NO_SIZE, digest="folder")


def with_digests(out: Path, files: Files, known: Mapping[str, FileRecord], seconds: float) -> Files:
    """The files with their checksums. The smallest are read first, and beyond a fixed amount only for `seconds`.

    A file that is as in `known` keeps its digest, and one that had a digest there gets one in any case.
    """
    deadline, files = time.monotonic() + seconds, dict(files)
    todo: list[tuple[str, float]] = []
    total = 0
    for name in sorted((name for name, record in files.items() if not record.digest), key=files.__getitem__):
        before = known.get(name, FileRecord(_NO_SIZE))
        if before.digest and before[:2] == files[name][:2]:
            files[name] = before
            continue
        total += files[name].size
        is_certain = before.digest or (len(todo) < _ALWAYS_HASHED_FILES and total <= _ALWAYS_HASHED_BYTES)
        todo.append((name, float("inf") if is_certain else deadline))

    def read(first: int) -> None:
        for name, until in todo[first::_THREADS]:
            with suppress(OSError):
                files[name] = files[name]._replace(digest=checksum(f"{out}/{name}", until))

    with ThreadPoolExecutor(_THREADS) as threads:
        list(threads.map(read, range(min(_THREADS, len(todo)))))
    return files
