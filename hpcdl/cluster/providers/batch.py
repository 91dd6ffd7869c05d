"""What Slurm, PBS and LSF have in common. Their own files only build commands and parse answers."""

import math
import os
import re
from abc import abstractmethod
from pathlib import Path
from typing import ClassVar

from hpcdl.cluster import datawarp
from hpcdl.cluster.commands import Answer, Invocation, NotInstalled, run
from hpcdl.cluster.node_request import GPUS_PER_NODE, NodeRequest, node_request
from hpcdl.cluster.providers.base import JobRequest, Provider, QueueFull, Refused
from hpcdl.cluster.script import script_body
from hpcdl.errors import HpcdlError
from hpcdl.spec.site import check_word
from hpcdl.store.atomic import replacing

SCRIPT = "job.sh"

_INCONCLUSIVE = re.compile(
    r"timed? ?out|unable to contact|cannot connect|could not connect|connection (refused|reset|failure)|zero bytes|"
    r"temporarily|try again|not responding|no route to host|communicat|end of file|is down|i/o error|standby mode|"
    r"unexpected message|protocol (error|failure)|library call",
    re.IGNORECASE,
)
_TOO_MANY_JOBS = re.compile(
    r"MaxSubmitJob|maximum number of jobs|would exceed .*limit|job threshold reached",
    re.IGNORECASE,
)
_LAUNCH_PREFIXES = ("PMI_", "PMIX_", "PALS_", "JSM_", "HYDRA_PROXY", "DW_", "HPCDL_DATAWARP_", "HPCDL_STAGE_OUT")
_PER_JOB_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
    "ZE_AFFINITY_MASK",
    "TMPDIR",
)


class BatchProvider(Provider):
    prefix: ClassVar[str]
    """The start of a directive, such as `#SBATCH`."""
    job_variable: ClassVar[str]
    """The variable that holds the id of the job that a process runs in."""
    inherited: ClassVar[re.Pattern[str]]
    """Matches the variables that would change a new job, or the answer to a query."""
    submitted: ClassVar[re.Pattern[str]]
    """Finds the id in what a submission prints."""
    gpu_option: ClassVar[re.Pattern[str]]
    """Matches a directive that asks for GPUs."""
    memory_option: ClassVar[re.Pattern[str]]
    preamble: ClassVar[tuple[str, ...]] = ()
    """Commands for the top of the script."""

    @abstractmethod
    def _shape_options(self, request: JobRequest) -> list[str]:
        """The options for nodes, time and output, which a Parsl provider would write by itself."""

    @abstractmethod
    def _policy_options(self, request: JobRequest) -> list[str]:
        """The options for name, account, queue, dependency, and what happens on a failure."""

    @abstractmethod
    def _node_options(self, node: NodeRequest, gpus: int | None, memory: int | None) -> list[str]:
        """The options for cores, and for GPUs and MiB of memory that no directive asks for. 0 MiB is all memory."""

    @abstractmethod
    def _submit_command(self, request: JobRequest, script: str) -> Invocation: ...

    def script(self, request: JobRequest) -> str:
        lines = [
            "#!/bin/bash -l" if self.site.login_shell else "#!/bin/bash",
            *(f"{self.prefix} {option}" for option in self._shape_options(request)),
            *self.policy_directives(request),
            *self.preamble,
        ]
        return "\n".join(lines) + "\n" + script_body(self.site, request)

    def policy_directives(self, request: JobRequest) -> list[str]:
        """All directives but those of `_shape_options`. The site's own come last, where they win."""
        try:
            for value in filter(None, (request.name, request.queue, request.after)):
                check_word(value)
        except ValueError as error:
            raise Refused(f"in a job's directives, {error}") from None
        tiers = dict.fromkeys([request.staging.tier if request.staging else None, request.software_tier])
        of_tier = [directive for tier in tiers if tier for directive in self.site.storage[tier].directives]
        options = [*self._policy_options(request), *self._resource_options(self.node(request)), *of_tier]
        return [
            *(f"{self.prefix} {option}" for option in options if not option.startswith("#")),
            *(line for line in options if line.startswith("#")),
            *datawarp.directives(self.site, request),
        ]

    def node(self, request: JobRequest) -> NodeRequest:
        return request.node or node_request(self.site, cores=request.ranks_per_node)

    def _resource_options(self, node: NodeRequest) -> list[str]:
        """The node's options and the site's directives, in which the step's number of GPUs replaces the site's."""
        directives = list(self.site.directives)
        if gpus := node.asked.gpus:
            directives = [GPUS_PER_NODE.sub(rf"\g<1>{gpus}", line) for line in directives]
        if gpus is not None:
            directives = [
                line for line in directives if not self.gpu_option.search(line) or (gpus and GPUS_PER_NODE.search(line))
            ]
        if node.asked.memory:
            directives = [line for line in directives if not self.memory_option.search(line)]
        memory = mebibytes(node.memory) if node.memory else None
        if node.exclusive and not (node.asked.memory or self.site.whole_nodes):
            memory = 0
        has_gpus, has_memory = (any(map(kind.search, directives)) for kind in (self.gpu_option, self.memory_option))
        return [*self._node_options(node, None if has_gpus else node.gpus, None if has_memory else memory), *directives]

    def submit(self, request: JobRequest) -> str:
        script = self.script(request)
        write_script(request, script)
        try:
            answer = self._run(self._submit_command(request, script))
        except NotInstalled as error:
            raise Refused(f"site {self.site.name}: {error}") from None
        # A login banner may come first, with lines that look like an id.
        if not answer.code and (found := self.submitted.findall(answer.out)):
            return str(found[-1])
        if answer.code <= 0 or is_inconclusive(answer.err + answer.out):
            raise answer.failure()
        raise refusal(f"{answer.program} refused {request.folder / SCRIPT}: {answer.complaint}")

    def _run(self, command: Invocation) -> Answer:
        in_job = self.job_variable in os.environ
        environ = {
            name: value
            for name, value in os.environ.items()
            if not (
                self.inherited.match(name)
                or name.startswith(_LAUNCH_PREFIXES)
                or (in_job and name in _PER_JOB_VARIABLES)
            )
        }
        if command.folder:
            environ["PWD"] = str(command.folder.absolute())
        return run(command, self.site.command_timeout, environ)

    def _ask(self, *argv: str) -> Answer:
        return self._run(Invocation(argv))

    def _walltime(self, request: JobRequest, unit: int) -> int:
        """The walltime in units of so many seconds. It is rounded up, as zero would mean no limit."""
        return max(1, math.ceil((request.walltime or self.site.default_walltime) / unit))


def mebibytes(size: int) -> int:
    return math.ceil(size / 2**20)


def write_script(request: JobRequest, script: str) -> None:
    with replacing(request.folder / SCRIPT) as temporary:
        temporary.write_bytes(os.fsencode(script))
        temporary.chmod(temporary.stat().st_mode | 0o100)


def is_inconclusive(message: str) -> bool:
    """Whether a submission that failed with this message may have made a job, or may work the next time."""
    return not message.strip() or bool(_INCONCLUSIVE.search(message.partition("usage:")[0]))


def refusal(message: str) -> Refused:
    return QueueFull(message) if _TOO_MANY_JOBS.search(message) else Refused(message)


def require_success(answer: Answer, harmless: str) -> None:
    """Raises Unanswered, unless the command worked or each of its complaints matches `harmless`."""
    lines = [line for line in (answer.err.strip() or answer.out).splitlines() if line.strip()]
    if answer.code and not (lines and all(re.search(harmless, line) for line in lines)):
        raise answer.failure()


def is_plain(path: Path) -> bool:
    """Whether a path can stand in a directive or a shell line as it is."""
    return bool(re.fullmatch(r"[A-Za-z0-9_+./-]+", str(path.absolute())))


def scheduler_log(request: JobRequest) -> str:
    """The file for PBS's or LSF's own messages. They copy it with tools that fail on odd paths, so it may be none."""
    return str(request.folder.absolute() / "scheduler.log") if is_plain(request.folder) else "/dev/null"


def read_host_file(variable: str) -> list[str]:
    """The first word of each line of the file that the variable names."""
    try:
        return [line.split()[0] for line in Path(os.environ[variable]).read_text().splitlines() if line.strip()]
    except KeyError:
        raise HpcdlError(f"${variable} is not set, so the job's nodes are unknown") from None
    except OSError as error:
        raise HpcdlError(f"${variable}: cannot read the job's nodes from {error.filename}: {error.strerror}") from None
