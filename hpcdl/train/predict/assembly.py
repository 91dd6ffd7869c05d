"""Copies a prediction's parts into its file, block by block and on several ranks. A later launch goes on with it."""

import math
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpcdl.data.ragged import offsets_of
from hpcdl.faults import fault_point
from hpcdl.store.atomic import link_or_copy, read_record, sync, write_record
from hpcdl.store.inventory import FileRecord, Inventory
from hpcdl.train.control import Stopped
from hpcdl.train.predict.layout import FileLayout, ReservedArrays
from hpcdl.train.predict.parts import PartReader
from hpcdl.train.predict.reporter import Reporter
from hpcdl.train.predict.stores import PredictionStore

_LEAST_BLOCK, _LARGEST_BLOCK, _BLOCKS = 1 << 16, 1 << 25, 8
"""A column is cut into `_BLOCKS` blocks, as far as their bytes stay within the two bounds."""


class _ArrayBlock(NamedTuple):
    """The part of one column that a rank copies at a time."""

    column: str
    rows: range
    """The rows in the file's array."""
    leads: range


class OutputAssembly:
    """The step's output as it grows in the work folder. The leader keeps the list of its files, and its state."""

    def __init__(self, work: Path, reporter: Reporter) -> None:
        self.folder, self._record, self._order = work / "out", work / "assembly.json", work / "out" / ".order.npy"
        self._reporter, self._group = reporter, reporter.group
        state = None
        if self._group.leads:
            self._inventory, state = Inventory(self.folder), read_record(self._record)
            state = None if not state or len(self._inventory.files) < state["files"] else state
        self._state: dict[str, Any] = self._group.broadcast(state if state and not self._inventory.damaged() else {})

    @property
    def is_finished(self) -> bool:
        return bool(self._state.get("finished"))

    def fill(
        self,
        store: PredictionStore,
        create: Callable[[], FileLayout],
        parts: PartReader,
        samples: int,
        steps: int | None,
    ) -> None:
        """Copies the parts into the store, on all ranks.

        `create` makes the `store` in `folder`, with its arrays reserved.
        """
        group, reporter = self._group, self._reporter
        layout = group.broadcast(self._layout(create) if group.leads else None)
        blocks, copier = list(_blocks(parts, layout, samples, steps or 1)), _Copier(parts, layout, store, bool(steps))
        writers = [rank for rank, node in enumerate(group.node_of_rank) if store.across_nodes or node == 0]
        for first in range(group.broadcast(self._state.get("blocks")), len(blocks), len(writers)):
            own = dict(zip(writers, blocks[first : first + len(writers)], strict=False)).get(group.rank)
            written = group.gather(_sizes(copier.copy(own)) if own else {})
            fault_point("predict.copied", block=first)
            done = min(first + len(writers), len(blocks))
            if group.leads:
                self._save({file: size for some in written for file, size in some.items()}, blocks=done)
            reporter.report(f"writing {store.path.name}, block {done:,} of {len(blocks):,}")
            if reporter.stopping and done < len(blocks):
                raise Stopped

    def finish(self, names: Iterable[str]) -> None:
        """Records the output as complete, with the further files that were added to `folder`.

        Only the leader calls it.
        """
        self._save(_sizes(self.folder / name for name in names), finished=True)

    def publish(self, out: Path) -> None:
        """Links the output into `out`, so that a kill before the step's commit loses nothing.

        Only the leader calls it.
        """
        self._reporter.progress.expect("saving")
        names = [name for name in self._inventory.files if name != self._order.name]
        for folder in {(out / name).parent for name in names}:
            folder.mkdir(parents=True, exist_ok=True)
        for name in names:
            link_or_copy(self.folder / name, out / name)

    def _layout(self, create: Callable[[], FileLayout]) -> FileLayout:
        if self._state:
            arrays = {name: ReservedArrays(*each) for name, each in self._state["arrays"].items()}
            return FileLayout(arrays, np.load(self._order) if self._order.name in self._inventory.files else None)
        self._reporter.progress.expect("saving")
        self._record.unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(exist_ok=True)
        self._inventory.replace({})
        layout = create()
        if layout.order is not None:
            np.save(self._order, layout.order)
        files = sorted(path for path in self.folder.rglob("*") if path.is_file())
        for file in files:
            sync(file)
        self._save(_sizes(files), arrays=layout.arrays, blocks=0)
        return layout

    def _save(self, sizes: dict[Path, int], **changes: Any) -> None:
        if sizes:
            self._inventory.add({str(file.relative_to(self.folder)): FileRecord(size) for file, size in sizes.items()})
            sync(self._inventory.path)
        self._state |= changes | {"files": len(self._inventory.files)}
        write_record(self._record, self._state)
        self._reporter.count_saved()


class _Copier:
    """Copies blocks from the parts to the store."""

    def __init__(self, parts: PartReader, layout: FileLayout, store: PredictionStore, has_leads: bool) -> None:
        self._parts, self._layout, self._store, self._has_leads = parts, layout, store, has_leads
        self._offsets = {
            name: offsets_of(column.lengths if layout.order is None else column.lengths[layout.order])
            for name, column in parts.columns.items()
            if column.lengths is not None
        }

    def copy(self, block: _ArrayBlock) -> list[Path]:
        """Copies one block, and returns the files that this adds to the store."""
        (column, rows, leads), order = block, self._layout.order
        start, stop, skipped = rows.start, rows.stop, 0
        if (offsets := self._offsets.get(column)) is not None:
            start, stop = int(np.searchsorted(offsets, start, "right")) - 1, int(np.searchsorted(offsets, stop))
            skipped = rows.start - offsets[start]
        samples = np.arange(start, stop) if order is None else order[start:stop]
        values = self._parts.read(column, samples, slice(leads.start, leads.stop))[skipped : skipped + len(rows)]
        names, lead = self._layout.arrays[column].names, leads.start if self._has_leads else None
        values = values.reshape(len(rows), len(leads), -1, len(names))
        return [f for at, name in enumerate(names) for f in self._store.write(name, rows.start, lead, values[..., at])]


def _sizes(files: Iterable[Path]) -> dict[Path, int]:
    return {file: file.stat().st_size for file in files}


def _blocks(parts: PartReader, layout: FileLayout, samples: int, leads: int) -> Iterator[_ArrayBlock]:
    """Cuts all columns into blocks, in a way that does not depend on the number of ranks.

    A block has all leads of its rows, or some leads of the fewest rows that must be written together.
    """
    for name, column in parts.columns.items():
        total = samples if column.lengths is None else int(column.lengths.sum())
        together = layout.arrays[name].chunk_rows
        if cell := column.dtype.itemsize * math.prod(column.shape):
            size = min(max(total * leads * cell // _BLOCKS, _LEAST_BLOCK), _LARGEST_BLOCK)
            rows, some = together * max(1, size // (together * leads * cell)), max(1, size // (together * cell))
            for start in range(0, total, rows):
                for lead in range(0, leads, some):
                    yield _ArrayBlock(name, range(total)[start : start + rows], range(leads)[lead : lead + some])
