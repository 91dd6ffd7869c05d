"""Starts ranks on this machine where no MPI is installed. They find each other through MASTER_ADDR."""

from hpcdl.cluster.binding import RANK_VARIABLE
from hpcdl.cluster.launchers.launch import Launch, LaunchCommand

_RANK = "HPCDL_FORKED_RANK"
# The ranks share this shell's process group, which the supervisor ends once the shell has left.
_START = f"""
count=$1 together=$2 worst=0; shift 2
trap : USR1 USR2
for ((rank = 0; rank < count; rank++)); do {_RANK}=$rank "$@" & done
for ((rank = 0; rank < count; rank++)); do
    wait -n || {{ worst=$?; [ -z "$together" ] || {{ trap '' TERM; kill -TERM 0; wait; break; }}; }}
done
exit $worst
"""


def command(launch: Launch) -> LaunchCommand:
    argv = ["bash", "-c", _START, "launch", str(len(launch.hosts)), "yes" * launch.mpi, *launch.command]
    return LaunchCommand(argv, {RANK_VARIABLE: _RANK})
