"""PyTorch, as a `Framework`. It loads only when it is needed."""

import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hpcdl.data.feed import Share
    from hpcdl.spec.train import TrainSpec
    from hpcdl.train.framework import Predictor, ShardOptimizer
    from hpcdl.train.group import Group
    from hpcdl.train.learner import Learner, Setup
    from hpcdl.train.task import Task


def world(first_rank: int = 0, job_size: int | None = None) -> "Group":
    """The ranks of this launch: on MPI if mpi4py is there and finds its library, and on gloo otherwise."""
    try:
        from hpcdl.train.mpi_group import MpiGroup

        return MpiGroup.world(first_rank, job_size)
    except (ImportError, RuntimeError):
        from hpcdl.frameworks.torch.distributed import GlooGroup

        return GlooGroup(first_rank, job_size)


def make_learner(setup: "Setup") -> "Learner":
    from hpcdl.frameworks.torch.learner import TorchLearner

    return TorchLearner(setup)


def make_shard_optimizer(spec: "TrainSpec", groups: int) -> "ShardOptimizer":
    from hpcdl.frameworks.torch.shard_optimizer import TorchShardOptimizer

    return TorchShardOptimizer(spec, groups)


def make_predictor(folder: Path, card: Mapping[str, Any], samples: "Share") -> "Predictor":
    from hpcdl.frameworks.torch.predictor import TorchPredictor

    return TorchPredictor(folder, card, samples)


def preload(device: str, task: "Task | None" = None) -> Callable[[], None]:
    importlib.import_module(f"{__name__}.learner")
    from hpcdl.frameworks.torch.backend import settings_restorer

    return settings_restorer()


def check_device(group: "Group") -> tuple[str, list[str]]:
    from hpcdl.frameworks.torch.distributed import multiply_and_sum

    return multiply_and_sum(group)
