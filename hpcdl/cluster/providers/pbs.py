"""PBS Pro and OpenPBS, with or without job history."""

import contextlib
import dataclasses
import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

from hpcdl.cluster.commands import Answer, Invocation
from hpcdl.cluster.node_request import NodeRequest
from hpcdl.cluster.providers.base import Allocation, JobRequest, JobStatus, Reason, Refused, Unanswered
from hpcdl.cluster.providers.batch import (
    SCRIPT,
    BatchProvider,
    mebibytes,
    read_host_file,
    require_success,
    scheduler_log,
)
from hpcdl.spec.base import parse_duration
from hpcdl.spec.site import Node

_WAITING = {"Q": "queued", "H": "held", "W": "waiting for its start time", "T": "being moved"}
_BY_EXIT_STATUS: dict[int, Reason] = {-29: "walltime", -27: "oom", -26: "oom", -20: "node_failure", -14: "node_failure"}
_DELETED, _WAITS_FOR_A_JOB = 91, 22
_GONE = "Unknown Job Id|Job has finished"


class PbsProvider(BatchProvider):
    prefix = "#PBS"
    job_variable = "PBS_JOBID"
    inherited = re.compile(r"PBS_(O_|JOB|ARRAY|NODE|TASKNUM|MOMPORT|QUEUE|ENVIRONMENT|DPREFIX)|NCPUS$")
    submitted = re.compile(r"^(\d+(?:\.\S+)?)\s*$", re.MULTILINE)
    gpu_option = re.compile(r"\bngpus=")
    memory_option = re.compile(r"\bmem=")
    # PBS sets it to the CPUs of one chunk, which would pass for the user's choice.
    preamble = ("unset OMP_NUM_THREADS",)

    def _shape_options(self, request: JobRequest) -> list[str]:
        minutes, seconds = divmod(self._walltime(request, 1), 60)
        return [
            f"-l select={request.nodes}" + "".join(f":{key}={value}" for key, value in self.chunk(request).items()),
            f"-l walltime={minutes // 60:02}:{minutes % 60:02}:{seconds:02}",
            "-j oe",
            f"-o {scheduler_log(request)}",
        ]

    def chunk(self, request: JobRequest) -> dict[str, str]:
        """What each node of the `select` statement asks for: the step's keys, then the site's, then the defaults."""
        node = self.node(request)
        own = dict(part.partition("=")[::2] for part in (self.site.select or "").split(":") if part)
        if self.site.whole_nodes:
            return own
        memory = node.memory and f"{mebibytes(node.memory)}mb"
        amounts = {"ncpus": node.cores or request.ranks_per_node, "ngpus": node.gpus, "mem": memory}
        asked = {"ncpus": node.asked.cores or node.asked.gpus, "ngpus": node.asked.gpus, "mem": node.asked.memory}
        for key, amount in amounts.items():
            if asked[key] == 0:
                own.pop(key, None)
            elif amount and (asked[key] or key not in own) and not any(f"{key}=" in d for d in self.site.directives):
                own[key] = str(amount)
        return own

    def _node_options(self, node: NodeRequest, gpus: int | None, memory: int | None) -> list[str]:
        return []

    def submit(self, request: JobRequest) -> str:
        """Submits a job. PBS confines even an exclusive one to what it asks for, so a node's size may be looked up."""
        node = self.node(request)
        if node.exclusive and not (self.site.whole_nodes or self.site.select or (node.cores and node.memory)):
            whole = None
            with contextlib.suppress(Unanswered, ValueError, KeyError):
                whole = smallest_node(self._ask("pbsnodes", "-a", "-F", "json").out, node)
            with contextlib.suppress(Refused):  # a queue may allow less than a node has
                if whole:
                    return super().submit(dataclasses.replace(request, node=whole))
        return super().submit(request)

    def _policy_options(self, request: JobRequest) -> list[str]:
        options = [f"-N {request.name}", "-r n"]
        if not any("place=" in directive for directive in self.site.directives):
            options.append("-l place=scatter" + (":excl" if self.node(request).exclusive else ""))
        values = {"-A ": self.site.account, "-q ": request.queue, "-W depend=afterany:": request.after}
        return options + [option + value for option, value in values.items() if value]

    def _submit_command(self, request: JobRequest, script: str) -> Invocation:
        return Invocation(["qsub", SCRIPT], folder=request.folder)

    def status(self, jobs: Sequence[str]) -> dict[str, JobStatus]:
        if not jobs:
            return {}
        answer = self._with_history("qstat", "-f", "-F", "json", *jobs)
        records = parse_jobs(answer, jobs)
        # Beside an unknown job, qstat may leave out a known one without a word.
        named = {_number(word) for word in answer.err.split()}
        for job in jobs if len(jobs) > 1 else ():
            if job not in records and _number(job) not in named:
                records |= parse_jobs(self._with_history("qstat", "-f", "-F", "json", job), [job])
        return {job: parse_status(records[job]) if job in records else JobStatus("unknown") for job in jobs}

    def find(self, name: str) -> list[str]:
        answer = self._with_history("qselect", "-N", name)
        if answer.code:
            raise answer.failure()
        return self.submitted.findall(answer.out)

    def cancel(self, jobs: Sequence[str]) -> None:
        if jobs:
            require_success(self._ask("qdel", *jobs), f"{_GONE}|Request invalid for state of job")

    def allocation(self) -> Allocation | None:
        if not (job := os.environ.get(self.job_variable)):
            return None
        ends = None
        with contextlib.suppress(Unanswered, KeyError, ValueError):
            ends = parse_end(parse_jobs(self._ask("qstat", "-f", "-F", "json", job), [job])[job])
        return Allocation(job, tuple(dict.fromkeys(read_host_file("PBS_NODEFILE"))), ends)

    def granted(self) -> Node:
        return Node(cores=int(os.environ.get("NCPUS") or 0) or None)

    def _with_history(self, program: str, *arguments: str) -> Answer:
        answer = self._ask(program, "-x", *arguments)
        has_none = "not configured to maintain job history" in answer.err + answer.out
        return self._ask(program, *arguments) if has_none else answer


def smallest_node(listing: str, node: NodeRequest) -> NodeRequest | None:
    """`node`, with what it leaves open filled in from `pbsnodes -a -F json`, so that every node can grant it."""
    listed = json.loads(listing[listing.index("{") :], strict=False)["nodes"].values()
    offers = [offer for entry in listed if (offer := entry["resources_available"]).get("ncpus") and offer.get("mem")]
    if not offers:
        return None
    cores, gpus = (min(int(offer.get(key, 0)) for offer in offers) for key in ("ncpus", "ngpus"))
    memory = min(_bytes(str(offer["mem"])) for offer in offers) >> 20 << 20
    gpus = gpus if node.gpus is None else node.gpus
    return dataclasses.replace(node, cores=node.cores or cores, gpus=gpus, memory=node.memory or memory)


def _bytes(size: str) -> int:
    unit = size.lower().lstrip("0123456789")
    return int(size[: len(size) - len(unit)]) * 1024 ** ("b", "kb", "mb", "gb", "tb").index(unit or "b")


def parse_jobs(answer: Answer, jobs: Sequence[str]) -> dict[str, Mapping[str, Any]]:
    """The records of `qstat -f -F json`."""
    require_success(answer, _GONE)
    # Some versions copy backslashes from a job's variables into the JSON as they are.
    text = re.sub(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})?', lambda escape: escape[0] if escape[1] else r"\\", answer.out)
    if not text.strip() and re.search(_GONE, answer.err):
        return {}
    try:
        listed = json.loads(text[text.index("{") :], strict=False).get("Jobs", {})
    except ValueError:
        raise answer.failure() from None
    by_number = {_number(job): record for job, record in listed.items()}
    return {job: by_number[_number(job)] for job in jobs if _number(job) in by_number}


def _number(job: str) -> str:
    """A job's id without its server, whose name may be printed long or short."""
    return job.partition(".")[0]


def parse_status(record: Mapping[str, Any]) -> JobStatus:
    state, comment = record.get("job_state"), str(record.get("comment", ""))
    if state in _WAITING:
        waits_for_a_job = record.get("substate") == _WAITS_FOR_A_JOB
        return JobStatus("queued", None, comment or ("waiting for another job" if waits_for_a_job else _WAITING[state]))
    if state not in ("F", "X"):
        return JobStatus("running", None, comment, suspended=state in ("S", "U"))
    code = record.get("Exit_status")
    reason: Reason | None = _BY_EXIT_STATUS.get(code or 0)
    if reason is None and code != 0:
        if "exceeded resource walltime" in comment:
            reason = "walltime"
        elif "preempt" in comment.lower():
            reason = "preempted"
        else:
            reason = "cancelled" if record.get("substate") == _DELETED else "error"
    return JobStatus("ended", reason, comment or ("it never ran" if code is None else f"exit status {code}"))


def parse_end(record: Mapping[str, Any]) -> float:
    """The time at which a job's walltime ends. qstat prints times in the zone of the process that asks."""
    started = time.mktime(time.strptime(record["stime"], "%a %b %d %H:%M:%S %Y"))
    return started + parse_duration(record["Resource_List"]["walltime"])
