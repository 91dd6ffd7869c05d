"""Gathers pieces into shards of about the wanted size."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from hpcdl.data.convert import layout
from hpcdl.data.convert.plan import LARGEST_SHARD, SMALLEST_SHARD, Piece
from hpcdl.data.convert.shard import ShardDesign

_SHARDS_PER_DATASET = 32
_PIECES_PER_SHARD = 1024
# A shard must be readable alone, so it repeats the static fields and the rows that it has in common with the next.
# It is made so many times as large as those, and as HDF5's own records, that they add under a tenth.
_TIMES_REPEATED, _SMALLEST_SHARING, _LARGEST_SHARING = 24, 1 << 20, 8 << 30


@dataclass(frozen=True)
class ShardPacking:
    """The size limit of a shard in bytes, and the way to measure pieces against it."""

    most: int
    size: Callable[[Piece, Piece | None], int]
    """Gives the bytes that a piece adds to a shard, given the piece that comes before it there."""

    @classmethod
    def of(cls, design: ShardDesign, pieces: list[Piece], shard_size: int | None) -> "ShardPacking":
        whole_bytes, shared = design.layout.sample_bytes, design.shared

        def whole(piece: Piece, before: Piece | None = None) -> int:
            return len(piece.samples) * (whole_bytes + piece.ragged_bytes)

        if not shared or all(piece.end for piece in pieces):
            total = sum(whole(piece) for piece in pieces if not piece.end)
            return cls(shard_size or min(max(total // _SHARDS_PER_DATASET, SMALLEST_SHARD), LARGEST_SHARD), whole)
        sharing = {name for each in shared for name in each.rows}
        own = [layout.sample_bytes(*form) for name, form in design.forms.items() if name not in sharing]
        sample_bytes = max(1, sum(own) + sum(each.entry_bytes for each in shared if not each.static))

        def size(piece: Piece, before: Piece | None) -> int:
            repeats = {
                "": not before or before.number + len(before.samples) != piece.number,
                "file": not before or before.file != piece.file,
                "all": not before,
            }
            extra = sum(each.extra * each.entry_bytes for each in shared if repeats[each.static])
            return whole(piece) if piece.end else len(piece.samples) * (sample_bytes + piece.ragged_bytes) + extra

        repeated = sum(each.extra * each.entry_bytes for each in shared)
        total = sum(itertools.starmap(size, zip(pieces, [None, *pieces], strict=False)))
        usual = min(max(total // _SHARDS_PER_DATASET, _SMALLEST_SHARING), LARGEST_SHARD)
        most = shard_size or max(usual, min(_TIMES_REPEATED * repeated, _LARGEST_SHARING))
        if design.recipe.filters or design.ragged or any(piece.lottery for piece in pieces):
            # A worker holds such a shard's samples whole until it knows which are kept.
            most = min(most, repeated + max(shard_size or 0, 4 * LARGEST_SHARD) // whole_bytes * sample_bytes)
        return cls(most, size)

    def gather(self, pieces: list[Piece], finished: dict[str, list[list[str]]]) -> Iterator[list[Piece]]:
        """Yields runs of pieces that each fit a shard.

        A run that is already a shard is kept; `finished` has those by the key of their first piece.
        """
        keys, at = [piece.key for piece in pieces], 0

        def reusable(at: int) -> int:
            return max((len(run) for run in finished.get(keys[at], []) if keys[at : at + len(run)] == run), default=0)

        while at < len(pieces):
            end = at + reusable(at)
            if end == at:
                end, size = at + 1, self.size(pieces[at], None)
                while end < min(len(pieces), at + _PIECES_PER_SHARD) and not reusable(end):
                    if (size := size + self.size(pieces[end], pieces[end - 1])) > self.most:
                        break
                    end += 1
            yield pieces[at:end]
            at = end
