"""Turns a dataset's fields into a module's arguments, and pairs what it returns with the targets."""

import inspect
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from hpcdl.data.collate import collate
from hpcdl.errors import HpcdlError, suggest
from hpcdl.frameworks.torch.backend import Module, Tensor, as_tensor, torch
from hpcdl.spec.train import TrainSpec, field_names

Tensors = Mapping[str, Tensor]


class ModuleWiring:
    """How the step's `inputs`, `targets` and `weights` reach one module."""

    def __init__(self, spec: TrainSpec, module: Module, masks: Iterable[str] = ()) -> None:
        self._spec, self._module = spec, module
        floats = (p.dtype for p in module.parameters() if p.is_floating_point() or p.is_complex())
        self._dtype = next(floats, torch.get_default_dtype()).to_real()
        # A loss is worked out in 32 bits, so the fields that only it sees are not rounded to a model's 16.
        self._for_loss = {*field_names(spec.targets), *field_names(spec.weights), *masks} - set(
            field_names(spec.inputs)
        )
        names = field_names(spec.targets)
        self.targets: dict[Any, str] = spec.targets if isinstance(spec.targets, dict) else dict(enumerate(names))
        """Each target's field, by the key or index of its output."""

    def tensors(self, arrays: Mapping[str, Any]) -> dict[str, Tensor]:
        """Collates arrays into tensors. Floats get the model's type, and integers wider than a byte become int64."""
        tensors = {}
        for name, array in collate(arrays, self._spec.collate).items():
            if array.dtype.kind in "iu" and array.dtype != np.uint8:
                array = array.astype(np.int64, copy=False)
            tensor, wide = as_tensor(array), torch.promote_types(self._dtype, torch.float32)
            if array.dtype.kind == "f":
                tensor = tensor.to(wide if self._spec.loss and name in self._for_loss else self._dtype)
            tensors[name] = tensor.to(wide.to_complex()) if array.dtype.kind == "c" else tensor
        return tensors

    def batch(self, tensors: Tensors) -> Any:
        """The batch that a module's own steps are given. A target that prediction's data lacks is None."""
        spec = self._spec
        if spec.inputs is None:
            return dict(tensors)
        return tuple(
            _arranged(key, tensors) for key in (spec.inputs, spec.targets, spec.weights)[: 2 + bool(spec.weights)]
        )

    def call(self, tensors: Tensors) -> Any:
        return self.call_on(self.batch(tensors))

    def call_on(self, batch: Any) -> Any:
        """Calls the module. A list of inputs is passed by position, and a mapping by keyword."""
        if self._spec.inputs is None:
            return self._module(batch)
        arguments, keywords = _arguments(batch[0])
        return self._module(*arguments, **keywords)

    def check_call(self, tensors: Tensors) -> None:
        """Raises unless `forward` takes the `inputs`."""
        forward, name = self._module.forward, type(self._module).__name__
        if getattr(forward, "__func__", None) is torch.nn.Module.forward:
            raise HpcdlError(f"{self._spec.model}: {name} has no forward method")
        if self._spec.inputs is not None and inspect.ismethod(forward):
            arguments, keywords = _arguments(self.batch(tensors)[0])
            try:
                (signature := inspect.signature(forward)).bind(*arguments, **keywords)
            except TypeError as error:
                parameters = ", ".join(signature.parameters)
                raise HpcdlError(f"inputs: they do not fit {name}.forward({parameters}): {error}") from None

    @contextmanager
    def explaining(self, tensors: Tensors) -> Iterator[None]:
        """A block in which PyTorch's complaint about a shape or a type also names the inputs' shapes."""
        try:
            yield
        except (RuntimeError, ValueError) as error:
            if not any(word in str(error) for word in ("shape", "size", "dtype", "channels", "input type", "D input")):
                raise
            shapes = ", ".join(f"'{name}' {tuple(tensors[name].shape[1:])}" for name in field_names(self._spec.inputs))
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "forward"]
            own = [frame for frame in frames if not frame.filename.startswith(torch.__path__[0])]
            place = f" ({own[-1].filename}:{own[-1].lineno})" if own else ""
            raise HpcdlError(f"inputs: the model does not take samples of {shapes}: {error}{place}") from None

    def paired(self, outputs: Any) -> dict[Any, Any]:
        """Each target's output, by the keys of `targets`. A lone target gets all that the module returned."""
        targets = self.targets
        if isinstance(self._spec.targets, str) or (len(targets) == 1 and torch.is_tensor(outputs)):
            return dict.fromkeys(targets, outputs)
        outputs = outputs._asdict() if isinstance(self._spec.targets, dict) and hasattr(outputs, "_asdict") else outputs
        if isinstance(outputs, Mapping):
            names = {key: key if isinstance(key, str) else field for key, field in targets.items()}
            if missing := [name for name in names.values() if name not in outputs]:
                hint = suggest(missing[0], map(str, outputs))
                raise HpcdlError(f"targets: '{missing[0]}' is not among the model's outputs{hint}")
            return {key: outputs[name] for key, name in names.items()}
        if isinstance(self._spec.targets, dict):
            raise HpcdlError(f"targets: they have names, but the model returned {describe_value(outputs)} and no dict")
        if not isinstance(outputs, list | tuple) or len(outputs) != len(targets):
            raise HpcdlError(
                f"targets: the step gives {len(targets)}, but the model returned {describe_value(outputs)}"
            )
        return dict(enumerate(outputs))

    def for_target(self, setting: Any, key: Any, default: Any = None) -> Any:
        """A target's entry in a key such as `loss`, which has one value for all, or a list or a mapping of them."""
        if isinstance(setting, dict):
            return setting.get(key, setting.get(self.targets[key], default))
        if isinstance(setting, list):
            return setting[list(self.targets).index(key)]
        return default if setting is None else setting


def _arguments(inputs: Any) -> tuple[Sequence[Any], dict[str, Any]]:
    return ((), inputs) if isinstance(inputs, dict) else (inputs if isinstance(inputs, tuple | list) else (inputs,), {})


def _arranged(names: Any, tensors: Tensors) -> Any:
    if isinstance(names, dict):
        return {key: tensors.get(name) for key, name in names.items()}
    return tuple(map(tensors.get, names)) if isinstance(names, list) else tensors.get(names)


def leaves(outputs: Any, path: tuple = ()) -> Iterator[tuple[tuple, Tensor]]:
    """The tensors in nested tuples, lists and mappings, each with its path of indices and keys."""
    if torch.is_tensor(outputs):
        yield path, outputs
    elif isinstance(outputs, Mapping | list | tuple):
        for key, value in outputs.items() if isinstance(outputs, Mapping) else enumerate(outputs):
            yield from leaves(value, (*path, key))


def describe_value(value: Any) -> str:
    """A few words about a value, for an error."""
    if torch.is_tensor(value):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, list | tuple | dict):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a {type(value).__name__}"


def needs_gradients(run: Callable[[], object]) -> bool:
    """Whether `run` fails without autograd, as code does that differentiates with respect to its inputs."""
    try:
        with torch.no_grad():
            run()
    except RuntimeError as error:
        if "require grad" not in str(error):
            raise
        return True
    return False
