"""The PyTorch models of the `sizing` benchmark."""

import time

import torch


def wide():
    """4 MB of weights, and next to no computing."""
    return torch.nn.Sequential(torch.nn.Linear(8, 1000), torch.nn.Linear(1000, 1000), torch.nn.Linear(1000, 1))


class Waiting(torch.nn.Sequential):
    """1 MB of weights. It waits 20 ms for each sample, as for a device."""

    def __init__(self):
        super().__init__(torch.nn.Linear(8, 500), torch.nn.Linear(500, 500), torch.nn.Linear(500, 1))

    def forward(self, x):
        time.sleep(0.02 * len(x))
        return super().forward(x)
