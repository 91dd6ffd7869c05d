"""Tells a file's format from its content. A new format is one module and one line in `_FORMATS`."""

import importlib
import os
import re
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from hpcdl.data.readers import compressed
from hpcdl.data.readers.base import Options, Reader
from hpcdl.errors import HpcdlError

_HDF5 = b"\x89HDF\r\n\x1a\n"


def _is_hdf5(path: Path, head: bytes) -> bool:
    """Looks for HDF5's signature, which may follow a user's block of 512, 1024, 2048, … bytes, as in MATLAB's files."""
    with open(path, "rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        offsets = (1 << power for power in range(9, size.bit_length()))
        return head.startswith(_HDF5) or any(os.pread(file.fileno(), 8, offset) == _HDF5 for offset in offsets)


def _is_gadget(path: Path, head: bytes) -> bool:
    labelled = head[:8] in (b"\x08\0\0\0HEAD", b"\0\0\0\x08HEAD")
    return labelled or (head[:4] in (b"\0\x01\0\0", b"\0\0\x01\0") and head[260:264] == head[:4])


def _is_text(path: Path, head: bytes) -> bool:
    return head.startswith((b"\xff\xfe", b"\xfe\xff")) or not set(head) & {*range(9), *range(14, 26)}


def _is_binary_stl(path: Path, head: bytes) -> bool:
    return len(head) > 84 and path.stat().st_size == 84 + 50 * int.from_bytes(head[80:84], "little")


def _begins(pattern: bytes) -> Callable[[Path, bytes], bool]:
    return lambda _, head: bool(re.match(pattern, head.removeprefix(b"\xef\xbb\xbf")))


_XML = rb"(?s)\s*(<[?!].*?>\s*)*+<"
_FORMATS: dict[str, Callable[[Path, bytes], bool]] = {
    "netcdf3.Netcdf3": lambda _, head: head[:4] in (b"CDF\x01", b"CDF\x02", b"CDF\x05"),
    "root.Root": lambda _, head: head.startswith(b"root\0"),
    "numpy_files.Npy": lambda _, head: head.startswith(b"\x93NUMPY"),
    "numpy_files.open_zip": lambda _, head: head.startswith(b"PK\x03\x04"),
    "parquet.Parquet": _begins(rb"PAR1\x15"),
    "fits.Fits": _begins(rb"SIMPLE  = +[TF]"),
    "atoms.open_traj": _begins(rb"(- of Ulm|AFFormat)ASE-Trajectory"),
    "mesh.open_vtk": _begins(rb"# vtk DataFile Version"),
    "mesh.open_vtu": _begins(_XML + rb"VTKFile"),
    "mesh.open_xdmf": _begins(_XML + rb"Xdmf"),
    "mesh.open_gmsh": _begins(rb"\$(MeshFormat|Comments)\s"),
    "mesh.open_ply": _begins(rb"ply\s+(comment.*\n)*format "),
    "mesh.open_stl": _begins(rb"\s*solid.*\s+facet normal"),
    "atoms.open_vasprun": _begins(_XML + rb"modeling>"),
    "gadget.Gadget": _is_gadget,
    "hdf5.Hdf5": _is_hdf5,
    # A bulletin's heading may come before the first message.
    "grib.Grib": lambda _, head: bool(re.search(rb"(?s)GRIB...[\x01\x02]", head[:256])),
    "mesh.open_binary_stl": _is_binary_stl,
}
# A step with `table` reads these as the tables that they also are.
_TEXT_FORMATS: dict[str, Callable[[Path, bytes], bool]] = {
    "atoms.open_xyz": _begins(
        rb"\s*\d+[ \t\r]*\n(.*\b(Properties|Lattice) ?=|.*\n[ \t]*[A-Za-z]{1,2}([ \t]+[-+]?\d*\.\d\S*){3}\s)"
    ),
    "atoms.open_lammps": _begins(rb"\s*ITEM: (TIMESTEP|TIME|UNITS)\s"),
    "atoms.open_outcar": _begins(rb"\s*vasp\.\d"),
}
_NOT_DATA = {
    rb"version \S+\r?\noid sha256:": "it is a Git LFS pointer, text in place of the data; run 'git lfs pull'",
    rb"/annex/objects/": "it is a git-annex pointer, text in place of the data; run 'git annex get'",
    rb"(?s).{257}ustar[\0 ]": "it is a tar archive, and must be unpacked first",
    rb"\x28\xb5\x2f\xfd": "it is compressed as a whole with zstd; unpack it first, or give a 'reader' function",
}
_WEB_PAGE = rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|\?xml)"
_BINARY_SUFFIXES = {".nc": "NetCDF", ".nc4": "NetCDF", ".h5": "HDF5", ".hdf5": "HDF5", ".root": "ROOT", ".npy": "NumPy"}
_BINARY_SUFFIXES |= dict.fromkeys([".grib", ".grib2", ".grb", ".grb2"], "GRIB")
_BINARY_SUFFIXES |= {".parquet": "Parquet", ".fits": "FITS"}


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
    """Opens a file with the reader of its format, after unpacking it if it is compressed as a whole."""
    with errors_at(str(path)):
        if options.function or path.is_dir() or not (codec := compressed.codec_of(_head(path))):
            return _open(path, options)
        if options.scratch:
            reader = _open(compressed.shared_copy(path, codec, options.scratch), options)
        else:
            copy = compressed.unpack(path, codec, None)
            try:
                weakref.finalize(reader := _open(copy, options), copy.unlink)
            except BaseException:
                copy.unlink()
                raise
        reader.path = path
        return reader


def _open(path: Path, options: Options) -> Reader:
    module, _, name = _format_of(path, options).partition(".")
    try:
        return getattr(importlib.import_module(f"{__name__}.{module}"), name)(path, options)
    except HpcdlError as error:
        raise HpcdlError(f"{error}{misnamed(path) if module == 'text' else ''}") from error.__cause__


def _head(path: Path) -> bytes:
    if path.exists() and not path.is_file():
        raise HpcdlError("it is not a regular file")
    with open(path, "rb") as file:
        return file.read(4096)


def _format_of(path: Path, options: Options) -> str:
    if options.function:
        return "custom.Custom"
    if path.is_dir():
        if any((path / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray")):
            return "zarr_store.Zarr"
        if any((path / name).is_file() for name in ("md.idx", "md.0")):
            return "adios.Adios"
        raise HpcdlError("it is a folder, and not a Zarr store or ADIOS2's; make the glob match the files inside it")
    if not (head := _head(path)):
        raise HpcdlError("it is empty")
    for signature, problem in _NOT_DATA.items():
        if re.match(signature, head):
            raise HpcdlError(problem)
    for reader, matches in (_FORMATS | ({} if options.table else _TEXT_FORMATS)).items():
        if matches(path, head):
            return reader
    if re.match(_WEB_PAGE, head):
        raise HpcdlError("it is text, a web page or XML, as a failed download leaves")
    if _is_text(path, head):
        return "text.Text"
    raise HpcdlError(
        "it is not HDF5, NetCDF, GRIB, ROOT, NumPy, Zarr, Gadget, Parquet, FITS, ADIOS2, a trajectory, a mesh or "
        "delimited text; if it is not damaged, give a 'reader' function for it"
    )


@contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Turns any exception of the block into an HpcdlError that names the place.

    Format libraries raise every kind of exception on a damaged file.
    """
    try:
        yield
    except HpcdlError as error:
        raise type(error)(f"{place}: {error}") from None
    except MemoryError:
        raise
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
        raise HpcdlError(f"{place}: cannot be read: {' '.join(cause.split()) or type(error).__name__}") from error
