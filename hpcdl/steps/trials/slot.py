"""A range of the job's ranks that trains one trial at a time, and the processes that it keeps for that."""

import itertools
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hpcdl.spec.train import TrainSpec
from hpcdl.steps import groups
from hpcdl.steps.commands import Command, Exit, even_parts, log_tail
from hpcdl.steps.job import Job, Launches, RunningCommand
from hpcdl.steps.ranks import ProgressWatch
from hpcdl.steps.trials.source import TrialTraining
from hpcdl.store.atomic import write_record
from hpcdl.train.param_server.cluster_spec import GROUP_VARIABLE
from hpcdl.train.search.channel import Assignment, Mailbox
from hpcdl.train.task import Task

_EXIT_TIME = 10.0


@dataclass(frozen=True)
class SlotContext:
    """What all slots share."""

    job: Job
    launches: Launches
    folder: Path
    """Holds a folder for each run of a trial."""
    command: Command
    """A worker's command, without its variables and the arguments that name its mailbox."""
    numbers: Iterator[int]
    """Numbers the workers and runs, so that no number is used twice in a job."""


@dataclass(frozen=True)
class TrialRun:
    """A training, and what a worker is told of it."""

    training: TrialTraining
    task: Task
    order: Assignment


class TrialSlot:
    def __init__(self, number: int, ranks: range, context: SlotContext) -> None:
        self.number, self._ranks, self._context = number, ranks, context
        self._node_of_rank = context.launches.node_of_rank[ranks.start : ranks.stop]
        self.nodes = list(dict.fromkeys(self._node_of_rank))
        self.run: TrialRun | None = None
        self.watch: ProgressWatch | None = None
        """None until the run has been handed to a worker."""
        self.mailbox: Mailbox | None = None
        self.environment: dict[str, str] = {}
        """The variables that a trial has asked for. Later workers get them too, as their trials probably would."""
        self._sizes: list[int] = []
        self._env: Mapping[str, str] = {}
        self._groups: list[RunningCommand] = []
        self._helpers: dict[str, RunningCommand] = {}
        self._exiting: list[RunningCommand] = []
        self._exit_by = 0.0

    @property
    def is_used(self) -> bool:
        """Whether the slot's worker has run a trial before this one."""
        return bool(self.mailbox and self.mailbox.orders > 1)

    def has_no_leftovers(self) -> bool:
        """Whether the dismissed processes have exited, and so freed their memory and GPUs."""
        self._exiting = [running for running in self._exiting if not running.exit()]
        for running in self._exiting if time.monotonic() > self._exit_by else ():
            running.abandon()
        return not self._exiting

    def warm_up(self, env: Mapping[str, str]) -> None:
        """Starts a worker for synchronous trials before the first is known."""
        self.mailbox = self._start_worker([len(self._ranks)], env)

    def advance(self) -> None:
        """Hands the run to a worker. If that needs new processes, they start once the old ones have exited."""
        if not self.run or self.watch:
            return
        train, env = self.run.training.train, self.run.training.env
        placed = self._place(train)
        if [len(group) for group in placed] != self._sizes or env != self._env:
            self.dismiss()
        if not self.mailbox and not self.has_no_leftovers():
            return
        job, run = self._context.job, self.run
        task, task_file = run.task, Path(run.order.task)
        assert task.progress
        self.watch = ProgressWatch(job, task.progress, reports=False)
        layout: dict[str, Any] = {"groups": [list(dict.fromkeys(group)) for group in placed]}
        if train.strategy == "sync":
            task.write(task_file)
        else:
            cluster = groups.form_cluster(job, train, placed, task_file.with_name("cluster"))
            replace(task, cluster=cluster.folder).write(task_file)
            layout, command = groups.describe(cluster, placed), replace(self._context.command, env=env)
            self._helpers = groups.start_helpers(
                self._context.launches, cluster, command, task_file, self._node_of_rank
            )
        write_record(task.out / "layout.json", layout)
        self.mailbox = self.mailbox or self._start_worker([len(group) for group in placed], env)
        self.mailbox.give(run.order)

    def look(self) -> None:
        if self.watch and (hung := self.watch.look()):
            for running in self._groups:
                running.abandon(hung)

    def failure(self) -> tuple[Exit, str] | None:
        """The exit of a process that ended while the trial ran, and that process's name for messages."""
        if not (self.run and self.watch):
            return None
        subject = self.run.training.subject
        for running in self._groups:
            if exit := running.exit():
                is_chief = running is self._groups[0] and exit.rank in (None, self._ranks.start)
                exit = replace(exit, tail=log_tail(self.run.order.log) or exit.tail) if is_chief else exit
                return exit, subject
        for name, running in self._helpers.items():
            if (exit := running.exit()) and not exit.ok and not exit.stopped:
                return exit, f"{subject}: {name}"
        return None

    def release(self) -> None:
        """Ends the slot's run, and keeps its worker for the next."""
        if self.watch:
            self.watch.look()
        self._await_exit(list(self._helpers.values()))
        self.run, self.watch, self._helpers = None, None, {}

    def dismiss(self) -> None:
        """Tells the worker to exit."""
        if self.mailbox:
            self.mailbox.give(None)
        self._await_exit(self._groups)
        self.mailbox, self._groups, self._sizes = None, [], []

    def clear(self) -> None:
        """Ends the run and all processes, without waiting for that."""
        self.release()
        self.dismiss()
        for running in self._exiting:
            running.abandon()

    def _await_exit(self, processes: list[RunningCommand]) -> None:
        if processes:
            self._exiting += processes
            self._exit_by = time.monotonic() + _EXIT_TIME

    def _place(self, train: TrainSpec) -> list[list[str]]:
        """For each group, the node of each of its ranks."""
        nodes = self._node_of_rank
        if train.strategy == "sync":
            return [nodes]
        if train.strategy == "hybrid" and not train.groups and train.stages == 1:
            return [list(close) for _, close in itertools.groupby(nodes, self._context.job.switches.get)]
        replicas = len(nodes) // train.stages
        sizes = even_parts(replicas, train.groups or (1 if train.strategy == "hybrid" else replicas))
        ends = itertools.accumulate((size * train.stages for size in sizes), initial=0)
        return [nodes[start:stop] for start, stop in itertools.pairwise(ends)]

    def _start_worker(self, sizes: list[int], own: Mapping[str, str]) -> Mailbox:
        context, first = self._context, self._ranks.start
        mailbox, self._sizes, self._env = Mailbox(context.job.control / "worker" / next(context.numbers)), sizes, own
        argv = [*context.command.argv, *mailbox.key]
        for number, size in enumerate(sizes):
            env = {**own, **self.environment, GROUP_VARIABLE: str(number)}
            command = replace(context.command, argv=argv, env=env, first_rank=first)
            self._groups.append(context.launches.start(command, range(first, first + size)))
            first += size
        return mailbox
