"""Workflows for scientific deep learning. This module is the whole Python interface; all else may change."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcdl.errors import HpcdlError

if TYPE_CHECKING:
    from hpcdl.data.dataset import Dataset
    from hpcdl.train.predict.loaded_model import LoadedModel

__all__ = ["HpcdlError", "load_model", "open_dataset", "run", "status"]


def run(
    path: str | os.PathLike[str],
    site: str | os.PathLike[str] | None = None,
    dir: str | os.PathLike[str] | None = None,
    params: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Runs or resumes a workflow file, or goes on with a run directory, and returns its `status` at the end.

    A mistake in the files raises HpcdlError before anything runs. A step that fails does not raise: look at "state".
    """
    from hpcdl.engine.driver import driving, follow
    from hpcdl.engine.planning import RunOptions
    from hpcdl.report.write import reporting
    from hpcdl.spec.params import plain_values
    from hpcdl.tracking.processes import tracking

    options = RunOptions(
        Path(path), os.fspath(site) if site else None, Path(dir) if dir else None, plain_values(params or {})
    )
    with tracking(reporting(driving(options))) as begun:
        return status(follow(begun, lambda _: None).dir.path)


def status(dir: str | os.PathLike[str]) -> dict[str, Any]:
    """What `hpcdl status --json` prints."""
    from hpcdl.engine.status import view_run
    from hpcdl.store.run_dir import RunDir

    return view_run(RunDir(Path(dir))).as_json()


def open_dataset(path: str | os.PathLike[str], split: str = "train", raw: bool = False) -> "Dataset":
    """One split of a converted dataset. With `raw`, samples are not normalized."""
    from hpcdl.data import dataset

    return dataset.open_dataset(Path(path), split, raw)


def load_model(path: str | os.PathLike[str]) -> "LoadedModel":
    """The model in a train step's output. Its `predict` takes files or arrays, and runs in this process."""
    from hpcdl.train.predict.loaded_model import LoadedModel

    return LoadedModel(Path(path))
