"""The steps of a staging, which all ranks take together."""

import bisect
import itertools
import os
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import xxhash

from hpcdl.data.manifest import format_size
from hpcdl.data.staging.copy import NodeCopy
from hpcdl.data.staging.listing import ListedFile, Listing, list_source, share_out
from hpcdl.data.staging.nodes import SHARED_OUT, DoesNotFit, Nodes
from hpcdl.errors import HpcdlError

_READ_BYTES, _READS_IN_A_ROUND, _DIGEST_BYTES = 8 << 20, 32, 8


def stage(nodes: Nodes, source: Path, destination: Path, capacity: int | None, whole: bool) -> str:
    started, listing = time.monotonic(), Listing([], [])
    with nodes.failing_together():
        if nodes.rank == 0:
            listing = list_source(source, lambda: nodes.set_deadline(f"listing {source}"))
    listing = nodes.broadcast_object(listing)
    size = listing.size
    nodes.set_deadline(f"checking {destination}", size, len(listing.files))
    with nodes.failing_together():
        copy = NodeCopy(source, destination, listing)
        disk = (socket.gethostname(), destination.stat().st_dev)
    sharers = nodes.all_gather(disk).count(disk)
    with nodes.failing_together():
        room = copy.room(sharers) if capacity is None else min(capacity, copy.room(sharers))
    room = min(nodes.all_gather(room))

    with nodes.failing_together():
        part, holder = (None, {}) if size <= room else _share_out(nodes, source, listing, room, whole)
        common = [file for file in listing.files if file.path not in holder]
        own = [file for file in listing.files if holder.get(file.path) == nodes.rank]
        needed = copy.prepare(common + own, part)
    lacking = nodes.all_reduce_or(bytes(file.path in needed for file in common))
    read = _broadcast_stream(nodes, _Stream(source, list(itertools.compress(common, lacking))), copy, needed)
    # Shares differ in size, so all ranks allow the time that the whole could take.
    nodes.set_deadline(f"copying from {source}", size if part else 0)
    with nodes.failing_together():
        read += _copy_alone(_Stream(source, [file for file in own if file.path in needed]), copy, needed)
        copy.finish()

    reads, copied = zip(*nodes.all_gather((read, len(needed))), strict=True)
    where = "1 node" if nodes.size == 1 else f"{nodes.size} nodes{SHARED_OUT if part else ''}"
    return (
        f"staged {format_size(size)} to {where} in {time.monotonic() - started:.1f} s: "
        f"read {sum(reads) + listing.manifest_size:,} of {size:,} bytes from the source, wrote {sum(copied):,} files"
    )


def _share_out(
    nodes: Nodes, source: Path, listing: Listing, room: int, whole: bool
) -> tuple[dict[str, Any], dict[str, int]]:
    """Assigns the shards to the nodes. Returns this node's record for the loader, and the node of each shard's path."""
    size = listing.size
    problem = f"{source} does not fit: it takes {format_size(size)}, and a node has room for {format_size(room)}"
    if whole or not listing.manifest or nodes.size == 1:
        raise DoesNotFit(problem)
    holders, holder, held = share_out(listing.manifest, nodes.size), {}, [0] * nodes.size
    for name, split in listing.manifest["splits"].items():
        for shard, node in zip(split["shards"], holders[name], strict=True):
            holder[shard["path"]] = node
            held[node] += shard["bytes"]
    if (largest := size - sum(held) + max(held)) > room:
        raise DoesNotFit(f"{problem}; even shared out over {nodes.size} nodes, a part takes {format_size(largest)}")
    return {"node": nodes.rank, "nodes": nodes.size, "holders": holders}, holder


class _Stream:
    """Files of the source, end to end."""

    def __init__(self, source: Path, files: list[ListedFile]) -> None:
        self.source, self.files = source, files
        self._starts = [0, *itertools.accumulate(file.size for file in files)]
        self.size = self._starts[-1]

    def read(self, start: int, buffer: memoryview) -> int:
        position, stop = start, min(start + len(buffer), self.size)
        while position < stop:
            number = bisect.bisect_right(self._starts, position) - 1
            entry, path = self.files[number], self.source / self.files[number].path
            with open(path, "rb", buffering=0) as file:
                file.seek(position - self._starts[number])
                count = file.readinto(buffer[position - start : min(stop, self._starts[number + 1]) - start])
                status = os.fstat(file.fileno())
            if entry.checksum and status.st_size != entry.size:
                raise HpcdlError(f"{path} is damaged: it has {status.st_size:,} bytes instead of {entry.size:,}")
            if not count or status.st_size != entry.size or entry.mtime_ns not in (None, status.st_mtime_ns):
                raise HpcdlError(f"{path} changed while it was being staged")
            position += count
        return position - start


def rounds_of_reads(size: int, nodes: int) -> Iterator[dict[int, range]]:
    """For each round, the nodes that read, each with its bytes of a stream of this size.

    Every node holds a whole round in memory. So with many nodes they take turns, and the reads stay large.
    """
    starts, readers = range(0, size, _READ_BYTES), min(nodes, _READS_IN_A_ROUND)
    for first in range(0, len(starts), readers):
        pieces = enumerate(starts[first : first + readers], first)
        yield {number % nodes: range(start, min(start + _READ_BYTES, size)) for number, start in pieces}


def _broadcast_stream(nodes: Nodes, stream: _Stream, copy: NodeCopy, needed: set[str]) -> int:
    """Broadcasts the stream to all nodes, and returns the bytes that this one has read.

    In each round some ranks send a piece to all the others, while the next round's pieces are being read.
    """
    largest = min(_READ_BYTES, stream.size) + _DIGEST_BYTES
    own, other = (memoryview(bytearray(largest)) for _ in range(2))
    arriving = [memoryview(bytearray(largest)) for _ in next(rounds_of_reads(stream.size, nodes.size), ())]

    def fetch(reads: dict[int, range], buffer: memoryview) -> int:
        """Reads this rank's piece of a round into the buffer, with its checksum behind it."""
        if not (piece := reads.get(nodes.rank)):
            return 0
        count = stream.read(piece.start, buffer[: len(piece)])
        buffer[count : count + _DIGEST_BYTES] = xxhash.xxh3_64_digest(buffer[:count])
        return count

    receiver, rounds = copy.receive(stream.files, needed), rounds_of_reads(stream.size, nodes.size)
    with ThreadPoolExecutor(1) as reader, closing(receiver):
        with nodes.failing_together():
            next(receiver)
            read = fetch(reads := next(rounds, {}), own)
        while reads:
            nodes.set_deadline(f"copying from {stream.source}", sum(map(len, reads.values())))
            ahead = reader.submit(fetch, following := next(rounds, {}), other)
            pieces = {
                rank: (own if rank == nodes.rank else buffer)[: len(piece) + _DIGEST_BYTES]
                for (rank, piece), buffer in zip(reads.items(), arriving, strict=False)
            }
            nodes.broadcast(pieces)
            with nodes.failing_together():
                for rank, piece in pieces.items():
                    data, digest = piece[:-_DIGEST_BYTES], piece[-_DIGEST_BYTES:]
                    if rank != nodes.rank and xxhash.xxh3_64_digest(data) != digest:
                        raise HpcdlError(f"data from node {rank + 1} was damaged on the network")
                    receiver.send(data)
                read += ahead.result()
            reads, own, other = following, other, own
    return read


def _copy_alone(stream: _Stream, copy: NodeCopy, needed: set[str]) -> int:
    buffer = memoryview(bytearray(min(_READ_BYTES, stream.size)))
    receiver = copy.receive(stream.files, needed)
    with closing(receiver):
        next(receiver)
        for start in range(0, stream.size, _READ_BYTES):
            receiver.send(buffer[: stream.read(start, buffer)])
    return stream.size
