"""Which version of a step is wanted, whether its output exists, and otherwise why the step must run."""

import os
from pathlib import Path

from hpcdl.engine.integrity import Checker, accept_as_it_is, damaged_files, describe_damage
from hpcdl.engine.run import Run
from hpcdl.steps.repair import undo_repair
from hpcdl.store.hashes import UNKNOWN, FileHashes, hash_value
from hpcdl.store.records import Commit, Identity, Repair
from hpcdl.store.run_dir import lineage_of

_LOGIN_NODE_BYTES = 512 << 20
_SHOWN_CHANGES = 3


def hashes_for(run: Run, name: str) -> FileHashes:
    return FileHashes(run.dir.step(name).hashes, None if run.on_this_machine else _LOGIN_NODE_BYTES)


def choose_version(run: Run, name: str, identity: Identity) -> str | None:
    """The version for an identity, or None while some hashes are unknown.

    What `--force` and `--keep` change about that is noted in the step's `aliases`.
    """
    if UNKNOWN in identity.lineage.values() or UNKNOWN in identity.extent.values():
        return None
    state, step, lineage = run.states[name], run.dir.step(name), _own_lineage(identity)

    def plain_version() -> str:
        return f"{state.aliases.get(lineage, lineage)}-{hash_value(identity.extent)[:12]}"

    kept = (state.live and state.live.version) or state.worked
    if name in run.plan.keep and kept:
        state.aliases[lineage] = lineage_of(kept)
        if _counts(Identity.read(step.identity) or identity) == _counts(identity) and plain_version() != kept:
            state.aliases[plain_version()] = kept
    version = state.aliases.get(plain_version(), plain_version())
    commit = Commit.read(step.version(version).commit)
    if name in run.plan.force or (commit and commit.doubt and name not in run.plan.keep):
        state.aliases[lineage] = hash_value([lineage, run.plan.id])[:16]
        return plain_version()
    return version


def _counts(identity: Identity) -> dict[str, str]:
    """The extent without the items' own files."""
    return {key: value for key, value in identity.extent.items() if not key.startswith("the file ")}


def usable_commit(run: Run, name: str, version: str | None, hashes: FileHashes, checker: Checker) -> Commit | None:
    """The version's commit, if its output is undamaged. Damage is noted in the state, or accepted under `--keep`."""
    step, state = run.dir.step(name), run.states[name]
    own = step.version(version) if version else None
    if own and name in run.plan.keep and not own.commit.exists() and (repair := Repair.read(own.repair)):
        if checker == "preview":
            return repair.commit
        undo_repair(own, has_items="foreach" in run.workflow.steps[name].data)
    commit = Commit.read(own.commit) if own else None
    if commit is None:
        return None
    out, linked = step.committed_out(commit), linked_now(commit, hashes)
    if name in run.plan.keep and UNKNOWN not in linked.values() and out.is_dir():
        if checker != "preview" and (lost := accept_as_it_is(run, name, commit)):
            state.message = f"warning: kept, though its output {describe_damage(lost)}"
        state.damaged = []
        return commit.model_copy(update={"entries": len(os.listdir(out)), "linked": linked, "doubt": ""})
    state.damaged = damaged_files(run, name, commit, checker, state.damaged)
    return None if state.damaged or linked != commit.linked else commit


def linked_now(commit: Commit, hashes: FileHashes) -> dict[str, str]:
    """The present hashes of the files that the commit's inputs point to."""
    return {path: hashes.of(Path(path)) if os.path.isfile(path) else "" for path in commit.linked}


def _own_lineage(identity: Identity) -> str:
    return hash_value(identity.lineage | identity.unhidden)[:16]


def reason_to_run(run: Run, name: str, identity: Identity, version: str | None) -> str:
    state, before = run.states[name], Identity.read(run.dir.step(name).identity)
    if name in run.plan.force:
        return "forced"
    if before is None:
        return "first run"
    if changed := changes(before, identity):
        return changed
    if version is None:
        return "large inputs have new times; the job checks whether their content changed"
    if state.commit and state.commit.doubt and state.worked == state.commit.version:
        return f"{state.commit.doubt} while it last ran"
    if state.commit and state.commit.version == version:
        if state.damaged:
            return f"its output {describe_damage(state.damaged)}"
        return "a file that its inputs point to may have changed"
    last = state.attempts[-1].outcome if state.attempts else None
    return f"the last attempt ended with: {last.replace('_', ' ')}" if last else "not finished yet"


def changes(before: Identity, after: Identity) -> str:
    """What differs between two identities, in words. Empty if nothing is known to differ."""
    old, new = before.lineage | before.extent, after.lineage | after.extent
    new |= {key: text for key, text in after.unhidden.items() if old.get(key) == text}  # stored before it was hidden
    keys = [key for key in new | old if old.get(key) != new.get(key) and UNKNOWN not in (old.get(key), new.get(key))]
    if "the number of items" in keys:
        keys = [key for key in keys if key != "the set of items"]
    phrases = [
        _change(key, old.get(key), new.get(key), before.hides(key) or after.hides(key)) for key in keys[:_SHOWN_CHANGES]
    ]
    return "; ".join(phrases) + (f"; and {len(keys) - len(phrases)} more changes" if len(keys) > len(phrases) else "")


def _change(key: str, old: str | None, new: str | None, is_hidden: bool) -> str:
    is_hash = is_hidden or key.startswith(("the file ", "the output of ", "the set of "))
    if old is None:
        return f"{key} is new"
    if new is None:
        # A key that is set to its default is not stored, so it looks like one that was removed.
        return f"{key} is no longer {'used' if is_hash or len(old) > 40 else old}"
    return f"{key} changed" if is_hash or len(old + new) > 60 else f"{key} changed from {old} to {new}"
