"""Converts any simulation's files to a sharded dataset.

`driver` leads. It has workers `survey` the inputs, which finds the `alignment` of each with the first, and puts them on
a `timeline`. It then works out the `layout` of the fields, makes a `plan` of pieces, has workers write each `shard`,
and `publish`es the manifest. Where samples overlap, `sharing` and `placement` store their rows once.
A worker computes `samples` from a `series` of inputs.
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
    base: Path
    """Where relative paths start."""
    out: Path
    """An empty folder. The manifest is written last."""
    work: Path
    """Keeps finished shards when the conversion is killed."""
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
    """That record of the round before. A warning says if samples have changed their split since."""


def convert(spec: ConvertSpec, job: Conversion) -> dict[str, Any]:
    """Returns the step's results. A full disk is an HpcdlError whose cause is the OSError."""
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
    """The first workers start up while the coordinator does, not after it."""
    import hpcdl.data.convert.shard
    import hpcdl.data.readers.hdf5  # noqa: F401
