"""Downpour (Dean et al. 2012): a group sends each batch's gradients, and the servers run the optimizer."""

from collections.abc import Sequence

import numpy as np

from hpcdl.train import dtypes
from hpcdl.train.context import Context
from hpcdl.train.learner import OPTIMIZER, Divisibility, LoadedBatch
from hpcdl.train.param_server.batch_dispatcher import Turn
from hpcdl.train.param_server.coordinator_client import CoordinatorClient
from hpcdl.train.strategies.ps_strategy import ParameterServerStrategy


class Downpour(ParameterServerStrategy):
    """The strategies `downpour` and `hybrid`, in which a round is one batch."""

    weight_rule, statistics_rule = "optimizer", "decay"

    def __init__(self, context: Context, coordinator: CoordinatorClient) -> None:
        super().__init__(context, coordinator)
        self._outgoing: tuple[list[np.ndarray], list[str]] = [], []
        self._fetched = True
        self._lagging: tuple[int, int] | None = None
        if (self._spec.servers or 1) > 1 and self._divisibility() == "model":
            self._learner.warnings.append("this optimizer needs all weights at once, so one server has them")

    def step(self, batch: LoadedBatch) -> float:
        loss = self._learner.backward(batch, self._context.position)
        self._samples, self._fetched = batch.total, False
        if self._spec.gradient_lag:
            now = (self._samples, self._seen)
            (self._samples, self._seen), self._lagging = self._lagging or now, now
        if self._peers.leads:
            self._outgoing = self._flat.gradients()
        return loss

    def _exchange(self, turn: Turn) -> None:
        (outgoing, unused), self._outgoing = self._outgoing, ([], [])
        for place, values in enumerate(outgoing):
            if place in self.layout.decays:
                # What the batch added to a moving average, so that no group undoes what the others have added.
                outgoing[place] = values - self.layout.decays[place] * self._received[place]
            elif self._spec.gradient_compression != "none":
                outgoing[place] = values.astype(dtypes.bfloat16())
        share = 1 / self._groups
        self._take(self.servers.push(outgoing, turn.together, weight=self._samples, share=share, unused=unused))

    def become_chief(self) -> None:
        super().become_chief()
        self._fetched = False

    def go_on(self) -> None:
        super().go_on()
        self._fetched = False

    def fetch_optimizer(self, *, only_settings: bool = False) -> None:
        if not self._fetched:
            self._learner.variables.write(self.servers.get_optimizer(only_settings=only_settings))
            self._learner.share_counters()
            self._fetched = not only_settings

    def serves(self, name: str, shape: Sequence[int]) -> bool:
        return super().serves(name, shape) or (name.startswith(OPTIMIZER) and len(shape) > 0)

    def put(self, changed: Sequence[str]) -> bool:
        variables = self._learner.variables
        if state := variables.read(name for name in changed if name.startswith(OPTIMIZER) and variables.holds(name)):
            self.servers.put_optimizer(state)
        return super().put(changed)

    def _take(self, buffers: list[np.ndarray]) -> None:
        super()._take(buffers)
        self._learner.variables.write({name: np.array(value) for name, value in self.servers.news["scalars"].items()})

    def _divisibility(self) -> Divisibility:
        return self._learner.divisibility
