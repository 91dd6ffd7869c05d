"""A `train` step with `foreach`. Its members train in slots as trials do, and their outputs are kept as items are."""

import collections
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from hpcdl.errors import HpcdlError
from hpcdl.spec.ensemble import member_keys, varies
from hpcdl.spec.foreach import describe_item
from hpcdl.spec.references import BadReference, texts_in
from hpcdl.spec.steps import EnsembleStep
from hpcdl.spec.train import TrainSpec
from hpcdl.steps.items import Item, ItemFolders, extent_of_items, names_of_items
from hpcdl.steps.job import Job, StepFailed
from hpcdl.steps.tally import Tally
from hpcdl.steps.train import TrainKind
from hpcdl.steps.trials.kind import OnSlots
from hpcdl.steps.trials.source import TrialTraining
from hpcdl.store.atomic import read_record
from hpcdl.store.hashes import FileHashes, hash_value
from hpcdl.store.records import FrozenFunction
from hpcdl.train.members import members_in

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EnsembleMember:
    name: str
    values: dict[str, Any]
    key: str
    """The hash of `values`."""
    train: TrainSpec
    """The member's training. Its `init` names one model, even where the step's `init` names an ensemble."""
    init_member: str = ""
    """The member of the `init` ensemble that this one starts from, if `init` is an ensemble."""

    def starting_from(self, name: str) -> "EnsembleMember":
        return replace(
            self, train=self.train.model_copy(update={"init": f"{self.train.init}/{name}"}), init_member=name
        )


class EnsembleKind(OnSlots[EnsembleStep]):
    outside_lineage = ("foreach", "ranks", "isolate", "allow_failures", *TrainKind.outside_lineage)
    noun, ranks_key = "member", "ranks"

    @cached_property
    def items(self) -> list[dict[str, Any]]:
        return self.resolved.items or []

    @cached_property
    def trainings(self) -> list[TrainSpec]:
        return [TrainSpec.model_validate(member_keys(self.step.train, self.resolved.values, one)) for one in self.items]

    @property
    def count(self) -> int:
        return len(self.items)

    @cached_property
    def members(self) -> list[EnsembleMember]:
        """One member for each item. Raises HpcdlError if one has no model to start from, or two are the same."""
        keys = [hash_value(self.portable(values)) for values in self.items]
        names = names_of_items(self.run.step(self.resolved.name), keys)
        members = [EnsembleMember(*each) for each in zip(names, self.items, keys, self.trainings, strict=True)]
        starts: dict[str, str] = {}
        for init in {train.init for train in self.trainings if train.init and not train.init.startswith("$(")}:
            if theirs := members_in(self.path(init)):
                starts |= _init_members([member for member in members if member.train.init == init], init, theirs)
        members = [member.starting_from(starts[member.name]) if member.name in starts else member for member in members]
        self._refuse_duplicates(members)
        return members

    def slot_ranks(self, ranks: int) -> int:
        return ranks if self.step.ranks == "all" else self.step.ranks

    def inputs(self) -> Iterable[str]:
        return self._inputs_of(self.trainings[0], own=False) if self.items else ()

    def find_inputs(self) -> None:
        super().find_inputs()
        for member in self.members:
            list(self._inputs_of(member.train, own=True))

    def shared_functions(self) -> Iterable[FrozenFunction]:
        named = {text for _, text in texts_in(self.step.train)}
        return [function for reference, function in self.resolved.functions.items() if reference in named]

    def extent(self, hashes: FileHashes) -> dict[str, str]:
        parts = extent_of_items([self.portable(values) for values in self.items], self.step.allow_failures)
        parts["train.epochs"] = self.portable(self.step.train.get("epochs", 1))
        for member in self.members:
            parts |= self._own_files(member, hashes)
        return parts

    def perform(self, job: Job) -> tuple[Path, str]:
        hashes, folders = FileHashes(job.folders.step.hashes), ItemFolders(job.folders, self.folder, resumable=False)
        files = [self._own_files(member, hashes) | {"init": member.init_member} for member in self.members]
        extents = [own | {"epochs": str(train.epochs)} for own, train in zip(files, self.trainings, strict=True)]
        items = folders.register(self.items, [member.key for member in self.members], extents)
        tally = Tally(self.step, job, folders, items, self.noun)
        # Without its epochs, so that a longer training finds the checkpoints of a shorter one.
        work = {member.name: hash_value([member.key, own]) for member, own in zip(self.members, files, strict=True)}
        self.train_all(job, _Members(self, job, folders, tally, work), isolate=self.step.isolate)
        summary = tally.conclude()
        if not tally.done:
            raise StepFailed(f"no member was trained: {summary.partition('; ')[2]}", final=True)
        out, results = folders.complete(), _results(folders.out, items, tally.failed)
        folders.write_results(results)
        return out, "; warning: ".join([summary, *results.get("warnings", [])])

    def _inputs_of(self, train: TrainSpec, *, own: bool) -> Iterator[str]:
        """The input files of a training that differ between members if `own`, or else those that all share."""
        if own == varies(self.step.train["data"]):
            yield from self.dataset_files(train.data, "train.data")
        if train.init and own == varies(self.step.train["init"]):
            yield from self.existing(train.init, "train.init")

    def _own_files(self, member: EnsembleMember, hashes: FileHashes) -> dict[str, str]:
        """The hashes of the files that only this member reads. A change in one retrains only this member."""
        code: dict[str, str] = {}
        names = list(self._inputs_of(member.train, own=True))
        names += [member.values[key] for key in self.resolved.file_keys if self.path(member.values[key]).is_file()]

        def note(reference: str) -> str:
            if (function := self.resolved.functions.get(reference)) is None:
                names.append(reference.rpartition(":")[0])
            elif function not in shared:
                code.update({f"the file {name}": digest for name, digest in function.files.items()})
            return reference

        shared = self.shared_functions()
        TrainSpec.model_validate(member.train.dump(), context={"function": note})
        return code | (self.hash_files(names, hashes) if names else {})

    def _refuse_duplicates(self, members: Sequence[EnsembleMember]) -> None:
        """Raises if two members are the same training, which would make the spread look smaller than it is."""
        seen: dict[str, EnsembleMember] = {}
        for member in members:
            if (member.train.init or "").startswith("$("):
                continue  # it may turn out to be an ensemble
            try:
                env = self.environment(self.lookup(item=member.values))
            except BadReference as error:
                raise HpcdlError(f"foreach: with {describe_item(member.values)}: {error}") from None
            if (other := seen.setdefault(hash_value([member.train.dump(), env]), member)) is not member:
                key = next(key for key in member.values if repr(member.values[key]) != repr(other.values[key]))
                raise HpcdlError(
                    f"foreach: the members with {describe_item(other.values)} and with {describe_item(member.values)} "
                    f"would be the same training; use $(item.{key}) in train or env"
                )


def _init_members(members: Sequence[EnsembleMember], init: str, theirs: Mapping[str, dict[str, Any]]) -> dict[str, str]:
    """Maps each member's name to the member of the `init` ensemble that it starts from.

    Members are paired by their items if all are found there, since the same items get other numbers when they are added
    in another order. Otherwise they are paired by name.
    """
    by_item = {hash_value(item): name for name, item in theirs.items()}
    if all(hash_value(member.values) in by_item for member in members):
        return {member.name: by_item[hash_value(member.values)] for member in members}
    for member in (member for member in members if member.name not in theirs):
        raise HpcdlError(
            f"train.init: member {member.name} ({describe_item(member.values)}) would start from the member of that "
            f"name in {init}, which has only {', '.join(list(theirs)[:10])}{', …' * (len(theirs) > 10)}"
        )
    return {member.name: member.name for member in members}


class _Members:
    """The members as a `trials.source.TrialSource`. A member's number is that of its folder."""

    def __init__(self, kind: EnsembleKind, job: Job, folders: ItemFolders, tally: Tally, work: dict[str, str]) -> None:
        self._kind, self._job, self._folders, self._tally, self._work = kind, job, folders, tally, work
        self._open = {int(item.name): item for item in tally.todo}
        self._trains = {member.name: member.train for member in kind.members}
        self._tries: collections.Counter[int] = collections.Counter()
        self.waiting = collections.deque(self._open)

    def begin(self, number: int, scratch: Path, slot: int, nodes: list[str]) -> TrialTraining | None:
        item, kind, folders = self._open[number], self._kind, self._job.folders
        subject = f"member {item.name} ({item.label})"
        self._tries[number] += 1
        out = self._folders.start(item, self._tries[number])
        work, *earlier = (each.work / self._work[item.name] for each in (folders.version, *folders.siblings))
        work.mkdir(exist_ok=True)
        train = kind.ready_to_run(self._trains[item.name].dump(), self._job)
        env = kind.environment(kind.lookup(out, item.values))
        return TrialTraining(number, subject, train, env, out, self._folders.out / item.name, work, tuple(earlier))

    def passes(self, training: TrialTraining, curve: list[float | None]) -> bool:
        return True

    def end(self, training: TrialTraining, failure: StepFailed | None) -> None:
        item, tally = self._open[training.number], self._tally
        if failure is None:
            _drop_earlier_checkpoints(training.out / "checkpoints")
            tally.keep(self._open.pop(training.number), training.out)
            return
        if training.subject not in str(failure):
            failure.with_message(f"{training.subject}: {failure}")
        log.warning("%s", str(failure).partition("\n")[0])
        if not tally.may_retry(item):
            tally.fail(self._open.pop(training.number), failure, others_wait=bool(self.waiting))
        if tally.halt:
            self.waiting.clear()

    def has_ended(self, number: int) -> bool:
        return number not in self._open

    def discard(self, training: TrialTraining) -> None:
        """Keeps the member's checkpoints, for more epochs or a repair."""

    def report(self, running: Sequence[str]) -> None:
        tally = self._tally
        parts = [f"{tally.done}/{tally.total} members", *[f"{len(tally.failed)} failed"] * bool(tally.failed)]
        parts += [f"{len(running)} running, the first: {running[0]}"] if running else []
        self._job.report(", ".join(parts), tally.done, tally.total)


def _drop_earlier_checkpoints(folder: Path) -> None:
    """Removes all but the last checkpoint, so that a repair, which leaves only that one, gives the same files."""
    files = sorted(folder.glob("*"))
    for file in files:
        if file.name.partition(".")[0] != files[-1].name.partition(".")[0]:
            file.unlink()


def _results(out: Path, items: Sequence[Item], failed: Sequence[Item]) -> dict[str, Any]:
    lacking = {item.name for item in failed}
    members: list[dict[str, Any]] = [
        {"name": item.name, "item": item.values, "results": read_record(out / item.name / "results.json") or {}}
        for item in sorted(items, key=lambda item: int(item.name))
        if item.name not in lacking
    ]
    more = {
        "failed": [{"name": item.name, "item": item.values} for item in items if item.name in lacking],
        "warnings": list(dict.fromkeys(text for one in members for text in one["results"].get("warnings", []))),
    }
    return {"members": members} | {key: entries for key, entries in more.items() if entries}
