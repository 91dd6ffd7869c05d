"""Ways to put a function in another's place."""

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

Around = Callable[..., Any]
"""Is called with the original function, and then its arguments."""


def wrapped(original: Callable[..., Any], around: Around) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        return around(original, *arguments, **options)

    # Under a script's own tf.function, AutoGraph would otherwise rewrite all that this calls.
    wrapper.autograph_info__ = None  # type: ignore[attr-defined]
    return wrapper


def wrap(owner: Any, name: str, around: Around) -> None:
    setattr(owner, name, wrapped(getattr(owner, name), around))


def wrap_everywhere(original: Callable[..., Any], package: str, around: Around) -> None:
    """For a function that the modules of a package have imported by name."""
    wrapper = wrapped(original, around)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package and vars(module).get(original.__name__) is original:
            setattr(module, original.__name__, wrapper)


@contextmanager
def wrapping(*places: tuple[Any, str, Around]) -> Iterator[None]:
    """For the length of a block."""
    originals = [(owner, name, vars(owner).get(name)) for owner, name, _ in places]
    for place in places:
        wrap(*place)
    try:
        yield
    finally:
        for owner, name, original in reversed(originals):
            if original is None:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


class ImportWatch(importlib.abc.MetaPathFinder):
    """Has packages imported through a function of ours, when the script asks for them and has set their variables."""

    def __init__(self, arounds: Mapping[str, Around]) -> None:
        self._arounds, self._asking = dict(arounds), False
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._arounds or self._asking:
            return None
        self._asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asking = False
        if spec and spec.loader:
            wrap(spec.loader, "exec_module", self._arounds[name])
        return spec
