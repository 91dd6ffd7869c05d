"""Gets the user's module ready for a rank, a server or a prediction, so that all three have the same weights."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from hpcdl.data.feed import Share
from hpcdl.frameworks.torch import backend, lightning
from hpcdl.frameworks.torch.all_reduce import AllReduce
from hpcdl.frameworks.torch.backend import Module, torch
from hpcdl.frameworks.torch.device import Device
from hpcdl.frameworks.torch.fsdp_units import choose_units
from hpcdl.frameworks.torch.model import build_module
from hpcdl.frameworks.torch.wiring import ModuleWiring
from hpcdl.spec.train import TrainSpec
from hpcdl.train.learner import Setup

if TYPE_CHECKING:
    from hpcdl.frameworks.torch.sharding import Sharding


def prepare_module(
    spec: TrainSpec, shapes: Mapping[str, tuple[int, ...]], samples: Share, device: Device, trainer: lightning.Trainer
) -> Module:
    """Builds the module on the device, and makes the weights of its lazy layers."""
    module = build_module(spec, shapes)
    lightning.attach(module, spec.model, trainer)
    module.to(device.torch)
    for part in module.modules():
        if isinstance(part, torch.nn.Embedding | torch.nn.EmbeddingBag):
            part.sparse = False  # the same gradients, in the form that every back end can sum
    if any(torch.nn.parameter.is_lazy(tensor) for tensor in (*module.parameters(), *module.buffers())):
        wiring, modes = ModuleWiring(spec, module), [(part, part.training) for part in module.modules()]
        module.eval()
        wiring.call(device.put(wiring.tensors(samples.arrays))())
        for part, training in modes:
            part.training = training
    return module


def shard_module(module: Module, setup: Setup, device: Device, all_reduce: AllReduce) -> "Sharding | None":
    """Gives each rank its rows of the leader's weights. For one rank it only checks the classes that `shard` names."""
    units = choose_units(module, setup.spec.shard) if setup.spec.shard else {}
    if not setup.is_sharded:
        return None
    from hpcdl.frameworks.torch.sharding import Sharding  # FSDP2 takes long to import

    for parameter in module.parameters():
        setup.group.broadcast_in_place(values := backend.as_array(parameter))
        backend.assign(parameter, values)
    return Sharding(module, units, setup.group, device, all_reduce)
