"""Plans ResNet-1001 and trains it on two stages, with synthetic images.

python -m benchmarks pipeline_deep [--plan-only] [--stages N ...] [--epochs N]
"""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.pipeline.common import MODELS, images, run_ranks
from benchmarks.results import at_most, report
from hpcdl.train.task import Task

BATCH, MICROBATCHES = 16, 4


def plan(task, counts):
    """From the built model to the cuts: opening its graph, timing its layers and balancing."""
    from hpcdl.data.feed import Feed
    from hpcdl.frameworks.keras.pipeline import cuts, tracing
    from hpcdl.frameworks.keras.pipeline.building import build_meta
    from hpcdl.spec.train import TrainSpec
    from hpcdl.train.inputs import open_split

    spec = TrainSpec.model_validate(task.spec)
    dataset = open_split(spec.data, "train")
    samples = next(Feed(dataset, ["x", "y"], 0, [0]).epoch(BATCH // MICROBATCHES))
    started = time.perf_counter()
    model = build_meta(spec, dataset.shapes, samples).model
    print(f"Keras built {len(model.layers):,} layers and their optimizer in {time.perf_counter() - started:.1f} s")
    for stages in counts:
        started, working = time.perf_counter(), time.process_time()
        graph = tracing.graph_of(model, samples.arrays["x"], spec.model)
        cuts.check_room(graph, stages)
        chosen = cuts.balanced(graph, samples.arrays["x"], stages, 4 * stages, 1)
        seconds, note = time.perf_counter() - started, f"{time.process_time() - working:.2f} s of CPU"
        print(f"the second of {stages} stages begins at {graph.calls[chosen[0]].name}")
        report(f"Planning ResNet-1001 for {stages} stages", seconds, "s", at_most(5), note)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", type=int, nargs="*", default=[2, 48], help="the plans to time")
    parser.add_argument("--plan-only", action="store_true")
    parser.add_argument("--epochs", type=int, default=6, help="of one step each")
    parser.add_argument("--task", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.task:
        plan(Task.read(options.task), options.stages)
        return
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        spec = {"data": images(folder, BATCH), "model": f"{MODELS}:resnet1001", "inputs": "x", "targets": "y"}
        spec |= {"batch_size": BATCH, "partitions": 2, "microbatches": MICROBATCHES, "epochs": options.epochs}
        Task("train", spec | {"checkpoint_every": 10**9}, folder, folder / "work").write(folder / "task.json")
        if options.stages:
            run_ranks(1, "-m", __spec__.name, "--task", folder / "task.json", "--stages", *options.stages)
        if not options.plan_only:
            started = time.perf_counter()
            run_ranks(2, "-m", "hpcdl.train", folder / "task.json", idle_cores=False)
            size = (folder / "model.keras").stat().st_size
            what = f"Training it for {options.epochs} steps on two stages, from start to end"
            report(what, time.perf_counter() - started, "s", note=f"`model.keras` has {size / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
