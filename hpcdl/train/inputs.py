"""Opens a training's data on a rank, and calls the user's function that makes the model."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.dataset import Dataset, open_dataset
from hpcdl.data.feed import Feed, Share
from hpcdl.errors import HpcdlError, suggest
from hpcdl.spec.train import TrainSpec, field_names
from hpcdl.train.group import Group
from hpcdl.usercode import load_function

_VALIDATION_SPLITS = ("val", "valid", "validation")


def data_folder(data: str) -> Path:
    """This node's staged copy, if there is one."""
    return Path(os.environ.get("HPCDL_DATA") or data)


def open_split(data: str, split: str) -> Dataset:
    return open_dataset(data_folder(data), split)


def used_fields(spec: TrainSpec, dataset: Dataset) -> list[str]:
    if spec.inputs is None:
        return list(dataset.shapes)
    return list(dict.fromkeys(field_names(spec.inputs) + field_names(spec.targets) + field_names(spec.weights)))


@dataclass(frozen=True)
class TrainingData:
    dataset: Dataset
    feed: Feed
    validation: Feed | None

    @classmethod
    def open(cls, spec: TrainSpec, group: Group, *, reads: bool = True) -> "TrainingData":
        """Shared out over `group`. Unless it `reads`, the shares have their sizes but no arrays."""
        dataset = open_split(spec.data, "train")
        fields, augment = (used_fields(spec, dataset), spec.augment) if reads else ([], None)
        split = next((name for name in _VALIDATION_SPLITS if name in dataset.splits), None)
        validation = Feed(open_split(spec.data, split), fields, group.rank, group.node_of_rank) if split else None
        return cls(dataset, Feed(dataset, fields, group.rank, group.node_of_rank, augment), validation)


def first_samples(feed: Feed, group: Group) -> Share:
    """Up to three real samples, the same on every rank."""
    share = next(feed.epoch(3 * group.size, shuffle=False))
    root = int(np.argmax(group.all_gather(len(share.indices))))
    return group.broadcast(pick(share, range(min(3, len(share.indices)))), root)


def samples_for_server(spec: TrainSpec) -> tuple[Dataset, Share]:
    """The training split and its first samples, for a process that belongs to no group."""
    dataset = open_split(spec.data, "train")
    return dataset, next(Feed(dataset, used_fields(spec, dataset), 0, [0], spec.augment).epoch(3, shuffle=False))


def pick(share: Share, rows: Sequence[int]) -> Share:
    chosen = np.array(rows, np.int64)
    return Share({name: array[chosen] for name, array in share.arrays.items()}, share.indices[chosen], len(chosen))


def model_maker(spec: TrainSpec, shapes: Mapping[str, tuple[int, ...]]) -> Callable[[], Any]:
    """The model's function with its `args`, and with the fields' `shapes` if it has a parameter of that name."""
    build = load_function(spec.model)
    # A class whose __new__ takes anything would hide the parameters of its __init__.
    signature = inspect.signature(partial(build.__init__, None) if inspect.isclass(build) else build)
    arguments: dict[str, Any] = {"shapes": dict(shapes)} if "shapes" in signature.parameters else {}
    arguments |= spec.args
    try:
        signature.bind(**arguments)
    except TypeError as error:
        takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        unknown = [name for name in arguments if name not in signature.parameters]
        if unknown and not takes_any:
            known = [name for name in signature.parameters if name != "shapes"]
            raise HpcdlError(f"args: {spec.model} takes no '{unknown[0]}'{suggest(unknown[0], known)}") from None
        raise HpcdlError(f"args: {spec.model}: {error}") from None
    return partial(build, **arguments)
