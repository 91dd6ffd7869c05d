"""The `search` part of a step."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, ValidationInfo, model_validator

from hpcdl.spec.base import Count, Model, Natural, Word
from hpcdl.spec.document import Place, Problem
from hpcdl.spec.space import Axis, NotAMapping, Point, Space, count_points, describe_point, example_points, with_point
from hpcdl.spec.train import TrainSpec, more_is_better
from hpcdl.spec.validation import error_at_places, problems_with

MAX_TRIALS = 100_000


class Halving(Model):
    factor: Annotated[Count, Field(ge=2)] = 3
    """At each comparison, the best 1/`factor` of the trials continue. Each comparison comes after `factor` times as
    many epochs as the one before."""
    first: Count | None = None
    """The epoch after which trials are first compared. Default: a tenth of the epochs, and after the warm-up of
    `lr_scaling`."""


def _bool_as_mapping(value: Any) -> Any:
    return {} if value is True else None if value is False else value


class BaseSearch(Model):
    """What a search over a training and one over a command share."""

    space: dict[str, Axis] = Field(min_length=1)
    """What to vary, with the [range](search.md#the-search-space) of each. The names are keys of `train`, with dots to
    reach into mappings, as in `optimizer.lr`. For a command they are names of your choice."""
    trials: Annotated[Count, Field(le=MAX_TRIALS)] | None = None
    """The number of trials, failed ones included. Required, unless `sampler` is `grid`. Default: the whole grid."""
    metric: str = "val_loss"
    """The name of the metric that trials are judged by, as it stands in `metrics.jsonl`. A trial's value is that of its
    last epoch, or of its best one if `train` has `early_stopping`."""
    goal: Literal["min", "max"] | None = None
    """Whether the best value is the smallest (`min`) or the largest (`max`). It must be given if the metric's name is
    like `accuracy` or `auc`. Default: `min`."""
    sampler: Literal["tpe", "random", "grid"] = "tpe"
    """How values are picked: `tpe` (Optuna's, which learns from earlier trials after ten random ones), `random` or
    `grid`."""
    seed: Natural = 0
    """The seed of the sampler. It does not seed the trainings: they all use `train.seed`, unless that is in the
    space."""
    halving: Annotated[Halving | None, BeforeValidator(_bool_as_mapping, json_schema_input_type=bool | Halving)] = (
        Field(default_factory=Halving)
    )
    """[Stops bad trials early](search.md#stopping-bad-trials-early). `false` runs every trial to its end, and a mapping
    sets `factor` and `first`. Default: `true`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if problems := dict(self._problems()):
            raise error_at_places(problems)
        return self

    def _problems(self) -> Iterator[Problem]:
        if self.sampler != "grid":
            if self.trials is None:
                yield (), "say how many trials to run, in trials"
        elif (points := count_points(self.space)) is None:
            key = next(key for key, axis in self.space.items() if axis.values is None)
            yield ("space", key), "a grid takes only choice and int"
        elif self.count > points:
            yield ("trials",), f"the grid has only {points:,} points"
        elif self.count > MAX_TRIALS:
            yield ("space",), f"the grid's {points:,} points are more than the limit of {MAX_TRIALS:,} trials"
        if self.goal is None and more_is_better(self.metric):
            yield ("metric",), f"the default goal is the least {self.metric}; add goal: max, or goal: min"
        if self.halving and self.halving.first and not self.rungs:
            yield ("halving", "first"), "no trial has more epochs than that, so none would be stopped"

    @property
    def count(self) -> int:
        return self.trials or count_points(self.space) or 0

    @abstractmethod
    def _epochs(self) -> tuple[int, float]:
        """The most epochs that a trial has, or 0 if that is unknown; and the epochs of its warm-up."""

    @cached_property
    def rungs(self) -> list[int]:
        """The epochs after which trials are compared."""
        if not self.halving:
            return []
        epochs, warm_up = self._epochs()
        first = self.halving.first or max(round(epochs / 10), math.floor(warm_up) + 1)
        rungs = [first] if first < epochs else []
        # Stopping a trial in its second half would save little.
        while rungs and rungs[-1] * self.halving.factor <= epochs / 2:
            rungs.append(rungs[-1] * self.halving.factor)
        return rungs


class SearchSpec(BaseSearch):
    train: TrainSpec
    """The keys of a [training](training.md) with a `model`, which all trials share. A key that is in `space` may be
    left out."""
    ranks: Count = 1
    """The ranks of one trial. The job's ranks are divided into slots of this size, along the network's switches, and
    each slot runs one trial at a time."""
    isolate: bool = False
    """`true` starts new processes for every trial. Otherwise the [processes are
    reused](search.md#processes-are-reused-between-trials)."""

    @model_validator(mode="before")
    @classmethod
    def _fit_the_space(cls, data: Any, info: ValidationInfo) -> Any:
        """Checks the space against `train`, and puts its first values in, since `train` may leave those keys out."""
        if not (isinstance(data, dict) and isinstance(data.get("train"), dict) and isinstance(data.get("space"), dict)):
            return data
        if "script" in data["train"]:
            raise error_at_places(
                {("train", "script"): "a search needs a model; to search over a script, start it with search.run"}
            )
        try:
            space = {str(key): Axis.model_validate(axis) for key, axis in data["space"].items()}
        except ValidationError:
            return data
        try:
            function = (info.context or {}).get("function")
            if problems := _problems_of_space(data["train"], space, function and cache(function)):
                raise error_at_places(problems)
            return {**data, "train": with_point(data["train"], next(example_points(space)))}
        except NotAMapping as error:
            raise error_at_places({("train", *error.place): str(error)}) from None

    def _problems(self) -> Iterator[Problem]:
        yield from super()._problems()
        validates = self.metric.startswith("val")
        if len({train.validation_steps if validates else str(train.rollouts) for train in self.examples}) > 1:
            key = next(key for key in self.space if "rollout" in key)
            advice = "set train.val_rollout, and compare them by a metric of validation"
            yield ("space", key), f"{self.metric} would be over rollouts of different lengths; {advice}"

    def keys_of(self, point: Point) -> dict[str, Any]:
        """The `train` mapping of one trial."""
        return with_point(self.train.dump(), point)

    @cached_property
    def examples(self) -> list[TrainSpec]:
        """Trainings that reach all extremes of the space."""
        return [TrainSpec.model_validate(self.keys_of(point)) for point in example_points(self.space)]

    def _epochs(self) -> tuple[int, float]:
        warm_up = max(train.lr_scaling.warmup_epochs if train.lr_scaling else 0 for train in self.examples)
        return max(train.epochs for train in self.examples), warm_up


class CommandSearchSpec(BaseSearch):
    run: Word | list[Word]
    """The command of one trial. It gets its values as `$(trial.NAME)`, and writes its metric into `$(self.out)`."""
    epochs: Count | None = None
    """The number of lines with the metric that a whole trial writes to `metrics.jsonl`. Without it, no trial is stopped
    early."""
    ranks: Count | None = None
    """Starts each trial as an MPI program with this many ranks. Default: one plain process."""

    @model_validator(mode="before")
    @classmethod
    def _has_no_training(cls, data: Any) -> Any:
        if isinstance(data, dict) and "train" in data:
            raise error_at_places({("train",): "a search takes train or run, but not both"})
        return data

    def _problems(self) -> Iterator[Problem]:
        if not (self.run.strip() if isinstance(self.run, str) else self.run):
            yield ("run",), "run is empty"
        if self.halving and "halving" in self.model_fields_set and not self.epochs:
            yield ("halving",), "it needs epochs: how many lines of metrics.jsonl have the metric in a whole trial"
        else:
            yield from super()._problems()

    @cached_property
    def examples(self) -> list[Point]:
        """Points of the space that together have each example of each key."""
        first = next(example_points(self.space))
        return [first | {key: value} for key, axis in self.space.items() for value in axis.examples]

    def _epochs(self) -> tuple[int, float]:
        return self.epochs or 0, 0


def has_command(step: Mapping[str, Any]) -> bool:
    """Whether a step, as it is written, searches over a command."""
    return isinstance(step.get("search"), dict) and "run" in step["search"]


def _problems_of_space(
    train: Mapping[str, Any], space: Space, function: Callable[[str], str] | None
) -> dict[Place, str]:
    """The problems that values of the space cause in `train`, but not those that it has with all of them."""
    points = list(example_points(space))
    found = [problems_with(TrainSpec, with_point(train, point), function) for point in points]
    problems: dict[Place, str] = {("space", key): "this is not a key" for key in space if "" in key.split(".")}
    for point, mistakes in zip(points, found, strict=True):
        for place, text in mistakes.items():
            name = ".".join(map(str, place))
            if key := next((key for key in space if _overlap(key, place)), None):
                is_real = space[key].values is None and text.startswith("expected a whole number")
                text = "this key takes whole numbers, so use int or choice" if is_real else text
                problems.setdefault(("space", key), text if name == key else f"{name}: {text}")
            elif not all(place in others for others in found):
                varied = {key: value for key, value in point.items() if not key.startswith("args.")}
                problems.setdefault(("train", *place), f"with {describe_point(varied)} from the space: {text}")
    return problems


def _overlap(key: str, place: Place) -> bool:
    return bool(place) and all(part == str(other) for part, other in zip(key.split("."), place, strict=False))
