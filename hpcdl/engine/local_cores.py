"""Shares the cores and GPUs of the `local` site among the steps that are ready."""

import math
from collections.abc import Sequence

from hpcdl.engine.requests import machine_cores
from hpcdl.engine.run import Run
from hpcdl.engine.submit import Ready


def free_cores(run: Run) -> int:
    return machine_cores(run.site) - sum(attempt.cores or 0 for _, attempt in run.live())


def share_cores(run: Run, ready: Sequence[Ready]) -> dict[str, int]:
    """The steps that can start now, with their cores. Each gets what it needs, and the rest is dealt out in turns."""
    machine, free = machine_cores(run.site), free_cores(run)
    gpus_taken = any(attempt.gpus for _, attempt in run.live())
    cores: dict[str, int] = {}
    growing = []
    for step in ready:
        demand, attempts = step.job_spec.demand, run.states[step.name].attempts
        least, most = min(demand.min_cores, machine), demand.max_cores or math.inf
        if demand.keeps_cores and attempts and attempts[-1].version == step.version and attempts[-1].outcome != "ok":
            least = most = min(max(attempts[-1].cores or 0, least), machine)
        if least <= free and not (gpus_taken and step.job_spec.uses_gpus):
            cores[step.name], free = least, free - least
            gpus_taken |= step.job_spec.uses_gpus
            growing.append((step.name, least, most))
    while growing:
        name, unit, most = growing.pop(0)
        if unit <= free and cores[name] + unit <= most:
            cores[name], free = cores[name] + unit, free - unit
            growing.append((name, unit, most))
    return cores
