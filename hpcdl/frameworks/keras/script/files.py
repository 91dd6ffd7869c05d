"""Patches a script's file operations, so that only the leader changes files and the others can read them at once.

In the script's own code the ranks meet at each change, so none looks at a file while the leader is ahead or behind. In
callbacks and other threads, whose changes may hang on the clock, the others just leave them out.
"""

import builtins
import io
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import Any

from hpcdl.frameworks.keras.patching import wrap
from hpcdl.frameworks.keras.script.ranks import Ranks

_CHANGES: dict[ModuleType, dict[str, int]] = {
    os: {**dict.fromkeys(("mkdir", "makedirs", "remove", "unlink", "rmdir"), 0), "rename": 1, "replace": 1}
    | {"symlink": 1, "link": 1},
    shutil: {"rmtree": 0, **dict.fromkeys(("copy", "copy2", "copyfile", "copytree", "move"), 1)},
}
"""The functions that change a file, each with the position of the argument that names it."""
_PATH_OPTIONS = ("filepath", "export_dir", "file_prefix", "dst", "path", "name", "filename")
_CACHES = ("~/.cache", "~/.config", "~/.keras", "$XDG_CACHE_HOME", "$XDG_CONFIG_HOME", "$KERAS_HOME", "$MPLCONFIGDIR")
_DEVICES = ("/dev/null", "/dev/stdout", "/dev/stderr", "/dev/tty", "/dev/fd", "/proc")


class _Scope(threading.local):
    unshared = False
    in_callback = False


class Files:
    """The patched file operations of one rank."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks, self._scope = ranks, _Scope()
        caches = [os.path.expanduser(os.path.expandvars(folder)) for folder in _CACHES]
        self._own = {*_DEVICES, *(os.path.abspath(folder) for folder in caches if "$" not in folder)}
        """The paths that each rank uses for itself: devices, libraries' caches, and what `tempfile` has made."""
        self._own -= set(_with_parents(os.getcwd()))
        self._written: set[str] = set()
        """Files that all ranks are known to have opened for writing. Only the leader knows when they are whole."""
        self._leaders_name: dict[str, str] = {}
        """The leader's path for each of this rank's that differs, as with the time or a process id in a name."""

    def install(self) -> None:
        if self._ranks.size == 1:
            return
        for module in (builtins, io):
            wrap(module, "open", self._open)
        for module, functions in _CHANGES.items():
            for name, place in functions.items():
                wrap(module, name, partial(self.change, place))
        wrap(os.path, "getsize", lambda getsize, filename: getsize(self._to_read(filename)))
        for name in ("mkdtemp", "_mkstemp_inner"):
            wrap(tempfile, name, self._make_temporary)

    @contextmanager
    def unshared(self) -> Iterator[None]:
        """A block in which file operations are not patched."""
        before, self._scope.unshared = self._scope.unshared, True
        try:
            yield
        finally:
            self._scope.unshared = before

    @contextmanager
    def in_callback(self) -> Iterator[None]:
        before, self._scope.in_callback = self._scope.in_callback, True
        try:
            yield
        finally:
            self._scope.in_callback = before

    def change(self, place: int, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Has the leader call a function that changes the file in argument `place`."""
        path = (
            None if any(key.endswith("dir_fd") for key in options) else self._shared(_path(place, arguments, options))
        )
        if path is None:
            with self.unshared():
                return function(*arguments, **options)
        result = self._by_leader(path, partial(function, *arguments, **options))
        if not self._ranks.leads and function.__name__ in ("rename", "replace", "move"):
            with suppress(OSError, IndexError):
                if self._shared(arguments[0]) is None:
                    os.unlink(arguments[0])
        return result

    def load(self, place: int, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Has every rank call a function that reads the leader's file, which a callback may have just saved."""
        path = self._shared(_path(place, arguments, options))
        if path and self._ranks.can_meet:
            self._ranks.meet("loading a model")
            if (name := self._ranks.group.broadcast(path)) != path and len(arguments) > place:
                arguments = (*arguments[:place], name, *arguments[place + 1 :])
            with self.unshared():
                result = function(*arguments, **options)
            self._ranks.meet("having loaded a model")
            return result
        return function(*arguments, **options)

    def leader_first(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Has the leader call a function before the others do, so that they find a download in its place."""
        if self._scope.unshared or not self._ranks.can_meet:
            return function(*arguments, **options)
        with self.unshared():
            result = function(*arguments, **options) if self._ranks.leads else None
            self._ranks.meet("a download")
            return result if self._ranks.leads else function(*arguments, **options)

    def open_hdf5(
        self, initialize: Callable[..., None], file: Any, name: Any, mode: str = "r", *rest: Any, **options: Any
    ) -> None:
        path = self._shared(name)
        if path is None or mode == "r":
            return initialize(file, self._to_read(name), mode, *rest, **options)

        def scratch(original: str) -> None:
            copy = self._copy(original, keep=mode in ("a", "r+"))
            initialize(file, copy, "r+" if os.fstat(copy.fileno()).st_size else "w")

        self._open_to_write(path, lambda: initialize(file, name, mode, *rest, **options), scratch, mode in ("a", "r+"))

    def open_records(self, initialize: Callable[..., None], writer: Any, path: Any, options: Any = None) -> None:
        if (shared := self._shared(path)) is None:
            return initialize(writer, path, options)
        real = partial(initialize, writer, path, options)
        self._open_to_write(shared, real, lambda _: initialize(writer, os.devnull, options), False)

    def after_leader(self, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Calls a function that reads files whose names are not known here, once the leader has written its files."""
        if self._written and self._in_step_with_others:
            self._ranks.meet("reading files that it may have written")
        return function(*arguments, **options)

    def _open(self, open: Callable[..., Any], file: Any, mode: str = "r", *rest: Any, **options: Any) -> Any:
        if not set(mode) & set("wax+"):
            return open(self._to_read(file), mode, *rest, **options)
        path = None if options.get("opener") else self._shared(file)
        if path is None:
            return open(file, mode, *rest, **options)
        reads = "+" in mode and not set(mode) & set("wx")

        def scratch(original: str) -> Any:
            with self._copy(original, keep=reads) as copy:
                return open(os.dup(copy.fileno()), mode.replace("x", "w"), *rest, **options)

        return self._open_to_write(path, lambda: open(file, mode, *rest, **options), scratch, reads)

    def _open_to_write(self, path: str, real: Callable[[], Any], scratch: Callable[[str], Any], reads: bool) -> Any:
        original = self._to_read(path) if reads else path
        with self.unshared():
            substitute = None if self._ranks.leads else scratch(original)
        opened = self._by_leader(path, real)
        if self._in_step_with_others:
            self._written.add(path)
        return opened if self._ranks.leads else substitute

    def _copy(self, path: str, *, keep: bool) -> Any:
        """A nameless file for a rank's writes, since writers seek and read back. With `keep` it starts as a copy."""
        copy = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        if keep:
            with suppress(OSError), open(path, "rb") as original:
                shutil.copyfileobj(original, copy)
            copy.seek(0)
        return copy

    @property
    def _in_step_with_others(self) -> bool:
        return self._ranks.can_meet and not self._scope.in_callback

    def _by_leader(self, path: str, work: Callable[[], Any]) -> Any:
        ranks = self._ranks
        if not self._in_step_with_others:
            with self.unshared():
                return work() if ranks.leads else path
        ranks.meet("a change to a file")
        result, error = None, None
        if ranks.leads:
            try:
                with self.unshared():
                    result = work()
            except Exception as caught:
                error = caught
        # The script may catch it, and then must do so on every rank.
        plain = error if error is None or type(error).__module__ == "builtins" else RuntimeError(str(error))
        name, told, text = ranks.group.broadcast((path, plain, result if isinstance(result, str) else None))
        if name != path:
            self._leaders_name[path] = name
        if told:
            raise error or told
        return result if ranks.leads else text

    def _to_read(self, file: Any) -> Any:
        """The path at which to read a file, once the leader has written it."""
        path = self._shared(file) if self._written or self._leaders_name else None
        if path is None:
            return file
        if path in self._written and self._in_step_with_others:
            self._ranks.meet("reading a file that it wrote")
        known = next((name for name in _with_parents(path) if name in self._leaders_name), None)
        return self._leaders_name[known] + path.removeprefix(known) if known else file

    def _shared(self, file: Any) -> str | None:
        if self._scope.unshared or self._ranks.size == 1 or not isinstance(file, str | bytes | os.PathLike):
            return None
        name = os.fsdecode(file)
        path = name if "://" in name else os.path.abspath(name)
        return path if self._own.isdisjoint(_with_parents(path)) else None

    def _make_temporary(self, make: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with self.unshared():
            made = make(*arguments, **options)
        self._own.add(os.path.abspath(os.fsdecode(made[1] if isinstance(made, tuple) else made)))
        return made


def _path(place: int, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return (
        arguments[place] if len(arguments) > place else next((options[k] for k in _PATH_OPTIONS if k in options), None)
    )


def _with_parents(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]
