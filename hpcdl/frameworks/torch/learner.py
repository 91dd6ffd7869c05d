"""A torch.nn.Module as a `Learner`."""

import math
import operator
import random
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from hpcdl.data.feed import Share, by_step, in_one
from hpcdl.errors import HpcdlError
from hpcdl.frameworks.torch import backend, dtensors, probe, splitting, sums
from hpcdl.frameworks.torch.all_reduce import AllReduce
from hpcdl.frameworks.torch.backend import Tensor, torch
from hpcdl.frameworks.torch.callbacks import EpochSchedules
from hpcdl.frameworks.torch.device import Device, own_device
from hpcdl.frameworks.torch.device_batch import DeviceBatch, Microbatch
from hpcdl.frameworks.torch.given_loss import GivenLoss
from hpcdl.frameworks.torch.lightning import Trainer, own_method
from hpcdl.frameworks.torch.model import load_weights, mode_switch, save_module, whole_tensors
from hpcdl.frameworks.torch.objective import Objective
from hpcdl.frameworks.torch.optimizer import Optimization
from hpcdl.frameworks.torch.own_steps import OwnSteps
from hpcdl.frameworks.torch.prepare import prepare_module, shard_module
from hpcdl.frameworks.torch.reduction import LAG, gradient_sum
from hpcdl.frameworks.torch.sharded_passes import ShardedPasses
from hpcdl.frameworks.torch.statistics import BufferStatistics, batch_norms, decay_of
from hpcdl.frameworks.torch.variables import TorchVariables
from hpcdl.spec.framework import misplaced_keys
from hpcdl.spec.train import GRADIENT_STRATEGIES, field_names
from hpcdl.train.checkpoint import Position, check_fit
from hpcdl.train.flat import JoinedArrays
from hpcdl.train.inputs import TrainingData, first_samples, first_steps
from hpcdl.train.learner import OPTIMIZER, WEIGHTS, Arrays, FlatWeights, Learner, Setup, Weight
from hpcdl.train.rates import UpdateCount

_RANKS = "ranks"
"""The array of a checkpoint that has each rank's metric sums, and the leader's random state and loss scale."""


class TorchLearner(Learner):
    """The `Learner` for a PyTorch module, whole or sharded."""

    variables: TorchVariables

    def __init__(self, setup: Setup) -> None:
        spec, group = self._spec, self._group = setup.spec, setup.group
        for key, problem in misplaced_keys(spec, "torch"):
            raise HpcdlError(f"{key}: {problem}")
        if setup.is_sharded:
            backend.return_freed_tensors()
        self._device = device = own_device(spec.device)
        self.data, self.device, self.choices = TrainingData.open(spec, group), device.name, {}
        dataset, samples = self.data.dataset, first_steps(first_samples(self.data.trial, group), 2)
        count = UpdateCount(spec, self.data.samples, setup.groups)
        self._trainer = Trainer(spec.epochs, count.epochs.steps_before(spec.epochs), group.job_rank, group.job_size)
        place = Device() if setup.is_sharded else device
        self.module = module = prepare_module(spec, dataset.shapes, first_steps(samples, 1), place, self._trainer)
        if spec.init:
            load_weights(module, spec.init)
        all_reduce = AllReduce(spec, group, device)
        self._sharding = sharding = shard_module(module, setup, device, all_reduce)
        self._objective: Objective = (
            OwnSteps(spec, module, device, self.data, self._trainer, group)
            if own_method(module, "training_step")
            else GivenLoss(spec, module, device, self.data)
        )
        self.warnings = self._objective.warnings
        self.warnings += device.warnings + self.data.warnings
        self._optimization = Optimization(spec, module, count, self._trainer)
        self.callbacks, self.divisibility = EpochSchedules(spec, self._optimization), self._optimization.divisibility
        self._scaler = torch.amp.GradScaler(device.torch.type, enabled=spec.precision == "mixed_float16")
        self._scale = self._scaler.get_scale() if self._scaler.is_enabled() else None
        if self._scale is not None and any(parameter.is_complex() for parameter in module.parameters()):
            raise HpcdlError("precision: PyTorch cannot scale the loss of complex weights; use mixed_bfloat16")
        self._norms = list(batch_norms(module).values())
        self._synced_norms = [norm for norm in self._norms if isinstance(norm, torch.nn.SyncBatchNorm)]

        for norm in self._synced_norms:
            norm.process_group = norm.process_group or all_reduce.process_group
        for name in ("on_fit_start", "on_train_start"):
            self._objective.call_hook(name)
        self._set_training = mode_switch(module)
        self._findings = findings = self._probe(samples)
        self._trainable = [parameter.requires_grad for parameter in module.parameters()]
        self.flop = None if self.data.is_ragged else findings.flop and findings.flop / len(by_step(samples.arrays))
        self.loss_is_mean_over_samples = not self._objective.count_valid(samples.arrays)
        self.variables = TorchVariables(module, self._optimization, findings.written, group)
        for name, shape in self.variables.model_shapes().items():  # one at a time, as each is copied
            if not self.variables.is_sharded(name, shape):
                self.variables.broadcast([name])
        self.weights = self._changing_weights(findings.written)
        is_shared = group.job_size * spec.accumulate > 1 or self._scale is not None
        self._statistics = BufferStatistics(module, findings.written if is_shared else [], all_reduce)
        self._gradient_sum = (
            ShardedPasses(
                self._objective, findings, all_reduce, sharding, lambda n: self._trial_piece(_with_steps(samples, n))
            )
            if sharding
            else gradient_sum(self._objective, findings, all_reduce)
        )
        if spec.compile:
            self._objective.compile()

    @property
    def loss_scale(self) -> float | None:
        return self._scale

    def load(self, share: Share) -> DeviceBatch:
        def put(arrays: Mapping[str, Any]) -> Callable[[], dict[str, Tensor]]:
            return self._device.put(in_one([*map(self._objective.wiring.tensors, by_step(arrays))]))

        return DeviceBatch(share, put, put(share.arrays), self._objective.count_valid(share.arrays))

    def begin(self, position: Position, *, training: bool) -> None:
        if position.step:
            # The module's hooks ran when the epoch began, and what they changed then is in the checkpoint.
            with probe.state_kept(self.module, self._optimization.optimizer, self._device):
                self._begin(position.epoch, training)
        else:
            self._objective.sums.set({})
            self._begin(position.epoch, training)
        now = (parameter.requires_grad for parameter in self.module.parameters())
        if self._group.job_size > 1 and any(new > old for old, new in zip(self._trainable, now, strict=False)):
            raise HpcdlError(
                f"{self._spec.model} unfreezes weights as it trains, and the ranks would not sum their gradients. "
                "Train in two steps, the second with init"
            )

    def backward(self, batch: DeviceBatch, position: Position) -> float:
        pieces, statistics = self._pieces(batch, position), self._statistics
        fractions = (piece.rows / piece.total for piece in pieces)
        self._objective.before_step(batch.tensors() if batch.rows else None, position.step)
        statistics.start()
        loss = self._gradient_sum.backward(pieces, self._differentiate, lambda: statistics.add(next(fractions, 0.0)))
        statistics.finish()
        if self._spec.strategy in GRADIENT_STRATEGIES:
            # The servers make the update. They get true gradients, and each group keeps a loss scale of its own.
            self._scaler.unscale_(self._optimization.optimizer)
            self._scaler.update()
            self._objective.after_update()
        numbers = loss[None] if self._scale is None else torch.stack([loss, self._scaler.scale(torch.ones_like(loss))])
        own, *scale = self._device.read_late(numbers) or [0.0]
        self._scale = scale[0] if scale else self._scale
        return own

    def step(self) -> None:
        scaler, optimizer = self._scaler, self._optimization.optimizer
        scaled = dtensors.LocalGradients(optimizer) if self._sharding and scaler.is_enabled() else optimizer
        scaler.unscale_(scaled)
        self._objective.call_hook("on_before_optimizer_step", optimizer)
        self._optimization.update(lambda: scaler.step(scaled))
        scaler.update()
        self._objective.after_update()

    def flat_weights(self, buffers: Sequence[Sequence[Weight]]) -> FlatWeights:
        return JoinedArrays(self.variables, self._gradients, buffers)

    def evaluate(self, batch: DeviceBatch, position: Position) -> None:
        with torch.set_grad_enabled(self._findings.validates_with_gradients):
            self._gradient_sum.evaluate(self._pieces(batch, position))

    def metrics(self, *, final: bool) -> dict[str, Any]:
        if final:
            ends_epoch = not (self._objective.training and self.data.validation)
            self._objective.end(sums.results(self.metric_sums()), ends_epoch=ends_epoch)
            self.callbacks.know_the_length |= self._trainer.length_was_read
        return sums.results(self.metric_sums())

    def metric_sums(self) -> Arrays:
        return sums.added(self._group.all_gather(self._objective.sums.read()))

    def set_metric_sums(self, sums: Mapping[str, np.ndarray]) -> None:
        self._objective.sums.set(sums)

    def learning_rate(self) -> float | None:
        return self._optimization.last_rate

    def state_dict(self) -> dict[str, Any]:
        metrics = self._group.gather(self._objective.sums.read())
        arrays = self.variables.for_checkpoint(self.variables.shapes()) if self._group.leads or self._sharding else {}
        if not self._group.leads:
            return arrays
        own = {"metrics": metrics, "random": probe.random_state(self._device), "scaler": self._scaler.state_dict()}
        return arrays | self._gradient_sum.snapshot() | {_RANKS: backend.pack(own)}

    def load_state_dict(self, arrays: Mapping[str, Any], source: str) -> None:
        group = self._group
        values = {name: array for name, array in arrays.items() if name != _RANKS and not name.startswith(LAG)}
        if group.leads or self._sharding:
            found = {name: array.shape for name, array in values.items() if not name.startswith(OPTIMIZER)}
            check_fit(self.variables.model_shapes(), found, source)
        self.variables.restore(values)
        self._gradient_sum.restore(arrays, group)
        own = backend.unpack(group.broadcast(arrays[_RANKS] if group.leads else None))
        ranks = own["metrics"]
        self.set_metric_sums(
            ranks[group.rank] if len(ranks) == group.size else sums.added(ranks if group.leads else [])
        )
        probe.set_random_state(self._device, own["random"])
        if self._scale is not None:
            self._scaler.load_state_dict(own["scaler"])
            self._scale = self._scaler.get_scale()

    def finalize(self) -> None:
        for name in ("on_train_end", "on_fit_end"):
            self._objective.call_hook(name)
        if self._sharding:  # to make room for the whole weights
            self._optimization.optimizer.state.clear()
            self.module.zero_grad()

    def export(self, out: Path) -> dict[str, Any]:
        tensors = whole_tensors(self.module, keep=self._group.chief)
        if not self._group.chief:
            return {}
        return {"model": save_module(tensors, self._spec.model, out), "inputs": field_names(self._spec.inputs)}

    def _begin(self, epoch: int, training: bool) -> None:
        self._objective.sums.skips_overflows = training and self._scale is not None
        self._set_training(training)
        self._objective.begin(epoch, training=training)
        self.callbacks.know_the_length |= self._trainer.length_was_read

    def _pieces(self, batch: DeviceBatch, position: Position) -> list[Microbatch]:
        """This rank's share in at most `accumulate` pieces, none of them empty."""
        self._seed(position)
        counts = self._group.sum(list(batch.valid.values())).tolist() if batch.valid else []
        valid, count = dict(zip(batch.valid, counts, strict=True)), min(self._spec.accumulate, batch.rows)
        if self._synced_norms and self._objective.training:
            # Each of their forward passes is a collective, so all ranks must make as many.
            count = min(self._spec.accumulate, *self._group.all_gather(batch.rows))
            if not count:
                raise HpcdlError(f"SyncBatchNorm needs a sample on every rank, but a batch has only {batch.total}")
        cuts = pairwise(batch.rows * number // max(count, 1) for number in range(count + 1))
        pairs = bool(self._norms) and self._objective.training
        return [batch.piece(start, stop, position.step, valid, pairs=pairs) for start, stop in cuts]

    def _seed(self, position: Position) -> None:
        """Seeds all ranks but the first anew for this step, so that they have no state to save.

        The first draws as one process.
        """
        if self._group.job_rank:
            key = f"{self._spec.seed} {self._group.job_rank} {position} {self._objective.training}"
            seed = xxhash.xxh3_64_intdigest(key.encode()) >> 1
            self._device.seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)

    def _differentiate(self, loss: Tensor) -> None:
        if self._scale is not None:
            # An infinite loss can have finite gradients, and its step must be skipped all the same.
            loss = self._scaler.scale(loss * torch.where(loss.isfinite(), 1.0, math.nan))
        self._objective.call_hook("on_before_backward", loss)
        loss.backward()
        self._objective.call_hook("on_after_backward")

    def _gradients(self) -> Arrays:
        parameters = self._optimization.parameters.items()
        used = ((name, dtensors.local(p.grad)) for name, p in parameters if p.grad is not None)
        return {f"{WEIGHTS}{name}": backend.as_array(gradient) for name, gradient in used}

    def _trial_piece(self, samples: Share) -> Microbatch:
        batch = self.load(deepcopy(samples))
        return batch.piece(0, batch.rows, 0, batch.valid, pairs=True)

    def _probe(self, samples: Share) -> probe.ProbeFindings:
        findings = probe.probe(
            self._objective,
            self._optimization.optimizer,
            lambda: self._trial_piece(samples),
            lambda training: self._begin(0, training),
            bool(self.data.validation),
            self._sharding,
        )
        if self._sharding:
            self._sharding.refuse_assigned()
        if self.data.is_ragged:
            with (
                probe.attributes_kept(self.module),
                probe.state_kept(self.module, self._optimization.optimizer, self._device),
            ):
                self._begin(0, True)
                self._set_training(False)
                run = self._sharding.forward if self._sharding else operator.call
                splitting.choose_weighting(self._objective, lambda: self.load(deepcopy(samples)), run, self._group)
        self._objective.forget_probe()
        if findings.assigned and self._group.job_size > 1:
            self.warnings.append(
                f"the forward pass changes the parameter {findings.assigned[0]}. Each rank does that from its own "
                "samples, so their models drift apart; keep such a value in a buffer"
            )
        return findings

    def _changing_weights(self, written: Sequence[str]) -> list[Weight]:
        learned = [name for name, parameter in self._optimization.parameters.items() if parameter.requires_grad]
        passes = max(self._spec.rollouts.values())
        decays = dict.fromkeys(learned) | {name: decay_of(self.module, name) ** passes for name in written}
        weights = []
        for name, decay in decays.items():
            tensor = self.variables.tensor(f"{WEIGHTS}{name}")
            is_narrow = tensor.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.complex64)
            size, dtype = tensor.numel() * (1 + tensor.is_complex()), "float32" if is_narrow else "float64"
            weights.append(Weight(f"{WEIGHTS}{name}", size, dtype, decay, not tensor.is_complex()))  # type: ignore[arg-type]
        return weights


def _with_steps(samples: Share, count: int) -> Share:
    """The samples with rollouts of this length, which repeat their last step if they must."""
    steps = by_step(samples.arrays)
    return replace(samples, arrays=in_one([steps[min(step, len(steps) - 1)] for step in range(count)]))
