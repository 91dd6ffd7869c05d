"""IBM's launcher for LSF, as on Summit."""

from hpcdl.cluster.launchers.launch import Launch, LauncherOptions
from hpcdl.spec.site import Site

_SETTINGS = (
    "cpu_index_using: logical",
    "overlapping_rs: allow",
    "oversubscribe_cpu: allow",
    "oversubscribe_gpu: allow",
    "oversubscribe_mem: allow",
    "launch_distribution: packed",
)


def options(site: Site, launch: Launch, program: str) -> LauncherOptions:
    # Only an explicit resource file names the host of each rank, and lets launches share a node.
    gpus = "" if site.node.gpus == 0 else " gpu: *;"
    ranks = [f"rank: {rank}: {{hostname: {host}; cpu: *;{gpus} mem: *}}" for rank, host in enumerate(launch.hosts)]
    arguments = ["--erf_input", launch.write("resources.erf", [*_SETTINGS, *ranks])]
    if launch.mpi:
        arguments += ["--exit_on_error", "1", *(["--smpiargs=-gpu"] if site.gpu_aware_mpi else [])]
    else:
        arguments += ["--exit_on_error", "0", "--smpiargs=off"]
    return LauncherOptions(arguments, "JSM_NAMESPACE_RANK")
