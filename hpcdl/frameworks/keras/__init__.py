"""Keras 3 on TensorFlow, as a `Framework`. TensorFlow loads only when it is needed, as the supervisor imports this."""

import importlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcdl.frameworks.keras import kernels

if TYPE_CHECKING:
    from hpcdl.data.feed import Share
    from hpcdl.spec.train import TrainSpec
    from hpcdl.train.framework import Predictor, ShardOptimizer
    from hpcdl.train.group import Group
    from hpcdl.train.learner import Learner, Setup
    from hpcdl.train.task import Task


def world(first_rank: int = 0, job_size: int | None = None) -> "Group":
    from hpcdl.train.mpi_group import MpiGroup

    return MpiGroup.world(first_rank, job_size)


def make_learner(setup: "Setup") -> "Learner":
    _hide_gpus(setup.spec.device)
    setup = kernels.apply_choice(setup)
    from hpcdl.frameworks.keras.learner import KerasLearner

    return KerasLearner(setup)


def make_shard_optimizer(spec: "TrainSpec", groups: int) -> "ShardOptimizer":
    from hpcdl.frameworks.keras.shard_optimizer import KerasShardOptimizer

    return KerasShardOptimizer(spec, groups)


def make_predictor(folder: Path, card: Mapping[str, Any], samples: "Share") -> "Predictor":
    _hide_gpus(card["spec"].get("device", "auto"))
    kernels.before_import(card.get("onednn"))
    from hpcdl.frameworks.keras.predictor import KerasPredictor

    return KerasPredictor(folder, card, samples)


def preload(device: str, task: "Task | None" = None) -> Callable[[], None]:
    _hide_gpus(device)
    kernels.before_import(kernels.expected(task) if task else kernels.asked_for())
    importlib.import_module(f"{__name__}.learner")
    from hpcdl.frameworks.keras.backend import settings_restorer

    return settings_restorer()


def check_device(group: "Group") -> tuple[str, list[str]]:
    from hpcdl.frameworks.keras.device import multiply_and_sum

    return multiply_and_sum(group)


def _hide_gpus(device: str) -> None:
    if device == "cpu":
        os.environ.update(CUDA_VISIBLE_DEVICES="", ROCR_VISIBLE_DEVICES="")
