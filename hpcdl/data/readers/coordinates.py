"""Finds the coordinates of a variable, by NetCDF's and the CF conventions and by HDF5's dimension scales."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hpcdl.data.readers.base import TEXT, Coordinate, Reader, Variable, as_text
from hpcdl.errors import HpcdlError

_NAMES = {
    "time": ("time", "t", "times", "valid_time", "time_counter", "date", "xtime", "ocean_time"),
    "latitude": ("lat", "latitude", "lats", "nav_lat"),
    "longitude": ("lon", "longitude", "lons", "long", "nav_lon"),
    "level": ("lev", "level", "levels", "plev", "pressure_level", "isobaricinhpa"),
}
_ROLES = {name: role for role, names in _NAMES.items() for name in names}
_UNITS = {"latitude": r"degrees?[_ ]?n(orth)?", "longitude": r"degrees?[_ ]?e(ast)?", "time": r".* since .*"}
_UNIX_SECONDS = "seconds since 1970-01-01"
_DIGITS_OF_DATE = re.compile(r"(1[89]\d\d|2[0-2]\d\d)(\d\d)(\d\d)?(\d\d)?")


def role_of(name: str) -> str:
    """The word that the different names of one dimension have in common: 'latitude' for 'lat' and 'Latitude'."""
    return _ROLES.get(name.lower(), name.lower())


def with_coordinates(reader: Reader, name: str, variable: Variable) -> Variable:
    """The variable with its coordinates, and with what its attributes say of its units."""
    if not (variable.dims or variable.units) or variable.coordinates:
        return variable
    attributes = reader.attributes(name) or {}
    found: dict[str, Coordinate] = {}
    for candidates, axis in _candidates(variable, attributes):
        for path in (path for candidate in candidates for path in _paths(name, candidate)):
            if coordinate := _read(reader, path, variable, axis):
                found.setdefault(path, coordinate)
                break
    kind = f"{_text(attributes, 'units_metadata')} {_text(attributes, 'standard_name')}"
    return replace(
        variable,
        coordinates=tuple(found.values()),
        calendar=_text(attributes, "calendar"),
        is_difference=bool(re.search("difference|anomaly", kind)),
    )


def _candidates(variable: Variable, attributes: Mapping[str, Any]) -> Iterator[tuple[list[str], int | None]]:
    """The names that each coordinate may have, with the axis that it is the dimension's own coordinate of."""
    for axis, dim in enumerate(variable.dims):
        # Beside a dimension called time, t is more often a temperature.
        others = [name for name in _NAMES.get(role_of(dim), ()) if name != "t"]
        names = [*variable.scales[axis : axis + 1], dim, *others]
        yield [name for name in dict.fromkeys(names) if name], axis
    for name in _text(attributes, "coordinates").split():
        yield [name], None
    if len(variable.dims) > 1 and "time" not in map(role_of, variable.dims):
        yield ["time", "valid_time"], None


def _paths(variable: str, name: str) -> list[str]:
    """The paths at which to look for a name: in the variable's group, and then in those above it."""
    if name.startswith("/"):
        return [name[1:]]
    groups = variable.split("/")[:-1]
    return ["/".join([*groups[:depth], name]) for depth in range(len(groups), -1, -1)]


def _read(reader: Reader, path: str, owner: Variable, axis: int | None) -> Coordinate | None:
    try:
        stored = reader.coordinate(path)
    except HpcdlError:
        return None  # such as complex numbers, which no point is known by
    if stored is None or stored.jagged is not None or 0 in stored.shape:
        return None
    name = path.rpartition("/")[2]
    if axis is not None:
        is_attached = f"/{path}" in owner.scales or stored.dims in ((), (owner.dims[axis],))
        axes = [axis] if is_attached else []
    else:
        axes = [owner.dims.index(dim) for dim in stored.dims if dim in owner.dims]
    # A file of one time often gives that time a dimension which its variables lack.
    is_single = axis is None and not axes and stored.shape == (1,)
    if stored.shape != tuple(owner.shape[each] for each in axes) and not is_single:
        return None
    if path not in reader.coordinate_values:
        reader.coordinate_values[path] = stored.read(tuple(slice(0, size) for size in stored.shape))
    values: Any = np.ma.asanyarray(reader.coordinate_values[path])
    if np.ma.is_masked(values):
        values = values.filled("") if stored.dtype == TEXT else values.astype(float).filled(np.nan)
    attributes = reader.attributes(path) or {}
    coordinate = Coordinate(
        name=name,
        axes=tuple(axes),
        values=np.asarray(values).reshape(() if is_single else stored.shape),
        units=stored.units.strip(),
        calendar=_text(attributes, "calendar"),
        role=_role(name, stored.units, attributes),
        is_dimension=axis is not None,
        path=path,
    )
    return _as_time(coordinate) if coordinate.role == "time" else coordinate


def _role(name: str, units: str, attributes: Mapping[str, Any]) -> str:
    standard = _text(attributes, "standard_name")
    if standard in _NAMES:
        return standard
    if units.startswith("datetime64") or _text(attributes, "axis") == "T":
        return "time"
    return next((role for role, form in _UNITS.items() if re.fullmatch(form, units.strip().lower())), role_of(name))


def _as_time(coordinate: Coordinate) -> Coordinate:
    """Turns dates that are stored as NumPy's, as text or as digits (20200131) into seconds since 1970."""
    values, units = coordinate.values, coordinate.units
    try:
        if units.startswith("datetime64") and not np.isnan(values).any():
            seconds = _seconds(values.astype(np.int64).astype(units))
        elif values.dtype.kind == "U":
            seconds = _seconds(np.char.rstrip(np.char.replace(values, "_", "T"), "Z").astype("datetime64[us]"))
        elif (not units or re.search("(?i)%Y|yyyy", units)) and np.isfinite(values).all():
            dates = np.array([_spell_date(int(number)) for number in values.flat], "datetime64[s]")
            seconds = _seconds(dates).reshape(values.shape) + np.round(values % 1 * 86400)
        else:
            return coordinate
    except ValueError:
        return replace(coordinate, role="label") if values.dtype.kind == "U" else coordinate
    return replace(coordinate, values=np.asarray(seconds), units=_UNIX_SECONDS, calendar="proleptic_gregorian")


def _spell_date(number: int) -> str:
    if not (digits := _DIGITS_OF_DATE.fullmatch(str(number))):
        raise ValueError(number)
    return f"{digits[1]}-{digits[2]}-{digits[3] or '01'}T{digits[4] or '00'}"


def _seconds(dates: np.ndarray) -> np.ndarray:
    return (dates.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def _text(attributes: Mapping[str, Any], key: str) -> str:
    return " ".join(map(as_text, np.ravel(attributes[key]).tolist())).strip() if key in attributes else ""
