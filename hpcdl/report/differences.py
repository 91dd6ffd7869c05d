"""What differs between runs, and their results, as rows with a value for each run."""

import difflib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpcdl.engine.provenance import HiddenValue, NoValue, Provenance, RunProvenance
from hpcdl.spec.foreach import describe_item
from hpcdl.spec.repeat import Repeat
from hpcdl.store.flatten import flatten
from hpcdl.store.hashes import UNKNOWN, canonical, hash_file, hash_value
from hpcdl.store.json_files import RESULTS_FILE, read_json
from hpcdl.store.secrets import Secrets

_TIMING_KEYS = ("data_seconds", "compute_seconds", "communication_seconds", "waiting_seconds")
_MOST_ROWS_OF_A_LIST = 40


@dataclass(frozen=True)
class ComparedRow:
    what: str
    """`param`, `variable`, `site`, `step`, `key`, `item`, `code`, `file`, `state` or `result`."""
    step: str | None
    name: str
    values: list[Any]

    @property
    def differs(self) -> bool:
        known = [value for value in self.values if value is not NoValue.UNKNOWN]
        return len({value if isinstance(value, NoValue | HiddenValue) else canonical(value) for value in known}) > 1


class RunComparison:
    def __init__(self, runs: Sequence[RunProvenance]) -> None:
        self.runs = runs
        self._secrets = Secrets(former=[v for run in runs for v in (*run.secrets.values.values(), *run.secrets.former)])
        self._steps = {
            name: [run.of_step(name) if name in run.view.steps else None for run in runs]
            for name in dict.fromkeys(name for run in runs for name in run.view.steps)
        }
        self.notes = [
            (number, self.hide(f"step {name} {note}"))
            for name, steps in self._steps.items()
            for number, step in enumerate(steps)
            for note in (step.notes if step else ())
        ]
        """Remarks on what is not known of a step, each with the index of its run."""
        self.differences = [self._shown(row) for row in self._settings() if row.differs]
        self.results = [self._shown(row) for name in self._steps for row in self._results(name)]

    def hide(self, text: str) -> str:
        return self._secrets.hide(text)

    def code_changes(self, labels: Sequence[str]) -> Iterator[str]:
        """The lines of unified diffs from the first run that has a file to each other version of it."""
        rows = [row for row in self.differences if row.what == "code"]
        for name, *digests in dict.fromkeys((row.name, *row.values) for row in rows):
            versions = {digest: labels[digests.index(digest)] for digest in digests if isinstance(digest, str)}
            texts = {label: self._text_of(name, digest) for digest, label in versions.items()}
            for label in [label for label, text in texts.items() if text is None]:
                yield f"{name} of {label} cannot be shown: the run has no copy, and the file has changed since"
            found = [(f"{label}: {name}", text.splitlines()) for label, text in texts.items() if text is not None]
            for title, lines in found[1:]:
                yield from difflib.unified_diff(found[0][1], lines, found[0][0], title, lineterm="")

    def _text_of(self, name: str, digest: str) -> str | None:
        """The content of the code file with this digest, from a run's frozen copies or from its project."""
        for run in self.runs:
            folder, plan = run.view.folder, run.view.plan
            copies = [path for path in folder.code.rglob("*") if path.name == Path(name).name]
            originals = [file.parent / os.path.expanduser(name) for file in folder.workflow_files(plan)]
            for path in (*copies, *originals):
                with suppress(OSError):
                    if path.is_file() and hash_file(path) == digest:
                        return self.hide(path.read_text(errors="replace"))
        return None

    def _settings(self) -> Iterator[ComparedRow]:
        yield from _rows("param", None, [dict(flatten(run.run.workflow.params)) for run in self.runs])
        hidden = {name for run in self.runs for name in run.hidden}
        yield from _hidden_in_all(_rows("variable", None, [run.variables for run in self.runs]), hidden)
        yield from _rows("site", None, [_site_keys(run.view.plan.site) for run in self.runs])
        repeats = [run.run.workflow.repeats for run in self.runs]
        for name in dict.fromkeys(name for some in repeats for name in some):
            yield from _rows("key", name, [_repeat_keys(some[name]) if name in some else {} for some in repeats])
        for name, steps in self._steps.items():
            yield ComparedRow("step", name, "", [True if step else NoValue.ABSENT for step in steps])
            known = [step or Provenance() for step in steps]
            keys = _rows("key", name, [step.keys for step in known])
            yield from _hidden_in_all(keys, {f"$(env.{variable})" for variable in hidden})
            yield from _rows("item", name, [_by_label(step.items) for step in known])
            yield from _rows("code", name, [_known(step.code) for step in known])
            yield from _rows("file", name, [_known(step.files) for step in known])

    def _results(self, name: str) -> Iterator[ComparedRow]:
        states = [run.view.steps[name].state if name in run.view.steps else NoValue.ABSENT for run in self.runs]
        if set(states) not in ({"done"}, {"skipped"}):
            yield ComparedRow("state", name, "", list(states))
        results = [self._read_results(number, name) if state == "done" else {} for number, state in enumerate(states)]
        for row in _rows("result", name, results):
            has_number = any(type(value) in (int, float) for value in row.values)
            is_noise = row.name.rpartition(".")[2] in _TIMING_KEYS or (row.name == "format" and not row.differs)
            if (has_number or row.differs) and not is_noise:
                yield row

    def _read_results(self, number: int, name: str) -> dict[str, Any] | None:
        run = self.runs[number]
        try:
            results = read_json(run.view.folder.step(name).out / RESULTS_FILE)
            return dict(flatten(_without_long_tables(run.portable(results))))
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, RecursionError) as error:
            cause = getattr(error, "strerror", None) or error
            self.notes.append((number, f"step {name} has a results.json that cannot be read: {cause}"))
            return None

    def _shown(self, row: ComparedRow) -> ComparedRow:
        """The row without hidden values. They are numbered, which tells only which of them are equal."""
        hidden = list(dict.fromkeys(value for value in row.values if isinstance(value, HiddenValue)))
        values = [f"<hidden {hidden.index(value) + 1}>" if value in hidden else value for value in row.values]
        return ComparedRow(row.what, row.step, self.hide(row.name), [self._secrets.hide_in(value) for value in values])


def _rows(what: str, step: str | None, runs: Sequence[Mapping[str, Any] | None]) -> Iterator[ComparedRow]:
    for name in dict.fromkeys(name for run in runs for name in run or ()):
        values = [NoValue.UNKNOWN if run is None else run.get(name, NoValue.ABSENT) for run in runs]
        yield ComparedRow(what, step, name, values)


def _without_long_tables(value: Any) -> Any:
    """Results, with the length and a hash in place of each list of unnamed mappings that would fill many rows."""
    if isinstance(value, dict):
        return {key: _without_long_tables(inner) for key, inner in value.items()}
    is_table = isinstance(value, list) and all(isinstance(entry, dict) and "name" not in entry for entry in value)
    if is_table and sum(1 for _ in flatten(value)) > _MOST_ROWS_OF_A_LIST:
        return f"{len(value):,} entries, hash {hash_value(value)[:8]}"
    return value


def _hidden_in_all(rows: Iterator[ComparedRow], hidden: set[str]) -> Iterator[ComparedRow]:
    """The rows, with a variable that one run hides hidden in all runs."""
    for row in rows:
        values = [HiddenValue.of(value) if row.name in hidden and type(value) is str else value for value in row.values]
        yield ComparedRow(row.what, row.step, row.name, values)


def _repeat_keys(repeat: Repeat) -> dict[str, Any]:
    return dict(flatten(repeat.spec.model_dump(exclude={"steps"}, exclude_defaults=True), "repeat"))


def _site_keys(site: Mapping[str, Any]) -> dict[str, Any]:
    """A site's keys. Its `env` is hidden, as it may have taken a password from the user's environment."""
    return {key: HiddenValue.of(value) if "env" in key.split(".")[:-1] else value for key, value in flatten(site)}


def _by_label(items: list[dict[str, Any]] | None) -> dict[str, bool] | None:
    if items is None:
        return None
    return {describe_item(dict(sorted(item.items()))): True for item in items}


def _known(hashes: Mapping[str, str] | None) -> dict[str, Any] | None:
    if hashes is None:
        return None
    return {name: NoValue.UNKNOWN if digest == UNKNOWN else digest for name, digest in hashes.items()}
