"""Tells a file's format from its content. A new format is one module and one line in `_FORMATS`."""

import importlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hpcdl.data.readers.base import Options, Reader
from hpcdl.errors import HpcdlError

_HDF5 = b"\x89HDF\r\n\x1a\n"


def _is_hdf5(path: Path, head: bytes) -> bool:
    """The signature may follow a user's block of 512, 1024, 2048, … bytes, as in MATLAB's files."""
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        offsets = (1 << power for power in range(9, size.bit_length()))
        return head.startswith(_HDF5) or any(os.pread(file.fileno(), 8, offset) == _HDF5 for offset in offsets)


def _is_gadget(path: Path, head: bytes) -> bool:
    labelled = head[:8] in (b"\x08\0\0\0HEAD", b"\0\0\0\x08HEAD")
    return labelled or (head[:4] in (b"\0\x01\0\0", b"\0\0\x01\0") and head[260:264] == head[:4])


def _is_text(path: Path, head: bytes) -> bool:
    return head.startswith((b"\xff\xfe", b"\xfe\xff")) or not set(head) & {*range(9), *range(14, 26)}


_FORMATS: dict[str, Callable[[Path, bytes], bool]] = {
    "netcdf3.Netcdf3": lambda _, head: head[:4] in (b"CDF\x01", b"CDF\x02", b"CDF\x05"),
    "root.Root": lambda _, head: head.startswith(b"root\0"),
    "numpy_files.Npy": lambda _, head: head.startswith(b"\x93NUMPY"),
    "numpy_files.open_zip": lambda _, head: head.startswith(b"PK\x03\x04"),
    "gadget.Gadget": _is_gadget,
    "hdf5.Hdf5": _is_hdf5,
    # A bulletin's heading may come before the first message.
    "grib.Grib": lambda _, head: bool(re.search(rb"(?s)GRIB...[\x01\x02]", head[:256])),
    "text.Text": _is_text,
}
_NOT_DATA = {
    rb"version \S+\r?\noid sha256:": "it is a Git LFS pointer, text in place of the data; run 'git lfs pull'",
    rb"/annex/objects/": "it is a git-annex pointer, text in place of the data; run 'git annex get'",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|\?xml)": "it is text, a web page or XML, as a failed download leaves",
    rb"(?s).{257}ustar[\0 ]": "it is a tar archive, and must be unpacked first",
}
_BINARY_SUFFIXES = {".nc": "NetCDF", ".nc4": "NetCDF", ".h5": "HDF5", ".hdf5": "HDF5", ".root": "ROOT", ".npy": "NumPy"}
_BINARY_SUFFIXES |= dict.fromkeys([".grib", ".grib2", ".grb", ".grb2"], "GRIB")


def misnamed(path: Path) -> str:
    """The end of an error about a text file whose name promises another format. Empty for any other file."""
    if path.suffix not in _BINARY_SUFFIXES or not path.is_file():
        return ""
    with open(path, "rb") as file:
        head = file.read(4096)
    if not head or not _is_text(path, head):
        return ""
    start = " ".join(head[:80].decode(errors="replace").split())
    return f"; the file is text, not {_BINARY_SUFFIXES[path.suffix]}, and begins with '{start}'"


def open_file(path: Path, options: Options) -> Reader:
    with blame(str(path)):
        module, _, name = _format_of(path, options).partition(".")
        try:
            reader: Reader = getattr(importlib.import_module(f"{__name__}.{module}"), name)(path, options)
        except HpcdlError as error:
            raise HpcdlError(f"{error}{misnamed(path) if module == 'text' else ''}") from error.__cause__
        return reader


def _format_of(path: Path, options: Options) -> str:
    if options.function:
        return "custom.Custom"
    if path.is_dir():
        if any((path / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray")):
            return "zarr_store.Zarr"
        raise HpcdlError("it is a folder, and not a Zarr store; make the glob match the files inside it")
    if path.exists() and not path.is_file():
        raise HpcdlError("it is not a regular file")
    with open(path, "rb") as file:
        head = file.read(4096)
    if not head:
        raise HpcdlError("it is empty")
    for signature, problem in _NOT_DATA.items():
        if re.match(signature, head):
            raise HpcdlError(problem)
    for reader, matches in _FORMATS.items():
        if matches(path, head):
            return reader
    if head.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")):
        raise HpcdlError("it is compressed as a whole; unpack it first, or give a 'reader' function")
    raise HpcdlError(
        "it is not HDF5, NetCDF, GRIB, ROOT, NumPy, Zarr, Gadget or delimited text; "
        "if it is not damaged, give a 'reader' function for it"
    )


@contextmanager
def blame(place: str) -> Iterator[None]:
    """Format libraries meet a damaged file with every kind of exception. This names the place in all of them."""
    try:
        yield
    except HpcdlError as error:
        raise type(error)(f"{place}: {error}") from None
    except MemoryError:
        raise
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        raise HpcdlError(f"{place}: cannot be read: {' '.join(cause.split()) or type(error).__name__}") from error
