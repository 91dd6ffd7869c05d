"""One rank of the PyTorch step benchmark: `torch_step_ranks MODEL DATASET STEPS VARIANT…`.

It takes turns between the variants, so that all see the same machine, and writes their times beside the dataset.
"""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import torch_models
from benchmarks.torch_models import ROWS, build
from hpcdl import open_dataset
from hpcdl.frameworks import torch as framework
from hpcdl.frameworks.torch.backend import torch
from hpcdl.frameworks.torch.device import own_device
from hpcdl.frameworks.torch.distributed import GlooGroup, process_group
from hpcdl.spec.train import TrainSpec
from hpcdl.train.checkpoint import Position
from hpcdl.train.control import StopRequest
from hpcdl.train.learner import Setup
from hpcdl.train.loop import Training
from hpcdl.train.task import Task
from tests.train.launches import supervisor

WARM_UP = 2
RATE = 1e-4
mse = torch.nn.functional.mse_loss


class Variants:
    """Each public method returns a function that does one step or one epoch."""

    def __init__(self, name, data, group):
        self._name, self._data, self._group = name, data, group
        self.device = own_device("auto" if group.size == 1 else "cpu")
        samples = open_dataset(data)[:]
        self._x, self._y = (torch.tensor(samples[field]) for field in "xy")
        process_group(group, self.device)

    def hpcdl(self):
        training = self._training()
        learner = training.context.learner
        learner.begin(Position(), training=True)
        share = next(learner.data.feed().epoch(ROWS * self._group.size))
        return lambda: training.step(learner.load(share))

    def hpcdl_epoch(self):
        training = self._training()
        return lambda: training._epoch(training.context.position.epoch)

    def alone(self):
        return self._step(build(self._name), fused=True)

    def stock_ddp(self):
        """The allocator is set as a process starts, so a child with its defaults makes the steps on this core."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = self._group.broadcast(probe.getsockname()[1])
        environment = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "RANK": str(self._group.rank)}
        environment["WORLD_SIZE"] = str(self._group.size)
        command = [sys.executable, "-m", __spec__.name, "--stock", self._name, self._data]
        child = subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)

        def step():
            child.stdin.write(b"\n")
            if not child.stdout.readline():
                sys.exit("the process for stock DDP has ended")

        return step

    def serve_stock_ddp(self):
        step = self._step(torch.nn.parallel.DistributedDataParallel(build(self._name)))
        for _ in sys.stdin:
            step()
            print(flush=True)

    def tuned_ddp(self):
        model = torch.nn.parallel.DistributedDataParallel(build(self._name), gradient_as_bucket_view=True)
        return self._step(model, fused=True)

    def bare_epoch(self):
        """The batches lie in pinned memory, and the loss is never read."""
        model = build(self._name).to(self.device.torch)
        optimizer = torch.optim.Adam(model.parameters(), RATE, fused=True)
        pin = torch.Tensor.pin_memory if self.device.collectives else torch.Tensor.clone
        batches = [(pin(x), pin(y)) for x, y in zip(self._x.split(ROWS), self._y.split(ROWS), strict=True)]

        def epoch():
            for batch in batches:
                x, y = (tensor.to(self.device.torch, non_blocking=True) for tensor in batch)
                optimizer.zero_grad()
                mse(model(x), y).backward()
                optimizer.step()

        return epoch

    def lightning_epoch(self):
        """With its defaults for DDP and Adam, and without logger, checkpoints or progress bar."""
        import lightning
        from lightning.pytorch.plugins.environments import LightningEnvironment

        class Module(lightning.LightningModule):
            def __init__(self, model):
                super().__init__()
                self.model = model

            def training_step(self, batch, index):
                return mse(self.model(batch[0]), batch[1])

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters(), RATE)

            def on_train_epoch_start(self):
                self.started = time.perf_counter()

            def on_train_epoch_end(self):
                self.seconds = time.perf_counter() - self.started

        os.environ["LOCAL_RANK"] = str(self._group.rank)
        module = Module(build(self._name))
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(self._x, self._y), ROWS, shuffle=True)
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)

        def epoch():
            layout = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "plugins": [LightningEnvironment()]}
            lightning.Trainer(max_epochs=1, **layout, **quiet).fit(module, loader)
            return module.seconds

        return epoch

    def _step(self, model, **options):
        optimizer, x, y = torch.optim.Adam(model.parameters(), RATE, **options), self._x[:ROWS], self._y[:ROWS]

        def step():
            optimizer.zero_grad()
            mse(model(x), y).backward()
            optimizer.step()

        return step

    def _training(self):
        folder = Path(self._data).parent
        spec = {"data": self._data, "model": f"{torch_models.__file__}:build", "args": {"name": self._name}}
        spec |= {"inputs": "x", "targets": "y", "loss": "mse", "optimizer": {"lr": RATE}, "epochs": 10**6}
        spec |= {"batch_size": ROWS * self._group.size, "checkpoint_every": "1h"}
        spec |= {"device": "auto" if self.device.collectives else "cpu"}
        task = Task(
            "train", spec, folder, folder / "work", progress=supervisor() / "progress", stop=supervisor() / "stop"
        )
        setup = Setup(TrainSpec.model_validate(spec), task, self._group)
        return Training.in_one_group(framework, setup, StopRequest(task.stop))


def main(name, data, steps, *labels):
    group = framework.world()
    if group.size > 1:
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[group.rank]})
    made = Variants(name, data, group)
    variants = {label: getattr(made, label)() for label in labels}
    times = {label: [] for label in variants}
    for _ in range(WARM_UP + int(steps)):
        for label, run in variants.items():
            group.barrier()
            started = time.perf_counter()
            own_seconds = run()
            if made.device.collectives:
                getattr(torch, made.device.torch.type).synchronize()
            # It has ended when the slower rank has ended it.
            times[label].append(max(group.all_gather(own_seconds or time.perf_counter() - started)))
    if group.leads:
        Path(data).with_name("times.json").write_text(
            json.dumps({label: all[WARM_UP:] for label, all in times.items()})
        )


if __name__ == "__main__":
    Variants(*sys.argv[2:], GlooGroup()).serve_stock_ddp() if sys.argv[1] == "--stock" else main(*sys.argv[1:])
