"""A user's PyTorch modules and losses."""

import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint


def mlp(width=8, outputs=2, dropout=0.0):
    return nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, outputs))


def double():
    return mlp().double()


def lazy():
    return nn.Sequential(nn.LazyLinear(4), nn.Tanh(), nn.LazyLinear(2))


def normalized(momentum=0.5):
    """Normalizes the inputs themselves, so that its statistics can be worked out from the data."""
    return nn.Sequential(nn.BatchNorm1d(5, momentum=momentum), nn.Linear(5, 2))


class Odd(nn.Module):
    """Complex, tied, frozen, never used and sometimes used parameters, and a constant buffer with an infinity."""

    def __init__(self):
        super().__init__()
        self.first, self.again, self.frozen = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 5)
        self.again.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.spectral = nn.Parameter(torch.randn(3, dtype=torch.cfloat))
        self.unused, self.rare, self.last = nn.Linear(2, 2), nn.Linear(5, 5), nn.Linear(5, 2)
        self.register_buffer("ceiling", torch.tensor([torch.inf, 3.0]))

    def forward(self, x):
        hidden = self.again(self.frozen(self.first(x).tanh()).tanh())
        hidden = torch.fft.irfft(torch.fft.rfft(hidden) * self.spectral, 5)
        if (is_rare := x[:, :1] > 1.3).any():
            hidden = hidden + is_rare * self.rare(x)
        return self.last(hidden).minimum(self.ceiling)


class Recomputed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(5, 8), nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, x):
        return self.last(checkpoint(self.middle, self.first(x).tanh(), use_reentrant=True))


class TwoWays(nn.Module):
    def __init__(self, named=False):
        super().__init__()
        self.values, self.kinds, self.named = nn.Linear(7, 2), nn.Linear(7, 3), named

    def forward(self, x, side):
        both = torch.cat([x, side], 1)
        outputs = {"values": self.values(both), "kinds": self.kinds(both)}
        return outputs if self.named else tuple(outputs.values())


class Tagger(nn.Module):
    """Its classes are on the second axis, and the places in a sequence on the third."""

    def __init__(self, sparse=False):
        super().__init__()
        self.words = nn.Embedding(7, 3, sparse=sparse)

    def forward(self, tokens):
        return self.words(tokens).transpose(1, 2)


def unlabel_padding(sample, rng):
    return sample | {"tags": sample["tags"] - (sample["tokens"] == 0) * 100}


def quartic(output, target, weight=None):
    errors = (output - target).pow(4).mean(1)
    return (errors if weight is None else errors * weight).mean()


def largest_error(output, target):
    return (output - target).abs().amax(1).mean()


class Scheduled(nn.Module):
    def __init__(self, schedule, dropout=0.0, width=8):
        super().__init__()
        self.net, self.schedule = mlp(width, dropout=dropout), schedule

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        x, y = batch
        return {"loss": nn.functional.mse_loss(self(x), y), "mae": (self(x) - y).abs().mean()}

    def configure_optimizers(self):
        matrices, rest = ([p for p in self.parameters() if (p.dim() > 1) == wanted] for wanted in (True, False))
        optimizer = torch.optim.AdamW([{"params": matrices}, {"params": rest, "weight_decay": 0}], 0.01)
        if self.schedule == "epoch":
            return [optimizer], [lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)]
        if self.schedule == "plateau":
            return optimizer, lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
        parts = [lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
        scheduler = lr_scheduler.SequentialLR(optimizer, parts, [3])
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Forces(nn.Module):
    """Returns the gradient of an energy with respect to its input."""

    def __init__(self):
        super().__init__()
        self.energy = mlp(outputs=1)

    def forward(self, x):
        x.requires_grad_(True)
        return torch.autograd.grad(self.energy(x).sum(), x, create_graph=self.training)[0][:, :2]


class WholeBatch(nn.Linear):
    def __init__(self):
        super().__init__(5, 2)

    def training_step(self, batch, index):
        return nn.functional.mse_loss(self(batch["x"]), batch["y"])

    def predict_step(self, batch, index):
        return {"mean": self(batch["x"])}


class Forgetful(nn.Linear):
    def __init__(self):
        super().__init__(5, 2)

    def training_step(self, batch, index):
        self(batch[0])


def nothing():
    return "a model"


def by_sample(output, target):
    return (output - target).square()


def jitter(sample, rng):
    return sample | {"x": sample["x"] + rng.normal(size=5) / 10}
