"""Modules that are hard to shard, and some that cannot be."""

import torch
from torch import nn

from tests.pytorch.models import Odd, mlp


class Block(nn.Module):
    """It has a scalar, a branch that few samples take, and an output that is a view."""

    def __init__(self):
        super().__init__()
        self.usual, self.rare, self.gain = nn.Linear(5, 5), nn.Linear(5, 5), nn.Parameter(torch.tensor(0.9))

    def forward(self, x):
        hidden = self.usual(x) * self.gain
        if (is_rare := x[:, :1] > 1.3).any():
            hidden = hidden + is_rare * self.rare(x)
        return hidden[:, None][:, 0]


class Blocks(nn.Module):
    """Its second block runs twice, and its third never."""

    def __init__(self):
        super().__init__()
        self.blocks, self.odd = nn.ModuleList(Block() for _ in range(3)), Odd()

    def forward(self, x):
        first, second, _ = self.blocks
        return self.odd(second(second(first(x).relu_())))


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(3, 3, dtype=torch.cfloat)), nn.Parameter(torch.zeros(5))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) @ self.weight, 5) + self.bias


def spectral():
    return nn.Sequential(Spectral(), nn.Tanh(), nn.Linear(5, 2))


def matrices():
    return nn.Sequential(nn.Linear(5, 7, bias=False), nn.Tanh(), nn.Linear(7, 2, bias=False))


class Forecast(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(50, 6), nn.Tanh(), nn.Linear(6, 24))

    def forward(self, past, sun):
        return self.net(torch.cat([past.flatten(1), sun], 1)).reshape(-1, 3, 4, 2)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = nn.Linear(5, 2), nn.Linear(5, 2)

    def forward(self, x):
        return self.small(x) if x[0, 0] < 0 else self.large(x)


class Reaching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(5, 2)

    def forward(self, x):
        return x @ self.layer.weight.T


class Penalized(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        return penalized(self, dict(zip("xy", batch, strict=True)))


def penalized(model, batch):
    penalty = sum(parameter.square().sum() for parameter in model.parameters())
    return nn.functional.mse_loss(model(batch["x"]), batch["y"]) + 0.01 * penalty


class Plotting(Penalized):
    def on_validation_epoch_end(self):
        self(torch.zeros(1, 5))


class Averaging(Penalized):
    def on_train_batch_end(self, outputs, batch, index):
        torch.zeros(8).lerp_(self.net[0].bias.detach(), 0.1)


class Clamping(nn.Linear):
    def __init__(self):
        super().__init__(5, 2)

    def forward(self, x):
        self.weight.detach().clamp_(-0.1, 0.1)
        return super().forward(x)
