"""Makes sure that a rank which was given a GPU does not compute on the CPU unnoticed."""

import os

from hpcdl.errors import HpcdlError

GPUS_VARIABLE = "HPCDL_GPUS"
"""The variable that is `required` if the step asked for GPUs, and `present` if the rank has one all the same."""
CPU = "cpu"


def on_cpu(wanted: str, reason: str) -> list[str]:
    """The warnings of a rank whose framework found no GPU for `reason`. Raises if the step asked for GPUs.

    `wanted` is `train.device`.
    """
    gpus = os.environ.get(GPUS_VARIABLE)
    if wanted == CPU or not gpus:
        return []
    if gpus == "required":
        raise HpcdlError(
            f"the step asked for GPUs, but cannot use them: {reason}. To use the CPU, set train.device: cpu"
        )
    return [f"it ran on the CPU although the node has GPUs: {reason}. If that is intended, set train.device: cpu"]
