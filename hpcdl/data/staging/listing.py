"""What there is to copy, and how a dataset that is too large for one node is shared out."""

import heapq
import stat
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hpcdl.data.manifest import MANIFEST, Manifest, find_manifest, stored_files
from hpcdl.data.sources import walk
from hpcdl.errors import HpcdlError


@dataclass(frozen=True)
class ListedFile:
    """A file to copy."""

    path: str
    size: int
    checksum: str | None = None
    """The checksum, which is only known for the files of a dataset. Any other file is known by its time and inode."""
    mtime_ns: int | None = None
    inode: int | None = None
    mode: int = 0o644


@dataclass(frozen=True)
class Listing:
    """All files and folders to copy, and the manifest if they are a dataset."""

    files: list[ListedFile]
    folders: list[str]
    manifest: Manifest | None = None
    manifest_size: int = 0

    @property
    def size(self) -> int:
        return self.manifest_size + sum(file.size for file in self.files)


def list_source(source: Path, alive: Callable[[], None]) -> Listing:
    if not source.is_dir():
        raise HpcdlError(f"{source}: no such folder")
    if manifest := find_manifest(source):
        files = [ListedFile(file["path"], file["bytes"], file["xxh3"]) for file in stored_files(manifest)]
        if outside := [file.path for file in files if Path(file.path).is_absolute() or ".." in Path(file.path).parts]:
            raise HpcdlError(f"{source / MANIFEST} names a file outside the dataset: {outside[0]}")
        # What lies beside the manifest, such as the step's results, belongs to the copy too.
        listed = {MANIFEST, *(file.path for file in files)}
        for path in sorted(source.iterdir()):
            if path.name not in listed and not path.name.startswith(".") and path.is_file():
                status = path.stat()
                files.append(ListedFile(path.name, status.st_size, None, status.st_mtime_ns, status.st_ino))
        folders = sorted({str(Path(file.path).parent) for file in files} - {"."})
        return Listing(files, folders, manifest, (source / MANIFEST).stat().st_size)
    listing = Listing([], [])
    for name, status in walk(source):
        alive()
        if stat.S_ISDIR(status.st_mode):
            listing.folders.append(name)
        else:
            mode = status.st_mode & 0o777 | 0o600
            listing.files.append(ListedFile(name, status.st_size, None, status.st_mtime_ns, status.st_ino, mode))
    return listing


def share_out(manifest: Manifest, nodes: int) -> dict[str, list[int]]:
    """For each split, the node that holds each shard. Nodes get about equally many samples of every split."""
    holders, stored = {}, [0] * nodes
    for name, split in manifest["splits"].items():
        shards, loads = split["shards"], sorted((0, size, node) for node, size in enumerate(stored))
        holders[name] = [0] * len(shards)
        for number in sorted(range(len(shards)), key=lambda number: -shards[number]["samples"]):
            samples, _, node = loads[0]
            holders[name][number] = node
            stored[node] += shards[number]["bytes"]
            heapq.heapreplace(loads, (samples + shards[number]["samples"], stored[node], node))
    return holders
