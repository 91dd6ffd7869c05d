"""The `train` part of a step."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, PlainSerializer, PlainValidator, ValidationInfo, WithJsonSchema, field_validator

from hpcdl.spec.base import CallableRef, Count, FunctionRef, Model, Natural, parse_duration
from hpcdl.spec.by_epoch import by_epoch, from_epochs
from hpcdl.spec.collate import Collate
from hpcdl.spec.large_batches import BatchSize, Larc, RateScaling
from hpcdl.spec.pytorch import Losses, LossWeight, Metrics, OptimizerKey, ShardKey


def _check_fields(value: Any) -> Any:
    names = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else [value]
    keys = list(value) if isinstance(value, dict) else []
    if not names or not all(isinstance(name, str) and name for name in [*names, *keys]):
        raise ValueError("expected a field's name, a list of them, or a mapping of the model's names to fields")
    return value


def _check_xla(value: Any) -> Any:
    if value != "auto" and not isinstance(value, bool):
        raise ValueError(f"expected auto, true or false, not {value!r}")
    return value


def _parse_interval(value: Any) -> Any:
    if value == "auto" or (type(value) is int and value >= 1):
        return value
    try:
        return parse_duration(value)
    except ValueError:
        raise ValueError(f"expected auto, a time such as 10m, or a number of steps, not {value!r}") from None


_NAME = {"type": "string"}
Fields = Annotated[
    str | list[str] | dict[str, str],
    PlainValidator(_check_fields),
    PlainSerializer(lambda value: value),
    WithJsonSchema(
        {"anyOf": [_NAME, {"type": "array", "items": _NAME}, {"type": "object", "additionalProperties": _NAME}]}
    ),
]
"""Names of a dataset's fields, arranged as the model takes them."""

Xla = Annotated[
    bool | Literal["auto"],
    PlainValidator(_check_xla),
    PlainSerializer(lambda value: value),
    WithJsonSchema({"enum": ["auto", True, False]}),
]

Interval = Annotated[
    Literal["auto"] | int | float,
    PlainValidator(_parse_interval),
    PlainSerializer(lambda value: f"{value:f}s" if isinstance(value, float) else value),
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, {"type": "string", "examples": ["auto", "10m"]}]}),
]
"""An int counts steps, a float seconds."""

RolloutLength = Annotated[int | dict[int, int], *by_epoch("length", "{1: 1, 5: 4}")]


def field_names(fields: str | list[str] | dict[str, str] | None) -> list[str]:
    if isinstance(fields, dict):
        return list(fields.values())
    return [fields] if isinstance(fields, str) else list(fields or [])


GRADIENT_STRATEGIES = ("downpour", "hybrid")
"""Their servers run the optimizer. In the others each group runs its own."""
_LOCAL_STRATEGIES = ("easgd", "local_sgd")
_OPTION_IS_FOR: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("servers", "relays", "max_staleness"), GRADIENT_STRATEGIES + _LOCAL_STRATEGIES),
    "period": _LOCAL_STRATEGIES,
    "elasticity": ("easgd",),
}
_DEFAULT_PERIOD = 4


_MORE_IS_BETTER = re.compile(r"(^|_)(acc|accuracy|auc|precision|recall|f1|fbeta|io_?u|r2|sensitivity|specificity)(_|$)")


def more_is_better(metric: str) -> bool:
    """Judged by the metric's name."""
    return bool(_MORE_IS_BETTER.search(metric)) and not metric.endswith("loss")


class EarlyStoppingSpec(Model):
    metric: str = Field(default="val_loss", description="A key of metrics.jsonl.")
    patience: Count = Field(default=5, description="Training ends after so many epochs without a better value.")
    goal: Literal["min", "max"] | None = Field(default=None, description="Default: max for accuracy and the like.")
    min_delta: float = Field(default=0, ge=0, allow_inf_nan=False, description="A smaller gain is none.")


class TrainSpec(Model):
    data: str = Field(description="A converted dataset.")
    model: CallableRef = Field(
        description="file.py:name or package.module:name. It returns a torch.nn.Module, or a compiled Keras 3 model."
    )
    framework: Literal["keras", "torch"] | None = Field(default=None, description="Default: told from the model.")
    args: dict[str, JsonValue] = Field(default={}, description="Keyword arguments of the model's function.")
    inputs: Fields | None = Field(
        default=None, description="The fields that the model is called with. Only a training_step can do without."
    )
    targets: Fields | None = Field(default=None, description="The fields that the loss compares its outputs with.")
    weights: Fields | None = Field(default=None, description="The fields that hold sample weights.")
    collate: Collate = Field(
        default="pad", description="How ragged fields make a batch: padded with FIELD_mask, or joined with FIELD_batch."
    )
    loss: Losses | None = Field(
        default=None, description="PyTorch: a name or file.py:function, or one for each target."
    )
    loss_weights: list[LossWeight] | dict[str, LossWeight] | None = Field(
        default=None, description="PyTorch: the factor of each target's loss."
    )
    optimizer: OptimizerKey | None = Field(default=None, description="PyTorch: its name and arguments. Default: Adam.")
    metrics: Metrics | None = Field(default=None, description="PyTorch: names or file.py:function, also by target.")
    clip_norm: float | None = Field(
        default=None, gt=0, allow_inf_nan=False, description="PyTorch: the largest norm of the whole batch's gradient."
    )
    compile: bool = Field(default=False, description="PyTorch: use torch.compile.")
    early_stopping: EarlyStoppingSpec | None = Field(
        default=None, description="Ends the training when a metric stops improving, and keeps the best epoch's weights."
    )
    device: Literal["auto", "cpu"] = Field(default="auto", description="cpu leaves the rank's GPU unused.")
    epochs: Count = 1
    seed: Annotated[Natural, Field(lt=2**32)] = 0
    shuffle: bool = True
    batch_size: BatchSize = Field(
        default=32, description="Samples in one update, however many ranks share them; or {epoch: size} to grow it."
    )
    accumulate: Count = Field(default=1, description="In how many pieces a rank works through its share of a batch.")
    rollout: RolloutLength = Field(
        default=1, description="Steps for which the model is fed its own output; or {epoch: steps} to grow them."
    )
    val_rollout: Count | None = Field(
        default=None, description="The steps in every validation. Default: the most that rollout has."
    )
    lr_scaling: RateScaling | None = Field(default=None, description="Scales the learning rate with the batch size.")
    lr_decay: Literal["cosine", "linear"] | None = Field(
        default=None, description="Lowers the learning rate with each epoch, towards 0 at the end."
    )
    larc: bool | Larc = Field(default=False, description="Layer-wise adaptive rate clipping.")
    precision: Literal["float32", "mixed_float16", "mixed_bfloat16"] | None = Field(
        default=None, description="Keras's dtype policy, or PyTorch's autocast."
    )
    partitions: Count | list[str] = Field(
        default=1, description="Pipeline stages in a replica, or the first layer of each stage after the first."
    )
    microbatches: Count | None = Field(default=None, description="The pieces of a batch that flow through the stages.")
    strategy: Literal["sync", "downpour", "easgd", "local_sgd", "hybrid"] = "sync"
    groups: Count | None = Field(default=None, description="Into how many groups of close nodes the ranks are placed.")
    servers: Count | None = Field(default=None, description="Parameter servers, each with a slice of the weights.")
    relays: Natural | None = Field(default=None, description="Sub-masters between the groups and the servers.")
    max_staleness: Natural | None = Field(
        default=None, description="Rounds that a group may be ahead of the slowest. 0 is lockstep."
    )
    period: Count | None = Field(default=None, description="Steps that a group takes alone between two exchanges.")
    elasticity: float = Field(default=0.9, gt=0, lt=1, description="EASGD's beta: how hard the groups pull the centre.")
    gradient_compression: Literal["none", "bfloat16"] = Field(
        default="none", description="The type in which gradients cross the network."
    )
    gradient_lag: bool = Field(
        default=False, description="Apply each gradient a step late, and sum it over the ranks meanwhile."
    )
    shard: ShardKey = Field(
        default=False, description="PyTorch: split the model over the ranks (FSDP2). Class names pick the units."
    )
    callbacks: FunctionRef | None = Field(default=None, description="file.py:function that returns Keras callbacks.")
    augment: FunctionRef | None = Field(default=None, description="file.py:function, (sample, rng) -> sample.")
    init: str | None = Field(
        default=None, description="Weights to start from: a train step's output, or a .pt, .keras or .weights.h5 file."
    )
    xla: Xla = "auto"
    checkpoint_every: Interval = "auto"

    @field_validator(*_OPTION_IS_FOR)
    @classmethod
    def _fits_the_strategy(cls, value: Any, info: ValidationInfo) -> Any:
        strategy, fitting = info.data.get("strategy"), _OPTION_IS_FOR[str(info.field_name)]
        if value is not None and strategy and strategy not in fitting:
            raise ValueError(f"strategy {strategy} has no {info.field_name}; it is for {', '.join(fitting)}")
        if info.field_name == "relays" and (groups := info.data.get("groups")) and (value or 0) > groups:
            raise ValueError(f"{value} relays are more than the {groups} groups that they would serve")
        return value

    @field_validator("partitions")
    @classmethod
    def _names_cuts(cls, value: int | list[str]) -> int | list[str]:
        if isinstance(value, list) and (not value or len(set(value)) < len(value)):
            raise ValueError("expected a number of stages, or a list that names the first layer of each later one once")
        return value

    @field_validator("partitions")
    @classmethod
    def _has_no_rollout(cls, value: int | list[str], info: ValidationInfo) -> int | list[str]:
        steps = [*from_epochs(info.data.get("rollout", 1)).values(), info.data.get("val_rollout") or 1]
        if value != 1 and max(steps) > 1:
            raise ValueError("partitions cannot be combined with rollout; to save memory use accumulate")
        return value

    @field_validator("microbatches")
    @classmethod
    def _has_stages(cls, value: int | None, info: ValidationInfo) -> int | None:
        if value is not None and info.data.get("partitions") == 1:
            raise ValueError(
                "microbatches flow through partitions, and there is only one; to save memory use accumulate"
            )
        return value

    @field_validator("gradient_lag")
    @classmethod
    def _can_lag(cls, lags: bool, info: ValidationInfo) -> bool:
        if lags and info.data.get("precision") == "mixed_float16":
            raise ValueError(
                "gradient_lag would make the loss scale of precision mixed_float16 lag; use mixed_bfloat16"
            )
        if lags and info.data.get("partitions", 1) != 1:
            raise ValueError("gradient_lag cannot be combined with partitions")
        return lags

    @field_validator("shard")
    @classmethod
    def _can_shard(cls, shard: bool | list[str], info: ValidationInfo) -> bool | list[str]:
        if shard and (strategy := info.data.get("strategy", "sync")) != "sync":
            raise ValueError(f"shard needs strategy sync: under {strategy} each group holds the whole model")
        if shard and info.data.get("gradient_lag"):
            raise ValueError("shard cannot be combined with gradient_lag, which keeps the whole gradient on each rank")
        return shard

    @property
    def stages(self) -> int:
        return len(self.partitions) + 1 if isinstance(self.partitions, list) else self.partitions

    @property
    def batch_sizes(self) -> dict[int, int]:
        """By the epoch, from 1, in which each begins."""
        return from_epochs(self.batch_size)

    @property
    def rollouts(self) -> dict[int, int]:
        """Their steps, by the epoch, from 1, in which each length begins."""
        return from_epochs(self.rollout)

    @property
    def validation_steps(self) -> int:
        """Of a rollout. They are the same in all epochs, so that those can be compared."""
        return self.val_rollout or max(self.rollouts.values())

    @property
    def rolls_out(self) -> bool:
        return max(*self.rollouts.values(), self.validation_steps) > 1

    @property
    def round(self) -> int:
        """A group's steps between two exchanges with the servers."""
        return self.period or (_DEFAULT_PERIOD if self.strategy in _LOCAL_STRATEGIES else 1)

    @property
    def max_lead(self) -> int | None:
        """`max_staleness`, or the strategy's default. None is no bound."""
        return 0 if self.max_staleness is None and self.strategy == "local_sgd" else self.max_staleness
