"""Where the stages begin: as the user named them, as they were before, or as the balancer finds best."""

import logging
import time
from itertools import pairwise
from typing import Any

import psutil

from hpcdl.errors import HpcdlError, suggest
from hpcdl.frameworks.keras.internals import runtime
from hpcdl.frameworks.keras.pipeline import costs
from hpcdl.frameworks.keras.pipeline.balance import Balancer
from hpcdl.frameworks.keras.pipeline.graph import Graph
from hpcdl.frameworks.keras.pipeline.segment import Segment

log = logging.getLogger(__name__)

_USABLE = 0.8
"""The share of a rank's memory that a stage may take. The rest is for libraries, data and short-lived tensors."""


def named(graph: Graph, names: list[str]) -> list[int]:
    cuts, obstacles = [_find(graph, name) for name in names], graph.obstacles()
    for name, cut in zip(names, cuts, strict=True):
        if cut in obstacles:
            raise HpcdlError(f"partitions: no stage can begin at '{name}': {obstacles[cut]}")
    for (first, before), (second, after) in pairwise(zip(names, cuts, strict=True)):
        if after <= before:
            raise HpcdlError(f"partitions: '{second}' does not come after '{first}' in the model")
    return cuts


def _find(graph: Graph, name: str) -> int:
    names = [call.name for call in graph.calls]
    if name in names:
        return names.index(name)
    found = [whole for whole in names if whole.endswith(f"/{name}")]
    if len(found) > 1:
        raise HpcdlError(f"partitions: '{name}' could be '{found[0]}' or '{found[1]}'")
    if not found:
        raise HpcdlError(f"partitions: the model has no layer '{name}' to begin a stage with{suggest(name, names)}")
    return names.index(found[0])


def check_room(graph: Graph, stages: int) -> None:
    obstacles = graph.obstacles()
    if (most := len(graph.calls) - len(obstacles.keys() - {len(graph.calls)}) + 1) < stages:
        reason = f". One place is ruled out because {obstacles[max(obstacles)]}" if len(obstacles) > 1 else ""
        raise HpcdlError(f"partitions is {stages}, but the model can be cut into at most {most}{reason}")


def still_fit(graph: Graph, cuts: list[int], stages: int) -> bool:
    return len(cuts) == stages - 1 and cuts[-1] < len(graph.calls) and graph.obstacles().keys().isdisjoint(cuts)


def balanced(graph: Graph, x: Any, stages: int, microbatches: int, ranks_on_node: int) -> list[int]:
    """The cuts that balance the stages on the micro-batch `x`. The optimizer must be built."""
    started, model = time.perf_counter(), graph.model
    slots, trainable = (sum(map(costs.size_of, v)) for v in (model.optimizer.variables, model.trainable_weights))
    balancer = Balancer(costs.measure(graph, x, 2 + slots / max(1, trainable)), stages, microbatches)
    memory = _USABLE * (runtime.gpu_memory() or psutil.virtual_memory().total / ranks_on_node)
    cuts = balancer.cuts(memory)
    seconds, needed = zip(*balancer.stages(cuts), strict=True)
    times = ", ".join(f"{value * 1e3:.1f}" for value in seconds)
    log.info("planned the stages in %.1f s; they need about %s ms a micro-batch", time.perf_counter() - started, times)
    if max(needed) > memory:
        text = "a stage needs about %.1f GB however the model is cut, and a rank has about %.1f GB to spare"
        log.warning(f"{text}. Use more partitions or microbatches", max(needed) / 1e9, memory / 1e9)
    return cuts


def describe(graph: Graph, cuts: list[int]) -> dict[str, Any]:
    """The entries of layout.json. Its `partitions` can be given as the key of that name."""
    stages = [
        {"layers": stop - start, "weight_bytes": sum(map(costs.size_of, Segment(graph, start, stop).weights))}
        for start, stop in pairwise([0, *cuts, len(graph.calls)])
    ]
    return {"partitions": [graph.calls[cut].name for cut in cuts], "stages": stages}
