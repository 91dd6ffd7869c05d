"""What made a step's output: its keys, items, code and input files, from the records of the job that did the work.

It only reads, so it works on someone else's run. It gives out no value of a hidden variable.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any

from hpcdl.engine.resolve import resolve_own_keys
from hpcdl.engine.run import Run
from hpcdl.engine.status import RunView
from hpcdl.errors import HpcdlError
from hpcdl.spec.base import Model
from hpcdl.spec.hidden import hidden_variables
from hpcdl.steps.command_code import SCRIPT_SUFFIXES
from hpcdl.steps.table import kind_for
from hpcdl.store.flatten import flatten
from hpcdl.store.hashes import UNKNOWN, canonical
from hpcdl.store.records import Attempt, Identity, Resolved, TaskRecord
from hpcdl.store.run_dir import lineage_of
from hpcdl.store.secrets import Secrets

_FILE = "the file "
_OUT = r"([^/]+)/(?:versions/[0-9a-f]+-[0-9a-f]+/(out)(?:-\d+)?|(rounds))"
_AWAITED = re.compile(r"\$\(steps\.[\w.-]+\.results\.")


class NoValue(Enum):
    ABSENT = "-"
    UNKNOWN = "?"


@dataclass(frozen=True)
class HiddenValue:
    """Stands for a value that is never shown. Equal values have equal digests."""

    digest: str = field(repr=False)

    @classmethod
    def of(cls, value: Any) -> "HiddenValue":
        return cls(Identity(lineage={"": canonical(value)}, extent={}).hiding([""]).lineage[""])


@dataclass
class Provenance:
    """What made one step's output. A part is None where the run has no record of it."""

    keys: dict[str, Any] | None = None
    """The step's keys by dotted name, with the defaults, and with the values of the references in its command."""
    items: list[dict[str, Any]] | None = None
    code: dict[str, str] | None = None
    files: dict[str, str] | None = None
    """The hashes of the input files, by name. That of a large file is UNKNOWN until a job has read it."""
    notes: list[str] = field(default_factory=list)


def set_keys(model: Model) -> dict[str, Any]:
    """The keys of a model that were given, and the defaults that are not empty, by dotted name."""
    given, whole = dict(flatten(model.dump())), flatten(model.model_dump(mode="json", by_alias=True))
    return {key: value for key, value in whole if key in given or value not in (None, "", [], {})}


class RunProvenance:
    def __init__(self, view: RunView) -> None:
        self.view, self.run = view, Run(view.folder, view.plan)
        self._outs = re.compile(re.escape(canonical(f"{view.folder.path}/steps/")[1:-1]) + _OUT)

    @cached_property
    def hidden(self) -> set[str]:
        """The names of the hidden variables. A plan from before any were hidden holds their values too."""
        listed = self.view.plan.hidden
        return hidden_variables(self.run.workflow) if listed is None else set(listed)

    @cached_property
    def variables(self) -> dict[str, str]:
        """The variables that the workflow refers to and does not hide."""
        return {name: value for name, value in self.view.plan.environ.items() if name not in self.hidden}

    @cached_property
    def secrets(self) -> Secrets:
        exposed = [value for name, value in self.view.plan.environ.items() if name in self.hidden]
        return Secrets(values=self.run.secrets.values, former=[*self.run.secrets.former, *exposed])

    def portable(self, value: Any) -> Any:
        """A value with references in place of the paths of this run's outputs."""
        return json.loads(self._outs.sub(r"$(steps.\1.\2\3)", json.dumps(value)))

    def attempt_of(self, name: str) -> Attempt | None:
        """The attempt that made a finished step's output, or else the step's last under the present plan."""
        step = self.view.steps[name]
        if step.state != "done" or not (commit := self.view.folder.step(name).read_state().commit):
            return step.ran[-1] if step.ran else None
        makers = [attempt for attempt in step.attempts if attempt.version == commit.version]
        return next((attempt for attempt in makers if attempt.token == commit.id), makers[-1] if makers else None)

    def of_step(self, name: str) -> Provenance:
        if self.view.steps[name].state == "skipped":
            return Provenance()
        attempt = self.attempt_of(name)
        try:
            task = self._task(name, attempt) if attempt else None
            if attempt and task:
                return self._as_run(name, attempt, task)
            why = "has no record of a job" if self.view.steps[name].state == "done" else "has not started"
        except PermissionError:
            why = "has records that only their owner can read"
        return self._as_planned(name, why)

    def _task(self, name: str, attempt: Attempt) -> TaskRecord | None:
        return TaskRecord.read(self.view.folder.step(name).attempt(attempt).task)

    def _as_run(self, name: str, attempt: Attempt, task: TaskRecord) -> Provenance:
        folder, plan = self.view.folder.step(name), self.view.plan
        parts, latest = _parts(task.identity), _parts(Identity.read(folder.identity) or task.identity)
        commit = folder.read_state().commit if self.view.steps[name].state == "done" else None
        kept = _edits(parts, latest) if commit else []
        if not kept and name not in plan.keep:
            parts = {key: latest.get(key, text) if text == UNKNOWN else text for key, text in parts.items()}
        hashes = {key.removeprefix(_FILE): text for key, text in parts.items() if key.startswith(_FILE)}
        hashes = self.portable(hashes | (commit.linked if commit else {}))
        code = {file for function in task.step.functions.values() for file in function.files}
        code |= {file for file in hashes if file.endswith(SCRIPT_SUFFIXES) or file in plan.scripts.get(name, ())}
        notes = [f"was kept through a change of {', '.join(kept)}; shown is what made its output"] if kept else []
        if edited := self._edits_underway(name, attempt, task):
            notes.append(f"kept work from before a change of {', '.join(edited)}")
        if commit and commit.doubt:
            notes.append(f"may not match its inputs: {commit.doubt} while it ran")
        return Provenance(
            keys=self._keys(task.step, parts),
            items=self.portable(task.step.items or []),
            code={file: digest for file, digest in hashes.items() if file in code},
            files={file: digest for file, digest in hashes.items() if file not in code},
            notes=notes,
        )

    def _edits_underway(self, name: str, attempt: Attempt, task: TaskRecord) -> list[str]:
        """The parts of the identity that changed between the jobs that added to this work, under `--keep`."""
        lineage = lineage_of(attempt.version or "")
        same = (each for each in self.view.steps[name].attempts if each.version and lineage_of(each.version) == lineage)
        first = next(same, attempt)
        if first.token == attempt.token or not (begun := self._task(name, first)):
            return []
        edits = _edits(_parts(begun.identity), _parts(task.identity))
        return [key for key in edits if key not in begun.identity.extent | task.identity.extent]

    def _as_planned(self, name: str, why: str) -> Provenance:
        plan, functions = self.view.plan, []

        def note_function(reference: str) -> str:
            functions.append(reference)
            return reference

        with suppress(HpcdlError):  # a key may take its type from a result, or a hidden value from its owner
            step, values = self.run.workflow.resolve(name, lambda reference: f"$({reference})", note_function)
            code = dict(plan.scripts.get(name, {}))
            for function in filter(None, map(plan.functions.get, functions)):
                code |= function.files
            keys = self._keys(resolve_own_keys(self.run, name, step, values), {})
            for key, value in [*keys.items(), *((f"$({name})", value) for name, value in values.items())]:
                is_command = key in ("run", "setup", "inputs", "search.run", "train.script") or key.startswith("env.")
                if not is_command and _AWAITED.search(str(value)):
                    keys[key] = NoValue.UNKNOWN
            note = f"{why}, so its items and input files are not known"
            return Provenance(keys, code=code if name in plan.scripts else None, notes=[note])
        return Provenance(notes=[f"{why}, so its keys, code and files are not known"])

    def _keys(self, resolved: Resolved, parts: Mapping[str, str]) -> dict[str, Any]:
        kind = kind_for(resolved, self.view.folder)
        keys = {key: self.portable(json.loads(kind.portable(value))) for key, value in set_keys(kind.step).items()}
        keys.pop("foreach", None)
        for name, value in resolved.values.items():
            if name in resolved.hidden or (name.startswith("env.") and name[4:] not in self.variables):
                keys[f"$({name})"] = HiddenValue(parts[name]) if name in parts else HiddenValue.of(value)
            elif (plain := json.loads(kind.portable(value))) != f"$({name})":
                keys[f"$({name})"] = self.portable(plain)
        return keys


def _parts(identity: Identity) -> dict[str, str]:
    """All parts of an identity, with digests for variables. A record from before they were hidden has their values."""
    exposed = [key for key in identity.lineage if key.startswith("env.") and not identity.hides(key)]
    return identity.hiding(exposed).lineage | identity.extent


def _edits(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    pairs = {key: (before.get(key), after.get(key)) for key in {**before, **after}}
    return [key for key, (old, new) in pairs.items() if old != new and UNKNOWN not in (old, new)]
