import json
import math
import signal
import subprocess
import sys
from collections import deque
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from hpcdl.errors import HpcdlError
from hpcdl.train import checkpoint, plain
from hpcdl.train.checkpoint import Checkpoint, Position
from hpcdl.train.checkpoint_policy import daly_interval
from hpcdl.train.control import Progress
from hpcdl.train.saver import Saver

ARRAYS = {
    "weights/0": np.arange(6, dtype=np.float32).reshape(2, 3),
    "weights/1": np.array([1.5], ml_dtypes.bfloat16),
    "optimizer/0": np.array(7),
    "random": np.zeros((2, 0)),
}


def save(folder, epoch, step=0, **state):
    return checkpoint.write(folder, Checkpoint(Position(epoch, step), state, ARRAYS))


def assert_arrays(found):
    assert list(found) == list(ARRAYS)
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(found[name], array, strict=True)


def test_round_trip(tmp_path):
    found = checkpoint.read(save(tmp_path, 2, 3, note=[0.1, None]))
    assert (found.position, found.state) == ((2, 3), {"note": [0.1, None]})
    assert_arrays(found.arrays)


def test_a_checkpoint_of_format_1_still_opens():
    _, found = checkpoint.latest([Path(__file__).parent / "format1"], 5)
    assert (found.position, found.state) == ((2, 3), {"note": [0.1, None]})
    assert_arrays(found.arrays)


def test_the_furthest_that_is_not_past_the_end(tmp_path):
    own, other = tmp_path / "own", tmp_path / "other"
    save(own, 1, 5)
    wanted = save(other, 3)
    save(other, 3, 1)
    save(other, 4, only_for_epochs=9)
    folders = [own, other, tmp_path / "absent"]
    assert checkpoint.latest(folders, 3)[0] == wanted
    assert checkpoint.latest(folders, 5)[1].position == (3, 1)
    assert checkpoint.latest(folders, 9)[1].position == (4, 0)
    assert checkpoint.latest(folders, 1) is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, record: data.write_bytes(data.read_bytes()[:-1]),
        lambda data, record: data.write_bytes(b"\x01" + data.read_bytes()[1:]),
        lambda data, record: data.unlink(),
        lambda data, record: record.write_text(record.read_text()[:50]),
        lambda data, record: record.write_text(record.read_text().replace("0.25", "0.26")),
        lambda data, record: record.write_text("[]"),
    ],
)
def test_damage_falls_back_with_a_warning(tmp_path, caplog, damage):
    good, bad = save(tmp_path, 1), save(tmp_path, 2, best=0.25)
    damage(*checkpoint.files(bad))
    assert checkpoint.latest([tmp_path], 5)[0] == good
    assert f"{bad} is damaged" in caplog.text


def test_a_newer_format_is_refused_rather_than_skipped(tmp_path):
    path = save(tmp_path, 1)
    path.write_text(json.dumps({"format": 99}))
    with pytest.raises(HpcdlError, match="needs a newer hpcdl"):
        checkpoint.latest([tmp_path], 5)


@pytest.mark.parametrize(("stage", "survivor"), [("begin", 2), ("arrays", 2), ("record", 2), ("rotate", 3)])
def test_a_kill_at_each_stage_of_a_save(tmp_path, faults, stage, survivor):
    program = f"""
import pathlib
from hpcdl.train.saver import *
saver = Saver(pathlib.Path({str(tmp_path)!r}), 1, 86400.0, Progress(None, 1))
for epoch in range(1, 5):
    saver.save(Checkpoint(checkpoint.Position(epoch), {{}}, dict.fromkeys("ab", np.full(9999, epoch))), 0)
saver.wait()
"""
    faults.arm(f"checkpoint.{stage}", epoch=3)
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == -signal.SIGKILL
    assert faults.fired(f"checkpoint.{stage}")
    path, found = checkpoint.latest([tmp_path], 9)
    assert found.position.epoch == survivor and (found.arrays["b"] == survivor).all()
    kept = [path, save(tmp_path, 4)]
    checkpoint.rotate(tmp_path, kept)
    assert set(tmp_path.iterdir()) == {file for path in kept for file in checkpoint.files(path)}


def test_weights_that_are_nan_are_not_saved(tmp_path):
    saver = Saver(tmp_path, "auto", 86400.0, Progress(None, 1))
    saver.save(Checkpoint(Position(1), {}, ARRAYS), 0)
    saver.save(Checkpoint(Position(2), {}, {"weights/0": np.array([1, np.nan])}), 0)
    with pytest.raises(HpcdlError, match="turned NaN in epoch 2"):
        saver.wait()
    assert checkpoint.latest([tmp_path], 9)[1].position == (1, 0)


def test_daly_interval():
    assert daly_interval(60, 86400) == pytest.approx(3180, abs=1)
    assert daly_interval(60, 20) == 20


def test_attributes_keep_their_types():
    value = {1: [math.inf, (None, "a")], "b": {np.float32(0.1)}, (1, 2): deque([np.arange(2)], 3)}
    arrays = {}
    text = json.dumps(plain.encode(value, arrays), allow_nan=False)
    assert repr(plain.decode(json.loads(text), arrays)) == repr(value)
    with pytest.raises(plain.NotPlain):
        plain.encode([print], arrays)
