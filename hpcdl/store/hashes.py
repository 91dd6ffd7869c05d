"""Hashes of values and files, and a cache of files' hashes by size and time."""

import json
import math
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from hpcdl.errors import HpcdlError
from hpcdl.store.atomic import read_record, write_record

UNKNOWN = "?"
"""Stands for a hash that was too costly to take here."""

_LARGE_FILE = 1 << 20
_CLOCK_STEP = 2.0
_READERS = 4
_CANONICAL = json.JSONEncoder(sort_keys=True, separators=(",", ":"))


def hash_value(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(canonical(value).encode())


def canonical(value: Any) -> str:
    return _CANONICAL.encode(value)


def hash_file(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 18):
            digest.update(block)
    return digest.hexdigest()


def checksum(path: str | Path, deadline: float = math.inf) -> str:
    """The short hash that manifests and lists of files keep. Empty if `time.monotonic` passes the deadline."""
    digest = xxhash.xxh3_64()
    if time.monotonic() < deadline:
        with open(path, "rb", buffering=0) as file:
            while time.monotonic() < deadline:
                if not (block := file.read(1 << 18)):
                    return digest.hexdigest()
                digest.update(block)
    return ""


def _is_large(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > _LARGE_FILE


class FileHashes:
    """The hashes of input files, cached in the file `cache`. Beyond a `budget` of bytes, large files are UNKNOWN."""

    def __init__(self, cache: Path, budget: int | None = None) -> None:
        self.cache, self.budget = cache, budget
        self.known: dict[str, list[Any]] | None = None
        self.changed = False

    def of(self, path: Path) -> str:
        known = self._load()
        try:
            stat = os.stat(path)
            stamp = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
            if (entry := known.get(str(path))) and entry[:-1] == stamp:
                return str(entry[-1])
            if self.budget is not None and stat.st_size > _LARGE_FILE // 16:
                if stat.st_size > self.budget:
                    return UNKNOWN
                self.budget -= stat.st_size
            digest = hash_file(path)
        except OSError as error:
            raise HpcdlError(f"{path}: {error.strerror}") from None
        # A file written this moment can change again within one step of the file system's clock.
        if stat.st_size > _LARGE_FILE or time.time() - stat.st_ctime > _CLOCK_STEP:
            known[str(path)] = [*stamp, digest]
            self.changed = True
        return digest

    def of_all(self, paths: Sequence[Path]) -> list[str]:
        """The hashes of several files. Large ones are read in parallel, unless there is a budget."""
        if self.budget is not None or len(paths) < 2 or not _is_large(paths[0]):
            return list(map(self.of, paths))
        self._load()
        with ThreadPoolExecutor(_READERS) as readers:
            return list(readers.map(self.of, paths))

    def _load(self) -> dict[str, list[Any]]:
        if self.known is None:
            self.known = (read_record(self.cache) or {}).get("files", {})
        return self.known

    def save(self) -> None:
        if self.changed:
            write_record(self.cache, {"files": self.known})
            self.changed = False
