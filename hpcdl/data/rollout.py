"""Feeds a model its own output: which sample follows which, and how a step's outputs become the next step's inputs."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from hpcdl.data.manifest import read_manifest
from hpcdl.data.normalize import Normalizer
from hpcdl.data.successors import successors
from hpcdl.errors import HpcdlError
from hpcdl.spec.feedback import Cell, Feedback

if TYPE_CHECKING:
    from hpcdl.data.dataset import Dataset

Array = Any
"""An array of NumPy, PyTorch or Keras, with the samples on the first axis."""

_ABOVE_MINUS_ONE = -1 + 1e-6


@dataclass(frozen=True)
class Backend:
    """The few operations that a rollout needs of an array library."""

    ops: Any
    """A module with NumPy's `concatenate`, `where`, `clip`, `log1p` and `expm1`."""
    like: Callable[[Any, Array], Array]
    """Gives an array, NumPy's or its own, the type and device of another."""


NUMPY = Backend(np, lambda values, other: np.asarray(values, other.dtype))


class Rollout:
    """The rollouts of a model with these inputs and targets on one split. Arrays are as `Dataset.take` gives them."""

    def __init__(self, dataset: "Dataset", inputs: Sequence[str], targets: Sequence[str]) -> None:
        for name in (*inputs, *targets):
            dataset._known(name)
        self._dataset, self._manifest = dataset, read_manifest(dataset.path)
        self._recipe, self._masks = self._manifest["recipe"]["fields"], dataset.masks
        self._feedback = feedback = Feedback(self._recipe, inputs, targets)
        self.rows, self.warnings = feedback.rows, feedback.warnings
        """How many rows of the series one step moves on."""
        self._moves = self._plan(feedback.origins)
        self.fed = list(self._moves)
        """The inputs that `advance` gives."""
        self.masks = {name: self._masks[name] for name in (*self.fed, *targets) if name in self._masks}
        """The names of the masks of those inputs and of the targets, as far as they have one."""
        partly = [name for name in self.fed if not self._cells(name).keys() <= feedback.origins.keys()]
        moved = {*self.fed, *(self.masks.get(name) for name in self.fed)} - set(partly)
        self.from_data = [name for name in inputs if name not in moved]
        """The inputs that later steps read from the data.

        A stacked one is also in `fed` if some channels are predicted.
        """
        self.from_data += [self.masks[n] for n in partly if n in self.masks and self.masks[n] not in self.from_data]
        self._targets = list(targets)
        for cell, origin in feedback.origins.items():
            self._check_link(origin.field, cell.field)

    def later(self, indices: Sequence[int] | np.ndarray, steps: int = 1) -> np.ndarray:
        """For each sample, the one so many steps later in its series. -1 if that or one on the way does not exist."""
        found = np.asarray(indices, np.int64)
        for _ in range(steps):
            found = np.where(found < 0, -1, self._successors[found])
        return found

    def starts(self, steps: int) -> np.ndarray:
        """The samples from which the split has the targets of so many steps. It is an error if there are none."""
        starts = ends = np.arange(len(self._dataset))
        for reached in range(1, steps):
            ends = self._successors[ends]
            starts, ends = starts[ends >= 0], ends[ends >= 0]
            if not len(starts):
                is_old = "series" not in self._manifest and len(self._dataset.files) > 1
                hint = ". If its files are joined, convert them again with --force" if is_old else ""
                raise HpcdlError(
                    f"rollout: {steps} steps are longer than the split '{self._dataset.split}' of "
                    f"{self._dataset.path}. With {self.rows} row{'s' * (self.rows > 1)} to a step, its "
                    f"{len(self._dataset):,} samples allow {reached} at most before a series ends or has a gap{hint}"
                )
        return starts

    def check_output(self, target: str, shape: Sequence[int] | None, wanted: Sequence[int]) -> None:
        """Raises unless an output can take its target's place.

        `shape` is that of the model's output, or None if that is not one array, and `wanted` that of the target.
        """
        if shape is None or [n for n in shape[1:] if n != 1] != [n for n in wanted[1:] if n != 1]:
            given = "is not one tensor" if shape is None else f"has the shape {tuple(shape[1:])}"
            raise HpcdlError(
                f"rollout: the model's output for '{target}' {given}, so it cannot take the place of that target, "
                f"whose samples have the shape {tuple(wanted[1:])}"
            )

    def check_times(self) -> None:
        """Raises if the time axis is irregular, as the first use of `later` or `starts` does."""
        self._successors  # noqa: B018

    def advance(
        self,
        current: Mapping[str, Array],
        outputs: Mapping[str, Array],
        following: Mapping[str, Array],
        backend: Backend = NUMPY,
    ) -> dict[str, Array]:
        """The next step's fields: `following`, with the inputs in `fed` and their masks.

        `current` has this step's inputs and all `masks`; where a target's mask is 0, its output goes back as missing.
        `outputs` are by target, each in its target's shape. `following` has the fields in `from_data`, a step later.
        """
        return {**following, **self._assemble(self._moves, current, outputs, following, backend)}

    def persistence(self, current: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The targets and their masks if nothing changed after the last input row. A channel of no input is NaN."""
        rows, dataset = len(current[self.fed[0]]), self._dataset
        unknown = {name: np.full((rows, *dataset.shapes[name]), np.nan, np.float32) for name in self._targets}
        unknown |= {
            mask: np.ones((rows, *dataset.shapes[mask]), dataset.dtypes[mask])
            for name in self._targets
            if (mask := self._masks.get(name))
        }
        return self._assemble(self._persistence_plan, current, {}, unknown, NUMPY)

    @cached_property
    def _successors(self) -> np.ndarray:
        return successors(self._dataset, self._manifest, self.rows)

    @cached_property
    def _persistence_plan(self) -> dict[str, list[list["_Move"]]]:
        return self._plan(self._feedback.latest)

    def _cells(self, name: str) -> Mapping[Cell, object]:
        return self._feedback.contents[name].cells(name)

    def _check_link(self, origin: str, name: str) -> None:
        if self._dataset.dtypes[name].kind not in "fc":
            raise HpcdlError(
                f"rollout: the input '{name}' holds whole numbers or classes, which the model's output is not; "
                "convert it with dtype: float32"
            )
        is_filled = origin not in self._masks and self._recipe[origin].get("missing") not in (None, "drop")
        if name in self._masks and is_filled:
            raise HpcdlError(f"rollout: '{origin}' goes into '{name}', which has 'missing: mask'; give it that too")
        if origin in self._masks and self._recipe[name].get("missing") == "nan":
            raise HpcdlError(f"rollout: '{origin}', which has 'missing: mask', goes into '{name}'; give it that too")

    def _plan(self, origins: Mapping[Cell, Cell]) -> dict[str, list[list["_Move"]]]:
        """For each field that has a cell among these, and each of its rows: the moves that fill its channels."""
        plan: dict[str, list[list[_Move]]] = {}
        for name in dict.fromkeys(cell.field for cell in origins):
            plan[name] = [
                [self._move(run, origins.get(run[0])) for run in _runs(list(cells), origins)]
                for _, cells in itertools.groupby(self._cells(name), lambda cell: cell.row)
            ]
        return plan

    def _move(self, cells: list[Cell], origin: Cell | None) -> "_Move":
        to = self._part(cells[0], len(cells))
        if origin is None:
            return _Move(to, True)
        source = self._part(origin, len(cells))
        scale, missing = self._scale(to), self._recipe[to.field].get("missing")
        fill = scale.normalized(missing) if isinstance(missing, int | float) else None
        return _Move(source, False, self._scale(source).into(scale), fill)

    def _part(self, cell: Cell, channels: int) -> "_Part":
        content = self._feedback.contents[cell.field]
        return _Part(
            cell.field,
            slice(cell.row, cell.row + 1) if content.window else None,
            slice(cell.channel, cell.channel + channels) if content.stacked else None,
        )

    def _scale(self, part: "_Part") -> "_Scale":
        encoding, shape = self._dataset.normalization[part.field] or {}, self._dataset.shapes[part.field]
        if "normalize" not in encoding:
            return _Scale(False, np.zeros(()), np.ones(()))
        normalizer = Normalizer(encoding, shape)
        if not normalizer.is_scaled:
            return _Scale(True, np.zeros(()), np.ones(()))
        return _Scale(
            normalizer.takes_log, *(part.of_constant(each, shape) for each in (normalizer.offset, normalizer.scale))
        )

    def _assemble(
        self,
        plan: Mapping[str, list[list["_Move"]]],
        current: Mapping[str, Array],
        outputs: Mapping[str, Array],
        following: Mapping[str, Array],
        backend: Backend,
    ) -> dict[str, Array]:
        def filled(move: _Move, name: str) -> tuple[Array, Array]:
            part, mask = move.source, self._masks.get(move.source.field)
            if move.from_data:
                return part.of(following[name]), part.of(following[mask]) if mask else None
            values = part.of((outputs if part.field in outputs else current)[part.field])
            values = backend.like(move.change(values, backend), current.get(name, values))
            if not mask:
                return values, None
            valid, fill = part.of(current[mask]), 0.0 if move.fill is None else backend.like(move.fill, values)
            return backend.ops.where(valid != 0, values, fill), valid

        def joined(name: str, rows: list[list[Array]]) -> Array:
            content = self._feedback.contents[name]
            whole = _concatenate([_concatenate(row, -1, backend) for row in rows], 1, backend)
            whole = whole if content.window else whole[:, 0]
            return whole if content.stacked else whole[..., 0]

        found = {}
        for name, moves in plan.items():
            rows = [[filled(move, name) for move in row] for row in moves]
            found[name] = joined(name, [[values for values, _ in row] for row in rows])
            if mask := self._masks.get(name):
                like = current[mask] if mask in current else following[mask]
                valid = [[backend.like(v == v if own is None else own, like) for v, own in row] for row in rows]
                found[mask] = joined(name, valid)
        return found


@dataclass(frozen=True)
class _Part:
    """Neighbouring channels of one row of a field. None stands for an axis that the field does not have."""

    field: str
    row: slice | None
    channels: slice | None

    def of(self, array: Array) -> Array:
        """This part of a batch. It always has the axes (samples, row, …, channels)."""
        return array[:, self.row][..., self.channels]

    def of_constant(self, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """This part of values that broadcast against a sample of this shape.

        Axes along which they are equal shrink to 1.
        """
        part = self.of(np.broadcast_to(values, (1, *shape)))
        return part[tuple(slice(None) if stride else slice(1) for stride in part.strides)]


@dataclass(frozen=True)
class _Scale:
    """A normalization: log1p if `log`, then minus `offset`, divided by `scale`."""

    log: bool
    offset: np.ndarray
    scale: np.ndarray

    def normalized(self, value: float) -> np.ndarray:
        return ((np.log1p(value) if self.log else value) - self.offset) / self.scale

    def into(self, other: "_Scale") -> Callable[[Array, Backend], Array]:
        """A function from values that are normalized by this to the same values normalized by `other`."""
        if self.log == other.log:
            # In one step, since float32 would round away a small spread around a large offset.
            return _linear(self.scale / other.scale, (self.offset - other.offset) / other.scale)
        undo, apply = _linear(self.scale, self.offset), _linear(1 / other.scale, -other.offset / other.scale)

        def change(values: Array, backend: Backend) -> Array:
            ops, values = backend.ops, undo(values, backend)
            return apply(
                ops.expm1(values) if self.log else ops.log1p(ops.clip(values, _ABOVE_MINUS_ONE, np.inf)), backend
            )

        return change


@dataclass(frozen=True)
class _Move:
    """Where some channels of the next step's input come from, and how they are changed on the way."""

    source: _Part
    from_data: bool
    """Whether they come from the same field in the next step's data, and not from this step."""
    change: Callable[[Array, Backend], Array] = lambda values, _: values
    fill: np.ndarray | None = None
    """What a masked value becomes, if not 0."""


def _linear(factor: np.ndarray, term: np.ndarray) -> Callable[[Array, Backend], Array]:
    if np.all(factor == 1) and not np.any(term):
        return lambda values, _: values
    if np.size(factor) == np.size(term) == 1:
        return lambda values, _: values * factor.item() + term.item()
    return lambda values, backend: values * backend.like(factor, values) + backend.like(term, values)


def _runs(cells: list[Cell], origins: Mapping[Cell, Cell]) -> Iterator[list[Cell]]:
    """Groups the cells of a row into runs whose origins are neighbours too, or that have no origin."""

    def key(cell: Cell) -> object:
        origin = origins.get(cell)
        return origin and (origin.field, origin.row, origin.channel - cell.channel)

    return (list(run) for _, run in itertools.groupby(cells, key))


def _concatenate(parts: list[Array], axis: int, backend: Backend) -> Array:
    return parts[0] if len(parts) == 1 else backend.ops.concatenate(parts, axis)
