"""The three launchers that go by the name mpiexec: Hydra (MPICH, Intel MPI, MVAPICH), Open MPI's, and HPE's PALS."""

import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

from hpcdl.cluster.binding import RANK_VARIABLE
from hpcdl.cluster.commands import Invocation, run
from hpcdl.cluster.launchers.launch import Launch, LauncherOptions
from hpcdl.cluster.launchers.srun import in_slurm_order
from hpcdl.cluster.mpi import bundled_mpiexec
from hpcdl.spec.site import Site

# Hydra waits for the other ranks when one fails before MPI has started, so this asks it to abort, with the rank's own
# exit code. Signals reach the rank through its process group. The pause lets its last output through.
_ABORT_ON_FAILURE = (
    'trap : HUP INT TERM USR1 USR2 PIPE; "$@"; code=$?; '
    '[ $code = 0 ] || { sleep 0.2; echo "cmd=abort exitcode=$code" >&"$PMI_FD"; sleep 0.2; } 2>/dev/null; exit $code'
)
_PER_HOST_VARIABLES = re.compile(
    r"^(SLURM|PBS_|LSB_|PMI|OMPI_|PRTE_|SSH_|HOST|TMPDIR$|_$)|VISIBLE_DEVICES|DEVICE_ORDINAL"
)
_SRUN_AS_REMOTE_SHELL = (
    "#!/bin/sh",
    # Since 23.11, Slurm has Hydra put --external-launcher before the host.
    'while [ "${1#-}" != "$1" ]; do options="$options $1"; shift; done',
    """host=$1 proxy=$(echo "$2" | tr -d '"'); shift 2""",
    'exec srun $options --nodes=1 --ntasks=1 --nodelist="$host" --input=none "$proxy" "$@"',
)


def options(site: Site, launch: Launch, program: str) -> LauncherOptions:
    return _dialect(program, site.command_timeout)(site, launch, program)


@cache
def _dialect(program: str, timeout: float) -> Callable[[Site, Launch, str], LauncherOptions]:
    if Path(program) == bundled_mpiexec():
        return _hydra
    answer = run(Invocation([program, "--version"]), timeout)
    version = (answer.out + answer.err).lower()
    if any(name in version for name in ("open mpi", "openrte", "open-mpi", "spectrum mpi")):
        return _open_mpi
    if version.startswith("mpiexec version") or "/pals/" in os.path.realpath(program):
        return _pals
    return _hydra


def _hydra(site: Site, launch: Launch, program: str) -> LauncherOptions:
    arguments = ["-n", str(len(launch.hosts))]
    if site.is_local:
        arguments += ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1"]
        env = {"HYDRA_RMK": "user", **_loopback_only(program)}
    else:
        arguments += _hydra_hosts(launch, program)
        env = {"SLURM_OVERLAP": "1"} if "SLURM_JOB_ID" in os.environ else {}
    if not launch.mpi:
        return LauncherOptions([*arguments, "-disable-auto-cleanup"], "PMI_RANK", env)
    return LauncherOptions(arguments, "PMI_RANK", env, wrapper=["bash", "-c", _ABORT_ON_FAILURE, "rank"])


def _loopback_only(program: str) -> dict[str, str]:
    if Path(program) != bundled_mpiexec():
        return {}
    wanted = {"UCX_TLS": "self,sm", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    return {name: value for name, value in wanted.items() if name not in os.environ}


def _hydra_hosts(launch: Launch, program: str) -> list[str]:
    ranks = dict(launch.ranks_by_host())
    nodes, extra = list(ranks), []
    # Under Slurm, Hydra starts all its proxies with one srun, which numbers them in its own order.
    if (numbered := in_slurm_order(launch)) and numbered != nodes:
        if Path(program) == bundled_mpiexec():
            number = {node: index for index, node in enumerate(numbered)}
            nodes, extra = numbered, ["-rankmap", _rank_map([(number[node], ranks[node]) for node in ranks])]
        else:
            # Older versions have no -rankmap, so each proxy gets its own srun.
            remote_shell = launch.write("remote-shell", _SRUN_AS_REMOTE_SHELL)
            os.chmod(remote_shell, 0o755)
            extra = ["-launcher", "rsh", "-launcher-exec", remote_shell]
    return ["-f", launch.write("hosts", (f"{node}:{ranks[node]}" for node in nodes)), *extra]


def _rank_map(ranks_by_node: list[tuple[int, int]]) -> str:
    """Hydra's -rankmap, which is a list of blocks of (first node, number of nodes, ranks on each)."""
    blocks: list[list[int]] = []
    for node, ranks in ranks_by_node:
        if blocks and blocks[-1][0] + blocks[-1][1] == node and blocks[-1][2] == ranks:
            blocks[-1][1] += 1
        else:
            blocks.append([node, 1, ranks])
    return "(vector," + ",".join(f"({first},{nodes},{ranks})" for first, nodes, ranks in blocks) + ")"


def _open_mpi(site: Site, launch: Launch, program: str) -> LauncherOptions:
    arguments = ["-n", str(len(launch.hosts)), "--bind-to", "none", "--oversubscribe"]
    if site.is_local:
        arguments += ["--host", f"localhost:{len(launch.hosts)}"]
        env = {"OMPI_MCA_ras": "^slurm,tm,lsf", "PRTE_MCA_ras": "^slurm,pbs,lsf", "OMPI_MCA_btl": "^tcp,openib,ofi"}
    else:
        # The sequential mapper takes one line per rank, in order.
        arguments += ["--hostfile", launch.write("hosts", launch.hosts), "--map-by", "seq"]
        # Unlike the others, it passes on only the variables that it is told to.
        arguments += [part for name in _exported_names() for part in ("-x", name)]
        env = {"SLURM_OVERLAP": "1"} if "SLURM_JOB_ID" in os.environ else {}
    return LauncherOptions(arguments, "OMPI_COMM_WORLD_RANK", env)


def _exported_names() -> list[str]:
    return [
        RANK_VARIABLE,
        *(name for name in os.environ if name.isidentifier() and not _PER_HOST_VARIABLES.search(name)),
    ]


def _pals(site: Site, launch: Launch, program: str) -> LauncherOptions:
    counts = {ranks for _, ranks in launch.ranks_by_host()}
    # PALS fills each line of the host file with --ppn ranks.
    hosts, per_line = (dict.fromkeys(launch.hosts), counts.pop()) if len(counts) == 1 else (launch.hosts, 1)
    arguments = ["-n", str(len(launch.hosts)), "--ppn", str(per_line), "--hostfile", launch.write("hosts", hosts)]
    arguments += ["--cpu-bind", "none", *([] if launch.mpi else ["--no-abort-on-failure"])]
    # A copy of Python in PALS's own folder on the node would find neither its library nor its environment.
    return LauncherOptions([*arguments, "--no-transfer"], "PALS_RANKID")
