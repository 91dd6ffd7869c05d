"""`score.py DATASET WITH WITHOUT OUT`: mean average precision on the test maps, for each seed and for a fixed guess."""

import json
import sys
import warnings
from pathlib import Path

import numpy as np

import hpcdl

OVERLAPS = {"map_10": 0.1, "map_50": 0.5}
BOXES_PER_MAP, MAPS_AT_ONCE = 20, 32


def overlap(box, others):
    """Intersection over union."""
    shared = np.clip(np.minimum(box[2:4], others[:, 2:4]) - np.maximum(box[:2], others[:, :2]), 0, None).prod(axis=1)
    return shared / (np.prod(box[2:4] - box[:2]) + (others[:, 2:4] - others[:, :2]).prod(axis=1) - shared)


def decode(cells, size):
    """One map's likeliest boxes as rows of corners, class and confidence, without those that repeat a likelier one."""
    centre = (np.stack(np.indices(cells.shape[:2]), axis=-1) + cells[..., :2]) * size
    half = 2 ** np.clip(cells[..., 2:4], -10, 10) * size / 2
    found = np.dstack([centre - half, centre + half, cells[..., 5:].argmax(axis=-1), cells[..., 4]]).reshape(-1, 6)
    kept = np.empty((0, 6))
    for box in found[np.argsort(-found[:, 5])[:BOXES_PER_MAP]]:
        if not (overlap(box, kept[kept[:, 4] == box[4]]) > 0.3).any():
            kept = np.vstack([kept, box])
    return kept


def average_precision(found, truth, kind, least):
    """The area under the envelope of precision against recall. A true box counts for one found box only."""
    left = [boxes[boxes[:, 4] == kind] for boxes in truth]
    total, hits = sum(map(len, left)), []
    ranked = [(number, box) for number, boxes in enumerate(found) for box in boxes[boxes[:, 4] == kind]]
    for number, box in sorted(ranked, key=lambda entry: -entry[1][5]):
        overlaps = overlap(box, left[number])
        hits.append(overlaps.max(initial=0) >= least)
        if hits[-1]:
            left[number] = np.delete(left[number], overlaps.argmax(), axis=0)
    precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    return float(np.dot(np.maximum.accumulate(precision[::-1])[::-1], hits) / total)


def mean_average_precision(found: list[np.ndarray], truth: np.ndarray) -> dict[str, float]:
    kinds = np.unique(truth[truth[..., 4] >= 0][:, 4])
    return {
        name: float(np.mean([average_precision(found, truth, kind, least) for kind in kinds]))
        for name, least in OVERLAPS.items()
    }


def detect(member: Path, dataset: Path, numbers: np.ndarray) -> list[np.ndarray]:
    """The boxes that one trained network finds on each of these test maps."""
    model, maps, found = hpcdl.load_model(member), hpcdl.open_dataset(dataset, "test", raw=True), []
    for start in range(0, len(numbers), MAPS_AT_ONCE):
        cells = model.predict(maps.take(numbers[start : start + MAPS_AT_ONCE], ["image"]))["boxes"]
        found += [decode(each, maps.shapes["image"][1] / len(each)) for each in cells]
    return found


def true_boxes(dataset: Path, split: str) -> np.ndarray:
    maps = hpcdl.open_dataset(dataset, split, raw=True)
    return maps.take(range(len(maps)), ["boxes"])["boxes"].astype(float)


def main(dataset: Path, with_unlabelled: Path, without: Path, out: Path) -> None:
    # The output for `boxes` is a grid of cells, and is meant to have another shape than its target.
    warnings.filterwarnings("ignore", "the model gives the shape")
    truth = true_boxes(dataset, "test")
    labelled = np.flatnonzero((truth[..., 4] >= 0).any(axis=1))
    found = {
        name: [detect(member, dataset, labelled) for member in sorted(ensemble.glob("[0-9]*"))]
        for name, ensemble in {"with_unlabelled": with_unlabelled, "labelled_only": without}.items()
    }
    known = true_boxes(dataset, "train").reshape(-1, 5)
    guess = known[known[:, 4] >= 0][:BOXES_PER_MAP]
    found["fixed_guess"] = [[np.column_stack([guess, -np.arange(len(guess))])] * len(labelled)]

    results = {}
    print(f"{f'mAP on {len(labelled)} unseen maps':42}" + "".join(f"{f'IoU {each}':26}" for each in OVERLAPS.values()))
    labels = ("trained with the unlabelled maps", "trained without them", "the first training boxes, on every map")
    for label, (name, seeds) in zip(labels, found.items(), strict=True):
        scores = [mean_average_precision(boxes, truth[labelled]) for boxes in seeds]
        results[name] = {key: float(np.mean([each[key] for each in scores])) for key in OVERLAPS} | {"seeds": scores}
        print(f"  {label:40}" + "".join(f"{summary([each[key] for each in scores]):26}" for key in OVERLAPS))
    (out / "results.json").write_text(json.dumps(results))


def summary(values: list[float]) -> str:
    """The mean over the seeds, and their range if there are several."""
    return f"{np.mean(values):.2f}" + (f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else "")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
