"""A trained model in the caller's own process, as `hpcdl.load_model` gives it."""

import os
import random
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.convert import Conversion, convert
from hpcdl.data.dataset import Dataset, open_dataset
from hpcdl.data.feed import Feed, Share
from hpcdl.data.manifest import StoredTime, read_manifest
from hpcdl.data.ragged import Ragged
from hpcdl.errors import HpcdlError
from hpcdl.spec.convert import ConvertSpec
from hpcdl.spec.validation import problems_with
from hpcdl.train.framework import load_framework
from hpcdl.train.inputs import pick
from hpcdl.train.model_dataset import find_description
from hpcdl.train.predict.forecaster import Lead
from hpcdl.train.predict.geometry import geometry_of
from hpcdl.train.predict.given_arrays import are_samples, load_samples, write_sources
from hpcdl.train.predict.model_source import ModelSource
from hpcdl.train.predict.samples import PredictedSamples
from hpcdl.train.predict.trained_model import Columns, TrainedModel, input_fields

Files = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_REFORM = np.datetime64("1582-10-15", "s").astype(np.int64)


class LoadedModel:
    """The output of a train step. Its framework is imported by the first `predict`."""

    def __init__(self, folder: Path) -> None:
        # Resolved, so that a rerun that repoints a step's `out` cannot swap the model.
        self._folder = folder.expanduser().resolve()
        self._source = ModelSource(self._folder)
        self._card = self._source.card
        if not (described := find_description(self._source.folder, self._card)):
            raise HpcdlError(
                f"{folder} is from an older hpcdl and needs its dataset, which is no longer at "
                f"{self._card['spec']['data']}; train again with --force"
            )
        self._like, self._manifest = open_dataset(described), read_manifest(described)
        self._model: TrainedModel | None = None
        self._batch_size = self._source.batch_size
        self._inputs = input_fields(self._card)

    def __repr__(self) -> str:
        return f"<{self._card['framework']} model {self._folder}, of {', '.join(self._inputs) or 'all fields'}>"

    def predict(self, data: Files | Mapping[str, Any], *, rollout: int | None = None, **keys: Any) -> Columns:
        """The predictions by target, in the source's units, with a row for each sample whose inputs `data` has.

        `data` is a file, a glob or a list of them; an xarray Dataset or a mapping of the sources' names to arrays; or
        a mapping of the model's inputs to samples. With `rollout`, the second axis has so many steps from each sample.
        `keys` are those of a convert step, such as `reader`. Dated data also gives `time`, when a prediction is valid.
        The samples of a ragged field, whether given or predicted, are a list of arrays.
        An ensemble gives its members' mean, and their standard deviation as `TARGET_spread`.
        """
        if rollout is not None and (type(rollout) is not int or rollout < 1):
            raise HpcdlError(f"rollout: expected a number of steps from 1, not {rollout!r}")
        if isinstance(data, Mapping) and self._inputs and are_samples(data, self._like, self._manifest, self._inputs):
            if rollout or keys:
                raise HpcdlError(f"predict: '{next(iter(keys), 'rollout')}' needs files or sources, not samples")
            return self._from_samples(load_samples(data, self._like, self._inputs))
        with tempfile.TemporaryDirectory(prefix="hpcdl-") as name:
            scratch, is_mapping = Path(name), isinstance(data, Mapping)
            files = write_sources(data, self._manifest, scratch) if isinstance(data, Mapping) else data
            dataset = self._convert([files] if isinstance(files, str | os.PathLike) else files, keys, scratch)
            return self._from_dataset(dataset, "the mapping" if is_mapping else str(data), rollout)

    def _convert(self, files: Sequence[str | os.PathLike[str]], keys: dict[str, Any], scratch: Path) -> Dataset:
        """Converts files like the training's dataset. They are joined to one series if the files of that were."""
        runs = self._manifest["series"]["runs"] if "series" in self._manifest else []
        keys = {"join": any(len(run) > 1 for run in runs), **keys, "like": str(self._like.path)}
        keys["files"] = [os.fspath(file) for file in files]
        for place, problem in problems_with(ConvertSpec, keys).items():
            raise HpcdlError(f"predict: {'.'.join(map(str, place))}{': ' * bool(place)}{problem}")
        (out := scratch / "dataset").mkdir()
        with ThreadPoolExecutor(1) as pool:
            job = Conversion(base=Path.cwd(), out=out, work=scratch / "work", executor=pool, workers=1)
            _warn(convert(ConvertSpec.model_validate(keys), job).get("warnings", []))
        return open_dataset(out, forecasts=True)

    def _built(self, samples: Share) -> TrainedModel:
        if not self._model:
            with _keeping_global_state():
                self._model = self._source.load(load_framework(self._card["framework"]), samples)
        return self._model

    def _from_samples(self, arrays: Columns) -> Columns:
        count = len(next(iter(arrays.values())))
        everything = Share(arrays, np.arange(count), count)
        # The samples have been normalized once, for all members.
        self._source.checked_fields(self._like, str(self._like.path))
        self._built(pick(everything, range(min(count, 3))))
        forecaster = self._source.forecaster(self._like, None)
        batches = (range(count)[at : at + self._batch_size] for at in range(0, count, self._batch_size))
        shares = (pick(everything, batch) for batch in batches)
        found = _collect(count, None, ((share.indices, forecaster.without_truth(share.arrays)) for share in shares))
        _warn(self._source.warnings)
        return found

    def _from_dataset(self, dataset: Dataset, label: str, steps: int | None) -> Columns:
        fields = self._source.checked_fields(dataset, label)
        indices = PredictedSamples([dataset], self._inputs or fields).indices(0)
        if not len(indices):
            raise HpcdlError(f"{label} has too few rows for the model's inputs, {', '.join(self._inputs)}")
        files, places = dataset.origins(indices)
        runs = read_manifest(dataset.path)["series"]["runs"]
        in_order = list(dict.fromkeys(file for run in runs for file, *_ in run))
        indices = indices[np.lexsort((places, np.argsort(in_order)[np.searchsorted(sorted(in_order), files)]))]
        first = Share(dataset.take(indices[:3], dataset.sources_of(fields)), indices[:3], len(indices[:3]))
        model = self._built(Feed(dataset, fields, 0, [0]).unlike_samples() or first)
        forecaster = self._source.forecaster(dataset, steps)

        def leads() -> Iterator[tuple[np.ndarray, Lead]]:
            for rows in np.split(np.arange(len(indices)), range(self._batch_size, len(indices), self._batch_size)):
                arrays = dataset.take(indices[rows], list(dict.fromkeys(forecaster.fields)))
                yield from ((rows, lead) for lead in forecaster.leads(indices[rows], arrays))

        found = _collect(len(indices), steps, leads())
        _warn([*self._source.warnings, *(forecaster.rollout.warnings if forecaster.rollout else [])])
        if dataset.time_units is not None and model.targets:
            target = geometry_of(next(iter(model.targets.values()))["field"], dataset.path, self._like.path)
            rows = forecaster.rollout.rows if forecaster.rollout else 0
            times = [dataset.times(indices, (target.shift if target else 0) + rows * n) for n in range(steps or 1)]
            dates = _as_dates(np.stack(times, axis=1), read_manifest(dataset.path)["time"])
            found.setdefault("time", dates if steps else dates[:, 0])
        return found


def _collect(samples: int, steps: int | None, leads: Iterable[tuple[np.ndarray, Lead]]) -> Columns:
    """Joins the outputs of consecutive batches, each given with its rows. A ragged one becomes a list of arrays."""
    found: Columns = {}
    for rows, lead in leads:
        for name, values in lead.columns().items():
            if isinstance(values, Ragged):
                found.setdefault(name, []).extend(values)
                continue
            if name not in found:
                found[name] = np.empty((samples, *([steps] if steps else []), *values.shape[1:]), values.dtype)
            found[name][(rows, lead.number) if steps else rows] = values
    return found


def _as_dates(times: np.ndarray, time: StoredTime) -> np.ndarray:
    """Times as NumPy's dates in the usual calendar, and as cftime's in another.

    Those that are no dates stay numbers.
    """
    if "seconds" not in time:
        return times
    factor, offset = time["seconds"]
    seconds = np.round(times * factor + offset, 3)
    if time["calendar"] == "proleptic_gregorian" or (time["calendar"] == "standard" and not np.any(seconds < _REFORM)):
        return (1000 * seconds).round().astype("datetime64[ms]")
    import cftime

    return cftime.num2date(seconds, "seconds since 1970-01-01", time["calendar"])


def _warn(texts: Sequence[str]) -> None:
    for text in texts:
        warnings.warn(text, stacklevel=4)


@contextmanager
def _keeping_global_state() -> Iterator[None]:
    """A block that restores the caller's random state and visible GPUs, which building a model changes."""
    states, environment = (random.getstate(), np.random.get_state()), dict(os.environ)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
            os.environ.pop(name, None)
            os.environ.update({name: environment[name]} if name in environment else {})
