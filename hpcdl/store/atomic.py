"""Writes that a reader sees whole or not at all, without locks, and versioned JSON records."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hpcdl.errors import HpcdlError

FORMAT = 1


def temporary_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.urandom(6).hex()}.tmp")


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yields a temporary name to write to, and gives the file its real name if the block ends well."""
    temporary = temporary_beside(path)
    try:
        yield temporary
        if durable:
            sync(temporary)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_record(path: Path, record: Mapping[str, Any], *, durable: bool = True, private: bool = False) -> None:
    with replacing(path, durable=durable) as temporary:
        if private:
            temporary.touch(0o600)
        temporary.write_text(_encode(record))


def create_record(path: Path, record: Mapping[str, Any], *, durable: bool = True) -> bool:
    """Writes the record unless one is there. Of several processes, on any hosts, exactly one gets True."""
    temporary = temporary_beside(path)
    try:
        temporary.write_text(_encode(record))
        if durable:
            sync(temporary)
        os.link(temporary, path)
    except FileExistsError:
        # NFS may repeat a link whose reply was lost, and then report it as failed.
        return temporary.stat().st_nlink == 2
    finally:
        temporary.unlink(missing_ok=True)
    return True


def read_record(path: Path) -> dict[str, Any] | None:
    """The record in a file, without its `format` number, or None if there is no such file."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError as error:
        raise HpcdlError(f"{path} is damaged: {error}") from None
    version = record.pop("format", None) if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise HpcdlError(f"{path} is not a record of hpcdl: it has no format number")
    if version > FORMAT:
        raise HpcdlError(f"{path} has format {version}, which needs a newer hpcdl")
    return record


def link_or_copy(source: str | Path, destination: str | Path) -> None:
    """Shares a finished file with another folder, at no cost where the file system has hard links."""
    try:
        os.link(source, destination)
    except (FileExistsError, FileNotFoundError):
        raise
    except OSError:
        with replacing(Path(destination)) as temporary:
            shutil.copy2(source, temporary)


def point_link(link: Path, target: Path) -> None:
    """Makes or replaces a symbolic link atomically. The link is relative, so the run directory can be moved."""
    temporary = temporary_beside(link)
    temporary.symlink_to(os.path.relpath(target, link.parent))
    if link.is_dir() and not link.is_symlink():  # a copy of the run made with `cp -rL`
        link.rename(temporary_beside(link))
    os.replace(temporary, link)


def _encode(record: Mapping[str, Any]) -> str:
    return json.dumps({"format": FORMAT, **record}, indent=1) + "\n"
