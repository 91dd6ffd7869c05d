"""Opens a training's data on a rank, and calls the user's function that makes the model."""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.collate import with_added_shapes
from hpcdl.data.dataset import Dataset, open_dataset
from hpcdl.data.feed import Chains, Feed, Share, by_step, in_one
from hpcdl.data.group_feed import GroupFeed, is_shared_out
from hpcdl.data.rollout import Rollout
from hpcdl.errors import HpcdlError, suggest
from hpcdl.spec.by_epoch import in_epoch
from hpcdl.spec.collate import SUFFIXES
from hpcdl.spec.train import TrainSpec, field_names
from hpcdl.train.group import Group
from hpcdl.usercode import load_function

_VALIDATION_SPLITS = ("val", "valid", "validation")


def data_folder(data: str) -> Path:
    """The folder to read a dataset from: this node's staged copy if there is one, or else `data`."""
    return Path(os.environ.get("HPCDL_DATA") or data)


def open_split(data: str, split: str) -> Dataset:
    return open_dataset(data_folder(data), split)


def target_masks(spec: TrainSpec, dataset: Dataset) -> dict[str, str]:
    """The mask of each target that has one."""
    return {name: dataset.masks[name] for name in field_names(spec.targets) if name in dataset.masks}


def used_fields(spec: TrainSpec, dataset: Dataset) -> list[str]:
    if spec.inputs is None:
        return list(dataset.shapes)
    return list(dict.fromkeys(field_names(spec.inputs) + _for_loss(spec, dataset)))


def _for_loss(spec: TrainSpec, dataset: Dataset) -> list[str]:
    return [*field_names(spec.targets), *field_names(spec.weights), *target_masks(spec, dataset).values()]


def _check_ragged(spec: TrainSpec, dataset: Dataset) -> None:
    """Refuses the keys that do not go with the ragged fields that the training uses."""
    used, shapes = used_fields(spec, dataset), with_added_shapes(dataset.shapes, spec.collate)
    if not (ragged := [name for name in dataset.sources_of(used) if name in dataset.ragged]):
        return
    for key, is_set in (("rollout", spec.rolls_out), ("partitions", spec.stages > 1)):
        if is_set:
            raise HpcdlError(f"{key}: it does not go with ragged fields such as '{ragged[0]}'; convert them with 'pad'")
    for name in (name for name in used if name not in shapes):
        raise HpcdlError(
            f"collate: with {spec.collate}, a batch has no '{name}'. Each ragged field comes with "
            + " or with ".join(f"FIELD{suffix} under {how}" for how, suffix in SUFFIXES.items())
        )
    for name in field_names(spec.targets) if spec.loss else ():
        if dataset.ragged.get(name) or name not in dataset.shapes:
            raise HpcdlError(f"targets: '{name}' describes the rows of a batch, so no loss can be worked out on it")


def _rollout(spec: TrainSpec, dataset: Dataset) -> Rollout | None:
    return Rollout(dataset, field_names(spec.inputs), field_names(spec.targets)) if spec.rolls_out else None


def epoch_samples(spec: TrainSpec, dataset: Dataset) -> dict[int, int]:
    """Maps an epoch, counted from 1, to the samples that epochs have from then on.

    A rollout only starts where the split has all its steps.
    """
    rollout = _rollout(spec, dataset)
    return {epoch: len(rollout.starts(steps) if rollout else dataset) for epoch, steps in spec.rollouts.items()}


@dataclass(frozen=True)
class TrainingData:
    """The training and validation data of one rank."""

    dataset: Dataset
    feeds: dict[int, Feed]
    """The training feeds, by the epoch (from 1) in which each begins."""
    trial: Feed
    """The feed for the trial steps before training. It has the longest rollouts of any epoch."""
    validation: Feed | None
    masks: dict[str, str]
    """The name of the mask of each target that has one."""
    rollout: Rollout | None

    @classmethod
    def open(cls, spec: TrainSpec, group: Group, *, reads: bool = True) -> "TrainingData":
        """Opens the data, to be shared among the ranks of `group`.

        Without `reads`, the shares have sizes but no arrays.
        """

        def feed(dataset: Dataset, rollout: Rollout | None, steps: int, augment: str | None) -> Feed:
            fields, chains = used_fields(spec, dataset) if reads else [], None
            if rollout and steps > 1:
                fields = list(dict.fromkeys([*fields, *rollout.masks.values()]))
                later = list(dict.fromkeys(rollout.from_data + _for_loss(spec, dataset)))
                chains = Chains(rollout.starts(steps), steps, rollout.later, later)
            if is_shared_out(dataset) and group.size < group.job_size:
                first, own = group.job_rank - group.rank, augment if reads else None
                return GroupFeed(dataset, fields, group.job_rank, range(first, first + group.size), group.job_size, own)
            return Feed(dataset, fields, group.rank, group.node_of_rank, augment if reads else None, chains)

        dataset = open_split(spec.data, "train")
        _check_ragged(spec, dataset)
        rollout, longest = _rollout(spec, dataset), max(*spec.rollouts.values(), 1 + spec.rolls_out)
        by_length = {steps: feed(dataset, rollout, steps, spec.augment) for steps in {*spec.rollouts.values(), longest}}
        validation = None
        if split := next((name for name in _VALIDATION_SPLITS if name in dataset.splits), None):
            held_out = open_split(spec.data, split)
            validation = feed(held_out, _rollout(spec, held_out), spec.validation_steps, None)
        feeds = {epoch: by_length[steps] for epoch, steps in spec.rollouts.items()}
        trial = by_length[longest]
        if isinstance(trial, GroupFeed) and trial.is_empty:
            trial = feed(open_dataset(spec.data, "train"), rollout, longest, spec.augment)
        return cls(dataset, feeds, trial, validation, target_masks(spec, dataset), rollout)

    def feed(self, epoch: int = 0) -> Feed:
        """The training feed of the epoch with this number, from 0."""
        return in_epoch(self.feeds, epoch + 1)

    @property
    def samples(self) -> dict[int, int]:
        """The samples of an epoch, as `epoch_samples` gives them."""
        return {epoch: feed.samples for epoch, feed in self.feeds.items()}

    @property
    def is_ragged(self) -> bool:
        """Whether the training uses a ragged field."""
        return bool(self.trial.ragged)

    @property
    def warnings(self) -> list[str]:
        return self.rollout.warnings if self.rollout else []


def first_steps(share: Share, steps: int) -> Share:
    """A share with its rollouts cut to so many steps."""
    return replace(share, arrays=in_one(by_step(share.arrays)[:steps]))


def first_samples(feed: Feed, group: Group) -> Share:
    """Up to three real samples, the same on every rank. Where samples differ in length, so do these."""
    share = feed.first(3)
    root = int(np.argmax(group.all_gather(len(share.indices))))
    unlike = feed.unlike_samples() if group.rank == root else None
    return group.broadcast(unlike or share, root)


def samples_for_server(spec: TrainSpec) -> tuple[Dataset, Share]:
    """The training split and its first samples, for a process that belongs to no group."""
    dataset = open_split(spec.data, "train")
    if is_shared_out(dataset):  # this node's part may be empty
        dataset = open_dataset(spec.data, "train")
    return dataset, next(Feed(dataset, used_fields(spec, dataset), 0, [0], spec.augment).epoch(3, shuffle=False))


def pick(share: Share, rows: Sequence[int]) -> Share:
    """A share of only these rows, as a batch of its own."""
    chosen = np.array(rows, np.int64)
    return Share({name: array[chosen] for name, array in share.arrays.items()}, share.indices[chosen], len(chosen))


def model_maker(spec: TrainSpec, shapes: Mapping[str, tuple[int, ...]]) -> Callable[[], Any]:
    """The model's function with its `args`, and with the fields' `shapes` if it has a parameter of that name."""
    build = load_function(spec.model)
    # A class whose __new__ takes anything would hide the parameters of its __init__.
    signature = inspect.signature(partial(build.__init__, None) if inspect.isclass(build) else build)
    arguments: dict[str, Any] = {}
    if "shapes" in signature.parameters:
        arguments["shapes"] = with_added_shapes(shapes, spec.collate)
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
