"""The graph inside a Keras model, and what surrounds the calls of its layers."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hpcdl.frameworks.keras.backend import Tensor, Variable, keras, tf

Node = Any
"""One call in a functional model: `operation`, `input_tensors` and `outputs`."""


def get_mask(tensor: Tensor) -> Tensor:
    return keras.src.backend.common.masking.get_keras_mask(tensor)


def set_mask(tensor: Tensor, mask: Tensor) -> None:
    keras.src.backend.common.masking.set_keras_mask(tensor, mask)


def is_probability(output: Tensor) -> bool:
    """Whether a softmax or a sigmoid made this output, apart from changes of its shape or type."""
    while not hasattr(output, "_keras_logits"):  # the mark by which Keras's losses tell
        if not tf.is_symbolic_tensor(output):
            return False
        if output.op.type not in ("Identity", "Cast", "Reshape", "Squeeze", "ExpandDims", "Transpose"):
            return output.op.type in ("Softmax", "Sigmoid")
        output = output.op.inputs[0]
    return True


def functional_of(model: Any) -> Any:
    """The functional model whose graph is all that `model` does, or None."""
    functional = keras.src.models.functional.Functional
    if isinstance(model, functional) and type(model).call is functional.call:
        return model
    if isinstance(model, keras.Sequential) and type(model).call is keras.Sequential.call:
        return model._functional
    return None


def levels(functional: Any) -> list[list[Node]]:
    """A functional model's calls in the order in which Keras makes them. Those of one level are independent."""
    by_depth = functional._nodes_by_depth
    return [[n for n in by_depth[depth] if n.operation and not n.is_input] for depth in sorted(by_depth, reverse=True)]


def arguments(node: Node, values: Sequence[Any]) -> tuple[tuple, dict[str, Any]]:
    """A node's positional and keyword arguments, with `values` in the place of its input tensors."""
    args, kwargs = node.arguments.fill_in({id(t): value for t, value in zip(node.input_tensors, values, strict=True)})
    return args, dict(kwargs)


def constants(node: Node) -> list[Any]:
    return [value for value in node.arguments._flat_arguments if not isinstance(value, keras.KerasTensor)]


def takes_training(model: Any) -> bool:
    return model._call_has_training_arg


def input_structure(model: Any) -> Any:
    """A model's symbolic inputs, nested as it takes them, or None if it has none."""
    return getattr(model, "_inputs_struct", None)


def plain_settings(owner: Any) -> dict[str, bool | int | float]:
    """The public numbers and flags among the attributes of a layer or an optimizer."""
    return {
        name.removeprefix("_"): value
        for name, value in vars(owner).items()
        if isinstance(value, bool | int | float)
        and (name == "_trainable" or not name.startswith(("_", "stop_", "built")))
    }


def enter(model: Any, functional: Any, inputs: Any) -> list[Tensor]:
    """Does to the inputs what a call of `model` does before its first layer sees them."""
    masks = [get_mask(tensor) for tensor in keras.tree.flatten(inputs)]
    if model._convert_input_args:
        convert = functools.partial(model.dtype_policy.convert_input, autocast=model.autocast, dtype=model.input_dtype)
        inputs = keras.tree.map_structure(convert, inputs)
    tensors = functional._standardize_inputs(inputs)
    for tensor, mask in zip(tensors, masks, strict=True):
        if mask is not None:
            set_mask(tensor, mask)
    return tensors


def check_shapes(functional: Any, inputs: Any) -> None:
    keras.src.layers.input_spec.assert_input_compatibility(functional.input_spec, inputs, functional.name)


def outputs_like(functional: Any, tensors: Sequence[Any]) -> Any:
    return keras.tree.pack_sequence_as(functional._outputs_struct, tensors)


@contextmanager
def calling(training: bool | None) -> Iterator[Any]:
    """A block in which layers behave as if a model had called them. It gives the context that holds `training`."""
    state = keras.src.backend.common.global_state
    context = keras.src.layers.layer.CallContext(entry_layer=object())
    context.training = training
    state.set_global_attribute("current_call_ctx", context)
    try:
        yield context
    finally:
        state.set_global_attribute("current_call_ctx", None)


@functools.cache
def training_spreads() -> bool:
    """Whether `training=False`, given to one layer of a functional model, holds for the later ones too."""
    inputs = keras.Input((1,), name="probe")
    first, second = _TrainingFlagLayer(name="first"), _TrainingFlagLayer(name="second")
    keras.Model(inputs, second(first(inputs, training=False)), name="probes")(keras.ops.zeros((1, 1)), training=True)
    return second.saw is False


class _TrainingFlagLayer(keras.Layer):
    def call(self, x: Tensor, training: bool | None = None) -> Tensor:
        self.saw = training
        return x


def all_layers(model: Any) -> list[Any]:
    return model._flatten_layers()


def clear_losses(model: Any) -> None:
    model._clear_losses()


def added_losses(model: Any) -> list[Tensor]:
    """The losses of `add_loss` and activity regularizers since `clear_losses`, without the weights' regularizers."""
    return [loss for layer in all_layers(model) for loss in layer._get_own_losses()]


@contextmanager
def having_losses(model: Any, losses: Sequence[Tensor]) -> Iterator[None]:
    """A block in which `model.losses` are these."""
    clear_losses(model)
    vars(model)["_losses_override"] = list(losses)
    try:
        yield
    finally:
        vars(model)["_losses_override"] = []


def global_seed() -> Variable:
    """The state that `keras.random` uses when it is given no seed."""
    return keras.src.random.seed_generator.global_seed_generator().state
