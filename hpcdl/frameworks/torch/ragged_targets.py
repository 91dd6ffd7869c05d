"""Presents a ragged target to a loss as a plain batch of its rows, however the samples were collated."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hpcdl.data.collate import check_layout
from hpcdl.errors import HpcdlError
from hpcdl.frameworks.torch.backend import Tensor, torch
from hpcdl.frameworks.torch.wiring import describe_value
from hpcdl.spec.collate import Collate


class TargetRows:
    """The rows of one ragged target in one micro-batch."""

    def __init__(self, field: str, lengths: np.ndarray, how: Collate, device: Any) -> None:
        self._field, self._lengths, self._how, self._device = field, lengths, how, device
        self._places = None
        if how == "pad":
            real = np.arange(lengths.max(initial=0)) < lengths[:, np.newaxis]
            self._places = tuple(torch.as_tensor(each, device=device) for each in np.nonzero(real))

    def of(self, tensor: Tensor) -> Tensor:
        """The rows of a tensor that is collated like the target, without its padding."""
        return tensor if self._places is None else tensor[self._places]

    def of_output(self, output: Any) -> Any:
        """The rows of the model's output.

        For a loss of the user's own, that may be several tensors, such as two moments.
        """
        if isinstance(output, Mapping):
            return {key: self.of_output(part) for key, part in output.items()}
        if isinstance(output, list | tuple):
            return getattr(output, "_make", type(output))(map(self.of_output, output))
        try:
            check_layout(tuple(getattr(output, "shape", ())), self._lengths, self._how)
        except ValueError as error:
            raise HpcdlError(
                f"targets: '{self._field}' is ragged, and the model returned {describe_value(output)}. "
                f"With collate: {self._how}, {error}"
            ) from None
        return self.of(output)

    def repeated(self, tensor: Tensor) -> Tensor:
        """Repeats each sample's entry for all its rows."""
        samples = np.repeat(np.arange(len(self._lengths)), self._lengths)
        return tensor[torch.as_tensor(samples, device=self._device)]
