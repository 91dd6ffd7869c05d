"""Leads a conversion through its stages. It opens no source file, and its memory grows only with shards and times."""

import itertools
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from pathlib import Path
from typing import Any

from hpcdl.data.convert import Conversion
from hpcdl.data.convert.description import ArrayStore, Description
from hpcdl.data.convert.findings import gather_findings
from hpcdl.data.convert.inputs import Input, find_inputs
from hpcdl.data.convert.layout import Layout, lay_out
from hpcdl.data.convert.metadata import Metadata, reference_of
from hpcdl.data.convert.plan import Piece, plan
from hpcdl.data.convert.publish import FinishedShard, check_like, name_classes, publish
from hpcdl.data.convert.rechunk_plan import copies_for, in_batches, plan_copies, write_slab
from hpcdl.data.convert.recipe import Recipe, digest, make_recipe
from hpcdl.data.convert.samples import probe
from hpcdl.data.convert.series_end import SeriesEnd
from hpcdl.data.convert.shard import ShardDesign, collect_classes, write_shard
from hpcdl.data.convert.shard_packing import ShardPacking
from hpcdl.data.convert.sharing import find_shared
from hpcdl.data.convert.split_changes import compare_splits
from hpcdl.data.convert.static import read_companions, static_fields, with_constants
from hpcdl.data.convert.survey import SampleForm, Survey, SurveyedInput, identify, survey
from hpcdl.data.convert.survey_all import SurveyResult, survey_all
from hpcdl.data.convert.work_folder import WorkFolder
from hpcdl.data.manifest import Manifest, StoredSeries, read_manifest
from hpcdl.data.readers.base import TEXT
from hpcdl.data.sources import like_folder
from hpcdl.errors import HpcdlError
from hpcdl.spec.convert import ConvertSpec

_ITEMS_PER_TASK = 256
_SCRATCH_PER_WORKER = 1 << 30
# Raise this when a survey holds something new, so that none of the old ones is reused.
_SURVEY_VERSION = 5


class ConversionDriver:
    """One conversion, from the globs to the manifest."""

    def __init__(self, spec: ConvertSpec, job: Conversion) -> None:
        self._spec, self._job, self._base = spec, job, job.base.absolute()
        self._work = WorkFolder(job.work, job.earlier)

    def run(self) -> dict[str, Any]:
        unpacked = self._job.work / ".unpacked"
        try:
            return self._run(unpacked)
        finally:
            shutil.rmtree(unpacked, ignore_errors=True)

    def _run(self, unpacked: Path) -> dict[str, Any]:
        spec = self._spec
        folder = like_folder(spec.like, self._base) if spec.like else None
        like = read_manifest(folder) if folder else None
        recipe = make_recipe(spec, self._base, (folder, like) if folder and like else None)
        recipe = replace(recipe, scratch=unpacked)
        reference, carried = reference_of(folder, like) if folder and like else ({}, {})
        found = self._survey(find_inputs(spec, self._base, self._job.item_values), recipe, reference)
        found = with_constants(found, recipe, carried)
        inputs, surveys, files = found.timeline.inputs, found.surveys, [each.input for each in found.files]
        recipe = recipe.without({name for name in recipe.optional if _is_in_no_file(name, recipe, surveys)})
        named = [(each.name, survey) for each, survey in zip(files, surveys, strict=True)]
        layout = lay_out(recipe, named, lambda name, known: self._probe(recipe, known, name, inputs, surveys))
        check_like(like, recipe, layout)
        if like and not reference and any(each.chosen or any(each.units) for each in found.reference.values()):
            found.timeline.warnings.append(
                "the dataset of 'like' keeps no coordinates or units, so these files were not held against it"
            )
        metadata = self._metadata(recipe, layout, found, like)
        found.timeline.warnings += metadata.warnings(layout)
        end = SeriesEnd.of(recipe, metadata.static, metadata.time) if like else None
        pieces, at_gaps = plan(spec, layout, inputs, end)
        found.timeline.warnings[:0] = compare_splits(pieces, files, self._job)
        classes = name_classes(recipe, like, self._texts_of_pieces(recipe, layout, pieces))
        design = ShardDesign(recipe, layout, classes, spec.format, spec.compression)
        if spec.format == "hdf5" and (
            shared := find_shared(recipe, layout, design.forms, metadata.static, found.files)
        ):
            design = design if self._has_shards(design, pieces) else replace(design, shared=shared)
        shards, reused = self._write(design, pieces, found)
        results = publish(self._job.out, design, shards, [each.name for each in files], like, metadata)
        results |= {"reused_shards": reused, **gather_findings(files, surveys, found.timeline, at_gaps)}
        linked = sorted({path for survey in surveys for path in survey["linked"]})
        return results | ({"linked_files": linked} if linked else {})

    def _metadata(self, recipe: Recipe, layout: Layout, found: SurveyResult, like: Manifest | None) -> Metadata:
        spec, first, companions = self._spec, found.files[0], {}
        if first.input.shared or recipe.carried:
            companions = self._job.executor.submit(read_companions, recipe, first).result()
        series: StoredSeries = {"tiles": layout.tiles, "times": spec.times, "runs": found.timeline.runs(spec.join)}
        return Metadata(found.reference, found.surveys, series, like, static_fields(recipe, found), companions)

    def _survey(self, inputs: list[Input], recipe: Recipe, like: dict[str, Description]) -> SurveyResult:
        identities = self._for_each("checking files", identify, inputs, recipe, recipe.identity, self._job.aliases)
        contents = [self._content(each, recipe) or identity for each, identity in zip(inputs, identities, strict=True)]
        identities = self._cached("identities", contents, list, identities)
        stamps = ([self._job.stamp(path) for path in each.paths] for each in inputs)
        identities = list(map(digest, identities, stamps))

        def survey_some(numbers: list[int], reference: dict[str, Description]) -> list[Survey]:
            against = digest({key: replace(each, file="").dump(ArrayStore()) for key, each in reference.items()})
            return self._cached(
                "surveys",
                [digest(_SURVEY_VERSION, identities[at], against, recipe.by_period) for at in numbers],
                lambda some: self._for_each("reading headers", survey, some, recipe, reference),
                [inputs[at] for at in numbers],
            )

        return survey_all(self._spec, recipe, list(zip(inputs, identities, strict=True)), like, survey_some)

    def _content(self, each: Input, recipe: Recipe) -> str:
        """A key for an input that depends only on its files' content, or "" unless all their hashes are known.

        There is none with a user's reader, which may also look at the paths.
        """
        roles = {"": each.parts, **each.companions}
        hashes = {role: list(map(self._job.content, paths)) for role, paths in roles.items()}
        is_known = not recipe.reader and all(map(all, hashes.values()))
        return digest(recipe.identity, hashes, repr(each.values)) if is_known else ""

    def _probe(
        self, recipe: Recipe, known: Layout, name: str, inputs: list[SurveyedInput], surveys: list[Survey]
    ) -> SampleForm:
        """The shape and type that a field's `map` gives, which a worker finds by calling it on one sample."""
        spec, (low, high), empty = recipe.fields[name], known.reach, None
        for at in range(len(inputs)):
            if spec.source and name not in surveys[inputs[at].number]["forms"]:
                continue
            series = inputs[at : at + 1 + (high - low if self._spec.join and spec.from_ else 0)]
            key = digest(name, [each.identity for each in series], repr(known))

            def ask(many: list[list[SurveyedInput]]) -> list[Any]:
                return [self._job.executor.submit(probe, recipe, known, name, each).result() for each in many]

            if form := self._cached("probes", [key], ask, [series])[0]:
                # A result without rows may not show the shape and type of a row.
                if not (spec.ragged and 0 in form["shape"]):
                    return form
                empty = form
        if empty:
            return empty
        raise HpcdlError(f"field '{name}': there is no sample without missing values to call 'map' on")

    def _texts_of_pieces(
        self, recipe: Recipe, layout: Layout, pieces: dict[str, list[Piece]]
    ) -> list[tuple[str, Piece, Any]]:
        """For each piece, with its split: the texts that its fields of classes hold."""
        if not any(layout.fields[name].dtype == TEXT for name in recipe.stored):
            return []
        every = [(split, piece) for split, some in pieces.items() for piece in some]
        design = digest(recipe.identity, repr(layout))
        found = self._cached(
            "classes",
            [digest(design, piece.key) for _, piece in every],
            lambda some: self._for_each("finding classes", collect_classes, some, recipe, layout),
            [piece for _, piece in every],
        )
        return [(split, piece, texts) for (split, piece), texts in zip(every, found, strict=True)]

    def _key(self, design: ShardDesign) -> str:
        key = digest(design.recipe.identity, repr(design.layout), design.classes, design.container, design.compression)
        return digest(key, self._spec.shard_size, *map(repr, design.shared))

    def _has_shards(self, design: ShardDesign, pieces: dict[str, list[Piece]]) -> bool:
        """Whether shards of this design are finished. A conversion that began without shared arrays goes on without."""
        finished = self._work.finished_runs(self._key(design))
        return any(piece.key in finished for some in pieces.values() for piece in some)

    def _write(
        self, design: ShardDesign, pieces: dict[str, list[Piece]], found: SurveyResult
    ) -> tuple[dict[str, list[FinishedShard]], int]:
        key, packing = (
            self._key(design),
            ShardPacking.of(design, [*itertools.chain(*pieces.values())], self._spec.shard_size),
        )
        finished = self._work.finished_runs(key)
        runs = {split: list(packing.gather(some, finished)) for split, some in pieces.items()}
        stems = {split: [self._work.stem(key, [p.key for p in run]) for run in some] for split, some in runs.items()}
        # Two links to one file give the same shard twice.
        unique = {stem: run for split in runs for stem, run in zip(stems[split], runs[split], strict=True)}
        records = {stem: record for stem in unique if (record := self._work.adopt(stem))}
        todo, reused = [stem for stem in unique if stem not in records], sum("shard" in r for r in records.values())
        self._job.progress("writing shards", len(records), len(unique))
        for stem, record in self._write_missing(design, {stem: unique[stem] for stem in todo}, found):
            records[stem] = record
            self._job.progress("writing shards", len(records), len(unique))
        return {
            split: [
                FinishedShard(stem, run, records[stem]) for stem, run in zip(stems[split], runs[split], strict=True)
            ]
            for split in runs
        }, reused

    def _write_missing(
        self, design: ShardDesign, shards: dict[Path, list[Piece]], found: SurveyResult
    ) -> Iterator[tuple[Path, dict[str, Any]]]:
        """Has workers write these shards, in batches whose scratch copies of rechunked sources take a bounded space."""
        if not shards:
            return
        stems, pieces = sorted(shards, key=lambda stem: shards[stem][0].file), [*itertools.chain(*shards.values())]
        copies = plan_copies(stems[0].parent, found.surveys, design.layout, pieces)
        needs, present = copies_for([shards[stem] for stem in stems], copies), set[Path]()
        try:
            for some in in_batches(needs, _SCRATCH_PER_WORKER * self._job.workers):
                wanted = {copy.path: (key, copy) for at in some for key, copy in needs[at].items()}
                for path in present - wanted.keys():
                    path.unlink()
                new, present = [each for path, each in wanted.items() if path not in present], set(wanted)
                slabs = [
                    (design.recipe, found.files[number], key, copy, corner)
                    for (number, key), copy in new
                    for corner in copy.corners()
                ]
                for done, _ in enumerate(self._each_done(write_slab, slabs), 1):
                    self._job.progress("unpacking chunks", done, len(slabs))
                calls = [(design, shards[stems[at]], stems[at], needs[at]) for at in some]
                yield from ((calls[number][2], record) for number, record in self._each_done(write_shard, calls))
        finally:
            for path in present:
                path.unlink(missing_ok=True)

    def _cached(
        self, kind: str, keys: list[str], find: Callable[[list[Any]], list[Any]], items: list[Any]
    ) -> list[Any]:
        """The result for each key, from the work folder or else by calling `find` on the items that lack one."""
        known = self._work.cached_results(kind)
        todo = {key: item for key, item in zip(keys, items, strict=True) if key not in known}
        known |= zip(todo, find(list(todo.values())) if todo else [], strict=True)
        # The files that an input links to can change without it, so such an input is surveyed every time.
        lasting = {key: known[key] for key in keys if not (kind == "surveys" and known[key]["linked"])}
        self._work.cache_results(kind, lasting)
        return [known[key] for key in keys]

    def _for_each(self, what: str, function: Callable[..., list[Any]], items: list[Any], *shared: Any) -> list[Any]:
        """Has workers call `function` on lists of the items, followed by `shared`. Returns the results in order."""
        size = max(1, min(_ITEMS_PER_TASK, len(items) // (4 * self._job.workers)))
        calls = [(items[start : start + size], *shared) for start in range(0, len(items), size)]
        results: dict[int, list[Any]] = {}
        self._job.progress(what, 0, len(items))
        for number, result in self._each_done(function, calls):
            results[number] = result
            self._job.progress(what, min(len(items), len(results) * size), len(items))
        return [item for number in sorted(results) for item in results[number]]

    def _each_done(self, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]]) -> Iterator[tuple[int, Any]]:
        """Runs calls on the workers, and yields each one's number and result as it ends.

        Only a few are queued at a time, so that an error stops the rest. The job's time limit is the deadline.
        """
        waiting = iter(enumerate(calls))
        running: dict[Future[Any], int] = {}
        try:
            while True:
                for number, arguments in itertools.islice(waiting, 2 * self._job.workers + 1 - len(running)):
                    running[self._job.executor.submit(function, *arguments)] = number
                if not running:
                    return
                for future in sorted(wait(running, return_when=FIRST_COMPLETED).done, key=running.__getitem__):
                    yield running.pop(future), future.result()
        finally:
            for future in running:
                future.cancel()


def _is_in_no_file(name: str, recipe: Recipe, surveys: list[Survey]) -> bool:
    return bool(recipe.fields[name].source) and not any(name in found["forms"] for found in surveys)
