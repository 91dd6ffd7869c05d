"""What a step asks of the site."""

import os
import sys
from dataclasses import dataclass
from typing import Any

from hpcdl.cluster.binding import visible_gpus
from hpcdl.cluster.providers.base import JobRequest, Refused, Staging
from hpcdl.cluster.providers.here import held_allocation
from hpcdl.cluster.sizing import Fit, choose_tier, filled_by_scheduler, fit_job
from hpcdl.data.sources import folder_size
from hpcdl.engine.run import Run
from hpcdl.job.binding import usable_cores
from hpcdl.spec.document import read_document
from hpcdl.spec.site import Site
from hpcdl.spec.site_files import site_files
from hpcdl.steps.kind import Demand, Kind
from hpcdl.store.hashes import hash_value
from hpcdl.store.records import JobRecord


@dataclass(frozen=True)
class Wish:
    """One job of a step, fitted to the site."""

    kind: Kind[Any]
    site: Site
    nodes: int
    ranks_per_node: int
    fit: Fit
    tier: str | None
    demand: Demand
    uses_gpus: bool

    @property
    def all_nodes(self) -> int:
        return self.nodes + self.kind.step.resources.spare_nodes

    @property
    def shape(self) -> str:
        """Equal for jobs that can stand in for each other."""
        data = self.tier and str(self.kind.data())
        size = [self.all_nodes, self.ranks_per_node]
        return hash_value([self.site.dump(), *size, vars(self.fit), self.tier, data])[:12]


def machine_cores(site: Site) -> int:
    return site.node.cores or len(usable_cores())


def wish_of(run: Run, kind: Kind[Any]) -> Wish:
    """Raises HpcdlError, naming the limit, if the site cannot grant it."""
    resources = kind.step.resources
    site, nodes = run.site.for_pool(resources.pool), resources.nodes
    gpus = site.node.gpus
    if gpus is None and run.on_this_machine:
        gpus = len(visible_gpus(os.environ))
    ranks_per_node = resources.ranks_per_node or max(1, (gpus or 0) // (nodes if site.is_local else 1))
    demand = kind.demand(nodes * ranks_per_node)
    _check_demand(site, nodes, resources.ranks_per_node, demand, gpus)
    if run.plan.here:
        fit = Fit(None, None, chain=False)
        if nodes > (held := len(held_allocation(site).nodes)):
            raise Refused(f"it needs {nodes} nodes, and this allocation has {held}")
    else:
        fit = fit_job(
            site, nodes + resources.spare_nodes, resources.walltime, None if site.is_local else resources.queue
        )
    # A laptop has no burst buffer, but should run the workflow that names one.
    is_foreign = site.is_local and kind.step.stage not in ("none", *site.storage)
    tier = choose_tier(site, "auto" if is_foreign and kind.step.stage in _tiers_elsewhere() else kind.step.stage)
    if kind.data() is None or (tier and run.plan.here and filled_by_scheduler(site.storage[tier])):
        tier = None
    return Wish(kind, site, nodes, ranks_per_node, fit, tier, demand, bool(gpus) and demand.gpus != 0)


def _tiers_elsewhere() -> set[str]:
    documents = (read_document(path).data for path in site_files().values())
    return {tier for data in documents if isinstance(data, dict) for tier in data.get("storage") or ()}


def _check_demand(site: Site, nodes: int, ranks_per_node: int | None, demand: Demand, gpus: int | None) -> None:
    where = "this machine" if site.is_local else f"a node of {site.name}"
    if gpus is not None and (demand.gpus or 0) > gpus:
        raise Refused(f"a process needs {demand.gpus} GPU{'s' * (demand.gpus != 1)}, and {where} has {gpus}")
    if ranks_per_node and demand.ranks > nodes * ranks_per_node:
        raise Refused(f"{demand.ranks} ranks do not fit on {nodes} nodes with ranks_per_node: {ranks_per_node}")
    if site.is_local or not site.node.cores:
        return
    if (ranks_per_node or 0) > site.node.cores:
        raise Refused(f"ranks_per_node is {ranks_per_node}, and {where} has {site.node.cores} cores")
    if demand.least > site.node.cores * (nodes if demand.ranks else 1):
        raise Refused(f"one command needs {demand.least} cores, and {where} has {site.node.cores}")


def job_request(run: Run, wish: Wish, job: JobRecord, after: str | None = None) -> JobRequest:
    name, data = wish.kind.resolved.name, wish.kind.data()
    staging = None
    if wish.tier and data:
        is_sized = filled_by_scheduler(wish.site.storage[wish.tier]) and data.is_dir()
        staging = Staging(wish.tier, data, folder_size(data) if is_sized else None)
    command = [sys.executable, "-P", "-m", "hpcdl", "job", str(run.dir.path), name, job.token]
    return JobRequest(
        name=run.job_name(name, job.token),
        command=command,
        folder=run.dir.step(name).attempt(job).path,
        nodes=wish.all_nodes,
        ranks_per_node=wish.ranks_per_node,
        walltime=wish.fit.walltime,
        queue=wish.fit.queue,
        staging=staging,
        after=after,
        avoid=run.states[name].failed_nodes if name in run.states else (),
        epilogue=command,  # outside a job it only turns the engine, as a successor would
    )


def job_script(run: Run, wish: Wish, attempt: int = 1) -> str:
    """As it would be submitted, but for its token."""
    request = job_request(run, wish, JobRecord(number=attempt, token="TOKEN"))
    return run.provider(wish.kind.step.resources.pool).script(request)
