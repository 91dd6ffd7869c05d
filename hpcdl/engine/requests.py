"""Works out the job that a step needs, checks it against the site's limits, and builds the request for it."""

import math
import sys
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from hpcdl.cluster.node_request import NodeRequest, node_request, stated_gpus
from hpcdl.cluster.providers.base import JobRequest, Refused, Staging
from hpcdl.cluster.providers.here import held_allocation
from hpcdl.cluster.queues import Fit, fit_job
from hpcdl.cluster.tiers import choose_tier, filled_by_scheduler
from hpcdl.data.sources import folder_size
from hpcdl.engine.run import Run
from hpcdl.job.binding import usable_cores
from hpcdl.spec.document import read_document
from hpcdl.spec.site import Node, Site
from hpcdl.spec.site_files import site_files
from hpcdl.spec.steps import Resources, SearchStep
from hpcdl.steps.kind import Demand, Kind
from hpcdl.store.hashes import hash_value
from hpcdl.store.records import JobRecord


@dataclass(frozen=True)
class JobSpec:
    """One job of a step, fitted to the site."""

    kind: Kind[Any]
    site: Site
    node: NodeRequest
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
    def software_tier(self) -> str | None:
        """The tier to stage the software to. None for a single process, which reads less than staging would."""
        return self.site.software_tier if self.nodes > 1 or self.demand.ranks > 1 else None

    @property
    def job_site(self) -> Site:
        """The site as the job sees it: of a shared node, only the part that it asked for."""
        if self.node.exclusive:
            return self.site
        part = {"gpus": self.node.gpus} | ({} if self.node.asked == Node() else {"cores": self.node.cores})
        return self.site.model_copy(update={"exclusive": False, "node": self.site.node.model_copy(update=part)})

    @property
    def gpus(self) -> int:
        """The GPUs that the whole job holds, where that is known before it starts."""
        return self.all_nodes * (self.node.gpus or 0)

    @property
    def shape(self) -> str:
        """A hash that is equal for jobs that can stand in for each other."""
        data = self.tier and str(self.kind.data())
        size: list[Any] = [self.all_nodes, self.ranks_per_node]
        if self.node.asked != Node():
            size.append([self.node.cores, self.node.gpus, self.node.memory])
        if self.software_tier:
            size.append(self.software_tier)
        return hash_value([self.site.dump(), *size, vars(self.fit), self.tier, data])[:12]


def machine_cores(site: Site) -> int:
    return site.node.cores or len(usable_cores())


def job_spec_of(run: Run, kind: Kind[Any]) -> JobSpec:
    """The job that a step needs. Raises HpcdlError, naming the limit, if the site cannot grant it."""
    resources = kind.step.resources
    site, nodes = run.site.for_pool(resources.pool), resources.nodes
    gpus = _gpus_to_use(run, site, resources)
    is_dealt_out = site.is_local and resources.gpus is None
    ranks_per_node = resources.ranks_per_node or max(1, (gpus or 0) // (nodes if is_dealt_out else 1))
    demand = kind.demand(nodes * ranks_per_node)
    node = _node_request(site, resources, demand)
    _check_demand(site, resources, demand, gpus)
    _check_launches(site, kind, demand)
    if site.is_local and resources.cores:
        demand = replace(demand, min_cores=nodes * resources.cores, max_cores=nodes * resources.cores)
    elif run.plan.here:
        node = replace(node, exclusive=True)  # the allocation is as it is
    if run.plan.here:
        fit = Fit(None, None, chain=False)
        if nodes > (held := len(held_allocation(site).nodes)):
            raise Refused(f"it needs {nodes} nodes, and this allocation has {held}")
    else:
        fit = fit_job(
            site, nodes + resources.spare_nodes, resources.walltime, None if site.is_local else resources.queue
        )
    # A laptop has no burst buffer, but should run the workflow that names one.
    is_foreign = site.is_local and kind.step.stage not in ("auto", "none", *site.storage)
    tier = choose_tier(site, "auto" if is_foreign and kind.step.stage in _tiers_elsewhere() else kind.step.stage)
    if kind.data() is None or (tier and run.plan.here and filled_by_scheduler(site.storage[tier])):
        tier = None
    uses_gpus = bool(resources.gpus or (gpus and demand.gpus != 0))
    return JobSpec(kind, site, node, nodes, ranks_per_node, fit, tier, demand, uses_gpus)


def _gpus_to_use(run: Run, site: Site, resources: Resources) -> int | None:
    """The GPUs to use on each node, or on `local` in all. None if only the job can find out."""
    gpus = stated_gpus(site)
    if gpus is None and run.on_this_machine:
        granted = run.provider(resources.pool).granted().gpus
        gpus = run.own_gpus if granted is None else granted
    if run.on_this_machine and (resources.gpus or 0) > (gpus or 0):
        where = "this machine" if site.is_local else "a node of this allocation"
        raise Refused(f"gpus is {resources.gpus} for each node, and {where} has {gpus}")
    if resources.gpus is None and resources.cores and not (site.gives_whole_nodes or run.on_this_machine):
        return None  # of a shared node, it gets only the GPUs that its commands name
    return gpus if resources.gpus is None else resources.gpus


def _node_request(site: Site, resources: Resources, demand: Demand) -> NodeRequest:
    asked = Node.model_validate(resources.model_dump(include={"gpus", "cores", "memory"}, exclude_none=True))
    processes = math.ceil(demand.ranks / resources.nodes) or 1
    cores = max(processes, math.ceil(demand.min_cores / (resources.nodes if demand.ranks else 1)))
    gpus = demand.gpus and demand.gpus * processes
    if site.is_local:
        return NodeRequest(True, None, resources.gpus, None, Node())
    if gpus and site.node.gpus:
        # With all the cores of a node, items can run side by side on all its GPUs.
        gpus = min(gpus, site.node.gpus) if resources.cores else site.node.gpus
    return node_request(site, asked, max(cores, resources.ranks_per_node or 1), gpus)


def _check_launches(site: Site, kind: Kind[Any], demand: Demand) -> None:
    if site.max_launches and demand.slot_ranks > 1 and demand.slots > site.max_launches:
        is_search = isinstance(kind.step, SearchStep)
        step, runs, key = ("search", "trials", "search.ranks") if is_search else ("ensemble", "members", "ranks")
        raise Refused(
            f"the {step} would run {demand.slots:,} {runs} at a time, each in a launch of its own, and {site.name} "
            f"allows {site.max_launches:,} (max_launches); ask for fewer nodes, or raise {key}"
        )


@cache
def _tiers_elsewhere() -> set[str]:
    documents = (read_document(path).data for path in site_files().values())
    return {tier for data in documents if isinstance(data, dict) for tier in data.get("storage") or ()}


def _check_demand(site: Site, resources: Resources, demand: Demand, gpus: int | None) -> None:
    nodes, ranks_per_node = resources.nodes, resources.ranks_per_node
    where = "this machine" if site.is_local else f"a node of {site.name}"
    gpus = site.node.gpus if gpus is None else gpus
    if gpus is not None and (demand.gpus or 0) > gpus:
        limit = f"{where} has {gpus}" if resources.gpus is None else f"resources.gpus is {gpus}"
        raise Refused(f"a process needs {demand.gpus} GPU{'s' * (demand.gpus != 1)}, and {limit}")
    if resources.cores and demand.min_cores > resources.cores * (nodes if demand.ranks else 1):
        raise Refused(
            f"its processes need {demand.min_cores} cores, and resources.cores is {resources.cores} for each node"
        )
    if ranks_per_node and demand.ranks > nodes * ranks_per_node:
        raise Refused(f"{demand.ranks} ranks do not fit on {nodes} nodes with ranks_per_node: {ranks_per_node}")
    if site.is_local or not site.node.cores:
        return
    if (ranks_per_node or 0) > site.node.cores:
        raise Refused(f"ranks_per_node is {ranks_per_node}, and {where} has {site.node.cores} cores")
    if demand.min_cores > site.node.cores * (nodes if demand.ranks else 1):
        raise Refused(f"one command needs {demand.min_cores} cores, and {where} has {site.node.cores}")


def job_request(run: Run, job_spec: JobSpec, job: JobRecord, after: str | None = None) -> JobRequest:
    name, data = job_spec.kind.resolved.name, job_spec.kind.data()
    staging = None
    if job_spec.tier and data:
        is_sized = filled_by_scheduler(job_spec.site.storage[job_spec.tier]) and data.is_dir()
        staging = Staging(job_spec.tier, data, folder_size(data) if is_sized else None)
    command = [sys.executable, "-P", "-m", "hpcdl", "job", str(run.dir.path), name, job.token]
    return JobRequest(
        name=run.job_name(name, job.token),
        command=command,
        folder=run.dir.step(name).attempt(job).path,
        nodes=job_spec.all_nodes,
        ranks_per_node=job_spec.ranks_per_node,
        walltime=job_spec.fit.walltime,
        queue=job_spec.fit.queue,
        staging=staging,
        software_tier=job_spec.software_tier,
        after=after,
        avoid=run.states[name].failed_nodes if name in run.states else (),
        epilogue=command,  # outside a job it only turns the engine, as a successor would
        node=job_spec.node,
    )


def job_script(run: Run, job_spec: JobSpec, attempt: int = 1) -> str:
    """The job's script as it would be submitted, apart from its token."""
    request = job_request(run, job_spec, JobRecord(number=attempt, token="TOKEN"))
    return run.provider(job_spec.kind.step.resources.pool).script(request)
