"""Builds the user's module, and reads and writes its file."""

import os
import pickle
import random
import shutil
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.torch import dtensors
from hpcdl.frameworks.torch.backend import Module, Tensor, torch
from hpcdl.spec.base import is_installed
from hpcdl.spec.train import TrainSpec
from hpcdl.store.atomic import sync
from hpcdl.train.inputs import model_maker
from hpcdl.usercode import with_local_imports

MODEL_FILE = "model.pt"
_CODE = "code"


def build_module(spec: TrainSpec, shapes: Mapping[str, tuple[int, ...]]) -> Module:
    build = model_maker(spec, shapes)
    random.seed(spec.seed)
    np.random.seed(spec.seed)
    torch.manual_seed(spec.seed)
    module = build()
    if not isinstance(module, torch.nn.Module):
        is_keras = any(kind.__module__.startswith("keras.") for kind in type(module).__mro__)
        hint = ". A Keras model takes its loss and optimizer in compile, and has framework: keras" if is_keras else ""
        raise HpcdlError(f"{spec.model} must return a torch.nn.Module, but returned {type(module).__name__}{hint}")
    return module


def mode_switch(module: Module) -> Callable[[bool], None]:
    """Returns a function that switches between training and evaluation. A part that the user set to `eval` stays so."""
    frozen = [part for part in module.modules() if not part.training] if module.training else []

    def switch(training: bool) -> None:
        module.train(training)
        for part in frozen:
            part.training = False

    return switch


def whole_tensors(module: Module, *, keep: bool) -> dict[str, Tensor]:
    """The tensors of a module's `state_dict`, on the CPU.

    All ranks of a sharded module call it, and only one need `keep` them.
    """
    state = {name: value for name, value in module.state_dict(keep_vars=True).items() if torch.is_tensor(value)}
    copies = {}
    for key, value in {id(value): value for value in state.values()}.items():  # tied weights once
        tensor = dtensors.whole(value).detach()
        if keep:
            copies[key] = tensor.to("cpu", copy=dtensors.is_distributed(value))  # without FSDP2's padding
    return {name: copies[id(value)] for name, value in state.items()} if keep else {}


def save_module(tensors: Mapping[str, Tensor], reference: str, out: Path) -> str:
    """Writes model.pt, and beside it the code that makes the module. Returns where `reference` now is, from `out`."""
    with (out / MODEL_FILE).open("wb") as file:  # so that a full disk is an OSError
        torch.save(tensors, file)
    sync(out / MODEL_FILE)
    if is_installed(reference):
        return reference
    source, _, name = reference.rpartition(":")
    files = with_local_imports(Path(source).absolute())
    root = os.path.commonpath([file.parent for file in files])
    for path in files:
        (copy := out / _CODE / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)
    return f"{_CODE / files[0].relative_to(root)}:{name}"


def load_weights(module: Module, source: str) -> None:
    """Loads weights from a train step's output, a file with a `state_dict`, or a checkpoint with one under that key."""
    path = Path(source) / MODEL_FILE if Path(source).is_dir() else Path(source)
    if not path.is_file():
        raise HpcdlError(f"{source} is neither a file of PyTorch weights nor the output of a PyTorch train step")
    try:
        saved = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError):
        raise HpcdlError(f"{path} is not a file of tensors. Write it with torch.save(module.state_dict(), …)") from None
    saved = saved.get("state_dict", saved) if isinstance(saved, dict) else {}
    tensors = {name: value for name, value in saved.items() if torch.is_tensor(value)}
    own = {name: value for name, value in module.state_dict().items() if torch.is_tensor(value)}
    for name in {**own, **tensors}:
        here, there = (f"shape {tuple(side[name].shape)}" if name in side else "nothing" for side in (own, tensors))
        if here != there:
            raise HpcdlError(f"{path} does not hold weights for this model: {name} has {there} there, and {here} here")
    module.load_state_dict(tensors, strict=False)
