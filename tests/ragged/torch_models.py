"""One graph network, which takes its batches in either form."""

import torch
from torch.nn import functional
from torch_geometric.nn import GraphConv, global_add_pool


class Network(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.convolution, self.dropout = GraphConv(3, 8), torch.nn.Dropout(dropout)
        self.nodes, self.graph = torch.nn.Linear(8, 5), torch.nn.Linear(8, 1)

    def forward(self, x, edges, x_batch, weight):
        hidden = self.dropout(self.convolution(x, edges).tanh())
        nodes, pooled = self.nodes(hidden), global_add_pool(hidden, x_batch, len(weight))
        return {
            "force": nodes[:, :2],
            "holes": nodes[:, :2],
            "kind": nodes[:, 2:],
            "energy": self.graph(pooled / 50)[:, 0],
        }


class Padded(Network):
    def forward(self, x, edges, x_mask, edges_mask):
        samples, longest = x_mask.shape
        edges = (edges + longest * torch.arange(samples)[:, None, None])[edges_mask > 0].T
        hidden = self.dropout(self.convolution(x.flatten(0, 1), edges).tanh()).reshape(samples, longest, -1)
        nodes, pooled = self.nodes(hidden), (hidden * x_mask[..., None]).sum(1)
        return {
            "force": nodes[..., :2],
            "holes": nodes[..., :2],
            "kind": nodes[..., 2:],
            "energy": self.graph(pooled / 50)[:, 0],
        }


class Unmasked(Padded):
    def forward(self, x, edges, x_mask, edges_mask):
        return super().forward(x, edges, torch.ones_like(x_mask), edges_mask)


class Normalizing(Network):
    def __init__(self):
        super().__init__()
        self.dropout = torch.nn.BatchNorm1d(8)


class OwnStep(Network):
    def __init__(self, targets):
        super().__init__()
        self.targets = targets

    def training_step(self, batch, index):
        outputs = self(*(batch[name] for name in ("x", "edges", "x_batch", "weight")))
        self.log("force_mae", functional.l1_loss(outputs["force"], batch["force"]), batch_size=len(batch["x"]))
        return sum(functional.mse_loss(outputs[name], batch[name]) for name in self.targets)


def quartic(output, target):
    return (output - target).pow(4).mean()
