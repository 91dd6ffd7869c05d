"""Small gridded files in each container that has coordinates."""

import re

import h5py
import netCDF4
import numpy as np
import zarr

from hpcdl.spec.document import parse_document

HOURS = "hours since 2020-01-01"
CONTAINERS = ("NETCDF4", "NETCDF3_64BIT_DATA", "zarr", "scales")


def write(path, values, axes, *, name="t", container="NETCDF4", others=None, chunks=None, **attributes):
    """`axes` has each dimension's points, alone or with attributes. `others` has (dims, values, attributes)."""
    axes = {dim: each if isinstance(each, tuple) else (each, {}) for dim, each in axes.items()}
    shape = [len(points) for points, _ in axes.values()]
    arrays = {dim: ((dim,), np.asarray(points), own) for dim, (points, own) in axes.items()}
    arrays |= {**(others or {}), name: (tuple(axes), np.broadcast_to(values, shape), attributes)}
    if container == "zarr":
        group = zarr.open_group(path, mode="w")
        for key, (dims, array, own) in arrays.items():
            config = {"write_empty_chunks": key == name}
            size = chunks if chunks and key == name else "auto"
            group.create_array(
                key, data=np.array(array), dimension_names=dims, attributes=own, config=config, chunks=size
            )
    elif container == "scales":
        with h5py.File(path, "w") as file:
            for key, (_, array, own) in arrays.items():
                file.create_dataset(f"scales/{key}" if key in axes else key, data=array).attrs.update(own)
            for axis, dim in enumerate(axes):
                file[f"scales/{dim}"].make_scale()
                file[name].dims[axis].attach_scale(file[f"scales/{dim}"])
    else:
        with netCDF4.Dataset(path, "w", format=container) as file:
            for dim, size in zip(axes, shape, strict=True):
                file.createDimension(dim, size)
            for key, (dims, array, own) in arrays.items():
                variable = file.createVariable(key, array.dtype, dims)
                variable[:] = array
                variable.setncatts(own)


def with_proposals(shown):
    """The keys that `inspect` printed, with those that it put in comments."""
    return parse_document(re.sub(r"# (?=\w+: \{)", "", shown[shown.index("\nfields:") :]), "inspect").data


def series(path, times, values=None, *, since=HOURS, calendar="standard", **keys):
    """A variable along time alone. Its values are the times, unless others are given."""
    axis = (np.array(times, float), {"units": since, "calendar": calendar})
    write(path, np.array(times if values is None else values, float), {"time": axis}, **keys)


def maps(path, values, *, times=(0,), lat=(60, 0, -60), lon=(0, 90, 180, 270), **keys):
    axes = {
        "time": (np.array(times, float), {"units": HOURS}),
        "lat": (np.array(lat, float), {"units": "degrees_north"}),
        "lon": (np.array(lon, float), {"units": "degrees_east"}),
    }
    write(path, np.asarray(values, float), axes, **keys)
