"""predictions.nc and predictions.zarr: predictions with their dates, coordinates and units, by the CF conventions."""

import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hpcdl.train.predict.forecaster import Forecaster
from hpcdl.train.predict.geometry import Geometry, without_ones
from hpcdl.train.predict.layout import FileLayout, ReservedArrays
from hpcdl.train.predict.parts import OutputColumn
from hpcdl.train.predict.samples import PredictedSamples
from hpcdl.train.predict.stores import PredictionStore
from hpcdl.train.predict.trained_model import SPREAD, TrainedModel


@dataclass
class _Axes:
    """Some dimensions of a variable with their lengths, and the further coordinates that lie along them."""

    dims: dict[str, int] = field(default_factory=dict)
    coordinates: list[str] = field(default_factory=list)

    def __add__(self, other: "_Axes") -> "_Axes":
        return _Axes(self.dims | other.dims, self.coordinates + other.coordinates)


class CfFile:
    """Lays out a NetCDF file or a Zarr store for the predictions."""

    def __init__(
        self,
        store: PredictionStore,
        samples: PredictedSamples,
        forecaster: Forecaster,
        model: TrainedModel,
        geometry: Mapping[str, Geometry],
    ) -> None:
        """`geometry` has that of each target, by the name of its predictions."""
        self._store, self._samples, self._rollout = store, samples, forecaster.rollout
        self._model, self._geometry, self._steps = model, geometry, forecaster.steps
        self._ends = ("_class", SPREAD) if forecaster.gives_spread else ("_class",)
        self._own_names = {name + end for name in model.targets for end in ("", *self._ends)} - {"time", "lead"}
        self._taken = {*self._own_names, "lead"}
        self._shared: dict[tuple, str] = {}
        self._leading: dict[int | None, _Axes] = {}
        self._indices = [samples.indices(split) for split in range(len(samples.datasets))]
        self._has_times = samples.datasets[0].time_units is not None and len(geometry) == len(model.targets)
        self._shift = next((each.shift for each in geometry.values()), 0)
        times = self._times(self._shift) if self._has_times else np.full(samples.total, np.nan)
        self._by_time = bool(np.isfinite(times).all()) and len(np.unique(times)) == len(times)
        """Whether `time` is the first dimension. It cannot be for tiles, or for runs that cover the same time."""
        self._order = np.argsort(times) if self._by_time else np.arange(samples.total)
        origins = [dataset.origins(some) for dataset, some in zip(samples.datasets, self._indices, strict=True)]
        self._files, self._rows = (np.concatenate(each)[self._order] for each in zip(*origins, strict=True))
        self._first = {"time" if self._by_time else self._unique_name("sample"): samples.total}
        self._origins: list[str] = []

    def create(self, columns: Mapping[str, OutputColumn]) -> FileLayout:
        """Writes the coordinates, reserves the variables of the predictions, and closes the store."""
        self._origins = self._write_origins()
        if self._steps:
            self._put("lead", {"lead": self._steps}, np.arange(1, self._steps + 1), long_name="number of the step")
        self._leading_axes(self._shift)
        arrays = {name: self._reserve(name, column) for name, column in columns.items()}
        self._store.close({"Conventions": "CF-1.11", "source": "hpcdl predict"})
        return FileLayout(arrays, self._order if self._by_time else None)

    def _reserve(self, name: str, column: OutputColumn) -> ReservedArrays:
        """Reserves the arrays of one column. Stacked sources get a variable each, since their units may differ."""
        end = "" if name in self._model.targets else next(filter(name.endswith, self._ends), "")
        target = name.removesuffix(end)
        geometry, shape = self._geometry.get(target), column.shape
        axes = self._leading_axes(geometry.shift if geometry else self._shift)
        if column.lengths is not None:
            axes = self._ragged_axes(target, axes, column.lengths)
        rule = self._model.targets.get(target, {}).get("classes")
        class_axis = self._model.targets.get(target, {}).get("class_axis", -1)
        has_class_axis = rule == "argmax" and class_axis in (1, -1)
        parts = {name if name in self._own_names else self._unique_name(name): ""}
        if geometry and without_ones(shape) == without_ones(geometry.shape):
            if rule is None and geometry.channels:
                names = (self._unique_name(f"{target}_{channel}{end}") for channel in geometry.channels)
                parts = {each: geometry.units(at) for at, each in enumerate(names)}
            elif rule is None:
                parts = dict.fromkeys(parts, geometry.units())
            own = self._field_axes(target, geometry, rule is None and bool(geometry.channels))
        elif geometry and has_class_axis and end != "_class" and len(shape) == len(geometry.shape) + 1:
            come_first = class_axis == 1  # of a batch
            classes = _Axes({self._dimension("class", shape[0 if come_first else -1]): 0})
            own = self._field_axes(target, geometry, False)
            own = classes + own if come_first else own + classes
            own.dims = dict(zip(own.dims, shape, strict=True))
        else:
            own = _Axes({self._unique_name(f"{name}_axis{axis}"): length for axis, length in enumerate(shape)})
        axes += own
        attributes: dict[str, Any] = {"coordinates": " ".join(axes.coordinates)}
        attributes |= {"_FillValue": np.nan} if column.dtype.kind == "f" else {}
        if end == SPREAD:
            attributes["long_name"] = "standard deviation over the members of the ensemble"
            # The spread of dates is a duration.
            parts = {each: units.partition(" since ")[0] for each, units in parts.items()}
        chunk_rows = [
            self._store.reserve(each, axes.dims, column.dtype, attributes | ({"units": units} if units else {}))
            for each, units in parts.items()
        ]
        return ReservedArrays(list(parts), chunk_rows[0])

    def _ragged_axes(self, target: str, samples: _Axes, lengths: np.ndarray) -> _Axes:
        """The axes of a CF contiguous ragged array. It writes the variable that counts each sample's rows."""
        if (key := (target, "rows")) not in self._shared:
            self._shared[key] = rows = self._unique_name(f"{target}_row")
            about = {"sample_dimension": rows, "long_name": f"number of the sample's rows along {rows}"}
            self._put(self._unique_name(f"{target}_count"), samples.dims, lengths[self._order], **about)
        return _Axes({self._shared[key]: int(lengths.sum())}, samples.coordinates)

    def _write_origins(self) -> list[str]:
        datasets, names = (
            self._samples.datasets,
            [self._unique_name(each) for each in ("split", "origin_file", "origin_index")],
        )
        splits = np.repeat([each.split for each in datasets], self._samples.counts)[self._order]
        files = self._unique_name("files")
        self._put(files, {files: len(datasets[0].files)}, np.array(datasets[0].files))
        self._put(names[0], self._first, splits)
        self._put(names[1], self._first, self._files, long_name=f"number of the sample's file in {files}")
        self._put(names[2], self._first, self._rows, long_name="index of the sample in its file")
        return names

    def _leading_axes(self, shift: int) -> _Axes:
        """The axes of the samples and the leads. A target that is valid at other times than the first has its own."""
        key = shift if self._has_times else None
        if key not in self._leading:
            is_first, dataset = not self._leading, self._samples.datasets[0]
            axes = _Axes(dict(self._first), list(self._origins))
            if key is not None:
                attributes = {
                    "standard_name": "time",
                    "units": dataset.time_units or "",
                    "calendar": dataset.calendar or "",
                }
                time = self._unique_name("time")
                axes = _Axes({time: self._samples.total}) if self._by_time and not is_first else axes
                self._put(time, axes.dims, self._times(shift)[self._order], **attributes)
                axes.coordinates += [time] * (not self._by_time)
                if self._steps and (rollout := self._rollout):
                    valid = np.stack([self._times(shift + lead * rollout.rows) for lead in range(self._steps)], axis=1)
                    axes.coordinates.append(name := self._unique_name("valid_time"))
                    self._put(name, axes.dims | {"lead": self._steps}, valid[self._order], **attributes)
            self._leading[key] = axes + _Axes({"lead": self._steps} if self._steps else {})
        return self._leading[key]

    def _times(self, rows: int) -> np.ndarray:
        pairs = zip(self._samples.datasets, self._indices, strict=True)
        return np.concatenate([each.times(indices, rows) for each, indices in pairs])

    def _field_axes(self, target: str, geometry: Geometry, without_channels: bool) -> _Axes:
        """The axes of one sample of a target. It writes their coordinates, unless another target has the same."""
        values = geometry.values(int(self._files[0]), int(self._rows[0]))
        shape, axes = geometry.shape[: -1 if without_channels else None], _Axes()
        for axis, length in enumerate(shape):
            dim = geometry.dims[axis] or f"{target}_axis{axis}"
            if dim in values and geometry.axes_of(dim) == [axis] and not geometry.varies:
                dim = self._coordinate(dim, {}, values.pop(dim), geometry)
            else:
                dim = self._dimension(f"{dim}_index" if dim in values else dim, length, axes.dims)
            axes.dims[dim] = length
        for name, points in values.items():
            along = dict(list(axes.dims.items())[axis] for axis in geometry.axes_of(name))
            if geometry.varies:
                points, along = self._of_each_sample(name, geometry, points), self._first | along
            # A single value, such as a level, is that of the first of several stacked sources.
            if geometry.axes_of(name) or not geometry.channels:
                axes.coordinates.append(self._coordinate(name, along, points, geometry, is_dimension=False))
        return axes

    def _of_each_sample(self, name: str, geometry: Geometry, like: np.ndarray) -> np.ndarray:
        unknown = np.full(like.shape, "" if like.dtype.kind == "U" else np.nan)
        origins = zip(self._files.tolist(), self._rows.tolist(), strict=True)
        return np.stack([geometry.values(*origin).get(name, unknown) for origin in origins])

    def _coordinate(
        self, name: str, dims: dict[str, int], values: np.ndarray, geometry: Geometry, *, is_dimension: bool = True
    ) -> str:
        units, role = geometry.coordinates[name]["units"], geometry.roles.get(name, "")
        key = (name, is_dimension, tuple(dims), units, values.dtype.str, values.tobytes())
        if key not in self._shared:
            self._shared[key] = own = self._unique_name(name)
            standard = role if role in ("latitude", "longitude") else ""
            self._put(own, {own: len(values)} if is_dimension else dims, values, units=units, standard_name=standard)
        return self._shared[key]

    def _dimension(self, name: str, length: int, beside: Mapping[str, int] | None = None) -> str:
        """The name of a dimension without a coordinate."""
        if self._shared.get((name, length)) in (None, *(beside or {})):
            self._shared[name, length] = self._unique_name(name)
        return self._shared[name, length]

    def _unique_name(self, wanted: str) -> str:
        """Reserves a name: the wanted one, or else the first like it that is free."""
        wanted = re.sub(r"[^\w.-]+", "_", wanted).strip("_") or "_"
        names = itertools.chain([wanted], (f"{wanted}_{number}" for number in itertools.count(2)))
        self._taken.add(name := next(name for name in names if name not in self._taken))
        return name

    def _put(self, name: str, dims: Mapping[str, int], values: np.ndarray, **attributes: str) -> None:
        self._store.put(name, dims, values, {key: text for key, text in attributes.items() if text})
