"""Fields that do not change with time, and the values of those that are not read from each input.

Those are coordinates, which come from the reference, and shared companions, which the dataset of `like` carries.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from hpcdl.data.convert.columns import Constant, OpenInput
from hpcdl.data.convert.description import ArrayStore, Description, load_coordinate
from hpcdl.data.convert.recipe import Recipe, digest
from hpcdl.data.convert.survey import Survey, SurveyedInput
from hpcdl.data.convert.survey_all import SurveyResult
from hpcdl.data.convert.units import conversion
from hpcdl.data.readers import errors_at
from hpcdl.data.readers.base import Coordinate, plain_dtype
from hpcdl.errors import HpcdlError

Companions = dict[str, np.ndarray]
"""The values of shared companions, by the key of the source."""


def static_fields(recipe: Recipe, found: SurveyResult) -> set[str]:
    """The fields that do not change with time, which are those without an axis of samples.

    If no field has such an axis, the files are the rows, and only what all files share is static.
    """
    along_rows = {name for survey in found.surveys for name, form in survey["forms"].items() if not form["per_file"]}
    static = {*recipe.carried, *found.files[0].input.shared, *found.surveys[0]["coordinate_of"]}
    for name, spec in recipe.fields.items():
        if (spec.source and along_rows and name not in along_rows) or (spec.from_ and static.issuperset(spec.from_)):
            static.add(name)
        if spec.shift or spec.window:
            static.discard(name)
    return static & recipe.fields.keys()


def with_constants(found: SurveyResult, recipe: Recipe, carried: Companions) -> SurveyResult:
    """Gives each input its constants, and its survey their forms."""
    arrays, surveys, constants = ArrayStore(), [], []
    common = {key: Constant(each, each.shape) for key, each in carried.items() if _field(key) in recipe.carried}
    for file, survey in zip(found.files, found.surveys, strict=True):
        with errors_at(file.input.name):
            constants.append(own := common | _coordinates(survey, recipe, found.reference, arrays))
        forms = dict(survey["forms"])
        for name in dict.fromkeys(map(_field, own)):
            parts = [each for key, each in own.items() if _field(key) == name]
            shape = [*parts[0].shape, *[len(parts)] * recipe.fields[name].stacked]
            if recipe.fields[name].takes_any_length and not recipe.fields[name].map and shape:
                shape[0] = -1
            dtype = np.result_type(*(plain_dtype(each.values.dtype) for each in parts))
            forms[name] = {"shape": shape, "dtype": dtype.str, "per_file": True}
        surveys.append(Survey(**{**survey, "forms": forms}))
    if common and any(survey["points"] for survey in surveys):
        names = ", ".join(f"'{name}'" for name in sorted(recipe.carried))
        found.timeline.warnings.append(f"{names} comes from the dataset of 'like', and describes its points, not these")

    def given(each: SurveyedInput, number: int) -> SurveyedInput:
        if not (own := constants[number]):
            return each
        identity = digest(each.identity, {key: constant.identity for key, constant in own.items()})
        return replace(each, identity=identity, constants=own)

    timeline = replace(found.timeline, inputs=[given(each, each.number) for each in found.timeline.inputs])
    return SurveyResult([given(each, at) for at, each in enumerate(found.files)], surveys, found.reference, timeline)


def _field(key: str) -> str:
    return key.partition("/")[0]


def _coordinates(
    survey: Survey, recipe: Recipe, reference: Mapping[str, Description], arrays: ArrayStore
) -> dict[str, Constant]:
    """The values of the fields whose sources are coordinates, at every point of the sample that they describe.

    `arrays` keeps equal values once.
    """
    constants = {}
    for name, (key, shape) in survey["coordinate_of"].items():
        spec, owner = recipe.fields[name], reference[key]
        axes = [axis for axis in owner.kept if axis != owner.axis]
        for position, source in enumerate(spec.sources):
            coordinate = owner.coordinate(source.path)
            assert coordinate
            with errors_at(f"field '{name}'"):
                units = coordinate.units if spec.units in (None, "ignore") else spec.units
                if key in survey["points"]:
                    coordinate = _counterpart(coordinate, own_points(survey, key))
                values = coordinate.values
                if coordinate.units and units and spec.units != "ignore":
                    values = conversion(coordinate.units, units).apply(values)
            order = sorted(range(values.ndim), key=coordinate.axes.__getitem__)
            sizes = [values.shape[coordinate.axes.index(axis)] if axis in coordinate.axes else 1 for axis in axes]
            values = arrays[arrays.keep(values.transpose(order).reshape(sizes))]
            constants[f"{name}/{position}"] = Constant(values, tuple(shape))
    return constants


def own_points(survey: Survey, key: str) -> list[Coordinate]:
    """The coordinates of a source whose points are not those of the reference."""
    arrays = ArrayStore.load(survey["arrays"])
    return [load_coordinate(each, arrays) for each in survey["points"][key]]


def _counterpart(coordinate: Coordinate, own: Sequence[Coordinate]) -> Coordinate:
    alike = [each for each in own if each.name == coordinate.name]
    if not (alike := alike or [each for each in own if each.role == coordinate.role]):
        raise HpcdlError(f"the file has other points than the first, and no {coordinate.name} for them")
    return alike[0]


def read_companions(recipe: Recipe, file: SurveyedInput) -> Companions:
    """The values of the shared companions: sliced, and in the order and the units of the reference."""
    names = sorted((file.input.shared | recipe.carried) & recipe.fields.keys())
    with OpenInput(file.input, recipe, file.notes, file.adjustments, file.constants) as opened:
        return {
            f"{name}/{position}": np.asanyarray(column.read(range(1)))[0, ...]
            for name in names
            if not recipe.fields[name].grid
            for position, column in enumerate(opened.columns(name) or [])
        }


def dump_companions(companions: Companions, arrays: ArrayStore) -> dict[str, dict[str, str]]:
    return {
        key: {"values": arrays.keep(np.array(np.ma.getdata(each), order="C"))}
        | ({"missing": arrays.keep(np.ma.getmaskarray(each))} if np.ma.is_masked(each) else {})
        for key, each in companions.items()
    }


def load_companions(record: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Companions:
    return {
        key: np.ma.array(arrays[each["values"]], mask=arrays[each["missing"]])
        if "missing" in each
        else arrays[each["values"]]
        for key, each in record.items()
    }
