"""Imports PyTorch, and converts between its tensors and NumPy's arrays. Other modules take `torch` from here."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.train import allocator
from hpcdl.train.learner import ALIGNMENT
from hpcdl.train.long_import import long_import

try:
    with long_import():
        import torch
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise HpcdlError(
        f"the model is for PyTorch, but {sys.executable} has no torch. Install it with: pip install torch"
    ) from None

Tensor = Any
Module = Any
_UNSAVED = object()


def as_array(tensor: Tensor) -> np.ndarray:
    """A contiguous copy of a tensor. bfloat16, which NumPy lacks, becomes float32."""
    dtype = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format).resolve_conj().numpy()


def as_tensor(array: np.ndarray) -> Tensor:
    """A tensor that shares the array's memory, where PyTorch allows that."""
    return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ("C", "W")))


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, copied unless it is aligned as PyTorch allocates. How a product on the CPU rounds depends on that."""
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


def assign(tensor: Tensor, array: np.ndarray) -> None:
    """Copies an array into a tensor, cast and reshaped.

    A complex tensor also takes real and imaginary parts in turns.
    """
    value = as_tensor(array)
    if tensor.is_complex() and not value.is_complex():
        value = torch.complex(*value.reshape(-1, 2).unbind(1))
    elif value.is_floating_point() and not (tensor.is_floating_point() or tensor.is_complex()):
        value = value.round()
    with torch.no_grad():
        tensor.copy_(value.reshape(tensor.shape))


def real(tensor: Tensor) -> Tensor:
    """A complex tensor as pairs of real numbers."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def widened(tensor: Tensor) -> Tensor:
    """The tensor in float32, if its type has 16 bits."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def pack(state: dict[str, Any]) -> np.ndarray:
    """A small state as the bytes of its JSON. Entries that are not plain data are left out: constructors make them."""

    def plain(value: Any) -> Any:
        if torch.is_tensor(value):
            return {"__tensor__": value.tolist(), "dtype": str(value.dtype).removeprefix("torch.")}
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if isinstance(value, list | tuple):
            items = [plain(item) for item in value]
            if any(item is _UNSAVED for item in items):
                return _UNSAVED
            return {"__tuple__": items} if isinstance(value, tuple) else items
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {key: item for key, entry in value.items() if (item := plain(entry)) is not _UNSAVED}
        return value if isinstance(value, bool | int | float | str | None) else _UNSAVED

    return np.frombuffer(json.dumps(plain(state)).encode(), np.uint8)


def unpack(packed: np.ndarray) -> dict[str, Any]:
    def revive(entry: dict[str, Any]) -> Any:
        if "__tensor__" in entry:
            return torch.tensor(entry["__tensor__"], dtype=getattr(torch, entry["dtype"]))
        return tuple(entry["__tuple__"]) if "__tuple__" in entry else entry

    return json.loads(packed.tobytes(), object_hook=revive)


def return_freed_tensors() -> None:
    """Has freed tensors returned to the system, which trades speed for memory.

    New tensors are then paged in, in huge pages if PyTorch has made no tensor yet.
    """
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    allocator.return_large_blocks()


def settings_restorer() -> Callable[[], None]:
    """A function that puts back PyTorch's global settings as they are now."""
    settings = [
        (put, get())
        for get, put in (
            (torch.get_default_dtype, torch.set_default_dtype),
            (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
            (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
            (torch.is_grad_enabled, torch.set_grad_enabled),
            (torch.get_num_threads, torch.set_num_threads),
        )
    ]
    torch.compiler.reset()  # loads what the first optimizer would

    def restore() -> None:
        for put, value in settings:
            put(value)
        torch.compiler.reset()

    return restore
