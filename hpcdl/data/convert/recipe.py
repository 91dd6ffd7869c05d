"""What decides a dataset's samples, apart from the files: its fields, with those of `like`, and the user's code."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from hpcdl.data import functions
from hpcdl.data.manifest import Manifest
from hpcdl.errors import HpcdlError
from hpcdl.spec.convert import ConvertSpec, Table
from hpcdl.spec.field import FieldSpec, check_fields

# Raise this when the same recipe and files would give other shards, so that none of the old ones is reused.
_VERSION = 2


def digest(*parts: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


@dataclass(frozen=True)
class Recipe:
    """The fields of a conversion, and the keys of the step that decide how they are read."""

    fields: dict[str, FieldSpec]
    """The fields, each after those that it is made from."""
    reader: str | None = None
    where: str | None = None
    table: Table | None = None
    sparse: bool = False
    optional: frozenset[str] = field(default_factory=frozenset)
    """Fields taken from `like`, which are left out if the files lack them."""
    carried: frozenset[str] = field(default_factory=frozenset)
    """Fields taken from `like` with the values of their shared companions."""
    by_period: bool = False
    """Whether the splits go by a coordinate. That changes no sample, so it is no part of `identity`."""
    scratch: Path | None = None
    """Where compressed sources are unpacked, for all workers. It is no part of `identity` either."""
    group_by: str | None = None

    @property
    def stored(self) -> list[str]:
        return [name for name, spec in self.fields.items() if spec.store]

    @property
    def filters(self) -> bool:
        """Whether samples may be left out."""
        return bool(self.where) or any(spec.missing == "drop" for spec in self.fields.values())

    @cached_property
    def as_table(self) -> Table | None:
        """How to read text as a table, if the step says so or its sources are numbered columns.

        A trajectory in text is then read as a table too.
        """
        names = {source.path for spec in self.fields.values() for source in spec.sources}
        return self.table or (Table() if any(name.isdecimal() or name == "columns" for name in names) else None)

    @cached_property
    def identity(self) -> str:
        """A digest of the recipe, which covers the content of the user's code but not its path."""
        fields = {
            name: {**spec.dump(), "map": spec.map and functions.fingerprint(spec.map), "files": bool(spec.files)}
            for name, spec in self.fields.items()
        }
        code = [reference and functions.fingerprint(reference) for reference in (self.reader, self.where)]
        reading = [self.table and self.table.dump(), self.sparse, sorted(self.optional), *filter(None, [self.group_by])]
        return digest(_VERSION, fields, code, *reading)

    def without(self, lacking: set[str]) -> "Recipe":
        """This recipe without the `lacking` fields, and without those that are made from them."""
        kept: dict[str, FieldSpec] = {}
        for name, spec in self.fields.items():
            if name not in lacking and set(spec.from_) <= set(kept):
                kept[name] = spec
            elif name not in self.optional:
                raise HpcdlError(f"field '{name}' is made from {', '.join(spec.from_)}, which the files lack")
        for name, spec in kept.items():
            if spec.indexes and spec.store and spec.indexes not in kept:
                raise HpcdlError(f"field '{name}' indexes '{spec.indexes}', which the files lack")
        is_read = any(spec.source and name not in self.carried for name, spec in kept.items())
        if not any(spec.store for spec in kept.values()) or (self.optional and not is_read):
            raise HpcdlError(f"the files have none of the fields of 'like': {', '.join(self.stored)}")
        return replace(self, fields=kept)


def make_recipe(spec: ConvertSpec, base: Path, like: tuple[Path, Manifest] | None) -> Recipe:
    def located(each: FieldSpec, folder: Path) -> FieldSpec:
        return each.model_copy(update={"map": str(folder / each.map)}) if each.map else each

    fields = {}
    if like:
        stored = like[1]["recipe"]["fields"]
        if stored.keys() - spec.fields.keys():  # or else the step's own order holds, as for the shards made without it
            fields = {name: located(FieldSpec.model_validate(each), like[0]) for name, each in stored.items()}
    fields |= {name: located(each, base) for name, each in spec.fields.items()}
    try:
        order = check_fields(fields, spec.format)
    except ValueError as error:
        raise HpcdlError(str(error)) from None
    reader, where = (reference and str(base / reference) for reference in (spec.reader, spec.where))
    optional = frozenset(fields.keys() - spec.fields.keys())
    recipe = Recipe({name: fields[name] for name in order}, reader, where, spec.table, spec.sparse, optional)
    carried = optional & {key.partition("/")[0] for key in (like[1]["recipe"].get("companions", ()) if like else ())}
    group_by = spec.group_by or (like[1]["recipe"].get("group_by") if like else None)
    recipe = replace(recipe, carried=carried, by_period=bool(spec.periods), group_by=group_by)
    # The other companions of the earlier dataset describe its own files, not these.
    return recipe.without({name for name in optional - carried if fields[name].files})
