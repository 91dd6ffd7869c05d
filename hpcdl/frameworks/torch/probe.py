"""Tries a module on a few samples before training, to find its mistakes early and to learn what its steps touch."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.torch.backend import Module, Tensor
from hpcdl.frameworks.torch.device import Device
from hpcdl.frameworks.torch.objective import Microbatch, Objective
from hpcdl.frameworks.torch.wiring import needs_gradients


@dataclass(frozen=True)
class Findings:
    used: list[Tensor]
    """The parameters that had gradients."""
    written: list[str]
    """The buffers that the step has changed."""
    assigned: list[str]
    """The parameters that it has changed, which only the optimizer should."""
    is_reentrant: bool
    """Its backward pass starts another, as the older kind of activation checkpointing does."""
    validates_with_gradients: bool
    flop: float | None
    """To train on one sample, taken as three forward passes."""


def probe(
    objective: Objective, piece: Callable[[], Microbatch], begin: Callable[[bool], None], validates: bool
) -> Findings:
    """`piece` makes the samples anew, and `begin` starts a pass of training or of validation."""
    module = objective.module
    with undone(module, objective.device):
        begin(True)
        objective.check(piece())
    with undone(module, objective.device) as before:
        begin(True)
        versions = {name: parameter._version for name, parameter in module.named_parameters()}
        loss = objective.loss(piece())
        if not loss.requires_grad:
            raise HpcdlError(f"{objective.spec.model}: the loss does not depend on any trainable weight of the model")
        is_reentrant = _is_reentrant(loss)
        loss.backward()
        used = [parameter for parameter in module.parameters() if parameter.grad is not None]
        written = [name for name, buffer in module.named_buffers() if _has_changed(before.get(name), buffer)]
        assigned = [name for name, parameter in module.named_parameters() if parameter._version != versions[name]]
        module.zero_grad()
        flop = _forward_flop(lambda: objective.loss(piece()))
        begin(not validates)
        with_gradients = validates and needs_gradients(lambda: objective.loss(piece()))
    return Findings(used, written, assigned, is_reentrant, with_gradients, flop and 3 * flop / piece().rows)


def random_state(device: Device) -> dict[str, Any]:
    """Of PyTorch, Python and NumPy, since a module may draw from any of them."""
    return {"torch": device.random_state(), "python": random.getstate(), "numpy": np.random.get_state()}


def set_random_state(device: Device, state: dict[str, Any]) -> None:
    device.set_random_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])


@contextmanager
def undone(module: Module, device: Device) -> Iterator[dict[str, Tensor]]:
    """Puts back the random state, the buffers and the modules' attributes. Gives the buffers' values before."""
    drawn = random_state(device)
    buffers = {name: (buffer, buffer.detach().clone()) for name, buffer in module.named_buffers()}
    containers = [vars(part) for part in module.modules()]
    containers += [value for own in containers for value in own.values() if isinstance(value, list | dict)]
    contents = [(container, copy(container)) for container in containers]
    yield {name: value for name, (_, value) in buffers.items()}
    for container, content in contents:
        container.clear()
        container.extend(content) if isinstance(container, list) else container.update(content)
    for buffer, value in buffers.values():
        if _has_changed(value, buffer):
            buffer.detach().copy_(value)
    set_random_state(device, drawn)


def _has_changed(before: Tensor | None, buffer: Tensor) -> bool:
    """One that is new, or has another shape, is a cache."""
    if before is None or before.shape != buffer.shape or buffer.is_sparse:
        return False
    return not bool(((before == buffer) | ((before != before) & (buffer != buffer))).all())


def _is_reentrant(loss: Tensor) -> bool:
    seen, nodes = set(), [loss.grad_fn]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return any(node.name() == "CheckpointFunctionBackward" for node in seen)


def _forward_flop(forward: Callable[[], object]) -> float | None:
    """None for a model that the counter cannot follow, such as one that differentiates within its forward pass."""
    from torch.utils.flop_counter import FlopCounterMode

    with suppress(RuntimeError, TypeError, AssertionError), FlopCounterMode(display=False) as counter:
        forward()
        return counter.get_total_flops() or None
    return None
