"""The work folder, which caches finished shards and small results, each under a key of all that it depends on."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hpcdl.data.convert.recipe import digest
from hpcdl.errors import HpcdlError
from hpcdl.store.atomic import link_or_copy, read_record, write_record


class WorkFolder:
    """A conversion's own work folder, and those of earlier conversions, which it only reads."""

    def __init__(self, folder: Path, earlier: Sequence[Path]) -> None:
        self._folder = folder.absolute()
        self._all = list(dict.fromkeys([self._folder, *(each.absolute() for each in earlier)]))
        self._shards: dict[str, tuple[Path, dict[str, Any]]] = {}

    def cached_results(self, kind: str) -> dict[str, Any]:
        """All cached results of one kind, by their keys."""
        return {key: value for _, record in self._records(kind) for key, value in record.get("found", {}).items()}

    def cache_results(self, kind: str, found: dict[str, Any]) -> None:
        if found:
            write_record(self._own(kind) / f"{digest(sorted(found))}.json", {"found": found}, durable=False)

    def finished_runs(self, design: str) -> dict[str, list[list[str]]]:
        """The keys of the pieces in each finished shard, by the first of them. `adopt` then gives these shards."""
        for leftover in self._own(design).glob(".*.tmp"):
            leftover.unlink(missing_ok=True)
        runs: dict[str, list[list[str]]] = {}
        self._shards = {}
        for path, record in self._records(design):
            if path.stem not in self._shards and _is_unchanged(path.parent, record):
                self._shards[path.stem] = (path.parent, record)
                keys = [piece["key"] for piece in record["pieces"]]
                runs.setdefault(keys[0], []).append(keys)
        return runs

    def stem(self, design: str, keys: list[str]) -> Path:
        return self._folder / design / digest(keys)

    def adopt(self, stem: Path) -> dict[str, Any] | None:
        """The record of a finished shard, after linking it into this work folder."""
        if stem.name not in self._shards:
            return None
        folder, record = self._shards[stem.name]
        if folder != stem.parent:
            try:
                for name in record["files"]:
                    (stem.parent / name).unlink(missing_ok=True)
                    link_or_copy(folder / name, stem.parent / name)
            except FileNotFoundError:
                return None
            write_record(stem.with_suffix(".json"), record, durable=False)
        return record

    def _own(self, kind: str) -> Path:
        (self._folder / kind).mkdir(parents=True, exist_ok=True)
        return self._folder / kind

    def _records(self, kind: str) -> Iterator[tuple[Path, dict[str, Any]]]:
        for folder in self._all:
            for path in sorted((folder / kind).glob("[!.]*.json")):
                try:
                    if record := read_record(path):
                        yield path, record
                except (HpcdlError, OSError):
                    continue


def _is_unchanged(folder: Path, record: dict[str, Any]) -> bool:
    """Whether a shard's files are as they were written. They are linked into a dataset, where they may be changed."""
    try:
        found = {name: os.stat(folder / name) for name in record["files"]}
    except OSError:
        return False
    return all([status.st_size, status.st_mtime_ns] == record["files"][name] for name, status in found.items())
