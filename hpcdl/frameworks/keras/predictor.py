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
from hpcdl.frameworks.keras.model import MODEL_FILE, build_model, fill, first_call, load_weights, wire
from hpcdl.spec.train import TrainSpec
from hpcdl.train.outputs import code_digest


class KerasPredictor:
    def __init__(self, folder: Path, card: Mapping[str, Any], samples: Share) -> None:
        trained = TrainSpec.model_validate(card["spec"])
        self.device, self.warnings = device_in_use(trained.device)
        self._inputs, model = card["inputs"], _load(folder / MODEL_FILE, trained, card, samples)
        self.targets = _with_weights(card["targets"], model, trained, samples)
        self._call = backend.compiled(lambda x: model.predict_step((x,)), "eager" if model.run_eagerly else "graph")

    def predict(self, arrays: Mapping[str, Any]) -> dict[tuple, np.ndarray]:
        result = self._call(fill(self._inputs, collate(arrays, "pad", few_lengths=True)))
        return {tuple(path): _as_array(tensor) for path, tensor in keras.tree.flatten_with_path(result)}


def _load(file: Path, trained: TrainSpec, card: Mapping[str, Any], samples: Share) -> Any:
    """From its own code where that is unchanged, since Keras cannot load layers that were never registered."""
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
