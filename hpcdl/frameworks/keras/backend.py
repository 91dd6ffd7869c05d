"""Sets TensorFlow up, and handles its tensors. Other modules take `keras` and `tf` from here, so set-up comes first."""

import ctypes
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from hpcdl.errors import HpcdlError
from hpcdl.train.learner import ALIGNMENT, aligned_empty
from hpcdl.train.long_import import long_import
from hpcdl.train.muting import muted

Tensor = Any
Variable = Any
Mode = Literal["eager", "graph", "xla"]
_WORTH_HANDING_OVER = 2**20


def _take_own_gpu() -> bool:
    gpus = tf.config.list_physical_devices("GPU")
    if gpus:
        own = gpus[int(os.environ.get("LOCAL_RANK", 0)) % len(gpus)]
        tf.config.set_visible_devices(own, "GPU")
        tf.config.experimental.set_memory_growth(own, True)
    return bool(gpus)


if (_wanted := os.environ.setdefault("KERAS_BACKEND", "tensorflow")) != "tensorflow":
    raise HpcdlError(f"KERAS_BACKEND is {_wanted}, but train and predict run on tensorflow; unset it for this step")
if (_cores := os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]).isdigit():
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", _cores)
    os.environ.setdefault("TF_NUM_INTEROP_THREADS", str(min(int(_cores), 2)))

with long_import(), muted() as START_UP_LINES:
    import keras
    import tensorflow as tf

    ON_GPU = _take_own_gpu()
if not keras.__version__.startswith("3."):
    raise HpcdlError(f"train and predict need Keras 3, but found Keras {keras.__version__}")
# One trace for each size of share is intended, and TensorFlow would warn of it.
tf.get_logger().addFilter(lambda record: "triggered tf.function retracing" not in str(record.msg))

CompileError = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError, tf.errors.InternalError)


def start_xla() -> None:
    """Compiles a trivial function, so that XLA prints its banners where nobody sees them."""
    with muted():
        tf.function(lambda x: x + 1, jit_compile=True, autograph=False)(tf.zeros(1))


def compiled(function: Callable[..., Any], mode: Mode) -> Callable[..., Any]:
    """Wraps a function of tensors so that it is traced once for each set of shapes. It may be given NumPy arrays."""
    if mode == "eager":
        return lambda *arguments: function(*keras.tree.map_structure(as_tensor, arguments))
    return tf.function(function, jit_compile=mode == "xla", autograph=False)


def as_tensor(value: Any) -> Any:
    return None if value is None else tf.convert_to_tensor(value)


def trace(function: Any, *arguments: Any) -> None:
    """Traces a `compiled` function without running it. An eager one is run."""
    getattr(function, "get_concrete_function", function)(*arguments)


def wait_for_device() -> None:
    if ON_GPU:
        tf.test.experimental.sync_devices()


def differentiate(objective: Callable[[], tuple[Tensor, Any]], variables: Sequence[Variable]) -> tuple[list, Any]:
    """Calls `objective` under a tape. Returns the gradients of its first result, and its second result."""
    with tf.GradientTape() as tape:
        value, extra = objective()
    return tape.gradient(value, variables), extra


def is_sparse(gradient: Tensor) -> bool:
    return isinstance(gradient, tf.IndexedSlices)


def sparse(values: Tensor, indices: Tensor, shape: Sequence[int]) -> Tensor:
    return tf.IndexedSlices(values, indices, tf.constant(list(shape), indices.dtype))


def storage(variable: Variable) -> Variable:
    """The TensorFlow variable that holds a Keras variable's value."""
    return variable.value if isinstance(variable, keras.Variable) else variable


def snapshot(variable: Variable) -> Tensor:
    """A variable's present value, for `assign` or `np.asarray`. On a CPU nothing is copied until it changes."""
    return variable.numpy() if ON_GPU else storage(variable).read_value()


def view(tensor: Tensor) -> np.ndarray:
    """A tensor's values, to be read only. On a CPU nothing is copied."""
    if ON_GPU or not len(tensor.shape) or tensor.dtype not in (tf.float32, tf.float64):
        return np.asarray(tensor)
    return np.asarray(memoryview(tensor))


def detached(value: Any) -> Any:
    """Copies a `snapshot` into an array of its own, which is faster than the copy that TensorFlow makes on a change."""
    return np.array(view(value)) if isinstance(value, tf.Tensor) else value


def handed_over(flat: np.ndarray) -> Tensor:
    """Turns an array into an argument for a `compiled` function without a copy. Nobody may use it afterwards."""
    if ON_GPU or flat.nbytes < _WORTH_HANDING_OVER:
        return flat
    if flat.ctypes.data % ALIGNMENT or not flat.flags.writeable:
        source, flat = flat, aligned_empty(flat.size, flat.dtype.name)
        flat[:] = source
    return tf.experimental.dlpack.from_dlpack(flat.__dlpack__())


def empty_like(variable: Variable) -> np.ndarray:
    return np.empty(tuple(variable.shape), storage(variable).dtype.as_numpy_dtype)


def settings_restorer() -> Callable[[], None]:
    """A function that puts back the global settings as they are now, and forgets all models."""
    experimental = tf.config.experimental
    settings = [
        (put, get())
        for get, put in (
            (keras.config.floatx, keras.config.set_floatx),
            (keras.config.epsilon, keras.config.set_epsilon),
            (keras.config.image_data_format, keras.config.set_image_data_format),
            (tf.config.functions_run_eagerly, tf.config.run_functions_eagerly),
            (experimental.tensor_float_32_execution_enabled, experimental.enable_tensor_float_32_execution),
        )
    ]

    def restore() -> None:
        for put, value in settings:
            put(value)
        keras.backend.clear_session()

    return restore


def seed_native_ops(seed: int) -> None:
    tf.random.set_seed(seed)


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _address(tensor: Tensor) -> int:
    capsule = tf.experimental.dlpack.to_dlpack(tensor)
    return _capsule_pointer(capsule, b"dltensor")[0]


def expose(tensors: Sequence[Tensor], *, gpu_aware_mpi: bool = False) -> tuple[list[Tensor], list[np.ndarray]]:
    """Lets MPI change tensors in place.

    Returns tensors of the same values, to be kept alive, and their flat buffers.

    A buffer is the tensor's own memory, even on a GPU if MPI can reach that; then only MPI may touch it.
    """
    if ON_GPU and not gpu_aware_mpi:
        arrays = [np.array(tensor) for tensor in tensors]
        return arrays, [array.reshape(-1) for array in arrays]
    kept, buffers = [], []
    spans: list[tuple[int, int]] = []
    for tensor in tensors:
        start, size = _address(tensor), tensor.shape.num_elements() * tensor.dtype.size
        # Weights that are added to each other get one tensor as their gradient, and it must not be summed twice.
        if any(start < other_end and other_start < start + size for other_start, other_end in spans):
            tensor = tf.raw_ops.DeepCopy(x=tensor)
            start = _address(tensor)
        spans.append((start, start + size))
        kept.append(tensor)
        buffers.append(np.frombuffer((ctypes.c_char * size).from_address(start), tensor.dtype.as_numpy_dtype))
    wait_for_device()
    return kept, buffers
