"""Which class serves a kind of step."""

import importlib
from typing import Any

from hpcdl.steps.kind import Kind
from hpcdl.store.records import Resolved
from hpcdl.store.run_dir import RunDir

_KINDS = {
    "run": "run:RunKind",
    "foreach": "foreach:ForeachKind",
    "convert": "convert:ConvertKind",
    "train": "train:TrainKind",
    "script": "script:ScriptKind",
    "predict": "train:PredictKind",
    "search": "search.step:SearchKind",
}


def kind_for(resolved: Resolved, run: RunDir) -> Kind[Any]:
    module, name = _KINDS[resolved.kind if resolved.items is None else "foreach"].split(":")
    return getattr(importlib.import_module(f"hpcdl.steps.{module}"), name)(resolved, run)
