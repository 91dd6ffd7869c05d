"""An optimizer's rate and count, and the places inside its update where `lr_scaling` and `larc` act.

Attributes are set through `vars`, since Keras would track them.
"""

from collections.abc import Callable, Sequence
from typing import Any

from hpcdl.frameworks.keras.backend import Tensor, Variable, keras


def given_rate(optimizer: Any) -> Any:
    """The learning rate as it was given: a variable, a schedule or a function."""
    return optimizer._learning_rate


def calls(optimizer: Any) -> Variable:
    """The count of calls of `apply`, also of those that only accumulate."""
    return optimizer._iterations


def is_excluded_from_decay(optimizer: Any, variable: Variable) -> bool:
    # Newer Keras answers the second only once the optimizer is built, and a server never builds it on whole weights.
    if hasattr(optimizer, "_is_excluded_from_weight_decay"):
        return optimizer._is_excluded_from_weight_decay(variable)
    return not optimizer._use_weight_decay(variable)


def overridden(optimizer: Any) -> list[str]:
    """The optimizer's own methods that would bypass `override_rate` and `adjust_gradients`."""
    needed = ["apply", "learning_rate", "_backend_apply_gradients", "_get_current_learning_rate"]
    return [name for name in needed if getattr(type(optimizer), name) is not getattr(keras.Optimizer, name)]


def override_rate(optimizer: Any, rate_of: Callable[[Tensor], Tensor]) -> None:
    """Gives each update the rate that `rate_of` returns for its number.

    Between updates, the optimizer shows its own.
    """
    apply = optimizer.apply

    def apply_at_rate(*arguments: Any, **options: Any) -> Any:
        rate = rate_of(calls(optimizer))
        vars(optimizer)["_get_current_learning_rate"] = lambda: rate
        try:
            return apply(*arguments, **options)
        finally:
            del vars(optimizer)["_get_current_learning_rate"]

    vars(optimizer)["apply"] = apply_at_rate


def adjust_gradients(optimizer: Any, adjust: Callable[[Tensor, Variable, Tensor], Tensor]) -> None:
    """Passes each gradient through `adjust`, after unscaling and clipping, with its undecayed weight and the rate."""
    decay, update = optimizer._apply_weight_decay, optimizer._backend_update_step

    def update_adjusted(gradients: Sequence[Tensor], variables: Sequence[Variable], rate: Tensor) -> None:
        adjusted = [adjust(gradient, variable, rate) for gradient, variable in zip(gradients, variables, strict=True)]
        decay(variables)
        update(adjusted, variables, rate)

    vars(optimizer).update(_apply_weight_decay=lambda _: None, _backend_update_step=update_adjusted)
