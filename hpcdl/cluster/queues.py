"""Fits a job to a site's queues, before anything is submitted."""

import math
from dataclasses import dataclass

from hpcdl.cluster.providers.base import Refused
from hpcdl.errors import suggest
from hpcdl.spec.base import format_duration
from hpcdl.spec.site import Queue, Site, check_word


@dataclass(frozen=True)
class Fit:
    """The queue and walltime that a job gets, and that queue's rules."""

    queue: str | None
    walltime: float | None
    """Seconds, as the scheduler will count them. None on `local` if the step gives none."""
    chain: bool = True
    """Whether the job may queue a successor."""
    jobs: int | None = None
    """How many jobs a user may have in the queue."""


def fit_job(site: Site, nodes: int, walltime: float | None, queue: str | None) -> Fit:
    """The queue and walltime for a job. Raises Refused, naming the limit, if the site has none for it."""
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


def longest_walltime(site: Site, nodes: int) -> float | None:
    """The seconds that a job of this size can get: infinite without a limit, and None if no queue takes it."""
    queues = [queue for queue in site.queues if site.queue in (None, queue.name) and queue.takes(nodes)]
    return max((queue.walltime or math.inf for queue in queues), default=None if site.queues else math.inf)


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
