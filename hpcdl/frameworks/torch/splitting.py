"""Tries a module on samples of different lengths, to see whether the losses of a batch's pieces add up to its own."""

import math
from collections.abc import Callable

from hpcdl.frameworks.torch import dtensors, probe
from hpcdl.frameworks.torch.backend import Tensor, torch
from hpcdl.frameworks.torch.device_batch import DeviceBatch
from hpcdl.frameworks.torch.objective import Objective
from hpcdl.train.group import Group

_ROUNDING = 1e-6
_PADDING = "the model applies FIELD_mask wherever it combines rows"
_OWN_LOSS = "training_step gives one mean, over samples or over the rows of one field (for several, use the key loss)"
_MIXING = "the loss is a mean, and no sample's output depends on another sample"


def choose_weighting(
    objective: Objective, samples: Callable[[], DeviceBatch], forward: Callable[..., Tensor], group: Group
) -> None:
    """Gives the objective the weighting under which the pieces' losses add up, or a warning if there is none.

    The module must be set to give its training loss without dropout or the batch's statistics, and the caller must put
    its weights back afterwards.
    """

    def loss(start: int, stop: int) -> float:
        batch = samples()
        with probe.attributes_kept(objective.module):
            piece = batch.piece(start, stop, 0, batch.valid, pairs=False)
            return float(forward(lambda: objective.loss(piece)).detach())

    # Weights that start as zeros would hide what padding does, and could give all samples the same loss.
    for values in (dtensors.local(parameter).detach() for parameter in objective.module.parameters()):
        if not values.any():
            values.copy_(torch.arange(values.numel()).cos().reshape(values.shape) / 4)
    first = samples()
    count = first.rows
    whole, again = loss(0, count), loss(0, count)
    errors = {}
    for field in objective.weightings(first.share.arrays):
        objective.averages_over = field
        parts = loss(0, 1) + loss(1, count) if count > 1 else whole
        errors[field] = abs(parts - whole) / max(abs(whole), 1e-30)
    tolerance = 1e-4 if objective.spec.precision in (None, "float32") else 3e-2
    # A loss that draws random numbers shows nothing.
    is_judged = math.isclose(whole, again, rel_tol=tolerance / 10)
    least = min(errors.values())
    fitting = [field for field, error in errors.items() if is_judged and error <= min(least + _ROUNDING, tolerance)]
    objective.averages_over, adds_up = group.broadcast(((fitting or list(errors))[0], bool(fitting) or not is_judged))
    spec = objective.spec
    if not adds_up and (spec.collate == "pad" or group.job_size * spec.accumulate > 1):
        causes = [_PADDING] * (spec.collate == "pad") + [_OWN_LOSS] * (not spec.loss) + [_MIXING]
        objective.warnings.append(
            "the losses of a batch's samples do not add up to that of the batch, so the result depends on the number "
            f"of ranks. Check that {'; that '.join(causes)}"
        )
