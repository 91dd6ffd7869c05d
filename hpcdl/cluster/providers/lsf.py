"""IBM Spectrum LSF: on a plain cluster, or with `jsrun` and launch nodes as on Summit."""

import contextlib
import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpcdl.cluster.commands import Answer, Invocation
from hpcdl.cluster.node_request import NodeRequest
from hpcdl.cluster.providers.base import Allocation, JobRequest, JobStatus, Reason, Unanswered
from hpcdl.cluster.providers.batch import SCRIPT, BatchProvider, read_host_file, require_success, scheduler_log

# Versions differ in whether they print the TERM_ word or only its explanation.
_REASONS: dict[str, Reason] = {
    r"TERM_RUNLIMIT|TERM_DEADLINE|run ?time limit|deadline": "walltime",
    r"TERM_PREEMPT|preempt": "preempted",
    r"TERM_ZOMBIE|TERM_CSM_ALLOC|TERM_REMOVE_HUNG_JOB|LSF is not available|CSM allocation": "node_failure",
    r"TERM_MEMLIMIT|TERM_SWAP|(memory|swap) usage limit": "oom",
    r"TERM_OWNER|TERM_ADMIN|TERM_FORCE_|killed by (owner|root|.*administrator)": "cancelled",
}
_NOT_FOUND = r"is not found|No (matching |unfinished )?job found"


class LsfProvider(BatchProvider):
    prefix = "#BSUB"
    job_variable = "LSB_JOBID"
    inherited = re.compile(r"LSB_(?!DEFAULT|CONFDIR|SHAREDIR)|CSM_|LS_(JOBPID|SUBCWD|EXECCWD)|BSUB_QUIET")
    submitted = re.compile(r"Job <(\d+)> is submitted")
    gpu_option = re.compile(r"^-gpu\b|ngpus_")
    memory_option = re.compile(r"rusage\[[^]]*\bmem=")

    @property
    def _has_launch_nodes(self) -> bool:
        return Path(self.site.launcher).name == "jsrun"

    def _shape_options(self, request: JobRequest) -> list[str]:
        hours, minutes = divmod(self._walltime(request, 60), 60)
        if self._has_launch_nodes:
            size = [f"-nnodes {request.nodes}"]
        else:
            node = self.node(request)
            slots = node.cores or request.ranks_per_node
            size = [
                f"-n {request.nodes * slots}",
                f'-R "span[ptile={slots}]"',
                *["-x"] * (node.exclusive and self.site.exclusive),
            ]
        return [*size, f"-W {hours}:{minutes:02}", f"-o {scheduler_log(request)}"]

    def _node_options(self, node: NodeRequest, gpus: int | None, memory: int | None) -> list[str]:
        if self.site.gives_whole_nodes:
            return []
        options = [f'-gpu "num={gpus}"'] if gpus else []
        return options + ([f'-R "rusage[mem={memory}MB/host]"'] if memory else [])

    def _policy_options(self, request: JobRequest) -> list[str]:
        values = {"-P": self.site.account, "-q": request.queue, "-w": request.after and f'"ended({request.after})"'}
        if request.avoid and not self._has_launch_nodes:
            values["-R"] = '"select[' + " && ".join(f"hname!='{node}'" for node in request.avoid) + ']"'
        return [f"-J {request.name}", "-rn", *(f"{option} {value}" for option, value in values.items() if value)]

    def _submit_command(self, request: JobRequest, script: str) -> Invocation:
        if self._has_launch_nodes:
            return Invocation(["bsub", SCRIPT], folder=request.folder)
        return Invocation(["bsub"], stdin=script, folder=request.folder)

    def status(self, jobs: Sequence[str]) -> dict[str, JobStatus]:
        if not jobs:
            return {}
        records = self._records("stat exit_code exit_reason pend_reason", *jobs)
        return {job: parse_status(records[job]) if job in records else JobStatus("unknown") for job in jobs}

    def find(self, name: str) -> list[str]:
        return list(self._records("stat", "-J", name))

    def cancel(self, jobs: Sequence[str]) -> None:
        if jobs:
            require_success(self._ask("bkill", *jobs), f"{_NOT_FOUND}|already finished|is being terminated")

    def allocation(self) -> Allocation | None:
        if not (job := os.environ.get(self.job_variable)):
            return None
        if "LSB_DJOB_HOSTFILE" not in os.environ and "LSB_MCPU_HOSTS" in os.environ:
            slots = os.environ["LSB_MCPU_HOSTS"].split()[::2]
        else:
            slots = read_host_file("LSB_DJOB_HOSTFILE")
        nodes = tuple(dict.fromkeys(slots))
        ends = None
        with contextlib.suppress(Unanswered, KeyError, ValueError):
            ends = time.time() + parse_seconds_left(self._records("runtimelimit run_time", job)[job])
        return Allocation(job, nodes[1:] if self._has_launch_nodes and len(nodes) > 1 else nodes, ends)

    def _records(self, fields: str, *filters: str) -> dict[str, Mapping[str, str]]:
        return parse_jobs(self._ask("bjobs", "-a", "-json", "-o", f"jobid {fields}", *filters))


def parse_jobs(answer: Answer) -> dict[str, Mapping[str, str]]:
    """The records of `bjobs -json`, without those for jobs that LSF doesn't know."""
    if "{" not in answer.out and re.search(_NOT_FOUND, answer.err + answer.out):
        return {}
    try:
        records = json.loads(answer.out[answer.out.index("{") :], strict=False)["RECORDS"]
    except (ValueError, KeyError):
        raise answer.failure() from None
    if any("ERROR" in record and not re.search(_NOT_FOUND, record["ERROR"]) for record in records):
        raise answer.failure()
    return {str(record["JOBID"]): record for record in records if "ERROR" not in record}


def parse_status(record: Mapping[str, str]) -> JobStatus:
    state = record.get("STAT", "")
    if state in ("PEND", "PSUSP", "WAIT", "PROV"):
        why = record.get("PEND_REASON", "").strip("; ")
        return JobStatus("queued", None, f"{state} ({why})" if why else state)
    if state == "DONE":
        return JobStatus("ended", None, state)
    if state == "ZOMBI":
        return JobStatus("ended", "node_failure", state)
    if state != "EXIT":
        return JobStatus("running", None, state, suspended=state.endswith("SUSP"))
    why = record.get("EXIT_REASON", "")
    reasons = [reason for pattern, reason in _REASONS.items() if re.search(pattern, why, re.IGNORECASE)]
    return JobStatus("ended", reasons[0] if reasons else "error", why or f"exit code {record.get('EXIT_CODE')}")


def parse_seconds_left(record: Mapping[str, str]) -> float:
    """The seconds that a job has left, from its limit and the time used.

    The limit reads `120.0` or `120.0/host`, in minutes, and the time used `65 second(s)`. Either may read `02:00:00`.
    """

    def seconds(text: str, unit: int) -> float:
        parts = [float(part) for part in re.split(r"[/ ]", text)[0].split(":")]
        return (
            parts[0] * unit if len(parts) == 1 else sum(n * size for n, size in zip(parts, (3600, 60, 1), strict=False))
        )

    return seconds(record["RUNTIMELIMIT"], 60) - seconds(record["RUN_TIME"], 1)
