"""`simulate.py SPLIT SEED MAPS HEIGHT WIDTH EVERY FILE`: synthetic weather maps, of which one in EVERY has boxes.

The layout is ExtremeWeather's. A box is ymin, xmin, ymax, xmax and class, and unused rows hold -1.
"""

import sys

import h5py
import numpy as np
import weather

split, (seed, maps, height, width, every), path = sys.argv[1], map(int, sys.argv[2:7]), sys.argv[7]
rng = np.random.default_rng([seed, ("train", "test").index(split)])


def boxes_of(kind, mask):
    """An event that crosses the date line gets a box on each side."""
    columns = np.flatnonzero(mask.any(axis=0))
    for part in np.split(columns, np.flatnonzero(np.diff(columns) > width // 2) + 1):
        rows = np.flatnonzero(mask[:, part].any(axis=1))
        yield rows[0], part[0], rows[-1] + 1, part[-1] + 1, kind - 1


with h5py.File(path, "w") as file:
    images = file.create_dataset("images", (maps, len(weather.CLIMATE), height, width), "float32")
    boxes = np.full((maps, 15, 5), -1, "int16")
    for time in range(maps):
        variables, events = weather.snapshot(rng, height, width)
        images[time] = list(variables.values())
        if time % every == 0:
            for row, box in enumerate(box for event in events for box in boxes_of(*event)):
                boxes[time, row] = box
    file["boxes"] = boxes
