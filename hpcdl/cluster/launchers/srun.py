"""Slurm's launcher."""

import os

from hpcdl.cluster.launchers.launch import Launch, LauncherOptions
from hpcdl.cluster.nodelists import expand
from hpcdl.spec.site import Site


def options(site: Site, launch: Launch, program: str) -> LauncherOptions:
    arguments = [f"--ntasks={len(launch.hosts)}", *_layout(launch)]
    arguments += ["--overlap", "--cpu-bind=none", "--export=ALL", "--wait=0"]
    if not launch.mpi:
        arguments += ["--mpi=none", "--kill-on-bad-exit=0", "--no-kill"]
    else:
        arguments += ["--kill-on-bad-exit=1", *(["--mpi=pmi2"] if site.mpi == "bundled" else [])]
    return LauncherOptions(arguments, "SLURM_PROCID")


def hides_neighbours(launch: Launch) -> bool:
    """Under an arbitrary distribution, PMI-2 says that each rank is alone on its node, so none share memory."""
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
