"""Connects a Keras model's inputs and outputs with the fields of a dataset."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hpcdl.data.collate import collate
from hpcdl.data.feed import Share, by_step
from hpcdl.data.rollout import Backend, Rollout
from hpcdl.errors import HpcdlError, suggest
from hpcdl.frameworks.keras import backend, losses
from hpcdl.frameworks.keras.backend import keras
from hpcdl.frameworks.keras.internals.layers import input_structure
from hpcdl.frameworks.keras.replica import Batch, Data
from hpcdl.spec.collate import SUFFIXES
from hpcdl.spec.train import TrainSpec

_KERAS = Backend(keras.ops, lambda values, other: keras.ops.cast(values, other.dtype))


@dataclass(frozen=True)
class Wiring:
    """The names of fields, nested as the model takes or returns them. None stands where there is no field."""

    inputs: Any
    targets: Any = None
    weights: Any = None
    output_shapes: Mapping[tuple, tuple[int | None, ...]] = field(default_factory=dict)
    """The shape of one sample of each output, by its path."""
    masks: Any = None
    rollout: Rollout | None = None
    ragged: Collection[str] = ()
    """The targets that are padded."""

    def with_data(
        self, masks: Mapping[str, str], rollout: Rollout | None = None, ragged: Collection[str] = ()
    ) -> "Wiring":
        """This wiring with what depends on the dataset.

        `masks` are those of the targets with missing values, and `ragged` are the dataset's ragged fields.
        """
        ragged = [name for name in keras.tree.flatten(self.targets) if name in ragged]
        masks = {**{name: name + SUFFIXES["pad"] for name in ragged}, **masks}
        nested = keras.tree.map_structure(masks.get, self.targets) if masks else None
        return replace(self, masks=nested, rollout=rollout, ragged=ragged)

    def batch(self, share: Share) -> Batch:
        first, *later = by_step(padded(share).arrays)
        data = self._data(first, [{name: fill(name, step) for name in step} for step in later])
        return Batch(data, len(share.indices), share.total)

    def advance(self, data: Data, outputs: Any) -> Data:
        assert self.rollout
        by_path, truths = (dict(keras.tree.flatten_with_path(nest)) for nest in (outputs, data.y))
        fed = {}
        for path, name in keras.tree.flatten_with_path(self.targets):
            if name and name not in fed:
                output, shape = by_path.get(path), truths[path].shape
                self.rollout.check_output(name, getattr(output, "shape", None), shape)
                fed[name] = keras.ops.reshape(keras.ops.cast(output, keras.config.floatx()), shape)
        current = dict(zip(keras.tree.flatten(self.inputs), keras.tree.flatten(data.x), strict=True)) | data.steps[0]
        return self._data(self.rollout.advance(current, fed, data.steps[1], _KERAS), data.steps[2:])

    def _data(self, fields: Mapping[str, Any], later: Sequence[dict[str, Any]]) -> Data:
        x, y, weights, masks = (fill(names, fields) for names in (self.inputs, self.targets, self.weights, self.masks))
        if self.ragged:
            lengths = {name: np.full(len(fields[name]), fields[name].shape[1], np.float32) for name in self.ragged}
            masks = keras.tree.map_structure(_for_each_value, masks, y)
            return Data(x, y, weights, masks, lengths=keras.tree.map_structure(lengths.get, self.targets))
        if not (later and self.rollout):
            return Data(x, y, weights, masks)
        return Data(x, y, weights, masks, ({mask: fill(mask, fields) for mask in self.rollout.masks.values()}, *later))


def padded(share: Share) -> Share:
    """A share with its ragged fields padded to one of a few lengths, since each new shape is compiled."""
    return replace(share, arrays=collate(share.arrays, "pad", few_lengths=True))


def _for_each_value(mask: Any, target: Any) -> Any:
    """Broadcasts a mask of padding, which has one entry for each row, to its target's shape."""
    if mask is None or len(mask.shape) == len(target.shape):
        return mask
    return np.broadcast_to(np.expand_dims(mask, tuple(range(mask.ndim, target.ndim))), target.shape)


def fill(names: Any, arrays: Mapping[str, Any]) -> Any:
    """Replaces the names in a nested structure by their arrays, with floats in Keras's type."""
    if isinstance(names, str):
        array = arrays[names]
        is_float = isinstance(array, np.ndarray) and array.dtype.kind == "f"
        return array.astype(keras.config.floatx(), copy=False) if is_float else array
    if isinstance(names, dict):
        return {key: fill(name, arrays) for key, name in names.items()}
    return None if names is None else type(names)(fill(name, arrays) for name in names)


def wire(model: Any, spec: TrainSpec, samples: Share, call: Callable[[Any, Any, Share], Any] | None = None) -> Wiring:
    """Matches the step's fields to the model's inputs and outputs.

    It also builds a model that waits for its first call. `call` is used in place of `first_call`.
    """
    if spec.inputs is None:
        raise HpcdlError("inputs: a Keras model needs this key")
    expected = input_structure(model)
    names = [tensor.name for tensor in keras.tree.flatten(expected)] if expected is not None else []
    inputs = spec.inputs if expected is None else _arrange("inputs", spec.inputs, expected, names)
    if isinstance(model, keras.Sequential) and not isinstance(inputs, str) and len(inputs) == 1:
        inputs = keras.tree.flatten(inputs)[0]
    outputs = (call or first_call)(model, inputs, samples)
    names = list(getattr(model, "output_names", None) or [])
    targets = None if spec.targets is None else _arrange("targets", spec.targets, outputs, names)
    shared = spec.weights is None or isinstance(spec.weights, str)
    weights = spec.weights if shared else _arrange("weights", spec.weights, outputs, names)
    listed = keras.tree.flatten_with_path(outputs)
    return Wiring(inputs, targets, weights, {path: tuple(o.shape[1:]) for path, o in listed if hasattr(o, "shape")})


def misfits(model: Any, wiring: Wiring, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Warnings about outputs that Keras broadcasts against their targets. A loss must have been computed."""
    targets, found = dict(keras.tree.flatten_with_path(wiring.targets)), []
    for path in losses.item_by_item(model):
        name, given = targets.get(path), wiring.output_shapes.get(path)
        if not name or given is None or None in given:
            continue
        wanted = tuple(given[0] if size is None and given else size for size in shapes[name])
        if wanted not in (given, (*given, 1)) and given != (*wanted, 1):  # Keras itself adds or drops a last axis of 1
            found.append(
                f"the model gives the shape {given} for a sample, but its target '{name}' has {wanted}. The loss "
                "repeats the smaller to fit the larger, which is seldom meant; check the model's last layer"
            )
    return found


def describe_targets(model: Any, wiring: Wiring) -> list[dict[str, Any]]:
    """The `targets` of model.json, as `Predictor.targets` lists them. A loss must have been computed."""
    rules, logits, axes = losses.class_rules(model), losses.logit_outputs(model), losses.class_axes(model)
    targets = []
    for path, name in keras.tree.flatten_with_path(wiring.targets):
        target = {"output": path, "field": name, "classes": rules.get(path), "logits": path in logits}
        last = len(wiring.output_shapes.get(path, ()))
        if rules.get(path) == "argmax" and (axis := axes[path] % (last + 1)) != last:
            target["class_axis"] = axis
        targets += [target] if name else []
    return targets


def first_call(model: Any, inputs: Any, samples: Share) -> Any:
    """Calls the model on the samples, and leaves its variables as they were."""
    samples = padded(samples)
    x = fill(inputs, samples.arrays)
    before = [(variable, backend.snapshot(variable)) for variable in model.variables]
    with explaining_shapes(inputs, samples):
        outputs = model(keras.tree.map_structure(keras.ops.convert_to_tensor, x))
    for variable, value in before:
        variable.assign(value)
    return outputs


@contextmanager
def explaining_shapes(inputs: Any, samples: Share) -> Iterator[None]:
    """A block in which Keras's complaint about the shape of an input names these fields."""
    try:
        yield
    except ValueError as error:
        if not any(word in str(error) for word in ("incompatible with the layer", "Invalid input shape")):
            raise
        shapes = ", ".join(f"'{name}' {samples.arrays[name].shape[1:]}" for name in keras.tree.flatten(inputs))
        raise HpcdlError(f"inputs: the model does not take samples of {shapes}. {error}") from None


def _arrange(key: str, fields: Any, structure: Any, names: list[str]) -> Any:
    """Nests the fields like the model's inputs or outputs, and refuses unknown names.

    Keras matches by position where names do not fit, so a misspelt name would silently swap two fields.
    """
    kind = "inputs" if key == "inputs" else "outputs"
    slots = list(structure) if isinstance(structure, dict) else names
    count = len(structure) if keras.tree.is_nested(structure) else 1
    fields = [fields] if isinstance(fields, str) else fields
    if isinstance(fields, list) and isinstance(structure, dict) and count > 1:
        if not set(fields) <= set(slots):
            raise HpcdlError(f"{key}: the model's {kind} have names, so map them to fields: {', '.join(slots)}")
        fields = {name: name for name in fields}
    if isinstance(fields, dict):
        for name in fields:
            if name not in slots:
                raise HpcdlError(f"{key}: '{name}' is not among the model's {kind}{suggest(name, slots)}")
        if key == "inputs" and (missing := [name for name in slots if name not in fields]):
            raise HpcdlError(f"inputs: no field is given for the model's input '{missing[0]}'")
        fields = [fields.get(name) for name in slots]
    if len(fields) != count:
        raise HpcdlError(f"{key}: the model has {count} {kind}, but the step gives {len(fields)}")
    if isinstance(structure, dict):
        return dict(zip(slots, fields, strict=True))
    return (tuple if isinstance(structure, tuple) else list)(fields) if keras.tree.is_nested(structure) else fields[0]
