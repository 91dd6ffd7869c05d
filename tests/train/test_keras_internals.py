"""The private API of Keras and TensorFlow is in one folder, and a release on which it does not behave is refused."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import hpcdl.frameworks.keras
from tests.train.launches import HERE, environment

FOLDER = Path(hpcdl.frameworks.keras.__file__).parent
NOT_OF_KERAS = {"_exit", "_mkstemp_inner", "_hpcdl_tuning", "_replace"}


def private_uses(source):
    def is_private(name):
        return re.fullmatch(r"_[a-z]\w+", name) and name not in NOT_OF_KERAS

    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(attr="src" | "python"):
                yield ast.unparse(node)
            case ast.Attribute(value, name) if is_private(name) and ast.unparse(value) not in ("self", "super()"):
                yield ast.unparse(node)
            case ast.Constant(str(name)) | ast.keyword(str(name)) if is_private(name):
                yield name
            case ast.Import() | ast.ImportFrom() if re.search(r"keras\.src|tensorflow\.python", ast.unparse(node)):
                yield ast.unparse(node)


def test_private_api_is_used_only_in_internals():
    found = {str(path.relative_to(FOLDER)): [*private_uses(path.read_text())] for path in FOLDER.rglob("*.py")}
    assert {name: uses for name, uses in found.items() if uses and not name.startswith("internals/")} == {}


@pytest.mark.parametrize(
    "line",
    ["self.model._losses", "keras.src.x", "getattr(model, '_losses')", "from tensorflow.python import x", "f(_hook=1)"],
)
def test_each_form_of_private_use_is_found(line):
    assert [*private_uses(line)]


@pytest.fixture(scope="module")
def refusals():
    command = [sys.executable, HERE / "changed_keras.py"]
    done = subprocess.run(command, env=environment(1), capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
@pytest.mark.xdist_group("keras_internals")
@pytest.mark.parametrize(
    ("change", "trial", "refused"),
    [
        ("nothing", None, []),
        ("losses go round the patch", "(reducing)", ["train", "script"]),
        ("writes go round the patch", "(watching)", ["train", "script"]),
        ("the rate is read another way", "(tuning)", ["train"]),
        ("a method is gone", "(compiling: AttributeError", ["train"]),
    ],
)
def test_a_changed_keras_is_refused(refusals, change, trial, refused):
    assert list(refusals[change]) == refused
    assert all(trial in message and "with Keras 3." in message for message in refusals[change].values())
