"""Tells whether a training is for Keras or PyTorch without importing either, and which keys do not fit it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from hpcdl.errors import suggest
from hpcdl.spec.base import is_installed
from hpcdl.spec.train import TrainSpec, field_names
from hpcdl.usercode import packages_used

FrameworkName = Literal["keras", "torch"]

_TORCH_LIBRARIES = {"lightning", "neuralop", "physicsnemo", "anemoi", "the_well", "timm", "monai", "e3nn", "mace"}
_KERAS_ONLY = {
    "xla": "compile: true is its counterpart",
    "partitions": "only Keras models can be cut into stages",
    "microbatches": "to save memory use accumulate",
    "callbacks": "use early_stopping, lr_decay, or a scheduler in the module's configure_optimizers",
}
_TORCH_ONLY = ("loss", "loss_weights", "optimizer", "metrics", "clip_norm", "compile")


def framework_of(train: TrainSpec, folder: Path = Path()) -> FrameworkName:
    """A training's framework. The model's path starts from `folder`. Code that uses both frameworks is Keras's."""
    if train.framework:
        return train.framework
    if train.loss or train.optimizer:
        return "torch"
    return _evident_framework(train.model, folder) or "keras"


def _evident_framework(model: str, folder: Path) -> FrameworkName | None:
    source, _, name = model.rpartition(":")
    if is_installed(model):
        packages = {source.partition(".")[0]}
    else:
        packages = packages_used(folder / os.path.expanduser(source), name)
    if any("keras" in package or "tensorflow" in package for package in packages):
        return "keras"
    return "torch" if any("torch" in package or package in _TORCH_LIBRARIES for package in packages) else None


def misplaced_keys(train: TrainSpec, framework: FrameworkName) -> Iterator[tuple[str, str]]:
    """Each key that the framework cannot follow, with the reason."""
    given = train.dump()
    if framework == "keras":
        for key in (key for key in _TORCH_ONLY if key in given):
            yield (
                key,
                f"{key} is for PyTorch, and this is taken for Keras: use compile, or add framework: torch",
            )
        if train.collate == "concat":
            yield "collate", "concat is for PyTorch, since Keras would compile anew for each batch; use pad"
        if train.shard:
            yield "shard", "shard is for PyTorch, and this is taken for Keras: use partitions, or add framework: torch"
        if train.inputs is None:
            yield "inputs", "this key is required"
        return
    for key in (key for key in _KERAS_ONLY if key in given):
        yield key, f"{key} is for Keras models, and this one is for PyTorch; {_KERAS_ONLY[key]}"
    for key in ("inputs", "targets"):
        if train.loss and key not in given:
            yield key, "this key is required beside loss"
    for key in ("loss", "loss_weights", "weights", "metrics"):
        value = getattr(train, key)
        if train.targets and (isinstance(value, dict) or (isinstance(value, list) and key != "metrics")):
            yield from ((key, problem) for problem in _unfit_for_targets(train, key, value))


def _unfit_for_targets(train: TrainSpec, key: str, value: list[Any] | dict[str, Any]) -> Iterator[str]:
    fields = field_names(train.targets)
    outputs = list(train.targets) if isinstance(train.targets, dict) else fields
    if isinstance(value, list):
        if len(value) != len(fields):
            yield f"there are {len(fields)} targets, but {len(value)} entries here"
        return
    for name in value:
        if name not in (*fields, *outputs):
            yield f"'{name}' is not among the targets{suggest(name, outputs)}"
    for output, field in zip(outputs, fields, strict=True):
        if key == "loss" and output not in value and field not in value:
            yield f"the target '{output}' has no loss"
