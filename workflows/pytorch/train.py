"""An ordinary DistributedDataParallel script, as written for torchrun. It goes on from its own checkpoint."""

import argparse
import json
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--data", type=Path, required=True)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--epochs", type=int, default=20)
args = parser.parse_args()

on_gpu = torch.cuda.is_available()
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else "cpu"
dist.init_process_group("nccl" if on_gpu else "gloo")
torch.manual_seed(0)

arrays = np.load(args.data / "spectra.npz")
spectra, position = (torch.from_numpy(arrays[name]).to(device) for name in ("spectra", "position"))
dataset = TensorDataset(spectra[1024:], position[1024:])
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=64, sampler=sampler)

model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)).to(device)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
checkpoint, done = args.out / "checkpoint.pt", 0
if checkpoint.exists():
    saved = torch.load(checkpoint, map_location=device)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    done = saved["epoch"]
    print(f"resuming after epoch {done}", flush=True)
parallel = nn.parallel.DistributedDataParallel(model)

for epoch in range(done + 1, args.epochs + 1):
    sampler.set_epoch(epoch)
    for x, y in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(parallel(x), y).backward()
        optimizer.step()
    if dist.get_rank() == 0:
        # Renamed when whole, so that a kill never leaves half a checkpoint.
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}
        torch.save(state, args.out / "checkpoint.partial")
        os.replace(args.out / "checkpoint.partial", checkpoint)
        print(f"epoch {epoch}/{args.epochs}", flush=True)

if dist.get_rank() == 0:
    with torch.no_grad():
        loss = nn.functional.mse_loss(model(spectra[:1024]), position[:1024]).item()
    (args.out / "results.json").write_text(json.dumps({"val_loss": loss, "ranks": dist.get_world_size()}))
dist.destroy_process_group()
