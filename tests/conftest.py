import contextlib
import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.clusters", "tests.order", "tests.support", "tests.training"]

# The same examples in every run, however slow the machine.
settings.register_profile(
    "steady", deadline=None, derandomize=True, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("steady")

SHARED = Path(__file__).resolve().parents[2] / "shared"
STARTUP = str(Path(__file__).resolve().with_name("startup"))

# For all processes that the tests start.
if STARTUP not in os.environ.get("PYTHONPATH", ""):
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), STARTUP]))
os.environ["PYDANTIC_DISABLE_PLUGINS"] = "1"  # looking for them reads every installed package's metadata
# Other tests share the cores, so a rank or a thread that waits must not spin.
os.environ |= {"MPIR_CVAR_ENABLE_HEAVY_YIELD": "1", "OPENBLAS_THREAD_TIMEOUT": "4", "OMP_WAIT_POLICY": "passive"}
# MPICH then polls between the shortest sleeps that Linux grants. At the usual 50 µs that takes a sixth of a core.
with contextlib.suppress(OSError):
    Path("/proc/self/timerslack_ns").write_text("400000")


@pytest.fixture
def corpus():
    if not (SHARED / "corpus").is_dir():
        pytest.skip("the corpus of real files is not at ../shared/corpus")
    return SHARED / "corpus"


class Faults:
    """Arms the points of hpcdl/faults.py for this process and those that it starts."""

    def __init__(self, folder):
        self.folder = folder

    def arm(self, point, action="kill", **details):
        (self.folder / f"{point}.fired").unlink(missing_ok=True)
        # A process that is running already must not find the file empty.
        draft = self.folder / f"{point}.new"
        draft.write_text(" ".join([action, *(f"{key}={value}" for key, value in details.items())]))
        draft.rename(self.folder / point)

    def fired(self, point):
        return (self.folder / f"{point}.fired").exists()


@pytest.fixture
def faults(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("faults")
    monkeypatch.setenv("HPCDL_FAULTS", str(folder))
    return Faults(folder)


@pytest.fixture(scope="session", autouse=True)
def _interruptible():
    """A shell's background job ignores SIGINT, and so would the commands that the tests interrupt."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
