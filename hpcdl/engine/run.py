"""A run as the engine sees it: the frozen plan, and the state of each step."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from hpcdl.cluster.binding import visible_gpus
from hpcdl.cluster.providers.base import Provider
from hpcdl.cluster.providers.here import HereProvider
from hpcdl.cluster.providers.table import provider_for
from hpcdl.spec.document import parse_document
from hpcdl.spec.site import Site
from hpcdl.spec.workflow import Workflow
from hpcdl.store.records import SETTLED, Attempt, Plan, StepState
from hpcdl.store.run_dir import RunDir
from hpcdl.store.secrets import Secrets


class Run:
    def __init__(self, folder: RunDir, plan: Plan | None = None) -> None:
        self.dir = folder
        self.plan = plan or folder.read_plan()
        self.states: dict[str, StepState] = {}
        self.warnings: list[str] = []
        """Warnings about the workflow's files. Only the command that has just checked them has any."""
        self._stored: dict[str, object] = {}
        self._providers: dict[str | None, Provider] = {}

    @cached_property
    def site(self) -> Site:
        return Site.model_validate(self.plan.site)

    @cached_property
    def secrets(self) -> Secrets:
        return Secrets.load(self.dir.secrets)

    @cached_property
    def workflow(self) -> Workflow:
        plan = self.plan
        return Workflow(
            parse_document(plan.text, plan.file), Path(plan.file), plan.overrides, plan.environ | self.secrets.values
        )

    @cached_property
    def own_gpus(self) -> int:
        """The number of GPUs that this process sees."""
        return len(visible_gpus(os.environ))

    @property
    def on_this_machine(self) -> bool:
        """Whether jobs are processes beside the engine."""
        return self.site.is_local or self.plan.here

    def provider(self, pool: str | None = None) -> Provider:
        """The provider of a pool. If it `attaches`, it can also follow and cancel the jobs of other pools."""
        if pool not in self._providers:
            site = self.site.for_pool(pool)
            self._providers[pool] = (HereProvider if self.plan.here else provider_for)(site, self.dir.scheduler)
        return self._providers[pool]

    def load(self) -> None:
        """Reads the states afresh. To change them, hold the engine's lease from before this until after `save`."""
        self.states = {name: self.dir.step(name).read_state() for name in self.plan.needs}
        self._stored = {name: state.model_dump() for name, state in self.states.items()}

    def save(self, name: str) -> None:
        if (dump := self.states[name].model_dump()) != self._stored[name]:
            self.dir.step(name).path.mkdir(parents=True, exist_ok=True)
            self.states[name].write(self.dir.step(name).state)
            self._stored[name] = dump

    def live(self) -> Iterator[tuple[str, Attempt]]:
        return ((name, state.live) for name, state in self.states.items() if state.live)

    def is_done(self, name: str) -> bool:
        """Whether a step is done under this plan. One that `until` has skipped counts as done."""
        state = self.states[name]
        return state.plan == self.plan.id and state.state in SETTLED

    def job_name(self, step: str, token: str) -> str:
        plain = "".join(letter if letter.isascii() and letter.isalnum() else "_" for letter in step)
        return f"hpcdl-{plain[:24]}-{token}"
