"""Variables without memory, so that every rank can build the whole model and keep only its stage.

A meta variable has a shape, a type and an identity, and graphs can be traced with it. It is *pending* until it is
first used or `fill`ed, and *absent* once it is known to belong to another rank.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

from hpcdl.frameworks.keras import backend
from hpcdl.frameworks.keras.backend import Tensor, Variable, keras, tf

from tensorflow.python.ops.resource_variable_ops import ResourceVariable, UninitializedVariable  # isort: skip


class RemoteAccess(Protocol):
    """Reads and writes the values of absent variables, on the rank that has them."""

    def read(self, variable: Variable) -> Tensor: ...

    def write(self, variable: Variable, value: np.ndarray) -> None: ...

    def traced(self, variable: Variable) -> None:
        """Called when a graph is given this variable, and so would fail when it runs."""


class _Pending(ResourceVariable):
    """A variable that gets its initial value when it is first used."""

    @property
    def handle(self) -> Tensor:
        return vars(self)["_handle"]

    @property
    def _handle(self) -> Tensor:
        """The handle through which TensorFlow's native code reads a variable, without calling any of its methods."""
        if tf.executing_eagerly():
            fill(self)
        return self.handle

    def _read_variable_op(self, *arguments: Any, **options: Any) -> Tensor:
        if tf.executing_eagerly():
            fill(self)
        return ResourceVariable._read_variable_op(self, *arguments, **options)

    def sparse_read(self, *arguments: Any, **options: Any) -> Tensor:
        if tf.executing_eagerly():
            fill(self)
        return ResourceVariable.sparse_read(self, *arguments, **options)

    def assign(self, *arguments: Any, **options: Any) -> Any:
        if tf.executing_eagerly():
            self.__class__ = ResourceVariable
        return ResourceVariable.assign(self, *arguments, **options)


class _Absent(ResourceVariable):
    """A variable whose value is on another rank."""

    @property
    def handle(self) -> Tensor:
        return vars(self)["_handle"]

    @property
    def _handle(self) -> Tensor:
        return tf.Variable(self._read_variable_op()).handle if tf.executing_eagerly() else self.handle

    def _read_variable_op(self, *arguments: Any, **options: Any) -> Tensor:
        if tf.executing_eagerly():
            return self.remote.read(self)
        self.remote.traced(self)
        return ResourceVariable._read_variable_op(self, *arguments, **options)

    def sparse_read(self, indices: Tensor, name: str | None = None) -> Tensor:
        return tf.gather(self._read_variable_op(), indices)

    def assign(self, value: Any, *arguments: Any, **options: Any) -> Any:
        if not tf.executing_eagerly():
            self.remote.traced(self)
            return ResourceVariable.assign(self, value, *arguments, **options)
        tensor = tf.ensure_shape(tf.convert_to_tensor(value, self.dtype), self.shape)
        self.remote.write(self, backend.view(tensor))
        return self


def empty(shape: Sequence[int], dtype: Any, name: str, *, trainable: bool = False) -> Variable:
    """A variable that gets its memory with its first `assign`."""
    with tf.init_scope():
        variable = UninitializedVariable(shape=tuple(shape), dtype=dtype, name=name, trainable=trainable)
    variable.__class__ = ResourceVariable
    return variable


def zero(variable: Variable) -> None:
    """Gives an `empty` variable memory. `assign` would insist on the shape that `take` left."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.zeros(variable.shape, variable.dtype))


def take(variable: Variable) -> Tensor:
    """Takes the value out of an `empty` variable, which is without memory again afterwards."""
    value = variable.read_value()
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=tf.zeros(0, variable.dtype))
    return value


@contextmanager
def deferred() -> Iterator[list[Variable]]:
    """A block whose new variables are left pending. It gives their list."""
    made: list[Variable] = []
    initialize = keras.Variable._initialize_with_initializer

    def defer(variable: Variable, initializer: Callable[..., Tensor]) -> None:
        if not _gives_the_same_later(initializer):
            initialize(variable, initializer)
            return
        shape, dtype = variable._shape, variable._dtype
        stored = variable._value = empty(shape, dtype, variable.name, trainable=variable.trainable)
        stored.__class__, stored.first_value = _Pending, lambda: initializer(shape, dtype=dtype)
        made.append(stored)

    keras.Variable._initialize_with_initializer = defer
    try:
        yield made
    finally:
        keras.Variable._initialize_with_initializer = initialize


def _gives_the_same_later(initializer: Any) -> bool:
    """Whether an initializer can be put off. Keras's own have drawn their seed; others may use a shared generator."""
    is_own = isinstance(initializer, keras.Initializer) and type(initializer).__module__.startswith("keras.")
    return is_own and isinstance(getattr(initializer, "seed", 0), int)


def fill(stored: Variable) -> None:
    """Gives a pending variable the value that an ordinary build would have given it."""
    if isinstance(stored, _Pending):
        stored.__class__ = ResourceVariable
        stored.assign(stored.first_value())


def make_absent(stored: Variable, remote: RemoteAccess) -> None:
    """Frees what memory the variable has, and makes it absent."""
    stored.__dict__.update(_handle=empty(stored.shape, stored.dtype, "absent").handle, remote=remote)
    stored.__class__ = _Absent


def is_pending(stored: Variable) -> bool:
    return isinstance(stored, _Pending)


def is_absent(stored: Variable) -> bool:
    return isinstance(stored, _Absent)


@contextmanager
def substituting(pairs: Sequence[tuple[Variable, Tensor]]) -> Iterator[None]:
    """A block in which layers find each tensor in the place of its Keras variable."""
    before = [variable._value for variable, _ in pairs]
    for variable, tensor in pairs:
        variable._value = tensor
    try:
        yield
    finally:
        for (variable, _), value in zip(pairs, before, strict=True):
            variable._value = value
