"""The architecture page names only what exists."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "hpcdl"


def test_every_package_is_described_and_every_named_file_and_class_exists():
    page = (ROOT / "docs/architecture.md").read_text()
    packages = {file.parent.name for file in PACKAGE.glob("*/__init__.py")}
    assert packages == set(re.findall(r"^\| `(\w+)` \|", page.partition("## The life")[0], re.MULTILINE))
    files = [file.relative_to(ROOT).as_posix() for file in PACKAGE.rglob("*.py")]
    classes = {name for file in files for name in re.findall(r"^class (\w+)", (ROOT / file).read_text(), re.MULTILINE)}
    modules = re.findall(r"`([\w/]+\.py)`", page)
    assert not [name for name in modules if not any(file.endswith(f"/{name}") for file in files)]
    folders = re.findall(r"`(\w+/[\w/]+)`", page)
    assert not [name for name in folders if not ((PACKAGE / name).is_dir() or (ROOT / name).is_dir())]
    assert set(re.findall(r"`([A-Z][a-z]\w+)(?:\.\w+)?`", page)) <= classes
