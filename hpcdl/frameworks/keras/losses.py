"""Makes the losses of the ranks' shares add up to the loss of the whole batch.

A rank's loss counts by its fraction of the batch's samples. That is right for a mean over samples, and so for
regularizers. A sum, and a mean over a mask or over sample weights, are corrected where Keras reduces them.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from hpcdl.frameworks.keras.backend import Tensor, keras
from hpcdl.frameworks.keras.internals import compiled

ops = keras.ops
_MEANS = ("sum_over_batch_size", "mean")
_OTHER_TARGETS = ("sparse", "ctc", "circle", "generalized")
"""The words in the names of those of Keras's losses whose targets are labels."""


def corrected(fraction: Tensor, portion: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
    """A block in which Keras's losses are corrected for a share that is this `fraction` of the batch.

    `portion` is given each divisor that depends on the data, and returns this rank's part of it over all ranks.
    """

    def reduce_share(
        reduce: Callable[..., Tensor], values: Tensor, sample_weight: Tensor = None, mask: Tensor = None, **options: Any
    ) -> Tensor:
        loss = reduce(values, sample_weight=sample_weight, mask=mask, **options)
        reduction = options.get("reduction", _MEANS[0])
        if len(ops.convert_to_tensor(values).shape) == 0:
            return loss
        if reduction == "sum":
            return loss / ops.cast(fraction, loss.dtype)
        if reduction in _MEANS and mask is not None:
            divisor = ops.cast(mask, "float32")
        elif reduction == "mean_with_sample_weight" and (mask is not None or sample_weight is not None):
            divisor = compiled.masked_weights(sample_weight, mask, reduction)
        else:
            return loss
        return loss * ops.cast(portion(ops.sum(ops.cast(divisor, "float32"))) / fraction, loss.dtype)

    return compiled.reducing(reduce_share)


def has_sums(model: Any) -> bool:
    """Whether a compiled loss adds its samples up, and so grows with the batch."""
    entries = compiled.losses_by_output(model)
    return any(getattr(loss, "reduction", _MEANS[0]) in ("sum", "none", None) for _, loss in entries)


def item_by_item(model: Any) -> list[tuple]:
    """The paths of the outputs whose loss is known to want a target of the same shape."""

    def is_known(function: Any) -> bool:
        is_keras = getattr(function, "__module__", "").startswith("keras.")
        return is_keras and not any(word in getattr(function, "__name__", "") for word in _OTHER_TARGETS)

    return [path for path, loss in compiled.losses_by_output(model) if is_known(getattr(loss, "fn", None))]


def class_rules(model: Any) -> dict[tuple, float | str]:
    """The rule of each output with a classifier's loss, by its path: "argmax", or a threshold for two classes."""
    rules: dict[tuple, float | str] = {}
    for path, loss in compiled.losses_by_output(model):
        name = f"{type(loss).__name__} {getattr(getattr(loss, 'fn', None), '__name__', '')}".lower()
        if "categorical" in name:
            rules[path] = "argmax"
        elif "binary" in name:
            rules[path] = 0.0 if getattr(loss, "from_logits", False) else 0.5
    return rules


def class_axes(model: Any) -> dict[tuple, int]:
    """The axis on which each output has its classes, by its path. It is the last unless the loss names another."""
    axes = {path: _setting(loss, "axis", -1) for path, loss in compiled.losses_by_output(model)}
    return {path: axis if isinstance(axis, int) else -1 for path, axis in axes.items()}


def logit_outputs(model: Any) -> list[tuple]:
    """The paths of the outputs whose losses have `from_logits=True`."""
    return [path for path, loss in compiled.losses_by_output(model) if _setting(loss, "from_logits", False)]


def _setting(loss: Any, name: str, default: Any) -> Any:
    if isinstance(loss, keras.losses.SparseCategoricalCrossentropy):  # it alone does not keep them as attributes
        return loss.get_config().get(name, default)
    return getattr(loss, name, default)
