"""Follows a page of the tutorial or the how-tos as its reader would, block by block.

| block | what is done with it |
|---|---|
| `sh` | is run, and must succeed. If it ends with the comment `# fails`, it must exit with 1 |
| `text` | must be in what the last `sh` block printed |
| `diff` | is applied to the file that its first line names |
| any other | is saved under the name in its first line |

HPCDL_TEST_INSTALLATION names a virtual environment to use in place of the tests' own, as in `make guides`.
"""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
INSTALLATION = os.environ.get("HPCDL_TEST_INSTALLATION")
HEADING_OR_BLOCK = re.compile(r"^#+ ([^\n]+)$|^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# The time of day, and how long something took. A walltime, as in "10m," or "--time=00:10:00", is neither.
TIME = re.compile(r"^\d\d:\d\d:\d\d|\b(\d+m)?\d+(\.\d+)? ?s\b|\b\d+m(?=:|  )")
MEASURED = re.compile(r"-?\d+\.\d+(?:e[-+]?\d+)?")


def blocks(page, without=()):
    """The language and text of each block, but for those under the headings in `without`."""
    found, headings = [], []
    for heading, language, text in HEADING_OR_BLOCK.findall((DOCS / page).read_text()):
        if heading:
            headings.append(heading)
        elif headings[-1] not in without:
            found.append((language, text))
    assert set(without) <= set(headings)
    return found


def follow(page, folder, *, without=(), factor=1.25):
    """A number with a decimal point may differ from the page's by `factor`."""
    output = None
    for language, text in blocks(page, without):
        if language == "sh":
            output = run(text, folder)
        elif language == "text":
            expect(text, output, factor)
        else:
            name, body = re.fullmatch(r"# (\S+)\n(.*)", text, re.DOTALL).groups()
            (folder / name).write_text(edited((folder / name).read_text(), body) if language == "diff" else text)


def run(commands, folder):
    environ = dict(os.environ)
    if INSTALLATION:
        del environ["PYTHONPATH"]  # which has the tests' shortcuts
    environ["PATH"] = f"{Path(INSTALLATION or sys.prefix, 'bin')}:{environ['PATH']}"
    argv = ["bash", "-eo", "pipefail", "-c", f"exec 2>&1\n{commands}"]
    result = subprocess.run(argv, cwd=folder, env=environ, capture_output=True, text=True, timeout=500)
    assert result.returncode == (1 if commands.endswith("# fails\n") else 0), commands + result.stdout
    return result.stdout


def edited(text, diff):
    old, new = ("".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != other) for other in "+-")
    assert text.count(old) == 1, diff
    return text.replace(old, new)


def expect(shown, output, factor):
    """Each line that is shown was printed, in that order. `…` stands for anything, and times and spacing may differ."""
    printed = iter(map(_plain, output.splitlines()))
    for line in map(_plain, shown.splitlines()):
        if line not in ("", "…"):
            assert any(_matches(line, other, factor) for other in printed), f"{line}\nis not in\n{output}"


def _plain(line):
    return " ".join(TIME.sub("TIME", line).split())


def _matches(shown, printed, factor):
    parts = (re.escape(part).replace("…", ".*?") for part in MEASURED.split(shown))
    match = re.fullmatch(r"(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)".join(parts), printed)
    return match and all(
        math.isclose(float(ours), float(theirs), rel_tol=1 - 1 / factor)
        for ours, theirs in zip(MEASURED.findall(shown), match.groups(), strict=True)
    )
