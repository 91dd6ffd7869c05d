"""Packs Python installations and hpcdl's code into one archive, which is kept until one of their files changes.

Each installation is a folder in the archive. Its programs and libraries are copies, and all else in it is a link to the
original, so whatever it finds relative to itself is there.
"""

import logging
import os
import stat
import tarfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hpcdl.errors import HpcdlError
from hpcdl.job.enter_software import moved
from hpcdl.store.atomic import replacing
from hpcdl.store.hashes import hash_value
from hpcdl.store.lease import lease
from hpcdl.store.run_dir import RunDir

log = logging.getLogger(__name__)

CODE = "python-path"
"""The folder that holds hpcdl's package and nothing else."""
PACKAGE = Path(__file__).resolve().parents[1]

_COPIED = ("bin", "lib", "lib64", "targets", "pyvenv.cfg")
_SYSTEM_PREFIXES = ("/", "/usr", "/usr/local")
_BYTECODE = "__pycache__"
_LISTING_THREADS = 8

Entry = tuple[str, os.stat_result]


def venv_settings(prefix: Path) -> dict[str, str]:
    """The settings in pyvenv.cfg. Empty for a Python that is no virtual environment."""
    lines = file.read_text().splitlines() if (file := prefix / "pyvenv.cfg").is_file() else []
    return {key.strip().lower(): value.strip() for key, _, value in (line.partition("=") for line in lines)}


def base_python(prefix: Path) -> Path | None:
    """The folder of the program from which a virtual environment was made."""
    if not (home := venv_settings(prefix).get("home")):
        return None
    python = prefix / "bin" / "python3"
    return (python if python.is_symlink() else Path(home, "python3")).resolve().parent


@dataclass(frozen=True)
class Contents:
    """What goes into an archive."""

    prefixes: Mapping[str, bool]
    """The real path of each installation, and whether its packages are needed."""

    @classmethod
    def of(cls, environment: Path | None, own_python: Path) -> "Contents":
        """The environment with its base Python, and hpcdl's own Python, which needs no packages to start commands."""
        prefixes = {str(own_python.resolve().parents[1]): False}
        if environment:
            if base := base_python(environment):
                shares = venv_settings(environment).get("include-system-site-packages", "").lower() == "true"
                prefixes[str(base.parent)] = shares
            prefixes[str(environment.resolve())] = True
        return cls({prefix: packages for prefix, packages in prefixes.items() if prefix not in _SYSTEM_PREFIXES})

    @cached_property
    def names(self) -> dict[str, str]:
        """Each installation's name in the archive. Names are short, as a script's first line must hold them."""
        return {prefix: f"env{number}" for number, prefix in enumerate(self.prefixes)}

    @cached_property
    def copied(self) -> dict[str, str]:
        """The originals that have a copy, each with its name in the archive."""
        paths = {f"{prefix}/{part}": f"{name}/{part}" for prefix, name in self.names.items() for part in _COPIED}
        return {str(PACKAGE): f"{CODE}/hpcdl"} | {path: name for path, name in paths.items() if os.path.lexists(path)}

    @cached_property
    def _left_out(self) -> set[str]:
        folders = [
            folder
            for prefix, packages in self.prefixes.items()
            for name in ("test", *["site-packages"] * (not packages))
            for folder in Path(prefix).glob(f"lib*/python3*/{name}")
        ]
        return set(map(str, folders))

    def fingerprint(self, check: Callable[[], None]) -> tuple[str, int]:
        """A hash that any change to a file alters, and the files' bytes. It reads no file.

        A change time cannot be set back, unlike a modification time. Bytecode is left out, since running the software
        writes it, and Python holds it against its source anyway.
        """
        states, size = [], 0
        for prefix in self.prefixes:
            states += [(f"{prefix}/{name}", 0, 0, 0) for name in os.listdir(prefix)]
        for root in self.copied:
            for path, status in self._walk(root, check, bytecode=False):
                is_folder = stat.S_ISDIR(status.st_mode)
                # The archive holds where a link leads, which can change while the link does not.
                name = f"{path} -> {os.path.realpath(path)}" if stat.S_ISLNK(status.st_mode) else path
                states.append((name, *((0, 0, 0) if is_folder else _state(status))))
                size += 0 if is_folder else status.st_size
        return hash_value(sorted(states))[:16], size

    def write(self, file: Path, check: Callable[[], None]) -> None:
        with tarfile.TarFile(file, "w", format=tarfile.GNU_FORMAT, copybufsize=1 << 20) as archive:
            for root, name in self.copied.items():
                for path, status in self._walk(root, check, bytecode=True):
                    check()
                    self._add(archive, path, name + path.removeprefix(root), status)
            for prefix, name in self.names.items():
                for part in set(os.listdir(prefix)) - {*_COPIED}:
                    archive.addfile(_link(f"{name}/{part}", f"{prefix}/{part}"))

    def _add(self, archive: tarfile.TarFile, path: str, name: str, status: os.stat_result) -> None:
        member = tarfile.TarInfo(name)
        member.mode, member.mtime = status.st_mode & 0o777 | 0o600, int(status.st_mtime)
        if path in self._left_out:
            archive.addfile(_link(name, path))
        elif stat.S_ISLNK(status.st_mode):
            target = os.path.realpath(path)
            copy = moved(target, self.copied)
            archive.addfile(_link(name, os.path.relpath(f"/{copy}", os.path.dirname(f"/{name}")) if copy else target))
        elif stat.S_ISDIR(status.st_mode):
            member.type, member.mode = tarfile.DIRTYPE, 0o755
            archive.addfile(member)
        elif stat.S_ISREG(status.st_mode):
            try:
                with open(path, "rb") as content:
                    member.size = os.fstat(content.fileno()).st_size
                    archive.addfile(member, content)
            except (FileNotFoundError, PermissionError):  # bytecode being replaced, or a file that only its owner uses
                archive.addfile(_link(name, path))

    def _walk(self, root: str, check: Callable[[], None], *, bytecode: bool) -> Iterator[Entry]:
        """The entries under `root`, without following links. Several threads list a parallel file system sooner."""

        def entries(folder: str) -> list[Entry]:
            check()
            return _list(folder, bytecode)

        level = [(root, os.lstat(root))]
        with ThreadPoolExecutor(_LISTING_THREADS) as threads:
            while level:
                yield from level
                folders = [path for path, status in level if stat.S_ISDIR(status.st_mode)]
                listed = threads.map(entries, [folder for folder in folders if folder not in self._left_out])
                level = [entry for found in listed for entry in found]


def archive_path(contents: Contents, fingerprint: str, run: RunDir) -> Path:
    return run.software / hash_value(list(contents.prefixes.items()))[:12] / "archive" / f"{fingerprint}.tar"


def pack(contents: Contents, fingerprint: str, run: RunDir, check: Callable[[], None], patience: float) -> None:
    """Writes the archive at `archive_path`, unless an earlier job has. `check` raises if the work is to stop.

    Older archives of the same installations are removed first, except those that a running job has a link to.
    """
    archive = archive_path(contents, fingerprint, run)
    archive.parents[1].mkdir(0o700, parents=True, exist_ok=True)
    with lease(archive.parents[1] / "lease", patience):
        if archive.exists():
            return
        log.info("packing the software into %s", archive)
        archive.parent.mkdir(exist_ok=True)
        for name in set(os.listdir(archive.parent)) - run.archives_in_use():
            with suppress(OSError):
                archive.with_name(name).unlink()
        with replacing(archive) as unfinished:
            contents.write(unfinished, check)
            if contents.fingerprint(check)[0] != fingerprint:
                raise HpcdlError("it changed while it was being packed")


def _list(folder: str, bytecode: bool) -> list[Entry]:
    found = []
    for name in os.listdir(folder):
        if bytecode or name != _BYTECODE:
            with suppress(FileNotFoundError):  # a running Python writes bytecode under a temporary name
                found.append((f"{folder}/{name}", os.lstat(f"{folder}/{name}")))
    return found


def _state(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _link(name: str, target: str) -> tarfile.TarInfo:
    member = tarfile.TarInfo(name)
    member.type, member.linkname = tarfile.SYMTYPE, target
    return member
