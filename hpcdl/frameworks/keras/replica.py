"""One rank's copy of the model, as the compiled pieces of Keras's own step. Nothing here communicates."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpcdl.frameworks.keras import backend, losses, masks, precision
from hpcdl.frameworks.keras.backend import Mode, Tensor, keras
from hpcdl.frameworks.keras.internals import access, compiled, layers
from hpcdl.frameworks.keras.packing import Gradients, Packing

ops = keras.ops


class Data(NamedTuple):
    """The arrays or tensors of a batch, nested as the model takes or returns them."""

    x: Any
    y: Any
    weights: Any
    masks: Any = None
    """The targets' masks, if any has one."""
    steps: tuple[dict[str, Any], ...] = ()
    """The fields that `Advance` needs of each step of a rollout, from this one on."""
    lengths: Any = None
    """The length that each ragged target is padded to, once for each sample. None without such targets."""


Advance = Callable[[Data, Any], Data]
"""Gives a rollout's next step, from this one and the model's outputs."""


@dataclass(frozen=True)
class Batch:
    """A rank's share of a batch, arranged for the model."""

    data: Data
    rows: int
    total: int
    """The rows of all ranks."""

    @property
    def fraction(self) -> np.ndarray:
        return np.array(self.rows / self.total, np.float32)

    @property
    def steps(self) -> int:
        return max(1, len(self.data.steps))

    def part(self, rows: slice) -> "Batch":
        data = keras.tree.map_structure(lambda array: None if array is None else array[rows], self.data)
        return Batch(data, len(range(self.rows)[rows]), self.total)

    def pieces(self, count: int) -> list["Batch"]:
        """Cuts the share into at most `count` of about equal size. None is empty, so a share without rows has none."""
        count = min(count, self.rows)
        if count == 1:
            return [self]
        return [self.part(slice(self.rows * n // count, self.rows * (n + 1) // count)) for n in range(count)]


class Replica:
    """The compiled functions that compute gradients, apply them and evaluate."""

    stage = 0
    """In a pipeline, which part of the model this rank has."""

    def __init__(
        self,
        model: Any,
        mode: Mode,
        add_up: Callable[[np.ndarray], np.ndarray],
        accumulate: int = 1,
        advance: Advance | None = None,
    ) -> None:
        """`add_up` sums a vector over the ranks that share the batch. Only losses with masks or weights need it."""
        self.model = model
        self.mode, self.accumulate, self.advance = mode, accumulate, advance
        self.variables = list(model.trainable_weights)
        self.packing: Packing
        self.add_up = add_up
        self._divisor_count: dict[bool, int] = {}
        """How many divisors depend on the data in each step of a rollout, in training and in evaluation."""
        self._gradients = backend.compiled(self._compute_gradients, mode)
        self._evaluate = backend.compiled(self._compute_metrics, mode)
        self._divisors = backend.compiled(self._compute_divisors, "graph" if mode == "xla" else mode)
        self._apply = backend.compiled(self._apply_gradients, mode)
        self._add = backend.compiled(_add, "graph")

    def trace_evaluation(self, example: Batch) -> None:
        """Traces `evaluate`. It must come first, so that a rank without samples knows what the others will add up."""
        example = example.pieces(self.accumulate)[0]
        backend.trace(self._evaluate, example.data, example.fraction, None)

    def trace_training(self, example: Batch) -> None:
        """Traces `gradients` and `apply`, and must come before them. It changes variables only in eager mode."""
        example = example.pieces(self.accumulate)[0]
        backend.trace(self._gradients, example.data, example.fraction, None)
        zeros = self.packing.zeros()
        backend.trace(self._apply, zeros.dense, zeros.sparse)

    @property
    def loss_is_mean_over_samples(self) -> bool:
        """Whether the loss is a plain mean over samples. It is known once the training step is traced."""
        return not (self._divisor_count[True] or losses.has_sums(self.model))

    def gradients(self, batch: Batch) -> tuple[Gradients, float]:
        """This rank's parts of the batch's gradients and loss. It updates the metrics."""
        pieces = self._pieces(batch, training=True)
        if not pieces:
            return self.packing.zeros(), 0.0
        # Each piece starts from the same statistics, as if it had a rank of its own, so they move once in a step.
        statistics = [(v, backend.snapshot(v)) for v in self.packing.statistics] if len(pieces) > 1 else []
        *gradients, loss = self._gradients(*pieces[0])
        for piece in pieces[1:]:
            for variable, value in statistics:
                variable.assign(value)
            *gradients, loss = self._add([*gradients, loss], self._gradients(*piece))
        return Gradients(*gradients), float(loss)

    def apply(self, gradients: Gradients) -> None:
        self._apply(gradients.dense, gradients.sparse)

    def finalize(self) -> None:
        """Has the optimizer do what it does after the last step, such as putting moving averages in place."""
        self.model.optimizer.finalize_variable_values(self.model.trainable_weights)

    def share_counters(self) -> None:
        """Does nothing here. In a pipeline, it sends the optimizer's counters to the stages that make no updates."""

    def of_first_learning_stage(self, value: int) -> int:
        return value

    def save(self, path: Path) -> None:
        self.model.save(path)

    def evaluate(self, batch: Batch) -> None:
        for piece in self._pieces(batch, training=False):
            self._evaluate(*piece)

    def divisors(self, batch: Batch, *, training: bool) -> np.ndarray:
        """What the model's masked and weighted means divide by, on this share."""
        count = self._divisor_count[training] * batch.steps
        return np.array(self._divisors(batch.data, training) if count and batch.rows else np.zeros(count), np.float64)

    def _pieces(self, batch: Batch, *, training: bool) -> list[tuple[Any, np.ndarray, np.ndarray | None]]:
        """The arguments of each call of the compiled step: data, fraction of the batch, portion of each divisor."""
        pieces = batch.pieces(self.accumulate)
        if not (count := self._divisor_count[training] * batch.steps):
            return [(piece.data, piece.fraction, None) for piece in pieces]
        own = np.reshape([self.divisors(piece, training=training) for piece in pieces], (len(pieces), count))
        portions = self._portions(own)
        return [(piece.data, piece.fraction, portion) for piece, portion in zip(pieces, portions, strict=True)]

    def _portions(self, own: np.ndarray) -> np.ndarray:
        """Divides each piece's row of divisors in `own` by their sums over the whole batch."""
        total = self.add_up(own.sum(axis=0))
        return np.divide(own, total, out=np.zeros_like(own), where=total != 0).astype(np.float32)

    def _forward(self, data: Data, training: bool) -> tuple[Tensor, Tensor]:
        x = data.x
        outputs = self.model(x, training=training) if layers.takes_training(self.model) else self.model(x)
        return outputs, compute_loss(self.model, data, outputs, training)

    def _roll_out(self, data: Data, training: bool) -> tuple[list[tuple[Data, Any]], Tensor]:
        """The data and the outputs of each step, and the mean of their losses."""
        outputs, loss = self._forward(data, training)
        steps = [(data, outputs)]
        while len(data.steps) > 1:
            assert self.advance
            data = self.advance(data, outputs)
            outputs, own = self._forward(data, training)
            steps, loss = [*steps, (data, outputs)], loss + own
        return steps, loss / len(steps) if len(steps) > 1 else loss

    def _weighted_loss(self, data: Data, fraction: Tensor, portions: Tensor, training: bool) -> tuple[list, Tensor]:
        asked = []

        def portion(divisor: Tensor) -> Tensor:
            asked.append(divisor)
            return fraction if portions is None else portions[len(asked) - 1]

        with losses.corrected(fraction, portion):
            steps, loss = self._roll_out(data, training)
        self._divisor_count[training] = len(asked) // len(steps)
        compiled.track_loss(self.model, loss, keras.tree.flatten(data.x)[0].shape[0])
        # Keras takes the gradient of an unreduced loss's sum.
        return steps, ops.sum(loss) if len(loss.shape) else loss * ops.cast(fraction, loss.dtype)

    def _compute_gradients(self, data: Any, fraction: Tensor, portions: Tensor) -> tuple[list, list, Tensor]:
        def objective() -> tuple[Tensor, Any]:
            steps, loss = self._weighted_loss(data, fraction, portions, True)
            return precision.scaled(self.model.optimizer, loss), (steps, loss)

        undo_overflow = precision.overflow_guard(self.model)
        with access.watching() as written:
            gradients, (steps, loss) = backend.differentiate(objective, self.variables)
        for step in steps:
            update_metrics(self.model, *step)
        undo_overflow(loss, written)
        if not hasattr(self, "packing"):
            statistics = [weight for weight in self.model.weights if id(backend.storage(weight)) in written]
            self.packing = Packing(self.variables, gradients, statistics)
        return *self.packing.pack(gradients, fraction), loss

    def _compute_metrics(self, data: Any, fraction: Tensor, portions: Tensor) -> None:
        for step in self._weighted_loss(data, fraction, portions, False)[0]:
            update_metrics(self.model, *step)

    def _compute_divisors(self, data: Any, training: bool) -> Tensor:
        divisors = []

        def note(divisor: Tensor) -> Tensor:
            divisors.append(divisor)
            return divisor

        # Nothing is assigned in this scope, so the graph is pruned to what the masks and weights depend on.
        with keras.StatelessScope([(v, v.value) for v in self.variables]), losses.corrected(1.0, note):
            self._roll_out(data, training)
        return ops.stack(divisors)

    def _apply_gradients(self, dense: list, sparse: list) -> None:
        self.model.optimizer.apply_gradients(zip(self.packing.unpack(dense, sparse), self.variables, strict=True))


def compute_loss(model: Any, data: Data, outputs: Any, training: bool) -> Tensor:
    with masks.applied(data.y, data.masks):
        return compiled.compute_loss(model, (data.x, data.y, outputs, data.weights), training)


def update_metrics(model: Any, data: Data, outputs: Any) -> None:
    with masks.applied(data.y, data.masks, data.lengths):
        model.compute_metrics(data.x, data.y, outputs, sample_weight=data.weights)


def _add(first: Any, second: Any) -> tuple[list, list, Tensor]:
    """Adds two results of `_compute_gradients`."""
    dense = [one + other for one, other in zip(first[0], second[0], strict=True)]
    return (
        dense,
        keras.tree.map_structure(lambda *both: ops.concatenate(both), first[1], second[1]),
        first[2] + second[2],
    )
