"""A forward and a backward pass that are traced together and run apart, with other micro-batches in between."""

from collections.abc import Callable
from typing import Any

from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import Mode, Tensor, keras, tf

Backward = Callable[[dict[str, Tensor]], Any]


class Passes:
    """A compiled forward pass that returns a function for its backward pass.

    `forward` returns its results, a function that goes back from gradients, and tensors like those gradients. Only what
    the backward pass uses of the forward one is kept between the two.
    """

    def __init__(self, forward: Callable[..., tuple[Any, Backward, dict[str, Tensor]]], mode: Mode) -> None:
        self._forward, self._mode = forward, mode
        self._traces: list[tuple[Any, list[Tensor]]] = []
        """Each backward graph with what it captures: a variable's handle, a constant, or None for a kept tensor."""
        self.compiled = backend.compiled(self._trace, mode)

    def __call__(self, *arguments: Any) -> tuple[Any, Backward]:
        results, kept, number = self.compiled(*arguments)
        graph, fixed = self._traces[int(number)]

        def backward(gradients: dict[str, Tensor]) -> Any:
            remaining = iter(kept)
            captured = [next(remaining) if tensor is None else tensor for tensor in fixed]
            return graph._call_flat([*map(backend.as_tensor, keras.tree.flatten(gradients))], captured)

        return results, backward

    def _trace(self, *arguments: Any) -> tuple[Any, list[Tensor], int]:
        results, backward, like = self._forward(*arguments)
        function: Any = backend.compiled(backward, self._mode)
        graph = function.get_concrete_function(specs(like))
        outer = {id(inside): outside for outside, inside in tf.compat.v1.get_default_graph().captures}
        captured = [outer.get(id(tensor), tensor) for tensor in graph.captured_inputs]
        self._traces.append((graph, [None if tf.is_symbolic_tensor(tensor) else tensor for tensor in captured]))
        return results, [tensor for tensor in captured if tf.is_symbolic_tensor(tensor)], len(self._traces) - 1


def specs(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {key: tf.TensorSpec(tensor.shape, tensor.dtype) for key, tensor in tensors.items()}
