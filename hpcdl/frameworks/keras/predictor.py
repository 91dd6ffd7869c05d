"""Runs a trained Keras model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.collate import collate
from hpcdl.data.feed import Share
from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import keras
from hpcdl.frameworks.keras.device import device_in_use
from hpcdl.frameworks.keras.internals.layers import is_probability
from hpcdl.frameworks.keras.model import MODEL_FILE, build_model, load_weights
from hpcdl.frameworks.keras.wiring import fill, first_call, wire
from hpcdl.spec.train import TrainSpec
from hpcdl.train.outputs import code_digest


class KerasPredictor:
    """The `Predictor` for a train step's model.keras."""

    def __init__(self, folder: Path, card: Mapping[str, Any], samples: Share) -> None:
        trained = TrainSpec.model_validate(card["spec"])
        self.device, self.warnings = device_in_use(trained.device)
        self._inputs, model = card["inputs"], _load(folder / MODEL_FILE, trained, card, samples)
        self.targets = _with_weights(card["targets"], model, trained, samples)
        self._model = model
        self._call = backend.compiled(self._forward, "eager" if model.run_eagerly else "graph")
        self._probabilities: set[tuple] = set()
        """The paths of the outputs that end in a softmax or a sigmoid, once the model has been called."""
        if any(map(_is_taken_for_logits, self.targets)):
            backend.trace(self._call, self._arguments(samples.arrays))
        for target in self.targets:
            # Keras trains such an output as probabilities, whatever `from_logits` says.
            if _is_taken_for_logits(target) and tuple(target["output"]) in self._probabilities:
                target.update(logits=False, classes=0.5 if target["classes"] == 0.0 else target["classes"])

    def predict(self, arrays: Mapping[str, Any]) -> dict[tuple, np.ndarray]:
        result = self._call(self._arguments(arrays))
        return {tuple(path): _as_array(tensor) for path, tensor in keras.tree.flatten_with_path(result)}

    def _arguments(self, arrays: Mapping[str, Any]) -> Any:
        return fill(self._inputs, collate(arrays, "pad", few_lengths=True))

    def _forward(self, x: Any) -> Any:
        outputs = self._model.predict_step((x,))
        self._probabilities = {path for path, each in keras.tree.flatten_with_path(outputs) if is_probability(each)}
        return outputs


def _is_taken_for_logits(target: Mapping[str, Any]) -> bool:
    """Whether the training's loss had `from_logits=True`. An older model.json shows that only in the threshold."""
    return bool(target.get("logits")) or target["classes"] == 0.0


def _load(file: Path, trained: TrainSpec, card: Mapping[str, Any], samples: Share) -> Any:
    """Builds the model from its code if that is unchanged, since Keras cannot load unregistered layers."""
    if code_digest(trained.model) != card["code"]:
        try:
            return keras.saving.load_model(file, compile=False)
        except (TypeError, ValueError) as error:
            cause = str(error).split("Full object config")[0].split("config=")[0]
            raise HpcdlError(f"{trained.model} is gone or changed, and without it {file} fails: {cause}") from None
    model = build_model(trained, {name: tuple(shape) for name, shape in card["shapes"].items()})
    first_call(model, card["inputs"], samples)
    load_weights(model, str(file))
    return model


def _with_weights(
    targets: list[dict[str, Any]], model: Any, trained: TrainSpec, samples: Share
) -> list[dict[str, Any]]:
    if not isinstance(trained.weights, list | dict):
        return [target | {"weights": trained.weights} for target in targets]
    by_output = dict(keras.tree.flatten_with_path(wire(model, trained, samples).weights))
    return [target | {"weights": by_output.get(tuple(target["output"]))} for target in targets]


def _as_array(tensor: Any) -> np.ndarray:
    array = np.asarray(tensor)
    return array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array
