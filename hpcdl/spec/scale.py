"""The `scale` part of a step, which predicts a training's time and cost on many nodes from short runs on a few."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from hpcdl.spec.base import Count, Model, Natural
from hpcdl.spec.document import Place
from hpcdl.spec.train import TrainSpec
from hpcdl.spec.validation import error_at_places

DEFAULT_NODES = [1, 2, 4]
_MOST_NODES = 1_000_000


def _node_counts(counts: list[int]) -> list[int]:
    if 1 not in counts:
        raise ValueError("the counts must include 1: a step on one node is what communication is told apart from")
    if max(counts) == 1:
        raise ValueError("add a count above 1, such as [1, 2, 4], or there is no communication to measure")
    return sorted(set(counts))


class ScaleSpec(Model):
    train: TrainSpec
    """The training to size, with the keys of [`train`](training.md). Its `batch_size` and `epochs` are those that you
    would use on one node."""
    nodes: Annotated[list[Count], AfterValidator(_node_counts)] = DEFAULT_NODES
    """The numbers of nodes to time the training on. They include 1, and the job asks for the largest."""
    up_to: Annotated[Count, Field(le=_MOST_NODES)] = 1024
    """The largest number of nodes to predict for."""
    max_cost: float = Field(default=1.5, ge=1, allow_inf_nan=False)
    """The recommended job may use at most this many times the node-hours of a job on one node."""
    max_batch_size: Count | None = None
    """The largest batch to consider, counted over all nodes. Default: the size of the train split."""
    steps: Annotated[Count, Field(ge=3)] = 20
    """The training steps to time in each measurement. Quick steps are timed for up to a second, or 200 times."""
    noise_after: Natural = 100
    """The training steps before the gradient noise scale is measured. At most a tenth of the training's are taken."""
    hybrid: bool = True
    """Also times the exchange with parameter servers, so that `hybrid` is predicted beside `sync`."""

    @model_validator(mode="before")
    @classmethod
    def _has_a_model(cls, data: Any) -> Any:
        if isinstance(data, dict) and isinstance(data.get("train"), dict) and "script" in data["train"]:
            raise error_at_places({("train", "script"): "scale needs a model; it cannot time the steps of a script"})
        return data

    @model_validator(mode="after")
    def _check(self) -> Self:
        if problems := dict(self._problems()):
            raise error_at_places(problems)
        return self

    def _problems(self) -> Iterator[tuple[Place, str]]:
        train = self.train
        if self.up_to < self.nodes[-1]:
            yield ("up_to",), f"{self.up_to} is less than the {self.nodes[-1]} nodes that are timed"
        if train.strategy not in ("sync", "hybrid"):
            yield ("train", "strategy"), f"scale predicts sync and hybrid, not {train.strategy}"
        elif train.strategy == "hybrid" and not self.hybrid:
            yield ("hybrid",), "train.strategy is hybrid, so hybrid has to be timed"
        for key in ("servers", "relays", "max_staleness"):
            if getattr(train, key) is not None:
                yield ("train", key), f"scale predicts hybrid with the default {key}; leave this key out"
        if train.stages > 1:
            yield ("train", "partitions"), "scale cannot predict a pipeline"
        for key, by_epoch in (("batch_size", train.batch_sizes), ("rollout", train.rollouts)):
            if len(by_epoch) > 1:
                yield ("train", key), f"scale needs one {key} for all epochs; give the one that most of them have"
        if self.max_batch_size and self.max_batch_size < train.batch_sizes[1]:
            yield ("max_batch_size",), f"this is less than train.batch_size ({train.batch_sizes[1]})"
