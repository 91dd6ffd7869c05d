"""benchmarks/recovery/chaos.py, with a model for the NumPy learner."""

import numpy as np

from benchmarks.recovery import chaos, trainings

MODEL = """
import os, time
from tests.numpy_framework import Network, Sgd

def build(shapes):
    return Network([*shapes["x"], 8, 1], Sgd(0.01, momentum=0.5), decay=0.9, noise=0.1)

def dawdle(sample, rng):
    if os.path.exists("slow"):
        time.sleep(0.005)
    return sample
"""


class Training(trainings.Training):
    def __init__(self, *arguments):
        super().__init__(*arguments, model=MODEL)

    def weights(self):
        with np.load(self.dir / "steps/fit/out/model.npz") as saved:
            return dict(saved)


chaos.Training = Training
chaos.main()
