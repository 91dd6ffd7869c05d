"""What the benchmarks need to know of this machine."""

import contextlib
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SLURM_CLUSTER = ROOT.parent / "shared" / "slurm-cluster"
KERNELS = "TF_ENABLE_ONEDNN_OPTS"
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS"), "1")


def cpu() -> str:
    """The cores that this process may use, as in `2 AMD EPYC`, with a choice of Python or of TensorFlow's kernels."""
    model = re.search(r"^model name\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    name = re.sub(r"\((R|TM)\)|@.*|\d+-Core|\b(CPU|Processor)\b", "", model[1]) if model else platform.machine()
    cores = " ".join([str(len(os.sched_getaffinity(0))), *name.split()])
    cores += ", conda's Python" * Path(sys.base_prefix, "conda-meta").is_dir()
    return f"{cores}, `{KERNELS}={os.environ[KERNELS]}`" if KERNELS in os.environ else cores


def need_two_cores() -> None:
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("this benchmark needs two cores")


def need_slurm() -> None:
    """Points Slurm's commands at the test cluster, so that no fault can strike another."""
    if not SLURM_CLUSTER.exists():
        sys.exit(f"this benchmark needs the Slurm test cluster, and there is no {SLURM_CLUSTER}")
    if subprocess.run([SLURM_CLUSTER, "status"], capture_output=True, timeout=60).returncode:
        sys.exit(f"this benchmark needs the Slurm test cluster: run `{SLURM_CLUSTER} up` as root")
    export = subprocess.run([SLURM_CLUSTER, "env"], capture_output=True, text=True, check=True, timeout=60).stdout
    os.environ["SLURM_CONF"] = export.strip().partition("=")[2]


@contextlib.contextmanager
def slow_links(rate: str) -> Iterator[None]:
    """Holds each link of the test cluster to a rate such as `100mbit`."""
    subprocess.run([SLURM_CLUSTER, "shape", rate], check=True, timeout=60)
    try:
        yield
    finally:
        subprocess.run([SLURM_CLUSTER, "shape", "off"], check=True, timeout=60)
