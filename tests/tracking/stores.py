"""Reads what the trackers hold. Each gives, by the name of a run, a list of the runs that have it."""

import contextlib
import json
import sqlite3
import struct
from collections import defaultdict
from dataclasses import dataclass, field


@dataclass
class Held:
    state: str | None = None
    params: dict = field(default_factory=dict)
    points: dict = field(default_factory=lambda: defaultdict(list))
    """By metric: its steps and values, with any repetitions."""


def in_mlflow(project):
    runs = defaultdict(list)
    with contextlib.closing(sqlite3.connect(project.folder / "mlflow.db")) as store:
        for run, name, status in store.execute("select run_uuid, name, status from runs order by rowid").fetchall():
            held = Held(status, dict(store.execute("select key, value from params where run_uuid = ?", [run])))
            points = store.execute("select key, step, value from metrics where run_uuid = ? order by step", [run])
            for key, step, value in points:
                held.points[key].append((step, value))
            runs[name].append(held)
    return dict(runs)


def in_tensorboard(project):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow
    from tensorboard.plugins.hparams import metadata

    runs, root = defaultdict(list), project.dir / "tensorboard"
    for file in sorted(root.rglob("*tfevents*"), key=lambda file: file.stat().st_mtime_ns):
        held, reader = Held(), pywrap_tensorflow.PyRecordReader_New(str(file))  # it checks each record's checksums
        with contextlib.suppress(errors.OutOfRangeError):
            while True:
                reader.GetNext()
                event = Event.FromString(reader.record())
                for value in event.summary.value:
                    if value.tag == metadata.SESSION_START_INFO_TAG:
                        info = metadata.parse_session_start_info_plugin_data(value.metadata.plugin_data.content)
                        held.params = {key: getattr(one, one.WhichOneof("kind")) for key, one in info.hparams.items()}
                    else:
                        held.points[value.tag].append((event.step, value.simple_value))
        runs[str(file.parent.relative_to(root)).rpartition("-")[0]].append(held)
    return dict(runs)


def in_wandb(project):
    """The folders with one id are one run, as `wandb sync` would make them."""
    from wandb.proto.wandb_internal_pb2 import Record

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    by_id, runs = {}, defaultdict(list)
    for file in sorted(project.dir.glob("wandb/offline-run-*/*.wandb")):
        for record in map(Record.FromString, _log_records(file.read_bytes())):
            if record.HasField("run"):
                if record.run.run_id not in by_id:
                    runs[record.run.display_name].append(by_id.setdefault(record.run.run_id, Held()))
                held = by_id[record.run.run_id]
                held.params |= values(record.run.config.update)
            elif record.HasField("history"):
                row = values(record.history.item)
                for key in row.keys() - {"epoch"}:
                    held.points[key].append((row["epoch"], row[key]))
            elif record.HasField("summary"):
                summary = values(record.summary.update)
                held.state = summary.get("state", held.state)
                held.points |= {key: [(0, value)] for key, value in summary.items() if key.startswith("results/")}
    return dict(runs)


def _log_records(content):
    """LevelDB's log format, after W&B's own seven bytes."""
    start, block, data = 7, 32768, b""
    while start + 7 <= len(content):
        if block - start % block < 7:
            start += block - start % block
            continue
        _, length, kind = struct.unpack_from("<IHB", content, start)
        data += content[start + 7 : start + 7 + length]
        start += 7 + length
        if kind in (1, 4):  # a whole record, or its last part
            yield data
            data = b""
