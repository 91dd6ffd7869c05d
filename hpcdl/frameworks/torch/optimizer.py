"""One update of the weights, on a rank or on a server: clipping, LARC, rate scaling, the optimizer and schedulers."""

import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from hpcdl.errors import HpcdlError, suggest
from hpcdl.frameworks.torch import backend, dtensors
from hpcdl.frameworks.torch.backend import Module, Tensor, torch
from hpcdl.frameworks.torch.lightning import Trainer, own_method
from hpcdl.frameworks.torch.schedulers import Schedule, make_optimizer
from hpcdl.spec.large_batches import Larc
from hpcdl.spec.train import TrainSpec
from hpcdl.train.learner import OPTIMIZER, Arrays, Divisibility
from hpcdl.train.rates import UpdateCount, corrected_momentum

log = logging.getLogger(__name__)

SETTINGS = f"{OPTIMIZER}settings"
"""The variable that holds all but the optimizer's tensors: rates, counters and the schedulers' state."""
_BY_ITEM = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adadelta", "ASGD", "Rprop")
_BY_TENSOR = ("Adagrad", "Adafactor", "Muon")
_NOT_STATE = ("params", "param_names", "fused", "foreach", "capturable")
"""The settings that are not saved. They depend on the device, which may be another after a resume."""

# Under loss scaling, and on the chief of a training whose servers make the updates, that order is right.
warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")


class Optimization:
    """A module's optimizer and schedulers, with the step's keys that act on an update."""

    def __init__(self, spec: TrainSpec, module: Module, count: UpdateCount, trainer: Trainer) -> None:
        self._spec, self._count, self._trainer = spec, count, trainer
        self.optimizer, self.schedules = make_optimizer(spec, module)
        trainer.optimizers.append(self.optimizer)
        trainer.lr_scheduler_configs += self.schedules
        names = {id(parameter): name for name, parameter in module.named_parameters()}
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        if not all(id(parameter) in names for parameter in parameters):
            raise HpcdlError(f"{spec.model}: the optimizer has a tensor that is no parameter of the module")
        self.parameters: dict[str, Tensor] = {names[id(parameter)]: parameter for parameter in parameters}
        self._larc = Larc() if spec.larc is True else spec.larc or None
        self._step_scheduler = own_method(module, "lr_scheduler_step")
        self.momentum_groups = 1
        """The number of groups that push in turn, for which the momentum is corrected."""
        self.decay = 1.0
        """What `lr_decay` leaves of the rate."""
        self.updates = self._scheduled = 0
        self.last_rate: float | None = None

    @property
    def divisibility(self) -> Divisibility:
        kind = next((n for n in _BY_ITEM + _BY_TENSOR if type(self.optimizer) is getattr(torch.optim, n, None)), None)
        if kind is None or self._spec.clip_norm or self._spec.precision == "mixed_float16":
            return "model"
        return "item" if kind in _BY_ITEM and not self._larc else "tensor"

    def update(self, step: Callable[[], object]) -> None:
        """Makes one update from the parameters' unscaled gradients. `step` runs the optimizer, or skips it."""
        learning = [parameter for parameter in self.parameters.values() if parameter.grad is not None]
        if self._spec.clip_norm:
            _clip(learning, self._spec.clip_norm)
        with self._tuned():
            if self._larc:
                self._clip_by_layer(self._larc)
            for parameter in learning if isinstance(self.optimizer, torch.optim.SparseAdam) else ():
                parameter.grad = parameter.grad.to_sparse(1)
            with dtensors.explaining(f"the optimizer {type(self.optimizer).__name__} cannot update sharded weights"):
                step()
        self.updates += 1
        due = self._count.schedule_steps(self._spec.lr_scaling, self.updates)
        if self._trainer.length_was_read:
            # A quick group makes more than its share of the updates, and OneCycleLR refuses a step too many.
            due = min(due, self._trainer.estimated_stepping_batches)
        while self._scheduled < due:
            self._scheduled += 1
            self._advance("step", self._scheduled, {})

    def end_epoch(self, epoch: int, logs: Mapping[str, Any]) -> None:
        self._advance("epoch", epoch + 1, logs)

    def tensors(self) -> dict[str, Tensor]:
        """The optimizer's tensors, by the names `optimizer/KEY/PARAMETER`."""
        return {
            f"{OPTIMIZER}{key}/{name}": value
            for name, parameter in self.parameters.items()
            for key, value in self.optimizer.state.get(parameter, {}).items()
            if torch.is_tensor(value)
        }

    def read(self, names: Iterable[str]) -> Arrays:
        tensors = self.tensors()
        return {
            name: self._settings()
            if name == SETTINGS
            else dtensors.as_stored(tensors[name], self.parameters[name.split("/", 2)[2]])
            for name in names
        }

    def write(self, values: Mapping[str, np.ndarray]) -> None:
        entries: dict[str, dict[str, Any]] = {}
        if SETTINGS in values:
            entries = self._take_settings(backend.unpack(values[SETTINGS]))
        for name, value in values.items():
            if name != SETTINGS and name.split("/", 2)[2] in self.parameters:
                _, key, parameter = name.split("/", 2)
                entries.setdefault(parameter, {})[key] = dtensors.as_state_of(self.parameters[parameter], value)
        if entries:
            # The optimizer knows on which device, and in which type, each of its tensors belongs.
            state = self.optimizer.state_dict()
            for number, name in enumerate(self.parameters):
                if name in entries:
                    state["state"][number] = state["state"].get(number, {}) | entries[name]
            self.optimizer.load_state_dict(state)

    def _settings(self) -> np.ndarray:
        state = {name: self.optimizer.state.get(parameter, {}) for name, parameter in self.parameters.items()}
        others = {name: {k: v for k, v in own.items() if not torch.is_tensor(v)} for name, own in state.items()}
        groups = [{k: v for k, v in group.items() if k not in _NOT_STATE} for group in self.optimizer.param_groups]
        return backend.pack(
            {
                "groups": groups,
                "state": {name: own for name, own in others.items() if own},
                "schedulers": [schedule.scheduler.state_dict() for schedule in self.schedules],
                "counters": [self.updates, self._scheduled, self.decay, self.last_rate],
            }
        )

    def _take_settings(self, saved: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """Restores the `SETTINGS`. Returns the optimizer's state that is not in tensors, by parameter."""
        for schedule, state in zip(self.schedules, saved["schedulers"], strict=True):
            schedule.scheduler.load_state_dict(state)
        for group, settings in zip(self.optimizer.param_groups, saved["groups"], strict=True):
            group.update(settings)
        self.updates, self._scheduled, self.decay, self.last_rate = saved["counters"]
        self._trainer.global_step = self.updates
        return saved["state"]

    def _advance(self, interval: str, count: int, logs: Mapping[str, Any]) -> None:
        for schedule in self.schedules:
            if schedule.interval == interval and count % schedule.frequency == 0:
                metric = _watched(schedule, logs) if schedule.watches_a_metric else None
                if self._step_scheduler:
                    self._step_scheduler(schedule.scheduler, metric)
                else:
                    schedule.scheduler.step(*([] if metric is None else [metric]))

    @contextmanager
    def _tuned(self) -> Iterator[None]:
        """A block in which the rate and the momentum are scaled. Outside it, schedulers go on from their own values."""
        groups, scaling = self.optimizer.param_groups, self._spec.lr_scaling
        own = [{key: group[key] for key in ("lr", "betas", "momentum") if key in group} for group in groups]
        factor = self.decay * (self._count.factor(scaling, self.updates) if scaling else 1)
        for group in groups if factor != 1 else ():
            group["lr"] = group["lr"] * factor
        rates = {float(group["lr"]) for group in groups if group.get("lr") is not None}
        self.last_rate = float(f"{rates.pop():.7g}") if len(rates) == 1 else None
        for group in groups if self.momentum_groups > 1 else ():
            self._correct_momentum(group)
        yield
        for group, settings in zip(groups, own, strict=True):
            group.update(settings)

    def _correct_momentum(self, group: dict[str, Any]) -> None:
        """Lowers the momentum but keeps the length of the long-run step. Adam's is a mean, so it does by itself."""
        if "betas" in group:
            before, *rest = group["betas"]
            group["betas"] = (after := corrected_momentum(before, self.momentum_groups), *rest)
        elif before := group.get("momentum"):
            # At exactly 0 the optimizer would leave its velocities out.
            after = group["momentum"] = max(corrected_momentum(before, self.momentum_groups), 1e-9)
            group["lr"] = group["lr"] * (1 - after) / max(1 - before, 1e-3)
        else:
            return
        if not self.updates:
            log.info("for %d groups, the momentum is %.3f in place of %.3g", self.momentum_groups, after, before)

    def _clip_by_layer(self, larc: Larc) -> None:
        for group in self.optimizer.param_groups:
            learning = [parameter for parameter in group["params"] if parameter.grad is not None]
            norms = dtensors.norms([tensor for parameter in learning for tensor in (parameter, parameter.grad)])
            for parameter, weights, gradient in zip(learning, norms[::2], norms[1::2], strict=True):
                trust = larc.trust_coefficient * weights / (gradient + larc.epsilon)
                if larc.clip:
                    trust = torch.where(trust < group["lr"], trust / group["lr"], 1.0)
                # A bias that starts at zero must be able to move.
                dtensors.local(parameter.grad).mul_(torch.where((weights > 0) & (gradient > 0), trust, 1.0))


def _clip(parameters: list[Tensor], largest: float) -> None:
    if not any(map(dtensors.is_sharded, parameters)):
        torch.nn.utils.clip_grad_norm_(parameters, largest)
        return
    # PyTorch's function does the same, but not for sharded and whole tensors together.
    norm = torch.stack(dtensors.norms([parameter.grad for parameter in parameters])).norm()
    factor = (largest / (norm + 1e-6)).clamp(max=1)
    for parameter in parameters:
        dtensors.local(parameter.grad).mul_(factor)


def _watched(schedule: Schedule, logs: Mapping[str, Any]) -> float:
    name = schedule.monitor or "val_loss"
    for spelling in (name, f"val_{name}", name.removesuffix("_epoch")):
        if spelling in logs:
            return float(logs[spelling])
    raise HpcdlError(f"the scheduler watches '{name}', which the training does not have{suggest(name, logs)}")
