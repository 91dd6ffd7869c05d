"""Identifies and calls the user's functions of a conversion, and reports their failures with the line."""

import functools
import traceback
from pathlib import Path
from typing import Any

import xxhash

from hpcdl.errors import HpcdlError
from hpcdl.usercode import load_function, with_local_imports

_load = functools.cache(load_function)


def code_files(reference: str) -> dict[str, bytes]:
    """The function's file and the modules beside it that it imports, by their paths from its folder."""
    file = Path(reference.rpartition(":")[0])
    if not file.is_file():
        raise HpcdlError(f"{file}: no such Python file")
    beside = sorted(path for path in with_local_imports(file) if path.is_relative_to(file.parent))
    return {str(path.relative_to(file.parent)): path.read_bytes() for path in beside}


def fingerprint(reference: str) -> str:
    return xxhash.xxh3_64_hexdigest(repr((Path(reference).name, code_files(reference))).encode())


def call(reference: str, /, *arguments: Any, **options: Any) -> Any:
    try:
        return _load(reference)(*arguments, **options)
    except (HpcdlError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        file = Path(reference.rpartition(":")[0])
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        place = f" at line {lines[-1]}" if lines else ""
        raise HpcdlError(f"{Path(reference).name} failed{place}: {type(error).__name__}: {error}") from error
