"""TensorBoard as a tracker. Each run has one event file, which itself says what has been sent."""

import os
import struct
from collections.abc import Iterator

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from hpcdl.faults import fault_point
from hpcdl.spec.scalars import as_text
from hpcdl.tracking.tracker import MetricsRow, TrackedRun, TrackedState, TrackerSetup

_HEADER, _FOOTER = struct.Struct("<QI"), 4
"""A record's header holds its length and a checksum, and its footer another checksum."""


class TensorBoardTracker:
    def __init__(self, setup: TrackerSetup) -> None:
        self._setup = setup

    def send(self, run: TrackedRun) -> int:
        name = f"{run.name}-{run.key[:8]}"
        path = self._setup.folder / name / "events.out.tfevents.hpcdl"
        path.parent.mkdir(parents=True, exist_ok=True)
        records = list(_whole_records(path.read_bytes())) if path.exists() else []
        written = [Event.FromString(data) for data, _ in records]
        held = {(value.tag, event.step) for event in written for value in event.summary.value}
        params = {key: value if isinstance(value, int | float) else as_text(value) for key, value in run.params.items()}
        opening = [
            Event(wall_time=run.started, file_version="brain.Event:2"),
            Event(wall_time=run.started, summary=hparams_pb(params, name, run.started)),
        ]
        results = MetricsRow("", 0, run.started, {f"results/{key}": value for key, value in run.results.items()})
        scalars = [event for row in (*run.rows, results) if (event := _event(row, held)).summary.value]
        with path.open("ab") as file:
            file.truncate(records[-1][1] if records else 0)
            writer = RecordWriter(file)
            for event in (*opening[len(written) :], *scalars):
                self._setup.progressed()
                writer.write(event.SerializeToString())
            file.flush()
            fault_point("track.sent", tracker="tensorboard")
            os.fsync(file.fileno())
        return sum(len(event.summary.value) for event in scalars)

    def end(self, key: str, state: TrackedState) -> None:
        """Does nothing, as TensorBoard's runs have no state."""


def _event(row: MetricsRow, held: set[tuple[str, int]]) -> Event:
    new = [
        Summary.Value(tag=tag, simple_value=value) for tag, value in row.values.items() if (tag, row.step) not in held
    ]
    return Event(wall_time=row.time, step=row.step, summary=Summary(value=new))


def _whole_records(content: bytes) -> Iterator[tuple[bytes, int]]:
    """The data of each complete record in an event file, and its end. A kill may have cut the last one short."""
    start = 0
    while start + _HEADER.size <= len(content):
        data_start = start + _HEADER.size
        data_end = data_start + _HEADER.unpack_from(content, start)[0]
        if data_end == data_start or (start := data_end + _FOOTER) > len(content):
            return
        yield content[data_start:data_end], start
