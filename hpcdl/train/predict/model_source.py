"""What a prediction's `model` names: the output of one training, or that of an ensemble."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from hpcdl.data.dataset import Dataset
from hpcdl.data.feed import Share
from hpcdl.errors import HpcdlError
from hpcdl.train.framework import Framework
from hpcdl.train.members import members_in
from hpcdl.train.outputs import read_card
from hpcdl.train.predict.forecaster import Forecaster
from hpcdl.train.predict.mean_and_spread import EnsembleForecaster
from hpcdl.train.predict.trained_model import TrainedModel, batch_size_of, checked_fields, input_fields
from hpcdl.usercode import forget_modules

_SHARED: dict[str, Callable[[Mapping[str, Any]], object]] = {
    "framework": lambda card: card["framework"],
    "device": lambda card: card["spec"].get("device", "auto"),
    "inputs": lambda card: sorted(input_fields(card)),
    "fields": lambda card: sorted(card["normalization"]),
}


class ModelSource:
    """The folders and cards of the models that predict together. One training is an ensemble's only member here."""

    def __init__(self, folder: Path) -> None:
        """Raises HpcdlError unless the members can be run on the same batches."""
        members = members_in(folder)
        self.is_ensemble = members is not None
        self.folders = {name: folder / name for name in members or [""]}
        self._cards = {name: read_card(str(each)) for name, each in self.folders.items()}
        self.folder, self.card = next(iter(self.folders.values())), next(iter(self._cards.values()))
        """The folder and the card of the first member, which stands for all."""
        self.batch_size = min(map(batch_size_of, self._cards.values()))
        self._loaded: dict[str, TrainedModel] = {}
        for what, of_card in _SHARED.items():
            _check_shared(what, {name: of_card(card) for name, card in self._cards.items()})

    @property
    def has_one_training_set(self) -> bool:
        return len({card.get("dataset", {}).get("digest") for card in self._cards.values()}) == 1

    @property
    def warnings(self) -> list[str]:
        alone = ["the ensemble has only one member, so its spread is 0"] * (self.is_ensemble and len(self._cards) == 1)
        return list(dict.fromkeys([*alone, *(text for model in self._loaded.values() for text in model.warnings)]))

    def checked_fields(self, dataset: Dataset, label: str) -> list[str]:
        """The models' fields that the data has. Raises unless the data is as all of them need it."""
        for name, card in self._cards.items():
            try:
                fields = checked_fields(card, dataset, label)
            except HpcdlError as error:
                raise HpcdlError(f"member {name}: {error}" if name else str(error)) from None
        return fields

    def load(self, framework: Framework, samples: Share) -> TrainedModel:
        """Builds all members, and gives the first."""
        loaded: dict[str, TrainedModel] = {}
        for name, folder in self.folders.items():
            if loaded:
                forget_modules()  # members may have different modules of one name
            loaded[name] = TrainedModel(framework, folder, self._cards[name], samples)
        _check_shared("targets", {name: _targets_of(model) for name, model in loaded.items()})
        self._loaded = loaded
        return next(iter(loaded.values()))

    def forecaster(self, dataset: Dataset, steps: int | None) -> Forecaster:
        """A forecaster for the models, which must have been loaded."""
        if self.is_ensemble:
            return EnsembleForecaster(self._loaded, dataset, steps)
        return Forecaster(self._loaded[""], dataset, steps)


def _targets_of(model: TrainedModel) -> list[str]:
    def kind(rule: float | str | None) -> str:
        return "numbers" if rule is None else "classes" if rule == "argmax" else "two classes"

    return sorted(f"{name} as {kind(target['classes'])}" for name, target in model.targets.items())


def _check_shared(what: str, by_member: Mapping[str, object]) -> None:
    (first, own), *others = by_member.items()
    for name, other in others:
        if other != own:
            raise HpcdlError(
                f"model: the members of an ensemble must have the same {what} to predict together, but {first} has "
                f"{own!r} and {name} has {other!r}. Name one member's folder instead"
            )
