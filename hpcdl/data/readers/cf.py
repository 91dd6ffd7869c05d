"""Fill values, valid ranges and packing, as NetCDF's and the CF conventions define them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hpcdl.data.readers.base import TEXT, Region, Variable, as_text, plain
from hpcdl.errors import HpcdlError

FILL_ATTRIBUTES = ("_FillValue", "missing_value")
ATTRIBUTES = (*FILL_ATTRIBUTES, "scale_factor", "add_offset", "valid_range", "valid_min", "valid_max", "_Unsigned")

# What the NetCDF library leaves where nothing was written. Its guide says not to assume one for bytes.
DEFAULT_FILLS = {
    "int16": -32767,
    "uint16": 65535,
    "int32": -2147483647,
    "uint32": 4294967295,
    "int64": -9223372036854775806,
    "uint64": 18446744073709551614,
    "float32": 9.969209968386869e36,
    "float64": 9.969209968386869e36,
}


def decoded(variable: Variable, attributes: Mapping[str, Any], default_fill: float | None = None) -> Variable:
    """A variable whose fill values and invalid values are missing, and whose packed values are unpacked."""
    stored = variable.dtype
    given = {key: attributes[key] for key in ATTRIBUTES if key in attributes}
    if stored.kind not in "iuf" or variable.jagged is not None or not (given or default_fill is not None):
        return variable
    unsigned = as_text(np.ravel(given.pop("_Unsigned", ""))[0]).lower()
    kind = stored.kind if stored.kind == "f" else {"true": "u", "false": "i"}.get(unsigned, stored.kind)
    packed = np.dtype(f"{kind}{stored.itemsize}")
    if default_fill is not None and packed == stored:
        given.setdefault("_FillValue", np.array(default_fill, stored))
    numbers = {key: _numbers(key, value) for key, value in given.items()}
    scale, offset = (numbers.pop(key, None) for key in ("scale_factor", "add_offset"))
    factors = [factor for factor in (scale, offset) if factor is not None]
    dtype = np.result_type(packed, np.float32, *factors) if factors else packed

    def as_packed(values: np.ndarray) -> np.ndarray:
        if kind == "f":
            with np.errstate(over="ignore"):
                return values.astype(packed)
        if values.dtype.kind in "iu" and packed != stored:
            return values.astype(packed) if values.dtype.itemsize == stored.itemsize or values.min() < 0 else values
        return values

    fills = [fill for key in FILL_ATTRIBUTES if key in numbers for fill in as_packed(numbers[key])]
    if len(limits := numbers.get("valid_range", np.empty(0))) not in (0, 2):
        raise HpcdlError(f"its valid_range has {len(limits)} numbers instead of 2")
    low, high = (limits[:1], limits[1:]) if len(limits) else (numbers.get("valid_min"), numbers.get("valid_max"))

    def read(region: Region) -> np.ndarray:
        block = variable.read(region)
        raw, missing = np.ma.getdata(block).view(packed), np.ma.getmaskarray(block).copy()
        values = raw.astype(dtype, copy=bool(factors))
        if scale is not None:
            values *= scale[0]
        if offset is not None:
            values += offset[0]
        for fill in fills:
            missing |= raw == fill
        for limit, beyond, sign in ((low, np.less, -1), (high, np.greater, 1)):
            if limit is None:
                continue
            if factors and kind != "f" and limit.dtype.kind == "f":
                # A float limit on packed integers is in unpacked units; packing moved values by up to half a step.
                missing |= beyond(values, limit[0] + sign * (0.5 if scale is None else abs(scale[0]) / 2))
            else:
                missing |= beyond(raw, as_packed(limit)[0])
        if not missing.any():
            return values
        return np.where(missing, dtype.type(np.nan), values) if dtype.kind == "f" else np.ma.array(values, mask=missing)

    return replace(variable, dtype=dtype, read=read)


def _numbers(key: str, value: Any) -> np.ndarray:
    array = np.ravel(value)
    try:
        if array.dtype.kind not in "iuf":
            array = np.array(" ".join(map(as_text, array.tolist())).replace(",", " ").split(), np.float64)
        if array.size:
            return plain(array)
    except ValueError:
        pass
    raise HpcdlError(f"its attribute {key} is {value!r}, which is not a number")


def joined_characters(shape: tuple[int, ...], stored: Any, dims: tuple[str, ...]) -> Variable:
    """A variable of text, from NetCDF's classic form in which the last axis runs over the characters."""

    def read(region: Region) -> np.ndarray:
        characters = np.ascontiguousarray(stored[(*region, slice(None))])
        return plain(characters.view(f"S{shape[-1]}")[..., 0])

    return Variable(shape[:-1], TEXT, read, dims[:-1])
