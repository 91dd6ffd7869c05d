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
"""The time between checkpoints: an int counts steps, and a float seconds."""

RolloutLength = Annotated[int | dict[int, int], *by_epoch("length", "{1: 1, 5: 4}")]


def field_names(fields: str | list[str] | dict[str, str] | None) -> list[str]:
    if isinstance(fields, dict):
        return list(fields.values())
    return [fields] if isinstance(fields, str) else list(fields or [])


GRADIENT_STRATEGIES = ("downpour", "hybrid")
"""The strategies whose servers run the optimizer. In the others, each group runs its own."""
_LOCAL_STRATEGIES = ("easgd", "local_sgd")
_OPTION_IS_FOR: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("servers", "relays", "max_staleness"), GRADIENT_STRATEGIES + _LOCAL_STRATEGIES),
    "period": _LOCAL_STRATEGIES,
    "elasticity": ("easgd",),
}
_DEFAULT_PERIOD = 4


_MORE_IS_BETTER = re.compile(r"(^|_)(acc|accuracy|auc|precision|recall|f1|fbeta|io_?u|r2|sensitivity|specificity)(_|$)")


def more_is_better(metric: str) -> bool:
    """Whether a larger value of a metric is better, judging by its name."""
    return bool(_MORE_IS_BETTER.search(metric)) and not metric.endswith("loss")


class EarlyStoppingSpec(Model):
    metric: str = "val_loss"
    """The name of the metric to watch, as it stands in `metrics.jsonl`."""
    patience: Count = 5
    """The training ends after this many epochs in a row without a better value."""
    goal: Literal["min", "max"] | None = None
    """Whether the best value is the smallest (`min`) or the largest (`max`). Default: `max` for names like accuracy and
    AUC, else `min`."""
    min_delta: float = Field(default=0, ge=0, allow_inf_nan=False)
    """An improvement of less than this does not count."""


class TrainSpec(Model):
    data: str
    """The folder of a converted dataset, such as `$(steps.dataset.out)`. The model trains on its `train` split. If it
    has a split named `val`, `valid` or `validation`, that is evaluated after each epoch."""
    model: CallableRef
    """The function or class that makes the model, as `file.py:name` or `package.module:name`. It returns a
    `torch.nn.Module` or a compiled Keras 3 model. If it has a parameter `shapes`, it gets the shape of one sample of
    each field."""
    framework: Literal["keras", "torch"] | None = None
    """`torch` or `keras`. Default: [detected](training.md#pytorch-or-keras) from the keys and the model's code."""
    args: dict[str, JsonValue] = Field(default={})
    """Keyword arguments for the `model` function or class."""
    inputs: Fields | None = None
    """The fields that the model is called with: one field, a list in the model's order, or a mapping of the model's
    input names to fields. Required, unless a PyTorch module has its own `training_step`."""
    targets: Fields | None = None
    """The fields that the loss compares the outputs with: one field, a list in the order of the outputs, or a mapping
    of output names to fields. A model that computes its own loss needs none."""
    weights: Fields | None = None
    """The fields that hold sample weights for the loss: one field for all outputs, or a list or mapping like
    `targets`."""
    collate: Collate = "pad"
    """How [samples of varying size](samples.md#batches) make a batch: `pad` pads them to the longest, and `concat`
    (PyTorch only) joins them end to end."""
    loss: Losses | None = None
    """PyTorch only: the [loss](pytorch.md#losses), which is `mse`, `mae`, `huber`, `cross_entropy`,
    `binary_cross_entropy` or `file.py:function`. Give one for all targets, or a list or mapping with one for each."""
    loss_weights: list[LossWeight] | dict[str, LossWeight] | None = None
    """PyTorch only: the factor of each target's loss in their sum, as a list or mapping. Default: 1 for each."""
    optimizer: OptimizerKey | None = None
    """PyTorch only: the optimizer's name, or a mapping with its `name` and arguments, such as `{name: AdamW, lr:
    1e-3}`. Default: Adam."""
    metrics: Metrics | None = None
    """PyTorch only: further figures to log. Each is one of the losses, `rmse`, `accuracy` or `file.py:function`. Give a
    list for all targets, or a mapping of targets to lists."""
    clip_norm: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    """PyTorch only: clips the gradient of the whole batch to this norm, before `larc` acts on it."""
    compile: bool = False
    """PyTorch only: `true` applies `torch.compile` to the module, or to its own `training_step` and the like."""
    early_stopping: EarlyStoppingSpec | None = None
    """[Ends the training](training.md#early-stopping) when a metric stops improving, and keeps the weights of the best
    epoch."""
    device: Literal["auto", "cpu"] = "auto"
    """`auto` trains on the rank's GPU if it has one. `cpu` leaves the GPU unused, with no error or warning, also in a
    later `predict` step."""
    epochs: Count = 1
    """The number of passes over the training split. Raising it later trains only the new epochs."""
    seed: Annotated[Natural, Field(lt=2**32)] = 0
    """The seed of the initial weights, the shuffling and `augment`."""
    shuffle: bool = True
    """`true` shuffles the samples anew in each epoch. `false` keeps their stored order."""
    batch_size: BatchSize = 32
    """The samples in one update, summed over the ranks that share it: all ranks under `sync`, and one group's under the
    other strategies. A short last batch is kept. A mapping such as `{1: 64, 10: 256}` [grows the
    batch](large-batches.md#growing-the-batch) from those epochs on."""
    accumulate: Count = 1
    """Saves memory: each rank works through its share of a batch in [this many
    pieces](large-batches.md#accumulating-gradients), and one update is made from their sum."""
    rollout: RolloutLength = 1
    """[Feeds the model its own output](rollouts.md) for this many steps, and averages the loss over them. A mapping
    such as `{1: 1, 11: 3}` sets the steps from those epochs on."""
    val_rollout: Count | None = None
    """The steps of each rollout in validation. They are the same in every epoch, so that `val_loss` can be compared.
    Default: the most steps in `rollout`."""
    lr_scaling: RateScaling | None = None
    """[Scales the learning rate](large-batches.md#scaling-the-learning-rate) with the batch size, optionally with a
    warm-up."""
    lr_decay: Literal["cosine", "linear"] | None = None
    """[Lowers the learning rate](training.md#lowering-the-learning-rate) with each epoch, towards 0 at the end:
    `cosine` or `linear`. Raising `epochs` then trains from the start."""
    larc: bool | Larc = False
    """Turns on [layer-wise adaptive rate clipping](large-batches.md#clipping-the-rate-of-each-layer): `true`, or a
    mapping of its settings."""
    precision: Literal["float32", "mixed_float16", "mixed_bfloat16"] | None = None
    """The [precision of the computation](large-batches.md#mixed-precision): `float32`, `mixed_float16` or
    `mixed_bfloat16`. It sets PyTorch's autocast, or Keras's dtype policy. Default: the model's own."""
    partitions: Count | list[str] = 1
    """Keras only: cuts the model into [pipeline stages](pipelines.md), one to a rank. Give the number of stages, or a
    list that names the first layer of each stage after the first."""
    microbatches: Count | None = None
    """With `partitions`: the number of pieces in which a batch flows through the stages. `accumulate` multiplies it,
    and a short last batch makes fewer. Default: 4 for each stage."""
    strategy: Literal["sync", "downpour", "easgd", "local_sgd", "hybrid"] = "sync"
    """[How the ranks combine their work](strategies.md). With `sync`, every update is made from the gradients of all
    ranks. `hybrid`, `downpour`, `local_sgd` and `easgd` train in groups that exchange through parameter servers."""
    groups: Count | None = None
    """The number of groups that the ranks are divided into. Nodes that are close in the network go together; with more
    groups than nodes, each node is divided. Under `sync` it only orders the nodes, and changes no result. Default: one
    for each switch under `hybrid`, one under `sync`, else one for each rank."""
    servers: Count | None = None
    """The number of parameter servers, each of which owns an equal slice of the weights. Not for `sync`. Default: one
    for each group or relay, but at most one for each node and 32 in all; 1 on a single machine."""
    relays: Natural | None = None
    """The number of relays between the groups and the servers. A relay passes on the updates of neighbouring groups,
    and averages those that arrive while it waits for a server. Not for `sync`. Default: 0."""
    max_staleness: Natural | None = None
    """How many exchanges with the servers a group may be ahead of the slowest group before it waits. 0 keeps all groups
    in lockstep. Not for `sync`. Default: no limit; 0 under `local_sgd`."""
    period: Count | None = None
    """For `local_sgd` and `easgd`: the training steps that a group takes alone between two exchanges with the servers.
    Default: 4."""
    elasticity: float = Field(default=0.9, gt=0, lt=1)
    """For `easgd`: β, the strength of the pull between the groups' weights and the servers'. With G groups, an exchange
    moves each towards the other by β/G of their difference."""
    gradient_compression: Literal["none", "bfloat16"] = "none"
    """`bfloat16` halves the bytes of the gradients that travel between nodes and to servers, by rounding them to 8
    significant bits. `none` sends them as they are."""
    gradient_lag: bool = False
    """`true` sums each step's gradients over the ranks while the next step computes, and applies them one step late."""
    shard: ShardKey = False
    """PyTorch only: [splits weights, gradients and optimizer state](sharding.md) over the ranks, with FSDP2. Give
    `true`, or a list of the class names of the model's blocks. Needs `strategy: sync`."""
    callbacks: FunctionRef | None = None
    """Keras only: a function that returns a list of [Keras callbacks](keras.md#callbacks), as `file.py:function`."""
    augment: FunctionRef | None = None
    """A function that [changes each training sample](training.md#augmenting-samples), as `file.py:function`. It takes
    the sample and a random generator, and returns the sample."""
    init: str | None = None
    """Weights to start from: the output of a `train` step, or a `.pt`, `.keras` or `.weights.h5` file. The optimizer
    starts afresh."""
    xla: Xla = "auto"
    """Keras only: whether to [compile with XLA](keras.md#speed): `true`, `false`, or `auto`, which times a few steps
    both ways."""
    checkpoint_every: Interval = "auto"
    """How often to save a checkpoint: a time such as `10m`, a number of steps, or `auto`, which [weighs the cost of
    saving against the risk of a failure](recovery.md#how-often-checkpoints-are-saved)."""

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
        """The batch sizes, by the epoch from which each holds. Epochs count from 1."""
        return from_epochs(self.batch_size)

    @property
    def rollouts(self) -> dict[int, int]:
        """The steps of a rollout, by the epoch from which each number holds. Epochs count from 1."""
        return from_epochs(self.rollout)

    @property
    def validation_steps(self) -> int:
        """The steps of a rollout in validation. They are the same in all epochs, so that epochs can be compared."""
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
