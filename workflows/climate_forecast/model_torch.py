"""Next year's temperature map from those of the last few years, in PyTorch."""

import torch
from torch import nn


class Forecast(nn.Module):
    """The forecast is the mean of the past years, plus a correction from how each of them departed from it.

    The network sees only departures, so it also works in a climate that is warmer than any it was trained on.
    """

    def __init__(self, years, width, learning_rate):
        super().__init__()
        self.hidden = nn.Conv2d(years, width, 3, padding="same")
        self.correction = nn.Conv2d(width, 1, 3, padding="same")
        for parameter in self.correction.parameters():
            nn.init.zeros_(parameter)
        self.learning_rate = learning_rate

    def forward(self, past):
        mean = past.mean(dim=1, keepdim=True)
        # Years differ about a tenth as much as places do, and the maps were standardized over both.
        departures = 10 * (past - mean)
        return (mean + 0.1 * self.correction(self.hidden(departures).tanh())).squeeze(1)

    # Without these two, the train step would have the keys `loss: mse` and `optimizer: {lr: 0.003}`.

    def training_step(self, batch, index):
        past, following = batch
        return nn.functional.mse_loss(self(past), following)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.learning_rate)


def build(shapes, width=8, learning_rate=0.003):
    return Forecast(shapes["past"][0], width, learning_rate)
