"""Converts any simulation's files to a sharded dataset.

`driver` leads a conversion through these stages, and workers do all the reading and writing.

1. `survey` reads each input's headers, and `alignment` finds what makes it match the first input.
2. `timeline` puts the inputs in time order, and `layout` works out each field's shape and type.
3. `plan` cuts the samples of each split into pieces, and `shard_packing` gathers the pieces into shards.
4. `shard` writes one shard, from the `samples` that a `series` of inputs gives. Where samples have rows in common,
   `sharing` and `placed_array` store those once.
5. `publish` links the shards into the dataset and writes its manifest.
"""

import errno
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Executor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hpcdl.errors import HpcdlError
from hpcdl.spec.convert import ConvertSpec

_EARLY_WORKERS = 4


@dataclass(frozen=True, kw_only=True)
class Conversion:
    """Where a conversion reads and writes, and the workers and hooks that its caller provides."""

    base: Path
    """The folder in which relative paths start."""
    out: Path
    """An empty folder for the dataset. The manifest is written last."""
    work: Path
    """The folder that keeps finished shards when the conversion is killed."""
    earlier: Sequence[Path] = ()
    """Work folders of other conversions. What they have finished is linked, not done again."""
    executor: Executor
    workers: int
    progress: Callable[[str, int, int], None] = lambda what, done, total: None
    item_values: Callable[[Path], Mapping[str, Any] | None] = lambda path: None
    """The values of the foreach item that wrote a file."""
    stamp: Callable[[Path], str] = lambda path: ""
    """What the caller knows of a file beyond its size and time. Shards are reused only while this is unchanged."""
    content: Callable[[Path], str] = lambda path: ""
    """A file's name and hash, if the caller has them. A file that is made again with both keeps its shards."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Folders that hold the same files at another place in each conversion, each with a name that lasts."""
    splits_in: Path | None = None
    """Where to record the split of every sample."""
    splits_before: Path | None = None
    """The `splits_in` of the round before. A warning says if samples have changed their split since."""


def convert(spec: ConvertSpec, job: Conversion) -> dict[str, Any]:
    """Runs a conversion, and returns the step's results. A full disk is an HpcdlError whose cause is the OSError."""
    try:
        for _ in range(min(job.workers, _EARLY_WORKERS)):
            job.executor.submit(_load_modules)
        from hpcdl.data.convert.driver import ConversionDriver

        return ConversionDriver(spec, job).run()
    except OSError as error:
        cause = "the disk or its quota is full" if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror
        place = error.filename or job.work
        raise HpcdlError(f"{place}: cannot write the dataset: {cause or error}; finished shards are kept") from error
    except BrokenExecutor as error:
        raise HpcdlError("a conversion worker was killed, perhaps for memory; finished shards are kept") from error


def _load_modules() -> None:
    """Imports what a worker needs, so that the first workers start up while the driver does."""
    import hpcdl.data.convert.shard
    import hpcdl.data.readers.hdf5  # noqa: F401
