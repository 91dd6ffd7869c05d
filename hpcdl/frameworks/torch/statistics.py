"""The buffers that a forward pass writes, as batch norm does. They move once in a step, alike on all ranks."""

from collections.abc import Sequence

from hpcdl.frameworks.torch.all_reduce import AllReduce
from hpcdl.frameworks.torch.backend import Module, Tensor, torch


def batch_norms(module: Module) -> dict[str, Module]:
    kinds = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm)
    return {path: part for path, part in module.named_modules() if isinstance(part, kinds)}


def decay_of(module: Module, name: str) -> float:
    """The part of a buffer that a step keeps: all of a counter, and nothing of a value that is simply assigned."""
    owner, buffer = module.get_submodule(name.rpartition(".")[0]), module.get_buffer(name)
    if not (buffer.is_floating_point() or buffer.is_complex()):
        return 1.0
    is_running = name.rpartition(".")[2] in ("running_mean", "running_var")
    return 1 - owner.momentum if is_running and getattr(owner, "momentum", None) is not None else 0.0


def _or_zero(values: Tensor) -> Tensor:
    """The values from which a change is counted, with 0 for those that are not finite, as a running minimum begins."""
    return values.nan_to_num(0, 0, 0)


class BufferStatistics:
    """Averages the buffers over the pieces of a batch on all ranks, by their samples.

    Each starts from the same values.
    """

    def __init__(self, module: Module, names: Sequence[str], all_reduce: AllReduce) -> None:
        self._module, self._names, self._all_reduce = module, names, all_reduce
        self._before = self._sum = torch.zeros(0)

    def start(self) -> None:
        if self._names:
            self._before = self._read()
            self._sum = torch.zeros_like(self._before)

    def add(self, fraction: float) -> None:
        """Adds what a piece with this fraction of the batch has written.

        A value that has overflowed is left as it was.
        """
        if self._names and fraction:
            before, now = self._before, self._read()
            now = torch.where(before.isfinite() & ~now.isfinite(), before, now)
            self._sum.add_(now - _or_zero(before), alpha=fraction)
            self._write(self._before)

    def finish(self) -> None:
        if self._names:
            self._write(_or_zero(self._before) + self._all_reduce.start(self._sum, exact=True).wait())

    def _buffers(self) -> list[Tensor]:
        """The buffers, looked up anew, as a module may put a new tensor in one's place."""
        buffers = map(self._module.get_buffer, self._names)
        return [torch.view_as_real(buffer) if buffer.is_complex() else buffer for buffer in buffers]

    def _read(self) -> Tensor:
        return torch.cat([buffer.detach().reshape(-1).double() for buffer in self._buffers()])

    def _write(self, flat: Tensor) -> None:
        buffers = self._buffers()
        for buffer, part in zip(buffers, flat.split([buffer.numel() for buffer in buffers]), strict=True):
            buffer.detach().copy_((part if buffer.is_floating_point() else part.round()).view_as(buffer))
