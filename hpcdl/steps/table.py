"""Finds the class for each kind of step. Its module is imported only when a step of that kind is used."""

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
    "ensemble": "ensemble:EnsembleKind",
    "script": "script:ScriptKind",
    "predict": "train:PredictKind",
    "scale": "scale.step:ScaleKind",
    "search": "search.step:SearchKind",
    "command search": "search.command_step:CommandSearchKind",
}


def kind_for(resolved: Resolved, run: RunDir) -> Kind[Any]:
    has_items = resolved.kind == "run" and resolved.items is not None
    module, name = _KINDS["foreach" if has_items else resolved.kind].split(":")
    return getattr(importlib.import_module(f"hpcdl.steps.{module}"), name)(resolved, run)
