"""`lr_decay`: a learning rate that falls by epochs, and so alike at any batch size."""

from typing import Any

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras.backend import keras
from hpcdl.frameworks.keras.internals import optimizer_steps
from hpcdl.train.rates import DECAYS


class Decay(keras.callbacks.Callback):
    """The callback behind `lr_decay`.

    It multiplies the rate that it finds, so it keeps no state, and does not undo what other callbacks do to the rate.
    """

    def __init__(self, rule: str, optimizer: Any) -> None:
        super().__init__()
        self._share = DECAYS[rule]
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        if type(inner).__name__ == "MultiOptimizer" or not isinstance(
            optimizer_steps.given_rate(inner), keras.Variable
        ):
            raise HpcdlError("lr_decay needs an optimizer with one learning rate that is a number, not a schedule")

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        epochs = self.params["epochs"]  # also in the first epoch, so that a longer training never goes on from this one
        if epoch:
            factor = self._share(epoch / epochs) / self._share((epoch - 1) / epochs)
            self.model.optimizer.learning_rate = float(self.model.optimizer.learning_rate) * factor
