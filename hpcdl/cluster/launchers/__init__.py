"""Command lines that start ranks on given nodes of a job."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from hpcdl.cluster.binding import RANK_VARIABLE
from hpcdl.cluster.launchers import fork, jsrun, mpiexec, srun
from hpcdl.cluster.launchers.launch import Launch, LaunchCommand, LauncherOptions
from hpcdl.cluster.mpi import bundled_mpiexec
from hpcdl.errors import HpcdlError
from hpcdl.spec.site import Site

__all__ = ["Launch", "LaunchCommand", "launch_command"]

_SCHEDULER_LAUNCHERS: dict[str, Callable[[Site, Launch, str], LauncherOptions]] = {
    "srun": srun.options,
    "jsrun": jsrun.options,
}


def launch_command(site: Site, launch: Launch) -> LaunchCommand:
    """The command line of a launch. Any host file that it needs is written into the launch's folder."""
    name, is_sites = launch.launcher or site.launcher, launch.launcher in (None, site.launcher)
    if site.is_local and Path(name).name in _SCHEDULER_LAUNCHERS:
        # A workflow written for a cluster runs on a laptop too.
        name, is_sites = "mpiexec", False
    elif _is_better_through_hydra(site, launch):
        name = "mpiexec"
    try:
        program = _find(site, launch, name)
    except HpcdlError:
        if site.is_local and name == "mpiexec":
            return fork.command(launch)
        raise
    options = _SCHEDULER_LAUNCHERS.get(Path(name).name, mpiexec.options)(site, launch, program)
    argv = [program, *options.arguments, *(site.launcher_args if is_sites else ()), *options.wrapper, *launch.command]
    env = {**options.env, RANK_VARIABLE: options.rank_variable}
    if site.is_local:
        return LaunchCommand(argv, env)
    # Under Slurm, mpiexec too starts its helpers with srun.
    return LaunchCommand(argv, env | srun.step_environment(site, launch), srun.BATCH_TASK_VARIABLES)


def _is_better_through_hydra(site: Site, launch: Launch) -> bool:
    """Whether to use Hydra in place of srun, which could not keep both the hosts' order and shared memory."""
    is_plain_srun = site.launcher == "srun" and site.exclusive and not site.launcher_args and launch.launcher is None
    return is_plain_srun and site.mpi == "bundled" and bool(bundled_mpiexec()) and srun.hides_neighbours(launch)


def _find(site: Site, launch: Launch, name: str) -> str:
    folders = (os.environ.get("PATH", os.defpath) if launch.path is None else launch.path).split(os.pathsep)
    if name in ("mpiexec", "mpirun") and (bundled := bundled_mpiexec()):
        if site.mpi == "system":
            folders = [folder for folder in folders if os.path.realpath(folder) != os.path.realpath(bundled.parent)]
        elif launch.launcher is None:
            return str(bundled)
        else:
            folders.append(str(bundled.parent))
    if program := shutil.which(os.path.expanduser(name), path=os.pathsep.join(folders)):
        return os.path.abspath(program)
    owner = "the step" if launch.launcher else f"site {site.name}"
    raise HpcdlError(f"the launcher of {owner}, {name}, is not in this job; load it in setup, or give its path")
