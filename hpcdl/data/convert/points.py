"""Compares coordinates: whether two files have the same points, and in which order."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hpcdl.data.convert.units import IncompatibleUnits, UnknownUnits, conversion
from hpcdl.data.readers.base import Coordinate

Pair = tuple[Coordinate, Coordinate]
"""A file's coordinate, and the one that it is compared with."""


def in_units_of(own: Coordinate, other: Coordinate) -> Coordinate | None:
    """A coordinate in the units of another, or None if the two are different quantities.

    Where units are absent or unknown, it is returned as it is.
    """
    if (own.values.dtype.kind == "U") != (other.values.dtype.kind == "U"):
        return None
    try:
        change = conversion(own.units, other.units, own.calendar, other.calendar)
    except UnknownUnits:
        return own
    except IncompatibleUnits:
        return None
    values = own.values if own.values.dtype.kind == "U" else change.apply(own.values)
    return replace(own, values=values, units=other.units, calendar=other.calendar)


def are_same(own: Coordinate, other: Coordinate) -> bool:
    """Whether two coordinates have the same points in the same order."""
    if own.values.shape != other.values.shape or not (converted := in_units_of(own, other)):
        return False
    if np.array_equal(converted.values, other.values, equal_nan=other.values.dtype.kind != "U"):
        return True
    if other.values.dtype.kind == "U":
        return False
    distance = converted.values.astype(np.float64) - other.values
    if _is_longitude(other):
        distance = (distance + 180) % 360 - 180
    both_missing = np.isnan(converted.values) & np.isnan(other.values)
    return bool(((np.abs(distance) <= _tolerance(other.values)) | both_missing).all())


def find_points(pairs: Sequence[Pair]) -> np.ndarray | None:
    """For each point of the second coordinates, its index in the first, or None unless each is there once.

    All lie along one axis. Several name a point together, as a station's latitude and longitude do.
    """
    own_codes, wanted_codes = [], []
    for own, other in pairs:
        if not (converted := in_units_of(own, other)):
            return None
        codes = _codes(converted.values, other)
        own_codes.append(codes[0])
        wanted_codes.append(codes[1])
    count = len(own_codes[0])
    joint = np.unique(np.concatenate([own_codes, wanted_codes], axis=1), axis=1, return_inverse=True)[1].ravel()
    have, wanted = joint[:count], joint[count:]
    times = np.bincount(have, minlength=joint.max() + 1)[wanted]
    # A map may repeat its first meridian at the end.
    is_cyclic = len(pairs) == 1 and _is_longitude(pairs[0][1]) and (times > 1).sum() <= 2
    if times.min() < 1 or (times.max() > 1 and not is_cyclic):
        return None
    order = np.argsort(have, kind="stable")
    return order[np.searchsorted(have[order], wanted)]


def _codes(values: np.ndarray, other: Coordinate) -> tuple[np.ndarray, np.ndarray]:
    """Integer codes for `values` and for the values of `other`, which are equal where the points are."""
    both = np.concatenate([values, other.values])
    if both.dtype.kind == "U":
        codes = np.unique(both, return_inverse=True)[1]
    else:
        tolerance = _tolerance(other.values)
        both = (both.astype(np.float64) + tolerance) % 360 if _is_longitude(other) else both
        order, codes = np.argsort(both), np.zeros(len(both), np.int64)
        codes[order[1:]] = np.cumsum(~(np.diff(both[order]) <= tolerance))
    return codes[: len(values)], codes[len(values) :]


def _is_longitude(coordinate: Coordinate) -> bool:
    return coordinate.role == "longitude" and not coordinate.units.lower().startswith("rad")


def _tolerance(values: np.ndarray) -> float:
    """How far apart two points may be and count as one.

    It covers single precision and rounded decimals, and always stays well below the spacing of the points.
    """
    points = np.unique(values[np.isfinite(values)]).astype(np.float64)
    rounding = 4e-7 * float(np.abs(points).max(initial=0))
    if len(points) < 2 or values.ndim > 1:
        return rounding if values.dtype.kind == "f" else min(rounding, 0.25)
    spacing = float(np.diff(points).min())
    return min(max(rounding, spacing / 100), spacing / 4)
