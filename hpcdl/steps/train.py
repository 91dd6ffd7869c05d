"""`train` and `predict` steps, which run on all the job's ranks."""

import itertools
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from hpcdl.data.manifest import MANIFEST
from hpcdl.errors import HpcdlError, MissingInput
from hpcdl.spec.steps import PredictStep, TrainStep
from hpcdl.spec.train import TrainSpec
from hpcdl.steps import groups
from hpcdl.steps.commands import Command, Exit, Shape
from hpcdl.steps.job import Job
from hpcdl.steps.kind import Demand, Kind, S
from hpcdl.steps.ranks import ProgressWatch, Relaunch, run_with_restarts
from hpcdl.store.atomic import write_record
from hpcdl.store.hashes import FileHashes
from hpcdl.train.members import members_in
from hpcdl.train.param_server.cluster_spec import ClusterSpec
from hpcdl.train.task import EXIT_STOPPED, Task, rank_environment


class OnRanks(Kind[S]):
    """The base of the kinds whose work is done by the ranks of `python -m hpcdl.train`."""

    def demand(self, ranks: int) -> Demand:
        return Demand(ranks, gpus=None, ranks=ranks, keeps_cores=True)

    def dataset_files(self, name: str, key: str) -> Iterator[str]:
        """The files that identify a dataset: only its manifest, which holds the checksums of the shards."""
        for folder in self.existing(name, key):
            if not (self.path(folder) / MANIFEST).is_file():
                raise MissingInput(f"{key}: {self.path(folder)} is not a converted dataset: it has no {MANIFEST}")
            yield f"{folder}/{MANIFEST}"

    def one_model(self, init: str, key: str) -> list[str]:
        """The files that `init` names. An ensemble is refused, since a training starts from one model."""
        if not init.startswith("$(") and (members := members_in(self.path(init))):
            raise HpcdlError(f"{key}: {init} is an ensemble; name one of its members, as in {init}/{min(members)}")
        return self.existing(init, key)

    def needs_all_data(self, job: Job) -> bool:
        """Whether every node must have the whole dataset."""
        return False

    def training_inputs(self, train: TrainSpec, key: str) -> Iterator[str]:
        """The input files of a training. `key` is its place in the step, for error messages."""
        yield from self.dataset_files(train.data, f"{key}.data")
        if train.init:
            yield from self.one_model(train.init, f"{key}.init")

    def with_absolute_paths(self, keys: dict[str, Any], paths: Iterable[str]) -> dict[str, Any]:
        return keys | {key: str(self.path(keys[key])) for key in paths if keys.get(key)}

    def rank_command(
        self, job: Job, task: Task, number: int, cluster: ClusterSpec | None, wanted: Mapping[str, str]
    ) -> tuple[Command, Path]:
        """Writes the task of the job's launch with this `number`. Returns the ranks' command and the task's file.

        `wanted` has the environment variables that the ranks of an earlier launch have asked for.
        """
        attempt = job.folders.attempt
        task = replace(task, stop=job.control / "stop", cluster=cluster.folder if cluster else None, can_relaunch=True)
        task = replace(task, gpu_aware_mpi=job.site.gpu_aware_mpi, failure_interval=job.failure_interval)
        task.write(file := attempt.scratch / f"task-{number}.json")
        command = Command(
            [sys.executable, "-P", "-m", "hpcdl.train", str(file)],
            str(attempt.output),
            {**self.environment(self.lookup(task.out)), **wanted},
            rank_environment(*job.machine_load()),
            stop_code=EXIT_STOPPED,
            alone_without_mpi=True,
            takes_standby=True,
        )
        return command, file

    def launch(
        self,
        job: Job,
        kind: Literal["train", "predict"],
        spec: dict[str, Any],
        arrange: Callable[[Path], ClusterSpec | None],
    ) -> tuple[Path, str]:
        """Stages the data, and launches the ranks until they succeed. Returns the output folder and its summary.

        `arrange` places the ranks before each launch, and returns the cluster if they train in groups.
        """
        spec = self.with_absolute_paths(spec, ("data", "init") if kind == "train" else ("data", "model"))
        folders = job.folders
        out = folders.new_out()
        folders.version.work.mkdir(exist_ok=True)
        earlier = tuple(sibling.work for sibling in folders.siblings)
        launches, summary = itertools.count(1), ""
        wanted: dict[str, str] = {}

        def once() -> tuple[Exit, str]:
            nonlocal summary
            number = next(launches)
            if number > 1:
                folders.attempt.set_aside(out, number - 1)
            cluster = arrange(out)
            progress = job.control / "progress" / number
            task = Task(kind, spec, out, folders.version.work, earlier, progress)
            command, task_file = self.rank_command(job, task, number, cluster, wanted)
            watch = ProgressWatch(job, progress)
            try:
                if cluster:
                    exit, subject = groups.run_groups(job, cluster, command, task_file, watch.look)
                else:
                    exit = job.run(command, Shape(job.ranks), watch.look)
                    subject = "the training" if kind == "train" else "the prediction"
            finally:
                watch.look()
                summary = watch.latest["text"].removeprefix("starting")
            if environment := task.wanted_environment(exit.code):
                wanted.update(environment)
                raise Relaunch
            return exit, subject

        job.stage(Path(spec["data"]), whole=self.needs_all_data(job))
        run_with_restarts(job, once)
        warnings = json.loads((out / "results.json").read_bytes()).get("warnings", [])
        return out, "; warning: ".join([summary, *warnings])


class TrainKind(OnRanks[TrainStep]):
    """A `train` step with one model."""

    outside_lineage = tuple(
        f"train.{key}"
        for key in ("epochs", "checkpoint_every", "servers", "relays", "partitions", "microbatches", "shard")
    )

    def demand(self, ranks: int) -> Demand:
        groups.check_fit(self.step.train, ranks)
        return super().demand(ranks)

    def ranks_in(self, ranks: int) -> int:
        return ranks - ranks % self.step.train.stages

    def inputs(self) -> Iterable[str]:
        return self.training_inputs(self.step.train, "train")

    def data(self) -> Path:
        return self.path(self.step.train.data)

    def needs_all_data(self, job: Job) -> bool:
        """The data cannot be shared out if a rollout needs other nodes' samples, or a pipeline spans nodes.

        In such a pipeline, a node that has only middle stages reads no samples.
        """
        spec = self.step.train
        nodes = sum(map(len, job.place(spec.groups or 1 if spec.strategy == "sync" else spec.groups)))
        return spec.rolls_out or job.ranks % (nodes * spec.stages) != 0

    def extent(self, hashes: FileHashes) -> dict[str, str]:
        return {"train.epochs": str(self.step.train.epochs)}

    def perform(self, job: Job) -> tuple[Path, str]:
        spec = self.with_frozen_code().train

        def arrange(out: Path) -> ClusterSpec | None:
            cluster = None
            if spec.strategy == "sync":
                layout = {"groups": job.place(spec.groups or 1)}
            else:
                placed = groups.place_groups(job, spec)
                cluster = groups.form_cluster(job, spec, placed)
                layout = groups.describe(cluster, placed)
            write_record(out / "layout.json", {**layout, **({"switches": job.switches} if job.switches else {})})
            return cluster

        if spec.strategy == "sync":
            job.place(spec.groups or 1)  # or the data would be staged twice
        return self.launch(job, "train", spec.dump(), arrange)


class PredictKind(OnRanks[PredictStep]):
    """A `predict` step."""

    def inputs(self) -> Iterable[str]:
        yield from self.dataset_files(self.step.predict.data, "predict.data")
        yield from self.existing(self.step.predict.model, "predict.model")

    def data(self) -> Path:
        return self.path(self.step.predict.data)

    def needs_all_data(self, job: Job) -> bool:
        """A rollout reads later samples, which might be in another node's part."""
        return bool(self.step.predict.rollout)

    def perform(self, job: Job) -> tuple[Path, str]:
        return self.launch(job, "predict", self.step.predict.dump(), lambda out: None)
