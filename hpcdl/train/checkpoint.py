"""Checkpoints on disk. Every later release must read this format.

A checkpoint is two files, `EPOCH-STEP-TOKEN.bin` and `.json`. The first holds arrays end to end, little-endian and in
C order. The second is written last. Its `content` lists them and holds the rest of the state, and its `checksum` is
the XXH3-128 of that content in canonical JSON. The token is random, so no two launches ever write to one name.
"""

import errno
import hashlib
import json
import logging
import math
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from hpcdl.errors import HpcdlError
from hpcdl.faults import fault_point
from hpcdl.store.atomic import FORMAT, read_record, sync, write_record
from hpcdl.train import narrow

log = logging.getLogger(__name__)

FOLDER = "checkpoints"
_NAME = re.compile(r"\.?(\d+)-(\d+)-[0-9a-f]+\.")


class Position(NamedTuple):
    """The epochs that are finished, and the steps that are finished of the next."""

    epoch: int = 0
    step: int = 0


@dataclass(frozen=True)
class Checkpoint:
    position: Position
    state: dict[str, Any]
    """Plain JSON. If `only_for_epochs` is set in it, a training of another length cannot go on from here."""
    arrays: Mapping[str, Any]


def files(path: Path) -> list[Path]:
    """Those of the checkpoint whose record is `path`, in the order of writing."""
    return [path.with_suffix(".bin"), path]


def write(folder: Path, checkpoint: Checkpoint) -> Path:
    epoch, step = checkpoint.position
    details = {"epoch": epoch, "step": step}
    path = folder / f"{epoch:06d}-{step:08d}-{os.urandom(6).hex()}.json"
    data = files(path)[0]
    digest, listed = xxhash.xxh3_128(), {}
    folder.mkdir(parents=True, exist_ok=True)
    try:
        fault_point("checkpoint.begin", **details)
        with data.open("xb") as file:
            for name, value in checkpoint.arrays.items():
                array = np.asarray(value)
                listed[name] = {"dtype": array.dtype.name, "shape": list(array.shape), "offset": file.tell()}
                raw = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
                digest.update(raw)
                file.write(raw)
                fault_point("checkpoint.arrays", **details)
        sync(data)
        fault_point("checkpoint.record", **details)
        content = {**details, "state": checkpoint.state, "arrays": listed, "arrays_checksum": digest.hexdigest()}
        write_record(path, {"checksum": _checksum(content), "content": content})
    except BaseException:
        data.unlink(missing_ok=True)
        raise
    sync(folder)
    return path


def rotate(folder: Path, keep: list[Path]) -> None:
    """Removes the checkpoints, whole or torn, that are not past the last of `keep` and not among them."""
    newest = _position(keep[-1])
    assert newest is not None
    fault_point("checkpoint.rotate", epoch=newest.epoch, step=newest.step)
    kept = {file for path in keep for file in files(path)}
    for file in sorted(folder.iterdir(), reverse=True):
        position = _position(file)
        if position is not None and position <= newest and file not in kept:
            file.unlink(missing_ok=True)


def latest(folders: Iterable[Path], epochs: int, *, lazily: bool = False) -> tuple[Path, Checkpoint] | None:
    """The furthest whole checkpoint that a training of `epochs` passes through. Of equals, the first folder's."""
    found = [(position, path) for folder in folders for path in folder.glob("*.json") if (position := _position(path))]
    for position, path in sorted(found, key=lambda entry: entry[0], reverse=True):
        if position > (epochs, 0):
            continue
        try:
            checkpoint = read(path, lazily=lazily)
        except Damaged as error:
            log.warning("%s; looking for an earlier one", error)
            continue
        if checkpoint.state.get("only_for_epochs") in (None, epochs):
            return path, checkpoint
    return None


class Damaged(HpcdlError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"the checkpoint {path} is damaged: {cause}")


@dataclass(frozen=True)
class _Stored:
    """An array that is read when it is needed, and not kept."""

    file: Path
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        raw = np.fromfile(self.file, np.uint8, math.prod(self.shape) * self.dtype.itemsize, offset=self.offset)
        return raw.view(self.dtype).reshape(self.shape)


def read(path: Path, *, lazily: bool = False) -> Checkpoint:
    """With `lazily`, the weights and the optimizer's variables stay on disk until `np.asarray` asks for one."""
    try:
        record = read_record(path) or {}
    except HpcdlError:
        if _is_newer(path):
            raise
        raise Damaged(path, "its record cannot be read") from None
    content = record.get("content")
    if content is None or record.get("checksum") != _checksum(content):
        raise Damaged(path, "its record does not match its checksum")
    try:
        with files(path)[0].open("rb") as file:
            digest = hashlib.file_digest(file, xxhash.xxh3_128)
    except FileNotFoundError:
        raise Damaged(path, "its arrays are missing") from None
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        raise Damaged(path, "the disk cannot read its arrays") from None
    if digest.hexdigest() != content["arrays_checksum"]:
        raise Damaged(path, "its arrays do not match their checksum")
    arrays: dict[str, Any] = {}
    for name, entry in content["arrays"].items():
        stored = _Stored(files(path)[0], entry["offset"], narrow.dtype_named(entry["dtype"]), tuple(entry["shape"]))
        arrays[name] = stored if lazily and name.startswith(("weights/", "optimizer/")) else np.asarray(stored)
    return Checkpoint(Position(content["epoch"], content["step"]), content["state"], arrays)


def _is_newer(path: Path) -> bool:
    try:
        return json.loads(path.read_bytes())["format"] > FORMAT
    except (ValueError, KeyError, TypeError):
        return False


def _checksum(content: Any) -> str:
    return xxhash.xxh3_128(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def _position(path: Path) -> Position | None:
    match = _NAME.match(path.name)
    return Position(int(match[1]), int(match[2])) if match else None
