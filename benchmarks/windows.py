"""A dataset with `window: 8` and a shifted target: its size, and its speed against one whose windows are copied.

    python -m benchmarks windows [--repeats N]

The series are synthetic and lie in the page cache.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np

from benchmarks.results import at_least, at_most, report_ratio
from hpcdl import open_dataset
from hpcdl.data.convert import Conversion, convert
from hpcdl.data.sources import folder_size
from hpcdl.spec.convert import ConvertSpec

WINDOW = 8
# The shape of the series, and the batch.
CASES = {"64 KiB": ((1024, 128, 128), 16), "256 B": ((1 << 18, 64), 256)}
STORED_ONCE = {"past": {"source": "series", "window": WINDOW}, "next": {"source": "series", "shift": WINDOW}}
COPIED = {"past": {"source": "past"}, "next": {"source": "next"}}


def make_datasets(folder, shape):
    series = np.random.default_rng(0).random(shape, np.float32)
    with h5py.File(folder / "once.h5", "w") as file:
        file["series"] = series
    with h5py.File(folder / "copied.h5", "w") as file:
        file["past"] = np.stack([series[row : row - WINDOW] for row in range(WINDOW)], axis=1)
        file["next"] = series[WINDOW:]
    for name, fields in {"once": STORED_ONCE, "copied": COPIED}.items():
        spec = ConvertSpec.model_validate({"files": f"{name}.h5", "fields": fields})
        with ThreadPoolExecutor(1) as pool:
            convert(spec, Conversion(base=folder, out=folder / name, work=folder / "work", executor=pool, workers=1))
    return [open_dataset(folder / name) for name in ("once", "copied")]


def samples_per_second(ds, batch_size, epoch):
    start = time.perf_counter()
    count = sum(len(batch["next"]) for batch in ds.batches(batch_size, seed=0, epoch=epoch))
    return count / (time.perf_counter() - start)


def compare(folder, case, repeats):
    shape, batch_size = CASES[case]
    once, copied = make_datasets(folder, shape)
    some = np.random.default_rng(1).integers(0, len(copied), 100)
    assert len(once) == len(copied) and all(np.array_equal(once[some][name], copied[some][name]) for name in COPIED)
    sizes = [size / 1e6 for size in (folder_size(once.path), (folder / "once.h5").stat().st_size)]
    note = f"copied: {folder_size(copied.path) / 1e6:.0f} MB"
    report_ratio(f"Rows of {case}: the dataset over its source", sizes, "MB", at_most(1.1), note)
    # In turns. The first epoch warms up.
    rates = [[samples_per_second(ds, batch_size, epoch) for ds in (once, copied)] for epoch in range(repeats + 1)]
    medians = [statistics.median(each) for each in zip(*rates[1:], strict=True)]
    report_ratio("… its loading speed over that of copied windows", medians, "a second", at_least(0.8))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=9)
    repeats = parser.parse_args().repeats
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            compare(Path(folder), case, repeats)
