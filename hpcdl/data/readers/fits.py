"""FITS. An image goes by the name of its HDU, a column by `HDU/column`, and a header's value by `HDU@KEYWORD`."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hpcdl.data.readers.base import (
    TEXT,
    Coordinate,
    Options,
    Ragged,
    Reader,
    Region,
    Unsupported,
    Variable,
    needs_extra,
    plain,
    plain_dtype,
)
from hpcdl.data.readers.truncation import check_size
from hpcdl.errors import HpcdlError

with needs_extra("FITS", "fits"):
    from astropy.io import fits

_STORED = {8: "u1", 16: "i2", 32: "i4", 64: "i8", -32: "f4", -64: "f8"}
_TABLES = (fits.BinTableHDU, fits.TableHDU)


class Fits(Reader):
    """The reader of a FITS file's images, tables and headers."""

    kind = "FITS"

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path, options)
        with warnings.catch_warnings(action="ignore"):
            if not options.notes:
                _check_whole(path)
                options.notes["is_whole"] = True
            self._file = fits.open(path, mode="denywrite", lazy_load_hdus=False, do_not_scale_image_data=True)
        self._hdus: dict[str, Any] = {}
        uses = Counter(hdu.name for hdu in self._file)
        for number, hdu in enumerate(self._file):
            name = hdu.name if uses[hdu.name] == 1 else f"{hdu.name},{hdu.ver}"
            self._hdus[name if hdu.name and name not in self._hdus else str(number)] = hdu

    def close(self) -> None:
        for hdu in self._file:
            for column in hdu.columns if isinstance(hdu, _TABLES) and not hdu.is_image else ():
                del column.array  # or astropy would copy the whole column into memory as it closes the file
        self._file.close()

    def groups(self) -> Iterable[str]:
        return list(self._hdus)

    def names(self) -> Iterable[str]:
        for name, hdu in self._hdus.items():
            if hdu.is_image or isinstance(hdu, fits.GroupsHDU):
                yield from [name] * bool(hdu.header["NAXIS"])
            elif isinstance(hdu, _TABLES):
                yield from (f"{name}/{column}" for column in hdu.columns.names)

    def attributes(self, name: str) -> Mapping[str, Any] | None:
        if (hdu := self._hdus.get(name)) is None:
            return None
        cards = [card for card in hdu.header.cards if card.keyword not in ("", "COMMENT", "HISTORY")]
        with warnings.catch_warnings(action="ignore"):
            for card in cards:
                card.verify("silentfix+ignore")
        return {card.keyword: card.value for card in reversed(cards) if not isinstance(card.value, fits.Undefined)}

    def variable(self, name: str) -> Variable | None:
        if isinstance(hdu := self._hdus.get(name), fits.GroupsHDU):
            raise Unsupported("it holds random groups; give a 'reader' function for them")
        if hdu is not None:
            return self._image(hdu) if hdu.is_image and hdu.shape else None
        table, _, column = name.partition("/")
        hdu = self._hdus.get(table)
        return (
            _column(hdu, column)
            if isinstance(hdu, _TABLES) and not hdu.is_image and column in hdu.columns.names
            else None
        )

    def _image(self, hdu: Any) -> Variable:
        header = hdu.header
        stored, scale, zero = np.dtype(_STORED[header["BITPIX"]]), header.get("BSCALE", 1), header.get("BZERO", 0)
        dtype = stored if (scale, zero) == (1, 0) else np.result_type(stored, np.float32)
        # FITS stores the integers that it lacks with an offset.
        other = np.dtype({"u": "i", "i": "u", "f": "f"}[stored.kind] + str(stored.itemsize))
        if stored.kind != "f" and (scale, zero) == (1, np.iinfo(other).min - np.iinfo(stored).min):
            dtype = other

        def read(region: Region) -> np.ndarray:
            if isinstance(hdu, fits.CompImageHDU):
                raw = hdu.section[region]
            else:  # `section` reads a part of each row with a call of its own
                offset = hdu.fileinfo()["datLoc"]
                raw = np.array(np.memmap(self.content_path, stored.newbyteorder(">"), "r", offset, hdu.shape)[region])
            if (scale, zero) == (1, 0):
                values = plain(raw)
            elif dtype.kind == "f":
                values = (raw * np.float64(scale) + zero).astype(dtype)
            else:
                values = raw.astype(dtype) + dtype.type(zero)
            is_marked = stored.kind != "f" and "BLANK" in header
            return np.ma.array(values, mask=raw == header["BLANK"]) if is_marked else values

        numbers = range(len(hdu.shape), 0, -1)
        dims = tuple({1: "x", 2: "y"}.get(number) or str(header.get(f"CTYPE{number}", "")) for number in numbers)
        units = str(header.get("BUNIT", ""))
        return Variable(hdu.shape, dtype, read, dims, units, coordinates=tuple(_linear_axes(header, hdu.shape)))


def _linear_axes(header: Any, shape: tuple[int, ...]) -> Iterator[Coordinate]:
    """The coordinates of an image's linear axes, such as wavelengths. An axis like RA---TAN gets none."""
    for axis, size in enumerate(shape):
        n, others = len(shape) - axis, range(1, len(shape) + 1)
        name = str(header.get(f"CTYPE{n}", ""))
        is_mixed = any(header.get(f"{matrix}{n}_{m}") for matrix in ("CD", "PC") for m in others if m != n)
        if name and "-" not in name and f"CRVAL{n}" in header and not is_mixed and not header.get("DC-FLAG"):
            step = header.get(f"CD{n}_{n}", header.get(f"CDELT{n}", 1) * header.get(f"PC{n}_{n}", 1))
            values = header[f"CRVAL{n}"] + step * (np.arange(1.0, size + 1) - header.get(f"CRPIX{n}", 0))
            yield Coordinate(
                name, (axis,), values, str(header.get(f"CUNIT{n}", "")), role=name.lower(), is_dimension=True
            )


def _column(hdu: Any, name: str) -> Variable:
    column, rows = hdu.columns[name], hdu.header["NAXIS2"]
    null, units = column.null, column.unit or ""

    def values(some: slice) -> np.ndarray | Ragged:
        records = hdu.data[some]  # sliced first, or astropy would decode the whole column
        found, raw = records.field(name), np.ndarray.view(records, np.ndarray)[name]
        if found.dtype == object:
            if "A" in column.format:
                return np.array(["".join(row) for row in found], TEXT)
            if (column.bscale or 1, column.bzero or 0) != (1, 0):
                raise Unsupported("its rows differ in length and are scaled, which astropy does not decode")
            ragged = Ragged.of([plain(np.asarray(row)) for row in found] or [np.empty(0)])
            return Ragged(np.ma.masked_equal(ragged.values, null), ragged.counts) if null is not None else ragged
        found = plain(np.array(found))
        if found.dtype.kind == "U":
            return np.char.rstrip(found)
        if isinstance(hdu, fits.TableHDU):
            return np.ma.array(found, mask=np.isin(np.char.strip(raw), [b"", str(null or "").strip().encode()]))
        marker = 0 if column.format.endswith("L") else null
        return found if marker is None else np.ma.array(found, mask=(raw == marker).reshape(found.shape))

    def read(region: Region) -> np.ndarray | Ragged:
        with warnings.catch_warnings(action="ignore"):
            block = values(slice(region[0].start, region[0].stop))
        step = slice(None, None, region[0].step)
        return block[step] if isinstance(block, Ragged) else block[(step, *region[1:])]

    if isinstance(first := read((slice(0, min(1, rows)),)), Ragged):
        return Variable((rows,), plain_dtype(first.values.dtype), read, units=units, jagged=first.values.shape[1:])
    return Variable((rows, *first.shape[1:]), plain_dtype(first.dtype), read, units=units)


def _check_whole(path: Path) -> None:
    """Raises if the file is short or a checksum is wrong. astropy only warns, and omits an HDU with a cut header."""
    if path.stat().st_size < 2880:
        raise HpcdlError("it is truncated inside its header")
    with fits.open(path, mode="denywrite", disable_image_compression=True, do_not_scale_image_data=True) as file:
        for number, hdu in enumerate(file):
            place = hdu.fileinfo()
            check_size(path, place["datLoc"] + hdu.size)
            if hdu.verify_datasum() == 0:
                raise HpcdlError(f"HDU {number} is damaged, or was changed: its data does not match its DATASUM")
    with open(path, "rb") as stream:
        stream.seek(place["datLoc"] + place["datSpan"])
        if stream.read(2880).strip(b"\0 \r\n"):
            raise HpcdlError(f"it is truncated or damaged in the header of HDU {number + 1}")
