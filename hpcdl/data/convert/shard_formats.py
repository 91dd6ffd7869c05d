"""Writes a shard as HDF5 or as TFRecords, and says where each field lies in it."""

import gzip
import itertools
import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import google_crc32c
import numpy as np

from hpcdl.data import buffers
from hpcdl.data.convert.placed_array import PlacedArray, ViewRun, Write
from hpcdl.data.convert.sharing import ShapeAndType
from hpcdl.data.hdf5_filters import load_filters
from hpcdl.data.manifest import Placement
from hpcdl.data.ragged import offsets_of, values_of
from hpcdl.errors import HpcdlError

_CHUNK_BYTES = 16 << 10
_STRETCH_BYTES = 1 << 20
_PREAMBLE = 12  # a TFRecord's length and the CRC of that
_LARGEST_MESSAGE = (2 << 30) - (1 << 20)

Blocks = Iterable[Mapping[str, Any]]
Written = tuple[dict[str, Placement], dict[str, np.ndarray]]
"""Where each field lies in a shard, and the tables for the shard's index file."""


@dataclass(frozen=True)
class ShardContent:
    """What one shard will hold."""

    forms: dict[str, ShapeAndType]
    samples: int
    compression: str
    shared: Sequence[PlacedArray] = ()
    """The arrays whose entries several samples share. Only HDF5 has them."""
    lengths: Mapping[str, np.ndarray] = field(default_factory=dict)
    """For each ragged field, the rows of each sample. Only HDF5 has them."""

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape of a field's array in the shard.

        That of a ragged one has the rows of all samples on its first axis.
        """
        shape = self.forms[name][0]
        return (int(self.lengths[name].sum()), *shape[1:]) if name in self.lengths else (self.samples, *shape)

    def size(self, name: str) -> int:
        shape, dtype = self.forms[name]
        return math.prod(shape) * dtype.itemsize

    @property
    def copied(self) -> list[str]:
        """The fields that are stored sample by sample."""
        return [name for name in self.forms if not any(name in each.array.rows for each in self.shared)]


def write_hdf5(file: BinaryIO, content: ShardContent, blocks: Blocks) -> Written:
    import h5py

    forms = {name: (content.shape(name), content.forms[name][1]) for name in content.copied}
    forms |= {each.array.name: ((each.entries, *each.array.shape), each.array.dtype) for each in content.shared}
    # Through the Python file, HDF5 takes no lock, and a full disk stays an OSError.
    with h5py.File(file, "w", alignment_threshold=4096, alignment_interval=4096) as shard:
        datasets = {
            name: shard.create_dataset(name, shape, dtype.newbyteorder("<"), **_storage(content, name, shape, dtype))
            for name, (shape, dtype) in forms.items()
        }
        datasets = {name: dataset for name, dataset in datasets.items() if len(dataset)}
        offsets = {name: _write_offsets(shard, name, lengths) for name, lengths in content.lengths.items()}
        for each in content.shared:
            for name, parts in each.views().items():
                _create_view(shard, name, parts)
        if content.compression == "none":
            places: dict[str, Placement] = {
                name: {"offset": dataset.id.get_offset(), "stride": dataset.nbytes // len(dataset)}
                for name, dataset in datasets.items()
            }
            tables: dict[str, np.ndarray] = {}
        else:
            places, tables = _compress(datasets, _writes(content, blocks))
    if content.compression == "none":
        for name, at, array in _writes(content, blocks):
            file.seek(places[name]["offset"] + at * places[name]["stride"])
            for stretch in _stretches(array, forms[name][1]):
                file.write(stretch.data)
    for each in content.shared:
        places |= each.placements(places.pop(each.array.name))
        tables[f"runs/{each.array.name}"] = each.runs
    for name, offset in offsets.items():
        places[name] = {**places.get(name, {}), "rows": content.shape(name)[0], "row_offsets": offset}
    return places, tables


def _write_offsets(shard: Any, name: str, lengths: np.ndarray) -> int:
    """Writes a ragged field's row offsets, and returns their place in the file.

    They are never compressed, so the loader can map them.
    """
    offsets = offsets_of(lengths).astype("<i8")
    return int(shard.create_dataset(f"@offsets/{name}", data=offsets).id.get_offset())


def _writes(content: ShardContent, blocks: Blocks) -> Iterator[Write]:
    done, written = 0, dict.fromkeys(content.copied, 0)
    for arrays in blocks:
        for name, at in written.items():
            if len(values := values_of(arrays[name])):
                yield name, at, values
                written[name] += len(values)
        for each in content.shared:
            yield from each.writes(done, arrays)
        done += len(next(iter(arrays.values())))
    for each in content.shared:
        yield from each.fills()


def _create_view(shard: Any, name: str, parts: list[ViewRun]) -> None:
    """Adds a virtual dataset, so that any HDF5 library reads a shared field as if each sample were stored."""
    from h5py import h5d, h5p, h5s

    sources = {source: shard[source] for source in dict.fromkeys(part.source for part in parts)}
    last = parts[-1]
    entry = sources[last.source].shape[1:]
    shape = (last.at + last.count, *([] if last.slot is None else [last.slot + 1]), *entry)
    properties = h5p.create(h5p.DATASET_CREATE)
    # h5py's own call records the time, and the same files must give the same bytes.
    properties.set_obj_track_times(False)
    for part in parts:
        slot = [] if part.slot is None else [part.slot]
        target, source = h5s.create_simple(shape), sources[part.source].id.get_space()
        target.select_hyperslab((part.at, *slot, *[0] * len(entry)), (part.count, *[1] * len(slot), *entry))
        source.select_hyperslab((part.first, *[0] * len(entry)), (part.count, *entry))
        properties.set_virtual(target, b".", part.source.encode(), source)
    h5d.create(shard.id, name.encode(), sources[last.source].id.get_type(), h5s.create_simple(shape), dcpl=properties)


def _stretches(array: np.ndarray, dtype: np.dtype) -> Iterator[np.ndarray]:
    """The array's bytes in C order, in pieces that fit the cache. That saves a pass when a strided tile is gathered."""
    step = _STRETCH_BYTES * len(array) // array.nbytes
    for start in range(0, len(array), step or 1):
        if step:
            yield np.ascontiguousarray(array[start : start + step], dtype.newbyteorder("<")).reshape(-1).view(np.uint8)
        else:
            yield from _stretches(array[start], dtype)


def _storage(content: ShardContent, name: str, shape: tuple[int, ...], dtype: np.dtype) -> dict[str, Any]:
    if not shape[0]:
        return {}
    if content.compression == "none":
        from h5py import h5d, h5p

        # HDF5 only sets the space aside; the samples are then written straight into it.
        properties = h5p.create(h5p.DATASET_CREATE)
        properties.set_alloc_time(h5d.ALLOC_TIME_EARLY)
        return {"dcpl": properties}
    if (size := math.prod(shape[1:]) * dtype.itemsize) > _LARGEST_MESSAGE:
        name = name.rpartition("/")[2]
        raise HpcdlError(f"field '{name}': a sample of 2 GiB or more cannot be compressed; cut it with 'tile'")
    chunks = (min(shape[0], max(1, _CHUNK_BYTES // size)), *shape[1:])
    if content.compression == "gzip":
        return {"chunks": chunks, "compression": "gzip", "compression_opts": 4, "shuffle": True}
    load_filters()
    from hdf5plugin import Blosc

    return {"chunks": chunks, **Blosc("zstd", clevel=1, shuffle=Blosc.BITSHUFFLE)}


def _compress(datasets: dict[str, Any], writes: Iterable[Write]) -> Written:
    for name, at, array in writes:
        gathered = buffers.empty(array.shape, array.dtype)
        gathered[...] = array
        datasets[name][at : at + len(array)] = gathered
    for dataset in datasets.values():
        dataset.flush()
    places: dict[str, Placement] = {name: {"chunk": dataset.chunks[0]} for name, dataset in datasets.items()}
    return places, {f"chunks/{name}": _chunk_table(dataset) for name, dataset in datasets.items()}


def _chunk_table(dataset: Any) -> np.ndarray:
    chunks: list[Any] = []
    dataset.id.chunk_iter(chunks.append)
    chunks.sort(key=lambda chunk: chunk.chunk_offset)
    return np.array([(chunk.byte_offset, chunk.size, chunk.filter_mask) for chunk in chunks], np.int64)


def write_tfrecord(file: BinaryIO, content: ShardContent, blocks: Blocks) -> Written:
    """Writes a shard of TFRecords.

    Each field is one bytes feature of a `tf.train.Example`, so all records have one size and the same framing bytes.
    """
    frame, offsets = _frame(content)
    size = sum(map(len, frame)) + sum(map(content.size, offsets)) + 4
    zipped = content.compression == "gzip"
    with gzip.GzipFile("", "wb", 4, file, mtime=0) if zipped else nullcontext(file) as output:
        for arrays in blocks:
            step = max(1, _STRETCH_BYTES // size)
            for start in range(0, len(next(iter(arrays.values()))), step):
                fields = [(arrays[name][start : start + step], dtype) for name, (_, dtype) in content.forms.items()]
                for data in _small_records(frame, fields) if step > 1 else _large_record(frame, fields):
                    output.write(data)
    return {} if zipped else {name: {"offset": offset, "stride": size} for name, offset in offsets.items()}, {}


def _small_records(frame: list[bytes], fields: list[tuple[np.ndarray, np.dtype]]) -> Iterator[bytes]:
    count, columns = len(fields[0][0]), []
    for before, (array, dtype) in zip(frame, fields, strict=True):
        columns.append(np.broadcast_to(np.frombuffer(before, np.uint8), (count, len(before))))
        columns.append(np.ascontiguousarray(array, dtype.newbyteorder("<")).reshape(count, -1).view(np.uint8))
    records = np.concatenate([*columns, np.empty((count, 4), np.uint8)], axis=1)
    records[:, -4:] = _masked([google_crc32c.value(record.tobytes()) for record in records[:, _PREAMBLE:-4]])
    yield records.tobytes()


def _large_record(frame: list[bytes], fields: list[tuple[np.ndarray, np.dtype]]) -> Iterator[bytes]:
    yield frame[0][:_PREAMBLE]
    crc = 0
    for before, values in zip([frame[0][_PREAMBLE:], *frame[1:]], fields, strict=True):
        for data in itertools.chain([before], map(np.ndarray.tobytes, _stretches(*values))):
            crc = google_crc32c.extend(crc, data)
            yield data
    yield _masked([crc]).tobytes()


def _frame(content: ShardContent) -> tuple[list[bytes], dict[str, int]]:
    """The bytes that go before each field in a record, and the field's offset in it."""
    frame = []
    for name in content.forms:
        size, key = content.size(name), name.encode()
        # From the inside out: BytesList.value, Feature.bytes_list, the map entry's value, Features.feature.
        before = _prefixed(2, _prefixed(1, _prefixed(1, b"", size), size), size)
        frame.append(_prefixed(1, _prefixed(1, key, 0) + before, size))
    features = sum(map(len, frame)) + sum(map(content.size, content.forms))
    if features > _LARGEST_MESSAGE:
        raise HpcdlError("a TFRecord cannot hold a sample of 2 GiB or more; cut it with 'tile', or use format: hdf5")
    example = _prefixed(1, b"", features)
    length = struct.pack("<Q", len(example) + features)
    frame[0] = length + _masked([google_crc32c.value(length)]).tobytes() + example + frame[0]
    offsets, position = {}, 0
    for name, before in zip(content.forms, frame, strict=True):
        offsets[name] = position + len(before)
        position = offsets[name] + content.size(name)
    return frame, offsets


def _prefixed(number: int, start: bytes, rest: int) -> bytes:
    """The beginning of a length-delimited protobuf field whose value is `start` and `rest` more bytes."""
    length, varint = len(start) + rest, bytearray()
    while length >= 0x80:
        varint.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([number << 3 | 2, *varint, length]) + start


def _masked(values: list[int]) -> np.ndarray:
    """Masks CRCs as TFRecords store them, and gives the four bytes of each."""
    crcs = np.array(values, np.uint32)
    masked = (crcs >> 15 | crcs << 17) + np.uint32(0xA282EAD8)
    return masked.astype("<u4").view(np.uint8).reshape(-1, 4)


SHARD_FORMATS = {"hdf5": (".h5", write_hdf5), "tfrecord": (".tfrecord", write_tfrecord)}
