"""The kind of a `scale` step: it has each measurement made, and writes what follows from them."""

import logging
import math
import time
from collections.abc import Iterable
from pathlib import Path

from hpcdl.errors import HpcdlError
from hpcdl.spec.steps import ScaleStep
from hpcdl.spec.train import TrainSpec
from hpcdl.steps.job import Job, StepFailed
from hpcdl.steps.kind import Demand
from hpcdl.steps.scale.launches import MeasuringLaunches
from hpcdl.steps.scale.results import scale_results
from hpcdl.steps.scale.step_model import Timings
from hpcdl.steps.train import OnRanks
from hpcdl.store.atomic import write_record
from hpcdl.store.hashes import FileHashes
from hpcdl.store.records import Identity
from hpcdl.train.sizing.records import MeasurementRequest

log = logging.getLogger(__name__)

_AFTER_MEASURING = ("nodes", "up_to", "max_cost", "max_batch_size", "hybrid")
"""Keys whose change leaves the finished measurements valid."""
_HARDWARE = ("gpus", "cores", "ranks_per_node", "pool", "queue")


class ScaleKind(OnRanks[ScaleStep]):
    """A `scale` step."""

    outside_lineage = tuple(f"scale.{key}" for key in _AFTER_MEASURING)

    @property
    def trainings(self) -> list[TrainSpec]:
        return [self.step.scale.train]

    def inputs(self) -> Iterable[str]:
        return self.training_inputs(self.step.scale.train, "scale.train")

    def data(self) -> Path:
        return self.path(self.step.scale.train.data)

    def demand(self, ranks: int) -> Demand:
        if self.step.scale.train.batch_sizes[1] < (each := ranks // self.step.resources.nodes):
            raise HpcdlError(f"a node has {each} ranks, which is more than scale.train.batch_size has samples")
        return super().demand(ranks)

    def extent(self, hashes: FileHashes) -> dict[str, str]:
        return {f"scale.{key}": str(getattr(self.step.scale, key)) for key in _AFTER_MEASURING}

    def identify(self, hashes: FileHashes) -> Identity:
        """Unlike any other step's results, timings depend on the nodes, and on where they read the data."""
        identity, resources = super().identify(hashes), self.step.resources.dump()
        hardware = {f"resources.{key}": str(resources[key]) for key in _HARDWARE if key in resources}
        return identity.model_copy(update={"lineage": identity.lineage | hardware | {"stage": self.step.stage}})

    def perform(self, job: Job) -> tuple[Path, str]:
        spec, warnings = self.with_frozen_code().scale, []
        most, started = spec.nodes[-1], time.monotonic()
        job.stage(self.data(), whole=True)
        staging_seconds, ranks_per_node = time.monotonic() - started, job.ranks // most
        times_hybrid = spec.hybrid and not spec.train.shard
        launches = MeasuringLaunches(self, job, spec.train, ranks_per_node, len(spec.nodes) + times_hybrid)
        shares = _shares(math.ceil(spec.train.batch_sizes[1] / ranks_per_node))
        first = MeasurementRequest(shares=shares, steps=spec.steps, noise_after=spec.noise_after, most_nodes=most)
        sync = {1: launches.measure("sync", 1, first)}
        ends = sorted({shares[0], 1}, reverse=True)
        later = MeasurementRequest(shares=ends, steps=spec.steps, choices=sync[1].choices)
        sync |= {nodes: launches.measure("sync", nodes, later) for nodes in spec.nodes[1:]}
        hybrid = None
        if times_hybrid:
            try:
                hybrid = launches.measure("hybrid", most, later.model_copy(update={"shares": shares[:1]}))
            except StepFailed as failure:
                if spec.train.strategy == "hybrid" or failure.cause not in ("error", "exception", "oom"):
                    raise
                log.warning("%s", failure)
                warnings.append("hybrid is not predicted, because the training failed under it; the log says why")
        results = scale_results(spec, Timings(sync, hybrid), job.site, ranks_per_node, staging_seconds, warnings)
        out = job.folders.new_out()
        write_record(out / "results.json", results)
        summary = "recommends nodes: {nodes}, batch_size: {batch_size}, epochs: {epochs}, walltime: {walltime}"
        summary += " (extrapolated)" * results["recommended"]["extrapolated"]
        return out, "; warning: ".join([summary.format_map(results["recommended"]), *results.get("warnings", [])])


def _shares(full: int) -> list[int]:
    """The samples of a rank with which one node is timed: a quarter as many each time, down to one."""
    return [full, *_shares(max(full // 4, 1))] if full > 1 else [1]
