"""Patches the functions and the imports of other packages."""

import functools
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

Around = Callable[..., Any]
"""A replacement, which is called with the original function and then its arguments."""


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
    """Wraps a function in every module of a package that has imported it by name."""
    wrapper = wrapped(original, around)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package and vars(module).get(original.__name__) is original:
            setattr(module, original.__name__, wrapper)


@contextmanager
def wrapping(*places: tuple[Any, str, Around]) -> Iterator[None]:
    """A block in which each of these (owner, name) is wrapped."""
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
    """Runs the imports of some packages through a function, when the script asks for them and no sooner."""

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
