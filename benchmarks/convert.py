"""Conversion against `cp` and against the usual TFRecord script, its peak memory, and its speed on NetCDF and CSV.

    python -m benchmarks convert_speed|convert_compressed|convert_memory|convert_chunks|convert_csv
        [--folder SCRATCH] [--repeats N]

The data is synthetic: int16 counts of shape 256 x 256 x 256 x 4, as in CosmoFlow, cut into tiles of 128 cubed.
Every contender is a fresh process with two workers, timed from its start until its output is on disk.
"""

import argparse
import compileall
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

from benchmarks.convert_formats import SHAPE, write_series, write_table
from benchmarks.results import at_least, at_most, figure, report, report_ratio

HERE = Path(__file__).parent
FILES = 8
READ_CSV = "import sys, pyarrow, pyarrow.csv; pyarrow.set_cpu_count(2); pyarrow.csv.read_csv(sys.argv[1])"


def write_volume(path, blocks, seed=0):
    """Poisson counts of a log-normal density, 8 to a cell on average. `blocks` of 256 cells along each axis."""
    rng = np.random.default_rng(seed)
    density = rng.lognormal(np.log(8) - 0.5, 1, (64, 64, 64, 4))
    for axis in range(3):
        density = density.repeat(4, axis)
    counts = rng.poisson(density).astype(np.int16)
    with h5py.File(path, "w") as file:
        full = file.create_dataset("full", (*(256 * count for count in blocks), 4), np.int16)
        for corner in np.ndindex(blocks):
            full[tuple(slice(256 * at, 256 * at + 256) for at in corner)] = counts
        file["unitPar"] = rng.random(4, np.float32)


def make_sources(folder, count):
    """The files are copies of one, which saves time and changes none of the work."""
    folder.mkdir(exist_ok=True)
    if not (folder / "sim0.h5").exists():
        write_volume(folder / "sim0.h5", (1, 1, 1))
    for number in range(1, count):
        if not (folder / f"sim{number}.h5").exists():
            shutil.copy(folder / "sim0.h5", folder / f"sim{number}.h5")
    return folder


def step(sources, normalize=(), **keys):
    fields = {
        "x": {"source": "full", "per": "file", "tile": [128, 128, 128], "normalize": list(normalize)},
        "y": {"source": "unitPar", "per": "file"},
    }
    return {"files": f"{sources}/*.h5", "fields": fields, **keys}


def converter(spec, out):
    return [sys.executable, HERE / "convert_workers.py", "hpcdl", json.dumps(spec), out]


def usual_script(sources, compression, out):
    return [sys.executable, HERE / "convert_workers.py", "usual", json.dumps([str(sources), compression]), out]


def workflow(spec, out):
    """The whole command, with planning, hashing the sources and starting a job."""
    file = out.with_name("workflow.yaml")
    file.write_text(json.dumps({"name": "benchmark", "steps": {"dataset": {"convert": spec}}}))
    out.with_name("site.yaml").write_text(json.dumps({"extends": "local", "node": {"cores": 2}}))
    return [sys.executable, "-m", "hpcdl", "run", file, "--dir", out, "--site", out.with_name("site.yaml")]


def measure(argv, out):
    """Seconds, what the command printed, and the bytes that it left."""
    shutil.rmtree(out, ignore_errors=True)
    subprocess.run(["sync", "-f", out.parent], check=True, timeout=600)
    start = time.perf_counter()
    result = subprocess.run(argv, capture_output=True, text=True, timeout=1800)
    subprocess.run(["sync", "-f", out.parent], check=True, timeout=600)
    seconds = time.perf_counter() - start
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    files = {path.stat().st_ino: path.stat().st_size for path in out.rglob("*") if path.is_file()}
    shutil.rmtree(out)
    return seconds, result.stdout, sum(files.values())


def race(contenders, out, repeats):
    """In turns, so that a slow moment of the machine hits all. The median seconds, and the MiB written."""
    runs = [{name: measure(argv, out) for name, argv in contenders.items()} for _ in range(repeats)]
    medians, sizes = {}, {}
    for name in contenders:
        times = [run[name][0] for run in runs]
        medians[name] = statistics.median(times)
        size = sizes[name] = runs[0][name][2] / 2**20
        print(f"{name:32} {medians[name]:6.2f} s ({min(times):.2f} to {max(times):.2f})  {size:5.0f} MiB")
    return medians, sizes


def speed(folder, repeats):
    sources, out = make_sources(folder / "sources", FILES), folder / "out"
    contenders = {
        "cp and sync": ["cp", "-r", "--reflink=never", sources, out],
        "usual script": usual_script(sources, "", out),
        "convert": converter(step(sources), out),
        "convert to TFRecords": converter(step(sources, format="tfrecord"), out),
        "convert with statistics": converter(step(sources, ["log1p", "standardize"]), out),
        "hpcdl run": workflow(step(sources), out),
        "convert, labels only": converter({**step(sources), "fields": {"y": step(sources)["fields"]["y"]}}, out),
    }
    times, _ = race(contenders, out, repeats)
    ours, usual = times["convert"], times["usual script"]
    start = f"labels alone: {figure(times['convert, labels only'])} s"
    report_ratio("1 GiB: the converter over `cp`", (ours, times["cp and sync"]), "s", at_most(2.5), start)
    records = f"to TFRecords: {figure(times['convert to TFRecords'])} s"
    report_ratio("The usual script over the converter", (usual, ours), "s", at_least(3), records)
    report_ratio("… with `log1p` and `standardize`", (usual, times["convert with statistics"]), "s", at_least(3))
    report_ratio("… over the whole of `hpcdl run`", (usual, times["hpcdl run"]), "s")


def compressed(folder, repeats):
    sources, out = make_sources(folder / "sources", FILES), folder / "out"
    spec = step(sources, compression="zstd")
    times, sizes = race({"convert": converter(spec, out), "hpcdl run": workflow(spec, out)}, out, repeats)
    usual, _, size = measure(usual_script(sources, "GZIP", out), out)
    what, note = "The script with gzip over the converter with zstd", f"{size / 2**20:.0f} / {sizes['convert']:.0f} MiB"
    report_ratio(what, (usual, times["convert"]), "s", at_least(20), note)
    report_ratio("… over the whole of `hpcdl run`", (usual, times["hpcdl run"]), "s")


def memory(folder, _):
    def peak(name, sources):
        specs = step(sources), step(sources, ["standardize"], compression="zstd")
        plain, full = (json.loads(measure(converter(spec, out), out)[1]) for spec in specs)
        coordinator = max(plain["coordinator"], full["coordinator"])
        note = f"plain: {plain['worker']:.0f}; coordinator: {coordinator:.0f}"
        report(f"A worker's peak, {name}", full["worker"], "MiB", at_most(1024), note)

    out, large = folder / "out", folder / "large"
    peak("1 GiB in 8 files", make_sources(folder / "sources", FILES))
    peak("10 GiB in 80 files", make_sources(large, 10 * FILES))
    shutil.rmtree(large)
    large.mkdir()
    write_volume(large / "one.h5", (2, 4, 4))
    peak("4 GiB in one file", large)
    shutil.rmtree(large)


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
    parser.add_argument("case", choices=["speed", "compressed", "memory", "chunks", "csv"])
    parser.add_argument("--folder", type=Path, help="keeps the source files for the next run")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    # As pip does on installing; a checkout may be run without bytecode.
    compileall.compile_dir(HERE.parent / "hpcdl", quiet=1)
    with tempfile.TemporaryDirectory() as temporary:
        (scratch := (arguments.folder or Path(temporary)).absolute()).mkdir(exist_ok=True)
        cases = {"speed": speed, "compressed": compressed, "memory": memory, "chunks": chunks, "csv": csv}
        cases[arguments.case](scratch, arguments.repeats)
