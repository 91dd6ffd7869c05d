"""The strategy `sync`: every update is made from the gradients of the whole batch, as in one process."""

from typing import Any

from hpcdl.train.context import Context
from hpcdl.train.learner import LoadedBatch
from hpcdl.train.strategies.base import Strategy


class Sync(Strategy):
    """The strategy of a single group, whose learner sums the gradients by itself."""

    def __init__(self, context: Context) -> None:
        self._context, self._learner = context, context.learner

    @property
    def has_chief(self) -> bool:
        return True

    def step(self, batch: LoadedBatch) -> float:
        loss = self._learner.backward(batch, self._context.position)
        self._learner.step()
        return loss

    def from_chief(self, value: Any) -> Any:
        return self._context.group.broadcast(value)

    def agree(self, save: bool, stop: bool) -> tuple[bool, bool]:
        return save, stop

    def call(self, hook: str, *arguments: Any) -> None:
        self._learner.callbacks.call(hook, *arguments)
