"""Conversion of a NetCDF file that is chunked along time, and of a large CSV file.

    python -m benchmarks convert_chunks|convert_csv [--folder SCRATCH] [--repeats N]

The data is synthetic. Every contender is a fresh process with two workers or threads, timed from start to end.
"""

import argparse
import compileall
import sys
import tempfile
from pathlib import Path

import netCDF4
import numpy as np

from benchmarks.convert import HERE, converter, race
from benchmarks.results import at_most, report_ratio

SHAPE = (1024, 192, 384)
ROWS = 10_000_000
READ_CSV = "import sys, pyarrow, pyarrow.csv; pyarrow.set_cpu_count(2); pyarrow.csv.read_csv(sys.argv[1])"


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


def chunks(folder, repeats):
    for compressed, label in ((True, "compressed"), (False, "uncompressed")):
        contenders = {}
        for name, shape in (("by map", (1, *SHAPE[1:])), ("along time", (SHAPE[0], 16, 16))):
            if not (path := folder / f"{label} {name}.nc").exists():
                write_series(path, shape, compressed)
            contenders[name] = converter({"files": str(path), "fields": {"t": {"source": "t"}}}, folder / "out")
        times, _ = race(contenders, folder / "out", repeats)
        what = f"NetCDF chunked along time over chunked by map, {label}"
        report_ratio(what, (times["along time"], times["by map"]), "s", at_most(1.5))


def write_table(path):
    """A whole number and four decimals in each row. A tenth is repeated, which changes none of the work."""
    rng = np.random.default_rng(0)
    numbers = zip(
        rng.integers(0, 10**6, ROWS // 10).tolist(), *rng.normal(0, 100, (4, ROWS // 10)).tolist(), strict=True
    )
    text = "".join(f"{n},{a:.5f},{b:.5f},{c:.5f},{d:.5f}\n" for n, a, b, c, d in numbers)
    with open(path, "w") as file:
        file.writelines(["n,a,b,c,d\n", *[text] * 10])


def csv(folder, repeats):
    if not (path := folder / "table.csv").exists():
        write_table(path)
    out, fields = folder / "out", {"x": {"source": ["a", "b", "c", "d"]}, "n": {"source": "n"}}
    contenders = {
        "pyarrow.csv": [sys.executable, "-c", f"{READ_CSV}; import os; os.mkdir(sys.argv[2])", path, out],
        "convert": converter({"files": str(path), "fields": fields}, out),
    }
    times, _ = race(contenders, out, repeats)
    what = "A CSV of ten million rows: the converter over `pyarrow.csv`"
    report_ratio(what, (times["convert"], times["pyarrow.csv"]), "s", at_most(3))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["chunks", "csv"])
    parser.add_argument("--folder", type=Path, help="keeps the source files for the next run")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    # As pip does on installing; a checkout may be run without bytecode.
    compileall.compile_dir(HERE.parent / "hpcdl", quiet=1)
    with tempfile.TemporaryDirectory() as temporary:
        (scratch := (arguments.folder or Path(temporary)).absolute()).mkdir(exist_ok=True)
        {"chunks": chunks, "csv": csv}[arguments.case](scratch, arguments.repeats)
