"""Runs a trained PyTorch module."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.feed import Share
from hpcdl.data.ragged import Ragged
from hpcdl.errors import HpcdlError
from hpcdl.frameworks.torch import backend
from hpcdl.frameworks.torch.backend import Tensor, torch
from hpcdl.frameworks.torch.device import own_device
from hpcdl.frameworks.torch.lightning import Trainer, call_step, own_method, transferred
from hpcdl.frameworks.torch.losses import has_labels
from hpcdl.frameworks.torch.model import load_weights
from hpcdl.frameworks.torch.prepare import prepare_module
from hpcdl.frameworks.torch.wiring import ModuleWiring, describe_value, leaves, needs_gradients
from hpcdl.spec.base import is_installed
from hpcdl.spec.train import TrainSpec


class TorchPredictor:
    """The `Predictor` for a train step's model.pt."""

    def __init__(self, folder: Path, card: Mapping[str, Any], samples: Share) -> None:
        model = card["model"] if is_installed(card["model"]) else str(folder / card["model"])
        self._spec = spec = TrainSpec.model_validate(card["spec"] | {"model": model})
        self._device = own_device(spec.device)
        self.device, self.warnings = self._device.name, self._device.warnings
        self._shapes = shapes = {name: tuple(shape) for name, shape in card["shapes"].items()}
        trainer = Trainer(spec.epochs, 0)
        trainer.training, trainer.predicting = False, True
        self._module = module = prepare_module(spec, shapes, samples, self._device, trainer)
        load_weights(module, str(folder))
        module.eval()
        self._wiring, step = ModuleWiring(spec, module), own_method(module, "predict_step")
        self._step, self._batches = step and call_step(step), 0
        if not step:
            self._wiring.check_call(self._wiring.tensors(samples.arrays))
        self._with_gradients = needs_gradients(lambda: self._outputs(samples.arrays))
        with torch.set_grad_enabled(self._with_gradients):
            outputs = self._outputs(samples.arrays)
        self.targets = [self._target(key, field, outputs[(key,)], card) for key, field in self._wiring.targets.items()]
        if spec.compile:
            module.compile()

    def predict(self, arrays: Mapping[str, Any]) -> dict[tuple, np.ndarray]:
        with torch.set_grad_enabled(self._with_gradients):
            outputs = self._outputs(arrays)
        self._batches += 1
        return {path: backend.as_array(backend.widened(tensor)) for path, tensor in outputs.items()}

    def _outputs(self, arrays: Mapping[str, Any]) -> dict[tuple, Tensor]:
        """Runs the module.

        With targets, it gives each one's output by its key: the first tensor, if there are several.
        """
        wiring, rows = self._wiring, len(next(iter(arrays.values())))
        tensors = self._device.put(wiring.tensors(copy.deepcopy(dict(arrays))))()
        with self._device.autocast(self._spec.precision):
            batch = transferred(self._module, wiring.batch(tensors))
            result = self._step(batch, self._batches) if self._step else wiring.call_on(batch)
        parts = wiring.paired(result) if wiring.targets else {None: result}
        outputs: dict[tuple, Tensor] = {}
        joined = [each for each in arrays.values() if isinstance(each, Ragged) and self._spec.collate == "concat"]
        totals = [(len(each.values),) for each in joined]
        for key, part in parts.items():
            sizes = [(rows,), *totals]
            if wiring.targets:
                sizes = totals if totals and self._shapes[wiring.targets[key]][:1] == (None,) else [(rows,)]
            found = {path: tensor for path, tensor in leaves(part) if tensor.shape[:1] in sizes}
            if not found:
                raise HpcdlError(
                    f"{self._spec.model}: for {rows} samples it returned {describe_value(part)}, not a row for each"
                )
            outputs |= {(key,): next(iter(found.values()))} if wiring.targets else found
        return outputs

    def _target(self, key: Any, field: str, output: Tensor, card: Mapping[str, Any]) -> dict[str, Any]:
        """Describes a target for `targets`.

        A loss of the user's own is taken for a classifier's if the target is a whole number for a row of scores.
        """
        loss, shape = self._wiring.for_target(self._spec.loss, key, ":"), self._shapes[field]
        if shape[:1] == (None,):
            shape, output = shape[1:], output.flatten(0, 1) if self._spec.collate == "pad" else output
        truth = torch.empty(0, *shape)
        is_label = ":" in loss and np.dtype(card["dtypes"][field]).kind in "iu" and has_labels(output, truth)
        target = {"output": [key], "field": field, "weights": self._wiring.for_target(self._spec.weights, key)}
        if loss == "cross_entropy" or is_label:
            return target | {"classes": "argmax", "class_axis": 1, "logits": loss == "cross_entropy"}
        return target | {"classes": 0.0 if loss == "binary_cross_entropy" else None}
