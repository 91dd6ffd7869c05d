"""What happens to a PyTorch model's learning rate between epochs: `lr_decay`, and the schedulers that count epochs."""

from typing import Any

from hpcdl.frameworks.torch.optimizer import Optimization
from hpcdl.spec.train import TrainSpec
from hpcdl.train.learner import Callbacks
from hpcdl.train.rates import DECAYS


class EpochSchedules(Callbacks):
    """Changes the rate between epochs. The state is in the optimizer's settings, so it travels wherever those do."""

    def __init__(self, spec: TrainSpec, optimization: Optimization) -> None:
        super().__init__()
        self._spec, self._optimization = spec, optimization
        if spec.lr_decay:
            self.hooks.add("on_epoch_begin")
            self.know_the_length = True
        if any(schedule.interval == "epoch" for schedule in optimization.schedules):
            self.hooks.add("on_epoch_end")

    def call(self, hook: str, *arguments: Any) -> list[str]:
        epoch, logs = arguments
        if hook == "on_epoch_end":
            self._optimization.end_epoch(epoch, logs)
        elif self._spec.lr_decay:
            self._optimization.decay = DECAYS[self._spec.lr_decay](epoch / self._spec.epochs)
        return []
