"""Deposits particles on a mesh. Cell i spans [i, i + 1) cell widths from the origin."""

import itertools
import math
from dataclasses import replace

import numpy as np

from hpcdl.data.convert.columns import Column, OpenInput
from hpcdl.data.readers.base import TEXT
from hpcdl.errors import HpcdlError
from hpcdl.spec.field import FieldSpec, Grid
from hpcdl.spec.source import parse_source

_PARTICLES_PER_READ = 1 << 20
_PARTICLES_PER_PASS = 1 << 14


class Particles:
    """The sources of a gridded field: arrays of positions, which give a mesh each, or one column per axis."""

    def __init__(self, opened: OpenInput, name: str, spec: FieldSpec, grid: Grid) -> None:
        self._grid, self._drop = grid, spec.missing == "drop"
        self._place = f"{opened.input.name}: field '{name}'"
        columns = opened.columns(name) or []
        by_axis = all(len(column.shape) == 1 for column in columns)
        self._sets = [columns] if by_axis else [[column] for column in columns]
        self._weights = [opened.column(name, parse_source(grid.weights))] if grid.weights else []
        axes = {len(columns)} if by_axis else {column.shape[1] if len(column.shape) == 2 else 0 for column in columns}
        shapes = " and ".join(str(column.shape) for column in columns + self._weights)
        if len(axes) > 1 or not 1 <= max(axes) <= 3 or any(column.variable.dtype == TEXT for column in columns):
            raise HpcdlError(f"{self._place}: 'grid' needs positions of shape (particles, 1 to 3), not {shapes}")
        for group in self._sets:
            counts = {column.shape[:1] for column in group} | {weights.shape for weights in self._weights}
            if len(counts) > 1:
                raise HpcdlError(f"{self._place}: positions and weights must count the same particles, not {shapes}")
        box = opened.column(name, parse_source(grid.box)).read(range(1)) if isinstance(grid.box, str) else grid.box
        self._bins, self._box, self._origin = (
            self._per_axis(key, value, max(axes))
            for key, value in (("bins", grid.bins), ("box", box), ("origin", grid.origin))
        )
        if not np.all((self._box > 0) & np.isfinite(self._box)):
            raise HpcdlError(f"{self._place}: the box '{grid.box}' is {self._box[0]:g}; give 'box' as a number")
        self.stacked = spec.stacked and not by_axis
        self.shape = (*map(int, self._bins), *[len(self._sets)] * self.stacked)

    def _per_axis(self, key: str, value: object, axes: int) -> np.ndarray:
        numbers = np.ravel(np.asarray(value))
        if len(numbers) not in (1, axes) or numbers.dtype.kind not in "iuf":
            raise HpcdlError(f"{self._place}: '{key}' is {numbers.tolist()}, for positions with {axes} axes")
        return np.broadcast_to(numbers.astype(np.float64), axes)

    def mesh(self) -> np.ndarray:
        meshes = [self._mesh_of(group) for group in self._sets]
        return np.stack(meshes, axis=-1) if self.stacked else meshes[0]

    def _mesh_of(self, group: list[Column]) -> np.ndarray:
        axes = len(self._bins)
        mesh, count = np.zeros(math.prod(self.shape[:axes])), group[0].shape[0]
        for start in range(0, count, _PARTICLES_PER_READ):
            rows = range(start, min(count, start + _PARTICLES_PER_READ))
            table = np.concatenate([_as_rows(column, rows) for column in group + self._weights])
            if not (whole := np.isfinite(table).all(axis=0)).all() and not self._drop:
                raise HpcdlError(
                    f"{self._place}: particle {start + whole.argmin()} has a missing or infinite position or weight; "
                    "'missing: drop' leaves such particles out"
                )
            origin, box = self._origin[:, np.newaxis], self._box[:, np.newaxis]
            if not self._grid.periodic:
                whole &= ((table[:axes] >= origin) & (table[:axes] <= origin + box)).all(axis=0)
            table = table if whole.all() else table[:, whole]
            for first in range(0, table.shape[1], _PARTICLES_PER_PASS):
                part = table[:, first : first + _PARTICLES_PER_PASS]
                cells = (part[:axes] - origin) * self._bins[:, np.newaxis] / box
                self._deposit(mesh, cells, part[axes] if self._weights else np.ones(part.shape[1]))
        return mesh.reshape(self.shape[:axes])

    def _deposit(self, mesh: np.ndarray, cells: np.ndarray, weights: np.ndarray) -> None:
        """Adds particles to the flat mesh. `cells` holds their positions in cell widths, one row per axis."""
        choices = []
        for axis, place in enumerate(cells):
            bins, stride = int(self._bins[axis]), math.prod(self.shape[axis + 1 : len(cells)])
            place = place - 0.5 if self._grid.method == "cic" else place
            below = np.floor(place)
            shares = [1 - (place - below), place - below] if self._grid.method == "cic" else [1.0]
            numbers = [below.astype(np.int64) + step for step in range(len(shares))]
            numbers = [each % bins if self._grid.periodic else each.clip(0, bins - 1) for each in numbers]
            choices.append([(each * stride, share) for each, share in zip(numbers, shares, strict=True)])
        for corner in itertools.product(*choices):
            offsets, fractions = zip(*corner, strict=True)
            np.add.at(mesh, sum(offsets), math.prod(fractions, start=weights))


def _as_rows(column: Column, particles: range) -> np.ndarray:
    block: np.ndarray = np.ma.asanyarray(replace(column, axis=0).read(particles))
    return np.ma.filled(block.astype(np.float64), np.nan).reshape(len(particles), -1).T
