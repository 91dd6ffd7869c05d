"""A field's dimensions, coordinates and units, as the scores and the files of predictions need them."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.coordinates import read_arrays, sample_coordinates
from hpcdl.data.manifest import Manifest, read_manifest
from hpcdl.spec.feedback import content_of


class Geometry:
    """What a dataset's manifest says about the axes of one field."""

    def __init__(self, folder: Path, manifest: Manifest, field: str) -> None:
        self._folder, self._manifest, self._stored = folder, manifest, manifest["fields"][field]
        self.ragged = bool(self._stored.get("ragged"))
        """Whether the field is ragged. All else then describes one of its rows, which has no coordinates."""
        if self.ragged:
            row: Any = {key: value for key, value in self._stored.items() if "coordinates" not in key}
            self._stored = row | {"shape": row["shape"][1:], "dims": (row.get("dims") or [])[1:]}
        stored = self._stored
        self.shape = tuple(stored["shape"])
        self.dims = tuple(stored.get("dims") or [""] * len(self.shape))
        own = (coordinate for of_file in stored.get("own_coordinates", {}).values() for coordinate in of_file.items())
        self.coordinates = dict(own) | stored.get("coordinates", {})
        self.varies = "own_coordinates" in stored or "tiles" in stored
        """Whether samples differ in their coordinates."""
        references = manifest["recipe"].get("reference", {}).values()
        self.roles = {each["name"]: each["role"] for reference in references for each in reference["chosen"]}
        content = content_of(manifest["recipe"]["fields"], field)
        self.shift = content.channels[0].shift
        """The rows from a sample's own to the field's first."""
        names = ["+".join(sorted(text for text, _ in channel.sources)) for channel in content.channels]
        names = names if all(names) and len(set(names)) == len(names) else list(map(str, range(len(names))))
        self.channels = names if content.stacked and self.shape[-1:] == (len(names),) else []
        """The sources that are stacked on its last axis."""

    def units(self, channel: int | None = None) -> str:
        """The units of the field or of one channel. Empty if they are unknown, or differ between its values."""
        units = self._stored.get("units", "")
        return units if isinstance(units, str) else "" if channel is None else units[channel]

    def named(self, role: str) -> str | None:
        """The coordinate with this role, such as 'latitude'. One that varies comes before a single value."""
        found = [name for name in self.coordinates if self.roles.get(name) == role]
        return max(found, key=lambda name: bool(self.coordinates[name]["axes"]), default=None)

    def axes_of(self, coordinate: str) -> list[int]:
        return sorted(self.coordinates[coordinate]["axes"])

    def values(self, file: int = 0, index: int = 0) -> dict[str, np.ndarray]:
        """The coordinates of the sample with this file and index."""
        return sample_coordinates(self._stored, self._arrays, file, index)

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        return read_arrays(self._folder, self._manifest)


def without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


def geometry_of(field: str, data: Path, training: Path | None) -> Geometry | None:
    """A field's geometry in the data, or in the description of the training's dataset if the data lacks the field."""
    manifest = read_manifest(data)
    if field in manifest["fields"]:
        return Geometry(data, manifest, field)
    if not training:
        return None
    trained = read_manifest(training)
    stored = trained["fields"][field]
    if any("own_coordinates" in each for each in (stored, *manifest["fields"].values())):
        stored.pop("coordinates", None)  # these files may cover other points
        stored.pop("own_coordinates", None)
    return Geometry(training, trained, field)
