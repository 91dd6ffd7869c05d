"""What can be known of accelerators without one: no tensor is left on the CPU, and no step reads a value."""

import pytest
import torch

from hpcdl.errors import HpcdlError
from hpcdl.frameworks import torch as framework
from hpcdl.frameworks.torch import learner as learner_module
from hpcdl.frameworks.torch import probe
from hpcdl.frameworks.torch.device import Device, own_device
from hpcdl.spec.train import TrainSpec
from hpcdl.train.checkpoint import Position
from hpcdl.train.group import Group
from hpcdl.train.learner import Setup
from hpcdl.train.task import Task
from tests.pytorch.cases import cases
from tests.pytorch.plain import spec_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("pytorch_libraries")]


class Meta(Device):
    """Its tensors have no values: reading one fails, and so does mixing one with a tensor on the CPU."""

    def __init__(self):
        super().__init__()
        self.torch, self.collectives = torch.device("meta"), "none"

    def put(self, tensors):
        return lambda: {name: tensor.to("meta") for name, tensor in tensors.items()}

    def read_late(self, value):
        assert value.is_meta


class Alone(Group):
    barrier = broadcast_in_place = all_reduce_min = None

    def broadcast(self, value, root=0):
        return value

    def all_gather(self, value):
        return [value]

    gather = all_gather

    def sum_in_place(self, flat):
        pass


@pytest.mark.parametrize(
    "name", ["adam", "clipped", "larc", "weighted", "named", "ignored_labels", "schedule_step", "buffers"]
)
def test_steps_stay_on_the_device_and_never_wait_for_it(dataset, tmp_path, monkeypatch, name):
    spec = spec_for(dataset, "normalized", accumulate=2) if name == "buffers" else cases(dataset)[name][0]
    monkeypatch.setattr(learner_module, "own_device", lambda wanted: Meta())
    monkeypatch.setattr(probe, "_has_changed", lambda before, buffer: True)  # the one look at values, before training
    learner = framework.make_learner(
        Setup(TrainSpec.model_validate(spec), Task("train", spec, tmp_path, tmp_path), Alone(0, 1))
    )
    learner.begin(Position(), training=True)
    for step, share in enumerate(learner.data.feed().epoch(10)):
        learner.backward(learner.load(share), Position(0, step))
        learner.step()
    assert all(parameter.grad.is_meta for parameter in learner.module.parameters())
    learner.begin(Position(), training=False)
    learner.evaluate(learner.load(next(learner.data.validation.epoch(10))), Position())


@pytest.mark.skipif(torch.cuda.is_available() or torch.xpu.is_available(), reason="this machine has a GPU")
def test_a_gpu_that_cannot_be_used_is_never_passed_over_in_silence(monkeypatch):
    monkeypatch.setenv("HPCDL_GPUS", "required")
    with pytest.raises(HpcdlError, match=r"asked for GPUs, but cannot use them: PyTorch .* (finds no GPU|was built)"):
        own_device("auto")
    assert own_device("cpu").warnings == []
    monkeypatch.setenv("HPCDL_GPUS", "present")
    assert "although the node has GPUs" in own_device("auto").warnings[0]
