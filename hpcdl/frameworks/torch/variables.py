"""A PyTorch training's variables by their names."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from hpcdl.frameworks.torch import backend, dtensors
from hpcdl.frameworks.torch.backend import Module, Tensor
from hpcdl.frameworks.torch.optimizer import SETTINGS, Optimization
from hpcdl.train.checkpoint_arrays import OwnRows
from hpcdl.train.group import Group
from hpcdl.train.learner import OPTIMIZER, WEIGHTS, Variables


class TorchVariables(Variables):
    """The `Variables` of a `TorchLearner`.

    Parameters and the buffers that steps write are `weights/NAME`, and the other saved buffers `other/NAME`.
    """

    def __init__(self, module: Module, optimization: Optimization, written: Collection[str], group: Group) -> None:
        self._module, self._optimization, self.group = module, optimization, group
        saved = module.state_dict()
        self._parameters = {f"{WEIGHTS}{name}": parameter for name, parameter in module.named_parameters()}
        self._buffers = {
            f"{WEIGHTS if name in written else 'other/'}{name}": name
            for name, buffer in module.named_buffers()
            if name in written or (name in saved and not buffer.is_sparse)
        }
        self.finite = {name for name, parameter in self._parameters.items() if parameter.requires_grad}

    def model_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(self.tensor(name).shape) for name in (*self._parameters, *self._buffers)}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        state = {name: tuple(tensor.shape) for name, tensor in self._optimization.tensors().items()}
        return self.model_shapes() | state | {SETTINGS: self.read([SETTINGS])[SETTINGS].shape}

    def is_sharded(self, name: str, shape: tuple[int, ...]) -> bool:
        weight = f"{WEIGHTS}{name.split('/', 2)[-1]}" if name.startswith(OPTIMIZER) else name
        parameter = self._parameters.get(weight) if name != SETTINGS else None
        return parameter is not None and dtensors.is_sharded(parameter) and shape == parameter.shape

    def read(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: v.kept() if isinstance(v, OwnRows) else v for name, v in self.for_checkpoint(names).items()}

    def for_checkpoint(self, names: Iterable[str]) -> dict[str, Any]:
        """Like `read`, but the rows of sharded variables are only read when they are written, one at a time."""
        names = list(names)
        state = [name for name in names if name.startswith(OPTIMIZER)]
        values = self._optimization.read(state) if state else {}
        return {name: values[name] if name in values else self._stored(name) for name in names}

    def write(self, values: Mapping[str, Any]) -> None:
        self._optimization.write({name: value for name, value in values.items() if name.startswith(OPTIMIZER)})
        for name, value in values.items():
            if not name.startswith(OPTIMIZER):
                backend.assign(dtensors.local(self.tensor(name)), np.asarray(value))

    def restore(self, stored: Mapping[str, Any]) -> None:
        """Restores a checkpoint. Each rank reads its rows of the sharded variables, and the leader reads the others."""
        group = self.group
        rows = {n: OwnRows.of(a, group.rank, group.size) for n, a in stored.items() if self.is_sharded(n, a.shape)}
        shared = {name: np.asarray(array) for name, array in stored.items() if group.leads and name not in rows}
        for name, shape, dtype in group.broadcast([(name, a.shape, a.dtype) for name, a in shared.items()]):
            group.broadcast_in_place(shared.setdefault(name, np.empty(shape, dtype)))
        self.write(shared | rows)

    def tensor(self, name: str) -> Tensor:
        """A parameter or a buffer. A buffer is looked up each time, as a module may put a new tensor in its place."""
        return self._parameters[name] if name in self._parameters else self._module.get_buffer(self._buffers[name])

    def _stored(self, name: str) -> Any:
        return dtensors.as_stored(tensor := self.tensor(name), tensor)
