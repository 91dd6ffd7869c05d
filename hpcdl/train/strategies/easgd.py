"""Elastic averaging (Zhang et al. 2015): each group keeps its own weights, tied by a spring to the servers' centre."""

import numpy as np

from hpcdl.train.param_server.batch_dispatcher import Turn
from hpcdl.train.strategies.ps_strategy import ParameterServerStrategy


class Easgd(ParameterServerStrategy):
    """The strategy `easgd`, in which a group and the centre move towards each other after each round."""

    weight_rule = statistics_rule = "elastic"
    _own: list[np.ndarray] | None = None
    """The group's weights, while the model holds the centre."""

    def _exchange(self, turn: Turn) -> None:
        own, alpha = self._flat.read(), self._spec.elasticity / self._groups
        centre = self.servers.push(own, turn.together, weight=1, share=alpha)
        pulled = [mine - alpha * (mine - theirs) for mine, theirs in zip(own, centre, strict=True)]
        self._flat.write(pulled, hand_over=False)

    def sit_out(self, turn: Turn) -> None:
        self.exchange(turn)

    def refresh(self) -> None:
        """Does nothing, since the group's own weights do not become stale."""

    def settle(self, *, with_optimizer: bool = False) -> None:
        if not self._settled:
            self._own = self._flat.read()
        super().settle(with_optimizer=with_optimizer)

    def restart(self) -> None:
        centre = self._received
        super().restart()
        if self._own:
            # Only what was replaced in the centre is replaced in the group.
            parts = zip(self._own, centre, self._received, strict=True)
            self._own = [np.where(new == old, mine, new) for mine, old, new in parts]

    def go_on(self) -> None:
        super().go_on()
        if self._own:
            self._flat.write(self._own, hand_over=False)
        self._own = None
