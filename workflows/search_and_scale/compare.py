"""`compare.py DATASET SMALL SCALED UNSCALED OUT`: the three trainings' last losses, beside that of guessing a mean."""

import json
import sys
from pathlib import Path

import hpcdl

dataset, *folders, out = map(Path, sys.argv[1:])
names = {"small": "the best trial", "scaled": "large, with lr_scaling", "unscaled": "large, without"}
last = {
    name: json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    for name, folder in zip(names, folders, strict=True)
}
splits = (hpcdl.open_dataset(dataset, split) for split in ("train", "val"))
train, val = (split.take(range(len(split)), ["line"])["line"] for split in splits)
losses = {name: line["val_loss"] for name, line in last.items()}
losses["mean"] = float(((val - train.mean(axis=0)) ** 2).mean())
(out / "results.json").write_text(json.dumps(losses))
print(f"{'':24}{'batch':>6}{'epochs':>8}{'val_loss':>10}")
for name, line in last.items():
    excess = "" if name == "small" else f"{line['val_loss'] / last['small']['val_loss'] - 1:+8.1%}"
    print(f"{names[name]:24}{line['batch_size']:6}{line['epoch']:8}{line['val_loss']:10.4f}{excess}")
print(f"{'the training mean':38}{losses['mean']:10.4f}")
