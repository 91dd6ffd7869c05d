"""Checkpoints on disk. Every later release must read this format.

A checkpoint is a record, `EPOCH-STEP-TOKEN.json`, and files of arrays: `EPOCH-STEP-TOKEN.bin`, and for a sharded model
each rank's part, `EPOCH-STEP-TOKEN.RANK.bin`. The record is written last. Its `content` lists the arrays and holds the
files' checksums and the rest of the state, and its `checksum` is the XXH3-128 of that content in canonical JSON. The
token is random, so no two launches ever write to one name.
"""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from hpcdl.errors import HpcdlError
from hpcdl.faults import fault_point
from hpcdl.store.atomic import FORMAT, read_record, sync, write_record
from hpcdl.train.checkpoint_arrays import Listing, OwnRows, damage_of, stored_arrays, write_arrays
from hpcdl.train.group import Group

log = logging.getLogger(__name__)

FOLDER = "checkpoints"
BEST = "best/"
"""The prefix of the names of the best epoch's weights."""
_NAME = re.compile(r"\.?(\d+)-(\d+)-[0-9a-f]+\.")


class Position(NamedTuple):
    """How far a training has come: the finished epochs, and the finished steps of the next."""

    epoch: int = 0
    step: int = 0


@dataclass(frozen=True)
class Checkpoint:
    """The content of a checkpoint."""

    position: Position
    state: dict[str, Any]
    """All but the arrays, as plain JSON.

    If `only_for_epochs` is set in it, a training of another length cannot go on from here.
    """
    arrays: Mapping[str, Any]


@dataclass(frozen=True)
class WrittenParts:
    """The ranks' files of a checkpoint whose record is still to be written."""

    record: Path
    arrays: Listing
    checksums: list[str]


def files(path: Path) -> list[Path]:
    """The files of the checkpoint whose record is `path`, in the order in which they are written."""
    return [*sorted(path.parent.glob(f"{path.stem}.*.bin")), path.with_suffix(".bin"), path]


def write_parts(folder: Path, position: Position, arrays: Iterable[tuple[str, OwnRows]], group: Group) -> WrittenParts:
    """Writes each rank's rows of the sharded arrays.

    All ranks call it together, with the same names. If one of them fails, all raise its error and leave no file.
    """
    path = group.broadcast(_new_record(folder, position) if group.leads else None)
    own = _part(path, group.rank)
    listed: Listing = {}
    outcome: str | Exception
    try:
        listed, outcome = write_arrays(own, arrays, **position._asdict(), rank=group.rank)
    except (OSError, HpcdlError) as error:
        outcome = error
    outcomes = group.all_gather(outcome)
    for failure in (outcome for outcome in outcomes if isinstance(outcome, Exception)):
        own.unlink(missing_ok=True)
        group.barrier()  # the first rank that exits ends the others
        raise failure
    return WrittenParts(path, listed, outcomes)


def write(folder: Path, checkpoint: Checkpoint, parts: WrittenParts | None = None) -> Path:
    """Writes a checkpoint's arrays and then its record, whose path it returns."""
    details = checkpoint.position._asdict()
    path = parts.record if parts else _new_record(folder, checkpoint.position)
    try:
        fault_point("checkpoint.begin", **details)
        listed, checksum = write_arrays(path.with_suffix(".bin"), checkpoint.arrays.items(), **details)
        fault_point("checkpoint.record", **details)
        content = {**details, "state": checkpoint.state, "arrays": listed, "arrays_checksum": checksum}
        if parts:
            content |= {"sharded": list(map(list, parts.arrays.items())), "part_checksums": parts.checksums}
        write_record(path, {"checksum": _checksum(content), "content": content})
    except BaseException:
        for file in files(path):
            file.unlink(missing_ok=True)
        raise
    sync(folder)
    return path


def rotate(folder: Path, keep: list[Path]) -> None:
    """Removes the checkpoints, whole or torn, that are not past the last of `keep` and not among them."""
    newest = _position(keep[-1])
    assert newest is not None
    fault_point("checkpoint.rotate", epoch=newest.epoch, step=newest.step)
    kept = {file for path in keep for file in files(path)}
    # Records go first, so that a kill leaves none without its arrays.
    for file in sorted(folder.iterdir(), key=lambda file: file.suffix != ".json"):
        position = _position(file)
        if position is not None and position <= newest and file not in kept:
            file.unlink(missing_ok=True)


def latest(
    folders: Iterable[Path], epochs: int, *, lazily: bool = False, group: Group | None = None
) -> tuple[Path, Checkpoint] | None:
    """The furthest whole checkpoint that a training of `epochs` passes through. Of equal ones, the first folder's."""

    def candidates() -> list[tuple[Position, Path]]:
        return [(position, path) for each in folders for path in each.glob("*.json") if (position := _position(path))]

    for position, path in sorted(_on_leader(group, candidates), key=lambda entry: entry[0], reverse=True):
        if position > (epochs, 0):
            continue
        try:
            checkpoint = read(path, lazily=lazily, group=group)
        except Damaged as error:
            log.warning("%s; looking for an earlier one", error)
            continue
        if checkpoint.state.get("only_for_epochs") in (None, epochs):
            return path, checkpoint
    return None


class Damaged(HpcdlError):
    """A checkpoint has a file that is missing, unreadable or changed."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"the checkpoint {path} is damaged: {cause}")


def read(path: Path, *, lazily: bool = False, group: Group | None = None) -> Checkpoint:
    """Checks and reads a checkpoint. With `lazily`, the weights and the optimizer's variables are `StoredArray`s.

    With a `group`, all its ranks call this. Each checks some of the files, and all but the leader read nothing yet.
    """
    content = _on_leader(group, lambda: _content_or_damage(path))
    if isinstance(content, str):
        raise Damaged(path, content)
    parts = [_part(path, rank) for rank in range(len(content.get("part_checksums", [])))]
    checksums = [*content.get("part_checksums", []), content["arrays_checksum"]]
    checks = list(zip([*parts, path.with_suffix(".bin")], checksums, strict=True))
    own = checks[group.rank :: group.size] if group else checks
    damage = next(filter(None, (damage_of(*check) for check in own)), None)
    for cause in filter(None, group.all_gather(damage) if group else [damage]):
        raise Damaged(path, cause)
    arrays: dict[str, Any] = stored_arrays([path.with_suffix(".bin")], content["arrays"])
    arrays |= stored_arrays(parts, dict(content.get("sharded", [])))
    for name in arrays if not group or group.leads else ():
        if not (lazily and name.startswith(("weights/", "optimizer/", BEST))):
            arrays[name] = np.asarray(arrays[name])
    return Checkpoint(Position(content["epoch"], content["step"]), content["state"], arrays)


def check_fit(needed: Mapping[str, tuple[int, ...]], found: Mapping[str, tuple[int, ...]], source: str) -> None:
    """Raises unless the arrays `found` in the checkpoint `source` have the names and shapes that the model needs."""
    for name in {**needed, **found}:
        if needed.get(name) != found.get(name):
            raise HpcdlError(
                f"{source} does not fit the model: {name} has shape {found.get(name)} there, but "
                f"{needed.get(name)} here. To train from the start, run the step with --force"
            )


def _on_leader(group: Group | None, work: Callable[[], Any]) -> Any:
    return group.broadcast(work() if group.leads else None) if group else work()


def _content_or_damage(path: Path) -> dict[str, Any] | str:
    try:
        record = read_record(path) or {}
    except HpcdlError:
        if _is_newer(path):
            raise
        return "its record cannot be read"
    content = record.get("content")
    is_whole = isinstance(content, dict) and record.get("checksum") == _checksum(content)
    return record["content"] if is_whole else "its record does not match its checksum"


def _new_record(folder: Path, position: Position) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"{position.epoch:06d}-{position.step:08d}-{os.urandom(6).hex()}.json"


def _part(path: Path, rank: int) -> Path:
    return path.with_suffix(f".{rank:05d}.bin")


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
