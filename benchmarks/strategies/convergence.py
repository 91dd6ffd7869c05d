"""Each strategy's last validation loss beside `sync`'s, on real data, for the same samples and over three seeds.

python -m benchmarks convergence [--groups 4] [--data climate jets jets_sgd] [--only STRATEGY…]
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import iris_sample_data

from benchmarks.machine import ROOT
from benchmarks.results import at_most, report, report_text
from benchmarks.strategies.common import MODELS, converted, train

SEEDS = (0, 1, 2)


def climate(folder):
    """The demo's dataset and training."""
    year = {"source": "air_temperature", "normalize": "standardize"}
    data = converted(
        folder,
        files=str(Path(iris_sample_data.path, "A1B_north_america.nc")),
        fields={"past": year | {"window": 4}, "next": year | {"shift": 4}},
        split={"train": 0.7, "val": 0.1, "test": 0.2},
    )
    model = f"{ROOT}/workflows/climate_forecast/model_keras.py:build"
    return {"data": data, "model": model, "inputs": "past", "targets": "next", "epochs": 20, "batch_size": 16}


def jets(folder):
    """Whether a collision has jets, from its muons and missing momentum."""
    fields = {
        "muons": {"source": ["events/Muon_Px", "events/Muon_Py"], "pad": 2, "normalize": "standardize"},
        "missing": {"source": ["events/MET_px", "events/MET_py"], "normalize": "standardize"},
        "jets": {"source": "events/NJet", "map": f"{MODELS.with_name('labels.py')}:has_jets"},
    }
    file = ROOT.parent / "shared/corpus/root/uproot-HZZ.root"
    data = converted(folder, files=str(file), fields=fields, split={"train": 0.75, "val": 0.25})
    wiring = {"inputs": ["muons", "missing"], "targets": "jets"}
    return {"data": data, "model": f"{MODELS}:classifier", "epochs": 20, "batch_size": 32} | wiring


def jets_sgd(folder):
    return jets(folder) | {"args": {"optimizer": "sgd"}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=4)
    parser.add_argument("--data", nargs="+", default=["climate", "jets"], choices=["climate", "jets", "jets_sgd"])
    parser.add_argument("--only", nargs="+", default=["downpour", "hybrid", "local_sgd", "easgd"])
    parser.add_argument("--period", type=int)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder, results = Path(temporary), {}
        bases = {name: globals()[name](folder / name) | {"xla": False} for name in options.data}
        for strategies, sizes in ((["sync"], [1]), (options.only, [1] * options.groups)):
            keys = [(name, strategy, seed) for name in bases for strategy in strategies for seed in SEEDS]
            period = {"period": options.period} if options.period and len(sizes) > 1 else {}
            specs = [bases[name] | {"strategy": strategy, "seed": seed} | period for name, strategy, seed in keys]
            results |= dict(zip(keys, train(folder / strategies[0], specs, sizes), strict=True))
    over_sync, firsts = {}, {}
    for name in bases:
        for strategy in ["sync", *options.only]:
            runs = [results[name, strategy, seed] for seed in SEEDS]
            losses = [lines[-1]["val_loss"] for lines in runs]
            ratios = [
                loss / results[name, "sync", seed][-1]["val_loss"] for seed, loss in zip(SEEDS, losses, strict=True)
            ]
            first = statistics.mean(lines[0]["val_loss"] for lines in runs)
            over_sync[name, strategy], firsts[name, strategy] = ratios, first
            staleness = statistics.mean(line.get("staleness_mean", 0) for lines in runs for line in lines)
            print(
                f"{name:8} {strategy:9} val_loss {first:.4g} at first, {statistics.mean(losses):.4g} at the end; "
                f"over sync's {statistics.mean(ratios):.3f} ({' '.join(f'{ratio:.3f}' for ratio in ratios)}); "
                f"staleness {staleness:.1f}"
            )
    for strategy in options.only:
        worst = max(max(over_sync[name, strategy]) for name in bases)
        means = ", ".join(f"{name} {statistics.mean(over_sync[name, strategy]):.3f}" for name in bases)
        report(f"`{strategy}`: last loss over `sync`'s, at worst", worst, aim=at_most(1.1), note=f"means: {means}")
    name, strategies = options.data[-1], ["sync", *options.only]
    report_text(f"Loss on {name} after one epoch", ", ".join(f"`{one}` {firsts[name, one]:.3g}" for one in strategies))


if __name__ == "__main__":
    main()
