"""The `convert` step: which files to read, and how to divide and store their samples."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from hpcdl.errors import suggest
from hpcdl.spec.base import Count, FunctionRef, Integer, Model, Texts, as_list
from hpcdl.spec.field import FieldSpec, Finite, check_fields
from hpcdl.spec.periods import Period
from hpcdl.spec.source import SourceText

_BYTES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def _check_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(f"'{name}' cannot be a name: use letters, digits, '_', '-' and '.'")
    return name


def _parse_shard_size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) *([kmg]i?|)b?", value.strip().lower())):
        raise ValueError(f"'{value}' is not a size; write it like 256MiB or 1GB")
    return round(float(size[1]) * _BYTES[size[2]])


Name = Annotated[str, AfterValidator(_check_name)]
ShardSize = Annotated[Count, BeforeValidator(_parse_shard_size, json_schema_input_type=int | str)]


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
    """Columns that hold class names, although they look like numbers. In Parquet, also columns of raw bytes that hold
    text."""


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
    shard_size: ShardSize | None = None
    """The largest size of a shard before compression, such as `256MiB`. Default: 1/32 of the dataset, between 64 KiB
    and 128 MiB; [more](datasets.md#windows-and-static-fields-are-stored-once) with windows and static fields."""

    @property
    def periods(self) -> dict[str, Period]:
        """The period of each split. Empty if the splits are given as shares."""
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
