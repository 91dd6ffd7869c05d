"""What is worked out before submission, on any machine."""

import json
import signal

import pytest

from hpcdl.job.slots import JobResources, cut_slots
from hpcdl.steps.commands import Shape
from tests.clusters import wait_until
from tests.support import send

WORKFLOW = """
params: {nodes: 1, walltime: 2h}
steps:
  simulate: {run: echo > $(self.out)/x.h5}
  dataset:
    convert: {files: $(steps.simulate.out)/x.h5, fields: {x: {source: x}}}
  fit:
    train: {data: $(steps.dataset.out), model: model.py:build, inputs: x, groups: 24}
    resources: {nodes: $(params.nodes), walltime: $(params.walltime)}
"""


@pytest.fixture
def plan(project):
    project.write("model.py", "def build(): ...")
    project.workflow(WORKFLOW)

    def dry_run(site, *settings, code=0):
        output = project.run(
            "--dry-run", "--site", site, *(f"--set={s}" for s in settings), code=code, env={"SCRATCH": "/scratch"}
        )
        assert not project.dir.exists()
        return output

    return dry_run


def test_9000_nodes_of_cori(plan):
    output = plan("cori", "nodes=9000")
    assert "9,000 nodes, 9,000 ranks, 24 groups of 375 nodes, queue regular, 2h, 18,000 node-hours" in output
    script = output.partition("job script of fit")[2]
    for line in ("--nodes=9000", "--time=02:00:00", "--qos=regular", "--constraint=knl"):
        assert f"#SBATCH {line}\n" in script
    assert "#DW jobdw capacity=" in script
    assert "not yet known" in script
    assert "#DW stage_in source=/scratch/hpcdl/w/steps/dataset/out " in script


def test_4560_nodes_of_summit(plan):
    output = plan("summit", "nodes=4560")
    assert "4,560 nodes, 27,360 ranks, 24 groups of 190 nodes" in output
    for line in ("-nnodes 4560", "-W 2:00", "-alloc_flags NVME", "-q batch"):
        assert f"#BSUB {line}\n" in output.partition("job script of fit")[2].replace('"', "").replace(" 02:", " 2:")


@pytest.mark.parametrize("site", ["local", "slurm", "pbs", "lsf", "perlmutter", "frontier", "polaris", "aurora"])
def test_every_site_can_be_planned_for(plan, site):
    assert plan(site, "nodes=2", "walltime=1h").count("job script of") == 3


def test_what_a_site_cannot_grant_is_refused_with_its_limit(plan):
    assert "w.yaml:8: steps.fit.resources: site summit: a job of 8 nodes may run for at most" in plan(
        "summit", "nodes=8", "walltime=30h", code=2
    )
    assert "9,489" in plan("cori", "nodes=9500", code=2)


def test_an_output_that_shows_up_late_is_waited_for_and_a_missing_one_is_named(project, faults):
    project.workflow("steps: {a: {run: 'echo 1 > $(self.out)/results.json'}}")
    for grace, arrives in (("60s", True), ("0.5s", False)):
        project.dir = project.folder / grace
        faults.arm("job.before_result", "freeze")
        driver = project.start("run", "w.yaml", "--dir", project.dir, "--site", project.site(file_grace=grace))
        wait_until(lambda: faults.fired("job.before_result"), "the job to finish")
        (file,) = project.dir.glob("steps/a/versions/*/out-1/results.json")
        hidden = file.rename(project.folder / "hidden")
        send(project.wait_until_frozen(), signal.SIGCONT)
        if arrives:
            wait_until(
                lambda: json.loads((project.dir / "steps/a/state.json").read_text())["attempts"][0]["missing_since"],
                "the wait",
            )
            hidden.rename(file)
            project.finish(driver)
        else:
            assert f"{file} did not show up within 0.5s" in project.finish(driver, code=1)


@pytest.mark.parametrize(
    ("shape", "count", "expected"),
    [
        (Shape(0, 3), 100, [["a"], ["b"], ["c"]] * 2),
        (Shape(2, None, 2), 100, [["a", "a"], ["b", "b"], ["c", "c"]] * 2),
        (Shape(6), 100, [["a"] * 3 + ["b"] * 3]),
        (Shape(4), 1, [["a", "a", "b", "c"]]),
    ],
)
def test_slots_never_share_a_seat(shape, count, expected):
    slots = cut_slots(JobResources("abc", cores=8, gpus=4), shape, count)
    assert [[node for node, ranks, _ in slot.bindings for _ in range(ranks)] for slot in slots] == expected
    seats = [
        (node, seat.index + rank) for slot in slots for node, ranks, seat in slot.bindings for rank in range(ranks)
    ]
    assert len(seats) == len(set(seats))
    assert all(seat.count * seat.threads <= 8 for slot in slots for _, _, seat in slot.bindings)
