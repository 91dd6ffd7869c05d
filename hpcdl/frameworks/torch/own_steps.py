"""Works out the loss and the metrics by the module's own `training_step` and `validation_step`."""

import math
from collections.abc import Mapping
from typing import Any

from hpcdl.data.ragged import Ragged
from hpcdl.errors import HpcdlError
from hpcdl.frameworks.torch import dtensors
from hpcdl.frameworks.torch.backend import Module, Tensor, torch, widened
from hpcdl.frameworks.torch.device import Device
from hpcdl.frameworks.torch.device_batch import ROWS, Counted, Microbatch
from hpcdl.frameworks.torch.lightning import AROUND_UPDATES, Trainer, call_step, is_lightning, own_method, transferred
from hpcdl.frameworks.torch.objective import Objective
from hpcdl.frameworks.torch.wiring import Tensors, describe_value
from hpcdl.spec.train import GRADIENT_STRATEGIES, TrainSpec, field_names
from hpcdl.train.group import Group
from hpcdl.train.inputs import TrainingData
from hpcdl.train.outputs import NOT_METRICS


class OwnSteps(Objective):
    """The `Objective` of a module that has a `training_step`, with Lightning's hooks and `self.log`."""

    def __init__(
        self, spec: TrainSpec, module: Module, device: Device, data: TrainingData, trainer: Trainer, group: Group
    ) -> None:
        super().__init__(spec, module, device, data)
        kind = type(module).__name__
        if spec.rolls_out:
            raise HpcdlError(
                f"rollout: {kind} has a training_step, which gives a loss but no output to feed back. "
                "Use the key loss, or convert the targets with a window and roll out in that step"
            )
        self._check_masks(kind, data)
        for key in ("loss", "loss_weights", "metrics"):
            if getattr(spec, key):
                raise HpcdlError(f"{key}: {kind} has a training_step, which takes the place of this key; leave it out")
        for name in AROUND_UPDATES if spec.strategy in GRADIENT_STRATEGIES else ():
            if own_method(module, name):
                raise HpcdlError(
                    f"{spec.model}: {kind} has {name}, but under {spec.strategy} the servers make the updates. "
                    "Use sync, local_sgd or easgd"
                )
        self._trainer, self._group = trainer, group
        self._training_step = call_step(module.training_step)
        validation = own_method(module, "validation_step")
        self._validation_step = validation and call_step(validation)
        self._prefix: str | None = ""
        """The prefix of the names that are logged now. None drops them."""
        self._rows, self._has_logged_loss = 1, False
        self._copies = 0
        """How often each sample is in the tensors, during a step on ragged fields. It is 0 at other times."""
        self._logged: dict[str, str] = {}
        """The torchmetrics objects that were logged in this pass: where each is in the module, by its name in logs."""
        self._metric_paths = {id(part): path for path, part in module.named_modules() if _is_metric(part)}
        self._last: tuple[Any, Any, int] = None, None, 0
        if is_lightning(module) or not hasattr(module, "log"):
            module.log = torch.compiler.disable(self._log) if spec.compile else self._log
        if self._metric_paths and group.job_size > group.size:
            self.warnings.append("a torchmetrics object that is logged has seen only the samples of one of the groups")

    def _check_masks(self, kind: str, data: TrainingData) -> None:
        spec = self.spec
        given = {name for key in (spec.inputs, spec.targets, spec.weights) for name in field_names(key)}
        for name, mask in data.masks.items():
            if spec.inputs is not None and mask not in given:
                raise HpcdlError(
                    f"targets: '{name}' has missing values, which the training_step of {kind} would take for zeros. "
                    f"Give it the mask with 'weights: {mask}', and apply that there"
                )
        if spec.inputs is None and (masks := list(data.dataset.masks.values())):
            self.warnings.append(
                f"missing values are zeros in the batch, so the training_step of {kind} must apply {', '.join(masks)}"
            )

    def weightings(self, arrays: Mapping[str, Any]) -> list[str | None]:
        ragged = {name: array for name, array in arrays.items() if isinstance(array, Ragged)}
        first = [name for name in field_names(self.spec.targets)[:1] if name in ragged]
        by_lengths: dict[bytes, str | None] = {}
        for name in (*first, None, *ragged):
            by_lengths.setdefault(ragged[name].counts.tobytes() if name else b"", name)
        return list(by_lengths.values())

    def count_valid(self, arrays: Mapping[str, Any]) -> dict[Counted, int]:
        return {(ROWS, name): len(arrays[name].values) for name in filter(None, [self.averages_over])}

    def compile(self) -> None:
        self._training_step = torch.compile(self._training_step)
        self._validation_step = self._validation_step and torch.compile(self._validation_step)

    def call_hook(self, name: str, *arguments: Any) -> None:
        if hook := own_method(self.module, name):
            with dtensors.explaining(
                f"{name} mixes sharded weights with other tensors; call their full_tensor() first"
            ):
                hook(*arguments)

    def begin(self, epoch: int, *, training: bool) -> None:
        super().begin(epoch, training=training)
        self._trainer.current_epoch, self._trainer.training, self._trainer.validating = epoch, training, not training
        self._prefix, self._rows, self._logged = "" if training else "val_", 1, {}
        for name in ("on_train_epoch_start",) if training else ("on_validation_start", "on_validation_epoch_start"):
            self.call_hook(name)

    def before_step(self, tensors: Tensors | None, index: int) -> None:
        self._last = None, None, index
        self.call_hook("on_train_batch_start", tensors and self.wiring.batch(tensors), index)
        self.call_hook("on_before_zero_grad", self._trainer.optimizers[0])

    def loss(self, piece: Microbatch) -> Tensor:
        batch = transferred(self.module, self.wiring.batch(piece.tensors))
        step = self._training_step if self.training else self._validation_step or self._training_step
        (self._rows, total), self._has_logged_loss = piece.counts(self.averages_over), False
        self._copies = len(next(iter(piece.lengths.values()), ())) // piece.rows
        if not self.training:
            self.call_hook("on_validation_batch_start", batch, piece.index)
        # What a training_step logs has the names of training, so it is dropped when that step validates.
        prefix, self._prefix = self._prefix, self._prefix if self.training or self._validation_step else None
        with self.device.autocast(self.spec.precision):
            result = step(batch, piece.index)
        self._prefix, self._copies = prefix, 0
        returned = dict(result) if isinstance(result, Mapping) else {"loss": result}
        loss: Any = returned.get("loss")
        has_loss = torch.is_tensor(loss) and loss.numel() == 1
        if self.training and not has_loss:
            raise HpcdlError(
                f"{self.spec.model}: training_step must return the loss as one number in a tensor, or a dict that has "
                f"it as 'loss', but returned {describe_value(result)}"
            )
        if self._has_logged_loss:
            returned.pop("loss", None)
        for name, value in returned.items():
            if _is_number(value):
                self._add(name, value)
        if self.training:
            self._last = result, batch, piece.index
        else:
            self.call_hook("on_validation_batch_end", result, batch, piece.index)
        if not self.training:
            return None
        loss = widened(loss.reshape(()))
        return loss * (self._rows / total) if self._rows else loss.nan_to_num() * 0  # a mean of no rows is NaN

    def after_update(self) -> None:
        self._trainer.global_step += 1
        self.call_hook("on_train_batch_end", *self._last)

    def end(self, metrics: dict[str, float], *, ends_epoch: bool) -> None:
        self._rows = 1
        self._trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})
        for name in () if self.training else ("on_validation_epoch_end", "on_validation_end"):
            self.call_hook(name)
        if ends_epoch:
            self._prefix = ""
            self.call_hook("on_train_epoch_end")
        # Each sums its state over the ranks as it computes, so all must ask it, also those that had no samples.
        logged = {name: path for own in self._group.all_gather(self._logged) for name, path in own.items()}
        for name, path in logged.items():
            if _is_number(value := self.module.get_submodule(path).compute()):
                self.sums.add(name, value, 1)
        for path in logged.values():
            self.module.get_submodule(path).reset()

    def forget_probe(self) -> None:
        for path in self._metric_paths.values():
            self.module.get_submodule(path).reset()

    def _log(self, name: str, value: Any, *_: Any, reduce_fx: Any = "mean", batch_size: Any = None, **__: Any) -> None:
        """Serves as `self.log`.

        A value is averaged over the epoch on all ranks, weighted like the loss or by `batch_size`.
        """
        how = getattr(reduce_fx, "__name__", reduce_fx)
        if self._prefix is None or (self.training and name == "loss"):
            return
        if id(value) in self._metric_paths:
            self._logged[self._name(name)] = self._metric_paths[id(value)]
        elif how in ("mean", "avg", "sum") and _is_number(value):
            self._has_logged_loss |= self._name(name) == "val_loss"
            rows = int(batch_size) // self._copies if self._copies and batch_size is not None else None
            self._add(name, value, rows, is_sum=how == "sum")
        elif (warning := f"self.log('{name}') is left out, as it is not a mean or sum of numbers") not in self.warnings:
            self.warnings.append(warning)

    def _add(self, name: str, value: Any, rows: int | None = None, *, is_sum: bool = False) -> None:
        rows = self._rows if rows is None else rows
        if is_sum:
            self.sums.add(self._name(name), value, 0, reduce="sum")
        elif rows:
            self.sums.add(self._name(name), value, rows, factor=rows)

    def _name(self, name: str) -> str:
        name = name if self._prefix and _names_validation(name) else f"{self._prefix}{name}"
        return f"logged_{name}" if name in NOT_METRICS else name


def _names_validation(name: str) -> bool:
    return not {"val", "valid", "validation"}.isdisjoint(name.replace("/", "_").replace("-", "_").split("_"))


def _is_number(value: Any) -> bool:
    return math.prod(value.shape) == 1 if hasattr(value, "shape") else isinstance(value, int | float)


def _is_metric(module: Module) -> bool:
    return any(
        kind.__name__ == "Metric" and kind.__module__.startswith("torchmetrics") for kind in type(module).__mro__
    )
