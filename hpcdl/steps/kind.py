"""The base class of all kinds of step. It works out what identifies a step."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar, cast

from hpcdl.errors import MissingInput, suggest
from hpcdl.spec import globs
from hpcdl.spec.references import REFERENCE, BadReference, Lookup, descend, in_round, split_round, substitute
from hpcdl.spec.scalars import as_text
from hpcdl.spec.steps import KIND_MODELS, Step
from hpcdl.spec.train import TrainSpec
from hpcdl.steps.job import Job
from hpcdl.store.flatten import flatten
from hpcdl.store.hashes import FileHashes, canonical
from hpcdl.store.records import FrozenFunction, Identity, Resolved
from hpcdl.store.run_dir import RunDir, round_folder
from hpcdl.store.secrets import Secrets

S = TypeVar("S", bound=Step)

_OWN_REFERENCE = re.compile(r"\$\((item|self|trial)\.")
_FUTURE_OUTPUT = re.compile(r"\$\(steps\.([\w-]+(?:\.\d+)?)\.(out|rounds)\)/?(.*)")
_NEVER_IN_LINEAGE = ("resources", "stage", "retries", "hang_timeout", "after", "launcher", "secrets")


@dataclass(frozen=True)
class Demand:
    """The cores that a step's job can use, and the GPUs that one of its processes needs."""

    min_cores: int = 1
    max_cores: int | None = None
    gpus: int | None = 0
    """None stands for one, if there are any."""
    ranks: int = 0
    """The ranks of one command."""
    keeps_cores: bool = False
    """Whether a resumed attempt must get as many cores as the one before, as sums depend on the number of threads."""
    slots: int = 0
    """The number of trainings that run side by side, each on `slot_ranks` ranks."""
    slot_ranks: int = 0


class Kind(ABC, Generic[S]):
    """One resolved step, with the behaviour of its kind. The engine uses it to plan, and the job to do the work."""

    outside_lineage: ClassVar[tuple[str, ...]] = ()
    """The keys whose change leaves the finished work valid."""
    elastic: ClassVar[bool] = False
    """Whether the step's tasks are independent, so that it goes on with whatever nodes are left."""

    def __init__(self, resolved: Resolved, run: RunDir) -> None:
        self.resolved, self.run, self.folder = resolved, run, Path(resolved.folder)
        self.step = self._validate(None)
        for name in resolved.hidden:
            if resolved.values[name] is None:
                resolved.values[name] = self.secrets.values.get(name.removeprefix("env."))
        self.linked: list[str] = []
        """Further files that the inputs turned out to point to. Set by `perform`."""

    @cached_property
    def secrets(self) -> Secrets:
        return Secrets.load(self.run.secrets)

    @abstractmethod
    def inputs(self) -> Iterable[str]:
        """The files and folders whose content identifies the step, as the workflow spells them."""

    @abstractmethod
    def demand(self, ranks: int) -> Demand:
        """What the step needs of a job whose resources come to so many `ranks`."""

    @abstractmethod
    def perform(self, job: Job) -> tuple[Path, str]:
        """Does the work. Returns the folder to commit and a summary of what it holds, or raises StepFailed."""

    @cached_property
    def trainings(self) -> list[TrainSpec]:
        """The trainings of a step that has several: all of them, or examples with the extremes of each key."""
        return []

    def shared_functions(self) -> Iterable[FrozenFunction]:
        """The user's functions that all of the step's work depends on."""
        return self.resolved.functions.values()

    def ranks_in(self, ranks: int) -> int:
        """How many of so many ranks the step can use after its job has shrunk. 0 if they are too few."""
        return ranks

    def data(self) -> Path | None:
        """The folder to stage."""
        return None

    def scripts(self) -> list[str]:
        """The code files that are run in place, and so must not change while the step waits or runs."""
        return []

    def warning_about(self, out: Path) -> str:
        """A warning about a finished output that is about to be reused, or ""."""
        return ""

    def find_inputs(self) -> None:
        """Raises HpcdlError if an input is missing."""
        list(self.inputs())

    def extent(self, hashes: FileHashes) -> dict[str, str]:
        """The parts of the identity that say how much is asked for, such as epochs or items."""
        return {}

    def identify(self, hashes: FileHashes) -> Identity:
        """The step's identity: its keys and referenced values, the commits that it needs, and its files' hashes."""
        ignored = (*_NEVER_IN_LINEAGE, *self.outside_lineage)
        parts = {
            key: self.portable(value)
            for key, value in flatten(self.resolved.spec, lists=False)
            if not any(key == name or key.startswith(f"{name}.") for name in ignored)
        }
        parts |= {name: self.portable(value) for name, value in self.resolved.values.items()}
        parts |= {f"the output of {name}": commit for name, commit in self.resolved.commits.items()}
        for function in self.shared_functions():
            parts |= {f"the file {name}": digest for name, digest in function.files.items()}
        image = self.step.software and self.step.software.container
        images = [image] if image and self.path(image).is_file() else []
        parts |= self.hash_files([*self.scripts(), *self.inputs(), *images], hashes)
        return Identity(lineage=parts, extent=self.extent(hashes)).hiding(self.resolved.hidden)

    def portable(self, value: Any) -> str:
        """A value as JSON that stays the same when the run directory moves."""
        text = canonical(value)
        for folder, reference in self._upstream_as_json:
            text = text.replace(folder, reference)
        return text

    @cached_property
    def _upstream(self) -> dict[str, str]:
        """The folders that earlier steps have made, each with a reference that stands for it."""
        outs = {out: f"$(steps.{name}.out)" for name, out in self.resolved.outs.items()}
        return outs | {folder: f"$(steps.{name}.rounds)" for name, folder in self.resolved.rounds.items()}

    @cached_property
    def _upstream_as_json(self) -> list[tuple[str, str]]:
        return [(canonical(folder)[1:-1], reference) for folder, reference in self._upstream.items()]

    def path(self, name: str) -> Path:
        """The absolute path of a file that the workflow names."""
        if future := _FUTURE_OUTPUT.fullmatch(name):  # before the run, as in a dry one
            step = self.run.step(future[1])
            return (step.out if future[2] == "out" else step.rounds) / future[3]
        return self.folder / os.path.expanduser(name)

    def relative_names(self, files: Iterable[Path]) -> list[str]:
        """The reverse of `path`: files in the workflow's folder are named relative to it."""
        return [str(file.relative_to(self.folder) if file.is_relative_to(self.folder) else file) for file in files]

    def with_known_values(self, word: str) -> str:
        """A word with the references filled in that are known before the job. Those of `item` and `self` stay."""
        return REFERENCE.sub(lambda found: as_text(self.resolved.values.get(found[1], found[0])), word)

    def is_made_upstream(self, name: str) -> bool:
        """Whether a file lies in an earlier step's output. That step's commit then stands for its hash."""
        return any(name == out or name.startswith(f"{out}/") for out in self._upstream)

    def existing(self, name: str, key: str) -> list[str]:
        """The files that match a name or glob. Raises MissingInput, naming `key`, if there are none."""
        if name.startswith("$(steps."):
            return []
        if matches := globs.find(name, self.folder):
            return matches
        path = self.path(name)
        hint = suggest(path.name, os.listdir(path.parent) if path.parent.is_dir() else [])
        raise MissingInput(f"{key}: there is no {path}{hint if hint.endswith('?') else ''}")

    def matches(self, pattern: str, lookup: Lookup) -> list[str]:
        """The files that match one entry of `inputs`."""
        names = substitute(pattern, lookup)
        names = names if isinstance(names, list) else [names]
        return [match for name in names for match in self.existing(as_text(name), "inputs")]

    def hash_files(self, names: Iterable[str], hashes: FileHashes) -> dict[str, str]:
        files = [file for name in names if not self.is_made_upstream(name) for file in self._files_in(name)]
        digests = hashes.of_all([self.path(file) for file in files])
        return {f"the file {file}": digest for file, digest in zip(files, digests, strict=True)}

    def _files_in(self, name: str) -> Iterator[str]:
        root = self.path(name)
        if not root.is_dir():
            yield name
            return
        seen = {str(self.run.path)}
        for folder, subfolders, files in os.walk(root, followlinks=True):
            if (real := os.path.realpath(folder)) in seen or os.path.basename(folder) in ("__pycache__", ".git"):
                subfolders.clear()
                continue
            seen.add(real)
            subfolders.sort()
            for file in sorted(files):
                if os.path.isfile(os.path.join(folder, file)):
                    yield os.path.normpath(os.path.join(name, os.path.relpath(folder, root), file))

    def lookup(self, out: Path | None = None, item: Mapping[str, Any] | None = None) -> Lookup:
        """A function that gives the value of a reference. `item` has the values of an item or of a trial."""

        def find(name: str) -> Any:
            if name == "self.out":
                return str(out)
            return descend(item, name, 1) if name.startswith(("item.", "trial.")) else self.resolved.values[name]

        return find

    def environment(self, lookup: Lookup, shared: bool = False) -> dict[str, str]:
        """The variables of the step's `env` that differ between its commands.

        With `shared`, it gives the others instead, and the secrets. `setup` starts from those.
        """
        part = {name: text for name, text in self.step.env.items() if shared != bool(_OWN_REFERENCE.search(text))}
        secrets = {name: self.secrets.values.get(name) for name in self.step.secrets if shared}
        values = secrets | substitute(part, lookup)
        if empty := [name for name, value in values.items() if value is None]:
            raise BadReference(f"env.{empty[0]} has no value")
        return {name: as_text(value) for name, value in values.items()}

    def with_frozen_code(self) -> S:
        """The step, with each of its functions pointing at the copy in the run directory."""
        return self._validate({"function": self.frozen})

    def frozen(self, reference: str) -> str:
        function = self.resolved.functions.get(reference)
        return str(self.run.code / function.reference if function else self.path(reference))

    def _validate(self, context: dict[str, Any] | None) -> S:
        return cast(S, KIND_MODELS[self.resolved.kind].model_validate(self.resolved.spec, context=context))


def links_of_rounds(step: Resolved) -> Iterator[tuple[str, str]]:
    """The name of each step in a `$(rounds.STEP.out)` folder, and the link to its output there."""
    for latest, folder in step.rounds.items():
        name, last = split_round(latest)
        yield from ((in_round(name, number), f"{folder}/{round_folder(number)}") for number in range(1, last + 1))
