"""The next map of a field, from its last two and the time of day or year."""

import torch
from torch import nn


class Emulator(nn.Module):
    """Each point has a learned cycle, and a small convolutional network moves the departures from it one step on."""

    def __init__(self, shapes, width=16):
        super().__init__()
        rows, *grid = shapes["past"]
        self.cycles = nn.Parameter(torch.zeros(5, *grid))
        self.change = nn.Sequential(
            nn.Conv2d(rows + 3, width, 3, padding=1, padding_mode="replicate"),
            nn.GELU(),
            nn.Conv2d(width, width, 3, padding=2, dilation=2, padding_mode="replicate"),
            nn.GELU(),
            nn.Conv2d(width, 1, 1),
        )
        for parameter in self.change[-1].parameters():
            nn.init.zeros_(parameter)  # so that the untrained model is persistence

    def forward(self, past, past_mask, clock):
        """`clock` has a sine and a cosine for each row of `past`, and then for the row to predict."""
        sin, cos = clock.unbind(-1)
        harmonics = torch.stack([torch.ones_like(sin), sin, cos, 2 * sin * cos, cos**2 - sin**2], dim=-1)
        usual = torch.einsum("brh,hyx->bryx", harmonics, self.cycles)
        departures = (past - usual[:, :-1]) * past_mask
        last = departures[:, -1:]
        phase = clock[:, -1, :, None, None].expand(-1, -1, *past.shape[2:])
        # From one row to the next, a field changes far less than its standard deviation.
        features = torch.cat([last, 5 * departures.diff(dim=1), past_mask[:, -1:], phase], dim=1)
        return (usual[:, -1:] + last + 0.2 * self.change(features)).squeeze(1)
