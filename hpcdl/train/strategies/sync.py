"""Every update is made from the gradients of the whole batch, as in one process."""

from collections.abc import Mapping

import numpy as np

from hpcdl.frameworks.keras.reduction import Reduction, sum_gradients
from hpcdl.frameworks.keras.replica import Batch
from hpcdl.frameworks.keras.sharding import ShardedUpdate, shardable
from hpcdl.train.strategies.base import Setting, Strategy


class Sync(Strategy):
    def __init__(self, setting: Setting) -> None:
        self._setting, self._replica = setting, setting.replica
        self._reduction = Reduction(setting)
        may_shard = self._reduction.is_plain and not setting.watched and setting.spec.stages == 1
        places = shardable(setting.replica, setting.group) if may_shard else []
        self.sharded = ShardedUpdate(setting.replica, setting.group, places) if places else None

    def step(self, batch: Batch) -> float:
        gradients, loss = self._replica.gradients(batch)
        if self.sharded:
            self.sharded.apply(*sum_gradients(gradients, self._setting, self.sharded.places))
        else:
            self._replica.apply(self._reduction.sum(gradients))
        return loss

    def settle(self) -> None:
        if self.sharded:
            self.sharded.settle()

    def fetch_optimizer(self, *, only_scalars: bool = False) -> None:
        if self.sharded:
            self.sharded.settle(only_scalars=only_scalars)

    def gather(self) -> dict[int, np.ndarray]:
        return self.sharded.gather() if self.sharded else {}

    def adopt(self) -> None:
        if self.sharded:
            self.sharded.adopt()

    def snapshot(self) -> dict[str, np.ndarray]:
        return self._reduction.snapshot()

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._reduction.restore(arrays)
