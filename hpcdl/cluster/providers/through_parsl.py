"""Submits through any Parsl provider that a site file names."""

import hashlib
import importlib
import inspect
import math
import os
import socket
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hpcdl.cluster.providers.base import Allocation, JobRequest, JobStatus, Provider, Reason, Refused, Unanswered
from hpcdl.cluster.providers.batch import (
    SCRIPT,
    BatchProvider,
    is_inconclusive,
    is_plain,
    read_host_file,
    refusal,
    write_script,
)
from hpcdl.cluster.providers.lsf import LsfProvider
from hpcdl.cluster.providers.pbs import PbsProvider
from hpcdl.cluster.providers.slurm import SlurmProvider
from hpcdl.cluster.script import quote, script_body
from hpcdl.errors import suggest
from hpcdl.spec.site import Node, Site

_OWN: dict[str, type[BatchProvider]] = {
    "SlurmProvider": SlurmProvider,
    "PBSProProvider": PbsProvider,
    "LSFProvider": LsfProvider,
}
_ENDED: dict[str, Reason | None] = {
    "COMPLETED": None,
    "SCALED_IN": "cancelled",
    "CANCELLED": "cancelled",
    "FAILED": "error",
    "MISSING": "error",
    "TIMEOUT": "walltime",
}
_NOT_FOR_THE_SITE = ("launcher", "nodes_per_block", "walltime")


class ParslProvider(Provider):
    """Submits through Parsl, whose providers know only their own jobs, so this object must live as long as they do.

    Where hpcdl knows the scheduler, it asks that directly: Parsl's providers call a job that is not listed yet
    completed.
    """

    chains = False
    attaches = False

    def __init__(self, site: Site, records: Path) -> None:
        super().__init__(site, records)
        self._arguments = dict(site.parsl or {})
        self._name: str = self._arguments.pop("provider")
        self._direct = _OWN[self._name](site, records) if self._name in _OWN else None
        self._submitters: dict[str, Any] = {}
        self._jobs_by_name: dict[str, list[str]] = {}

    def script(self, request: JobRequest) -> str:
        if not self._direct and request.node and request.node.asked != Node():
            raise Refused(
                f"site {self.site.name}: hpcdl cannot ask Parsl's {self._name} for gpus, cores or memory; "
                "ask for them in the site's parsl arguments, and set whole_nodes: true"
            )
        header = [
            "#!/bin/bash -l" if self.site.login_shell else "#!/bin/bash",
            f"# Parsl's {self._name} asks for {request.nodes} nodes for {self._walltime(request)}, and runs this.",
            *(self._direct.policy_directives(request) if self._direct else ()),
        ]
        return "\n".join(header) + "\n" + script_body(self.site, request)

    def submit(self, request: JobRequest) -> str:
        write_script(request, self.script(request))
        submitter = self._build(request)
        shell = "bash -l" if self.site.login_shell else "bash"
        try:
            job = submitter.submit(f"exec {shell} {quote(request.folder.absolute() / SCRIPT)}", 1, request.name)
        except subprocess.TimeoutExpired as error:
            raise Unanswered(f"Parsl's {self._name} got no answer: {error}") from None
        except Exception as error:
            why = str(getattr(error, "stderr", None) or error).strip()
            message = f"Parsl's {self._name} could not submit {request.folder / SCRIPT}: {why}"
            raise Unanswered(message) if is_inconclusive(why) else refusal(message) from None
        if job is None:
            raise Refused(f"Parsl's {self._name} could not submit its script in {submitter.script_dir}")
        self._submitters[str(job)] = submitter
        self._jobs_by_name.setdefault(request.name, []).append(str(job))
        return str(job)

    def status(self, jobs: Sequence[str]) -> dict[str, JobStatus]:
        return self._direct.status(jobs) if self._direct else {job: self._status(job) for job in jobs}

    def _status(self, job: str) -> JobStatus:
        if job not in self._submitters:
            return JobStatus("unknown", None, "submitted through Parsl by another process")
        try:
            state = self._submitters[job].status([job])[0].state.name
        except Exception as error:
            raise Unanswered(f"Parsl's {self._name} could not tell the state of job {job}: {error}") from None
        if state in _ENDED:
            return JobStatus("ended", _ENDED[state], state)
        if state == "UNKNOWN":
            raise Unanswered(f"Parsl's {self._name} could not tell the state of job {job}")
        return JobStatus("running" if state == "RUNNING" else "queued", None, state)

    def find(self, name: str) -> list[str]:
        return self._direct.find(name) if self._direct else list(self._jobs_by_name.get(name, ()))

    def cancel(self, jobs: Sequence[str]) -> None:
        if self._direct:
            return self._direct.cancel(jobs)
        for job in jobs:
            if self._status(job).state in ("queued", "running"):
                try:
                    is_cancelled = all(self._submitters[job].cancel([job]))
                except Exception as error:
                    raise Unanswered(f"Parsl's {self._name} could not cancel job {job}: {error}") from None
                if not is_cancelled and self._status(job).state != "ended":
                    raise Unanswered(f"Parsl's {self._name} could not cancel job {job}")

    def allocation(self) -> Allocation | None:
        for scheduler in _OWN.values():
            if allocation := scheduler(self.site, self.records).allocation():
                return allocation
        if "PE_HOSTFILE" in os.environ and "JOB_ID" in os.environ:
            return Allocation(os.environ["JOB_ID"], tuple(dict.fromkeys(read_host_file("PE_HOSTFILE"))), None)
        return Allocation(os.environ.get("JOB_ID") or str(os.getpid()), (socket.gethostname(),), None)

    def granted(self) -> Node:
        return self._direct.granted() if self._direct else Node()

    def _walltime(self, request: JobRequest) -> str:
        """The walltime as Parsl takes it, which drops seconds and knows no days."""
        hours, minutes = divmod(math.ceil((request.walltime or self.site.default_walltime) / 60), 60)
        return f"{hours:02}:{minutes:02}:00"

    def _build(self, request: JobRequest) -> Any:
        """A Parsl provider for this job alone, as each has one job size."""
        from parsl.launchers import SimpleLauncher

        kind = self._provider_class()
        accepted = inspect.signature(kind).parameters
        allowed = [name for name in accepted if name not in _NOT_FOR_THE_SITE]
        for name in self._arguments:
            if name not in allowed:
                hint = "; hpcdl sets it for each job" if name in _NOT_FOR_THE_SITE else suggest(name, allowed)
                raise Refused(f"site {self.site.name}: parsl: {self._name} cannot be given '{name}'{hint}")
        ours = {"launcher": SimpleLauncher(), "nodes_per_block": request.nodes, "walltime": self._walltime(request)}
        arguments: dict[str, Any] = {"cmd_timeout": math.ceil(self.site.command_timeout), **ours}
        if self._direct:
            options = [*self._direct.policy_directives(request), self._arguments.get("scheduler_options", "")]
            if isinstance(self._direct, PbsProvider) and (chunk := self._direct.chunk(request)):
                arguments["cpus_per_node"] = int(chunk.pop("ncpus", 1))
                arguments["select_options"] = ":".join(f"{key}={value}" for key, value in chunk.items())
            arguments |= {
                "exclusive": self._direct.node(request).exclusive,
                **self._arguments,
                "scheduler_options": "\n".join(options),
            }
        else:
            arguments |= {"account": self.site.account, "queue": request.queue, **self._arguments}
        try:
            submitter = kind(
                **{key: value for key, value in arguments.items() if key in accepted and value is not None}
            )
        except Exception as error:
            raise Refused(f"site {self.site.name}: parsl: cannot build {self._name}: {error}") from None
        submitter.script_dir = str(self._script_folder())
        return submitter

    def _provider_class(self) -> Any:
        module_name, _, name = self._name.replace(":", ".").rpartition(".")
        try:
            module = importlib.import_module(module_name or "parsl.providers")
        except ImportError as error:
            raise Refused(f"site {self.site.name}: parsl.provider: {error}") from None
        if not hasattr(module, name):
            known = [name for name in dir(module) if name.endswith("Provider")]
            raise Refused(f"site {self.site.name}: parsl.provider: there is no '{name}'{suggest(name, known)}")
        return getattr(module, name)

    def _script_folder(self) -> Path:
        """A folder for Parsl's scripts, which the nodes must see and whose path Parsl does not quote."""
        folder = self.records.absolute()
        if not is_plain(folder):
            cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
            folder = cache / "hpcdl" / "parsl" / hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
        folder.mkdir(parents=True, exist_ok=True)
        return folder
