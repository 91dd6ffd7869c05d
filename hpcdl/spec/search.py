"""The `search` part of a step."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, ValidationInfo, model_validator

from hpcdl.spec.base import Count, Model, Natural, Word
from hpcdl.spec.document import Place
from hpcdl.spec.space import Axis, NoRoom, Point, Space, count_points, describe_point, example_points, with_point
from hpcdl.spec.train import TrainSpec, more_is_better
from hpcdl.spec.validation import problems_with, refusal

MAX_TRIALS = 100_000


class Halving(Model):
    factor: Annotated[Count, Field(ge=2)] = Field(default=3, description="One in so many trials passes a rung.")
    first: Count | None = Field(default=None, description="The epoch after which trials are first compared.")


def _switch(value: Any) -> Any:
    return {} if value is True else None if value is False else value


class BaseSearch(Model):
    """What a search over a training and one over a command share."""

    space: dict[str, Axis] = Field(min_length=1, description="What varies, such as args.lr of train, and its ranges.")
    trials: Annotated[Count, Field(le=MAX_TRIALS)] | None = Field(default=None, description="Default: the whole grid.")
    metric: str = Field(default="val_loss", description="A key of metrics.jsonl.")
    goal: Literal["min", "max"] | None = Field(default=None, description="Default: min.")
    sampler: Literal["tpe", "random", "grid"] = "tpe"
    seed: Natural = Field(default=0, description="Of the sampler. The trainings use train.seed.")
    halving: Annotated[Halving | None, BeforeValidator(_switch, json_schema_input_type=bool | Halving)] = Field(
        default_factory=Halving, description="Stops bad trials early. false runs all to the end."
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if problems := dict(self._problems()):
            raise refusal(problems)
        return self

    def _problems(self) -> Iterator[tuple[Place, str]]:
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
        """The most that a trial has, or 0 if that is unknown; and those of its warm-up."""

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
    train: TrainSpec = Field(description="What all trials share.")
    ranks: Count = Field(default=1, description="Of one trial.")
    isolate: bool = Field(default=False, description="Start new processes for every trial.")

    @model_validator(mode="before")
    @classmethod
    def _fit_the_space(cls, data: Any, info: ValidationInfo) -> Any:
        """`train` takes the space's first values, as it need not be whole without them. Each trial replaces them."""
        if not (isinstance(data, dict) and isinstance(data.get("train"), dict) and isinstance(data.get("space"), dict)):
            return data
        if "script" in data["train"]:
            raise refusal(
                {("train", "script"): "a search needs a model; to search over a script, start it with search.run"}
            )
        try:
            space = {str(key): Axis.model_validate(axis) for key, axis in data["space"].items()}
        except ValidationError:
            return data
        try:
            function = (info.context or {}).get("function")
            if problems := _problems_of_space(data["train"], space, function and cache(function)):
                raise refusal(problems)
            return {**data, "train": with_point(data["train"], next(example_points(space)))}
        except NoRoom as error:
            raise refusal({("train", *error.place): str(error)}) from None

    def _problems(self) -> Iterator[tuple[Place, str]]:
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
    run: Word | list[Word] = Field(description="The command of one trial, which gets its values as $(trial.NAME).")
    epochs: Count | None = Field(default=None, description="How often a whole trial writes the metric. For halving.")
    ranks: Count | None = Field(default=None, description="Starts each trial as an MPI program.")

    @model_validator(mode="before")
    @classmethod
    def _has_no_training(cls, data: Any) -> Any:
        if isinstance(data, dict) and "train" in data:
            raise refusal({("train",): "a search takes train or run, but not both"})
        return data

    def _problems(self) -> Iterator[tuple[Place, str]]:
        if not (self.run.strip() if isinstance(self.run, str) else self.run):
            yield ("run",), "run is empty"
        if self.halving and "halving" in self.model_fields_set and not self.epochs:
            yield ("halving",), "it needs epochs: how many lines of metrics.jsonl have the metric in a whole trial"
        else:
            yield from super()._problems()

    @cached_property
    def examples(self) -> list[Point]:
        """Each example of each key."""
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
    """Leaves out what is wrong with `train` whatever the space gives it."""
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
