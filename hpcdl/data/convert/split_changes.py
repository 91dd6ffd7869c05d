"""Finds samples that are in another split than in the round before. A model may then be validated on what it knows."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from hpcdl.data.convert import Conversion
from hpcdl.data.convert.inputs import Input, lasting_name
from hpcdl.data.convert.plan import Piece
from hpcdl.data.convert.recipe import digest
from hpcdl.store.atomic import read_record, write_record

Span = list[Any]
"""A split, the first of some samples of a file, the one after their last, and the key of any random draw from them."""


def compare_splits(pieces: Mapping[str, Sequence[Piece]], files: Sequence[Input], job: Conversion) -> list[str]:
    """Records the splits for the next round, and gives a warning if they differ from those of the last."""
    if job.splits_in is None:
        return []
    now: dict[str, list[Span]] = {}
    for file, span in _spans(pieces):
        spans = now.setdefault(lasting_name(files[file].name, job.aliases), [])
        if spans and (spans[-1][0], spans[-1][2], spans[-1][3]) == (span[0], span[1], span[3]):
            spans[-1][2] = span[2]
        else:
            spans.append(span)
    write_record(job.splits_in, {"files": now})
    if job.splits_before is None:
        return []
    if (record := read_record(job.splits_before)) is None:
        return ["the record of the last round's splits is lost, so samples may have moved between them"]
    moved = [name for name, spans in now.items() if _differ(record["files"].get(name, []), spans)]
    if not moved:
        return []
    return [
        f"samples of {moved[0]}{f' and {len(moved) - 1:,} more' * (len(moved) > 1)} are in another split than in the "
        "round before, so a model that goes on from that round may be validated on what it was trained on "
        "(split_by: file moves none while new files come last)"
    ]


def _spans(pieces: Mapping[str, Sequence[Piece]]) -> Iterator[tuple[int, Span]]:
    for split, some in pieces.items():
        for piece in (piece for piece in some if not piece.end):
            draw = piece.lottery and digest(piece.lottery.shares, piece.lottery.before, piece.lottery.total)
            yield piece.file, [split, piece.skipped + piece.samples.start, piece.skipped + piece.samples.stop, draw]


def _differ(before: Sequence[Span], now: Sequence[Span]) -> bool:
    return any(
        old_split != split and (draw is None or old_draw != draw)
        for old_split, old_start, old_stop, old_draw in before
        for split, start, stop, draw in now
        if old_start < stop and start < old_stop
    )
