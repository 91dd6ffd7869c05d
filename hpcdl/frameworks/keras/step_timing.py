"""Times a training step with and without XLA."""

import logging
import time
from collections.abc import Callable
from typing import NamedTuple

from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.internals import compiled
from hpcdl.frameworks.keras.replica import Batch, Replica

log = logging.getLogger(__name__)
_TOO_SHORT_FOR_XLA = 10.0
"""Seconds of training that would not win back the time spent on compiling."""
FASTER_BELOW = 0.9
"""The share of a step's time that another way of computing it must stay below to count as faster."""


class Timed(NamedTuple):
    """A replica, with the time that it takes for a step."""

    replica: Replica
    seconds: float
    """The time of its fastest step."""


def faster_of(plain: Replica, example: Batch, steps: int, all_gather: Callable[[float], list[float]]) -> Timed:
    """Times `plain` and its XLA version, and takes that if it is clearly faster. The slowest rank's time counts."""
    plain_seconds = max(all_gather(seconds_per_step(plain, example)))
    if plain_seconds * steps < _TOO_SHORT_FOR_XLA or not compiled.supports_xla(plain.model):
        return Timed(plain, plain_seconds)
    backend.start_xla()
    xla = Replica(plain.model, "xla", plain.add_up, plain.accumulate, plain.advance)
    try:
        xla.trace_evaluation(example)
        xla.trace_training(example)
        seconds = seconds_per_step(xla, example)
    except backend.CompileError:
        seconds = float("inf")
    xla_seconds = max(all_gather(seconds))
    log.info("a step takes %.1f ms without XLA and %.1f ms with it", plain_seconds * 1e3, xla_seconds * 1e3)
    return Timed(xla, xla_seconds) if xla_seconds < FASTER_BELOW * plain_seconds else Timed(plain, plain_seconds)


def seconds_per_step(replica: Replica, example: Batch) -> float:
    """Times a few steps, which change the variables, and returns the shortest."""
    add_up, replica.add_up = replica.add_up, lambda own: own
    times: list[float] = []
    try:
        while len(times) < 3 or (len(times) < 12 and sum(times[1:]) < 0.5):
            started = time.perf_counter()
            replica.apply(replica.gradients(example)[0])
            backend.wait_for_device()
            times.append(time.perf_counter() - started)
        if replica.mode == "xla":
            replica.evaluate(example)  # XLA must be able to compile this as well
    finally:
        replica.add_up = add_up
    return min(times[1:])
