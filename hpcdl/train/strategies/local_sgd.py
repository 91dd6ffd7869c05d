"""Local SGD (Stich 2019): each group takes `period` steps with its own optimizer, and then they are averaged."""

from hpcdl.train.param_server.batch_dispatcher import Turn
from hpcdl.train.strategies.ps_strategy import ParameterServerStrategy


class LocalSgd(ParameterServerStrategy):
    """The strategy `local_sgd`, in which a group pushes how far its weights have moved in a round."""

    # Out of lockstep a late change could make a variance negative, and a mean of values cannot.
    weight_rule, statistics_rule = "add", "blend"

    def _exchange(self, turn: Turn) -> None:
        outgoing = []
        if self._peers.leads:
            parts = zip(self.layout.buffers, self._flat.read(), self._received, strict=True)
            outgoing = [now - before if buffer.rule == "add" else now for buffer, now, before in parts]
        share = 1 / (turn.peers or self._groups)
        self._take(self.servers.push(outgoing, turn.together, weight=self._samples, share=share))
