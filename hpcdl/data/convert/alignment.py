"""Compares an input's sources with the reference, and works out the adjustments that make them match it.

The reference is the first file that has a source, or the dataset of `like`.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from hpcdl.data.convert.description import LIKE, Description, pair_coordinates
from hpcdl.data.convert.points import Pair, are_same, find_points, in_units_of
from hpcdl.data.convert.units import IncompatibleUnits, Linear, UnknownUnits, conversion
from hpcdl.data.convert.views import Adjustment, adjusted, full_index
from hpcdl.data.readers.base import TEXT, Coordinate, Variable
from hpcdl.data.readers.coordinates import role_of
from hpcdl.errors import HpcdlError
from hpcdl.spec.field import FieldSpec
from hpcdl.spec.source import Source

_FIRST_PART = "its first part"

FindingKind = Literal["reordered", "converted", "warnings"]
Finding = tuple[str, FindingKind, str]
"""A field's name, the key of results.json that reports the finding, and its text, which names no file."""


@dataclass(frozen=True)
class FieldSource:
    """One source of a field."""

    key: str
    name: str
    spec: FieldSpec
    source: Source


@dataclass
class Aligner:
    """Collects the adjustments and the findings of one input.

    Its own sources must be aligned before those of its companions.
    """

    reference: Mapping[str, Description]
    adjustments: dict[str, Adjustment] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    described: dict[str, tuple[FieldSource, Description]] = field(default_factory=dict)
    """Each source with its description after the adjustment, by its key."""
    elsewhere: set[str] = field(default_factory=set)
    """The keys of the sources whose points are not those of the reference."""

    def find_time_axis(self, subject: FieldSource, variable: Variable) -> None:
        """Adds an axis of time to a file of a single time, if the field or the reference has such an axis."""
        reference, axis = self.reference.get(subject.key), subject.spec.axis
        times = [each for each in variable.coordinates if each.role == "time"]
        if not times or any(each.axes for each in times) or "time" in map(role_of, variable.dims):
            return
        if isinstance(axis, str) and role_of(axis) == "time":
            self._adjust(f"{subject.key}/0")["time_axis"] = axis
        elif reference and reference.roles[:1] == ["time"] and len(reference.dims) == len(variable.shape) + 1:
            self._adjust(f"{subject.key}/0")["time_axis"] = reference.dims[0]

    def orient(self, subject: FieldSource, variable: Variable) -> None:
        """Puts the axes of the first part in the reference's order, which the slice and `axis` refer to."""
        own = Description.of(variable, full_index(subject.source.index, variable), None)
        reference = self.reference.get(subject.key)
        name = subject.spec.axis if isinstance(subject.spec.axis, str) else None
        if name and name not in own.dims:
            paired = own.pair_axes(reference, by_position=True).items() if reference else ()
            named = [axis for axis, at in paired if reference and reference.dims[at] == name]
            named += [axis for axis, role in enumerate(own.roles) if role == role_of(name)]
            if named and own.dims[named[0]]:
                self._adjust(f"{subject.key}/0")["axis"] = own.dims[named[0]]
        for other in [reference] if reference else self._accompanied(subject):
            axes = own.pair_axes(other, by_position=bool(reference))
            if not len(axes) == len(own.dims) == len(other.dims) or own.index != other.index:
                continue
            order = sorted(axes, key=axes.__getitem__)
            is_sliced = set(own.index) - {"::"}
            # Where a name picks the axis of the samples, that one may lie anywhere.
            others = [axis for axis in order if is_sliced or not name or axes[axis] != other.axis]
            is_by_number = not reference and isinstance(subject.spec.axis, int)
            if others != sorted(others) and not is_by_number:
                self._transpose(subject, f"{subject.key}/0", own, other, order, must=bool(reference))
            return

    def align_part(self, subject: FieldSource, number: int, part: Variable, first: Variable, axis: int) -> None:
        """Makes a later part match the first, on all axes but the one along which they are joined."""
        key, everything = f"{subject.key}/{number}", [slice(None)] * len(first.shape)
        if len(part.shape) != len(first.shape):
            return
        other = replace(Description.of(first, everything, axis), file=_FIRST_PART)
        axes = (own := Description.of(part, everything, axis)).pair_axes(other, by_position=True)
        if (order := sorted(axes, key=axes.__getitem__)) != sorted(order):
            self._transpose(subject, key, own, other, order, must=True)
            part = adjusted(part, self.adjustments[key])
        if first.column_units:
            other = replace(other, units=list(first.column_units))
        own, index = self._reorder(subject, key, Description.of(part, everything, axis), everything, [other])
        self._compare(subject, own, other)
        self._convert(subject, key, part, index, other.units, other)

    def align(self, subject: FieldSource, variable: Variable, axis: int | None) -> None:
        """Makes a whole source match the reference in its points and units.

        `axis` is the one that counts the samples, before slicing.
        """
        given, reference = full_index(subject.source.index, variable), self.reference.get(subject.key)
        own = Description.of(variable, given, axis)
        if subject.spec.grid or (subject.spec.takes_any_length and not subject.spec.map):
            varying = own.kept[axis is not None :][:1]
            own = replace(own, whole=[each for each in own.whole if not set(varying) & set(each.axes)]).choosing(given)
        beside = self._accompanied(subject)
        own, index = self._reorder(subject, subject.key, own, given, [*beside, *filter(None, [reference])])
        if reference:
            axes = own.pair_axes(reference, by_position=True)
            order = [axes[at] for at in own.kept if axes.get(at) in reference.kept]
            if order != sorted(order, key=reference.kept.index):
                raise _other_axes(own, reference)
            if self._compare(subject, own, reference):
                self.elsewhere.add(subject.key)
        for other in beside[:1]:
            self._compare(subject, own, other, is_companion=True)
        units = list(np.array(variable.column_units)[index[-1]].ravel()) if variable.column_units else own.units
        target = reference.units if reference else list(map(str, units))
        if subject.spec.units not in (None, "ignore"):
            target = [subject.spec.units or ""]
            if reference and any(_differ(each, target[0], reference.calendar) for each in reference.units):
                raise HpcdlError(
                    f"'units' is {target[0]}, but the values of {reference.file} are in {reference.units[0]}"
                )
        self._convert(subject, subject.key, variable, index, target, reference)
        self.described[subject.key] = subject, replace(own, units=target)

    def _accompanied(self, subject: FieldSource) -> list[Description]:
        """The sources that a companion is compared with: those of the file that it accompanies."""
        own = [each for other, each in self.described.values() if not other.spec.files and each.whole]
        return [replace(each, file="the file that it accompanies") for each in own] if subject.spec.files else []

    def _adjust(self, key: str) -> Adjustment:
        return self.adjustments.setdefault(key, {})

    def _note(self, subject: FieldSource, kind: FindingKind, text: str) -> None:
        self.findings.append((subject.name, kind, text))

    def _transpose(
        self, subject: FieldSource, key: str, own: Description, other: Description, order: list[int], *, must: bool
    ) -> None:
        """Records a new order of the axes, if coordinates confirm it. Names such as dim0 and dim1 are not enough."""
        known = {axis for each in own.whole for axis in each.axes}
        if all(axis in known or own.roles[axis] == "time" for at, axis in enumerate(order) if at != axis):
            self._adjust(key)["transpose"] = order
            self._note(subject, "reordered", f"the axes ({', '.join(own.dims)}) of {subject.source.path}")
        elif must:
            raise _other_axes(own, other)

    def _reorder(
        self, subject: FieldSource, key: str, own: Description, given: Sequence[int | slice], others: list[Description]
    ) -> tuple[Description, list[int | slice | np.ndarray]]:
        """Reorders a source's points to those of the first of `others` that has the same ones.

        Returns the new description, and the index that reads the points in that order.
        """
        index: list[int | slice | np.ndarray] = list(given)
        settled: set[int] = set()
        for other in others:
            is_companion = subject.spec.files and key == subject.key and other is not self.reference.get(key)
            axes = own.pair_axes(other, by_position=not is_companion)
            for axis, places in _matches(own, other, axes, given, with_samples=bool(is_companion)):
                if axis not in settled and places is not None:
                    index[axis] = places
                    self._adjust(key).setdefault("take", {})[str(axis)] = places.tolist()
                    what = own.dims[axis] or "the columns"
                    self._note(subject, "reordered", what + f" of {subject.source.path}" * bool(own.dims[axis]))
                settled.add(axis)
        return own.choosing(index), index

    def _compare(self, subject: FieldSource, own: Description, other: Description, is_companion: bool = False) -> bool:
        """Warns if two sources have different points, and returns whether they do.

        A companion may have a finer or a coarser grid, or another slice.
        """
        axes = own.pair_axes(other, by_position=not is_companion)
        differing = []
        for mine, theirs in pair_coordinates(own.chosen, other.chosen, axes):
            if is_companion:
                same_slice = all(own.index[axis] == other.index[axes[axis]] for axis in mine.axes)
                counts = mine.values.size > 1 and mine.values.shape == theirs.values.shape and same_slice
                counts = counts and all(own.roles[axis] != "time" for axis in mine.axes) and mine.role != "time"
            else:
                counts = own.is_fixed(mine)
            if counts and not own.only_counts(mine) and not are_same(mine, theirs):
                differing.append(mine)
        if differing:
            what = "names" if differing[0].role == "column" else "points"
            names = " and ".join(each.name for each in differing).replace("column", "the columns")
            whose = other.file if is_companion or other.file in (_FIRST_PART, LIKE) else "the first file"
            self._note(subject, "warnings", f"{names} of {subject.source.path}: other {what} than in {whose}")
        return bool(differing)

    def _convert(
        self,
        subject: FieldSource,
        key: str,
        variable: Variable,
        index: Sequence[int | slice | np.ndarray],
        target: list[str],
        other: Description | None,
    ) -> None:
        grid = subject.spec.grid
        # Positions stay in the units of a box that comes from the same file.
        in_own_box = grid and isinstance(grid.box, str) and subject.source.text != grid.weights
        if subject.spec.units == "ignore" or variable.dtype == TEXT or in_own_box:
            return
        given = variable.column_units or (variable.units,)
        chosen = np.ravel(np.arange(len(given))[index[-1]]).tolist() if variable.column_units else [0]
        changes = [Linear()] * len(given)
        wanted = target * len(chosen) if len(target) == 1 else target if len(target) == len(chosen) else []
        for at, units in zip(chosen, wanted, strict=False):
            path = str(variable.coordinates[0].values[at]) if variable.column_units else subject.source.path
            if not given[at] and subject.spec.units:
                self._note(subject, "warnings", f"{path} has no units, and is taken to be in {units}")
                continue
            changes[at] = self._change(subject, path, variable, (given[at], units), other)
        if any(change.changes for change in changes):
            self._adjust(key)["linear"] = [list(change) for change in changes]
            is_fine = "since" in "".join(given) or variable.dtype.kind != "f"
            self._adjust(key)["dtype"] = "float64" if is_fine else np.result_type(variable.dtype, np.float32).name

    def _change(
        self, subject: FieldSource, path: str, variable: Variable, units: tuple[str, str], other: Description | None
    ) -> Linear:
        own, target = units
        whose = other.file if other and not subject.spec.units else "'units'"
        if own != target and any(each.startswith(("datetime64", "timedelta64")) for each in units):
            plain = [each or "plain numbers" for each in units]
            raise HpcdlError(f"it does not fit {whose}: it has {plain[1]} in one and {plain[0]} in the other")
        try:
            change = conversion(own, target, variable.calendar, other.calendar if other else variable.calendar)
        except UnknownUnits as error:
            both = f"{path} is in {own or 'no units'}, not in {target or 'no units'} like the others"
            self._note(subject, "warnings", f"{both}, and was not converted: {error}")
            return Linear()
        except IncompatibleUnits as error:
            raise HpcdlError(
                f"it is in {own}, but in {target} in {whose}, and {error}; "
                "if the numbers do mean the same, give the field 'units: ignore'"
            ) from None
        change = change._replace(offset=0.0) if variable.is_difference else change
        if change.changes:
            self._note(subject, "converted", f"{path} from {own} to {target}")
        return change


def _differ(units: str, target: str, calendar: str) -> bool:
    try:
        return conversion(units, target, calendar, calendar).changes
    except HpcdlError as error:
        return isinstance(error, IncompatibleUnits)


def _other_axes(own: Description, other: Description) -> HpcdlError:
    axes = [f"({', '.join(each.dims)})" for each in (other, own)]
    return HpcdlError(f"it does not fit {other.file}: it has the axes {axes[0]} in one and {axes[1]} in the other")


def _matches(
    own: Description, other: Description, axes: dict[int, int], given: Sequence[int | slice], *, with_samples: bool
) -> Iterator[tuple[int, np.ndarray | None]]:
    """The axes that hold the points which `other` chose, each with their indices, or None if the slice gives them."""

    def counts(each: Coordinate) -> bool:
        along_samples = each.axes == (own.axis,) and "time" not in (each.role, own.roles[each.axes[0]])
        return own.is_fixed(each) or (with_samples and along_samples)

    chosen = list(pair_coordinates([*filter(counts, own.chosen)], other.chosen, axes))
    whole = list(pair_coordinates([*filter(counts, own.whole)], other.whole, axes))
    found = set()
    for axis in sorted({each.axes[0] for each, _ in chosen if len(each.axes) == 1}):
        triples = [(one, two) for one, two in zip(chosen, whole, strict=True) if one[0].axes == (axis,)]
        if all(own.only_counts(one[0]) and are_same(*one) for one, _ in triples):
            continue
        if all(are_same(*one) for one, _ in triples):
            found.add(axis)
            yield axis, None
            continue
        # Stations may be numbered 0, 1, 2 in every file, and known only by their names or places.
        named = [each for each in triples if not each[0][0].is_dimension]
        for some in filter(None, (triples, named, [each for each in triples if each[0][0].is_dimension])):
            sliced, everything = [one for one, _ in some], [two for _, two in some]
            plain = np.ravel(np.arange(len(everything[0][0].values))[given[axis]])
            places = _find(sliced, everything, plain, own.index[axis] == other.index[axes[axis]])
            if places is not None:
                found.add(axis)
                yield axis, None if np.array_equal(places, plain) else places
                break
    yield from _flips([(one, two) for one, two in zip(chosen, whole, strict=True)], found, given)


def _find(chosen: list[Pair], whole: list[Pair], plain: np.ndarray, same_slice: bool) -> np.ndarray | None:
    """The indices that read the reference's points along one axis, or None if the file lacks some.

    `plain` is what the slice would choose. Points outside it are only taken if the axis as a whole is the same.
    """
    if len(plain) != len(chosen[0][1].values) or not len(plain):
        return None
    if (places := find_points(chosen)) is not None:
        return plain[places]
    own, other = whole[0]
    is_same_axis = len(own.values) == len(other.values) and find_points(whole) is not None
    if same_slice and (is_same_axis or own.role == "column"):
        return find_points([(mine, wanted) for (mine, _), (_, wanted) in zip(whole, chosen, strict=True)])
    return None


def _flips(
    pairs: list[tuple[Pair, Pair]], found: set[int], given: Sequence[int | slice]
) -> Iterator[tuple[int, np.ndarray]]:
    """The axes of a curvilinear grid that must be reversed, each with its indices.

    Such a grid has coordinates on several axes at once, so no other change of order is tried.
    """
    grids = [(one, two) for one, two in pairs if len(one[0].axes) > 1]
    if all(are_same(*one) for one, _ in grids):
        return
    sizes = {axis: size for _, (each, _) in grids for axis, size in zip(each.axes, each.values.shape, strict=True)}
    free = [axis for axis in sizes if axis not in found]
    for flipped in (some for count in range(len(free)) for some in itertools.combinations(free, count + 1)):
        places = {
            axis: np.ravel(np.arange(size)[:: -1 if axis in flipped else 1][given[axis]])
            for axis, size in sizes.items()
        }
        tried = (
            (replace(each, values=each.values[np.ix_(*(places[axis] for axis in each.axes))]), wanted)
            for (_, wanted), (each, _) in grids
        )
        if all(are_same(*pair) for pair in tried):
            yield from ((axis, places[axis]) for axis in flipped)
            return


def joined_coordinates(parts: Sequence[Variable], axis: int) -> tuple[Coordinate, ...]:
    """The coordinates of aligned parts that are laid end to end. One that some part lacks is left out."""
    filled = [part for part in parts if part.shape[axis]] or list(parts)
    joined = []
    for first in filled[0].coordinates:
        if axis not in first.axes:
            joined.append(first)
            continue
        same = {at: at for at in first.axes}
        pairs = [next(pair_coordinates([first], part.coordinates, same), None) for part in filled]
        pieces = [piece for pair in pairs if pair and (piece := in_units_of(pair[1], first))]
        if len(pieces) == len(filled) and len(first.axes) == 1:
            joined.append(replace(first, values=np.concatenate([piece.values for piece in pieces])))
    return tuple(joined)
