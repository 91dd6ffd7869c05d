"""Gives a step the nodes of its job, and says how the attempt ended."""

import dataclasses
import errno
import logging
import math
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from hpcdl.cluster.providers.base import Allocation
from hpcdl.control.key import Key
from hpcdl.errors import HpcdlError
from hpcdl.faults import fault_point
from hpcdl.job.disk_reserve import disk_reserve
from hpcdl.job.heartbeat import heartbeat
from hpcdl.job.here import shared_owner
from hpcdl.job.launcher import Launcher
from hpcdl.job.launches import JobLaunches, end_all
from hpcdl.job.pools import SlotPool, function_pool
from hpcdl.job.recovery import Recovery
from hpcdl.job.setup import keeping_limits
from hpcdl.job.slots import JobResources, cut_slots
from hpcdl.job.software_packages import explained
from hpcdl.job.software_staging import SoftwareStaging
from hpcdl.job.staging import DataStaging, Interrupted, remove_leftovers
from hpcdl.job.standby import Standbys
from hpcdl.job.step_context import enter_step, software_of
from hpcdl.job.stop_signal import StopSignal, warning_time
from hpcdl.job.supervisor_watchdog import supervisor_watchdog
from hpcdl.job.worker_group import WorkerSpec
from hpcdl.spec.references import BadReference
from hpcdl.spec.site import Site
from hpcdl.spec.steps import CommandStep
from hpcdl.steps.commands import Command, Exit, Shape
from hpcdl.steps.job import CommandPool, Folders, OutOfTime, StepFailed, chain_replacements
from hpcdl.steps.kind import Kind
from hpcdl.steps.repair import commit_output
from hpcdl.steps.table import kind_for
from hpcdl.store.events import Phase
from hpcdl.store.records import ProgressRecord, Result, TaskRecord
from hpcdl.store.run_dir import AttemptDir, RunDir
from hpcdl.train.watchdog import Watchdog

log = logging.getLogger(__name__)

_NAMED_FILES = 20
_SHARE_FOR_HASHING = 0.02
_STAGING = "staging"
_SIGNAL_LAG = 2.0
"""A scheduler's signal may reach a command this much before it reaches the supervisor."""


class _Ending(Exception):
    """The job has been told to end."""


class Supervisor:
    """Implements `steps.job.Job`."""

    folders: Folders

    def __init__(
        self, run: RunDir, attempt: AttemptDir, task: TaskRecord, allocation: Allocation, found: JobResources
    ) -> None:
        self.run_dir, self.attempt, self.task = run, attempt, task
        self.site = Site.model_validate(task.site)
        self.kind: Kind[Any] = kind_for(task.step, run)
        self._saved = 0
        self._saved_at: float | None = None
        self.hang_timeout = self.kind.step.hang_timeout
        self.watchdog = Watchdog(self.hang_timeout, self.site.start_timeout)
        self.switches: Mapping[str, Sequence[str]] = {}
        self._data: DataStaging | None = None
        self._software: SoftwareStaging | None = None
        self._progress, self._waited_at = ("", 0, 0), -math.inf
        self._owner = shared_owner(allocation, run) if task.here else attempt.path.name
        now = time.time()
        self._ends = ends = allocation.ends or (now + task.walltime if task.walltime and not task.here else None)
        attempt.scratch.mkdir(exist_ok=True)
        self.stop_signal = StopSignal(ends and warning_time(now, ends))
        self.launcher = Launcher(self.site, allocation, attempt.scratch, self.stop_signal, found)
        self.launcher.secrets = self.kind.secrets
        self._standbys = Standbys(self.launcher)
        resources = self.kind.step.resources
        nodes = task.choose_nodes(allocation.nodes)
        self._watchers = [] if task.here else nodes
        working = len(nodes) if self.kind.elastic else task.nodes
        self._min_nodes = resources.min_nodes or (1 if self.kind.elastic else task.nodes)
        self.recovery = Recovery(self.launcher, attempt.events, nodes[working:], self._min_nodes)
        self.retries = self.recovery.retries
        gpus = found.gpus
        if resources.gpus is not None:
            gpus = min(found.gpus, resources.gpus * task.nodes) if found.one_machine else resources.gpus
        self.launcher.resources = dataclasses.replace(
            found,
            nodes=nodes[:working],
            cores=task.cores or resources.cores or found.cores,
            gpus=gpus,
            ranks_per_node=resources.ranks_per_node,
            step_gpus=None if resources.gpus is None else gpus,
        )
        self._ranks_per_node = task.ranks_per_node
        if not (resources.ranks_per_node or found.one_machine):
            # Where the site does not state its GPUs, only the job knows how many ranks that makes.
            self._ranks_per_node = max(task.ranks_per_node, min(gpus, self.launcher.resources.cores))
        self.ranks = task.nodes * self._ranks_per_node

    def supervise(self, prepare: Callable[[], Folders | None], review: Callable[[Result], None]) -> Result | None:
        """Performs the step, and returns its result, or None if only the scheduler knows the outcome.

        `prepare` returns None if the output exists after all. The heartbeat goes on during it and during `review`.
        """

        def progress() -> ProgressRecord:
            text, done, total = self._progress
            return ProgressRecord(time=0, text=text, done=done, total=total, saved=self.saved, saved_at=self._saved_at)

        with heartbeat(self.stop_signal, self.run_dir.cancelled, self.attempt.progress, progress), keeping_limits():
            try:
                with (
                    disk_reserve(self.attempt.disk_reserve),
                    supervisor_watchdog(self.launcher, self.attempt, self._watchers),
                ):
                    result: Result | None = self._perform(prepare())
            except Exception as error:
                result = self._result_of_error(error)
            finally:
                end_all(self._standbys.take_all())
                remove_leftovers(self.launcher)
                self.launcher.close()
            if result:
                result.message = self._explained(result)
                review(result)
        return result and result.model_copy(update={"lost": sorted(self.launcher.health.lost)})

    def _perform(self, folders: Folders | None) -> Result:
        if folders is None:
            return Result(outcome="ok", time=time.time(), message="its inputs are as they were")
        if len(self.launcher.resources.nodes) < self._min_nodes:
            raise StepFailed(
                f"the job has {len(self.launcher.resources.nodes)} of the {self.task.nodes} nodes that it asked for",
                "node_failure",
            )
        self._count_ranks()
        self.folders = folders
        folders.version.path.mkdir(parents=True, exist_ok=True)
        warning = enter_step(self.launcher, self.kind, self.task.identity, self.attempt.log, self._begin_setup)
        if tier := self.task.software_tier:
            self._software = SoftwareStaging(self.launcher, tier, self.run_dir, self.attempt)
            self._stage(None)
        self.report("")
        if self.kind.data() is None:
            self.enter_phase("working")
        started = time.monotonic()
        out, summary = self.kind.perform(self)
        fault_point("job.performed", step=self.task.step.name)
        seconds = 0 if self.warned else _SHARE_FOR_HASHING * (time.monotonic() - started)
        commit, repair = commit_output(self.kind, folders, out, seconds)
        warnings = [f"warning: {text}" for text in (warning, self._software and self._software.warning) if text]
        summary = "; ".join(filter(None, [repair, summary, *warnings]))
        files = sorted(os.listdir(folders.step.committed_out(commit)), key=lambda name: name != "results.json")
        return Result(outcome="ok", time=time.time(), message=summary, commit=commit, files=files[:_NAMED_FILES])

    def _begin_setup(self) -> None:
        self.report("setup")
        self.enter_phase("setup")

    def _explained(self, result: Result) -> str:
        software = software_of(self.kind.step, self.site)
        if software and result.outcome != "ok" and not isinstance(self.kind.step, CommandStep):
            return self.kind.secrets.hide(explained(result.message, software))
        return self.kind.secrets.hide(result.message)

    def _result_of_error(self, error: Exception) -> Result | None:
        if self.run_dir.cancelled.exists():
            return Result(outcome="cancelled", time=time.time())
        if self.stop_signal.ending.is_set():
            log.info("the job was told to end")
            return None
        if isinstance(error, StepFailed):
            details = {key: getattr(error, key) for key in ("outcome", "cause", "rank", "node", "final", "damaged")}
            return Result(time=time.time(), message=str(error), **details)
        is_full = any(getattr(e, "errno", None) in (errno.ENOSPC, errno.EDQUOT) for e in (error, error.__cause__))
        if isinstance(error, HpcdlError | BadReference | OSError):
            message = str(error)
        else:
            log.exception("unexpected error")
            message = f"{type(error).__name__}: {error}"
        return Result(
            outcome="error", time=time.time(), message=message, final=is_full, cause="disk_full" if is_full else None
        )

    @property
    def saved(self) -> int:
        return self._saved

    @saved.setter
    def saved(self, count: int) -> None:
        if count > self._saved:
            self._saved, self._saved_at = count, time.time()

    @property
    def warned(self) -> bool:
        return self.stop_signal.warned

    @property
    def control(self) -> Key:
        return self.launcher.agents.server.root

    @property
    def data_is_shared_out(self) -> bool:
        return self.launcher.data_is_shared_out

    def keep_standbys(self) -> None:
        self._standbys.replenish()

    def raise_if_ending(self) -> None:
        if self.stop_signal.ending.is_set():
            raise _Ending

    def raise_if_ended_with_job(self, exit: Exit) -> None:
        # When the job ends, a rank gets SIGTERM. If its stub gets it first, the exit names no rank.
        is_like_the_end = exit.was_killed and (exit.rank is None or abs(exit.code) % 128 == signal.SIGTERM)
        is_doubtful = is_like_the_end and not (self.site.is_local or exit.lost or exit.hung)
        if is_doubtful and time.monotonic() > self._waited_at + _SIGNAL_LAG:  # once for all the items of a node
            self.stop_signal.ending.wait(_SIGNAL_LAG)
            self._waited_at = time.monotonic()
        self.raise_if_ending()
        if exit.was_killed and self._ends and time.time() > self._ends - _SIGNAL_LAG:
            raise OutOfTime

    def recover(self, exit: Exit, subject: str, *, ours: bool = True) -> dict[str, str | None]:
        changes = self._prepare_restart(exit, subject, ours)
        if self._data and ((changes and not self.kind.elastic) or exit.met_damaged_copy):
            return chain_replacements(changes, self._stage(self._data))
        return chain_replacements(changes, self._stage(None)) if changes else changes

    def _prepare_restart(self, exit: Exit, subject: str, ours: bool) -> dict[str, str | None]:
        self.raise_if_ending()
        failure = StepFailed.of(exit, subject, ours=ours)
        if not exit.is_accident or failure.final:
            raise failure
        if self.warned and not self.kind.elastic:
            raise failure if exit.lost else OutOfTime
        if subject == _STAGING or not self.kind.elastic:  # which counts the tries of each task
            self.recovery.check_restarts(exit, failure, subject, self.saved, self._progress[1])
            if not ours:
                self.recovery.check_command_restarts(exit, failure)
        changes = self.recovery.restart(failure, self._saved_at)
        self._count_ranks()
        return changes

    def _count_ranks(self) -> None:
        nodes = min(len(self.launcher.resources.nodes), self.task.nodes)
        self.ranks = self.kind.ranks_in(nodes * self._ranks_per_node)
        if not self.ranks:
            raise StepFailed(f"the job has lost nodes, and the {nodes} that are left are too few", "node_failure")

    @property
    def failure_interval(self) -> float:
        return self.recovery.failure_interval

    def enter_phase(self, phase: Phase) -> None:
        self.recovery.enter_phase(phase)

    def report(self, text: str, done: int = 0, total: int = 0) -> None:
        self._progress = (text, done, total)

    def place(self, groups: int | None) -> list[list[str]]:
        nodes = list(self.launcher.resources.nodes)
        if (groups or 1) == 1 and self.site.topology.source == "none":
            return [nodes]
        from hpcdl.cluster.placement import one_group_per_switch, place
        from hpcdl.cluster.topology import switch_paths

        paths = switch_paths(self.site, nodes)
        self.switches = {node: paths[node] for node in nodes if paths.get(node)}
        placed = place(nodes, paths, min(groups, len(nodes))) if groups else one_group_per_switch(nodes, paths)
        self.launcher.resources = dataclasses.replace(
            self.launcher.resources, nodes=[node for group in placed for node in group]
        )
        # A node's part of the data follows its place.
        if self._data and not self._data.whole and self.launcher.resources.nodes != nodes and self._stage(self._data):
            return self.place(groups)
        return placed

    def machine_load(self) -> tuple[int, int]:
        return self.ranks if self.site.is_local else self._ranks_per_node, self.launcher.resources.cores

    def stage(self, source: Path, *, whole: bool) -> None:
        optional = self.kind.step.stage == "auto"
        taken = self._software.size if self._software and self.task.tier == self.task.software_tier else 0
        self._data = DataStaging(self.launcher, self.task, self._owner, source, whole, optional, taken)
        self._stage(self._data)

    def _stage(self, staging: DataStaging | None) -> dict[str, str | None]:
        """Stages the software where it is lacking, and then the data. Returns the lost nodes, as `recover` does."""
        before = self._progress
        if (staging and self.task.tier) or (self._software and self._software.lacking()):
            self.report("staging")
            self.enter_phase("staging")
        try:
            if self._software:
                self._software.stage()
            if staging:
                staging.stage()
            return {}
        except Interrupted as accident:
            self.raise_if_ended_with_job(accident.exit)
            changes = self._prepare_restart(accident.exit, _STAGING, False)
        finally:
            self._progress = before
        return chain_replacements(changes, self._stage(staging))

    def run(self, command: Command, shape: Shape, tick: Callable[[], str | None]) -> Exit:
        self.raise_if_ending()
        slot = cut_slots(self.launcher.resources, shape, 1)[0]
        spec = WorkerSpec(self.launcher.in_software(command), slot, bool(shape.ranks), self.kind.step.launcher)
        exit = self._standbys.start(spec).finish(tick)
        if not exit.ok:
            self.raise_if_ended_with_job(exit)
        elif command.stop_code is None:
            self.raise_if_ending()  # a user's command may answer the scheduler's SIGTERM with 0, its work half done
        return exit

    def launches(self) -> JobLaunches:
        return JobLaunches(self.launcher, self._standbys, self.ranks, self.kind.step.launcher)

    def pool(self, shape: Shape, count: int) -> AbstractContextManager[CommandPool]:
        return SlotPool(self.launcher, shape, count, self.kind.step.launcher)

    def executor(self, env: Mapping[str, str]) -> AbstractContextManager[tuple[Executor, int]]:
        def on_loss(exit: Exit) -> None:
            self.raise_if_ended_with_job(exit)
            self.recover(exit, "a worker", ours=False)

        return function_pool(self.launcher, env, on_loss)
