"""What is known of Keras's optimizers: how their work can be divided, and where their momentum is."""

from collections.abc import Sequence
from typing import Any

from hpcdl.frameworks.keras import scaling
from hpcdl.frameworks.keras.backend import Variable, keras
from hpcdl.frameworks.keras.internals import optimizer_steps
from hpcdl.train.learner import Divisibility
from hpcdl.train.rates import corrected_momentum

_BY_ITEM = ("SGD", "Adam", "AdamW", "Adamax", "Nadam", "RMSprop", "Adagrad", "Adadelta", "Lion", "Ftrl")
_BY_TENSOR = ("Lamb", "Adafactor", "Muon")
_WHOLE_MODEL_OPTIONS = ("global_clipnorm", "use_ema", "gradient_accumulation_steps")


def _is_one_of(optimizer: Any, names: Sequence[str]) -> bool:
    return any(type(optimizer) is getattr(keras.optimizers, name, None) for name in names)


def divisibility(optimizer: Any, *, shares_norms: bool = False) -> Divisibility:
    """The smallest part of the weights that the optimizer can update alone.

    `shares_norms` is whether those who hold slices can work out the norms that LARC needs.
    """
    if not _is_one_of(optimizer, _BY_ITEM + _BY_TENSOR) or any(getattr(optimizer, o) for o in _WHOLE_MODEL_OPTIONS):
        return "model"
    tuning, alters_norms = scaling.tuning_of(optimizer), optimizer.clipvalue or optimizer.loss_scale_factor
    if tuning and tuning.larc and (alters_norms or not shares_norms):
        return "tensor"
    rate = optimizer_steps.given_rate(optimizer)
    can_be_copied = isinstance(rate, keras.Variable) or type(rate).__module__.startswith("keras.")
    return "item" if _is_one_of(optimizer, _BY_ITEM) and can_be_copied and not optimizer.clipnorm else "tensor"


def optimizer_copy(optimizer: Any, pairs: Sequence[tuple[Variable, Variable]]) -> Any:
    """A copy of the optimizer, built on the second variable of each pair, which is the first or a slice of it."""
    copy = type(optimizer).from_config(optimizer.get_config())
    copy.exclude_from_weight_decay(
        [mine for whole, mine in pairs if optimizer_steps.is_excluded_from_decay(optimizer, whole)]
    )
    copy.build([mine for _, mine in pairs])
    if tuning := scaling.tuning_of(optimizer):
        tuning.install(copy)
    return copy


def dynamic_scale(optimizer: Any) -> Variable | None:
    return optimizer.dynamic_scale if isinstance(optimizer, keras.optimizers.LossScaleOptimizer) else None


def correct_momentum(optimizer: Any, groups: int) -> str | None:
    """Lowers the momentum but keeps the length of the long-run step. Says what it changed."""
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    if _is_one_of(optimizer, ("Adam", "AdamW", "Adamax", "Nadam", "Lamb")):
        # Their momentum is a mean, not a sum, so the step stays as long.
        before, optimizer.beta_1 = optimizer.beta_1, corrected_momentum(optimizer.beta_1, groups)
        return f"beta_1 is {optimizer.beta_1:.3g} in place of {before:.3g}"
    if not _is_one_of(optimizer, ("SGD", "RMSprop")) or not optimizer.momentum:
        return None
    # At exactly 0 Keras would leave the velocities out, and a checkpoint has them.
    before, optimizer.momentum = optimizer.momentum, max(corrected_momentum(optimizer.momentum, groups), 1e-9)
    factor, update = (1 - optimizer.momentum) / max(1 - before, 1e-3), optimizer.update_step
    optimizer.update_step = lambda gradient, variable, rate: update(gradient, variable, rate * factor)
    return (
        f"the momentum is {optimizer.momentum:.3f} in place of {before:.3g}, and each step {factor:.3g} times as long"
    )
