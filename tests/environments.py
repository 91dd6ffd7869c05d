"""Virtual environments that borrow this one's packages, so that making one takes no download."""

import subprocess
import sys
import sysconfig
from pathlib import Path


def make_venv(folder, *, without=None):
    """Empty, or with all this environment's packages but hpcdl and those whose names start with one of `without`."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True, timeout=60)
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "only_in_venv.py").write_text("OFFSET = 100")
    for entry in () if without is None else Path(sysconfig.get_path("purelib")).iterdir():
        if "hpcdl" not in entry.name and not entry.name.startswith(tuple(without)):
            (packages / entry.name).symlink_to(entry)
    if without is not None and "mpi" not in without:
        for library in (*Path(sys.prefix, "lib").glob("libmpi*"), Path(sys.prefix, "lib/mpich")):
            (folder / "lib" / library.name).symlink_to(library)
    return folder
