"""Trial runs on a few samples before training, which check that losses and metrics can be shared and masked."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from hpcdl.data.feed import Share
from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import Variable, keras
from hpcdl.frameworks.keras.replica import Batch, Replica
from hpcdl.frameworks.keras.state import TrainingState, flatten, metric_logs, unflatten
from hpcdl.frameworks.keras.wiring import Wiring

_ON_EACH_RANK = "each rank works it out on its share, and the result depends on the number of ranks"


@contextmanager
def restoring(variables: Sequence[Variable]) -> Iterator[None]:
    """A block after which these variables have their earlier values again."""
    before = [backend.snapshot(variable) for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, before, strict=True):
            variable.assign(value)


def check_splitting(
    eager: Replica, whole: Batch, state: TrainingState, *, between_ranks: bool = True, so: str = _ON_EACH_RANK
) -> list[str]:
    """Warnings about what does not add up over the shares of a batch. A metric that ranks cannot add up is refused."""
    model = eager.model
    if whole.rows < 2:
        return []
    parts = [whole.part(slice(0, 1)), whole.part(slice(1, None))]

    def tally(*batches: Batch) -> np.ndarray:
        model.reset_metrics()
        for batch in batches:
            eager.evaluate(batch)
        return flatten(state.metrics)

    def logs(tallied: np.ndarray) -> dict:
        unflatten(state.metrics, tallied)
        return metric_logs(model)

    def differing(first: dict, second: dict) -> list[str]:
        tolerance = _tolerance(model)
        return [name for name in first if not np.allclose(first[name], second[name], tolerance, 1e-6, equal_nan=True)]

    with restoring(state.everything()):
        divisors = sum(eager.divisors(part, training=False) for part in parts)
        eager.add_up = lambda _: np.asarray(divisors)
        with restoring(state.everything()):
            at_once = logs(tally(whole))
        with restoring(state.everything()):
            in_turn = logs(tally(*parts))
        added = logs(tally(parts[0]) + tally(parts[1]))
    if not between_ranks:
        return [
            f"'{name}' is not a mean over samples (it looks at the whole batch, or it is random), so it is worked out "
            "on each piece of a batch, and the result depends on accumulate"
            for name in differing(at_once, in_turn)
        ]
    if names := differing(in_turn, added):
        raise HpcdlError(
            f"the metric '{names[0]}' cannot be shared between ranks, because its variables are not sums over "
            "samples. Keep sums and counts in them and work the metric out in result(), or train on one rank"
        )
    return [
        f"'{name}' is not a mean over samples (it looks at the whole batch, or it is random), so {so}"
        for name in differing(at_once, added)
    ]


def check_masks(eager: Replica, wiring: Wiring, samples: Share, state: TrainingState) -> None:
    """Refuses a loss or a metric that depends on what a target holds where it is missing."""
    if wiring.masks is None:
        return
    arrays = dict(samples.arrays)
    for name in filter(None, keras.tree.flatten(wiring.masks)):  # these samples may have few missing values, or none
        arrays[name] = np.where(np.arange(arrays[name].size).reshape(arrays[name].shape) % 2, 0, arrays[name])
    batch = wiring.batch(replace(samples, arrays=arrays))

    def logs(filler: int) -> dict:
        def hidden(target: Any, mask: Any) -> Any:
            return target if mask is None else np.where(mask, target, filler).astype(target.dtype)

        data = batch.data._replace(y=keras.tree.map_structure(hidden, batch.data.y, batch.data.masks))
        return _logs_of(eager, replace(batch, data=data), state)

    zeros, again, ones = logs(0), logs(0), logs(1)
    for name in zeros:
        is_random = not np.allclose(zeros[name], again[name], 1e-6, 0, equal_nan=True)
        if not is_random and not np.allclose(zeros[name], ones[name], 1e-5, 0, equal_nan=True):
            raise HpcdlError(
                f"targets: they have missing values, which '{name}' would take for zeros. Give losses and metrics to "
                "compile, and have a metric's update_state apply sample_weight, which is 0 for those and for padding"
            )


def check_padding(
    eager: Replica, wiring: Wiring, samples: Share, shapes: Mapping[str, tuple[Any, ...]], state: TrainingState
) -> list[str]:
    """Returns a warning if more padding changes the loss. In `shapes`, those of ragged fields start with None."""
    longer = {
        name: np.concatenate([array, np.zeros_like(array)], axis=1) if None in shapes.get(name, ()) else array
        for name, array in samples.arrays.items()
    }
    with restoring(eager.variables):
        # While biases are still 0, padding stays 0 in every layer, and may do no harm yet.
        for variable in (each for each in eager.variables if not np.any(each.numpy())):
            variable.assign(np.cos(np.arange(math.prod(variable.shape))).reshape(variable.shape) / 4)
        loss, again, other = (
            _logs_of(eager, wiring.batch(replace(samples, arrays=arrays)), state)["loss"]
            for arrays in (samples.arrays, samples.arrays, longer)
        )
    tolerance = _tolerance(eager.model)
    if not np.allclose(loss, again, 1e-6, 0) or np.allclose(loss, other, tolerance, 1e-6):
        return []
    return [
        "the loss changes with the amount of padding, so results depend on which samples share a batch, and on the "
        "number of ranks. Give the model FIELD_mask among its inputs, and apply that wherever it combines rows"
    ]


def _logs_of(eager: Replica, batch: Batch, state: TrainingState) -> dict:
    with restoring(state.everything()):
        eager.model.reset_metrics()
        eager.evaluate(batch)
        return metric_logs(eager.model)


def _tolerance(model: Any) -> float:
    return 1e-3 if "16" not in keras.config.dtype_policy().name + model.dtype_policy.name else 3e-2
