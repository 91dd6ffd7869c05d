import torch
from torch import nn

from tests.rollout.series import GRID, first_weights


class Network(nn.Module):
    def __init__(self, dropout=0.0, outputs=1):
        super().__init__()
        self.values, self.dropout = nn.ParameterList(map(torch.tensor, first_weights())), nn.Dropout(dropout)
        self.outputs = outputs

    def forward(self, past, sun):
        hidden = torch.tanh(torch.cat([past.flatten(1), sun], 1) @ self.values[0] + self.values[1])
        output = (self.dropout(hidden) @ self.values[2] + self.values[3]).reshape(-1, *GRID, 2)
        return output if self.outputs == 1 else (output, output)


class OwnStep(Network):
    def training_step(self, batch, index):
        return (self(*batch[0]) - batch[1]).square().mean()


def build(**options):
    return Network(**options)


def weighted_squares(output, target, weight=None):
    return ((output - target).square() * weight).mean()


def squares(output, target):
    return ((output[0] if isinstance(output, tuple) else output) - target).square().mean()
