"""The running sums behind a pass's metrics. They stay on the device until they are read."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from hpcdl.frameworks.torch import dtensors
from hpcdl.frameworks.torch.backend import torch
from hpcdl.train.learner import Arrays

Reduce = Literal["mean", "root", "sum"]
"""What becomes of a sum and its count: their ratio, the square root of that, or the sum itself."""


class MetricSums:
    """This rank's sum and count for each metric."""

    def __init__(self) -> None:
        self._sums: dict[str, list[Any]] = {}
        """The sum and the count, as numbers or tensors, by `REDUCE/NAME`."""
        self.skips_overflows = False
        """Whether values that are not finite are left out, as loss scaling leaves out their step."""

    def add(self, name: str, value: Any, count: Any, *, factor: float = 1.0, reduce: Reduce = "mean") -> None:
        """Adds `value` times `factor` to the sum."""
        entry = self._sums.setdefault(f"{reduce}/{name}", [0.0, 0.0])
        if torch.is_tensor(value):
            value = dtensors.whole(value).detach().reshape(()).double()
            if self.skips_overflows:
                value, count = value.nan_to_num(0, 0, 0), count * value.isfinite()
        entry[0], entry[1] = entry[0] + (value if factor == 1 else value * factor), entry[1] + count

    def read(self) -> Arrays:
        return {key: np.array([float(value) for value in entry]) for key, entry in self._sums.items()}

    def set(self, sums: Mapping[str, Iterable[float]]) -> None:
        self._sums = {key: [float(value) for value in entry] for key, entry in sums.items()}


def added(ranks: Iterable[Mapping[str, Any]]) -> Arrays:
    total: Arrays = {}
    for sums in ranks:
        for key, entry in sums.items():
            total[key] = total.get(key, 0.0) + np.asarray(entry)
    return total


def results(sums: Arrays) -> dict[str, float]:
    found = {}
    for key, (total, count) in sums.items():
        reduce, _, name = key.partition("/")
        value = float(total if reduce == "sum" else total / count if count else math.nan)
        found[name] = math.sqrt(value) if reduce == "root" else value
    return dict(sorted(found.items(), key=lambda entry: entry[0] not in ("loss", "val_loss")))
