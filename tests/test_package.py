"""The wheel has all that a user needs away from the checkout. Its dependencies are those of this environment."""

import os
import re
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = sorted(file.parent.name for file in ROOT.glob("workflows/*/workflow.yaml"))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The folder into which pip has put the wheel that it built."""
    target = tmp_path_factory.mktemp("installed")
    offline = ["--no-build-isolation", "--no-index"] if find_spec("hatchling") else []
    argv = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", *offline, "--target", target, ROOT]
    result = subprocess.run(argv, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return target


def files_in(folder):
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in found if not {"__pycache__", "runs"}.intersection(path.parts)}


def test_the_wheel_holds_the_package_with_its_examples_and_sites_and_nothing_else(installed):
    shipped = {name / path for name in map(Path, ("workflows", "site_configs")) for path in files_in(ROOT / name)}
    expected = files_in(ROOT / "hpcdl") | shipped
    assert {"report/style.css", "site_configs/slurm.yaml", "workflows/ensemble/throw.py"} <= set(map(str, expected))
    assert files_in(installed / "hpcdl") == expected
    assert {path.name for path in installed.iterdir() if path.suffix != ".dist-info"} == {"bin", "hpcdl"}


@pytest.mark.slow
def test_the_installed_command_copies_checks_and_runs_examples(installed, project):
    def run(*argv):
        environ = {**os.environ, "PYTHONPATH": str(installed)}
        result = subprocess.run(argv, cwd=project.folder, env=environ, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    assert run(sys.executable, "-c", "import hpcdl; print(hpcdl.__file__)").startswith(str(installed))
    hpcdl = installed / "bin/hpcdl"
    for example in EXAMPLES:
        run(hpcdl, "init", example)
        assert files_in(project.folder / example) == files_in(ROOT / "workflows" / example)
    assert "valid for site slurm" in run(hpcdl, "validate", "climate_forecast/workflow.yaml", "--site", "slurm")
    assert "π ≈ 3.1" in run(hpcdl, "run", "ensemble/workflow.yaml", "--dir", "run")
    assert "prefers-color-scheme" in (project.folder / "run/report.html").read_text()


def test_no_two_classes_have_one_name():
    files = (ROOT / "hpcdl").rglob("*.py")
    names = Counter(name for file in files for name in re.findall(r"^class (\w+)", file.read_text(), re.MULTILINE))
    assert len(names) > 200 and [name for name, count in names.items() if count > 1] == []
