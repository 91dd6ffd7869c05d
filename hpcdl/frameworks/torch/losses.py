"""The losses and metrics that a workflow names, value by value, and the checks of the outputs that they are given."""

import inspect
from typing import Any

import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.torch.backend import Tensor, torch, widened
from hpcdl.frameworks.torch.device import Device
from hpcdl.frameworks.torch.wiring import describe_value
from hpcdl.usercode import load_function

functional = torch.nn.functional


def _squares(output: Tensor, target: Tensor) -> Tensor:
    return (
        (output - target).abs().square()
        if output.is_complex()
        else functional.mse_loss(output, target, reduction="none")
    )


_BY_VALUE = {
    "mse": _squares,
    "rmse": _squares,
    "mae": lambda output, target: (output - target).abs(),
    "huber": lambda output, target: functional.huber_loss(output, target, reduction="none"),
    "binary_cross_entropy": lambda output, target: functional.binary_cross_entropy_with_logits(
        output, target, reduction="none"
    ),
}


def _squeezed_sample(shape: Any) -> tuple[int, ...]:
    """A sample's shape, without its axes of length 1."""
    return tuple(length for length in shape[1:] if length != 1)


def has_labels(output: Tensor, target: Tensor) -> bool:
    """Whether the target has a class's number wherever the output has a score for each class, on its second axis."""
    return (
        output.dim() > 1
        and output.shape[1] > 1
        and _squeezed_sample(target.shape) == _squeezed_sample(output.shape[1:])
    )


class Criterion:
    """A loss or a metric of one target."""

    def __init__(
        self, key: str, name: str, field: str, device: Device, *, exclusive_classes: bool = True, ragged: bool = False
    ) -> None:
        """`key` is the step's key that names it.

        Without `exclusive_classes`, accuracy takes each output as yes or no.
        """
        self._key, self._reference, self._field, self._exclusive = key, name, field, exclusive_classes
        self._entries = "rows" if ragged else "samples"
        self._function: Any = load_function(name) if ":" in name else None
        if inspect.isclass(self._function):
            self._function = self._function()
        if isinstance(self._function, torch.nn.Module):
            self._function.to(device.torch)
        self.name, self.is_named = name.rpartition(":")[2], self._function is None
        call = getattr(self._function, "forward", self._function)
        self.takes_weights = call is None or (
            not inspect.isbuiltin(call) and "weight" in inspect.signature(call).parameters
        )

    def check_takes_masks(self) -> None:
        if not self.takes_weights:
            raise HpcdlError(
                f"{self._key}: '{self._field}' has missing values, which {self.name} would take for zeros. "
                "Give it a third parameter, weight, which is 0 for those"
            )

    def valid(self, target: np.ndarray, mask: np.ndarray | None, *, are_labels: bool) -> np.ndarray | None:
        """A mask of the values that `total` counts for a named loss, or None if it counts all."""
        if not self.is_named or self.name != "cross_entropy":
            return mask if self.is_named else None
        if are_labels:
            return target >= 0 if mask is None else (target >= 0) & (mask != 0)
        if mask is None or not len(mask):
            return mask
        return np.asarray(mask.reshape(len(mask), *_squeezed_sample(mask.shape)).all(1))

    def mean(self, output: Any, target: Tensor, weight: Tensor | None, mask: Tensor | None) -> Tensor:
        """Calls the user's function, which gives the mean over the batch."""
        assert self._function
        if mask is not None:
            weight = mask if weight is None else mask * self._spread(weight, mask)
        value = self._function(output, target, **({} if weight is None else {"weight": weight}))
        value = torch.tensor(value) if isinstance(value, int | float) and self._key != "loss" else value
        if not (torch.is_tensor(value) and value.numel() == 1):
            raise HpcdlError(
                f"{self._key}: {self._reference} must return one number as a tensor, the mean over the batch, but "
                f"returned {describe_value(value)}"
            )
        return widened(value.reshape(()))

    def total(self, output: Any, target: Tensor, weight: Tensor | None, mask: Tensor | None) -> tuple[Tensor, Any]:
        """A named criterion's weighted sum over the valid values, and their number. A negative label is not valid."""
        if not torch.is_tensor(output) or output.shape[:1] != target.shape[:1]:
            raise self._misfit(output, target)
        output, valid = widened(output), None
        if self.name in ("cross_entropy", "accuracy") and has_labels(output, target):
            labels = target.reshape(output.shape[:1] + output.shape[2:]).long()
            valid = labels >= 0
            if self.name == "accuracy":
                values = (output.argmax(1) == labels).float()
            else:
                values = functional.cross_entropy(output, labels.clamp(min=-1), ignore_index=-1, reduction="none")
        elif _squeezed_sample(output.shape) == _squeezed_sample(target.shape):
            values = self._by_value(output, target.reshape(output.shape).to(output.dtype), target)
        else:
            raise self._misfit(output, target)
        if mask is not None:
            # What is worked out from all classes of a point needs them all.
            known = mask != 0 if mask.numel() == values.numel() else mask.reshape(output.shape).ne(0).all(1)
            valid = known.reshape(values.shape) if valid is None else valid & known.reshape(values.shape)
            values = torch.where(valid, values, 0)
        count = values.numel() if valid is None else valid.sum()
        return (values if weight is None else values * self._spread(weight, values)).sum(), count

    def _by_value(self, output: Tensor, target: Tensor, as_given: Tensor) -> Tensor:
        has_classes = output.dim() > 1 and output.shape[1] > 1
        if self.name == "accuracy":
            right = (
                output.argmax(1) == target.argmax(1)
                if has_classes and self._exclusive
                else (output > 0) == (target > 0.5)
            )
            return right.float()
        if self.name != "cross_entropy":
            return _BY_VALUE[self.name](output, target)
        if not has_classes:
            raise self._misfit(output, as_given)
        return functional.cross_entropy(output, target, reduction="none")

    def _spread(self, weight: Tensor, values: Tensor) -> Tensor:
        """Reshapes weights to broadcast against the values.

        Those with fewer axes are for the first or the last ones.
        """
        own, shape = tuple(weight.shape[1:]), tuple(values.shape[1:])
        if _squeezed_sample(weight.shape) == _squeezed_sample(values.shape):
            return weight.reshape(values.shape)
        ones = (1,) * max(len(shape) - len(own), 0)
        fits = {
            form
            for form in (own + ones, ones + own)
            if len(form) == len(shape) and all(mine in (1, theirs) for mine, theirs in zip(form, shape, strict=True))
        }
        if len(fits) != 1:
            raise HpcdlError(
                f"weights: a sample's weights have shape {own}, and the loss of '{self._field}' has shape {shape}. "
                "Give the weights as many axes, with length 1 where they do not vary"
            )
        return weight.reshape(len(weight), *fits.pop())

    def _misfit(self, output: Any, target: Tensor) -> HpcdlError:
        needs = "a score for each class on the second axis" if self.name == "cross_entropy" else "the same shape"
        return HpcdlError(
            f"targets: for {len(target)} {self._entries}, '{self._field}' has shape {tuple(target.shape)}, but the "
            f"model returned {describe_value(output)}. {self.name} needs {needs}"
        )
