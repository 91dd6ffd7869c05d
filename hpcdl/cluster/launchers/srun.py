"""Slurm's launcher."""

import os
import re

from hpcdl.cluster.launchers.launch import Launch, LauncherOptions
from hpcdl.cluster.nodelists import expand
from hpcdl.spec.site import Site

BATCH_TASK_VARIABLES = (
    *("SLURM_CPUS_PER_TASK", "SRUN_CPUS_PER_TASK", "SLURM_TRES_PER_TASK", "SLURM_CPUS_PER_GPU"),
    "SLURM_NTASKS_PER_NODE",
)
"""Variables that a site's directives leave in the job. srun would apply them to each rank, so they are unset."""

_ASKS_FOR_GPUS = ("SLURM_GRES", "SLURM_GPUS", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_SOCKET")
_SLINGSHOT = "/dev/cxi0"


def options(site: Site, launch: Launch, program: str) -> LauncherOptions:
    arguments = [f"--ntasks={len(launch.hosts)}", *_layout(launch)]
    arguments += ["--overlap", "--cpu-bind=none", "--export=ALL", "--wait=0"]
    if not launch.mpi:
        arguments += ["--mpi=none", "--kill-on-bad-exit=0", "--no-kill"]
    else:
        arguments += ["--kill-on-bad-exit=1", *(["--mpi=pmi2"] if site.mpi == "bundled" else [])]
    return LauncherOptions(arguments, "SLURM_PROCID")


def step_environment(site: Site, launch: Launch) -> dict[str, str]:
    """The variables that give a step the job's GPUs, and no more than its share of a Slingshot network card."""
    env: dict[str, str] = {}
    if "SLURM_JOB_ID" not in os.environ:
        return env
    own = site.launcher_args if launch.launcher in (None, site.launcher) else []
    is_asked = any(name in os.environ for name in _ASKS_FOR_GPUS) or any(re.match(r"--gres|--gpus|-G", w) for w in own)
    if launch.gpus and not is_asked:
        # A step inherits the GPUs that its job asked for, but not those that came with an exclusive node.
        env["SLURM_GRES"] = f"gpu:{launch.gpus}"
    if os.path.exists(_SLINGSHOT) and "depth=" not in (network := os.environ.get("SLURM_NETWORK", "")):
        # Slurm reserves the card's queues for each CPU of a step, and each overlapping step has all CPUs.
        env["SLURM_NETWORK"] = f"{network},depth={launch.cores}".lstrip(",")
    return env


def hides_neighbours(launch: Launch) -> bool:
    """Whether srun would tell ranks on one node that each is alone, as PMI-2 does in an arbitrary distribution."""
    return launch.mpi and len(set(launch.hosts)) < len(launch.hosts) and not _is_in_blocks(launch)


def in_slurm_order(launch: Launch) -> list[str] | None:
    """The launch's nodes as srun would number them. None if they are not of this Slurm job."""
    wanted = set(launch.hosts)
    nodes = [node for node in expand(os.environ.get("SLURM_JOB_NODELIST", "")) if node in wanted]
    return nodes if len(nodes) == len(wanted) else None


def _is_in_blocks(launch: Launch) -> bool:
    nodes, counts = zip(*launch.ranks_by_host(), strict=True)
    return len(set(counts)) == 1 and list(nodes) == in_slurm_order(launch)


def _layout(launch: Launch) -> list[str]:
    if not _is_in_blocks(launch):
        # Nothing else keeps the order of the hosts. Newer versions refuse --nodes beside it.
        return [f"--nodelist={launch.write('hosts', launch.hosts)}", "--distribution=arbitrary"]
    nodes = dict.fromkeys(launch.hosts)
    return [
        f"--nodes={len(nodes)}",
        f"--ntasks-per-node={len(launch.hosts) // len(nodes)}",
        f"--nodelist={launch.write('hosts', nodes)}",
        "--distribution=block",
    ]
