"""A user's PyTorch models, simple enough to be repeated in NumPy."""

import torch
from torch import nn


class Damped(nn.Module):
    """`layout` gives the same values in another shape."""

    def __init__(self, layout=None):
        super().__init__()
        self.factor, self.layout = nn.Parameter(torch.tensor(0.8)), layout

    def forward(self, now):
        values = self.factor * now
        return values.flatten(1) if self.layout == "flat" else values.mT if self.layout == "transposed" else values


class Both(Damped):
    def forward(self, now):
        return self.factor * now, torch.stack([self.factor * now, -now], dim=1)


def any_layout(output, target):
    return (output.mean() - target.mean()).square()
