"""Sees which of TensorFlow's variables Python code reads and writes, whether it is run or traced."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from hpcdl.frameworks.keras.backend import Variable
from hpcdl.frameworks.keras.patching import Around, wrapping

from tensorflow.python.ops.resource_variable_ops import ResourceVariable, UninitializedVariable  # isort: skip

VARIABLE_KINDS = (ResourceVariable, UninitializedVariable)
"""TensorFlow's classes of variables. The second is made while a function is traced, as when `fit` builds a model."""
_WRITES = ("assign", "assign_add", "assign_sub", "scatter_update", "scatter_add", "scatter_sub", "scatter_nd_update")
_READS = ("_read_variable_op", "sparse_read")


def intercepting(around: Around, *, reads: bool = False, made_in_traces: bool = False) -> AbstractContextManager[None]:
    """A block in which each write of a variable goes through `around`, and with `reads` each read too."""
    kinds, names = VARIABLE_KINDS if made_in_traces else [ResourceVariable], _WRITES + _READS * reads
    places = [(kind, name, around) for kind in kinds for name in names]
    # A pipeline's variables that are on another rank have their own way to be assigned.
    places += [(kind, "assign", around) for kind in ResourceVariable.__subclasses__() if "assign" in vars(kind)]
    return wrapping(*places)


@contextmanager
def watching(*, reads: bool = False, made_in_traces: bool = False) -> Iterator[dict[int, Variable]]:
    """Collects, by id, the storage of the variables that the block writes, or also reads."""
    seen: dict[int, Variable] = {}

    def note(method: Callable[..., Any], variable: Variable, /, *arguments: Any, **options: Any) -> Any:
        seen[id(variable)] = variable
        return method(variable, *arguments, **options)

    with intercepting(note, reads=reads, made_in_traces=made_in_traces):
        yield seen
