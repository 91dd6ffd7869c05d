"""Starts the ranks of all pretend hosts on this machine, with the bundled MPI's own launcher."""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import jobs

RANK = """
hosts=($STANDIN_HOSTS)
export STANDIN_HOST=${hosts[$PMI_RANK]} "$STANDIN_RANK_VARIABLE=$PMI_RANK"
trap : TERM INT USR1 USR2 PIPE
"$@"
code=$?
if [ $code != 0 ] && [ "$STANDIN_ABORT" ]; then sleep 0.2; echo "cmd=abort exitcode=$code" >&$PMI_FD; sleep 0.2; fi
exit $code
"""


def mpiexec(arguments):
    if arguments == ["--version"]:
        return print("mpiexec version 1.2.12 revision standin")
    with_value = ("-n", "--ppn", "--hostfile", "--cpu-bind")
    options, command = jobs.parse_options(arguments, with_value, ("--no-abort-on-failure", "--no-transfer"))
    if "--no-transfer" not in options:
        # PALS runs a copy of the program, in a folder of its own.
        command[0] = shutil.copy(shutil.which(command[0]), tempfile.mkdtemp(dir=jobs.state_folder().parent))
    lines = Path(options["--hostfile"][-1]).read_text().split()
    hosts = [host for host in lines for _ in range(int(options["--ppn"][-1]))]
    if len(hosts) < int(options["-n"][-1]):
        sys.exit("mpiexec: cannot place all ranks on the node list")
    allowed = Path(os.environ.get("PBS_NODEFILE") or os.environ["LSB_DJOB_HOSTFILE"]).read_text().split()
    _start(hosts[: int(options["-n"][-1])], allowed, command, "PALS_RANKID", "--no-abort-on-failure" not in options)


def jsrun(arguments):
    options, command = jobs.parse_options(arguments, ("--erf_input", "--exit_on_error"), ("--smpiargs=off",))
    resources = Path(options["--erf_input"][-1]).read_text()
    by_rank = dict(re.findall(r"^rank: (\d+): \{hostname: ([^;]+); cpu: .*\}$", resources, re.MULTILINE))
    hosts = [by_rank[str(rank)] for rank in range(len(by_rank))]
    _launch_node, *allowed = Path(os.environ["LSB_DJOB_HOSTFILE"]).read_text().split()
    _start(hosts, allowed, command, "JSM_NAMESPACE_RANK", options.get("--exit_on_error") == ["1"])


def _start(hosts, allowed, command, rank_variable, abort):
    if foreign := set(hosts) - set(allowed):
        sys.exit(f"{min(foreign)} is not a compute node of this job")
    hydra = os.environ["STANDIN_HYDRA"]
    here = ["-launcher", "fork", "-hosts", "127.0.0.1", "-localhost", "127.0.0.1", "-n", str(len(hosts))]
    environ = os.environ | {"HYDRA_RMK": "user", "UCX_TLS": "self,sm", "STANDIN_HOSTS": " ".join(hosts)}
    environ |= {"STANDIN_RANK_VARIABLE": rank_variable, "STANDIN_ABORT": "yes" if abort else ""}
    os.execve(hydra, [hydra, *here, "bash", "-c", RANK, "rank", *command], environ)
