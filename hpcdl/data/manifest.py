"""A dataset's `manifest.json`, and the checksums in it. docs/reference/datasets.md describes the format."""

from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from hpcdl.errors import HpcdlError
from hpcdl.store.atomic import read_record
from hpcdl.store.hashes import checksum

MANIFEST = "manifest.json"
STAGED = ".hpcdl-staged.json"
"""The record beside the files of a staged copy, which says what was copied, and which node holds which shard."""


class StoredFile(TypedDict):
    """A file of the dataset, with its size and checksum."""

    path: str
    bytes: int
    xxh3: str


class ManifestTable(TypedDict):
    """A little-endian array inside a shard's index file."""

    offset: int
    dtype: str
    shape: list[int]


class IndexFile(StoredFile):
    """The file beside a shard that holds its tables."""

    tables: dict[str, ManifestTable]


class Placement(TypedDict, total=False):
    """Where a field lies in a shard.

    Sample i lies at `offset + i * stride` or, if compressed, in chunk `i // chunk`, unless the field is a view. In a
    ragged field, that is the place of row i, and a sample has the rows between two entries of its row offsets.
    """

    offset: int
    stride: int
    chunk: int
    view: "View"
    rows: int
    """The rows of all samples of a ragged field."""
    row_offsets: int
    """The byte at which a ragged field's int64 offsets lie: each sample's first row, and then `rows`."""


class View(TypedDict):
    """A field whose samples are cut from an array of entries that they share.

    The table `runs/ARRAY` gives each sample an entry, and the field takes `window` entries from `first` after that one.
    """

    array: str
    stored: Placement
    """Where the entries lie."""
    entries: int
    first: int
    step: int
    """The distance between the entries of a window."""
    window: int
    period: int
    """The number of samples after which the entries of a run start again, or 0 for never."""


class Shard(StoredFile):
    """One file of samples."""

    samples: int
    origins: list[list[int]]
    """Runs of samples: [number of the file, index of the first in that file, count]."""
    fields: dict[str, Placement]
    index: NotRequired[IndexFile]


class Split(TypedDict):
    """The shards of one split."""

    samples: int
    shards: list[Shard]
    forecast: NotRequired[list[Shard]]
    """The shards of the samples whose later fields lie past the end of a series. `samples` does not count those."""


class StoredCoordinate(TypedDict):
    """One coordinate of a field."""

    axes: list[int]
    """The axes of a sample along which it runs."""
    units: str
    array: str
    """Its name in the dataset's file of coordinates."""


class StoredTime(TypedDict):
    """How to read the times of the dataset's rows."""

    name: str
    units: str
    calendar: str
    tiles: int
    """The samples that one row of a file gives."""
    step: NotRequired[float]
    """The usual time between rows, if there is one."""
    uneven: NotRequired[bool]
    """Set if the usual step is not exact, as with calendar months."""
    seconds: NotRequired[list[float]]
    """For dates: the factor and the offset that give seconds since 1970 in their calendar."""


class StoredSeries(TypedDict):
    """Which rows of which files follow each other."""

    tiles: int
    times: str
    """The value of the step's key `times`."""
    runs: list[list[list[int]]]
    """Each unbroken run of rows, as its parts: [number of the file, first row, count]."""


class StoredField(TypedDict):
    """One field's shape, type, encoding and coordinates."""

    shape: list[int]
    """The shape of a sample. It starts with -1 if the field is ragged."""
    dtype: str
    encoding: dict[str, Any] | None
    ragged: NotRequired[bool]
    indexes: NotRequired[str]
    pad_axis: NotRequired[int]
    masked: NotRequired[bool]
    """Set for `missing: mask`. The shards hold NaN, and the loader makes the mask."""
    clock: NotRequired[list[str]]
    static: NotRequired[bool]
    """Set if the field does not change with time."""
    last_rows: NotRequired[list[int]]
    """For each index of the field's window, the rows that must follow a sample's own. Set if a forecast can lack it."""
    dims: NotRequired[list[str]]
    units: NotRequired[str | list[str]]
    """The units of all values, or a list with those of each index of the last axis."""
    coordinates: NotRequired[dict[str, StoredCoordinate]]
    """The coordinates by name, before the field is cut into tiles."""
    own_coordinates: NotRequired[dict[str, dict[str, StoredCoordinate]]]
    """The coordinates of each file whose points are not those of the first, by the file's number."""
    tiles: NotRequired[list[int]]
    """The number of tiles along each leading axis."""


class Manifest(TypedDict):
    """The content of manifest.json."""

    kind: str
    container: str
    compression: str
    files: list[str]
    fields: dict[str, StoredField]
    splits: dict[str, Split]
    recipe: dict[str, Any]
    code: list[StoredFile]
    coordinates: NotRequired[StoredFile]
    time: NotRequired[StoredTime]
    series: NotRequired[StoredSeries]


def find_manifest(folder: Path) -> Manifest | None:
    """A dataset's manifest, or None for any other folder, even one with some other program's manifest.json."""
    try:
        record = read_record(folder / MANIFEST)
    except HpcdlError:
        if b'"hpcdl dataset"' in (folder / MANIFEST).read_bytes():
            raise
        return None
    return cast(Manifest, record) if record and record.get("kind") == "hpcdl dataset" else None


def read_manifest(folder: Path) -> Manifest:
    if manifest := find_manifest(folder):
        return manifest
    if not folder.exists():
        raise HpcdlError(f"{folder}: no such dataset")
    raise HpcdlError(f"{folder} is not a finished dataset: it has no {MANIFEST} written by a convert step")


def all_shards(manifest: Manifest) -> list[Shard]:
    return [shard for split in manifest["splits"].values() for shard in (*split["shards"], *split.get("forecast", ()))]


def stored_files(manifest: Manifest) -> list[StoredFile]:
    """Every file of the dataset but the manifest."""
    shards = all_shards(manifest)
    shared = [*manifest["code"], *([manifest["coordinates"]] if "coordinates" in manifest else [])]
    return [*shards, *(shard["index"] for shard in shards if "index" in shard), *shared]


def describe_file(path: Path, name: str) -> StoredFile:
    return {"path": name, "bytes": path.stat().st_size, "xxh3": checksum(path)}


def find_damage(folder: Path, file: StoredFile, *, thorough: bool) -> str | None:
    """Says what is wrong with a file of the dataset, if anything. Only a `thorough` check reads it."""
    path = folder / file["path"]
    try:
        size = path.stat().st_size
        if size != file["bytes"]:
            return f"{path} has {size:,} bytes instead of {file['bytes']:,}"
        if thorough and checksum(path) != file["xxh3"]:
            return f"{path} does not match its checksum"
    except OSError as error:
        return f"{path} cannot be read: {error.strerror}"
    return None


def format_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
