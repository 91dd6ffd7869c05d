"""Files that are compressed as a whole. They are unpacked to a scratch file, since readers need to seek."""

import bz2
import gzip
import lzma
import os
import re
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import xxhash

from hpcdl.errors import HpcdlError

_CODECS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\0": lzma.open,
}
_BYTES_PER_READ = 1 << 20


def codec_of(head: bytes) -> Callable[[Path], Any] | None:
    return next((codec for signature, codec in _CODECS.items() if re.match(signature, head)), None)


def shared_copy(path: Path, codec: Callable[[Path], Any], folder: Path) -> Path:
    """The unpacked copy of a file in `folder`.

    The first worker that needs it makes it; the folder's owner removes it.
    """
    status = path.stat()
    copy = folder / f".{xxhash.xxh3_128_hexdigest(repr((path, status.st_size, status.st_ctime_ns)).encode())}"
    if not copy.exists():
        folder.mkdir(parents=True, exist_ok=True)
        made = unpack(path, codec, folder)
        try:
            os.link(made, copy)  # A rename would take another worker's copy away while it is being read.
        except FileExistsError:
            pass
        finally:
            made.unlink()
    return copy


def unpack(path: Path, codec: Callable[[Path], Any], folder: Path | None) -> Path:
    """Unpacks a file into a new one in `folder`, or else in the system's temporary folder."""
    descriptor, name = tempfile.mkstemp(prefix=".hpcdl-", dir=folder)
    try:
        with open(descriptor, "wb") as copy, codec(path) as stream:
            while part := _read(stream, copy.tell()):
                copy.write(part)
    except BaseException as error:
        os.unlink(name)
        if isinstance(error, OSError):
            raise HpcdlError(f"it cannot be unpacked into {Path(name).parent}: {error.strerror}") from None
        raise
    return Path(name)


def _read(stream: Any, done: int) -> bytes:
    try:
        return stream.read1(_BYTES_PER_READ)
    except EOFError:
        raise HpcdlError(f"it is truncated: its compressed content breaks off after {done:,} bytes") from None
    except (OSError, zlib.error, lzma.LZMAError) as error:
        raise HpcdlError(f"its compressed content is damaged, as found after {done:,} bytes: {error}") from None
