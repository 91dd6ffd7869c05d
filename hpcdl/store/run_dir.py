"""The layout of a run directory.

plan.json, secrets.json, code/, cancelled.json, report.html, leases/, scheduler/, software/
tracking/TRACKER.json, tensorboard/, wandb/
steps/NAME/state.json, identity.json, hashes.json, item-numbers.json
steps/NAME/out                         → the committed folder of the current version
steps/NAME.ROUND/rounds/0001, …        → the `out` of a repeated step in each round up to this one
steps/NAME/attempts/N.claim.json, N-TOKEN/
steps/NAME/versions/LINEAGE-EXTENT/    commit.json, items.json, work/, out or out-N, files-out….jsonl,
                                       repair.json, damaged/, former-commit.json
"""

import os
from dataclasses import dataclass
from pathlib import Path

from hpcdl.errors import HpcdlError
from hpcdl.store.records import Commit, JobRecord, Plan, StepState


def lineage_of(version: str) -> str:
    return version.partition("-")[0]


def round_folder(number: int) -> str:
    return f"{number:04}"


class VersionDir:
    """All that was made for one lineage and extent."""

    def __init__(self, path: Path) -> None:
        self.path, self.id, self.lineage = path, path.name, lineage_of(path.name)
        self.commit = path / "commit.json"
        self.former_commit = path / "former-commit.json"
        """The commit of items that have moved on to a later version. `out` is then a link to that version's."""
        self.repair = path / "repair.json"
        self.damaged = path / "damaged"
        """Holds what was left of the parts that a repair makes again."""
        self.items = path / "items.json"
        self.work = path / "work"
        self.lasting_out = path / "out"
        """The output of a step whose attempts all add to one folder."""

    def attempt_out(self, number: int) -> Path:
        return self.path / f"out-{number}"

    def inventory(self, out: str) -> Path:
        return self.path / f"files-{out}.jsonl"

    def outs(self) -> list[Path]:
        return sorted(self.path.glob("out*"))

    def item_links(self) -> list[Path]:
        """The paths at which items ran. Each is now a link to its item's folder, as files may mention it."""
        return [path for path in self.work.glob("*/*") if path.is_symlink()]


@dataclass(frozen=True)
class AttemptDir:
    path: Path
    claim: Path
    token: str

    @property
    def task(self) -> Path:
        return self.path / "task.json"

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def verdict(self) -> Path:
        """The record of why the job is being ended from outside. It becomes the result once the job is gone."""
        return self.path / "verdict.json"

    @property
    def disk_reserve(self) -> Path:
        """A file that takes up room while the job runs, so that its result can be written on a full disk."""
        return self.path / "ballast"

    @property
    def progress(self) -> Path:
        return self.path / "progress.json"

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def log(self) -> Path:
        """The log of the job script and the supervisor."""
        return self.path / "job.log"

    @property
    def output(self) -> Path:
        return self.path / "output.log"

    @property
    def item_logs(self) -> Path:
        return self.path / "items"

    def item_log(self, item: str) -> Path:
        return self.item_logs / f"{item}.log"

    @property
    def scratch(self) -> Path:
        """The folder that the supervisor shares with its launches and workers."""
        return self.path / "launches"

    @property
    def software(self) -> Path:
        """Links to the archive and the image that the job stages as its software."""
        return self.scratch / "software"

    def set_aside(self, out: Path, launch: int) -> None:
        """Empties the folder `out` for a restart within the job, and keeps what the launch of this number wrote."""
        out.rename(self.scratch / f"out-{launch}")
        out.mkdir()

    def earlier_outs(self) -> list[Path]:
        """The folders that `set_aside` has kept."""
        return list(self.scratch.glob("out-*"))

    def create(self, *, private_logs: bool) -> None:
        """Makes the folder. `private_logs` closes the logs to others, as a command may print a secret into them."""
        self.path.mkdir(parents=True, exist_ok=True)
        if private_logs:
            for folder in (self.item_logs, self.scratch):
                folder.mkdir(0o700, exist_ok=True)
            for log in (self.log, self.output):
                log.touch(0o600)


class StepDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.out = path / "out"
        self.rounds = path / "rounds"
        self.state = path / "state.json"
        self.identity = path / "identity.json"
        self.hashes = path / "hashes.json"
        self.item_numbers = path / "item-numbers.json"

    def read_state(self) -> StepState:
        return StepState.read(self.state) or StepState()

    def attempt(self, job: JobRecord) -> AttemptDir:
        attempts = self.path / "attempts"
        return AttemptDir(attempts / f"{job.number}-{job.token}", attempts / f"{job.number}.claim.json", job.token)

    def version(self, version: str) -> VersionDir:
        return VersionDir(self.path / "versions" / version)

    def versions(self) -> list[VersionDir]:
        return [VersionDir(path) for path in sorted(self.path.glob("versions/[!.]*"))]

    def make_private(self) -> None:
        """Closes to others the files where an earlier plan may have left the value of a now hidden variable."""
        attempts = [AttemptDir(path, Path(), "") for path in self.path.glob("attempts/*/")]
        held = [path for one in attempts for path in (one.task, one.scratch, one.log, one.output, one.item_logs)]
        for path in (self.identity, *held):
            if path.exists():
                path.chmod(path.stat().st_mode & 0o700)

    def leftovers(self) -> list[Path]:
        """Folders that an interrupted `clean` had renamed, remains of earlier repairs, and copies of links."""
        patterns = ("versions/.*.tmp", "versions/[!.]*/.*.tmp", ".*.tmp")
        return [path for each in patterns for path in self.path.glob(each) if path.is_dir() and not path.is_symlink()]

    def committed_out(self, commit: Commit) -> Path:
        return self.version(commit.version).path / commit.out


class RunDir:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.expanduser(path)).resolve()
        self.plan = self.path / "plan.json"
        self.secrets = self.path / "secrets.json"
        self.code = self.path / "code"
        self.cancelled = self.path / "cancelled.json"
        self.report = self.path / "report.html"
        self.engine_lease = self.path / "leases" / "engine"
        self.driver_lease = self.path / "leases" / "driver"
        self.scheduler = self.path / "scheduler"
        self.software = self.path / "software"
        """Archives of the environments that jobs stage."""

    def read_plan(self) -> Plan:
        plan = Plan.read(self.plan)
        if plan is None:
            cause = "it has no plan.json" if self.path.exists() else "there is no such folder"
            raise HpcdlError(f"{self.path} is not a run directory: {cause}")
        return plan

    def workflow_files(self, plan: Plan) -> tuple[Path, Path]:
        """The two places where the plan's workflow file may be, as a project may have been moved with its runs.

        The first keeps its position relative to this run directory, and the second is its original path.
        """
        return Path(os.path.normpath(self.path / plan.file_from_run)), Path(plan.file)

    def workflow_file(self, plan: Plan) -> Path:
        """The first of `workflow_files` that exists, or else the original path."""
        moved, original = self.workflow_files(plan)
        return moved if moved.is_file() else original

    def step(self, name: str) -> StepDir:
        return StepDir(self.path / "steps" / name)

    def archives_in_use(self) -> set[str]:
        """The names of the files that unfinished attempts stage as their software, and may stage again to a spare."""
        attempts = (AttemptDir(path, Path(), "") for path in self.path.glob("steps/*/attempts/*/"))
        links = (link for attempt in attempts if not attempt.result.exists() for link in attempt.software.glob("*"))
        return {link.resolve().name for link in links}

    def sent(self, tracker: str) -> Path:
        """The record of what a tracker is known to have."""
        return self.path / "tracking" / f"{tracker}.json"

    def tracker_files(self, tracker: str) -> Path:
        return self.path / tracker

    def tracker_lease(self, tracker: str) -> Path:
        return self.path / "leases" / tracker

    def stored_steps(self) -> list[str]:
        """The steps that have a state, including those that the workflow no longer has."""
        return sorted(path.parent.name for path in self.path.glob("steps/*/state.json"))


def run_holding(out: Path) -> Path:
    """The run directory that holds a step's output."""
    return next(folder for folder in out.parents if folder.parent.name == "versions").parents[3]


def items_record_of(file: Path) -> tuple[Path, str] | None:
    """The items.json of the step whose item wrote a file, and that item's name. None if no item wrote it."""
    for folder in file.resolve().parents:
        if len(folder.parts) > 4 and folder.parents[2].name == "versions":
            version = VersionDir(folder.parents[1])
            if folder.parent == version.lasting_out and version.items.is_file():
                return version.items, folder.name
    return None
