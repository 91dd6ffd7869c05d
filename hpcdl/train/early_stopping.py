"""`early_stopping`: finds the best epoch in a training's history."""

import math
from typing import Any

from hpcdl.errors import HpcdlError, suggest
from hpcdl.spec.train import EarlyStoppingSpec, more_is_better

_NO_SPLIT = "; it has no val split, so add one or name another metric"


def best_epoch(spec: EarlyStoppingSpec, history: list[dict[str, Any]]) -> int:
    """The number of the best epoch, counted from 1, or 0 if no epoch has a finite value."""
    numbers = [name for name, value in history[-1].items() if isinstance(value, int | float | None)]
    if spec.metric not in numbers:
        lacks_split = spec.metric.startswith("val") and not any(name.startswith("val") for name in numbers)
        hint = _NO_SPLIT if lacks_split else suggest(spec.metric, numbers)
        raise HpcdlError(f"early_stopping: the training has no number '{spec.metric}'{hint}")
    sign = -1 if (spec.goal or ("max" if more_is_better(spec.metric) else "min")) == "max" else 1
    best, least = 0, math.inf
    for epoch, line in enumerate(history, 1):
        if not spec.metric.startswith("val") and line.get("rollout") != history[-1].get("rollout"):
            continue  # the loss of a shorter rollout is smaller, and no better for that
        if (value := line.get(spec.metric)) is not None and sign * value < least - spec.min_delta:
            best, least = epoch, sign * value
    return best
