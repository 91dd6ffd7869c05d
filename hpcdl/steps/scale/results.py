"""The results.json of a `scale` step: what it measured, what it predicts, and the job that it recommends."""

import math
from collections.abc import Iterator
from typing import Any

from hpcdl.cluster.queues import longest_walltime
from hpcdl.spec.base import format_duration
from hpcdl.spec.scale import ScaleSpec
from hpcdl.spec.site import Site
from hpcdl.steps.scale.jobs import Interval, JobPredictor, PredictedJob
from hpcdl.steps.scale.step_model import StepModel, Timings
from hpcdl.train.sizing.records import Measurement

_WALLTIME_MARGIN = 1.25
"""Checkpoints are not timed, and a job stops up to a tenth of its walltime early."""
_SHORTEST_WALLTIME = 300.0
_LARGEST_MISFIT, _LARGEST_ERROR = 0.15, 0.1
_FEWEST_FOR_STATISTICS = 8
"""With fewer samples in a forward pass, batch normalization's statistics are so noisy that the model learns worse."""
_FIGURES = ("step_seconds", "efficiency", "walltime_seconds", "node_hours", "cost")

ASSUMPTIONS = [
    "The large job has the same kind of node, and as many ranks on each, as the job that was timed.",
    "The network is as fast between any nodes as between those that were timed, and other jobs do not slow it more.",
    "Staging and starting take as long as they did here, and each node loads its samples as fast.",
    "A batch of B needs (noise scale + B) / (noise scale + the first batch) times the epochs to reach the same loss, "
    "with a learning rate that suits it (lr_scaling). The noise scale usually grows in training, so this is cautious.",
    "Under hybrid, G groups learn as one batch G times as large would. Stale gradients can make that worse.",
    "The intervals cover the timings' scatter, the noise scale's error, and how the sum of the gradients may grow. "
    "They do not cover these assumptions.",
    "Waiting in the queue, checkpoints, callbacks and failures are not counted.",
]


def scale_results(
    spec: ScaleSpec, timings: Timings, site: Site, ranks_per_node: int, staging_seconds: float, warnings: list[str]
) -> dict[str, Any]:
    predictor, one = JobPredictor(spec, timings, ranks_per_node, staging_seconds), timings.sync[1]
    model = predictor.model
    strategies = ["sync", "hybrid"] if timings.hybrid else ["sync"]
    jobs = {name: list(predictor.jobs(hybrid=name == "hybrid")) for name in strategies}
    # Some of a learner's warnings, such as that a loss cannot be divided among ranks, come only with several ranks.
    of_learner = dict.fromkeys(text for _, _, measurement in _launches(timings) for text in measurement.warnings)
    warnings = [*warnings, *of_learner, *_doubts(timings, model, site)]
    chosen, doubts = _choose(jobs["sync"][:1] + jobs[spec.train.strategy], spec, site, timings)
    warnings += doubts
    return {
        "recommended": _recommendation(chosen, site, timings),
        "predictions": {name: [_row(job, timings) for job in own] for name, own in jobs.items()},
        "noise_scale": one.noise and _rounded(one.noise.model_dump()),
        "largest_useful_batch": predictor.largest_useful_batch,
        "measured": list(_measured(timings, ranks_per_node)),
        "fit": _fit(model, one.gradient_bytes),
        "weak_scaling": [
            {"nodes": nodes, **_with_ends("step_seconds", predictor.full_step_seconds(nodes))}
            for nodes in sorted({*predictor.node_counts, *spec.nodes})
        ],
        "ranks_per_node": ranks_per_node,
        "device": one.device,
        "assumptions": ASSUMPTIONS,
        **({"warnings": warnings} if warnings else {}),
    }


def _choose(jobs: list[PredictedJob], spec: ScaleSpec, site: Site, timings: Timings) -> tuple[PredictedJob, list[str]]:
    """The job to recommend, and warnings about it. The first of the `jobs` is that of one node."""
    warnings, full_share = [], jobs[0].layout.share
    if not (offered := [job for job in jobs if _is_offered(site, job.layout.nodes, timings)]):
        warnings.append(f"no queue of {site.name} takes any of the predicted numbers of nodes")
    chosen = _quickest(offered := offered or jobs, spec.max_cost)
    fewest = min(_FEWEST_FOR_STATISTICS * spec.train.accumulate, full_share)
    if timings.sync[1].has_statistics and chosen.layout.share < fewest:
        warnings.append(
            f"{_nodes(chosen.layout.nodes)} would be quickest, but leave each rank fewer than {fewest} samples, "
            "which spoils batch normalization"
        )
        chosen = _quickest([job for job in offered if job.layout.share >= fewest] or offered[:1], spec.max_cost)
    if chosen.cost.high > spec.max_cost:
        warnings.append(f"no job that a queue of {site.name} takes is within max_cost, so the cheapest is recommended")
    return chosen, warnings


def _is_offered(site: Site, nodes: int, timings: Timings) -> bool:
    """The virtual nodes of `local` share one machine, so more than were timed gain nothing."""
    return nodes <= timings.most_nodes if site.is_local else longest_walltime(site, nodes) is not None


def _quickest(jobs: list[PredictedJob], max_cost: float) -> PredictedJob:
    """Judged by the upper ends of the intervals, so that a doubtful gain is not paid for."""
    affordable = [job for job in jobs if job.cost.high <= max_cost] or [min(jobs, key=lambda job: job.cost.high)]
    return min(affordable, key=lambda job: job.walltime_seconds.high)


def _recommendation(job: PredictedJob, site: Site, timings: Timings) -> dict[str, Any]:
    needed, longest = job.walltime_seconds.high * _WALLTIME_MARGIN, longest_walltime(site, job.layout.nodes)
    walltime = min(max(math.ceil(needed / 60) * 60, _SHORTEST_WALLTIME), longest or math.inf)
    return {
        "nodes": job.layout.nodes,
        "batch_size": job.batch_size,
        "epochs": job.epochs,
        "walltime": format_duration(walltime),
        "jobs": math.ceil(needed / walltime),
        "strategy": "hybrid" if job.layout.groups else "sync",
        "groups": job.layout.groups or 1,
        "node_hours": _rounded(job.node_hours.value),
        "extrapolated": job.layout.nodes > timings.most_nodes,
    }


def _row(job: PredictedJob, timings: Timings) -> dict[str, Any]:
    layout = job.layout
    row: dict[str, Any] = {"nodes": layout.nodes, **({"groups": layout.groups} if layout.groups else {})}
    row |= {"batch_size": job.batch_size, "epochs": job.epochs, "extrapolated": layout.nodes > timings.most_nodes}
    for name in _FIGURES:
        row |= _with_ends(name, getattr(job, name))
    return row


def _launches(timings: Timings) -> Iterator[tuple[str, int, Measurement]]:
    """Each measurement, after its strategy and its nodes."""
    yield from (("sync", nodes, measurement) for nodes, measurement in sorted(timings.sync.items()))
    if timings.hybrid:
        yield "hybrid", timings.most_nodes, timings.hybrid


def _measured(timings: Timings, ranks_per_node: int) -> Iterator[dict[str, Any]]:
    for strategy, nodes, measurement in _launches(timings):
        for timing in measurement.timings:
            row = {
                "strategy": strategy,
                "nodes": nodes,
                "batch_size": timing.share * ranks_per_node * (nodes if strategy == "sync" else 1),
                "samples_per_rank": timing.share,
                "steps": timing.step.count,
                "step_seconds": timing.step.mean,
                "step_seconds_error": timing.step.standard_error,
                "loading_seconds": timing.loading.mean,
                "start_seconds": measurement.start_seconds,
            }
            yield _rounded(row)


def _fit(model: StepModel, gradient_bytes: int) -> dict[str, Any]:
    share = model.full_share
    fit = {
        "samples_per_rank": share,
        "compute_seconds": model.compute(share),
        "loading_seconds": model.loading(1, share),
        "gradient_bytes": gradient_bytes,
        "transfer_seconds": model.all_reduce.transfer,
        "seconds_per_doubling": model.all_reduce.per_doubling,
        "uneven_seconds": model.all_reduce.uneven,
        "overlap_seconds": model.overlap,
        "exchange_seconds": model.exchange,
    }
    return dict(_rounded(fit))


def _doubts(timings: Timings, model: StepModel, site: Site) -> Iterator[str]:
    if site.is_local:
        yield "these virtual nodes share one machine, so the times say nothing about a cluster"
    if not timings.sync[1].noise:
        yield "the gradient noise scale needs at least four batches with finite gradients, so the batch is not grown"
    full = {nodes: measurement.timings[0] for nodes, measurement in sorted(timings.sync.items())}
    if misfits := [n for n, t in full.items() if abs(model.step(n, t.share) / t.step.mean - 1) > _LARGEST_MISFIT]:
        yield f"the fit is more than {_LARGEST_MISFIT:.0%} off the timing on {_nodes(misfits[-1])}; time more counts"
    if unsteady := [n for n, t in full.items() if t.busy.standard_error > _LARGEST_ERROR * t.step.mean]:
        yield f"the steps on {_nodes(unsteady[-1])} varied widely; raise scale.steps"


def _nodes(count: int) -> str:
    return f"{count:,} node{'s' * (count > 1)}"


def _with_ends(name: str, interval: Interval) -> dict[str, float]:
    return dict(_rounded({name: interval.value, f"{name}_low": interval.low, f"{name}_high": interval.high}))


def _rounded(value: Any) -> Any:
    """A number, or those in a mapping, to four digits."""
    if isinstance(value, dict):
        return {name: _rounded(inner) for name, inner in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value
