"""What `model.compile` leaves in a model, and the function through which all of Keras's losses are reduced."""

from contextlib import AbstractContextManager
from functools import partial, update_wrapper
from typing import Any

from hpcdl.frameworks.keras.backend import Tensor, keras
from hpcdl.frameworks.keras.patching import Around, wrapping


def compute_loss(model: Any, arguments: tuple, training: bool) -> Tensor:
    """The model's loss. `arguments` are the inputs, targets, outputs and sample weights."""
    return model._compute_loss(*arguments, training=training)


def track_loss(model: Any, loss: Tensor, rows: int) -> None:
    model._loss_tracker.update_state(loss, sample_weight=rows)


def tracked_samples(model: Any) -> float:
    return float(model._loss_tracker.count.numpy())


def losses_by_output(model: Any) -> list[tuple[tuple, Any]]:
    """Each compiled loss with the path of its output. They are only known once a loss has been computed."""
    entries = model._compile_loss._flat_losses if model._compile_loss else None
    return [(path, loss) for path, loss, *_ in entries or []]


def given_metrics(model: Any) -> list[Any]:
    """The `metrics` and `weighted_metrics` as `compile` got them."""
    metrics = model._compile_metrics
    return [] if metrics is None else [metrics._user_metrics, metrics._user_weighted_metrics]


def supports_xla(model: Any) -> bool:
    return keras.src.trainers.trainer.model_supports_jit(model)


def reducing(around: Around) -> AbstractContextManager[None]:
    """A block in which `around` reduces each loss. It gets the values, `sample_weight`, `mask` and `reduction`."""
    return wrapping((keras.src.losses.loss, "reduce_weighted_values", around))


def updating_metrics(around: Around) -> AbstractContextManager[None]:
    """A block in which `around` updates each output's compiled metrics. It gets an object with them as `metrics`."""
    return wrapping((keras.src.trainers.compile_utils.MetricsList, "update_state", around))


def metric_function(metric: Any) -> Any:
    """The function that a metric averages, with its settings. None for any other kind of metric."""
    if not isinstance(metric, keras.metrics.MeanMetricWrapper):
        return None
    return update_wrapper(partial(metric._fn, **metric._fn_kwargs), metric._fn)


def masked_weights(sample_weight: Tensor, mask: Tensor, reduction: str) -> Tensor:
    return keras.src.losses.loss.apply_mask(sample_weight, mask, dtype="float32", reduction=reduction)
