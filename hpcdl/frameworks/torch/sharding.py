"""`shard`: applies FSDP2 to a module, and stops the uses of it that FSDP2 would get wrong."""

import logging
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn

from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_map_only

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.torch import dtensors
from hpcdl.frameworks.torch.all_reduce import AllReduce
from hpcdl.frameworks.torch.backend import Module, Tensor, torch
from hpcdl.frameworks.torch.device import Device
from hpcdl.train import allocator
from hpcdl.train.group import Group

log = logging.getLogger(__name__)


class _Root(torch.nn.Module):
    """The outermost unit. It spans a whole step, so a training_step can use the weights that are in no other."""

    def __init__(self, model: Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, step: Callable[[], Any]) -> Any:
        return step()


@dataclass(frozen=True)
class _Collective:
    """A unit's all-gather or reduce-scatter, in the form that FSDP2 takes."""

    meet: Callable[[], None]
    run: Callable[[Tensor, Tensor], None]

    def allocate(self, size: Any, *, dtype: Any, device: Any) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self.meet()
        self.run(output_tensor, input_tensor)


class Sharding:
    """A module under FSDP2. All calls of the module must go through it."""

    def __init__(
        self, module: Module, units: dict[str, Module], group: Group, device: Device, all_reduce: AllReduce
    ) -> None:
        """`module` is on the CPU, and only this rank's rows go to the device."""
        if not hasattr(getattr(fsdp, "FSDPModule", None), "set_reduce_scatter_unused_params"):
            raise HpcdlError(f"shard: PyTorch {torch.__version__} is too old for it; install 2.13 or later")
        self.group, self._module, self._kind = group, module, type(module).__name__
        self._root = _Root(module)
        self._phase: Literal["forward", "backward"] | None = None
        self._meetings = ["the end of the step"]
        self.used: set[str] = set()
        """The parameters that this rank's backward passes have reached. FSDP2 gives all others gradients of zero."""
        mesh, replicated = DeviceMesh.from_group(all_reduce.process_group, device.torch.type), set()
        all_units = {**units, self._kind: self._root}
        for path, unit in all_units.items():
            replicated |= _unshardable([p for p in unit.parameters() if p not in replicated])
            fsdp.fully_shard(unit, mesh=mesh, ignored_params=replicated)
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_reduce_scatter_unused_params(True, recurse=False)
            unit.set_custom_all_gather(self._collective(f"the weights of {path}", all_reduce.all_gather))
            unit.set_custom_reduce_scatter(self._collective(f"the gradients of {path}", all_reduce.reduce_scatter))
        module.to(device.torch)
        for part in (module, *units.values()):
            part.register_forward_pre_hook(torch.compiler.disable(self._before_forward), prepend=True)
        for unit in units.values():
            unit.register_forward_hook(torch.compiler.disable(self._after_forward), prepend=True)
        self._gathered = self._watch_parameters(list(all_units.values()))
        allocator.return_free_memory()  # that of the whole model
        sizes = [parameter.numel() for parameter in module.parameters()]
        kept = sum(parameter.numel() for parameter in module.parameters() if not dtensors.is_sharded(parameter))
        text = "%d of %d weights are sharded over %d ranks, in %d units"
        log.info(text, sum(sizes) - kept, sum(sizes), group.size, len(all_units))

    def forward(self, step: Callable[[], Any]) -> Any:
        """Runs code that uses the module, on all ranks together."""
        with self._in_phase("forward"):
            result = self._root(step)
        self._root.reshard()
        return result

    def forward_and_backward(self, step: Callable[[], Tensor], differentiate: Callable[[Tensor], None]) -> Tensor:
        with self._in_phase("forward"):
            loss = self._root(step)
        self.backward(lambda: differentiate(loss))
        return loss

    def backward(self, differentiate: Callable[[], None]) -> None:
        # The hooks use the group, whose MPI may allow only this thread.
        with self._in_phase("backward"), torch.autograd.set_multithreading_enabled(False):
            differentiate()

    def refuse_assigned(self) -> None:
        """Raises if the first steps have written to a parameter. A gathered one is a copy, so that would be lost."""
        for name, (parameter, version) in self._gathered.items():
            if parameter._version != version:
                raise HpcdlError(f"shard: the forward pass changes the parameter {name}; keep such a value in a buffer")

    def _watch_parameters(self, units: list[Module]) -> dict[str, tuple[Tensor, int]]:
        """Hooks the tensors that gradients reach. Returns the gathered ones, which FSDP2 keeps, and their versions."""
        gathered: dict[str, tuple[Tensor, int]] = {}
        for name, parameter in self._module.named_parameters():
            if parameter.requires_grad and dtensors.is_sharded(parameter):
                parameter.register_hook(lambda _, name=name: self._refuse_use_outside(name))
        sharded = {name for name, parameter in self._module.named_parameters() if dtensors.is_sharded(parameter)}
        paths = {part: path for path, part in self._module.named_modules()}
        for unit in units:
            unit.unshard()
            inside = self._module.named_parameters() if unit is self._root else unit.named_parameters(paths[unit])
            gathered |= {name: (p, p._version) for name, p in inside if name in sharded and not dtensors.is_sharded(p)}
            unit.reshard()
        for name, parameter in self._module.named_parameters():
            if (reached := gathered[name][0] if name in sharded else parameter).requires_grad:
                reached.register_post_accumulate_grad_hook(lambda _, name=name: self.used.add(name))
        return gathered

    @contextmanager
    def _in_phase(self, phase: Literal["forward", "backward"]) -> Iterator[None]:
        self._phase = phase
        try:
            yield
            self._meet(0)
        except Exception as error:
            self._root.reset_iter_state()
            if dtensors.is_about_sharding(error):
                self._refuse_use_outside(f"a weight{_place_of(error)}")
            raise
        finally:
            self._phase = None

    def _collective(self, what: str, run: Callable[[Tensor, Tensor], None]) -> _Collective:
        self._meetings.append(what)
        return _Collective(partial(self._meet, len(self._meetings) - 1), run)

    def _meet(self, number: int) -> None:
        """Raises unless all ranks are at this collective.

        Otherwise they would hang, or mix up two units of one size.
        """
        with self.group.timed():
            least, most = map(abs, self.group.all_reduce_min([number, -number]))
        if least != most:
            raise HpcdlError(
                f"shard: one rank is at {self._meetings[int(most)]} and another at {self._meetings[int(least)]}, but "
                "all must run the same units in the same order. List the classes of larger units, which hold the "
                f"branches inside them, or use 'shard: [{self._kind}]'"
            )

    def _before_forward(self, part: Module, _: Any) -> None:
        if self._phase is None:
            raise HpcdlError(
                f"shard: {self._kind} is called outside training_step and validation_step, where no rank has its "
                "whole weights. Use a predict step"
            )

    def _after_forward(self, part: Module, _: Any, outputs: Any) -> Any:
        def watched(tensor: Tensor) -> Tensor:
            if tensor.requires_grad:
                # Changing a view in place, as ReLU(inplace=True) does, would drop FSDP2's hook from it.
                tensor = tensor.clone() if tensor._base is not None else tensor
                tensor.register_hook(self._refuse_inner_backward)
            return tensor

        return tree_map_only(torch.Tensor, watched, outputs) if torch.is_grad_enabled() else outputs

    def _refuse_inner_backward(self, _: Tensor) -> None:
        if self._phase == "forward":
            raise HpcdlError(
                f"shard: {self._kind} differentiates within its forward pass, which needs all its weights at once. "
                f"Use 'shard: [{self._kind}]'"
            )

    def _refuse_use_outside(self, what: str) -> NoReturn:
        raise HpcdlError(
            f"shard: {what} is used outside the forward method of its unit, where no rank has all of it. List the "
            f"classes of larger units, or use 'shard: [{self._kind}]'"
        ) from None


def _unshardable(parameters: list[Tensor]) -> set[Tensor]:
    """The parameters that FSDP2 cannot take: scalars, and all but those of a unit's main type.

    It also makes the others contiguous.
    """
    plain = [parameter for parameter in parameters if not dtensors.is_sharded(parameter)]
    sizes: Counter[Any] = Counter()
    for parameter in plain:
        sizes[parameter.dtype] += parameter.nbytes
    left = {p for p in plain if not (p.dim() and p.numel() and p.dtype == sizes.most_common(1)[0][0])}
    for parameter in set(plain) - left:
        parameter.data = parameter.data.contiguous()
    return left


def _place_of(error: Exception) -> str:
    """The last line of the user's code that the error has passed."""
    libraries = (torch.__path__[0], str(Path(__file__).parent))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    own = [frame for frame in frames if not frame.filename.endswith("contextlib.py")]
    return f" in {own[-1].filename}:{own[-1].lineno}" if own else ""
