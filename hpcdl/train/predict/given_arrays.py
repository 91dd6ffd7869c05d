"""Arrays that a caller gives to a loaded model: the variables of a file, or samples of the model's inputs."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from hpcdl.data.dataset import Dataset
from hpcdl.data.manifest import Manifest
from hpcdl.data.normalize import Normalizer
from hpcdl.data.ragged import Ragged
from hpcdl.errors import HpcdlError, suggest
from hpcdl.spec.field import FieldSpec


def are_samples(data: Mapping[str, Any], like: Dataset, manifest: Manifest, inputs: Sequence[str]) -> bool:
    """Whether the keys name fields and not sources. Where a field has its source's name, only a window tells."""
    recipe, fields = manifest["recipe"]["fields"], _changing(like, inputs)
    sources = {path for name in fields for path in _sources(recipe, name)}
    has_lists = any(isinstance(data.get(name), list | tuple) for name in fields if name in like.ragged)
    if sources and sources <= data.keys() and not has_lists:
        windows = [name for name in fields if name in data and recipe[name].get("window")]
        return bool(windows) and all(np.shape(data[name])[1:] == like.shapes[name] for name in windows)
    if not set(fields) - like.clocks <= data.keys():
        raise HpcdlError(
            f"predict: the mapping needs the sources {', '.join(sorted(sources))}, or samples of the model's inputs "
            f"{', '.join(fields)}; it has {', '.join(map(str, data)) or 'nothing'}"
        )
    return True


def write_sources(data: Mapping[str, Any], manifest: Manifest, folder: Path) -> Path:
    """Writes the caller's sources to a file.

    Plain arrays get the dimensions and units that their sources had, and `time` may hold their dates.
    """
    if data and all(hasattr(each, "to_netcdf") for each in data.values()):
        import xarray

        xarray.Dataset(dict(data)).drop_encoding().to_netcdf(path := folder / "arrays.nc")
        return path
    dims = {
        source.path.lstrip("/"): manifest["recipe"].get("reference", {}).get(f"{name}/{at}", {})
        for name, spec in manifest["recipe"]["fields"].items()
        for at, source in enumerate(FieldSpec.model_validate(spec).sources)
    }
    with h5py.File(path := folder / "arrays.h5", "w") as file:
        for name, values in data.items():
            array = _filled(values)
            if array.dtype.kind == "M":
                file[name] = (array - np.datetime64(0, "s")) / np.timedelta64(1, "s")
                file[name].attrs.update(units="seconds since 1970-01-01", calendar="proleptic_gregorian")
            else:
                file[name] = array.astype(h5py.string_dtype()) if array.dtype.kind in "UO" else array
        for name, described in ((name, each) for name, each in dims.items() if name in data and each):
            if len(set(described["units"])) == 1 and described["units"][0] and name != "time":
                file[name].attrs["units"] = described["units"][0]
            for axis, (dim, role) in zip(
                file[name].dims, zip(described["dims"], described["roles"], strict=True), strict=False
            ):
                axis.label = dim
                if role == "time" and "time" in data:
                    file["time"].make_scale(dim)
                    axis.attach_scale(file["time"])
    return path


def load_samples(data: Mapping[str, Any], like: Dataset, inputs: Sequence[str]) -> dict[str, Any]:
    """Normalizes the caller's samples and adds their masks, as the loader would."""
    arrays: dict[str, Any] = {}
    owners = {mask: name for name, mask in like.masks.items()}
    for name in dict.fromkeys(owners.get(name, name) for name in like.sources_of(inputs)):
        if name not in data:
            raise HpcdlError(f"predict: the mapping lacks the input '{name}'; only with sources is it made for you")
        encoding = like.normalization[name] or {}
        ragged = _ragged(name, data[name], like) if name in like.ragged else None
        values = _filled(data[name]) if ragged is None else ragged.values
        if ragged is None and (values.shape[1:] != like.shapes[name] or not values.ndim or not len(values)):
            wanted = ", ".join(["samples", *map(str, like.shapes[name])])
            raise HpcdlError(f"predict: '{name}' has the shape {values.shape}, but the model takes ({wanted})")
        if "classes" in encoding and values.dtype.kind in "UO":
            values = _numbered(name, values, encoding["classes"])
        missing = np.isnan(values)
        if "normalize" in encoding:
            values = Normalizer(encoding, like.shapes[name]).apply(values)
        own = {name: np.where(missing, 0, values).astype(like.dtypes[name])}
        if name in like.masks:
            own[like.masks[name]] = (~missing).astype(np.float32)
        elif missing.any():
            raise HpcdlError(f"predict: '{name}' has missing values, and no mask; give its source, or fill them")
        arrays |= {
            key: each if ragged is None else Ragged(each, ragged.counts, like.ragged[key]) for key, each in own.items()
        }
    if len(counts := {len(each) for each in arrays.values()}) > 1:
        raise HpcdlError(f"predict: the inputs have different numbers of samples: {sorted(counts)}")
    for name, array in arrays.items():
        if (indexed := like.ragged.get(name)) and (found := array.first_outside(arrays[indexed])):
            raise HpcdlError(f"predict: sample {found[0]} of '{name}': {found[1]}")
    return arrays


def _ragged(name: str, given: Any, like: Dataset) -> Ragged:
    row = like.shapes[name][1:]
    samples = list(map(_filled, given)) if isinstance(given, list | tuple | np.ndarray) else []
    samples = [each if each.size else np.zeros((0, *row), each.dtype) for each in samples]
    if not samples or any(not each.ndim or each.shape[1:] != row for each in samples):
        wanted = ", ".join(["rows", *map(str, row)])
        raise HpcdlError(f"predict: '{name}' is ragged, so give a list with an array of ({wanted}) for each sample")
    return Ragged.of(samples)


def _numbered(name: str, texts: np.ndarray, classes: list[str]) -> np.ndarray:
    numbers = {text: number for number, text in enumerate(classes)}
    for text in set(texts.ravel().tolist()) - numbers.keys():
        raise HpcdlError(f"predict: '{name}' has no class '{text}'{suggest(text, classes)}")
    return np.vectorize(numbers.get)(texts)


def _filled(values: Any) -> np.ndarray:
    """An array with NaN in place of the masked values that netCDF4 gives."""
    return (
        values.astype(np.result_type(values, np.float32)).filled(np.nan)
        if np.ma.is_masked(values)
        else np.asarray(values)
    )


def _changing(like: Dataset, inputs: Sequence[str]) -> list[str]:
    owners = {mask: name for name, mask in like.masks.items()}
    fields = list(dict.fromkeys(owners.get(name, name) for name in inputs))
    return [name for name in fields if name not in like.static] or fields


def _sources(recipe: Mapping[str, Any], name: str) -> Iterator[str]:
    spec = FieldSpec.model_validate(recipe[name])
    yield from (source.path.lstrip("/") for source in spec.sources if source.path)
    for other in spec.from_:
        yield from _sources(recipe, other)
