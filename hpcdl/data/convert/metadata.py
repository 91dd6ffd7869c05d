"""Stores dimensions, coordinates, units and times in a dataset, and reads the reference back for `like`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from hpcdl.data.convert.description import LIKE, ArrayStore, Description
from hpcdl.data.convert.layout import Layout
from hpcdl.data.convert.recipe import Recipe
from hpcdl.data.convert.static import Companions, dump_companions, load_companions, own_points
from hpcdl.data.convert.survey import Survey
from hpcdl.data.convert.timeline import regular_step
from hpcdl.data.convert.times import Times
from hpcdl.data.convert.units import conversion
from hpcdl.data.coordinates import COORDINATES, read_arrays
from hpcdl.data.manifest import Manifest, StoredCoordinate, StoredSeries, StoredTime, describe_file
from hpcdl.data.readers.base import Coordinate
from hpcdl.errors import HpcdlError
from hpcdl.store.atomic import replacing


def reference_of(folder: Path, manifest: Manifest) -> tuple[dict[str, Description], Companions]:
    """A dataset's reference and shared companions. Both are empty if it is from before coordinates were kept."""
    arrays = read_arrays(folder, manifest)
    stored = manifest["recipe"].get("reference", {})
    loaded = {key: Description.load(each, arrays) for key, each in stored.items()}
    companions = load_companions(manifest["recipe"].get("companions", {}), arrays)
    return {key: replace(each, file=LIKE) for key, each in loaded.items()}, companions


@dataclass(frozen=True)
class Metadata:
    """All that a manifest says about dimensions, coordinates, units and times."""

    reference: Mapping[str, Description]
    surveys: Sequence[Survey]
    """The inputs' surveys, in the order of the manifest's files."""
    series: StoredSeries
    like: Manifest | None
    static: set[str]
    companions: Companions

    def write(self, out: Path, manifest: Manifest, recipe: Recipe, layout: Layout) -> None:
        """Adds to the manifest, and writes the arrays that it then refers to."""
        arrays = ArrayStore()
        used = {key: each for key, each in sorted(self.reference.items()) if key.partition("/")[0] in recipe.fields}
        manifest["recipe"]["reference"] = {key: replace(each, file="").dump(arrays) for key, each in used.items()}
        if self.companions:
            manifest["recipe"]["companions"] = dump_companions(self.companions, arrays)
        for name, stored in manifest["fields"].items():
            if not (axes := self._axes(name, recipe, layout)):
                continue
            described = self.reference[axes.key]
            if any(axes.dims):
                stored["dims"] = axes.dims
            if any(axes.units):
                stored["units"] = axes.units[0] if len(set(axes.units)) == 1 else axes.units
            own = {
                str(number): axes.place(own_points(survey, axes.key), arrays)
                for number, survey in enumerate(self.surveys)
                if axes.key in survey["points"]
            }
            if coordinates := axes.place(described.chosen, arrays):
                stored["coordinates"] = coordinates
            if own:
                stored["own_coordinates"] = own
            if axes.tiles and (coordinates or own):
                stored["tiles"] = axes.tiles
        for name in self.static & manifest["fields"].keys():
            manifest["fields"][name]["static"] = True
        manifest["series"] = self.series
        if time := self.time:
            manifest["time"] = time
            arrays["time"] = np.concatenate(self._times[1])
            arrays["time_starts"] = np.cumsum([0, *map(len, self._times[1])])
        if arrays:
            with replacing(out / COORDINATES) as temporary, open(temporary, "wb") as file:
                np.savez(file, **arrays)  # type: ignore[arg-type]
            manifest["coordinates"] = describe_file(out / COORDINATES, COORDINATES)

    def _axes(self, name: str, recipe: Recipe, layout: Layout) -> "_FieldAxes | None":
        """How a field's axes come from its source's. None where a `map` or a grid has made something else of it."""
        spec = recipe.fields[name]
        if spec.map or spec.grid or spec.clock:
            return None
        if spec.from_:
            parents = [self._axes(other, recipe, layout) for other in spec.from_]
            if not (axes := parents[0]):
                return None
            units = [each.units[0] if each and len(set(each.units)) == 1 else "" for each in parents]
        else:
            texts = [source.text for source in spec.sources]
            sources = [self.reference.get(f"{name}/{texts.index(text)}") for text in texts]
            key, _ = self.surveys[0]["coordinate_of"].get(name, (f"{name}/0", None))
            if key != f"{name}/0":
                sources = [_as_source(self.reference[key], text, spec.units) for text in texts]
            if not (first := sources[0]):
                return None
            kept = [axis for axis in first.kept if axis != first.axis]
            dims = [first.dims[axis] or ("column" if first.roles[axis] == "column" else "") for axis in kept]
            gathered = int(bool(recipe.group_by) and first.axis is not None and spec.takes_any_length)
            dims = [""] * gathered + dims
            dims += [""] * (len(layout.fields[name].shape) - len(dims) - spec.stacked - bool(spec.window))
            axes = _FieldAxes(key, dims, {axis: at for at, axis in enumerate(kept, gathered)}, first.units, [])
            units = [each.units[0] if each else "" for each in sources]
        if spec.stacked:
            axes = replace(axes, dims=[*axes.dims, "channel"], units=units)
        if spec.tile:
            axes = replace(axes, tiles=[*layout.fields[name].counts])
        if spec.window:
            places = {axis: at + 1 for axis, at in axes.places.items()}
            axes = replace(axes, dims=["window", *axes.dims], places=places, tiles=axes.tiles and [1, *axes.tiles])
        return axes

    @cached_property
    def time(self) -> StoredTime | None:
        first, times = self._times
        if not first:
            return None
        time: StoredTime = {**first.stored(), "tiles": self.series["tiles"]}
        runs = [[times[file][start : start + count] for file, start, count in run] for run in self.series["runs"]]
        steps = np.concatenate([np.diff(np.concatenate(run)) for run in runs] or [np.empty(0)])
        if step := regular_step(steps):
            usual = steps[np.abs(steps - step) < step / 4]
            time["uneven"] = bool(np.ptp(usual) > max(4 * first.rounding, step / 1000))
            time["step"] = step if time["uneven"] or not np.ptp(usual) else float(usual.mean())
        earlier, uneven = self._step_of_like, bool(self.like and self.like.get("time", time).get("uneven"))
        # A few rows cannot tell months from 31 days, and a single row has no step at all.
        if earlier and (not steps.size or (step and uneven and abs(step - earlier) < earlier / 8)):
            time["step"], time["uneven"] = earlier, uneven
        return time

    def warnings(self, layout: Layout) -> list[str]:
        step, earlier = self.time.get("step") if self.time else None, self._step_of_like
        if layout.reach == (0, 0) or not (self.time and step and earlier) or abs(step - earlier) <= earlier / 8:
            return []
        unit = self.time["units"].partition(" since ")[0]
        return [
            f"a step of {self.time['name']} is {f'{step:g} {unit}'.strip()} here, but {earlier:g} in the dataset of "
            "'like', so windows and shifts span other lengths of time"
        ]

    @cached_property
    def _step_of_like(self) -> float | None:
        """The time step of the dataset of `like`, in the units of these files."""
        first, earlier = self._times[0], self.like.get("time") if self.like else None
        if not (first and earlier and "step" in earlier):
            return None
        if "seconds" in earlier and "seconds" in (own := first.stored()):
            return earlier["step"] * earlier["seconds"][0] / own["seconds"][0]
        try:
            change = conversion(earlier["units"], first.units, earlier["calendar"], first.calendar)
        except HpcdlError:
            return None
        return earlier["step"] * change.factor / change.divisor

    @cached_property
    def _times(self) -> tuple[Times | None, list[np.ndarray]]:
        """The first file's times, and the times of every file's rows in the units of those."""
        times = [Times.load(each["times"]) if each["times"] else None for each in self.surveys]
        if not (first := next(filter(None, times), None)):
            return None, []
        parts = []
        for each in times:
            try:
                parts.append(each.like(first).values if each else np.empty(0))
            except HpcdlError:
                parts.append(np.empty(0))
        return first, parts


def _as_source(owner: Description, name: str, units: str | None) -> Description:
    """Describes a coordinate that is used as a source. It has the axes of its `owner`, and units of its own."""
    coordinate = owner.coordinate(name)
    return replace(owner, units=[units if units and units != "ignore" else coordinate.units if coordinate else ""])


@dataclass(frozen=True)
class _FieldAxes:
    """How the axes of a stored sample come from those of a source."""

    key: str
    dims: list[str]
    places: dict[int, int]
    """Maps an axis of the source to one of the sample."""
    units: list[str]
    tiles: list[int]

    def place(self, coordinates: Sequence[Coordinate], arrays: ArrayStore) -> dict[str, StoredCoordinate]:
        placed: dict[str, StoredCoordinate] = {}
        for each in coordinates:
            removed = tuple(at for at, axis in enumerate(each.axes) if axis not in self.places)
            axes = [self.places[axis] for axis in each.axes if axis in self.places]
            placed[each.name] = {"axes": axes, "units": each.units, "array": arrays.keep(each.values.squeeze(removed))}
        return placed
