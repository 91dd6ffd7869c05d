"""Checks that the fields of a `convert` step fit each other."""

import graphlib
from typing import TYPE_CHECKING

from hpcdl.errors import suggest
from hpcdl.spec.collate import SUFFIXES

if TYPE_CHECKING:
    from hpcdl.spec.convert import FieldSpec


def check_fields(fields: dict[str, "FieldSpec"], container: str) -> list[str]:
    """The names, each after those that it is made from."""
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


def _check_ragged(name: str, fields: dict[str, "FieldSpec"], container: str) -> None:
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
