"""Slurm, with or without accounting."""

import contextlib
import os
import re
from collections.abc import Sequence

from hpcdl.cluster.commands import Invocation
from hpcdl.cluster.node_request import NodeRequest
from hpcdl.cluster.nodelists import expand
from hpcdl.cluster.providers.base import Allocation, JobRequest, JobStatus, Reason, Unanswered
from hpcdl.cluster.providers.batch import SCRIPT, BatchProvider, require_success
from hpcdl.spec.site import Node

_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
_ENDED: dict[str, Reason | None] = {
    "COMPLETED": None,
    "FAILED": "error",
    "TIMEOUT": "walltime",
    "DEADLINE": "walltime",
    "PREEMPTED": "preempted",
    "NODE_FAIL": "node_failure",
    "BOOT_FAIL": "node_failure",
    "OUT_OF_MEMORY": "oom",
    "CANCELLED": "cancelled",
    "REVOKED": "cancelled",
}
_UNKNOWN_JOB = "Invalid job id specified"
# Slurm may send the warning a minute early, which would take too much of a short job.
_SHORTEST_WARNED = 300


class SlurmProvider(BatchProvider):
    prefix = "#SBATCH"
    job_variable = "SLURM_JOB_ID"
    inherited = re.compile(r"SLURM_(?!CONF|JWT$|CLUSTERS$)|SLURMD_|SBATCH_|SRUN_|SQUEUE_|SACCT_|SCANCEL_")
    submitted = re.compile(r"^(?:Submitted batch job )?(\d+)(?:;\S+| on cluster \S+)?\s*$", re.MULTILINE)
    gpu_option = re.compile(r"^(--gres[= ](none|(\S*,)?gpu)|--gpus\b|-G|--tres-per-task[= ]\S*gpu)")
    memory_option = re.compile(r"^--mem(-per-cpu|-per-gpu)?[= ]")

    def _shape_options(self, request: JobRequest) -> list[str]:
        hours, minutes = divmod(self._walltime(request, 60), 60)
        # The log is named relative to the folder that sbatch runs in, but Slurm reads % and \ in that path too.
        is_pattern = {"%", "\\"} & set(f"{request.folder.absolute()}{request.folder.resolve()}")
        return [
            f"--nodes={request.nodes}",
            f"--time={hours:02}:{minutes:02}:00",
            *["--exclusive"] * self.node(request).exclusive,
            f"--output={os.devnull if is_pattern else 'job.log'}",
            "--open-mode=append",
        ]

    def _policy_options(self, request: JobRequest) -> list[str]:
        options = [f"--job-name={request.name}", *self._queue_options(request), "--no-requeue", "--no-kill"]
        if self.site.account:
            options.append(f"--account={self.site.account}")
        if request.after:
            options.append(f"--dependency=afterany:{request.after}")
        if (seconds := self._walltime(request, 1)) >= _SHORTEST_WARNED:
            options.append(f"--signal=B:USR1@{min(120, seconds // 20)}")
        return options

    def _node_options(self, node: NodeRequest, gpus: int | None, memory: int | None) -> list[str]:
        options = [] if node.exclusive else [f"--mincpus={node.cores}"]
        if gpus:
            # Of two --gres options, only the last counts.
            has_gres = any(line.startswith("--gres") for line in self._all_directives())
            options.append(f"--gpus-per-node={gpus}" if has_gres else f"--gres=gpu:{gpus}")
        return options + ([] if memory is None else [f"--mem={memory}M" if memory else "--mem=0"])

    def _all_directives(self) -> list[str]:
        return [*self.site.directives, *(line for tier in self.site.storage.values() for line in tier.directives)]

    def _queue_options(self, request: JobRequest) -> list[str]:
        name = request.queue
        qos = next((queue.qos for queue in self.site.queues if queue.name == name and queue.takes(request.nodes)), None)
        if qos is True:
            return [f"--qos={name}"]
        return [*([f"--partition={name}"] if name else []), *([f"--qos={qos}"] if qos else [])]

    def _submit_command(self, request: JobRequest, script: str) -> Invocation:
        exclude = [f"--exclude={nodes}"] if (nodes := self._excluded(request)) else []
        return Invocation(["sbatch", "--parsable", *exclude, SCRIPT], folder=request.folder)

    def avoid(self, job: str, request: JobRequest) -> None:
        if nodes := self._excluded(request):
            with contextlib.suppress(Unanswered):
                self._ask("scontrol", *self._cluster(), "update", f"JobId={job}", f"ExcNodeList={nodes}")

    def _excluded(self, request: JobRequest) -> str:
        """The nodes to avoid and those that the site excludes. Empty if too few would be left for the job to start."""
        if not request.avoid:
            return ""
        options = [*self._queue_options(request), *self.site.directives]
        avoided = {*request.avoid, *(node for nodes in _values(options, "exclude", "x") for node in expand(nodes))}
        partition = [f"--partition={name}" for name in _values(options, "partition", "p")[-1:]]
        try:
            answer = self._ask("sinfo", *self._cluster(), "--noheader", "--Node", "--format=%N %P", *partition)
        except Unanswered:
            return ""
        rows = [line.split() for line in answer.out.splitlines() if len(line.split()) == 2]
        usable = {node for node, name in rows if partition or name.endswith("*")} - avoided
        return ",".join(sorted(avoided)) if len(usable) >= request.nodes else ""

    def status(self, jobs: Sequence[str]) -> dict[str, JobStatus]:
        if not jobs:
            return {}
        rows = self._queue("%i|%T|%B|%N|%r", f"--jobs={','.join(jobs)}")
        known = {job: parse_state(state, why, host, nodes) for job, state, host, nodes, why in rows}
        if forgotten := [job for job in jobs if job not in known]:
            # Accounting lags, so it is believed only about how a job ended. Its last row for a job is the newest.
            history = {job: parse_state(state) for job, state in self._history(f"--jobs={','.join(forgotten)}")}
            known = {job: status for job, status in history.items() if status.state == "ended"} | known
        return {job: known.get(job, JobStatus("unknown")) for job in jobs}

    def find(self, name: str) -> list[str]:
        jobs = [job for job, _ in self._queue("%i|%T", f"--name={name}", f"--user={os.getuid()}")]
        return jobs or list(dict.fromkeys(job for job, _ in self._history(f"--name={name}", "--starttime=now-7days")))

    def cancel(self, jobs: Sequence[str]) -> None:
        if jobs:
            answer = self._ask("scancel", *self._cluster(), *jobs)
            require_success(answer, f"{_UNKNOWN_JOB}|already completing or completed|already finished")

    def allocation(self) -> Allocation | None:
        """The job that this process runs in, without the nodes that Slurm has taken out of it."""
        job, nodes = os.environ.get(self.job_variable), os.environ.get("SLURM_JOB_NODELIST")
        if not (job and nodes):
            return None
        ends, outdated = os.environ.get("SLURM_JOB_END_TIME", ""), True
        with contextlib.suppress(Unanswered):
            for listed_end, listed_nodes in self._queue("%e|%N", f"--jobs={job}")[:1]:
                ends, nodes, outdated = listed_end, listed_nodes or nodes, False
        return Allocation(job, tuple(expand(nodes)), float(ends) if ends.isdecimal() else None, outdated)

    def granted(self) -> Node:
        """The job's cores and GPUs per node.

        Slurm's variables describe only this node, so it is asked about the others.
        """
        cores, gpus = (int(os.environ.get(f"SLURM_{name}_ON_NODE") or 0) for name in ("CPUS", "GPUS"))
        job = os.environ.get(self.job_variable)
        if job and ("SLURMD_NODENAME" not in os.environ or (gpus and os.environ.get("SLURM_JOB_NUM_NODES") != "1")):
            with contextlib.suppress(Unanswered):
                gpus = min(parse_gpus(self._ask("scontrol", "--details", "show", "job", job).out), default=gpus)
        return Node(cores=cores or None, gpus=gpus or (0 if "SLURM_GPUS_ON_NODE" in os.environ else None))

    def _queue(self, columns: str, *filters: str) -> list[list[str]]:
        argv = ["squeue", *self._cluster(), "--noheader", "--all", "--states=all", f"--format={columns}", *filters]
        answer = self._run(Invocation(argv, env={"SLURM_TIME_FORMAT": "%s"}))
        if answer.code and _UNKNOWN_JOB in answer.err:
            return []
        bars = columns.count("|")
        lines = [line.strip() for line in answer.out.splitlines() if line.strip() and not line.startswith("CLUSTER:")]
        rows = [line.split("|", bars) for line in lines if line.count("|") >= bars]
        if answer.code or (not rows and (lines or "error:" in answer.err)):
            raise answer.failure()
        return rows

    def _history(self, *filters: str) -> list[list[str]]:
        """The id and state of each job that sacct lists. Empty where there is no accounting."""
        try:
            answer = self._ask("sacct", *self._cluster(), "-X", "-n", "-P", "--format=JobID,State", *filters)
        except Unanswered:
            return []
        return [line.split("|") for line in answer.out.splitlines() if line.count("|") == 1]

    def _cluster(self) -> list[str]:
        """The option that names the site's cluster, as a job sent to another cluster is known only there."""
        return [f"--clusters={name}" for name in _values(self.site.directives, "clusters?", "M")]


def _values(options: Sequence[str], long: str, short: str) -> list[str]:
    return [match[1] for option in options if (match := re.fullmatch(rf"(?:--{long}[= ]|-{short} ?)(\S+)", option))]


def parse_gpus(details: str) -> list[int]:
    """For each set of like nodes in `scontrol --details show job`, the GPUs that the job has on one of them."""
    lines = re.findall(r"^\s*Nodes=\S+ CPU_IDs=.*", details, re.MULTILINE)
    return [sum(map(int, re.findall(r"[=,]gpu(?::[^:,(\s]+)?:(\d+)(?![\w:])", line))) for line in lines]


def parse_state(state: str, why: str = "", batch_host: str = "", nodes: str = "") -> JobStatus:
    """The status that a Slurm state means. A state that is not known here counts as running."""
    word = state.partition(" ")[0].rstrip("+")
    detail = state if why in ("", "None") else f"{state} ({why})"
    if word in _ENDED:
        return JobStatus("ended", _ENDED[word], detail)
    if word in _WAITING:
        return JobStatus("queued", None, detail)
    if word == "RUNNING" and nodes and batch_host not in ("", "n/a", *expand(nodes)):
        # With --no-kill such a job keeps its other nodes until its time limit, with no script.
        return JobStatus(
            "running", "node_failure", f"{state}, without {batch_host}, where its script ran", host_lost=batch_host
        )
    return JobStatus("running", None, detail, suspended=word in ("SUSPENDED", "STOPPED"))
