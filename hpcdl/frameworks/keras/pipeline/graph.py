"""A model as one list of calls, with its nested models opened, which can be cut between any two of them."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import Tensor, Variable, keras
from hpcdl.frameworks.keras.internals import layers
from hpcdl.frameworks.keras.internals.layers import Node

Training = bool | Literal["phase"] | None
"""What a call is told of `training`: a fixed value, that of the pass, or nothing."""


@dataclass
class Call:
    """One call of a layer or an operation."""

    name: str
    inputs: list[int]
    outputs: list[int]
    """The numbers of its output tensors, as `inputs` has those of its inputs."""
    node: Node = None
    """Keras's node, or None where nothing happens but a change of `training`."""
    opens: Any = None
    """A nested model whose layers are the next calls. This call then only prepares its inputs."""
    training: Training = None
    variables: list[Variable] = field(default_factory=list)

    @property
    def operation(self) -> Any:
        return None if self.opens is not None or self.node is None else self.node.operation

    def run(self, values: Sequence[Tensor], context: Any, phase: bool) -> list[Tensor]:
        training = phase if self.training == "phase" else self.training
        if self.operation is None and training is not None:
            context.training = training
        if self.node is None:
            return []
        args, kwargs = layers.arguments(self.node, values)
        if self.opens is not None:
            return layers.enter(self.opens, layers.functional_of(self.opens), args[0])
        return keras.tree.flatten(
            self.operation(*args, **kwargs | ({} if training is None else {"training": training}))
        )


class Graph:
    """The calls of a model and the tensors between them. A cut is the number of the call with which a stage begins."""

    def __init__(self, model: Any, functional: Any, following: frozenset[int] = frozenset()) -> None:
        """`following` are the ids of the nodes that a subclassed model passes its own `training` to."""
        self.model, self.functional, self._following = model, functional, following
        self._numbers = itertools.count()
        self._unsendable: set[int] = set()
        self.inputs = self._new(functional.inputs)
        self.calls, self.outputs = self._open(functional, self.inputs, "", "phase")
        seen: Counter[str] = Counter()
        for call in self.calls:
            seen[call.name] += 1
            call.name += f"#{seen[call.name]}" if seen[call.name] > 1 else ""

        self.made = dict.fromkeys(self.inputs, -1) | {t: n for n, call in enumerate(self.calls) for t in call.outputs}
        self.last_use = {t: n for n, call in enumerate(self.calls) for t in call.inputs}
        self.last_use |= dict.fromkeys(self.outputs, len(self.calls))
        self.weights = list(model.weights)
        self._trainable = {id(weight) for weight in model.trainable_weights}
        self.uses: dict[int, list[int]] = {}
        """The calls that use each variable, by its id."""
        self.learning: set[int] = set()
        """The tensors that depend on a trainable weight. No other needs a gradient."""
        for number, call in enumerate(self.calls):
            for variable in call.variables:
                self.uses.setdefault(id(variable), []).append(number)
            if any(map(self.is_trainable, call.variables)) or not self.learning.isdisjoint(call.inputs):
                self.learning.update(call.outputs)

    def is_trainable(self, variable: Variable) -> bool:
        return id(variable) in self._trainable

    def span(self, weight: Variable) -> tuple[int, int]:
        """The first and the last call that use a weight.

        One of no layer can only serve the loss, and gets the last call.
        """
        uses = self.uses.get(id(weight), [len(self.calls) - 1])
        return uses[0], uses[-1]

    def crossing(self, cut: int) -> list[int]:
        return [tensor for tensor, last in self.last_use.items() if self.made[tensor] < cut <= last]

    def obstacles(self) -> dict[int, str]:
        """The places where no stage can begin, each with the reason."""
        found = {0: "it is the first layer"}
        for number, call in enumerate(self.calls):
            if number and (call.node is None or self.calls[number - 1].opens is not None):
                found[number] = "it is the first layer of a nested model, so name that model"
        for tensor in self._unsendable & self.last_use.keys():
            places = range(self.made[tensor] + 1, self.last_use[tensor] + 1)
            found |= dict.fromkeys(places, "a sparse, ragged or text tensor would have to be sent there")
        weights = {id(weight) for weight in self.weights}
        for number, call in enumerate(self.calls):
            frozen = not getattr(call.operation, "trainable", True)
            for variable in call.variables:
                last = self.uses[id(variable)][-1]
                if last > number and not variable.trainable and not (frozen and id(variable) in weights):
                    reason = f"'{call.name}' is used before and after it, and changes its {variable.name} in each call"
                    found |= dict.fromkeys(range(number + 1, last + 1), reason)
        return found

    def _new(self, tensors: Sequence[Any]) -> list[int]:
        numbers = [next(self._numbers) for _ in tensors]
        for number, tensor in zip(numbers, tensors, strict=True):
            if tensor.sparse or getattr(tensor, "ragged", False) or tensor.dtype == "string":
                self._unsendable.add(number)
        return numbers

    def _open(self, functional: Any, inputs: list[int], path: str, around: Training) -> tuple[list[Call], list[int]]:
        known = {id(tensor): number for tensor, number in zip(functional.inputs, inputs, strict=True)}
        calls: list[Call] = []
        for level in layers.levels(functional):
            by_operation: dict[int, list[list[Call]]] = {}
            for node in level:
                own, outputs = self._calls(node, [known[id(tensor)] for tensor in node.input_tensors], path, around)
                known |= {id(tensor): number for tensor, number in zip(node.outputs, outputs, strict=True)}
                by_operation.setdefault(id(node.operation), []).append(own)
            # The calls of a shared model go side by side, so that a cut inside it parts no layer from itself.
            for runs in by_operation.values():
                calls += _side_by_side(runs)
        return calls, [known[id(tensor)] for tensor in functional.outputs]

    def _calls(self, node: Node, inputs: list[int], path: str, around: Training) -> tuple[list[Call], list[int]]:
        operation, name = node.operation, path + node.operation.name
        args, kwargs = layers.arguments(node, node.input_tensors)
        training: Training = "phase" if id(node) in self._following else None
        inner = layers.functional_of(operation)
        if inner is None or operation.activity_regularizer or len(args) != 1 or kwargs.keys() - {"training"}:
            variables = [*getattr(operation, "variables", ()), *getattr(operation, "metrics_variables", ())]
            variables += [value for value in layers.constants(node) if isinstance(value, keras.Variable)]
            call = Call(name, inputs, self._new(node.outputs), node, None, training, variables)
            return [call], call.outputs
        training = training or kwargs.get("training")
        entry = Call(name, inputs, self._new(inner.inputs), node, operation, training)
        calls, outputs = self._open(inner, entry.outputs, f"{name}/", around if training is None else training)
        leaving = [] if training is None or layers.training_spreads() else [Call(f"{name}/", [], [], training=around)]
        return [entry, *calls, *leaving], outputs

    def enter(self, x: Any) -> list[Tensor]:
        """The values of `inputs` for a batch."""
        return layers.enter(self.model, self.functional, keras.tree.map_structure(backend.as_tensor, x))

    def arranged(self, outputs: Sequence[Any]) -> Any:
        """The values of `outputs`, as a call of the model returns them."""
        nested = layers.outputs_like(self.functional, outputs)
        is_traced = layers.functional_of(self.model) is None
        return nested[0] if isinstance(nested, list | tuple) and len(nested) == 1 and not is_traced else nested


def _side_by_side(runs: list[list[Call]]) -> Iterator[Call]:
    if len({run[0].training for run in runs}) > 1:
        return itertools.chain(*runs)
    return itertools.chain(*zip(*runs, strict=True))
