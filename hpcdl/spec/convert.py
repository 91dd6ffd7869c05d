"""The `convert` step: which files to read, and how their variables become the fields of a dataset."""

import math
import re
from dataclasses import dataclass
from types import EllipsisType
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, JsonValue, field_validator, model_validator

from hpcdl.errors import suggest
from hpcdl.spec.base import Count, FunctionRef, Integer, Model, Texts, as_list
from hpcdl.spec.field_checks import check_fields
from hpcdl.spec.periods import Period

Index = tuple[int | slice | EllipsisType, ...]

DTYPES = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
DTYPES += ("float16", "float32", "float64")
_TRANSFORMS = ("log1p", "standardize", "minmax")
_POLICIES = ("error", "drop", "nan", "mask")
_CYCLES = ("hour_of_day", "day_of_year")
_BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


@dataclass(frozen=True)
class Source:
    """`path[index]`, `path@attribute[index]`, or `@attribute` without a path for a value given with the file."""

    text: str
    path: str
    attribute: str | None
    index: Index

    @property
    def is_value(self) -> bool:
        return self.attribute is not None and not self.path


def parse_source(text: str) -> Source:
    name, index = text.strip(), None
    # Brackets around a word are part of the name, as in the column "mass [kg]".
    if bracket := re.fullmatch(r"(.*)\[([^\[\]]*:[^\[\]]*|[-\d,. ]*)\]", name):
        name, index = bracket[1].rstrip(), bracket[2]
    elif name.count("[") != name.count("]"):
        raise ValueError(f"the brackets of '{text}' do not match; in a YAML list or {{…}}, put it in quotes")
    path, at, attribute = name.partition("@")
    if not name or (at and not attribute):
        raise ValueError(f'\'{text}\' names nothing; write a source like T, "T[:, 0]", Header@Omega0 or "@label"')
    parts = () if index is None else tuple(_parse_index(part.strip(), text) for part in index.split(","))
    if parts.count(...) > 1:
        raise ValueError(f"'{text}' has more than one '...'")
    return Source(text, path, attribute if at else None, parts)


def _parse_index(part: str, text: str) -> int | slice | EllipsisType:
    if part == "...":
        return ...
    pieces = [piece.strip() for piece in part.split(":")]
    if not part or len(pieces) > 3 or not all(re.fullmatch(r"(-?\d+)?", piece) for piece in pieces):
        raise ValueError(f"'{part}' in '{text}' is not an index; write one like 0, -1, 2:10, ::2 or ...")
    if len(pieces) == 1:
        return int(part)
    result = slice(*(int(piece) if piece else None for piece in pieces))
    if result.step == 0:
        raise ValueError(f"'{text}' has a step of 0")
    return result


def _check_source(text: str) -> str:
    parse_source(text)
    return text


def _check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(f"'{name}' cannot be a name: use letters, digits, '_', '-' and '.'")
    return name


def _one_of(word: Any, what: str, known: tuple[str, ...]) -> Any:
    if word not in known:
        raise ValueError(f"unknown {what} '{word}'{suggest(word, known)}")
    return word


def _parse_size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) *([kmg]i?|)b?", value.strip().lower())):
        raise ValueError(f"'{value}' is not a size; write it like 256MiB or 1GB")
    return round(float(size[1]) * _BYTES[size[2]])


Name = Annotated[str, AfterValidator(_check_name)]
SourceText = Annotated[str, AfterValidator(_check_source)]
Counts = Annotated[list[Count], BeforeValidator(as_list, json_schema_input_type=int | list[int])]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Numbers = Annotated[list[Finite], BeforeValidator(as_list, json_schema_input_type=float | list[float])]
Size = Annotated[Count, BeforeValidator(_parse_size, json_schema_input_type=int | str)]


class Grid(Model):
    """A mesh that a file's particles are deposited on. One number stands for all axes."""

    bins: Annotated[Counts, Field(min_length=1)]
    """The number of cells: one number for all axes, or one for each."""
    box: Finite | list[Finite] | SourceText
    """The length of the box, in the units of the positions: one number, one for each axis, or a source such as
    `Header@BoxSize`."""
    origin: Numbers = Field(default=[0.0], min_length=1)
    """The position of the box's lower corner: one number, or one for each axis. Default: 0."""
    weights: SourceText | None = None
    """A source with a weight for each particle, such as `PartType1/Masses`. Default: 1 for each."""
    method: Literal["cic", "ngp"] = "cic"
    """`cic` (cloud-in-cell) spreads a particle over the nearest cells. `ngp` (nearest grid point) counts it in one
    cell, as a histogram does."""
    periodic: bool = True
    """`true` wraps positions into the box, however far outside they are. `false` leaves out particles outside the box,
    and keeps the whole weight of the others inside it."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        box = [1.0] if isinstance(self.box, str) else as_list(self.box)
        if not box or min(box) <= 0:
            raise ValueError("box must be more than 0")
        if len({len(self.bins), len(box), len(self.origin)} - {1}) > 1:
            raise ValueError("bins, box and origin must have the same number of axes")
        return self


class FieldSpec(Model):
    model_config = ConfigDict(populate_by_name=True)

    source: SourceText | list[SourceText] | None = None
    """The [variable or attribute to read](fields.md#naming-the-source), such as `group/T` or `Header@Omega0`. A slice
    may follow, as in `"T[:, 0]"`. Several sources in a list are stacked on a new last axis."""
    from_: Texts = Field(default=[], alias="from")
    """In place of `source`: other fields to [make this one from](fields.md#computing-a-field), as they would be stored.
    Several are passed to `map` as its arguments, or without `map` are stacked on a new last axis."""
    clock: Texts = Field(default=[], examples=list(_CYCLES))
    """In place of `source`: `hour_of_day`, `day_of_year` or both. The field holds [a sine and a
    cosine](fields.md#time-of-day-and-season) of each, from the sample's date."""
    map: FunctionRef | None = None
    """A function that [computes the field](fields.md#computing-a-field), as `file.py:function`. It is called once for
    each sample, and returns an array, a number or text."""
    args: dict[str, JsonValue] = Field(default={})
    """Keyword arguments for the `map` function."""
    store: bool = True
    """`false` leaves the field out of the dataset. Use it for a field that only `from` or `where` needs."""
    files: str | None = None
    """A glob of [companion files](data.md#a-field-from-other-files) that hold the source, where it is not in the step's
    `files`. With `per: file`, a single file named without a wildcard [serves all samples](fields.md#static-fields)."""
    axis: Integer | str | None = None
    """The axis of the source that counts samples, after any slice: its index, or its dimension's name. Default: 0."""
    per: Literal["file"] | None = None
    """`file` makes the whole variable one sample, which is repeated for each sample of the file's other fields.
    Attributes, `values`, scalars and grids need no such key."""
    shift: Integer = 0
    """Takes the row that is this many [rows later](fields.md#past-and-future-time-steps): sample i gets row i +
    `shift`."""
    window: Count | None = None
    """Takes this many [consecutive rows](fields.md#past-and-future-time-steps), from row i + `shift` on, as a new first
    axis of the sample."""
    tile: list[Count] = Field(default=[])
    """Cuts the leading axes of each sample into [tiles](fields.md#cutting-samples-into-tiles) of this shape, each of
    which becomes a sample. The sizes must divide the axes."""
    grid: Grid | None = None
    """[Deposits particles on a mesh](fields.md#depositing-particles-on-a-grid). `source` then names their positions."""
    pad: Count | None = None
    """[Pads or cuts](fields.md#padding-to-one-length) the first axis of each sample to this length."""
    ragged: bool = False
    """`true` lets the first axis of each sample [keep its own length](samples.md), which may be 0. The field is stored
    without padding."""
    indexes: str | None = None
    """For a ragged field whose values are row numbers, such as a graph's edges: the name of the ragged field that they
    point into. They count from 0 within each sample."""
    units: str | None = Field(default=None, min_length=1, examples=["K", "m s-1", "ignore"])
    """The [units](coordinates.md) to convert the values to, such as `K`. `ignore` leaves the numbers of every file as
    they are. Default: the units of the first file."""
    missing: Literal["error", "drop", "nan", "mask"] | int | float = "error"
    """What to do with a [missing value](fields.md#missing-values): stop with an `error`, `drop` the sample,
    [`mask`](fields.md#masking-land-and-other-gaps) the value, keep it as `nan`, or put in the number that you give."""
    dtype: str | None = Field(default=None, examples=list(DTYPES))
    """The type to store, such as `float32`. A value that overflows it is an error, and so is a fraction in an integer
    type. Default: the type of the decoded source, widened to fit all files and `missing`."""
    normalize: Texts = Field(default=[], examples=list(_TRANSFORMS))
    """How values are [normalized](fields.md#normalizing) as they are loaded: `standardize`, `minmax`, `log1p`, or a
    list of `log1p` and one of the other two."""
    channel_axis: Integer | None = None
    """The axis of a stored sample whose entries are each normalized with their own statistics. Default: the last axis
    for a stacked field without `map`; otherwise the whole field shares its statistics."""

    @property
    def sources(self) -> list[Source]:
        return [parse_source(text) for text in as_list(self.source or [])]

    @property
    def stacked(self) -> bool:
        """Whether its sources, or the fields it is made from, go on a new last axis."""
        return isinstance(self.source, list) or (len(self.from_) > 1 and not self.map)

    @property
    def takes_any_length(self) -> bool:
        """Whether the first axis of its samples may differ between them."""
        return self.ragged or bool(self.pad)

    @field_validator("clock")
    @classmethod
    def _check_clock(cls, cycles: list[str]) -> list[str]:
        return [_one_of(cycle, "clock", _CYCLES) for cycle in cycles]

    @field_validator("source", mode="before")
    @classmethod
    def _check_sources(cls, value: Any) -> Any:
        if value is not None and not (as_list(value) and all(isinstance(text, str) for text in as_list(value))):
            raise ValueError("a source is a text or a list of texts; put it in quotes")
        for text in as_list(value or []):
            parse_source(text)
        return value

    @field_validator("missing", mode="before")
    @classmethod
    def _check_missing(cls, value: Any) -> Any:
        if isinstance(value, float) and math.isnan(value):
            return "nan"
        if isinstance(value, bool) or not isinstance(value, str | int | float) or value in (math.inf, -math.inf):
            raise ValueError("missing is error, drop, mask, nan or a finite number")
        return _one_of(value, "way to treat missing values", _POLICIES) if isinstance(value, str) else value

    @field_validator("units", mode="before")
    @classmethod
    def _check_units(cls, value: Any) -> Any:
        """The unit of a fraction is written 1."""
        return str(value) if type(value) in (int, float) else value

    @field_validator("dtype")
    @classmethod
    def _check_dtype(cls, value: str | None) -> str | None:
        return value and _one_of(value, "dtype", DTYPES)

    @field_validator("normalize")
    @classmethod
    def _check_normalize(cls, steps: list[str]) -> list[str]:
        for step in steps:
            _one_of(step, "normalization", _TRANSFORMS)
        if len(steps) > 1 and steps not in (["log1p", "standardize"], ["log1p", "minmax"]):
            raise ValueError("normalize takes log1p, then standardize or minmax, in that order")
        return steps

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = {key for key, value in self.dump().items() if value is not None}
        if self.clock:
            if others := sorted(given - {"clock", "shift", "window", "store", "dtype"}):
                raise ValueError(f"'{others[0]}' does not go with 'clock'")
            return self
        if bool(self.source) == bool(self.from_):
            hint = ", not both" if self.source else ", or else 'clock'"
            raise ValueError(f"a field needs either 'source' or 'from'{hint}")
        clashes = [("from", "files"), ("from", "axis"), ("from", "per"), ("from", "grid"), ("from", "units")]
        clashes += [("ragged", key) for key in ("pad", "tile", "window", "grid")] + [("indexes", "normalize")]
        for first, second in [*clashes, ("per", "axis"), ("grid", "axis"), ("grid", "pad"), ("pad", "tile")]:
            if {first, second} <= given:
                raise ValueError(f"'{second}' does not go with '{first}'")
        if self.indexes is not None and not self.ragged:
            raise ValueError("'indexes' is for a field with 'ragged: true'")
        if self.indexes and self.missing not in ("error", "drop"):
            raise ValueError("with 'indexes', missing is error or drop: nothing can stand in for a row's number")
        if self.args and not self.map:
            raise ValueError("'args' are for the function of 'map', which this field does not have")
        if self.grid and self.missing not in ("error", "drop"):
            raise ValueError("with 'grid', missing is error or drop: a particle without a position has no cell")
        if self.missing in ("nan", "mask") and self.dtype and "float" not in self.dtype:
            raise ValueError(f"{self.dtype} cannot hold NaN; choose a float dtype or give 'missing' a number")
        if self.normalize and not self.store:
            raise ValueError("'normalize' is applied on load, so it has no effect on a field that is not stored")
        if self.channel_axis is not None and not self.normalize:
            raise ValueError("'channel_axis' has no effect without 'normalize'")
        return self


class FileSet(Model):
    glob: str = Field(min_length=1)
    """A pattern of files, such as `runs/*/out.h5`."""
    split: Name | None = None
    """The split that all these files go into. Default: they are divided by the step's `split`."""
    values: dict[str, Any] = Field(default={})
    """Constants that belong to these files, such as `{label: 1}`. A field reads one with `source: "@label"`."""


def _as_file_sets(value: Any) -> Any:
    return [{"glob": entry} if isinstance(entry, str) else entry for entry in as_list(value)]


class Table(Model):
    """How to read delimited text, where the file does not make it clear."""

    separator: str | None = Field(default=None, min_length=1, max_length=1)
    """The character between the columns. `" "` stands for any run of blanks. Default: detected."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark: `"."` or `","`. Default: detected."""
    header: Annotated[Integer, Field(ge=0)] | None = None
    """The number of the line that has the columns' names, or 0 if there is none. Default: detected."""
    encoding: str | None = None
    """The name of a Python codec, such as `latin-1`. Default: detected."""
    na: Texts | None = None
    """The texts that mean a missing value. `-999` also matches `-999.00`. Default: the usual ones, such as `NA`, `NaN`,
    `null` and an empty cell."""
    text: Texts = Field(default=[])
    """Columns that hold class names, although they look like numbers."""


class ConvertSpec(Model):
    files: Annotated[
        list[FileSet],
        Field(min_length=1),
        BeforeValidator(_as_file_sets, json_schema_input_type=str | FileSet | list[str | FileSet]),
    ]
    """The [files to read](data.md#choosing-the-files): a glob, or a list of globs and of `{glob, split, values}`
    entries."""
    fields: dict[Name, FieldSpec] = Field(default={})
    """The dataset's [fields](fields.md), by name. Each says which variable it is read from, and how it is changed.
    Required unless `like` is given."""
    key: str | None = None
    r"""A regular expression that finds the simulation's name in each path, such as `snap_(\d+)\.`. Files with the same
    name are [parts of one simulation](data.md#one-simulation-in-several-files), and companion files are paired by
    it."""
    group_by: SourceText | None = None
    """A column of a [long table](samples.md#a-long-table). All rows with the same value in it make one sample."""
    join: bool = False
    """`true` joins the files into one series [in time order](coordinates.md#joining-files-in-time), so that windows and
    shifts reach from one file into the next."""
    overlap: Literal["first", "last"] | None = None
    """With `join`, which rows to keep where the times of two files overlap: those of the file that begins `first`, or
    `last`. Default: overlap is an error."""
    times: Literal["check", "ignore"] = "check"
    """`check` orders and checks rows and companion files [by their times](coordinates.md#joining-files-in-time).
    `ignore` takes them as they come."""
    reader: FunctionRef | None = None
    """Your [own reader](formats.md#your-own-reader) for the files, as `file.py:function`. It takes a `pathlib.Path` and
    returns a mapping of names to arrays."""
    where: FunctionRef | None = None
    """A [filter](data.md#leaving-samples-out), as `file.py:function`. It takes a dict with a block of samples of every
    field, and returns one boolean for each sample: true to keep it."""
    table: Table | None = None
    """How to read a [text table](formats.md#text-tables), where the file itself leaves that open."""
    sparse: bool = False
    """`true` says that the chunks which an HDF5 or Zarr array lacks hold its fill value. An HDF5 dataset that was
    created with `fillvalue=0` needs no such key."""
    split: dict[Name, Finite | Period] = Field(default={"train": 1.0})
    """The [splits](data.md#splitting-into-training-and-validation) by name: either shares that add up to 1, as in
    `{train: 0.8, val: 0.2}`, or [periods](data.md#splits-by-date) with `from` and `until`. Default: all is `train`."""
    split_by: Literal["file", "order", "random"] | None = None
    """How samples are assigned to splits that are shares: by whole `file`, in `order`, or at `random`. Default: `file`
    for several files; `order` for one file, or with `join`."""
    like: str | None = None
    """An earlier dataset whose [fields, statistics and classes are reused](data.md#new-files-for-a-trained-model), so
    that a model trained on it fits these files."""
    format: Literal["hdf5", "tfrecord"] = "hdf5"
    """The format of the shards: `hdf5` or `tfrecord`."""
    compression: Literal["none", "zstd", "gzip"] = "none"
    """How shards are compressed: `none`, `zstd` (HDF5 only) or `gzip`. It suits samples of 100 KiB and more, since
    shuffling small compressed samples is slow. Gzipped TFRecords are only for other tools to read."""
    shard_size: Size | None = None
    """The largest size of a shard before compression, such as `256MiB`. Default: 1/32 of the dataset, between 64 KiB
    and 128 MiB; [more](datasets.md#windows-and-static-fields-are-stored-once) with windows and static fields."""

    @property
    def periods(self) -> dict[str, Period]:
        """Empty if the splits are shares."""
        return {name: each for name, each in self.split.items() if isinstance(each, Period)}

    @field_validator("key")
    @classmethod
    def _check_key(cls, key: str | None) -> str | None:
        try:
            re.compile(key or "")
        except re.error as error:
            raise ValueError(f"'{key}' is not a regular expression: {error}") from None
        return key

    @field_validator("split")
    @classmethod
    def _check_shares(cls, shares: dict[str, Any]) -> dict[str, Any]:
        if len(kinds := {isinstance(each, Period) for each in shares.values()}) > 1:
            raise ValueError("either all splits are shares, or all have 'from' or 'until'")
        if True in kinds:
            return shares
        if not shares or min(shares.values()) <= 0:
            raise ValueError("every split needs a share of more than 0")
        if abs(sum(shares.values()) - 1) > 1e-6:
            raise ValueError(f"the shares add up to {sum(shares.values()):g}, not 1")
        return shares

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.format == "tfrecord" and self.compression == "zstd":
            raise ValueError("TFRecords cannot be compressed with zstd; use gzip, or format: hdf5")
        if self.periods and self.split_by:
            raise ValueError("'split_by' deals out shares, and these splits go by 'from' and 'until'")
        if (len(self.split) > 1 or self.periods) and all(entry.split for entry in self.files):
            raise ValueError("'split' has nothing to share out: every entry of 'files' names its own split")
        if self.overlap and (not self.join or self.times == "ignore"):
            raise ValueError("'overlap' has no effect " + ("with 'times: ignore'" if self.join else "without 'join'"))
        if self.group_by and self.periods:
            raise ValueError("the groups of 'group_by' have no times, so splits cannot go by 'from' and 'until'")
        if not self.like:
            check_fields(self.fields, self.format)
        for name, field in self.fields.items():
            self._check_values(name, field)
            if self.split_by == "random" and (field.shift or (field.window or 1) > 1):
                raise ValueError(
                    f"field '{name}' has a shift or window, so a random split would put the same rows on both sides; "
                    "split by order or by file"
                )
        return self

    def _check_values(self, name: str, field: FieldSpec) -> None:
        for key in (source.attribute or "" for source in field.sources if source.is_value):
            lacking = [entry for entry in self.files if key not in entry.values]
            if key.startswith("item.") or not lacking:
                continue
            if len(lacking) == len(self.files):
                known = {known for entry in self.files for known in entry.values}
                hint = suggest(key, known) if known else f'; an attribute of the file itself is written "/@{key}"'
                raise ValueError(f"field '{name}': no entry of 'files' has '{key}' among its values{hint}")
            if field.missing == "error":
                raise ValueError(f"field '{name}': the files '{lacking[0].glob}' have no '{key}' among their values")
