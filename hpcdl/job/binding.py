"""A process's share of its machine: threads, cores and GPUs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hpcdl.cluster.binding import gpu_environment, rank_cores, rank_gpus, visible_gpus

GPUS_VARIABLE = "HPCDL_GPUS"
"""`required` if the step asked for GPUs, `present` if the process has some all the same, and otherwise unset."""

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS")


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


@dataclass(frozen=True)
class Binding:
    """The share with this `index` among `count` equal shares of a machine."""

    index: int = 0
    count: int = 1
    threads: int | None = None
    """None stands for as many as the share has cores."""
    gpus: int | None = None
    """None stands for all that the step has on the machine."""
    gpu_order: Sequence[int] | None = None
    step_gpus: int | None = None
    """How many of the machine's GPUs the step asked for."""

    def cores(self, allowed: Sequence[int] = ()) -> list[int]:
        """This share of the `allowed` cores, which by default are those of this process."""
        return rank_cores(allowed or usable_cores(), self.index, self.count, self.threads)

    def apply(self, environ: Mapping[str, str], with_gpus_of: range | None = None) -> dict[str, str]:
        """The environment of this share's process. It sees its own GPUs, or those of the shares `with_gpus_of`."""
        gpus = visible_gpus(environ)[: self.step_gpus]
        if self.gpus is not None:
            shares = (rank_gpus(gpus, n, self.count, self.gpus, self.gpu_order) for n in with_gpus_of or [self.index])
            gpus = list(dict.fromkeys(gpu for share in shares for gpu in share))
        bound = {**environ, **self.thread_environment(environ), **gpu_environment(environ, gpus)}
        bound.pop(GPUS_VARIABLE, None)
        if 0 not in (self.gpus, self.step_gpus) and (self.step_gpus or self.gpus or gpus):
            bound[GPUS_VARIABLE] = "required" if self.step_gpus else "present"
        return bound

    def thread_environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        """The thread counts to add to `environ`. A count that the user has set wins."""
        threads = environ.get("OMP_NUM_THREADS", "").partition(",")[0] or str(self.threads or len(self.cores()))
        return {name: threads for name in _THREAD_VARIABLES if name not in environ}
