"""Times a two-rank training step: hpcdl, Horovod, and the limit: the fastest such step without communication.

    python -m benchmarks step_time [--model mlp|cnn] [--steps N] [--no-horovod]

It needs two idle cores and, for Horovod, micromamba, with which it makes `.peers/horovod` (1.6 GB) once.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np

from benchmarks.machine import ONE_THREAD, ROOT, need_two_cores
from benchmarks.results import at_least, at_most, figure, report_ratio
from hpcdl.data.convert import Conversion, convert
from hpcdl.spec.convert import ConvertSpec
from hpcdl.train.task import EXIT_RELAUNCH, rank_environment

HERE = Path(__file__).resolve().parent
HOROVOD = ROOT / ".peers" / "horovod"
SHAPES = {"mlp": (2048,), "cnn": (16, 16, 16, 1)}


def install_horovod():
    if (HOROVOD / "bin" / "horovodrun").exists():
        return
    if not shutil.which("micromamba"):
        sys.exit("Horovod is installed with micromamba, which is not on the PATH; install it or pass --no-horovod")
    packages = ["horovod=0.28.1", "tensorflow=2.15.*=cpu*"]
    subprocess.run(
        ["micromamba", "create", "-qy", "-p", HOROVOD, "-c", "conda-forge", *packages], check=True, timeout=1800
    )


def make_synthetic_dataset(folder, name):
    rng, source = np.random.default_rng(0), folder / f"{name}.h5"
    with h5py.File(source, "w") as file:
        file["x"], file["y"] = (rng.standard_normal((64, *shape), "float32") for shape in (SHAPES[name], (1,)))
    spec = ConvertSpec.model_validate({"files": str(source), "fields": {"x": {"source": "x"}, "y": {"source": "y"}}})
    (folder / name).mkdir()
    with ThreadPoolExecutor(1) as pool:
        convert(spec, Conversion(base=folder, out=folder / name, work=folder / "converting", executor=pool, workers=1))


def time_steps(system, name, folder, steps, tuning):
    programs = HOROVOD / "bin" if system == "horovod" else Path(sys.executable).parent
    command = [programs / "mpiexec", "-n", "2", programs / "python", "-m", "mpi4py", HERE / "step_time_ranks.py"]
    environment = os.environ | ONE_THREAD | tuning
    command += [system, name, folder, str(steps)]
    for _ in range(2):  # as the supervisor does when the ranks have chosen other kernels
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)
        if done.returncode != EXIT_RELAUNCH:
            break
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return json.loads((folder / "times.json").read_text())


def summarize(name, times):
    ms = {label: statistics.median(seconds) * 1e3 for label, seconds in times.items()}
    chosen = next(label for label in ms if "auto" in label)
    limits = {label.removeprefix("limit, "): value for label, value in ms.items() if label.startswith("limit, ")}
    ours, best = ms[chosen], min(limits.values())
    print(f"\n| {name} | median, ms | least, ms | over the limit | over hpcdl |\n|---|---|---|---|---|")
    for label, median in ms.items():
        print(f"| {label} | {median:.1f} | {min(times[label]) * 1e3:.1f} | {median / best:.2f} | {median / ours:.2f} |")
    note = "; ".join(f"{label}: {figure(value)}" for label, value in sorted(limits.items()))
    note = f"it chose {chosen.removeprefix('hpcdl, ').partition(' (')[0]}. Limits: {note}"
    report_ratio(f"{name.upper()}: a step over the best limit", (ours, best), "ms", at_most(1.15), note)
    if "Horovod, defaults" in ms:
        tuned = min(value for label, value in ms.items() if "tuned" in label)
        note = f"tuned: {figure(tuned)}; its limit: {figure(ms['limit in TF 2.15, graph'])}"
        aim = at_least(2) if name == "mlp" else None
        report_ratio(f"{name.upper()}: Horovod over hpcdl", (ms["Horovod, defaults"], ours), "ms", aim, note)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=SHAPES, action="append")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--no-horovod", action="store_true")
    options = parser.parse_args()
    need_two_cores()
    tuned = rank_environment(2, 2)
    runs = [("hpcdl", tuned)]
    if not options.no_horovod:
        install_horovod()
        runs += [("horovod", {}), ("horovod", tuned)]
    for name in options.model or SHAPES:
        with tempfile.TemporaryDirectory() as temporary:
            make_synthetic_dataset(Path(temporary), name)
            times = {}
            for system, tuning in runs:
                times |= time_steps(system, name, Path(temporary), options.steps, tuning)
        summarize(name, times)


if __name__ == "__main__":
    main()
