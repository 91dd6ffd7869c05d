"""Finds the mistakes in trainings and predictions that show only beside the model's code or the earlier steps."""

import re
from collections.abc import Iterator, Mapping
from functools import cache, partial
from pathlib import Path

from hpcdl.errors import HpcdlError, suggest
from hpcdl.spec.base import is_installed
from hpcdl.spec.collate import SUFFIXES
from hpcdl.spec.document import Problem
from hpcdl.spec.feedback import Feedback
from hpcdl.spec.framework import framework_of, misplaced_keys
from hpcdl.spec.predict import PredictSpec
from hpcdl.spec.python_source import keyword_parameters
from hpcdl.spec.references import is_deferred
from hpcdl.spec.search import SearchSpec
from hpcdl.spec.steps import (
    CommandSearchStep,
    ConvertStep,
    EnsembleStep,
    PredictStep,
    ScaleStep,
    ScriptStep,
    SearchStep,
    Step,
    TrainStep,
)
from hpcdl.spec.train import TrainSpec, field_names

_MAKE_NO_DATASET = TrainStep | EnsembleStep | PredictStep | ScaleStep | SearchStep


def step_that_makes(path: str) -> str | None:
    """The step's name if the path is `$(steps.NAME.out)`, and nothing more."""
    found = re.fullmatch(r"\$\(steps\.(.+)\.out\)", path)
    return found[1] if found else None


class TrainingChecks:
    """Each check yields problems, with their places inside the keys that it was given."""

    def __init__(self, folder: Path, steps: Mapping[str, Step]) -> None:
        """`folder` is the workflow's, and `steps` are those before the one that is checked."""
        self._folder, self._steps = folder, steps
        self._parameters = cache(partial(keyword_parameters, folder=folder))

    def maker(self, path: str) -> Step | None:
        """The step whose output this path is."""
        return self._steps.get(step_that_makes(path) or "")

    def training(self, train: TrainSpec) -> Iterator[Problem]:
        """Checks a step's only training."""
        if train.init and isinstance(self.maker(train.init), EnsembleStep):
            yield ("init",), f"this is an ensemble; name one of its members, as in {train.init}/0000"
        yield from (((key,), text) for key, text in self._framework_and_data(train))

    def one_of_many(self, train: TrainSpec) -> Iterator[Problem]:
        """Checks a trial, a member or the training of a scale step, with the names in its `args`."""
        yield from (((key,), text) for key, text in self._framework_and_data(train))
        known = None if is_deferred(train.model) or is_installed(train.model) else self._parameters(train.model)
        for name in train.args:
            if known is not None and name not in known:
                yield ("args", name), f"{train.model} takes no '{name}'{suggest(name, known)}"

    def search(self, search: SearchSpec) -> Iterator[Problem]:
        """Checks trials from the extremes of the space. A problem with a key that varies is placed in the space."""
        for train in search.examples:
            for place, text in self.one_of_many(train):
                varied = next((key for key in (".".join(place), place[0]) if key in search.space), None)
                yield ("space", varied) if varied else ("train", *place), text

    def prediction(self, predict: PredictSpec) -> Iterator[Problem]:
        """Checks that the model and the data come from steps that make such things."""
        maker = self.maker(predict.model)
        if isinstance(maker, ScriptStep):
            yield ("model",), "a script does not say which fields its model takes; predict in a run step instead"
        if isinstance(maker, ConvertStep | PredictStep | ScaleStep | SearchStep | CommandSearchStep):
            hint = f"; a search's best model is {predict.model}/best" if isinstance(maker, SearchStep) else ""
            yield ("model",), f"this is not the output of a train step{hint}"
        if isinstance(self.maker(predict.data), _MAKE_NO_DATASET):
            yield ("data",), "this is not a converted dataset"

    def _framework_and_data(self, train: TrainSpec) -> Iterator[tuple[str, str]]:
        if not is_deferred(train.model):
            yield from misplaced_keys(train, framework_of(train, self._folder))
        dataset = self.maker(train.data)
        if isinstance(dataset, _MAKE_NO_DATASET):
            yield "data", "this is not a converted dataset"
        if isinstance(dataset, ConvertStep) and not dataset.convert.like:
            yield from _unknown_fields(train, dataset)
            if train.rolls_out:
                yield from (("rollout", problem) for problem in _unfit_for_rollout(train, dataset))


def _unknown_fields(train: TrainSpec, dataset: ConvertStep) -> Iterator[tuple[str, str]]:
    """Each key that names a field which the training's batches will not have, with the problem."""
    stored = {name: spec for name, spec in dataset.convert.fields.items() if spec.store}
    masked = [name for name, spec in stored.items() if spec.missing == "mask"]
    masks = [f"{name}@mask" if f"{name}_mask" in stored else f"{name}_mask" for name in masked]
    ragged = [name for name, spec in stored.items() if spec.ragged]
    added = {name + suffix: collate for name in ragged for collate, suffix in SUFFIXES.items()}
    known = [*stored, *masks, *(name for name, collate in added.items() if collate == train.collate)]
    for key in ("inputs", "targets", "weights"):
        for name in field_names(getattr(train, key)):
            if name not in known and name in added:
                yield key, f"batches have '{name}' only with 'collate: {added[name]}'"
            elif name not in known and not is_deferred(name):
                yield key, f"the dataset has no field '{name}'{suggest(name, known)}"


def _unfit_for_rollout(train: TrainSpec, dataset: ConvertStep) -> Iterator[str]:
    recipe = {name: spec.dump() for name, spec in dataset.convert.fields.items()}
    inputs, targets = field_names(train.inputs), field_names(train.targets)
    if set(targets) <= set(recipe) and not is_deferred([recipe, inputs]):
        try:
            Feedback(recipe, inputs, targets)
        except HpcdlError as error:
            yield str(error).removeprefix("rollout: ")
