"""Which files a conversion or a staging reads. Cheap to import: the engine asks on the login node."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from hpcdl.data.manifest import MANIFEST, STAGED, find_manifest, stored_files
from hpcdl.errors import HpcdlError, MissingInput
from hpcdl.spec import globs

if TYPE_CHECKING:  # Pydantic would be a third of the time in which a staging process starts
    from hpcdl.spec.convert import ConvertSpec


def matches(pattern: str, base: Path) -> list[str]:
    if found := globs.find(pattern, base):
        return found
    place = "" if os.path.isabs(os.path.expanduser(pattern)) else f" in {base}"
    raise MissingInput(f"no file matches '{pattern}'{place}")


def like_folder(like: str, base: Path) -> Path:
    return base / os.path.expanduser(like)


def source_files(spec: "ConvertSpec", base: Path) -> list[str]:
    """Lists every input once, companions and the manifest of `like` included. A Zarr store is a folder."""
    patterns = [entry.glob for entry in spec.files] + [field.files for field in spec.fields.values() if field.files]
    names = [name for pattern in dict.fromkeys(patterns) for name in matches(pattern, base)]
    if spec.like:
        if not (like_folder(spec.like, base) / MANIFEST).is_file():
            raise MissingInput(f"like: {spec.like} is not a finished dataset: it has no {MANIFEST}")
        names.append(os.path.join(os.path.expanduser(spec.like), MANIFEST))
    return list(dict.fromkeys(names))


def walk(folder: Path) -> Iterator[tuple[str, os.stat_result]]:
    """Files and folders by their relative names, in a fixed order. Links are followed, as a reader would."""
    yield from _walk(folder, "", {os.path.realpath(folder)})


def _walk(folder: Path, prefix: str, above: set[str]) -> Iterator[tuple[str, os.stat_result]]:
    for name in sorted(set(os.listdir(folder)) - {STAGED}):
        try:
            status = os.stat(folder / name)
        except FileNotFoundError:
            raise HpcdlError(f"{folder / name} is a link to something that does not exist") from None
        if stat.S_ISREG(status.st_mode):
            yield prefix + name, status
        elif stat.S_ISDIR(status.st_mode):
            if (real := os.path.realpath(folder / name)) in above:
                raise HpcdlError(f"{folder / name} is a link to a folder that holds it")
            yield prefix + name, status
            yield from _walk(folder / name, f"{prefix}{name}/", above | {real})


def folder_size(path: Path) -> int:
    """The bytes that a whole staged copy takes."""
    if manifest := find_manifest(path):
        return (path / MANIFEST).stat().st_size + sum(file["bytes"] for file in stored_files(manifest))
    if not path.is_dir():
        raise HpcdlError(f"{path}: no such folder")
    return sum(status.st_size for _, status in walk(path) if stat.S_ISREG(status.st_mode))
