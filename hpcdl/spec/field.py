"""One field of a `convert` step, and the checks that a step's fields fit each other."""

import graphlib
import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, field_validator, model_validator

from hpcdl.errors import suggest
from hpcdl.spec.base import Count, FunctionRef, Integer, Model, Texts, as_list
from hpcdl.spec.collate import SUFFIXES
from hpcdl.spec.source import Source, SourceText, parse_source

_DTYPES = ("bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
_DTYPES += ("float16", "float32", "float64")
_NORMALIZATIONS = ("log1p", "standardize", "minmax")
_WAYS_TO_TREAT_MISSING = ("error", "drop", "nan", "mask")
_CLOCKS = ("hour_of_day", "day_of_year")


def _check_choice(word: Any, what: str, known: tuple[str, ...]) -> Any:
    if word not in known:
        raise ValueError(f"unknown {what} '{word}'{suggest(word, known)}")
    return word


Counts = Annotated[list[Count], BeforeValidator(as_list, json_schema_input_type=int | list[int])]
Finite = Annotated[float, Field(allow_inf_nan=False)]
Numbers = Annotated[list[Finite], BeforeValidator(as_list, json_schema_input_type=float | list[float])]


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
    clock: Texts = Field(default=[], examples=list(_CLOCKS))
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
    dtype: str | None = Field(default=None, examples=list(_DTYPES))
    """The type to store, such as `float32`. A value that overflows it is an error, and so is a fraction in an integer
    type. Default: the type of the decoded source, widened to fit all files and `missing`."""
    normalize: Texts = Field(default=[], examples=list(_NORMALIZATIONS))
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
        return [_check_choice(cycle, "clock", _CLOCKS) for cycle in cycles]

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
        return (
            _check_choice(value, "way to treat missing values", _WAYS_TO_TREAT_MISSING)
            if isinstance(value, str)
            else value
        )

    @field_validator("units", mode="before")
    @classmethod
    def _check_units(cls, value: Any) -> Any:
        """YAML reads the unit of a fraction, 1, as a number."""
        return str(value) if type(value) in (int, float) else value

    @field_validator("dtype")
    @classmethod
    def _check_dtype(cls, value: str | None) -> str | None:
        return value and _check_choice(value, "dtype", _DTYPES)

    @field_validator("normalize")
    @classmethod
    def _check_normalize(cls, steps: list[str]) -> list[str]:
        for step in steps:
            _check_choice(step, "normalization", _NORMALIZATIONS)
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


def check_fields(fields: dict[str, FieldSpec], container: str) -> list[str]:
    """Checks that the fields fit each other. Returns their names, each after the fields that it is made from."""
    if not any(field.store for field in fields.values()):
        raise ValueError("convert needs 'fields', with at least one that is stored, or 'like'")
    for name, field in fields.items():
        for other in field.from_:
            if other not in fields:
                raise ValueError(f"field '{name}' is made from '{other}', which is no field{suggest(other, fields)}")
        if field.ragged and field.store:
            _check_ragged(name, fields, container)
    try:
        return list(graphlib.TopologicalSorter({name: field.from_ for name, field in fields.items()}).static_order())
    except graphlib.CycleError as error:
        raise ValueError(f"fields are made from each other in a circle: {' → '.join(error.args[1])}") from None


def _check_ragged(name: str, fields: dict[str, FieldSpec], container: str) -> None:
    if container == "tfrecord":
        raise ValueError(f"field '{name}' is ragged, which 'format: tfrecord' cannot store; use hdf5, or 'pad'")
    for added in (name + suffix for suffix in SUFFIXES.values()):
        if added in fields and fields[added].store:
            raise ValueError(f"field '{added}' needs another name: batches give that one to an array about '{name}'")
    if (other := fields[name].indexes) is None:
        return
    if other not in fields:
        raise ValueError(f"field '{name}' indexes '{other}', which is no field{suggest(other, fields)}")
    if not (fields[other].ragged and fields[other].store):
        raise ValueError(f"field '{name}' indexes '{other}', which must then be stored, with 'ragged: true'")
