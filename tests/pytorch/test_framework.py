"""Which framework a model's code is taken for."""

import pytest

from hpcdl.spec.framework import framework_of
from hpcdl.spec.train import TrainSpec

BOTH = """
import keras
import torch.nn as nn
from parts import Net, dense

def for_torch(): return nn.Linear(1, 1)
def for_keras(): return keras.Sequential()
def imported_class(): return Net()
def imported_layer(): return dense()
def ported(): return keras.Sequential([copy(for_torch())])
def unknown(): return make()
alias = for_torch
"""
PARTS = """
from lightning import LightningModule as Base
class Net(Base): ...
def dense():
    from tensorflow import keras
    return keras.layers.Dense(1)
"""


@pytest.mark.parametrize(
    ("model", "keys", "framework"),
    [
        *((f"m.py:{name}", {}, "torch") for name in ("for_torch", "imported_class", "Net", "alias")),
        *((f"m.py:{name}", {}, "keras") for name in ("for_keras", "imported_layer", "ported", "unknown")),
        ("m.py:unknown", {"loss": "mse"}, "torch"),
        ("m.py:unknown", {"optimizer": "SGD"}, "torch"),
        ("m.py:ported", {"framework": "torch"}, "torch"),
        ("neuralop.models:FNO", {}, "torch"),
        ("keras.applications:ResNet50", {}, "keras"),
    ],
)
def test_the_framework_is_told_from_the_code_that_the_model_reaches(tmp_path, model, keys, framework):
    (tmp_path / "m.py").write_text(BOTH)
    (tmp_path / "parts.py").write_text(PARTS)
    assert framework_of(TrainSpec.model_validate({"data": "d", "model": model} | keys), tmp_path) == framework
