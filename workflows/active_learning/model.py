"""From an asteroid's first semi-major axis and eccentricity to how much that eccentricity varies."""

from torch import nn


def build(width: int = 32) -> nn.Module:
    return nn.Sequential(
        nn.Linear(2, width),
        nn.Tanh(),
        nn.Linear(width, width),
        nn.Tanh(),
        nn.Linear(width, width),
        nn.Tanh(),
        nn.Linear(width, 1),
    )
