"""The sums over ranks that stand inside a step. They are nodes of its graph that call back into Python."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import Tensor, Variable, tf
from hpcdl.frameworks.keras.script.batches import ScriptShare
from hpcdl.train.learner import LARGE
from hpcdl.train.mpi_group import MpiGroup


class Exchange:
    """The sums over ranks of a script's steps.

    There is only one, since a script's tf.function keeps what it first saw.
    """

    def __init__(self, group: MpiGroup) -> None:
        self._group = group
        self._weight, self._alone = 1.0, False
        self._counted: dict[int, np.ndarray] = {}

    @cached_property
    def fraction(self) -> Variable:
        """This rank's part of the batch, or 1 if it has none.

        It is made late, as the script may still set TensorFlow up.
        """
        with tf.init_scope():
            return tf.Variable(1.0, trainable=False)

    def begin(self, share: ScriptShare, counters: Iterable[Variable], *, alone: bool = False) -> None:
        """Starts a step on a share. `counters` are the metrics' variables. A rank that is `alone` sums nothing."""
        self._weight, self._alone = share.rows / share.total, alone or self._group.size == 1
        self.fraction.assign(self._weight or 1.0, read_value=False)
        self._counted = {id(variable): np.asarray(variable.numpy(), np.float64) for variable in counters}

    def gradients(self, gradients: Sequence[Tensor], *, of_mean: bool) -> list[Tensor]:
        """The whole batch's gradients from a share's.

        Those of a mean count by the share's size, and those of a sum whole.
        """
        summed = list(gradients)
        messages: dict[Any, list[int]] = {}
        for number, gradient in enumerate(gradients):
            if backend.is_sparse(gradient):
                summed[number] = self._concatenate(gradient, of_mean)
            elif gradient is not None:
                is_large = (gradient.shape.num_elements() or 0) >= LARGE
                messages.setdefault(number if is_large else _wire_type(gradient), []).append(number)
        for numbers in messages.values():
            parts = [gradients[number] for number in numbers]
            total = self._differentiable_sum(_flat(parts, _wire_type(parts[0])), of_mean)
            for number, part in zip(numbers, _unflat(total, parts), strict=True):
                summed[number] = part
        return summed

    def portion(self, divisor: Tensor) -> Tensor:
        """This rank's part of a number's sum over all ranks."""
        total = _call(partial(self._sum, of_mean=False), [divisor], [divisor.dtype])[0]
        return tf.math.divide_no_nan(divisor, tf.reshape(total, ()))

    def settle(self, counters: Sequence[Variable], means: Sequence[Tensor] = ()) -> list[Tensor]:
        """Gives each metric's variable what all ranks have added to it, and returns the means of `means`."""
        parts = [*(counter.read_value() for counter in counters), *means]
        if not parts:
            return []
        layout = [(id(counter), counter.shape.num_elements()) for counter in counters]
        (total,) = _call(partial(self._settle, layout), [_flat(parts, tf.float64)], [tf.float64])
        values = _unflat(total, parts)
        for counter, value in zip(counters, values, strict=False):
            counter.assign(value)
        return values[len(counters) :]

    def _differentiable_sum(self, flat: Tensor, of_mean: bool) -> Tensor:
        def add_up(values: Tensor) -> Tensor:
            return _call(partial(self._sum, of_mean=of_mean), [values], [values.dtype])[0]

        # A gradient of this gradient is summed by its own tape, so what flows back has to be all ranks' as well.
        return tf.custom_gradient(lambda values: (add_up(values), add_up))(flat)

    def _concatenate(self, gradient: Tensor, of_mean: bool) -> Tensor:
        """Joins the ranks' sparse gradients.

        Keras optimizers treat repeated rows in their own way, so none are added up.
        """

        def join(rows: np.ndarray, indices: np.ndarray) -> list[np.ndarray]:
            if self._alone:
                return [rows, indices]
            count = len(indices) if self._weight else 0
            weighted = (rows[:count] * (self._weight if of_mean else 1)).astype(rows.dtype)
            return [self._group.concatenate(weighted), self._group.concatenate(indices[:count])]

        rows, indices = _call(join, [gradient.values, gradient.indices], [gradient.dtype, gradient.indices.dtype])
        rows.set_shape([None, *gradient.values.shape[1:]])
        indices.set_shape([None])
        return tf.IndexedSlices(rows, indices, gradient.dense_shape)

    def _sum(self, values: np.ndarray, of_mean: bool) -> list[np.ndarray]:
        if self._alone:
            return [values]
        total = backend.aligned_empty(values.size, values.dtype.name)
        if self._weight:
            np.multiply(values.ravel(), self._weight if of_mean else 1, out=total)
        else:
            total[:] = 0
        self._group.sum_by_node(total)
        return [total]

    def _settle(self, layout: list[tuple[int, int]], values: np.ndarray) -> list[np.ndarray]:
        if self._alone:
            return [values]
        # A variable that the step itself has just made started from zero.
        counted = [np.ravel(self._counted.get(key, np.zeros(size))) for key, size in layout]
        before = np.concatenate([np.zeros(0), *counted])
        own = np.concatenate([values[: before.size] - before, values[before.size :] * self._weight])
        total = self._group.sum(own if self._weight else np.zeros_like(own))
        total[: before.size] += before
        start = 0
        for key, size in layout:
            self._counted[key] = total[start : start + size].copy()
            start += size
        return [total]


def _call(function: Callable[..., list[np.ndarray]], tensors: list[Tensor], types: list[Any]) -> list[Tensor]:
    """Calls Python from a step.

    TensorFlow runs such nodes in the order of their making, so all ranks keep one order.
    """
    if tf.executing_eagerly():
        return [tf.convert_to_tensor(array) for array in function(*(np.asarray(tensor) for tensor in tensors))]
    with tf.xla.experimental.jit_scope(compile_ops=False):
        return tf.numpy_function(function, tensors, types)


def _wire_type(tensor: Tensor) -> Any:
    return tf.float64 if tensor.dtype == tf.float64 else tf.float32


def _flat(parts: Sequence[Tensor], dtype: Any) -> Tensor:
    return tf.concat([tf.reshape(tf.cast(part, dtype), [-1]) for part in parts], 0)


def _unflat(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    shapes = [part.shape if part.shape.is_fully_defined() else tf.shape(part) for part in like]
    sizes = [part.shape.num_elements() if part.shape.is_fully_defined() else tf.size(part) for part in like]
    pieces = tf.split(tf.reshape(flat, [-1]), sizes) if len(like) > 1 else [flat]
    return [
        tf.cast(tf.reshape(tf.round(piece) if part.dtype.is_integer else piece, shape), part.dtype)
        for piece, shape, part in zip(pieces, shapes, like, strict=True)
    ]
