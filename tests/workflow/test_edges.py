"""Moments at which a run could take half a result for a whole one, lose one, or use a value that was replaced."""

import socket

import pytest

from hpcdl.cluster.providers.base import Allocation
from hpcdl.cluster.providers.local import LocalProvider
from hpcdl.job.here import launcher_here
from hpcdl.job.staging import remove_leftovers
from hpcdl.spec.site import Site

POLITE = """
import os, pathlib, signal, sys
import psutil

value = pathlib.Path(sys.argv[1], "value")
if os.path.exists("told"):
    value.write_text("whole")
    sys.exit()
pathlib.Path("told").touch()
value.write_text("half")
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
# As a scheduler does: to the rank's stub or the supervisor, and to the command.
parent = psutil.Process().parent()
while "python" not in parent.name():
    parent = parent.parent()
parent.terminate()
os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.mark.parametrize("keys", ["", "foreach: {i: [1]}", "ranks: 1"], ids=["command", "item", "rank"])
def test_a_command_that_answers_the_end_of_its_job_with_success_is_not_done(project, keys):
    project.write("polite.py", POLITE)
    project.workflow(f"steps: {{a: {{run: [python, polite.py, $(self.out)], resumable: true, {keys}}}}}")
    project.run()
    assert [file.read_text() for file in project.out("a").rglob("value")] == ["whole"]


def test_the_later_of_a_mapping_and_its_key_wins(project):
    project.workflow("""
        params: {opt: {a: 1, b: 2}}
        steps: {a: {run: echo $(params.opt.a) $(params.opt.b) >> ran}}
    """)
    project.run("--set", "opt={a: 3, b: 4}", "--set", "opt.b=5")
    for setting in ("opt={a: 6, b: 7}", "opt.b=8"):
        project.cli("run", project.dir, "--set", setting)
    assert project.lines("ran") == ["3 5", "6 7", "6 8"]


def test_a_launcher_that_cannot_clear_the_nodes_costs_no_result(tmp_path, caplog):
    site = Site(scheduler="slurm", launcher=str(tmp_path / "srun"))
    with launcher_here(site, Allocation("1", ("n1", "n2"), None), tmp_path) as launcher:
        launcher.leftovers.append(str(tmp_path / "copy"))
        remove_leftovers(launcher)
    assert "srun, is not in this job" in caplog.text


def test_local_records_that_a_power_cut_emptied_stop_no_run(tmp_path):
    provider = LocalProvider(Site(), tmp_path)
    keeper = f'"host": "{socket.gethostname()}", "machine": "before the cut", "pid": 1, "born": null'
    (tmp_path / "ending.json").write_text(f'{{"format": 1, "keeper": {{{keeper}}}}}')
    for name in ("starting.json", "ending.end.json"):
        (tmp_path / name).touch()
    provider.cancel(["starting", "ending"])
    assert [status.state for status in provider.status(["starting", "ending"]).values()] == ["unknown", "ended"]
