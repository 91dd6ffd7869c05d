"""The loop that a PyTorch user would write for one process, and what a launch has left."""

import torch
from torch.nn import functional

from hpcdl import open_dataset
from hpcdl.usercode import load_function
from tests.train.launches import HERE

CODE = HERE.with_name("pytorch") / "models.py"


def spec_for(dataset, model, **keys):
    """41 samples in batches of 10 end with a batch of one, which leaves ranks without samples."""
    spec = {"data": dataset, "model": f"{CODE}:{model}", "inputs": "x", "targets": "y", "loss": "mse", "seed": 7}
    spec |= {"optimizer": {"name": "AdamW", "lr": 0.01}, "batch_size": 10, "epochs": 3, "shuffle": False} | keys
    return {key: value for key, value in spec.items() if value is not None}


def own_step(dataset, model, **keys):
    return spec_for(dataset, model, loss=None, optimizer=None, **keys)


def mse(model, batch):
    return functional.mse_loss(model(batch["x"]), batch["y"])


def batches(spec, split, dtype):
    arrays = open_dataset(spec["data"], split)[:]
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    tensors = {
        name: tensor.to(dtype) if tensor.is_floating_point() else tensor.long() for name, tensor in tensors.items()
    }
    for start in range(0, len(tensors["x"]), spec["batch_size"]):
        yield {name: tensor[start : start + spec["batch_size"]] for name, tensor in tensors.items()}


def train(spec, loss_of=mse, before_step=lambda model, optimizer, epoch, update: None):
    """The weights, and each epoch's loss and val_loss."""
    torch.set_num_threads(1)
    torch.manual_seed(spec["seed"])
    model = load_function(spec["model"])(**spec.get("args", {}))
    dtype, interval, scheduler = next(model.parameters()).dtype.to_real(), None, None
    if any(map(torch.nn.parameter.is_lazy, model.parameters())):
        model(torch.zeros(1, 5))
    if "optimizer" in spec:
        options = dict(spec["optimizer"])
        optimizer = getattr(torch.optim, options.pop("name"))(model.parameters(), **options)
    else:
        made, interval = model.configure_optimizers(), model.schedule
        optimizer, scheduler = {
            "epoch": lambda: (made[0][0], made[1][0]),
            "plateau": lambda: made,
            "step": lambda: (made["optimizer"], made["lr_scheduler"]["scheduler"]),
        }[interval]()
    history, update = [], 0
    for epoch in range(spec["epochs"]):
        sums = {"train": 0.0, "val": 0.0}
        for split in sums:
            model.train(split == "train")
            for batch in batches(spec, split, dtype):
                loss = loss_of(model, batch)
                sums[split] += loss.item() * len(batch["x"])
                if split == "train":
                    optimizer.zero_grad()
                    loss.backward()
                    if "clip_norm" in spec:
                        torch.nn.utils.clip_grad_norm_(model.parameters(), spec["clip_norm"])
                    before_step(model, optimizer, epoch, update)
                    optimizer.step()
                    update += 1
                    if interval == "step":
                        scheduler.step()
        history.append((sums["train"] / 41, sums["val"] / 11))
        if interval in ("epoch", "plateau"):
            scheduler.step(*[history[-1][1]] * (interval == "plateau"))
    return model.state_dict(), history


def weights(out):
    return torch.load(out / "model.pt", weights_only=True)


def difference(first, second):
    assert first and first.keys() == second.keys()
    return max(
        torch.where(first[name] == second[name], 0, first[name] - second[name]).abs().max().item() for name in first
    )
