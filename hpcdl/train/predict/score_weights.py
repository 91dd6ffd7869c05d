"""The weight of each value of a target in the scores: the training's, times the area that the value stands for."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hpcdl.data.dataset import Dataset
from hpcdl.errors import HpcdlError
from hpcdl.train.predict.geometry import Geometry, without_ones


@dataclass(frozen=True)
class ScoreWeights:
    """The weights of one target: a field, the cosine of a latitude, or their product."""

    target: Geometry
    field: str | None = None
    layout: tuple[int, ...] = ()
    """The shape in which a sample of `field` broadcasts against one of the target."""
    latitude: str | None = None

    @property
    def label(self) -> str:
        return " times ".join(filter(None, [self.field, self.latitude and f"cos({self.latitude})"]))

    def of(self, dataset: Dataset, indices: np.ndarray, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        """The weights of these samples, in the target's shape. A weight that is missing counts as 0."""
        weights = np.ones(())
        if self.field:
            weights = arrays[self.field].reshape(len(indices), *self.layout).astype(np.float64)
        if self.latitude:
            origins = zip(*dataset.origins(indices if self.target.varies else indices[:1]), strict=True)
            weights = weights * np.stack([self._area(self.latitude, *map(int, origin)) for origin in origins])
        return np.broadcast_to(np.where(np.isnan(weights), 0.0, weights), (len(indices), *self.target.shape))

    def _area(self, name: str, file: int, index: int) -> np.ndarray:
        target = self.target
        latitudes, axes = target.values(file, index)[name].astype(np.float64), target.axes_of(name)
        angles = latitudes if target.coordinates[name]["units"].startswith("rad") else np.deg2rad(latitudes)
        layout = [length if axis in axes else 1 for axis, length in enumerate(target.shape)]
        return np.maximum(np.cos(angles), 0).reshape(layout)


def weights_layout(dataset: Dataset, field: str, target: Geometry) -> tuple[int, ...]:
    """The shape in which a field of weights broadcasts against the target.

    Weights with fewer axes than the target are for its first or its last ones, as in the losses.
    """
    is_ragged = field in dataset.ragged
    if is_ragged and not target.ragged:
        raise HpcdlError(f"the weights '{field}' are ragged, and it is not")
    own, shape = dataset.shapes[field][is_ragged:], target.shape
    if without_ones(own) == without_ones(shape):
        return shape
    ones, dims = (1,) * (len(shape) - len(own)), dataset.dims[field][is_ragged:]
    forms = [own + ones, ones + own]
    if all(dims) and target.dims[len(ones) :] == dims:
        forms.reverse()
    for form in forms:
        if len(form) == len(shape) and all(mine in (1, theirs) for mine, theirs in zip(form, shape, strict=True)):
            return form
    raise HpcdlError(f"the weights '{field}' have the shape {own}, which does not fit its {shape}")


def choose_weights(
    dataset: Dataset, name: str, target: Geometry, field: str | None, area: bool, warnings: list[str]
) -> ScoreWeights | None:
    """The weights for a target's scores, if any.

    `field` has the training's weights. If they cannot be used, that is added to the `warnings`.
    """
    layout: tuple[int, ...] = ()
    try:
        if field and field not in dataset.shapes:
            raise HpcdlError(f"the data lacks the field '{field}'")
        layout = weights_layout(dataset, field, target) if field else ()
    except HpcdlError as error:
        warnings.append(f"'{name}' is scored without the training's weights: {error}")
        field = None
    latitude = target.named("latitude") if area else None
    return ScoreWeights(target, field, layout, latitude) if field or latitude else None
