"""The job of `hpcdl doctor`. It uses the nodes in each of the ways that steps do."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hpcdl.cluster.mpi import has_mpi4py
from hpcdl.cluster.providers.base import JobRequest
from hpcdl.cluster.providers.table import provider_for
from hpcdl.cluster.topology import switch_paths
from hpcdl.errors import HpcdlError
from hpcdl.job.launcher import Launcher
from hpcdl.job.pools import function_pool
from hpcdl.job.slots import cut_slots
from hpcdl.job.software_packages import BASE_MODULES, FRAMEWORK_MODULES, missing_modules, require
from hpcdl.job.staging import remove_leftovers, stage_to_tier, tier_folder
from hpcdl.job.step_context import enter_step, framework_of_step, software_of
from hpcdl.job.stop_signal import StopSignal
from hpcdl.spec.base import format_duration
from hpcdl.spec.site import Site
from hpcdl.steps.commands import Command, Shape
from hpcdl.steps.table import kind_for
from hpcdl.store.atomic import read_record, write_record
from hpcdl.store.records import Identity, Resolved
from hpcdl.store.run_dir import RunDir
from hpcdl.store.secrets import Secrets
from hpcdl.train.task import rank_environment

_TIMEOUT = 60.0
_FRAMEWORK_TIME = 400.0
_WORLD = "from mpi4py import MPI; print('world', MPI.COMM_WORLD.allreduce(1), MPI.get_vendor()[0])"
_DEVICE_ADVICE = (
    "install a build of the framework for these GPUs (for TensorFlow on NVIDIA, hpcdl's extra cuda), "
    "load its libraries in setup, or name other software"
)
_SURVEY = (
    "import os; from hpcdl.cluster.binding import visible_gpus; from hpcdl.job.binding import usable_cores; "
    "print('node', len(usable_cores()), len(visible_gpus(os.environ)))"
)


@dataclass(frozen=True)
class Check:
    name: str
    finding: str
    advice: str | None = None
    """What to change. None if the check passed."""


class ProbeFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.order, self.checks, self.data = folder / "order.json", folder / "checks.json", folder / "data"


def read_checks(files: ProbeFiles) -> tuple[list[Check], bool]:
    """The checks that have been made so far, and whether that is all of them."""
    record = read_record(files.checks) or {"checks": [], "whole": False}
    return [Check(**check) for check in record["checks"]], record["whole"]


class _Probe:
    def __init__(self, files: ProbeFiles, order: dict[str, Any]) -> None:
        self.files, self.order, self.site = files, order, Site.model_validate(order["site"])
        self.provider = provider_for(self.site, files.folder / "scheduler")
        self.owner = files.folder.name.removeprefix("hpcdl-")
        self.checks: list[Check] = []
        run = RunDir(files.folder)
        self.secrets = Secrets.load(run.secrets)
        idle = Resolved(name="doctor", kind="run", spec={"run": "true"}, values={}, folder=str(files.folder))
        self.kind = kind_for(Resolved.model_validate(order.get("step") or idle), run)

    def run(self) -> None:
        if self._try("nodes", self._nodes, "check scheduler in the site file, and that no directive sets the nodes"):
            if self._try("launcher", self._check_launcher, "correct launcher, launcher_args or node in the site file"):
                self._try("MPI", self._mpi, self._mpi_advice())
                self._try("storage", self._storage, "correct the first tier of storage in the site file")
                self._try("workers", self._workers, "name the nodes' network as address_interface in the site file")
                if self._try("software", self._software, "correct software or setup, in the step or the site file"):
                    self._try("devices", self._devices, _DEVICE_ADVICE)
            self._try("topology", self._topology, "correct topology in the site file, or set it to {source: none}")
            self._try("chaining", self._chaining, "set submit_from_jobs: false, or chain: false for this queue")
            remove_leftovers(self.launcher)
            self.launcher.close()
        self._record(whole=True)

    def _try(self, name: str, check: Callable[[], str], advice: str) -> bool:
        try:
            self.checks.append(Check(name, check()))
        except (HpcdlError, OSError) as error:
            self.checks.append(Check(name, self.secrets.hide(str(error)), advice))
        self._record(whole=False)
        return self.checks[-1].advice is None

    def _record(self, whole: bool) -> None:
        write_record(self.files.checks, {"checks": [vars(check) for check in self.checks], "whole": whole})

    def _nodes(self) -> str:
        allocation = self.provider.allocation()
        if allocation is None or len(allocation.nodes) < self.order["nodes"]:
            raise HpcdlError(
                f"the job sees {len(allocation.nodes) if allocation else 0} of {self.order['nodes']} nodes"
            )
        self.launcher = Launcher(self.site, allocation, self.files.folder, StopSignal())
        left = f"{format_duration(allocation.ends - time.time())} left" if allocation.ends else "end time not told"
        return f"{', '.join(allocation.nodes[:4])}; {left}"

    def _on_each_node(self, word: str, code: str, mpi: bool) -> list[list[str]]:
        """Runs Python code on each node, and returns the words after `word` in each node's output."""
        log, nodes = self.files.folder / f"{word}.log", self.launcher.resources.nodes
        command = Command([sys.executable, "-P", "-c", code], str(log), timeout=_TIMEOUT)
        if mpi:
            exit = self.launcher.run_ranks(command, cut_slots(self.launcher.resources, Shape(len(nodes)), 1)[0])
        else:
            exit = self.launcher.run_plain(command, self.launcher.one_per_node())
        if not exit.ok:
            raise HpcdlError(exit.describe("the launch"))
        lines = [line.partition(f"{word} ")[2].split() for line in log.read_text(errors="replace").splitlines()]
        answers = [words for words in lines if words and words[0].isdecimal()]
        if len(answers) != len(nodes):
            raise HpcdlError(f"{len(answers)} of {len(nodes)} processes answered")
        return answers

    def _check_launcher(self) -> str:
        cores, gpus = min((int(cores), int(gpus)) for cores, gpus in self._on_each_node("node", _SURVEY, mpi=False))
        finding = f"a process on each node sees {cores} cores and {gpus} GPUs"
        if not self.site.is_local and (cores < (self.site.node.cores or 0) or gpus < (self.site.node.gpus or 0)):
            raise HpcdlError(f"{finding}, fewer than the site file says")
        if not self.site.is_local and gpus < self.launcher.resources.gpus:
            raise HpcdlError(f"{finding}, but the job has {self.launcher.resources.gpus}")
        return finding

    def _mpi(self) -> str:
        if not has_mpi4py():
            return "mpi4py is not installed, so Keras cannot train; PyTorch does without"
        answers = self._on_each_node("world", _WORLD, mpi=True)
        if (size := int(answers[0][0])) != len(answers):
            raise HpcdlError(f"{len(answers)} ranks formed worlds of {size}: the launcher does not match the library")
        return f"{size} ranks of {' '.join(answers[0][1:])} reach each other"

    def _mpi_advice(self) -> str:
        if self.site.mpi == "system":
            return "load the site's MPI in setup, and give srun its --mpi option in launcher_args"
        return "set launcher: mpiexec, or set mpi: system and load the site's MPI in setup"

    def _storage(self) -> str:
        if not (tier := self.order["tier"]):
            return "the site has no tier; data is read where it lies"
        folder = tier_folder(self.launcher, tier, self.owner)
        if self.site.storage[tier].kind == "folder" and self.site.storage[tier].path:
            self.launcher.leftovers.append(str(folder))
        stage_to_tier(self.launcher, self.files.data, tier, self.owner, whole=True)
        self._on_each_node("size", "import os; print('size', os.stat(os.environ['HPCDL_DATA'] + '/sample')[6])", False)
        return f"staged a file to {tier}, at {folder}"

    def _workers(self) -> str:
        whole = self.launcher.resources
        self.launcher.resources = replace(whole, cores=1)
        try:
            with function_pool(self.launcher, {}) as (executor, _):
                executor.submit(os.getpid).result(_TIMEOUT)
        finally:
            self.launcher.resources = whole
        return "the pool for conversion answers"

    def _software(self) -> str:
        nothing = Identity(lineage={}, extent={})
        if warning := enter_step(self.launcher, self.kind, nothing, self.files.folder / "setup.log", bool):
            raise HpcdlError(warning)
        software = software_of(self.kind.step, self.site)
        return f"the {software}" if software else f"hpcdl's own, {sys.prefix}"

    def _devices(self) -> str:
        """Loads the framework in one rank for each GPU, started as a training's ranks are."""
        software, launcher = software_of(self.kind.step, self.site), self.launcher
        framework = self.order.get("framework") or framework_of_step(self.kind)
        if framework == "none":
            return "not tried"
        if not framework and len(missing_modules(launcher, "the software", ["torch", "tensorflow"])) == 2:
            return "neither PyTorch nor TensorFlow is installed, so nothing can train"
        if software:
            require(launcher, software, (*BASE_MODULES, *FRAMEWORK_MODULES.get(framework or "", ())))
        asked, found = self.kind.step.resources.gpus, launcher.resources
        gpus = found.gpus if asked is None else asked
        ranks = max(len(found.nodes), gpus if found.one_machine else min(gpus, found.cores) * len(found.nodes))
        slot = cut_slots(replace(found, gpus=gpus, step_gpus=gpus), Shape(ranks), 1)[0]
        log, argv = self.files.folder / "devices.log", [sys.executable, "-P", "-m", "hpcdl.train.device_check"]
        defaults = rank_environment(ranks if found.one_machine else slot.bindings[0][1], found.cores)
        command = Command([*argv, *filter(None, [framework])], str(log), {}, defaults, timeout=_FRAMEWORK_TIME)
        exit = launcher.run_ranks(launcher.in_software(command), slot, self.kind.step.launcher)
        if not exit.ok:
            raise HpcdlError(exit.describe("the check"))
        lines = [line.removeprefix("[0] ") for line in log.read_text(errors="replace").splitlines()]
        return "; ".join(line for line in lines if line.lower().startswith(("keras", "torch", "pytorch", "tensorflow")))

    def _topology(self) -> str:
        if self.site.topology.source == "none":
            return "the site has none; groups follow the scheduler's order"
        paths = switch_paths(self.site, self.launcher.resources.nodes)
        if not all(paths.get(node) for node in self.launcher.resources.nodes):
            if self.site.topology.source == "slurm":
                return "Slurm names no switches; groups follow the scheduler's order"
            raise HpcdlError("the switches of the job's nodes are unknown")
        return "; ".join(f"{node} is on {'/'.join(paths[node])}" for node in self.launcher.resources.nodes[:2])

    def _chaining(self) -> str:
        if not (self.provider.chains and self.site.submit_from_jobs and self.order["chain"]):
            return "not used here"
        folder = self.files.folder / "successor"
        folder.mkdir()
        shape = (self.order["nodes"], 1, self.order["walltime"], self.order["queue"])
        request = JobRequest(f"{self.files.folder.name}-next", ["true"], folder, *shape, after=self.launcher.job)
        self.provider.cancel([self.provider.submit(request)])
        return "a job can queue and cancel its successor"


if __name__ == "__main__":
    probe_files = ProbeFiles(Path(sys.argv[1]))
    _Probe(probe_files, read_record(probe_files.order) or {}).run()
