"""The limit of the step benchmark. As `step_time_limit.py MODEL`, it takes a step for each line that it reads."""

import sys


def limit(name, xla, data=None):
    """Keras's own step as one compiled function, on a rank's share, with no communication at all."""
    import numpy as np
    import tensorflow as tf
    from step_time_models import ROWS, SHAPES, build

    rng = np.random.default_rng(0)
    data = data or tuple(rng.standard_normal((ROWS, *shape), "float32") for shape in (SHAPES[name], (1,)))
    step = tf.function(build(name).train_step, jit_compile=xla)
    return lambda: float(step(data)["loss"])


if __name__ == "__main__":
    steps = {"graph": limit(sys.argv[1], False), "XLA": limit(sys.argv[1], True)}
    for line in sys.stdin:
        print(steps[line.strip()](), flush=True)
