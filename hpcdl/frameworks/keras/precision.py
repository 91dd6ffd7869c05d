"""Mixed precision: Keras's policy, and what becomes of a step in which float16 overflows.

Gradients are summed in float32 before the LossScaleOptimizer looks at them, so an overflow on one rank reaches all,
and all skip the step and halve their scale. What is left to do here is an overflow in the forward pass.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras import backend, optimizers
from hpcdl.frameworks.keras.backend import Tensor, keras
from hpcdl.frameworks.keras.internals import compiled
from hpcdl.frameworks.keras.internals.layers import all_layers
from hpcdl.spec.train import TrainSpec

ops = keras.ops
_replaced: list[Any] = []


def use_policy(name: str | None) -> None:
    """Sets Keras's dtype policy.

    It stays until this process builds its next model, since a first call may make layers.
    """
    if _replaced:
        keras.config.set_dtype_policy(_replaced.pop())
    if name:
        _replaced.append(keras.config.dtype_policy())
        keras.config.set_dtype_policy(name)


def check_policy(model: Any, spec: TrainSpec) -> None:
    layers = [layer for layer in all_layers(model) if not isinstance(layer, keras.Model | keras.layers.InputLayer)]
    found = sorted({layer.dtype_policy.name for layer in layers})
    if spec.precision and found and spec.precision not in found:
        raise HpcdlError(
            f"precision: no layer of {spec.model} took {spec.precision}; they have {', '.join(found)}. The function "
            "sets their types itself, or loads a saved model. Build the layers without `dtype`, and use `init`"
        )


def overflow_guard(model: Any) -> Callable[[Tensor, Collection[int]], None]:
    """Notes the metrics and statistics before a forward pass, and returns a function to call after it.

    That takes the loss and the ids of what was written. If the loss has overflowed, it puts the values back, which
    would otherwise stay NaN for good.
    """
    if optimizers.dynamic_scale(model.optimizer) is None:
        return lambda loss, written: None
    metrics = [(v, v.read_value()) for v in map(backend.storage, model.metrics_variables)]
    weights = [(v, v.read_value()) for v in map(backend.storage, model.non_trainable_weights)]

    def undo(loss: Tensor, written: Collection[int]) -> None:
        for variable, before in [*metrics, *(pair for pair in weights if id(pair[0]) in written)]:
            variable.assign(ops.where(ops.isfinite(loss), variable.read_value(), before))

    return undo


def scaled(optimizer: Any, loss: Tensor) -> Tensor:
    """The loss to differentiate.

    It is NaN if the loss is infinite, so that the step is skipped even with finite gradients.
    """
    if optimizers.dynamic_scale(optimizer) is not None:
        loss = loss * ops.cast(ops.where(ops.isfinite(ops.stop_gradient(loss)), 1.0, math.nan), loss.dtype)
    return optimizer.scale_loss(loss)


def scale_of(optimizer: Any) -> float | None:
    scale = optimizers.dynamic_scale(optimizer)
    return None if scale is None else float(scale.numpy())


def has_only_overflowed(model: Any) -> bool:
    """Whether every step has overflowed, so that the metrics hold no sample and read 0."""
    return scale_of(model.optimizer) is not None and not compiled.tracked_samples(model)
