"""Which device TensorFlow computes on, and why it is not a GPU."""

import re

from hpcdl.errors import HpcdlError
from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import tf
from hpcdl.train.device import CPU, on_cpu
from hpcdl.train.group import Group

_NO_GPU = re.compile(r"cuInit|hipInit|dlopen|dynamic library|(cuda|kernel) driver|Ignoring visible gpu", re.IGNORECASE)


def device_in_use(wanted: str) -> tuple[str, list[str]]:
    """The name of the device that TensorFlow uses, and any warnings about it. `wanted` is `train.device`."""
    if backend.ON_GPU:
        details = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])
        return f"GPU ({details.get('device_name', 'of unknown make')})", []
    if tf.test.is_built_with_gpu_support():
        reason = "finds no GPU, or not CUDA's libraries, which come with pip install 'tensorflow[and-cuda]'"
        reason += "".join(f" (it says: {words})" for words in _complaints()[:1])
    else:
        reason = "was built without support for GPUs"
    return CPU, on_cpu(wanted, f"TensorFlow {tf.__version__} {reason}")


def _complaints() -> list[str]:
    """What TensorFlow wrote about GPUs as it started, without the time and the place in its source."""
    return [line.split("] ", 1)[-1].strip() for line in backend.START_UP_LINES if _NO_GPU.search(line)]


def multiply_and_sum(group: Group) -> tuple[str, list[str]]:
    name, warnings = device_in_use("auto")
    product = tf.matmul(tf.ones((64, 64)), tf.ones((64, 64)))
    if (total := group.sum(product.numpy()[0])[0]) != 64 * group.size:
        raise HpcdlError(f"TensorFlow on {name} gave {total:g} where {64 * group.size} is right")
    return name, warnings
