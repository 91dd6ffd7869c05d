"""The two models of the step benchmark, in PyTorch."""

SHAPES = {"mlp": (2048,), "cnn": (1, 16, 16, 16)}
ROWS = 32
"""Samples in one rank's share."""


def build(name):
    from torch import nn

    if name == "mlp":
        hidden = [layer for _ in range(4) for layer in (nn.Linear(2048, 2048), nn.ReLU())]
        return nn.Sequential(*hidden, nn.Linear(2048, 1))
    hidden = []
    for before, after in ((1, 16), (16, 32), (32, 16)):
        hidden += [nn.Conv3d(before, after, 3, padding="same"), nn.ReLU(), nn.MaxPool3d(2)]
    return nn.Sequential(*hidden, nn.Flatten(), nn.Linear(128, 48), nn.ReLU(), nn.Linear(48, 1))
