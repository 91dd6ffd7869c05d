"""Small container images, made from this machine's own programs, and the real Apptainer that runs them."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

PEERS = Path(__file__).resolve().parents[1] / ".peers"
PROGRAMS = ("bash", "sh", "cat", "sleep", "env", "ls", "uname")
C_LIBRARIES = ("libm.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1", "libutil.so.1", "libresolv.so.2")
APPTAINER_ARGS = ["--userns"] * (os.geteuid() == 0)


def find_apptainer():
    program = shutil.which("apptainer", path=f"{os.environ['PATH']}:{PEERS}/apptainer/bin")
    if not program:
        pytest.skip("there is no apptainer; `make test` installs it where micromamba is on PATH")
    return Path(program)


def build_image(folder, conda=None):
    """With bash and a few tools, and a copy of the conda environment at /opt/env."""
    apptainer, root = find_apptainer(), folder / "root"
    for name in ("bin", "etc", "tmp", "opt", ".singularity.d/env"):
        (root / name).mkdir(parents=True)
    programs = [shutil.which(name) for name in PROGRAMS]
    listing = subprocess.check_output(["ldd", *programs], text=True, timeout=30)
    libraries = set(map(Path, re.findall(r"(/\S+) \(0x", listing)))
    libc = next(path for path in libraries if path.name.startswith("libc.so"))
    for library in libraries | set(map(libc.with_name, C_LIBRARIES)):
        (root / library.parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
        shutil.copy(library, root / library.relative_to("/"))
    for program in programs:
        shutil.copy(program, root / "bin")
    for name in ("passwd", "group", "hosts"):
        (root / "etc" / name).touch()
    (root / "etc/image").write_text("inside\n")
    variables = "export OF_THE_IMAGE=image PYTHONPATH=/of/the/image PATH=/opt/env/bin:/bin\n"
    (root / ".singularity.d/env/90-environment.sh").write_text(variables)
    if conda:
        subprocess.run(["cp", "-a", "--reflink=auto", Path(conda).resolve(), root / "opt/env"], check=True, timeout=300)
    argv = [apptainer, "build", "--mksquashfs-args=-noD -noF", folder / "image.sif", root]
    environ = {**os.environ, "PATH": f"{os.environ['PATH']}:{apptainer.parent}"}  # conda's mksquashfs lies there
    result = subprocess.run(argv, env=environ, capture_output=True, text=True, timeout=1800)
    assert result.returncode == 0, result.stderr
    shutil.rmtree(root)
    return folder / "image.sif"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=PEERS) as scratch:
        build_image(Path(scratch), sys.argv[1]).rename(sys.argv[2])
