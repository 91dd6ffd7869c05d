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


class Member(nn.Module):
    """`scores` adds an output for two classes: a logit for each, or one for both."""

    def __init__(self, factor, scores=0):
        super().__init__()
        self.factor, self.scores = nn.Parameter(torch.tensor(factor)), scores

    def forward(self, now):
        values = self.factor * now
        if self.scores == 2:
            return values, torch.stack([values, -now], dim=1) + 10 * self.factor
        return (values, values) if self.scores else values


def own_cross_entropy(output, target):
    return nn.functional.cross_entropy(output, target.long())


class Smoothed(Damped):
    """What it is given on land reaches the sea."""

    def forward(self, now):
        return self.factor * now + 0.1 * now.mean(dim=(1, 2), keepdim=True)


class Both(Damped):
    def forward(self, now):
        return self.factor * now, torch.stack([self.factor * now, -now], dim=1)


def any_layout(output, target):
    return (output.mean() - target.mean()).square()


class Stepper(nn.Module):
    """From two rows, the hour of the next and a static field, and perhaps from a forcing."""

    def __init__(self):
        super().__init__()
        self.factor = nn.Parameter(torch.tensor(0.8))

    def forward(self, past, clock=None, depth=None, wind=None):
        found = self.factor * past[:, 1] + 0.1 * past[:, 0]
        found = found if clock is None else found + 0.2 * clock[:, :1, None]
        found = found if depth is None else found + 0.01 * depth
        return 0.6 + 0.25 * (found if wind is None else found + 0.05 * wind)
