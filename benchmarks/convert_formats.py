"""The synthetic NetCDF and CSV files that convert.py times."""

import netCDF4
import numpy as np

SHAPE = (1024, 192, 384)
ROWS = 10_000_000


def write_series(path, chunks, compressed):
    """288 MiB of temperatures, rounded to 1/64 K."""
    values = 280 + np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    with netCDF4.Dataset(path, "w") as file:
        for dim, size in zip(("time", "lat", "lon"), SHAPE, strict=True):
            file.createDimension(dim, size)
        variable = file.createVariable(
            "t", "f4", ("time", "lat", "lon"), zlib=compressed, complevel=1, chunksizes=chunks
        )
        variable[:] = np.round(values * 64) / 64


def write_table(path):
    """A whole number and four decimals in each row. A tenth is repeated, which changes none of the work."""
    rng = np.random.default_rng(0)
    numbers = zip(
        rng.integers(0, 10**6, ROWS // 10).tolist(), *rng.normal(0, 100, (4, ROWS // 10)).tolist(), strict=True
    )
    text = "".join(f"{n},{a:.5f},{b:.5f},{c:.5f},{d:.5f}\n" for n, a, b, c, d in numbers)
    with open(path, "w") as file:
        file.writelines(["n,a,b,c,d\n", *[text] * 10])
