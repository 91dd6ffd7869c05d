"""The values of the keys of `train` that only PyTorch models have: losses, metrics, the optimizer and `shard`."""

from functools import partial
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    PlainSerializer,
    PlainValidator,
    ValidationInfo,
    WithJsonSchema,
)

from hpcdl.errors import suggest
from hpcdl.spec.base import Model, as_list, check_callable

LOSSES = ("mse", "mae", "huber", "cross_entropy", "binary_cross_entropy")
METRICS = (*LOSSES, "rmse", "accuracy")


def _name_or_function(names: tuple[str, ...], value: str, info: ValidationInfo) -> str:
    if ":" in value or "$(steps." in value:
        return check_callable(value, info) if ":" in value else value
    if value not in names:
        raise ValueError(f"'{value}' is neither file.py:function nor a name that is known here{suggest(value, names)}")
    return value


def _check_optimizer(name: str, info: ValidationInfo) -> str:
    return check_callable(name, info) if ":" in name else name


def _name_as_mapping(value: Any) -> Any:
    return {"name": value} if isinstance(value, str) else value


def _check_shard(value: Any) -> Any:
    are_names = isinstance(value, list) and value and all(isinstance(n, str) and n.isidentifier() for n in value)
    if not (are_names or isinstance(value, bool)):
        raise ValueError(f"expected true, false or a list of class names such as [Block], not {value!r}")
    return value


class OptimizerSpec(Model):
    """A PyTorch optimizer. All keys but `name` are arguments of its class."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue]

    name: Annotated[str, AfterValidator(_check_optimizer)] = "Adam"
    """A class of `torch.optim`, or `package.module:Class`. All other keys, such as `lr`, are passed to it as arguments.
    `LBFGS` is refused."""


_Loss = Annotated[str, AfterValidator(partial(_name_or_function, LOSSES))]
_Metric = Annotated[str, AfterValidator(partial(_name_or_function, METRICS))]
_MetricList = Annotated[list[_Metric], BeforeValidator(as_list, json_schema_input_type=str | list[str])]

Losses = _Loss | list[_Loss] | dict[str, _Loss]
Metrics = dict[str, _MetricList] | list[_Metric] | _Metric
ShardKey = Annotated[
    bool | list[str],
    PlainValidator(_check_shard),
    PlainSerializer(lambda value: value),
    WithJsonSchema({"anyOf": [{"type": "boolean"}, {"type": "array", "items": {"type": "string"}, "minItems": 1}]}),
]
LossWeight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
OptimizerKey = Annotated[OptimizerSpec, BeforeValidator(_name_as_mapping, json_schema_input_type=str | OptimizerSpec)]
