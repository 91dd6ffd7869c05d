"""A rank's own number, cores and GPUs. Every node agent imports this module, so it imports little."""

import os
from collections.abc import Mapping, Sequence

RANK_VARIABLE = "HPCDL_RANK_VARIABLE"
"""Names the variable in which this launch's launcher gives the rank. Those of an outer launcher may linger."""

_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PALS_RANKID", "JSM_NAMESPACE_RANK", "PMIX_RANK", "SLURM_PROCID")
_CUDA, _ROCR, _LEVEL_ZERO = "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"
_COUNTED_WITHIN_ROCR = (_CUDA, "HIP_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
_CPU_FOLDER = "/sys/devices/system/cpu"
_DEVICE_FOLDER = "/dev"
_AMD_FOLDER = "/sys/class/kfd/kfd/topology/nodes"


def launcher_rank(environ: Mapping[str, str]) -> int | None:
    for name in (environ.get(RANK_VARIABLE, ""), *_RANK_VARIABLES):
        if environ.get(name, "").isdecimal():
            return int(environ[name])
    return None


def rank_cores(allowed: Sequence[int], local_rank: int, local_size: int, want: int | None) -> list[int]:
    """This rank's share of a node's CPUs, at most `want` of them. Ranks share one only if there are too few."""
    cores = _physical_cores(allowed)
    if len(cores) < local_size:
        cores = [[cpu] for core in cores for cpu in core]
    if len(cores) < local_size:
        return cores[local_rank % len(cores)]
    share = cores[local_rank * len(cores) // local_size : (local_rank + 1) * len(cores) // local_size]
    # A second thread of a core is worth less than another core.
    ranked = sorted((thread, cpu) for core in share for thread, cpu in enumerate(core))
    return sorted(cpu for _, cpu in ranked[:want])


def _physical_cores(allowed: Sequence[int]) -> list[list[int]]:
    cores: dict[str | int, list[int]] = {}
    for cpu in sorted(allowed):
        cores.setdefault(_read(f"{_CPU_FOLDER}/cpu{cpu}/topology/thread_siblings_list") or cpu, []).append(cpu)
    return list(cores.values())


def visible_gpus(environ: Mapping[str, str]) -> list[str]:
    return _gpus(environ)[1]


def gpu_vendor(environ: Mapping[str, str]) -> str | None:
    """The vendor of the GPUs that a process sees: `nvidia`, `amd` or `intel`. None if it sees none."""
    variable, gpus = _gpus(environ)
    return {_CUDA: "nvidia", _ROCR: "amd", _LEVEL_ZERO: "intel"}[variable] if gpus else None


def rank_gpus(
    gpus: Sequence[str], local_rank: int, local_size: int, want: int, order: Sequence[int] | None
) -> list[str]:
    """This rank's share of a node's GPUs. With too few, ranks take turns."""
    if want >= len(gpus):
        return list(gpus)
    # With GPUs to spare, ranks spread over them as they do over the cores, and so stay beside their own.
    is_ordered = order is not None and len(order) == len(gpus)
    if order and is_ordered:
        gpus = [gpus[index] for index in order]
    first = local_rank * max(want, len(gpus) // local_size if is_ordered else 0)
    return [gpus[(first + index) % len(gpus)] for index in range(want)]


def gpu_environment(environ: Mapping[str, str], own: Sequence[str]) -> dict[str, str]:
    """The variables that restrict a process to its `own` GPUs, in this order."""
    variable, gpus = _gpus(environ)
    if list(own) == gpus:
        return {}
    if not own and variable == _LEVEL_ZERO:
        return {"ONEAPI_DEVICE_SELECTOR": "!*:gpu"}  # an empty mask hides nothing
    changed = {variable: ",".join(own)}
    if variable == _ROCR:
        changed |= {name: ",".join(map(str, range(len(own)))) for name in _COUNTED_WITHIN_ROCR if name in environ}
    return changed


def _gpus(environ: Mapping[str, str]) -> tuple[str, list[str]]:
    # Slurm may set every maker's variable, whatever the node holds.
    for variable in (_ROCR, _CUDA, _LEVEL_ZERO) if _count_amd() else (_CUDA, _ROCR, _LEVEL_ZERO):
        if variable in environ:
            names = [name.strip() for name in environ[variable].split(",")]
            return variable, [name for name in names if name not in ("", "-1", "NoDevFiles")]
    if count := _count_amd():
        return _ROCR, list(map(str, range(count)))
    # A job's cgroup leaves the devices of other jobs listed, but closed.
    devices = [name for name in _list(_DEVICE_FOLDER) if name.startswith("nvidia") and name[6:].isdecimal()]
    count = sum(os.access(f"{_DEVICE_FOLDER}/{name}", os.R_OK) for name in devices)
    return _CUDA, list(map(str, range(count)))


def _count_amd() -> int:
    """The number of AMD GPUs. The driver also lists processors, which have no SIMD units."""
    descriptions = [_read(f"{_AMD_FOLDER}/{node}/properties") for node in _list(_AMD_FOLDER)]
    return sum("simd_count" in text and "simd_count 0\n" not in text for text in descriptions)


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""


def _list(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
