"""The model's own optimizer, on a server's pieces of the weights."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from hpcdl.frameworks.torch import backend
from hpcdl.frameworks.torch.backend import Tensor, torch
from hpcdl.frameworks.torch.device import Device
from hpcdl.frameworks.torch.lightning import Trainer
from hpcdl.frameworks.torch.optimizer import SETTINGS, Optimization
from hpcdl.frameworks.torch.prepare import prepare_module
from hpcdl.spec.train import TrainSpec
from hpcdl.train.flat import joined
from hpcdl.train.inputs import epoch_samples, samples_for_server
from hpcdl.train.learner import WEIGHTS
from hpcdl.train.param_server.pushes import Span, WeightPiece
from hpcdl.train.param_server.rpc import Malformed
from hpcdl.train.rates import UpdateCount, momentum_groups


class TorchShardOptimizer:
    """The `ShardOptimizer` for a PyTorch module."""

    def __init__(self, spec: TrainSpec, groups: int) -> None:
        dataset, samples = samples_for_server(spec)
        count = UpdateCount(spec, epoch_samples(spec, dataset), groups)
        trainer = Trainer(spec.epochs, count.epochs.steps_before(spec.epochs))
        module = prepare_module(spec, dataset.shapes, samples, Device(), trainer)
        self._optimization = Optimization(spec, module, count, trainer)
        self._optimization.momentum_groups = momentum_groups(spec, groups)
        self._parameters = {f"{WEIGHTS}{name}": parameter for name, parameter in self._optimization.parameters.items()}
        self._shapes = {name: tuple(parameter.shape) for name, parameter in self._parameters.items()}
        self._may_overflow = spec.precision == "mixed_float16"
        self._spans: Sequence[Span] = ()
        self._pieces: dict[str, WeightPiece] = {}

    def take_on(self, spans: Sequence[Span]) -> None:
        """Shrinks each parameter to this server's piece of it. It keeps its place in the optimizer's groups."""
        pieces = {piece.name: piece for span in spans for piece in span.pieces}
        for name, piece in pieces.items():
            if name not in self._parameters or piece.stop > _size(self._parameters[name]):
                raise Malformed(f"the optimizer has no items {piece.start} to {piece.stop} of {name}")
        self._spans, self._pieces = spans, pieces
        for name, parameter in self._parameters.items():
            start, stop = (pieces[name].start, pieces[name].stop) if name in pieces else (0, 0)
            if stop - start < _size(parameter):
                parameter.data = parameter.data.reshape(-1)[start:stop].clone()

    def assign(self, values: Sequence[np.ndarray]) -> None:
        for name, value in self._by_name(values).items():
            backend.assign(self._parameters[name], value)

    def apply(self, gradients: Sequence[np.ndarray], unused: Collection[str]) -> list[np.ndarray]:
        for name, gradient in self._by_name(gradients).items():
            parameter = self._parameters[name]
            parameter.grad = None if name in unused else torch.empty_like(parameter)
            if parameter.grad is not None:
                backend.assign(parameter.grad, gradient)
        has_overflowed = self._may_overflow and not all(np.isfinite(gradient).all() for gradient in gradients)
        self._optimization.update(lambda: has_overflowed or self._optimization.optimizer.step())
        return [
            joined([backend.as_array(self._parameters[piece.name]) for piece in span.pieces], span.dtype)
            for span in self._spans
        ]

    def scalars_for_groups(self) -> dict[str, float]:
        return {}

    def state(self, *, only_settings: bool) -> dict[str, tuple[int, tuple[int, ...], np.ndarray]]:
        names = [] if only_settings else [name for name in self._optimization.tensors() if _owner(name) in self._pieces]
        state = {}
        for name, value in self._optimization.read([*names, SETTINGS] if self._pieces else []).items():
            is_cut = name != SETTINGS and value.shape == self._parameters[_owner(name)].shape
            start, shape = (
                (self._pieces[_owner(name)].start, self._shapes[_owner(name)]) if is_cut else (0, value.shape)
            )
            state[name] = start, shape, value
        return state

    def wanted(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, tuple[int, int]]:
        places = {}
        for name, shape in shapes.items():
            if name == SETTINGS:
                places[name] = 0, math.prod(shape)
            elif piece := self._pieces.get(_owner(name)):
                is_cut = tuple(shape) == self._shapes[piece.name] != self._parameters[piece.name].shape
                places[name] = (piece.start, piece.stop) if is_cut else (0, math.prod(shape))
        return places

    def load_state(self, pieces: Mapping[str, np.ndarray]) -> None:
        self._optimization.write(pieces)

    def _by_name(self, flats: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        values: dict[str, np.ndarray] = {}
        for span, flat in zip(self._spans, flats, strict=True):
            parts = np.split(flat, np.cumsum([piece.stop - piece.start for piece in span.pieces])[:-1])
            values |= {piece.name: part for piece, part in zip(span.pieces, parts, strict=True)}
        return values


def _size(parameter: Tensor) -> int:
    return parameter.numel() * (1 + parameter.is_complex())


def _owner(name: str) -> str:
    """The weight that one of the optimizer's tensors belongs to."""
    return WEIGHTS + name.split("/", 2)[-1]
