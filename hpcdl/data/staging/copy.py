"""One node's copy of a folder. A file gets its name only after it has been verified, and the manifest comes last."""

import contextlib
import os
import shutil
import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from hpcdl.data.manifest import MANIFEST, STAGED
from hpcdl.data.staging.listing import ListedFile, Listing
from hpcdl.errors import HpcdlError
from hpcdl.faults import fault_point
from hpcdl.store.atomic import read_record, write_record
from hpcdl.store.hashes import checksum

_UNFINISHED = ".hpcdl-unfinished-"
_SECONDS_BETWEEN_RECORDS = 10
_CHECKING_THREADS = 4


class NodeCopy:
    """The destination folder on this node, with the record of what it already holds."""

    def __init__(self, source: Path, folder: Path, listing: Listing) -> None:
        self._source, self.folder, self._listing = source, folder, listing
        here, there = folder.resolve(), source.resolve()
        if here.is_relative_to(there) or there.is_relative_to(here):
            raise HpcdlError(f"{source} cannot be staged to {folder}: one lies inside the other")
        folder.mkdir(parents=True, exist_ok=True)
        for leftover in folder.glob(f"{_UNFINISHED}*"):
            leftover.unlink(missing_ok=True)
        self._record: dict[str, Any] = _read_or_none(folder / STAGED) or {"files": {}, "part": None}
        if not (folder / STAGED).exists():
            ours = {Path(name).parts[0] for name in (*listing.folders, *(file.path for file in listing.files))}
            if others := sorted(name for name in set(os.listdir(folder)) - ours - {MANIFEST} if name[0] != "."):
                raise HpcdlError(f"{folder} holds other files, such as {others[0]}; stage into a new or empty folder")
        self._recorded = time.monotonic()

    def room(self, sharers: int) -> int:
        """The bytes that this copy may take: its share of the free space, and what an earlier copy takes.

        `sharers` is how many ranks write to this file system.
        """
        paths = (self.folder / name for name in self._record["files"])
        return shutil.disk_usage(self.folder).free // sharers + sum(p.stat().st_size for p in paths if p.is_file())

    def prepare(self, wanted: list[ListedFile], part: dict[str, Any] | None) -> set[str]:
        """Removes what is stale or damaged, and returns the files that have to be copied."""
        with ThreadPoolExecutor(_CHECKING_THREADS) as threads:
            good = {file.path for file, ok in zip(wanted, threads.map(self._is_good, wanted), strict=True) if ok}
        needed = {file.path for file in wanted} - good
        stale = (self._record["files"].keys() | needed) - good
        manifest = self._listing.manifest
        if manifest and (stale or part != self._record["part"] or _read_or_none(self.folder / MANIFEST) != manifest):
            (self.folder / MANIFEST).unlink(missing_ok=True)
        elif self._record.get("dataset") and not manifest:
            stale.add(MANIFEST)
        for name in stale:
            self._remove(self.folder / name)
        for name in self._listing.folders:
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        files = {file.path: self._record["files"].get(file.path) if file.path in good else None for file in wanted}
        self._record = {"source": str(self._source), "dataset": bool(manifest), "part": part, "files": files}
        self._save()
        return needed

    def receive(self, files: list[ListedFile], needed: set[str]) -> Generator[None, memoryview, None]:
        """A coroutine: send it the bytes of all these files, end to end, in pieces of any size."""
        data = memoryview(b"")
        temporary = self.folder / f"{_UNFINISHED}{os.urandom(6).hex()}"
        try:
            for file in files:
                digest, left = xxhash.xxh3_64(), file.size
                with open(temporary, "wb") if file.path in needed else contextlib.nullcontext() as output:
                    while left:
                        data = data or (yield)
                        piece, data = data[:left], data[left:]
                        left -= len(piece)
                        if output:
                            digest.update(piece)
                            output.write(piece)
                            fault_point("stage.write", path=file.path, folder=self.folder.name)
                if output:
                    self._accept(file, temporary, digest.hexdigest())
            while True:
                yield
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror}, while writing {self.folder / file.path}") from None
        finally:
            temporary.unlink(missing_ok=True)

    def finish(self) -> None:
        self._save()
        if self._listing.manifest and not (self.folder / MANIFEST).exists():
            write_record(self.folder / MANIFEST, self._listing.manifest, durable=False)

    def _accept(self, file: ListedFile, temporary: Path, digest: str) -> None:
        if file.checksum not in (None, digest):
            raise HpcdlError(f"{self._source / file.path} is damaged: it does not match its checksum in the manifest")
        if file.mtime_ns is not None:
            os.chmod(temporary, file.mode)
            os.utime(temporary, ns=(file.mtime_ns, file.mtime_ns))
        # No fsync: whatever a crash loses fails its checksum next time.
        os.replace(temporary, self.folder / file.path)
        self._record["files"][file.path] = [file.mtime_ns, file.inode, digest]
        if time.monotonic() > self._recorded + _SECONDS_BETWEEN_RECORDS:
            self._save()

    def _is_good(self, file: ListedFile) -> bool:
        path, known = self.folder / file.path, self._record["files"].get(file.path)
        expected = file.checksum or (known[2] if known and known[:2] == [file.mtime_ns, file.inode] else None)
        try:
            return bool(expected) and path.stat().st_size == file.size and checksum(path) == expected
        except OSError:
            return False

    def _remove(self, path: Path) -> None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            path.unlink()
            for parent in path.relative_to(self.folder).parents[:-1]:
                with contextlib.suppress(OSError):
                    (self.folder / parent).rmdir()

    def _save(self) -> None:
        write_record(self.folder / STAGED, self._record, durable=False)
        self._recorded = time.monotonic()


def _read_or_none(path: Path) -> dict[str, Any] | None:
    with contextlib.suppress(HpcdlError):
        return read_record(path)
    return None
