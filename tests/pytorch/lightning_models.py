"""LightningModules, as they are written for Lightning's own Trainer."""

import lightning
import torch
import torchmetrics
from torch import nn


class Classifier(lightning.LightningModule):
    def __init__(self, width=8, rate=0.05):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(5, width), nn.Tanh(), nn.Linear(width, 3))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.register_buffer("slow_bias", torch.zeros(3))
        self.seen = []

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = nn.functional.cross_entropy(self(x), y) * (1 + self.current_epoch / 10)
        self.log("train_loss", loss, on_epoch=True, prog_bar=True)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.slow_bias.lerp_(self.net[2].bias.detach(), 0.1)

    def validation_step(self, batch, batch_idx):
        x, y = batch
        scores = self(x)
        self.accuracy(scores, y)
        self.log_dict({"val/loss": nn.functional.cross_entropy(scores, y), "val/accuracy": self.accuracy})
        self.seen.append(len(x))

    def on_validation_epoch_end(self):
        self.log("seen", float(sum(self.seen)), reduce_fx="sum")
        self.seen.clear()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.hparams.rate, momentum=0.9)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.rate, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Gathering(Classifier):
    """Its hooks also work on a sharded model."""

    def on_before_optimizer_step(self, optimizer):
        self.log("gradient", self.net[0].weight.grad.norm())

    def on_train_batch_end(self, outputs, batch, batch_idx):
        bias = self.net[2].bias.detach()
        self.slow_bias.lerp_(bias.full_tensor() if hasattr(bias, "full_tensor") else bias, 0.1)


class Manual(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


class OwnUpdate(Classifier):
    def optimizer_step(self, *arguments):
        super().optimizer_step(*arguments)


class Hooked(Classifier):
    """Its hooks change the batch, the rate and the weights, so each must run as often as under Lightning."""

    def __init__(self):
        super().__init__()
        self.register_buffer("largest_index", torch.tensor(-torch.inf))
        self.drop = nn.Dropout()

    def on_train_start(self):
        self.drop.eval()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return 3 * batch[0] - 1, batch[1]

    def on_train_epoch_start(self):
        self.optimizers(use_pl_optimizer=False).param_groups[0]["lr"] *= 0.5

    def on_train_batch_start(self, batch, batch_idx):
        self.optimizers(use_pl_optimizer=False).param_groups[0]["lr"] *= 1.1

    def training_step(self, batch, batch_idx):
        self.largest_index.clamp_(min=batch_idx)
        return super().training_step((self.drop(batch[0]), batch[1]), batch_idx)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.rate)


class Unfreezing(Classifier):
    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch > 0)
