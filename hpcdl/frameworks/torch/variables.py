"""A PyTorch training's variables by their names."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np

from hpcdl.frameworks.torch import backend
from hpcdl.frameworks.torch.backend import Module, Tensor
from hpcdl.frameworks.torch.optimizer import SETTINGS, Optimization
from hpcdl.train.group import Group
from hpcdl.train.learner import OPTIMIZER, WEIGHTS, Arrays, Variables


class TorchVariables(Variables):
    """Parameters and the buffers that steps write are `weights/NAME`, and the other saved buffers `other/NAME`."""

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

    def read(self, names: Iterable[str]) -> Arrays:
        names = list(names)
        state = [name for name in names if name.startswith(OPTIMIZER)]
        values = self._optimization.read(state) if state else {}
        return {name: values[name] if name in values else backend.as_array(self.tensor(name)) for name in names}

    def write(self, values: Mapping[str, np.ndarray]) -> None:
        self._optimization.write({name: value for name, value in values.items() if name.startswith(OPTIMIZER)})
        for name, value in values.items():
            if not name.startswith(OPTIMIZER):
                backend.assign(self.tensor(name), value)

    def tensor(self, name: str) -> Tensor:
        """A buffer is looked up each time, as a module may put a new tensor in its place."""
        return self._parameters[name] if name in self._parameters else self._module.get_buffer(self._buffers[name])
