"""Fits a job to a site's queues and storage, before anything is submitted."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from string import Template

from hpcdl.cluster import datawarp
from hpcdl.cluster.providers.base import Refused
from hpcdl.errors import HpcdlError, suggest
from hpcdl.spec.base import format_duration
from hpcdl.spec.site import Queue, Site, Tier, check_word


@dataclass(frozen=True)
class Fit:
    queue: str | None
    walltime: float | None
    """Seconds, as the scheduler will count them. None on `local` if the step gives none."""
    chain: bool = True
    """Whether the job may queue a successor."""
    jobs: int | None = None
    """How many jobs a user may have in the queue."""


def fit_job(site: Site, nodes: int, walltime: float | None, queue: str | None) -> Fit:
    """Raises Refused, naming the limit."""
    name = queue or site.queue
    if not site.queues:
        if site.is_local:
            return Fit(None, walltime)
        try:
            return Fit(name and check_word(name), _rounded(site, walltime or site.default_walltime))
        except ValueError as error:
            raise Refused(f"the queue {error}") from None
    chosen = _choose_queue(site, nodes, walltime, name)
    if walltime is None:
        walltime = min(site.default_walltime, chosen.walltime or math.inf)
    walltime = min(_rounded(site, max(walltime, chosen.min_walltime or 0)), chosen.walltime or math.inf)
    return Fit(chosen.name, walltime, chosen.chain and chosen.jobs != 1, chosen.jobs)


def _rounded(site: Site, seconds: float) -> float:
    if site.is_local:
        return seconds
    unit = 1 if site.scheduler == "pbs" and not site.parsl else 60
    return float(math.ceil(seconds / unit) * unit)


def _choose_queue(site: Site, nodes: int, walltime: float | None, name: str | None) -> Queue:
    named = [queue for queue in site.queues if name in (None, queue.name)]
    if not named:
        known = dict.fromkeys(queue.name for queue in site.queues)
        raise Refused(f"site {site.name} has no queue '{name}'{suggest(name, known)}")
    by_size = [queue for queue in named if queue.takes(nodes)]
    for queue in by_size:
        if (walltime or 0) <= (queue.walltime or math.inf):
            return queue
    size = f"{nodes:,} node{'s' * (nodes != 1)}"
    if not by_size:
        ranges = "; ".join(f"{q.name} takes {q.nodes[0]:,} to {q.nodes[1]:,}" for q in named if q.nodes)
        raise Refused(f"site {site.name}: no {f'job in {name}' if name else 'queue'} can have {size} ({ranges})")
    longest = max(by_size, key=lambda queue: queue.walltime or 0)
    raise Refused(
        f"site {site.name}: a job of {size} may run for at most {format_duration(longest.walltime or 0)} "
        f"(queue {longest.name}), not {format_duration(walltime or 0)}. "
        "Shorten the walltime: training and resumable commands go on in further jobs"
    )


def choose_tier(site: Site, stage: str) -> str | None:
    """The name of the storage tier that a step's `stage` means."""
    if stage == "none":
        return None
    if stage == "auto":
        return next(iter(site.storage), None)
    if stage not in site.storage:
        raise Refused(f"site {site.name} has no storage '{stage}'{suggest(stage, ['auto', 'none', *site.storage])}")
    return stage


def filled_by_scheduler(tier: Tier) -> bool:
    return tier.kind == "datawarp"


def staged_path(site: Site, tier: str | Tier, job_name: str, environ: Mapping[str, str]) -> Path:
    """Where a job's copy of the data goes, as seen from inside the job."""
    storage = site.storage[tier] if isinstance(tier, str) else tier
    if storage.kind == "datawarp":
        return datawarp.staged_path(site, storage, environ)
    if storage.path is None:
        raise HpcdlError(f"site {site.name}: this storage has no path; each virtual node has a folder of its own")
    try:
        return Path(Template(storage.path).substitute(environ), f"hpcdl-{job_name}")
    except KeyError as error:
        problem = f"the variable {error.args[0]} is not set in the job"
    except ValueError:
        problem = "write a variable as $NAME or ${NAME}, and a dollar sign as $$"
    raise HpcdlError(f"site {site.name}: in the storage path {storage.path}, {problem}")
