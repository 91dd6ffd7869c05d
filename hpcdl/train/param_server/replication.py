"""Runs the chief's callbacks, and brings the variables that they change to the servers and the other groups.

In a pipeline each stage has its own servers. What no server holds goes through the groups' leaders.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from hpcdl.errors import HpcdlError
from hpcdl.train.context import Context
from hpcdl.train.learner import WEIGHTS, Arrays
from hpcdl.train.param_server.coordinator_client import CoordinatorClient

if TYPE_CHECKING:
    from hpcdl.train.strategies.ps_strategy import ParameterServerStrategy

_ITEMS_AT_ONCE = 2**24
"""The items that are sent together, since a pipeline's leader has no room for all variables."""


class Replication:
    """Keeps the servers and the other groups equal to the chief's group when callbacks change variables."""

    def __init__(self, context: Context, coordinator: CoordinatorClient, strategy: "ParameterServerStrategy") -> None:
        self._group, self._coordinator, self._strategy = context.group, coordinator, strategy
        self._variables, self._callbacks = context.learner.variables, context.learner.callbacks
        self.scalar_overrides: dict[str, float] = {}
        """What the chief's callbacks have set between the batches of this sync interval."""

    @property
    def shared_hooks(self) -> list[str]:
        """The hooks for which all groups meet, which are those that are not called for each batch."""
        return [hook for hook in self._callbacks.hooks if "batch" not in hook]

    def start(self) -> None:
        self._callbacks.hooks |= set(self._strategy.from_chief(self.shared_hooks))
        self.publish_all()

    def call(self, hook: str, *arguments: Any) -> None:
        if "batch" in hook:
            self._strategy.fetch_optimizer(only_settings=True)
            self._override(self._callbacks.call(hook, *arguments), hook)
            return
        self._strategy.settle(with_optimizer=True)
        before = self._held_by_chief()
        digests = {name: _digest(value) for name, value in before.items()}
        if self._coordinator.has_chief:
            self._callbacks.call(hook, *arguments)
        own = {name: before[name] for name, value in self._held_by_chief().items() if _digest(value) != digests[name]}
        changed = {name: value for stage in self._group.gather(own) for name, value in stage.items()}
        if changed:
            self._coordinator.note_overwritten(changed)  # the next chief would call this hook again
        self.publish(self._group.broadcast(list(changed)))

    def publish_all(self) -> None:
        self.publish(list(self._variables.shapes()))

    def publish(self, changed: Sequence[str]) -> None:
        """Gives the servers and all groups the chief's values of these variables, and its decision to stop."""
        put = self._variables.group.chief and self._strategy.put(changed)
        news = [self._portions(changed), any(self._group.all_gather(put)), bool(self._callbacks.stop_training)]
        portions, put, self._callbacks.stop_training = self._strategy.from_chief(news)
        self._distribute(portions, wanted=True)
        if put:
            self._strategy.restart()

    def welcome(self, newcomers: Sequence[int]) -> None:
        """Gives the groups that have come back the chief's values of all that the servers do not have."""
        portions = self._strategy.from_chief(self._portions(list(self._variables.shapes())))
        self._distribute(portions, wanted=self._coordinator.number in newcomers)
        self._coordinator.end_welcome()

    def assign(self, values: Mapping[str, np.ndarray]) -> None:
        """Writes the leader's `values` to the variables. Only the leaders of the stages take them."""
        with self._variables.whole():
            self._variables.write(values)

    def follow(self, scalar_overrides: Mapping[str, float]) -> None:
        if not self._coordinator.has_chief:
            self._variables.write({name: np.array(value) for name, value in scalar_overrides.items()})

    def _held_by_chief(self) -> Arrays:
        variables = self._variables
        return variables.read(filter(variables.holds, variables.shapes())) if variables.group.chief else {}

    def _portions(self, names: Sequence[str]) -> list[list[str]]:
        """Those of the variables that no stage's servers hold, a few at a time. Only the chief gets them."""
        if not self._coordinator.has_chief:
            return []
        shapes = self._variables.shapes()
        served = [name for name in names if name in shapes and self._strategy.serves(name, shapes[name])]
        everywhere = {name for stage in self._group.gather(served) for name in stage}
        return list(_few_at_a_time({n: shapes[n] for n in names if n not in everywhere})) if self._group.leads else []

    def _distribute(self, portions: list[list[str]], *, wanted: bool) -> None:
        for names in portions:
            with self._variables.whole():
                values = self._variables.read(names) if self._group.chief else {}
            arrived = self._coordinator.broadcast(None, values)[1]
            self.assign(arrived if wanted else {})
        if wanted:
            self._variables.broadcast([name for names in portions for name in names])

    def _override(self, written: list[str], hook: str) -> None:
        shapes = self._variables.shapes() if written else {}
        for name in written:
            if name.startswith(WEIGHTS) or shapes[name]:
                raise HpcdlError(
                    f"a callback assigned to {self._variables.describe(name)} in {hook}. While groups train apart, "
                    "only single numbers that are not weights can be set, such as the learning rate. "
                    "Use a hook for epochs"
                )
        self.scalar_overrides |= {name: float(value) for name, value in self._variables.read(written).items()}
        if written and self._variables.group.chief:
            self._strategy.put(written)


def _few_at_a_time(shapes: Mapping[str, Sequence[int]]) -> Iterator[list[str]]:
    names: list[str] = []
    items = 0
    for name, shape in shapes.items():
        names.append(name)
        items += math.prod(shape)
        if items >= _ITEMS_AT_ONCE:
            yield names
            names, items = [], 0
    if names:
        yield names


def _digest(value: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(np.ravel(value).view(np.uint8).data)
