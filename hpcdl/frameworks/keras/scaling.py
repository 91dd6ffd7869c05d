"""`lr_scaling` and `larc`, put inside the optimizer, so that they act wherever it runs: on ranks, slices or servers.

Both depend on nothing but the optimizer's count of updates, and so add nothing to a checkpoint. The optimizer keeps its
class, its variables and, outside an update, its own learning rate: callbacks and `model.keras` see plain Keras.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import Tensor, Variable, keras
from hpcdl.frameworks.keras.internals import optimizer_steps
from hpcdl.spec.large_batches import Larc, RateScaling
from hpcdl.spec.train import TrainSpec
from hpcdl.train.rates import UpdateCount

ops = keras.ops
_ATTRIBUTE = "_hpcdl_tuning"


class Tuning:
    """The rate scaling and the LARC of one training."""

    def __init__(self, spec: TrainSpec, samples: Mapping[int, int], groups: int) -> None:
        self.larc = Larc() if spec.larc is True else spec.larc or None
        self._scaling = spec.lr_scaling
        self._count = UpdateCount(spec, samples, groups)
        self.whole_norms: dict[int, tuple[Tensor, Tensor]] = {}
        """The norms of the whole weight and of its gradient, for each variable that is a slice, by its id."""

    def rate(self, optimizer: Any, update: Tensor) -> Tensor:
        """The rate of the update with this number, from 0."""
        scaling = self._scaling
        if not scaling:
            return _own_rate(optimizer, update)
        done, base_batches = self._progress(update, scaling)
        if scaling.schedule_in == "base_batches":
            update = base_batches
        factor = self._count.full_factor(scaling, optimizer.gradient_accumulation_steps or 1)
        if scaling.warmup_epochs:
            factor = 1 + (factor - 1) * ops.minimum(done / scaling.warmup_epochs, 1.0)
        return ops.multiply(_own_rate(optimizer, update), factor)

    def _progress(self, update: Tensor, scaling: RateScaling) -> tuple[Tensor, Tensor]:
        """How much is done before an update: in epochs, and in steps of the base batch."""
        done, base_batches = 0.0, (update := backend.as_tensor(update))
        for phase in self._count.epochs.phases:
            since = update - phase.first_step
            epochs, samples = since // phase.steps, since % phase.steps * phase.size
            own = ops.cast(phase.first_epoch + epochs, "float32") + ops.cast(samples, "float32") / phase.samples
            before = self._count.base_batches_before(phase, scaling) + epochs * -(-phase.samples // scaling.base_batch)
            done = ops.where(since >= 0, own, done)
            base_batches = ops.where(since >= 0, before + samples // scaling.base_batch, base_batches)
        return done, base_batches

    def install(self, optimizer: Any) -> None:
        # Through `vars`, since Keras would track what is set as an attribute.
        vars(optimizer)[_ATTRIBUTE] = self
        if self._scaling:
            optimizer_steps.override_rate(optimizer, partial(self.rate, optimizer))
        if self.larc:
            optimizer_steps.adjust_gradients(optimizer, partial(self._clip_by_layer, self.larc))

    def _clip_by_layer(self, larc: Larc, gradient: Tensor, variable: Variable, rate: Tensor) -> Tensor:
        norms = self.whole_norms.get(id(variable)) or (norm(variable), norm(gradient))
        return _times(gradient, _larc_factor(larc, *norms, rate))


def tune(optimizer: Any, spec: TrainSpec, samples: Mapping[int, int], groups: int = 1) -> None:
    """Puts `lr_scaling` and `larc` into an optimizer. `samples` are as `Epochs` takes them."""
    if not (spec.lr_scaling or spec.larc):
        return
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if hasattr(optimizer, "optimizers") and not optimizer.built:
        # A MultiOptimizer meets some of its optimizers only as it is built.
        build = optimizer.build

        def build_and_tune(variables: Sequence[Variable]) -> None:
            del vars(optimizer)["build"]
            build(variables)
            tune(optimizer, spec, samples, groups)

        vars(optimizer)["build"] = build_and_tune
        return
    tuning = Tuning(spec, samples, groups)
    for inner in _working(optimizer):
        if own := optimizer_steps.overridden(inner):
            raise HpcdlError(
                f"{'larc' if spec.larc else 'lr_scaling'} cannot act on {type(inner).__name__}, which has its own "
                f"{own[0]}. It needs an optimizer that does its work in update_step"
            )
        tuning.install(inner)


def tuning_of(optimizer: Any) -> Tuning | None:
    return vars(optimizer).get(_ATTRIBUTE)


def last_rate(optimizer: Any) -> float | None:
    """The rate of the latest update, if there is one rate."""
    optimizer, *others = _working(optimizer)
    if others:
        return None
    update, tuning = ops.maximum(optimizer_steps.calls(optimizer) - 1, 0), tuning_of(optimizer)
    rate = tuning.rate(optimizer, update) if tuning else _own_rate(optimizer, update)
    return float(f"{float(ops.convert_to_numpy(rate)):.7g}")


def norm(tensor: Tensor) -> Tensor:
    """A tensor's Euclidean norm. The repeated rows of a sparse gradient are added up first."""
    whole = backend.as_tensor(backend.storage(tensor))
    return ops.sqrt(ops.sum(ops.square(whole if whole.dtype == "float64" else ops.cast(whole, "float32"))))


def _working(optimizer: Any) -> list[Any]:
    """The optimizers inside those that only wrap others."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    return list(getattr(optimizer, "optimizers", [optimizer]))


def _own_rate(optimizer: Any, update: Tensor) -> Tensor:
    rate = optimizer_steps.given_rate(optimizer)
    return (
        rate(update) if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule) else optimizer.learning_rate
    )


def _larc_factor(larc: Larc, weight_norm: Tensor, gradient_norm: Tensor, rate: Tensor) -> Tensor:
    trust = larc.trust_coefficient * weight_norm / (gradient_norm + larc.epsilon)
    if larc.clip:
        rate = ops.cast(rate, trust.dtype)
        trust = ops.where(trust < rate, trust / rate, 1.0)
    # A bias that starts at zero must be able to move.
    return ops.where(ops.logical_and(weight_norm > 0, gradient_norm > 0), trust, 1.0)


def _times(gradient: Tensor, factor: Tensor) -> Tensor:
    factor = ops.cast(factor, gradient.dtype)
    if backend.is_sparse(gradient):
        return type(gradient)(gradient.values * factor, gradient.indices, gradient.dense_shape)
    return gradient * factor
