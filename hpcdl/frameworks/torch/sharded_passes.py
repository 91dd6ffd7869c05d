"""The forward and backward passes of a sharded model. They are collectives, so all ranks must make as many."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from hpcdl.data.feed import by_step
from hpcdl.frameworks.torch import dtensors, probe
from hpcdl.frameworks.torch.all_reduce import AllReduce
from hpcdl.frameworks.torch.backend import Tensor, torch
from hpcdl.frameworks.torch.device_batch import Microbatch
from hpcdl.frameworks.torch.objective import Objective
from hpcdl.frameworks.torch.reduction import AfterBackward
from hpcdl.frameworks.torch.sums import MetricSums

if TYPE_CHECKING:
    from hpcdl.frameworks.torch.sharding import Sharding


class ShardedPasses(AfterBackward):
    """The `GradientSum` of a sharded model.

    FSDP2 sums each piece's gradients into the ranks' rows. Those of parameters that stay whole are summed last.

    A rank with fewer pieces than another makes up for them with padding: other samples, which count for nothing.
    """

    def __init__(
        self,
        objective: Objective,
        findings: probe.ProbeFindings,
        all_reduce: AllReduce,
        sharding: "Sharding",
        padding: Callable[[int], Microbatch],
    ) -> None:
        """`padding` makes a piece whose rollouts have so many steps."""
        super().__init__(objective, findings, all_reduce)
        self._sharding, self._padding = sharding, padding
        self._named = dict(objective.module.named_parameters())

    def backward(
        self, pieces: Sequence[Microbatch | None], differentiate: Callable[[Tensor], None], after: Callable[[], None]
    ) -> Tensor:
        sharding, (missing, steps) = self._sharding, self._missing(pieces)
        for parameter in self._all:
            parameter.grad = None
        sharding.used.clear()
        loss = torch.zeros((), device=self._objective.device.torch)
        for piece in pieces:
            loss = loss + sharding.forward_and_backward(lambda: self._loss(piece), differentiate).detach()  # noqa: B023
            after()
        used = [name in sharding.used for name in self._named]
        for _ in range(missing):
            with self._without_effect():
                sharding.forward_and_backward(lambda: self._loss(self._padding(steps)) * 0, differentiate)
        if self._buffers:
            self._finish()
        for parameter, count in zip(self._named.values(), sharding.group.sum(used), strict=True):
            if not count:
                parameter.grad = None
        return loss

    def evaluate(self, pieces: Sequence[Microbatch]) -> None:
        missing, steps = self._missing(pieces)
        for piece in pieces:
            self._sharding.forward(lambda: self._loss(piece))  # noqa: B023
        for _ in range(missing):
            with self._without_effect():
                self._sharding.forward(lambda: self._loss(self._padding(steps)))

    def _missing(self, pieces: Sequence[Microbatch | None]) -> tuple[int, int]:
        """How many pieces of padding this rank needs, and the steps of the batch's rollouts."""
        own = [len(pieces), max((len(by_step(piece.tensors)) for piece in pieces if piece), default=0)]
        with self._sharding.group.timed():
            most, steps = (-int(least) for least in self._sharding.group.all_reduce_min([-number for number in own]))
        return most - len(pieces), steps

    @contextmanager
    def _without_effect(self) -> Iterator[None]:
        """A block that works on copies of the module's buffers and other tensors, and on metric sums of its own."""
        objective = self._objective
        drawn = probe.random_state(objective.device)
        with probe.attributes_kept(objective.module, objective):
            objective.sums = MetricSums()
            for part in objective.module.modules():
                for name, value in (*vars(part).items(), *part.named_buffers(recurse=False)):
                    if torch.is_tensor(value) and not (value.requires_grad or dtensors.is_distributed(value)):
                        setattr(part, name, value.clone())
            yield
        probe.set_random_state(objective.device, drawn)
