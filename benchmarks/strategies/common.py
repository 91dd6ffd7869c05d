"""What the benchmarks of strategies share. They start groups as the tests do, many trainings to one start."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py

from hpcdl.data.convert import Conversion, convert
from hpcdl.spec.convert import ConvertSpec
from tests.train.cluster_launches import cluster_launch, run_clusters
from tests.train.launches import Launch, run_together

MODELS = Path(__file__).resolve().with_name("models.py")


def converted(folder, **keys):
    (folder / "out").mkdir(parents=True)
    with ThreadPoolExecutor(1) as pool:
        conversion = Conversion(base=folder, out=folder / "out", work=folder / "work", executor=pool, workers=1)
        convert(ConvertSpec.model_validate(keys), conversion)
    return str(folder / "out")


def synthetic(folder, *, validated=True, **arrays):
    folder.mkdir()
    with h5py.File(folder / "data.h5", "w") as file:
        file.update(arrays)
    fields = {name: {"source": name} for name in arrays}
    split = {"split": {"train": 0.98, "val": 0.02}} if validated else {}
    return converted(folder, files=str(folder / "data.h5"), fields=fields, **split)


def train(folder, specs, sizes):
    """The lines of metrics.jsonl for each spec. With one size, the specs are for `sync`."""
    if len(sizes) == 1:
        launches = [Launch.of(folder / str(number), spec) for number, spec in enumerate(specs)]
        run_together(sizes[0], launches)
    else:
        launches = [cluster_launch(folder / str(number), spec, sizes) for number, spec in enumerate(specs)]
        run_clusters(launches, folder / "log", seconds=3000)
    return [launch.history(timing=True) for launch in launches]
