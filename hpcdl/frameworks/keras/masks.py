"""Keeps the missing values and the padding of targets out of a Keras model's losses and metrics.

Keras's masks are by point, since its functions average over the last axis first. Those that are known to treat each
value alone are therefore given one more axis to average over.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras.backend import Tensor, keras, tf
from hpcdl.frameworks.keras.internals import compiled, layers
from hpcdl.frameworks.keras.patching import wrapping

ops = keras.ops
_BY_VALUE = {
    *("mean_squared_error", "mean_absolute_error", "mean_absolute_percentage_error", "mean_squared_logarithmic_error"),
    *("huber", "log_cosh", "poisson", "hinge", "squared_hinge"),
    *("binary_crossentropy", "binary_focal_crossentropy", "binary_accuracy"),
}


@contextmanager
def applied(targets: Any, masks: Any, lengths: Any = None) -> Iterator[None]:
    """A block in which a loss or a compiled metric that is given one of these targets leaves out what its mask does."""
    if masks is None:
        yield
        return
    pairs = zip(keras.tree.flatten(targets), keras.tree.flatten(masks), strict=True)
    valid = {id(target): ops.not_equal(mask, 0) for target, mask in pairs if mask is not None}
    padded = (
        {}
        if lengths is None
        else dict(zip(map(id, keras.tree.flatten(targets)), keras.tree.flatten(lengths), strict=True))
    )

    def loss(call: Callable[..., Tensor], self: Any, y_true: Any, y_pred: Any, sample_weight: Tensor = None) -> Tensor:
        if id(y_true) not in valid:
            return call(self, y_true, y_pred, sample_weight)
        function = getattr(self, "fn", self)
        *arguments, known = _arranged(function, y_true, y_pred, valid[id(y_true)])

        def reduce_valid(reduce: Callable[..., Tensor], values: Tensor, **options: Any) -> Tensor:
            mask = _by_point(known, values.shape) if _is_keras(function) else _by_value(known, values.shape)
            if mask is None:
                raise HpcdlError(
                    f"the loss {self.name} gives the shape {tuple(values.shape[1:])} for a sample of the shape "
                    f"{tuple(y_true.shape[1:])}, so missing values cannot be left out of it. Have it return the loss "
                    "of each value, without a mean over any axis"
                )
            weights = None if sample_weight is None else _spread(sample_weight, values.shape)
            return reduce(values, **options | {"sample_weight": weights, "mask": mask})

        with compiled.reducing(reduce_valid):
            return call(self, *arguments)

    def metrics(update: Callable[..., None], self: Any, y_true: Any, y_pred: Any, sample_weight: Tensor = None) -> None:
        if id(y_true) not in valid:
            update(self, y_true, y_pred, sample_weight)
            return
        for metric in self.metrics:
            _update(metric, y_true, y_pred, valid[id(y_true)], sample_weight, padded.get(id(y_true)))

    with wrapping((keras.losses.Loss, "__call__", loss)), compiled.updating_metrics(metrics):
        yield


def _update(metric: Any, y_true: Tensor, y_pred: Tensor, known: Tensor, weights: Tensor, lengths: Tensor) -> None:
    function = compiled.metric_function(metric)
    y_true, y_pred, known = _arranged(function, y_true, y_pred, known)
    try:
        if function and _is_keras(function):
            known = _by_point(known, function(y_true, y_pred).shape)
        mask = ops.cast(known, "float32")
        mask = mask if weights is None else mask * ops.cast(_spread(weights, mask.shape), "float32")
        if lengths is not None and isinstance(metric, keras.metrics.Mean):
            # It divides each sample's weights by their number, which differs between batches with their padding.
            mask = mask * _spread(lengths, mask.shape)
        metric.update_state(y_true, y_pred, sample_weight=mask)
    except (ValueError, TypeError, tf.errors.InvalidArgumentError) as error:
        raise HpcdlError(
            f"the metric {metric.name} does not take a weight for each value of its target, so missing values cannot "
            f"be left out of it: {str(error).strip().partition(chr(10))[0]}"
        ) from None


def _is_keras(function: Any) -> bool:
    return getattr(function, "__module__", "").startswith("keras.")


def _arranged(function: Any, y_true: Tensor, y_pred: Tensor, known: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The two arguments for a loss or a metric, and which values are valid, also by the output's own Keras mask."""
    if (own := layers.get_mask(y_pred)) is not None:
        known = ops.logical_and(known, _spread(own, known.shape))
    if not (_is_keras(function) and getattr(function, "__name__", "") in _BY_VALUE):
        return y_true, y_pred, known
    # As Keras does, a last axis of 1 is added to the one that lacks it.
    rank = max(len(y_true.shape), len(y_pred.shape))
    y_true, y_pred, known = (t[..., None] if len(t.shape) < rank else t for t in (y_true, y_pred, known))
    shape = tf.broadcast_static_shape(y_true.shape, y_pred.shape)
    return y_true[..., None], y_pred[..., None], ops.broadcast_to(known, shape)[..., None]


def _by_value(known: Tensor, shape: Any) -> Tensor:
    """The mask in this shape, or None unless that differs from its own only by axes of length 1."""
    is_same = len(shape) and [n for n in known.shape if n != 1] == [n for n in shape if n != 1]
    return ops.reshape(known, shape) if is_same else None


def _by_point(known: Tensor, shape: Any) -> Tensor:
    """Like `_by_value`, but also for a result over the whole last axis, which is valid only if all of that is."""
    mask = _by_value(known, shape)
    return _by_value(ops.all(known, axis=-1), shape) if mask is None else mask


def _spread(weights: Tensor, shape: Any) -> Tensor:
    """Broadcasts weights to a shape. Weights with fewer axes are for its first axes."""
    own = list(weights.shape)
    while len(own) > len(shape) and own[-1] == 1:
        own.pop()
    own += [1] * (len(shape) - len(own))
    if len(own) > len(shape) or any(mine not in (1, theirs) for mine, theirs in zip(own, shape, strict=True)):
        raise HpcdlError(
            f"weights: a sample's weights have the shape {tuple(weights.shape[1:])}, and its loss has "
            f"{tuple(shape[1:])}. Give the weights as many axes, with length 1 where they do not vary"
        )
    return ops.broadcast_to(ops.reshape(weights, own), shape)
