"""The device that a rank computes on, and copies to and from it that do not hold up the steps."""

import os
import socket
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from hpcdl.frameworks.torch.backend import Tensor, aligned, torch
from hpcdl.train.device import CPU, on_cpu

_COLLECTIVES = {"cuda": "nccl", "xpu": "xccl"}
"""The back end for collectives on each kind of device. AMD's GPUs are `cuda` to PyTorch, and RCCL is `nccl`."""
_AUTOCAST = {"mixed_float16": torch.float16, "mixed_bfloat16": torch.bfloat16}


class Device:
    """The CPU, on which nothing runs ahead of Python."""

    def __init__(self, warnings: list[str] | None = None) -> None:
        self.torch, self.name, self.warnings = torch.device(CPU), CPU, warnings or []
        self.collectives: str | None = None
        """The back end of torch.distributed that keeps sums on such devices."""
        self.identity = ""
        """A key that is equal for two ranks that share one accelerator."""

    def autocast(self, precision: str | None) -> AbstractContextManager[Any]:
        return torch.autocast(self.torch.type, _AUTOCAST[precision]) if precision in _AUTOCAST else nullcontext()

    def put(self, tensors: Mapping[str, Tensor]) -> Callable[[], dict[str, Tensor]]:
        """Starts to copy tensors to the device, from any thread.

        Returns a function that gives them to the computing one.
        """
        copies = {name: aligned(tensor) for name, tensor in tensors.items()}
        return lambda: copies

    def read_late(self, value: Tensor) -> list[float] | None:
        """Reads a few numbers. So as not to wait, an accelerator gives those of the call before, and None at first."""
        return value.tolist()

    def seed(self, seed: int) -> None:
        torch.default_generator.manual_seed(seed)

    def random_state(self) -> dict[str, Tensor]:
        return {CPU: torch.get_rng_state()}

    def set_random_state(self, state: Mapping[str, Tensor]) -> None:
        torch.set_rng_state(state[CPU])


class Accelerator(Device):
    """A GPU, whose copies run on a stream of their own."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self._api = api = getattr(torch, kind)
        self.torch = torch.device(kind, int(os.environ.get("LOCAL_RANK", 0)) % api.device_count())
        api.set_device(self.torch)
        properties = api.get_device_properties(self.torch)
        self.name, self.collectives = f"{kind} ({properties.name})", _COLLECTIVES.get(kind)
        self.identity = f"{socket.gethostname()} {getattr(properties, 'uuid', os.getpid())}"
        self._copies = api.Stream(self.torch)
        self._unread: tuple[Tensor, Any] | None = None
        (torch.ones(1, device=self.torch) + 1).item()  # fails if this build has no kernels for the card

    def put(self, tensors: Mapping[str, Tensor]) -> Callable[[], dict[str, Tensor]]:
        with self._api.device(self.torch), self._api.stream(self._copies):
            copies = {name: tensor.pin_memory().to(self.torch, non_blocking=True) for name, tensor in tensors.items()}
            arrived = self._copies.record_event()

        def take() -> dict[str, Tensor]:
            stream = self._api.current_stream(self.torch)
            stream.wait_event(arrived)
            for tensor in copies.values():
                tensor.record_stream(stream)  # or its memory could go to the next copy while the step still reads it
            return copies

        return take

    def read_late(self, value: Tensor) -> list[float] | None:
        copy = torch.empty_like(value, device=CPU, pin_memory=True).copy_(value, non_blocking=True)
        earlier, self._unread = self._unread, (copy, self._api.current_stream(self.torch).record_event())
        if earlier is None:
            return None
        earlier[1].synchronize()
        return earlier[0].tolist()

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._api.manual_seed(seed)

    def random_state(self) -> dict[str, Tensor]:
        return super().random_state() | {self.torch.type: self._api.get_rng_state(self.torch)}

    def set_random_state(self, state: Mapping[str, Tensor]) -> None:
        super().set_random_state(state)
        if self.torch.type in state:  # the training may have begun on another kind
            self._api.set_rng_state(state[self.torch.type], self.torch)


def own_device(wanted: str) -> Device:
    """This rank's GPU, or else the CPU with any warnings. `wanted` is `train.device`."""
    if wanted == CPU:
        return Device()
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        try:
            for kind in _COLLECTIVES:
                if getattr(torch, kind).is_available():
                    return Accelerator(kind)
            is_able = torch.version.cuda or torch.version.hip or getattr(torch.version, "xpu", None)
            reasons = ["finds no GPU" if is_able else "was built without support for GPUs"]
        except RuntimeError as error:
            reasons = [f"fails on the GPU: {error}"]
    reason = "; ".join([*reasons, *(str(complaint.message) for complaint in complaints)])
    return Device(on_cpu(wanted, f"PyTorch {torch.__version__} {' '.join(reason.split())}"))
