"""A process's share of its machine: threads, cores and GPUs. Every rank imports this, so it needs little."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hpcdl.cluster.binding import gpu_environment, rank_cores

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMEXPR_NUM_THREADS")


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


@dataclass(frozen=True)
class Binding:
    """One of `count` equal shares."""

    index: int = 0
    count: int = 1
    threads: int | None = None
    """None: as many as the share has cores."""
    gpus: int = 0
    gpu_order: Sequence[int] | None = None

    def cores(self) -> list[int]:
        return rank_cores(usable_cores(), self.index, self.count, self.threads)

    def environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        """What to add to `environ`. A thread count that the user set wins."""
        threads = environ.get("OMP_NUM_THREADS", "").partition(",")[0] or str(self.threads or len(self.cores()))
        added = {name: threads for name in _THREAD_VARIABLES if name not in environ}
        if self.gpus:
            added |= gpu_environment(environ, self.index, self.count, self.gpus, self.gpu_order)
        return added
