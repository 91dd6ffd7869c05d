"""Makes the whole model's optimizer update only one stage of a pipeline."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import Tensor, Variable, keras, tf

ops = keras.ops
_base = keras.src.optimizers.base_optimizer


def _nested(optimizer: Any) -> list[Any]:
    inner = (
        [optimizer.inner_optimizer] if hasattr(optimizer, "inner_optimizer") else getattr(optimizer, "optimizers", [])
    )
    return [optimizer, *(deeper for one in inner for deeper in _nested(one))]


def looks_at_all_gradients(optimizer: Any) -> bool:
    return any(one.global_clipnorm or hasattr(one, "check_finite") for one in _nested(optimizer))


def is_several(optimizer: Any) -> bool:
    return any(hasattr(one, "optimizers") for one in _nested(optimizer))


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    attributes, missing = vars(owner), object()
    before, attributes[name] = attributes.get(name, missing), value
    try:
        yield
    finally:
        if before is missing:
            del attributes[name]
        else:
            attributes[name] = before


@contextmanager
def only(optimizer: Any, variables: Sequence[Variable]) -> Iterator[None]:
    """A block in which the optimizer knows only these variables.

    Averages and accumulation go through all that it knows.
    """
    own = {id(variable) for variable in variables}
    with ExitStack() as stack:
        for one in _nested(optimizer):
            mine = [id(variable) in own for variable in one._trainable_variables]
            for name in ("_trainable_variables", "_model_variables_moving_average"):
                if values := vars(one).get(name):
                    stack.enter_context(_replaced(one, name, [v for v, keep in zip(values, mine, strict=True) if keep]))
            if sums := vars(one).get("_accumulated_gradients"):
                kept = [v if keep else None for v, keep in zip(sums, mine, strict=True)]
                stack.enter_context(_replaced(one, "_accumulated_gradients", kept))
        yield


@contextmanager
def over_all_stages(optimizer: Any, add_up: Callable[[np.ndarray], np.ndarray]) -> Iterator[None]:
    """A block in which a traced update clips by the whole model's norm, and is skipped by all stages or by none."""

    def total(value: Tensor) -> Tensor:
        summed = tf.numpy_function(add_up, [ops.cast(value, "float64")], tf.float64)
        return ops.cast(tf.ensure_shape(summed, ()), value.dtype)

    def global_norm(gradients: Sequence[Tensor]) -> Tensor:
        return ops.sqrt(total(ops.square(own_norm(gradients))))

    def check_finite(gradients: Sequence[Tensor]) -> Tensor:
        return total(ops.cast(ops.logical_not(own_finite(gradients)), "float32")) == 0

    own_norm, own_finite = _base.global_norm, getattr(optimizer, "check_finite", backend.as_tensor)
    with _replaced(_base, "global_norm", global_norm), _replaced(optimizer, "check_finite", check_finite):
        yield
