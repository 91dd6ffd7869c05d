"""The maps in comparison.json: prediction and truth of one sample, north up, and small enough to draw."""

import base64
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from hpcdl.train.predict.geometry import Geometry

_MOST_CELLS, _MOST_CHANNELS, _LEAST_SIDE = 8192, 4, 3


def describe_maps(
    name: str, geometry: Geometry, origin: tuple[int, int], predicted: np.ndarray, truth: np.ndarray
) -> Iterator[dict[str, Any]]:
    """Yields the map of a target with two axes, or one for each of its first channels. NaN is left blank."""
    shape = geometry.shape[: -1 if geometry.channels else None]
    axes = [axis for axis, length in enumerate(shape) if length > 1]
    if len(axes) != 2 or min(shape[axis] for axis in axes) < _LEAST_SIDE or predicted.size != math.prod(geometry.shape):
        return
    sides = _sides(geometry, geometry.values(*origin), axes)
    both = np.stack([each.reshape(*(shape[axis] for axis in axes), -1) for each in (predicted, truth)])
    both = both if sides[0]["axis"] == axes[0] else both.swapaxes(1, 2)
    stride = math.ceil(math.sqrt(math.prod(shape) / _MOST_CELLS))
    both = both[:, :: sides[0]["direction"] * stride, :: sides[1]["direction"] * stride]
    for at, channel in enumerate((geometry.channels or [""])[:_MOST_CHANNELS]):
        yield {
            "target": name,
            "channel": channel,
            "units": geometry.units(at if channel else None),
            "shape": list(both.shape[1:3]),
            "stride": stride,
            "y": _ends(sides[0], stride),
            "x": _ends(sides[1], stride),
            "predicted": _encoded(both[0, ..., at]),
            "true": _encoded(both[1, ..., at]),
        }


def _sides(geometry: Geometry, values: dict[str, np.ndarray], axes: list[int]) -> list[dict[str, Any]]:
    """The axis that runs down the map, and that which runs across. Without coordinates it is drawn like an image."""

    def along(name: str | None, axis: int) -> np.ndarray | None:
        if name not in values or axis not in (own := geometry.axes_of(name)) or values[name].dtype.kind not in "iuf":
            return None
        line = values[name][tuple(slice(None) if each == axis else geometry.shape[each] // 2 for each in own)]
        return line.astype(np.float64) if np.isfinite(line).all() else None

    def extent(name: str | None, axis: int) -> float:
        return 0.0 if (line := along(name, axis)) is None else float(np.ptp(line))

    latitude = geometry.named("latitude")
    is_turned = extent(latitude, axes[1]) > extent(latitude, axes[0])
    is_turned |= not latitude and [geometry.dims[axis].lower() for axis in axes] == ["x", "y"]
    sides = []
    for axis, role, sign in zip(axes[::-1] if is_turned else axes, ("latitude", "longitude"), (-1, 1), strict=True):
        names = [geometry.named(role), *(name for name in values if geometry.axes_of(name) == [axis])]
        name, line = next(((n, line) for n in names if (line := along(n, axis)) is not None), ("", None))
        rises = line is None or np.median(np.diff(line)) >= 0
        direction = 1 if line is None else sign if rises else -sign
        in_degrees = name and not geometry.coordinates[name]["units"].startswith("rad")
        sides.append(
            {
                "axis": axis,
                "role": geometry.roles.get(name, "") if in_degrees else "",
                "values": line,
                "direction": direction,
            }
        )
    return sides


def _ends(side: dict[str, Any], stride: int) -> dict[str, Any] | None:
    """The coordinate of the first and the last row or column that is drawn."""
    if side["values"] is None:
        return None
    return {"role": side["role"], "ends": side["values"][:: side["direction"] * stride][[0, -1]].tolist()}


def _encoded(values: np.ndarray) -> str:
    """A map's values as little-endian float32, row by row, in Base64."""
    with np.errstate(over="ignore"):
        return base64.b64encode(values.real.astype("<f4").tobytes()).decode()
