"""Launches a `scale` step's measurements on the first nodes of its job, and keeps each one that has finished."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Mapping
from typing import Any

from hpcdl.spec.train import TrainSpec
from hpcdl.steps import groups
from hpcdl.steps.async_groups import start_group
from hpcdl.steps.commands import Exit
from hpcdl.steps.job import Job, RunningCommand
from hpcdl.steps.ranks import ProgressWatch, Relaunch, run_with_restarts
from hpcdl.steps.train import OnRanks
from hpcdl.store.atomic import read_record, write_record
from hpcdl.train.sizing.records import MEASUREMENT_FILE, Measurement, MeasurementRequest
from hpcdl.train.task import Task

_TICK = 0.1


class MeasuringLaunches:
    """Makes the measurements of one job, each in a launch of its own."""

    def __init__(self, kind: OnRanks[Any], job: Job, train: TrainSpec, ranks_per_node: int, total: int) -> None:
        """`total` is the number of measurements that the step will ask for."""
        self._kind, self._job, self._ranks_per_node = kind, job, ranks_per_node
        self._train = kind.with_absolute_paths(train.dump(), ("data", "init"))
        self._numbers, self._done, self._total = itertools.count(1), 0, total
        self._wanted_environment: dict[str, str] = {}
        job.folders.version.work.mkdir(exist_ok=True)

    def measure(self, strategy: str, nodes: int, request: MeasurementRequest) -> Measurement:
        """Makes a measurement, unless an earlier job has made it for the same training and with as many ranks."""
        folders, name = self._job.folders, f"{strategy}-{nodes}x{self._ranks_per_node}.json"
        stored = (read_record(version.work / name) for version in (folders.version, *folders.siblings))
        if not (record := next(filter(None, stored), None)):
            made: list[Measurement] = []
            run_with_restarts(self._job, lambda: self._launch(strategy, nodes, request, made.append))
            record = made[0].model_dump()
            self._job.saved += 1
        write_record(folders.version.work / name, record)
        self._done += 1
        return Measurement.model_validate(record)

    def _launch(
        self, strategy: str, nodes: int, request: MeasurementRequest, deliver: Callable[[Measurement], None]
    ) -> tuple[Exit, str]:
        job, number = self._job, next(self._numbers)
        job.raise_if_ending()
        in_order = [node for group in job.place(None) for node in group]  # so that the first nodes are close
        group_nodes = 1 if strategy == "hybrid" else nodes
        keys = self._train | {"strategy": strategy, "groups": None}
        keys["batch_size"] = request.shares[0] * self._ranks_per_node * group_nodes
        cluster = None
        if strategy == "hybrid":
            placed = [[node] * self._ranks_per_node for node in in_order[:nodes]]
            cluster = groups.form_cluster(job, TrainSpec.model_validate(keys | {"groups": nodes}), placed)
        out = job.folders.attempt.scratch / f"measurement-{number}"
        out.mkdir()
        progress = job.control / "progress" / number
        task = Task("train", keys, out, job.folders.version.work, progress=progress, measure=request.model_dump())
        command, task_file = self._kind.rank_command(job, task, number, cluster, self._wanted_environment)
        command = dataclasses.replace(command, takes_standby=False)
        title = f"{strategy} on {nodes} node{'s' * (nodes > 1)}"
        watch, started, start_seconds = ProgressWatch(job, progress, reports=False), time.monotonic(), 0.0
        job.enter_phase("starting")

        def look() -> str | None:
            nonlocal start_seconds
            hang = watch.look()
            job.report(f"{title}: {watch.latest['text']}", self._done, self._total)
            if watch.latest["done"] and not start_seconds:
                start_seconds = time.monotonic() - started
                job.enter_phase("working")
            return hang

        with job.launches() as launches:
            helpers = {}
            if cluster:
                helpers = groups.start_helpers(launches, cluster, command, task_file, launches.node_of_rank)
                running = [start_group(launches, cluster, command, group) for group in range(cluster.groups)]
            else:
                running = [launches.start(command, range(nodes * self._ranks_per_node))]
            exit, subject = _wait(running, helpers, look)
        if environment := task.wanted_environment(exit.code):
            self._wanted_environment.update(environment)
            raise Relaunch
        if exit.ok:
            record = read_record(out / MEASUREMENT_FILE) or {}
            deliver(Measurement.model_validate(record | {"start_seconds": start_seconds or time.monotonic() - started}))
        else:
            job.raise_if_ended_with_job(exit)
        return exit, subject or f"the timing of {title}"


def _wait(
    groups: list[RunningCommand], helpers: Mapping[str, RunningCommand], look: Callable[[], str | None]
) -> tuple[Exit, str]:
    """Waits until all groups have succeeded, or anything has failed: a timing without one group would be wrong.

    Gives the exit, and the helper's name if it is a helper's. `look` says when the ranks hang, which ends the wait.
    """
    while True:
        if hang := look():
            for group in groups:
                group.abandon(hang)
        exits = [group.exit() for group in groups]
        if all(exit and exit.ok for exit in exits):
            return Exit(0), ""
        ended = [*((exit, "") for exit in exits), *((helper.exit(), name) for name, helper in helpers.items())]
        for exit, name in ended:
            if exit and not exit.ok:
                return exit, name
        time.sleep(_TICK)
