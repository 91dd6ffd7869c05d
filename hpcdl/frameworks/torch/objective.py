"""Works out the loss and the metrics of a piece of a batch, from the keys of the step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.torch.backend import Module, Tensor, torch
from hpcdl.frameworks.torch.device import Device
from hpcdl.frameworks.torch.losses import Criterion, has_labels
from hpcdl.frameworks.torch.sums import MetricSums
from hpcdl.frameworks.torch.wiring import ModuleWiring, Tensors
from hpcdl.spec.base import as_list
from hpcdl.spec.train import TrainSpec


@dataclass(frozen=True)
class Microbatch:
    """The rows of a batch that one forward pass takes."""

    tensors: Tensors
    rows: int
    """The tensors have two for one, if the model normalizes by batch: PyTorch refuses to do that with one value."""
    total: int
    """The rows of the whole batch, on all ranks."""
    index: int
    """Of the batch in its epoch."""
    labels: Mapping[str, float]
    """For each field of labels, how many valid ones the whole batch has."""


class Objective(ABC):
    def __init__(self, spec: TrainSpec, module: Module, device: Device) -> None:
        self.spec, self.module, self.device = spec, module, device
        self.wiring, self.sums = ModuleWiring(spec, module), MetricSums()
        self.warnings: list[str] = []
        self.training = True

    @abstractmethod
    def loss(self, piece: Microbatch) -> Tensor:
        """The piece's part of the whole batch's loss. It also adds the piece to the sums."""

    @abstractmethod
    def compile(self) -> None: ...

    def check(self, piece: Microbatch) -> None:  # noqa: B027
        """Before the first `loss`."""

    def count_labels(self, arrays: Mapping[str, np.ndarray]) -> dict[str, int]:
        """A share's part of `Microbatch.labels`."""
        return {}

    def begin(self, epoch: int, *, training: bool) -> None:
        self.training = training

    def end(self, metrics: dict[str, float], *, ends_epoch: bool) -> None:  # noqa: B027
        """After a pass, on all ranks, with its metrics so far. It may add to the sums."""

    def call_hook(self, name: str, *arguments: Any) -> None:  # noqa: B027
        """Runs the module's hook of this name from Lightning, if it has one."""

    def forget_probe(self) -> None:  # noqa: B027
        """Clears what the trial steps before training have left outside the sums."""

    def before_step(self, tensors: Tensors | None, index: int) -> None:  # noqa: B027
        """Once for each batch of training, with this rank's share unless that is empty."""

    def after_update(self) -> None:  # noqa: B027
        """The optimizer has used the batch's gradients."""


@dataclass(frozen=True)
class _Term:
    """What is worked out for one target."""

    key: Any
    field: str
    loss: Criterion
    factor: float
    weights: str | None
    metrics: list[Criterion]


class GivenLoss(Objective):
    """Calls the module on `inputs`, and compares its outputs with `targets` by `loss`."""

    def __init__(self, spec: TrainSpec, module: Module, device: Device) -> None:
        super().__init__(spec, module, device)
        if not spec.loss:
            raise HpcdlError(f"loss: {type(module).__name__} has no training_step, so the step needs this key")
        self._terms = [self._term(key, field) for key, field in self.wiring.targets.items()]
        self._classes: dict[str, int] = {}
        """For each field of labels."""
        self._counted: list[str] = []
        """Those of them whose loss divides by the number of valid ones."""

    def _term(self, key: Any, field: str) -> _Term:
        spec, own = self.spec, self.wiring.for_target
        loss, weights = Criterion("loss", own(spec.loss, key), field, self.device), own(spec.weights, key)
        if weights and not loss.takes_weights:
            raise HpcdlError(f"weights: the loss {loss.name} would ignore them. Give it a third parameter, weight")
        names = own(spec.metrics, key, []) if isinstance(spec.metrics, dict) else as_list(spec.metrics or [])
        exclusive = loss.name != "binary_cross_entropy"
        metrics = [Criterion("metrics", name, field, self.device, exclusive_classes=exclusive) for name in names]
        return _Term(key, field, loss, own(spec.loss_weights, key, 1.0), weights, metrics)

    def check(self, piece: Microbatch) -> None:
        """Also finds the targets that are labels, whose valid ones must be counted before each step."""
        self.wiring.check_call(piece.tensors)
        with self.device.autocast(self.spec.precision), self.wiring.explaining(piece.tensors):
            outputs = self.wiring.paired(self.wiring.call(piece.tensors))
        for term in self._terms:
            output, names = (
                outputs[term.key],
                {criterion.name for criterion in (term.loss, *term.metrics) if criterion.is_named},
            )
            if (
                names & {"cross_entropy", "accuracy"}
                and torch.is_tensor(output)
                and has_labels(output, piece.tensors[term.field])
            ):
                self._classes[term.field] = output.shape[1]
                self._counted += [term.field] * (term.loss.is_named and term.loss.name == "cross_entropy")

    def count_labels(self, arrays: Mapping[str, np.ndarray]) -> dict[str, int]:
        for field, classes in self._classes.items():
            if (largest := arrays[field].max(initial=0)) >= classes:
                raise HpcdlError(
                    f"targets: '{field}' has the class {largest:g}, but the model gives scores for {classes} classes, "
                    "which count from 0"
                )
        return {field: int(np.count_nonzero(arrays[field] >= 0)) for field in self._counted}

    def compile(self) -> None:
        self.module.compile()

    def loss(self, piece: Microbatch) -> Tensor:
        prefix, parts = "" if self.training else "val_", []
        with self.device.autocast(self.spec.precision):
            outputs = self.wiring.paired(self.wiring.call(piece.tensors))
            for term in self._terms:
                label = (
                    f"{prefix}{term.key if isinstance(term.key, str) else term.field}_"
                    if len(self._terms) > 1
                    else prefix
                )
                part = self._part(term, outputs[term.key], piece)
                if len(self._terms) > 1:
                    self.sums.add(f"{label}loss", part, piece.rows, factor=piece.total)
                self._measure(term, outputs[term.key], piece, label)
                parts.append(part if term.factor == 1 else part * term.factor)
        loss = sum(parts[1:], parts[0])
        self.sums.add(f"{prefix}loss", loss, piece.rows, factor=piece.total)
        return loss

    def _part(self, term: _Term, output: Any, piece: Microbatch) -> Tensor:
        target, weight = piece.tensors[term.field], piece.tensors[term.weights] if term.weights else None
        if not term.loss.is_named:
            return term.loss.mean(output, target, weight) * (piece.rows / piece.total)
        total, count = term.loss.total(output, target, weight)
        whole = piece.labels[term.field] if term.field in piece.labels else count / len(target) * piece.total
        return total * (piece.rows / len(target) / max(whole, 1))

    def _measure(self, term: _Term, output: Any, piece: Microbatch, label: str) -> None:
        target = piece.tensors[term.field]
        for metric in term.metrics:
            with torch.no_grad():
                if metric.is_named:
                    (total, count), factor = metric.total(output, target, None), piece.rows / len(target)
                    reduce: Any = "root" if metric.name == "rmse" else "mean"
                    self.sums.add(label + metric.name, total, count * factor, factor=factor, reduce=reduce)
                else:
                    self.sums.add(label + metric.name, metric.mean(output, target, None), piece.rows, factor=piece.rows)
