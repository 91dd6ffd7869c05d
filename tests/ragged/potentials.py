"""A user's PyTorch models whose outputs can be worked out by hand. The forces are the energy's gradient."""

import torch


class Joined(torch.nn.Module):
    def __init__(self, stiffness=0.5):
        super().__init__()
        self.stiffness = torch.nn.Parameter(torch.tensor(stiffness))

    def forward(self, x, x_batch, weight, edges=None):
        x.requires_grad_()
        energy = torch.zeros(len(weight)).index_add(0, x_batch, self.stiffness * x.square().sum(-1))
        return self.outputs(x, energy)

    def outputs(self, x, energy):
        (slope,) = torch.autograd.grad(energy.sum(), x, create_graph=self.training)
        return {"force": -slope[..., :2], "holes": -slope[..., :2], "kind": slope, "energy": energy / 100}


class Padded(Joined):
    """Its padding has values that would spoil any score."""

    def forward(self, x, x_mask):
        x.requires_grad_()
        found = self.outputs(x, (self.stiffness * x.square().sum(-1) * x_mask).sum(-1))
        return found | {"force": found["force"] + 1e6 * (1 - x_mask[..., None])}


class OwnStep(Joined):
    def forward(self, batch):
        if "x_batch" in batch:
            found = super().forward(batch["x"], batch["x_batch"], batch["weight"])
        else:
            found = Padded.forward(self, batch["x"], batch["x_mask"])
        return {name: found[name] for name in ("force", "energy")}

    def training_step(self, batch, index):
        return (self(batch)["energy"] - batch["energy"]).square().mean()
