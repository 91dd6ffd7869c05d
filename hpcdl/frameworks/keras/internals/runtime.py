"""What TensorFlow knows of its devices and kernels."""

from hpcdl.frameworks.keras.backend import ON_GPU


def gpu_memory() -> int | None:
    """The bytes that this rank may use of its GPU, if it has one."""
    from tensorflow.python.client.device_lib import list_local_devices

    return max(d.memory_limit for d in list_local_devices() if d.device_type == "GPU") if ON_GPU else None


def uses_onednn() -> bool:
    from tensorflow.python.util._pywrap_util_port import IsMklEnabled

    return bool(IsMklEnabled())
