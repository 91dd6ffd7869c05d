"""Makes the optimizer and its schedulers, from the step's `optimizer` or the module's `configure_optimizers`."""

import inspect
from dataclasses import dataclass
from typing import Any

from hpcdl.errors import HpcdlError, suggest
from hpcdl.frameworks.torch import dtensors
from hpcdl.frameworks.torch.backend import Module, torch
from hpcdl.frameworks.torch.lightning import own_method
from hpcdl.frameworks.torch.wiring import describe_value
from hpcdl.spec.base import as_list
from hpcdl.spec.pytorch import OptimizerSpec
from hpcdl.spec.train import TrainSpec
from hpcdl.usercode import load_function

_FUSED = (torch.optim.Adam, torch.optim.AdamW)
"""The optimizers that are fused by default. SGD has a fused form too, which fails once a parameter has been unused."""


@dataclass(frozen=True)
class Schedule:
    """A scheduler, with the settings that Lightning gives one."""

    scheduler: Any
    interval: str = "epoch"
    frequency: int = 1
    monitor: str | None = None

    @property
    def watches_a_metric(self) -> bool:
        return isinstance(self.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)


def make_optimizer(spec: TrainSpec, module: Module) -> tuple[Any, list[Schedule]]:
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise HpcdlError(f"{spec.model}: the model has no trainable weights")
    schedules: list[Schedule] = []
    if not (configure := own_method(module, "configure_optimizers")):
        optimizer = _named(spec.optimizer or OptimizerSpec(), module)
    elif spec.optimizer:
        raise HpcdlError(
            f"optimizer: {type(module).__name__} has configure_optimizers, which takes its place; leave it out"
        )
    else:
        optimizer, schedules = _configured(configure(), f"{spec.model}: configure_optimizers")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise HpcdlError("optimizer: LBFGS works out the loss several times in a step, which is not supported")
    is_sharded = any(map(dtensors.is_sharded, module.parameters()))
    if is_sharded and isinstance(optimizer, torch.optim.SparseAdam):
        raise HpcdlError("optimizer: SparseAdam cannot be combined with shard, whose gradients are dense; use Adam")
    for group in optimizer.param_groups:
        # One kernel cannot update sharded and whole tensors together.
        if len(set(map(dtensors.is_sharded, group["params"]))) > 1:
            group.update({key: False for key in ("fused", "foreach") if key in group})
    if type(optimizer) in _FUSED:
        for group in optimizer.param_groups:
            if _can_fuse(group, group["params"]):
                group["fused"] = True
        # As the constructor would: GradScaler then leaves the skipping of a step to the device.
        optimizer._step_supports_amp_scaling = all(group["fused"] for group in optimizer.param_groups)
    return optimizer, schedules


def _can_fuse(options: dict[str, Any], parameters: list[Any]) -> bool:
    """Whether a group's update can be fused: its parameters allow it, and the user has not chosen how it is made."""
    is_open = options.get("fused") is None and options.get("foreach") is None and not options.get("differentiable")
    return is_open and all(
        p.is_floating_point() and p.is_contiguous() and p.device.type in ("cpu", "cuda", "xpu") for p in parameters
    )


def _named(wanted: OptimizerSpec, module: Module) -> Any:
    known = {name: kind for name, kind in vars(torch.optim).items() if inspect.isclass(kind) and name != "Optimizer"}
    by_lower = {name.lower(): kind for name, kind in known.items()}
    kind: Any = load_function(wanted.name) if ":" in wanted.name else by_lower.get(wanted.name.lower())
    if kind is None:
        raise HpcdlError(f"optimizer: torch.optim has no '{wanted.name}'{suggest(wanted.name, known)}")
    options = {
        key: tuple(value) if isinstance(value, list) else value for key, value in (wanted.model_extra or {}).items()
    }
    first, *takes = inspect.signature(kind).parameters.values()
    names = [parameter.name for parameter in takes]
    for key in () if any(p.kind == p.VAR_KEYWORD for p in (first, *takes)) else options:
        if key not in names:
            hint = "; did you mean 'lr'?" if key == "learning_rate" else suggest(key, names)
            raise HpcdlError(f"optimizer: {wanted.name} takes no '{key}'{hint}")
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    try:
        return kind(parameters, **options)
    except (ValueError, TypeError, RuntimeError) as error:
        raise HpcdlError(f"optimizer: {wanted.name}: {error}") from None


def _configured(returned: Any, source: str) -> tuple[Any, list[Schedule]]:
    """Parses what `configure_optimizers` has returned: any of the forms that Lightning takes, or a plain pair."""
    optimizers, schedules = [], []
    for entry in (entry for part in as_list(returned) for entry in as_list(part)):
        if isinstance(entry, dict) and "optimizer" in entry:
            optimizers.append(entry["optimizer"])
            if entry.get("lr_scheduler") is not None:
                schedules.append(_schedule(entry["lr_scheduler"], entry.get("monitor"), source))
        elif isinstance(entry, torch.optim.Optimizer):
            optimizers.append(entry)
        elif entry is not None:
            schedules.append(_schedule(entry, None, source))
    if len(optimizers) != 1:
        raise HpcdlError(
            f"{source} must return one optimizer, but returned {len(optimizers) or describe_value(returned)}"
        )
    return optimizers[0], schedules


def _schedule(entry: Any, monitor: str | None, source: str) -> Schedule:
    keys = entry if isinstance(entry, dict) else {"scheduler": entry}
    scheduler, interval = keys.get("scheduler"), keys.get("interval", "epoch")
    if not all(hasattr(scheduler, method) for method in ("step", "state_dict", "load_state_dict")):
        raise HpcdlError(
            f"{source} returned {describe_value(scheduler)}, which is neither an optimizer nor a scheduler"
        )
    schedule = Schedule(scheduler, interval, keys.get("frequency", 1), keys.get("monitor", monitor))
    if interval not in ("epoch", "step") or (schedule.watches_a_metric and interval == "step"):
        allowed = "'epoch'" if schedule.watches_a_metric else "'epoch' or 'step'"
        raise HpcdlError(f"{source}: the interval of {type(scheduler).__name__} must be {allowed}, not {interval!r}")
    return schedule
