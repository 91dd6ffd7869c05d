"""Tries a site with one tiny job, and follows it from outside as a run would."""

import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hpcdl.cluster.node_request import node_request, stated_gpus
from hpcdl.cluster.providers.base import JobRequest, Refused, Staging, Unanswered
from hpcdl.cluster.providers.table import provider_for
from hpcdl.cluster.queues import fit_job
from hpcdl.cluster.tiers import choose_tier
from hpcdl.engine.planning import RunOptions, draft_plan
from hpcdl.engine.requests import JobSpec
from hpcdl.errors import HpcdlError
from hpcdl.job.probe import Check, ProbeFiles, read_checks
from hpcdl.spec.base import format_duration
from hpcdl.spec.site_files import load_site
from hpcdl.steps.commands import log_tail
from hpcdl.store.atomic import write_record
from hpcdl.store.run_dir import RunDir
from hpcdl.store.secrets import Secrets

_WALLTIME = 600.0


class SiteCheck:
    def __init__(
        self,
        site: str | None,
        parent: Path | None,
        patience: float,
        framework: str | None,
        step: tuple[Path, str] | None,
    ) -> None:
        """`step` names a workflow and one of its steps, whose kind of node, setup and software the job is to have."""
        self.patience, self.framework = patience, framework
        self.job_spec: JobSpec | None = None
        self.secrets = Secrets()
        if step:
            draft = draft_plan(RunOptions(step[0], site, steps=[step[1]]))
            if step[1] in draft.run.workflow.repeats:
                raise HpcdlError(f"{step[1]} is a repeat; name one of its steps")
            name = draft.run.workflow.named(step[1])[0]
            if name not in draft.job_specs:
                raise HpcdlError(f"the keys of step {step[1]} are not known until the steps before it have run")
            self.job_spec, self.secrets = draft.job_specs[name], draft.run.secrets
        self.site = self.job_spec.site if self.job_spec else load_site(site)
        self.name = f"hpcdl-doctor-{secrets.token_hex(4)}"
        self.folder = (parent or Path(os.path.expanduser(self.site.run_root or "."))).absolute() / self.name
        self.files = ProbeFiles(self.folder)
        self.provider = provider_for(self.site, self.folder / "scheduler")

    def checks(self) -> Iterator[Check]:
        self.files.data.mkdir(parents=True)
        if self.secrets.values:
            self.folder.chmod(0o700)
            self.secrets.store(RunDir(self.folder).secrets)
        (self.files.data / "sample").write_bytes(os.urandom(1 << 20))
        try:
            request = self._request()
            job = self.provider.submit(request)
        except Refused as error:
            yield Check("submit", str(error), "correct account, queues or directives in the site file")
            return
        except Unanswered as error:
            yield Check("submit", str(error), "try again later, or raise command_timeout in the site file")
            return
        try:
            yield Check("submit", f"job {job}, on {request.nodes} node{'s' * (request.nodes != 1)}")
            yield from self._follow(job)
        finally:
            with suppress(Unanswered):
                self.provider.cancel([job])

    def remove_files(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _request(self) -> JobRequest:
        """The request for the test job. It has two nodes, or the nearest number that a queue takes."""
        smallest = min((queue.nodes[0] if queue.nodes else 1 for queue in self.site.queues), default=1)
        largest = max((queue.nodes[1] if queue.nodes else 2 for queue in self.site.queues), default=2)
        nodes = max(smallest, min(2, largest))
        job_spec = self.job_spec
        queue = job_spec.kind.step.resources.queue if job_spec and not self.site.queues else None
        fit = fit_job(self.site, nodes, _WALLTIME, queue)
        tier = choose_tier(self.site, "auto")
        node = job_spec.node if job_spec else node_request(self.site, cores=stated_gpus(self.site) or 1)
        command = [sys.executable, "-P", "-m", "hpcdl.job.probe", str(self.folder)]
        request = JobRequest(self.name, command, self.folder, nodes, 1, fit.walltime, fit.queue, node=node)
        order = {
            "site": (job_spec.job_site if job_spec else self.site).dump(),
            "nodes": nodes,
            "tier": tier,
            **vars(fit),
        }
        step = job_spec.kind.resolved.model_dump(exclude={"items"}) if job_spec else None
        write_record(self.files.order, {**order, "step": step, "framework": self.framework})
        return replace(request, staging=Staging(tier, self.files.data, 1 << 20) if tier else None)

    def _follow(self, job: str) -> Iterator[Check]:
        end_by, shown, last, has_ended = time.monotonic() + self.patience, 0, None, False
        problem = "the scheduler never listed the job"
        while not has_ended and time.monotonic() < end_by:
            time.sleep(self.site.poll_interval)
            try:
                status = self.provider.status([job])[job]
                if last is None and status.state != "unknown":
                    yield self._check_look_up(job)
                last = status if last or status.state != "unknown" else None
            except Unanswered as error:
                problem = str(error)
            checks, is_whole = read_checks(self.files)
            yield from checks[shown:]
            shown = len(checks)
            has_ended = bool(last and last.state in ("ended", "unknown"))
            if has_ended and not is_whole:
                end_by, has_ended = min(end_by, time.monotonic() + self.site.file_grace), False
            elif is_whole and last is None:
                end_by = min(end_by, time.monotonic() + 10 * self.site.poll_interval)
        if last is None:
            yield Check("status", problem, "check scheduler in the site file, and that its commands work here")
        if not read_checks(self.files)[1]:
            yield self._explain_silence(last.state if last else "unknown", last.detail if last else "")

    def _check_look_up(self, job: str) -> Check:
        if job in self.provider.find(self.name):
            return Check("status", "the job is found by its id and by its name")
        return Check("status", "the job is not found by its name", "remove any job name from the site's directives")

    def _explain_silence(self, state: str, detail: str) -> Check:
        if state == "queued":
            finding = f"it still waits after {format_duration(self.patience)}: {detail}"
            return Check("job", finding, "give a longer --wait, or name a quicker queue in the site file")
        if tail := log_tail(self.folder / "job.log"):
            return Check(
                "job", f"it stopped early ({detail}):\n{tail}", f"correct setup, so that {sys.executable} runs"
            )
        return Check("job", f"it left no output ({detail})", "give --dir, or set run_root, to a folder that nodes see")
