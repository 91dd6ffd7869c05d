"""A `convert` step."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcdl.data.manifest import find_manifest
from hpcdl.data.sources import source_files
from hpcdl.errors import HpcdlError
from hpcdl.spec.references import split_round
from hpcdl.spec.scalars import parse_scalar
from hpcdl.spec.steps import ConvertStep
from hpcdl.steps.items import values_of_item
from hpcdl.steps.job import Job
from hpcdl.steps.kind import Demand, Kind, links_of_rounds
from hpcdl.store.atomic import read_record, write_record
from hpcdl.store.hashes import FileHashes
from hpcdl.store.inventory import Inventory, is_unchanged

_REVIEW_SECONDS = 30
_SPLITS = "splits.json"


class ConvertKind(Kind[ConvertStep]):
    elastic = True

    def inputs(self) -> Iterable[str]:
        return source_files(self.step.convert, self.folder)

    def demand(self, ranks: int) -> Demand:
        return Demand()

    def perform(self, job: Job) -> tuple[Path, str]:
        from hpcdl.data.convert import Conversion, convert
        from hpcdl.data.convert.findings import describe_results

        out, work = job.folders.new_out(), job.folders.version.work
        work.mkdir(exist_ok=True)
        kept_before = _count_files(work)
        previous = job.folders.previous
        others = [*job.folders.others, *([previous] if previous and not job.folders.is_forced else [])]
        earlier = [other.work for other in others if other.work.is_dir()]
        try:
            with job.executor(self.environment(self.lookup(out))) as (executor, workers):
                conversion = Conversion(
                    base=self.folder,
                    out=out,
                    work=work,
                    earlier=earlier,
                    executor=executor,
                    workers=workers,
                    progress=job.report,
                    item_values=_item_values,
                    stamp=self._stamps(job),
                    content=self._contents(),
                    aliases={folder: f"rounds/{split_round(name)[0]}" for name, folder in self.resolved.rounds.items()},
                    splits_in=work / _SPLITS if split_round(self.resolved.name)[1] else None,
                    splits_before=previous.work / _SPLITS if previous else None,
                )
                results = convert(self.with_frozen_code().convert, conversion)
        finally:
            job.saved += _count_files(work) > kept_before
        self.linked = results.pop("linked_files", [])
        write_record(out / "results.json", _as_first_written(results, work / "results.json"))
        return out, describe_results(results)

    def warning_about(self, out: Path) -> str:
        """Checks, once, a dataset that was converted before hpcdl compared coordinates, units and times."""
        try:
            manifest, seen = find_manifest(out), out.with_name(f".{out.name}.reviewed")
            if not manifest or "reference" in manifest["recipe"] or seen.exists() or self.step.convert.reader:
                return ""
            seen.touch()
        except (HpcdlError, OSError):
            return ""
        advice = f"the dataset is kept as it is, and --force {self.resolved.name} converts it again"
        # In a process of its own, which can be stopped: this is the login node, and the files may be many.
        question = json.dumps([self.with_frozen_code().convert.dump(), str(self.folder), str(out)])
        argv = [sys.executable, "-P", "-m", "hpcdl.data.convert.review"]
        try:
            answer = subprocess.run(
                argv, input=question, capture_output=True, text=True, timeout=_REVIEW_SECONDS, check=True
            )
        except subprocess.SubprocessError:
            return f"warning: the coordinates, units and times of its files were never compared; {advice}"
        changes = answer.stdout.strip()
        return changes and f"warning: its files would now be read differently ({changes}); {advice}"

    def _stamps(self, job: Job) -> Callable[[Path], str]:
        """A function that hashes a source file, together with the env, setup and software that it is read in."""
        hashes = FileHashes(job.folders.step.hashes)
        software = [self.step.software.dump()] if self.step.software else []
        surroundings = self.portable([self.step.env, self.step.setup, self.resolved.values, *software])

        def stamp(path: Path) -> str:
            is_known = self.is_made_upstream(str(path)) or not path.is_file()
            return surroundings if is_known else surroundings + hashes.of(path)

        return stamp

    def _contents(self) -> Callable[[Path], str]:
        """A function that identifies an earlier step's file by its place and recorded hash, without reading it.

        The function gives "" for any other file, and for one that has changed since.
        """
        listed = {step: Inventory(Path(out)).files for step, out in self.resolved.outs.items()}
        files = {
            f"{folder}/{name}": (f"{step}/{name}", record)
            for step, folder in (*self.resolved.outs.items(), *links_of_rounds(self.resolved))
            for name, record in listed[step].items()
            if record.digest
        }

        def content(path: Path) -> str:
            place, record = files.get(str(path), ("", None))
            return f"{place} {record.digest}" if record and is_unchanged(path, record) else ""

        return content


def _as_first_written(results: dict[str, Any], copy: Path) -> dict[str, Any]:
    """The results of the first conversion, if these differ from them only in the number of reused shards.

    A repair reuses more shards, and should still give the same results.json.
    """
    with suppress(HpcdlError):
        if (first := read_record(copy)) and first | {"reused_shards": 0} == results | {"reused_shards": 0}:
            return first
    write_record(copy, results)
    return results


def _count_files(folder: Path) -> int:
    return sum(1 for _ in folder.rglob("[!.]*"))


def _item_values(file: Path) -> Mapping[str, Any] | None:
    """The values of the item that wrote a file. Text that spells a number, as a CSV cell may, becomes that number."""

    def typed(value: Any) -> Any:
        number = parse_scalar(value) if isinstance(value, str) else None
        return number if isinstance(number, int | float) else value

    values = values_of_item(file)
    return values and {key: typed(value) for key, value in values.items()}
