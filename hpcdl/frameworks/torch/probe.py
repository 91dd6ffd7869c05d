"""Tries a module on a few samples before training, to find its mistakes early and to learn what its steps touch."""

import operator
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.torch import dtensors
from hpcdl.frameworks.torch.backend import Module, Tensor
from hpcdl.frameworks.torch.device import Device
from hpcdl.frameworks.torch.device_batch import Microbatch
from hpcdl.frameworks.torch.objective import Objective
from hpcdl.frameworks.torch.wiring import needs_gradients

if TYPE_CHECKING:
    from hpcdl.frameworks.torch.sharding import Sharding


@dataclass(frozen=True)
class ProbeFindings:
    """What the trial steps have shown about a module."""

    used: list[Tensor]
    """The parameters that had gradients."""
    written: list[str]
    """The buffers that the step has changed."""
    assigned: list[str]
    """The parameters that the step has changed, which only the optimizer should do."""
    is_reentrant: bool
    """Whether the backward pass starts another, as the older kind of activation checkpointing does."""
    validates_with_gradients: bool
    flop: float | None
    """The floating-point operations to train on one sample, taken as three forward passes."""


def probe(
    objective: Objective,
    optimizer: Any,
    piece: Callable[[], Microbatch],
    begin: Callable[[bool], None],
    validates: bool,
    sharding: "Sharding | None",
) -> ProbeFindings:
    """Runs the trial steps. `piece` makes the samples anew, and `begin` starts a pass of training or of validation."""
    module = objective.module
    forward, backward = (sharding.forward, sharding.backward) if sharding else (operator.call, operator.call)

    def loss_of_samples() -> Tensor:
        return forward(lambda: objective.loss(piece()))

    with attributes_kept(module), state_kept(module, optimizer, objective.device):
        begin(True)
        forward(lambda: objective.check(piece()))
    with attributes_kept(module), state_kept(module, optimizer, objective.device) as has_changed:
        begin(True)
        objective.before_step(piece().tensors, 0)
        loss = loss_of_samples()
        if not loss.requires_grad:
            raise HpcdlError(f"{objective.spec.model}: the loss does not depend on any trainable weight of the model")
        is_reentrant = _is_reentrant(loss)
        backward(loss.backward)
        used = [parameter for parameter in module.parameters() if parameter.grad is not None]
        written = [name for name, buffer in module.named_buffers() if has_changed(name, buffer)]
        assigned = [name for name, parameter in module.named_parameters() if has_changed(name, parameter)]
        module.zero_grad()
        flop = _forward_flop(loss_of_samples)
        begin(not validates)
        with_gradients = validates and needs_gradients(loss_of_samples)
    return ProbeFindings(used, written, assigned, is_reentrant, with_gradients, flop and 3 * flop / piece().rows)


def random_state(device: Device) -> dict[str, Any]:
    """The random states of PyTorch, Python and NumPy, since a module may draw from any of them."""
    return {"torch": device.random_state(), "python": random.getstate(), "numpy": np.random.get_state()}


def set_random_state(device: Device, state: dict[str, Any]) -> None:
    device.set_random_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])


@contextmanager
def state_kept(module: Module, optimizer: Any, device: Device) -> Iterator[Callable[[str, Tensor], bool]]:
    """A block after which all that a checkpoint would hold is put back.

    It gives a function that tells whether a named tensor has changed.
    """
    drawn, groups = random_state(device), [dict(group) for group in optimizer.param_groups]
    tensors = {name: dtensors.local(tensor) for name, tensor in (*module.named_parameters(), *module.named_buffers())}
    before = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    yield lambda name, tensor: _has_changed(before.get(name), dtensors.local(tensor))
    for name, tensor in tensors.items():
        if _has_changed(before[name], tensor):
            tensor.detach().copy_(before[name])
    for group, settings in zip(optimizer.param_groups, groups, strict=False):
        group.update(settings)
    set_random_state(device, drawn)


@contextmanager
def attributes_kept(module: Module, *others: Any) -> Iterator[None]:
    """A block that restores the attributes of the module, its parts and `others`, and their lists and dicts."""
    containers = [vars(part) for part in (*module.modules(), *others)]
    containers += [value for own in containers for value in own.values() if isinstance(value, list | dict)]
    contents = [(container, copy(container)) for container in containers]
    yield
    for container, content in contents:
        container.clear()
        container.extend(content) if isinstance(container, list) else container.update(content)


def _has_changed(before: Tensor | None, buffer: Tensor) -> bool:
    """Whether a tensor's values have changed. One that is new, or has another shape, is a cache and does not count."""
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
    """The operations of a forward pass. None if the counter cannot follow it, as when it differentiates."""
    from torch.utils.flop_counter import FlopCounterMode

    with suppress(RuntimeError, TypeError, AssertionError), FlopCounterMode(display=False) as counter:
        forward()
        return counter.get_total_flops() or None
    return None
