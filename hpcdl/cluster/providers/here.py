"""Jobs inside an allocation that the user already holds: local processes that use its nodes."""

import dataclasses
import os
from pathlib import Path

from hpcdl.cluster.providers.base import Allocation, JobRequest
from hpcdl.cluster.providers.local import LocalProvider
from hpcdl.cluster.providers.table import provider_for
from hpcdl.errors import HpcdlError
from hpcdl.spec.site import Node, Site
from hpcdl.spec.site_files import default_site, load_site

_JOB_VARIABLES = {"slurm": "SLURM_JOB_ID", "pbs": "PBS_JOBID", "lsf": "LSB_JOBID"}


def site_here() -> str:
    """The site of the allocation that this shell is in: the default site, or else its scheduler's plain one."""
    plain = next((site for site, variable in _JOB_VARIABLES.items() if variable in os.environ), "local")
    return default if (default := default_site()) != "local" else plain


def site_of_allocation(name: str | None) -> Site:
    # Nothing is submitted, so the account need not be known.
    return load_site(name or site_here(), placeholders=True)


def held_allocation(site: Site) -> Allocation:
    allocation = provider_for(site, Path()).allocation()
    if allocation is None:
        raise HpcdlError(f"this shell is not inside an allocation of site {site.name}; get one first, as with salloc")
    return allocation


class HereProvider(LocalProvider):
    attaches = False

    def submit(self, request: JobRequest) -> str:
        return super().submit(dataclasses.replace(request, walltime=None, epilogue=()))

    def allocation(self) -> Allocation | None:
        return held_allocation(self.site)

    def granted(self) -> Node:
        return provider_for(self.site, Path()).granted()
