"""What the strategies that work across groups share: weights whose true copy is on the servers."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import Variable
from hpcdl.frameworks.keras.optimizers import Divisibility
from hpcdl.frameworks.keras.reduction import Reduction
from hpcdl.frameworks.keras.replica import Batch
from hpcdl.train.param_server.batch_dispatcher import Turn
from hpcdl.train.param_server.coordinator_client import CoordinatorClient
from hpcdl.train.param_server.layout import BufferLayout
from hpcdl.train.param_server.ps_client import ServerClient
from hpcdl.train.param_server.pushes import Rule
from hpcdl.train.strategies.base import Setting, Strategy


class ParameterServerStrategy(Strategy):
    """A round is some calls of `step` and one of `exchange`. By default, steps use the group's own optimizer."""

    weight_rule: Rule
    statistics_rule: Rule

    def __init__(self, setting: Setting, coordinator: CoordinatorClient) -> None:
        self._setting, self._replica, self._model = setting, setting.replica, setting.replica.model
        self._groups = coordinator.cluster.groups
        self._reduction = Reduction(setting)
        self.warnings: list[str] = []
        if setting.spec.max_lead == 0 and self._groups > 1 and not self._replica.loss_is_mean_over_samples:
            self.warnings.append(
                "the loss is a sum, or a mean over a mask or weights. Each group reduces its own batch, so the result "
                f"is not that of one process with {self._groups} times the batch"
            )
        packing, numbers = self._replica.packing, {id(weight): n for n, weight in enumerate(self._model.weights)}
        rules = {numbers[id(weight)]: self.statistics_rule for weight in packing.statistics}
        rules |= {numbers[id(weight)]: self.weight_rule for weight in packing.with_gradients}
        self._served = {id(backend.storage(self._model.weights[number])) for number in rules}
        self.layout = BufferLayout(self._model, rules)
        each = coordinator.cluster.servers // setting.spec.stages
        shares = self.layout.cut(each, self._divisibility())
        self.servers = ServerClient(coordinator, setting.group, self.layout, shares, each * self._replica.stage)
        self.servers.set_up(self._decays())
        self._received: list[np.ndarray] = []
        """The servers' copy, as it last came."""
        self._settled = True
        self._samples = 0
        """Of this round."""
        self._seen = 0
        """How many updates the servers had made when this group last heard from them."""

    @abstractmethod
    def _exchange(self, turn: Turn) -> None: ...

    def _divisibility(self) -> Divisibility:
        return "item"

    def _decays(self) -> dict[int, np.ndarray]:
        return {}

    def step(self, batch: Batch) -> float:
        gradients, loss = self._replica.gradients(batch)
        self._replica.apply(self._reduction.sum(gradients))
        self._samples += batch.total
        return loss

    def exchange(self, turn: Turn) -> int:
        """Ends a round. Returns its staleness: the updates that the servers made between its start and its own."""
        self._exchange(turn)
        seen, self._seen, self._samples = self._seen, self.servers.news["updates"], 0
        return self._replica.of_first_learning_stage(self._seen - 1 - seen)

    def refresh(self) -> None:
        """Before a round for which the group had to wait."""
        self._pull()

    def settle(self) -> None:
        if not self._settled:
            self._pull()
            self._settled = True

    def restart(self) -> None:
        """The chief has replaced the servers' weights."""
        self._pull()

    def become_chief(self) -> None:
        """The group's leader has become the chief."""
        self.servers.set_up(self._decays())

    def go_on(self) -> None:
        """Before a sync interval of training."""
        self.settle()
        self._settled = False

    def adopt(self) -> None:
        """A group's steps use the model itself. The loop brings what callbacks change to the servers with `put`."""

    def fetch_optimizer(self, *, only_scalars: bool = False) -> None:
        """Brings the chief's optimizer up to date, if the servers have the true one."""

    def serves(self, variable: Variable) -> bool:
        """Whether the other groups get this variable from the servers, or have no use for it."""
        return id(variable) in self._served

    def put(self, changed: Sequence[Variable]) -> bool:
        """On the chief: sends the servers what they hold of `changed`. Returns whether that includes weights."""
        if weights := any(id(variable) in self._served for variable in changed):
            self.servers.put(self.layout.read())
        return weights

    def snapshot(self) -> dict[str, np.ndarray]:
        return self._reduction.snapshot()

    def restore(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._reduction.restore(arrays)

    def _pull(self) -> None:
        self._take(self.servers.pull())
        self._seen = self.servers.news["updates"]

    def _take(self, buffers: list[np.ndarray]) -> None:
        self._received = buffers
        self.layout.assign(buffers)
