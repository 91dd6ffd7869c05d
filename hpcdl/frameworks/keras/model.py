"""Builds and checks the user's model, and loads weights into it."""

import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras import backend, precision
from hpcdl.frameworks.keras.backend import keras
from hpcdl.frameworks.keras.internals.layers import all_layers
from hpcdl.spec.train import TrainSpec
from hpcdl.train.inputs import model_maker
from hpcdl.train.mpi_group import MpiGroup

MODEL_FILE = "model.keras"


def build_model(spec: TrainSpec, shapes: Mapping[str, tuple[int, ...]]) -> Any:
    precision.use_policy(None)  # the file may set its own as it is imported
    build = model_maker(spec, shapes)
    keras.utils.set_random_seed(spec.seed)
    precision.use_policy(spec.precision)
    model = build()
    if not isinstance(model, keras.Model):
        is_torch = any(kind.__module__.startswith("torch.") for kind in type(model).__mro__)
        hint = ". For a PyTorch model, add framework: torch" if is_torch else ""
        raise HpcdlError(f"{spec.model} must return a Keras model, but returned {type(model).__name__}{hint}")
    return model


def batch_norms(model: Any) -> list[Any]:
    return [layer for layer in all_layers(model) if isinstance(layer, keras.layers.BatchNormalization)]


def check_trainable(model: Any, reference: str, shares: int) -> None:
    for method, instead in (("train_step", "compute_loss"), ("test_step", "compute_metrics")):
        if getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method):
            raise HpcdlError(
                f"{reference}: {type(model).__name__} has its own {method}, which cannot be shared between ranks. "
                f"Override {instead} or use add_loss instead"
            )
    if not model.compiled or model.optimizer is None:
        raise HpcdlError(f"{reference} must return a compiled model: call model.compile(optimizer, loss) in it")
    stateful = [layer.name for layer in all_layers(model) if getattr(layer, "stateful", False)]
    if stateful and shares > 1:
        raise HpcdlError(
            f"{reference}: the stateful layer '{stateful[0]}' needs whole batches, and so one rank and no accumulate"
        )
    try:
        keras.saving.serialize_keras_object(model)
    except (NotImplementedError, TypeError) as error:
        raise HpcdlError(f"{reference}: Keras could not save this model after training it: {error}") from None


def load_init(model: Any, source: str, group: MpiGroup, whole: AbstractContextManager[None]) -> None:
    """Loads the weights of `init`, before anything is traced.

    The leader loads them within `whole`, and the other ranks get the variables later.
    """
    norms = [layer for layer in all_layers(model) if isinstance(layer, keras.layers.Normalization) and layer.built]
    with whole:
        if group.chief or (group.leads and norms):
            load_weights(model, source)
    # These layers compute with constants that only loading brings up to date.
    for layer in norms:
        constants = group.broadcast([np.asarray(layer.mean), np.asarray(layer.variance)])
        layer.mean, layer.variance = map(backend.as_tensor, constants)


def load_weights(model: Any, source: str) -> None:
    """Loads only the weights of a file, where Keras would also take over its optimizer state and learning rate."""
    path = Path(source) / MODEL_FILE if Path(source).is_dir() else Path(source)
    if not (path.is_file() and path.name.endswith((".keras", ".weights.h5"))):
        raise HpcdlError(f"{source} is not a .keras file, a .weights.h5 file or the output of a train step")
    optimizer, model.optimizer = getattr(model, "optimizer", None), None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Skipping variable loading for optimizer")
            model.load_weights(path)
    except (ValueError, OSError, KeyError) as error:
        cause = " ".join(str(error).split("List of objects")[0].split())
        raise HpcdlError(f"{path} does not hold weights for this model: {cause}") from None
    finally:
        model.optimizer = optimizer
