"""`stage_software`: the environment or image is copied to each node, and commands run from the copy."""

import dataclasses
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import hpcdl
from benchmarks.staged_software import FOR_ANY_TRAINING, copy_packages, shared_calls, write_training
from hpcdl.cluster.providers.base import Allocation
from hpcdl.errors import HpcdlError
from hpcdl.job.here import launcher_here
from hpcdl.job.software import use_software
from hpcdl.job.software_archive import Contents, pack
from hpcdl.job.software_staging import SoftwareStaging
from hpcdl.spec.site_files import load_site
from hpcdl.spec.software import Software
from hpcdl.steps.commands import Command
from hpcdl.store.records import JobRecord
from hpcdl.store.run_dir import RunDir
from hpcdl.train.framework import STAND_IN_VARIABLE
from tests import numpy_framework
from tests.environments import make_venv
from tests.images import APPTAINER_ARGS, build_image, find_apptainer

LOOK = """
import json, os, sys
import hpcdl, only_in_venv
seen = {"files": [sys.executable, os.__file__, hpcdl.__file__, only_in_venv.__file__], "offset": only_in_venv.OFFSET}
seen["note"] = open(os.path.join(sys.prefix, "share/note")).read()
json.dump(seen, open(os.path.join(sys.argv[1], os.environ["HPCDL_NODE"]), "w"))
"""


@pytest.fixture
def tier(project, tmp_path, tmp_path_factory, monkeypatch):
    """The path of a node tier, in a site that stages software. A script of the venv `env` says where it runs from."""
    tier = tmp_path_factory.mktemp("tier")
    site = project.site(stage_software=True, storage={"nvme": {"path": str(tier)}})
    monkeypatch.setenv("HPCDL_SITE", str(site))
    make_venv(tmp_path / "env")
    (project.folder / "env").symlink_to(tmp_path / "env")
    project.write("env/share/note", "beside")
    project.write("env/bin/look", f"#!{tmp_path}/env/bin/python3\n{LOOK}").chmod(0o755)
    project.workflow("steps: {a: {run: look $(self.out), ranks: 2, software: {venv: env}, resources: {nodes: 2}}}")
    return tier


def seen(project, node="n1"):
    return json.loads((project.out("a") / node).read_text())


@pytest.mark.slow
def test_each_node_runs_its_own_copy_and_the_archive_lasts_until_the_venv_changes(project, tier, faults):
    faults.arm("stage.write")
    project.run()
    assert faults.fired("stage.write") and project.attempts("a")[0]["restarts"]
    for node in ("n1", "n2"):
        assert all(Path(file).is_relative_to(tier) and f"/{node}/" in file for file in seen(project, node)["files"])
    assert seen(project)["note"] == "beside" and not list(tier.iterdir())
    assert "Nothing to do" in project.run("--site", "local")

    (archive,) = project.dir.glob("software/*/archive/*")
    packed = archive.stat().st_mtime_ns
    project.edit("ranks: 2", "ranks: 2, env: {N: 2}")
    project.run()
    assert archive.stat().st_mtime_ns == packed and Path(seen(project)["files"][0]).is_relative_to(tier)

    module = next(project.folder.glob("env/lib/*/site-packages/only_in_venv.py"))
    module.write_text("OFFSET = 7")
    project.edit("N: 2", "N: 3")
    project.run()
    assert seen(project)["offset"] == 7 and Path(seen(project)["files"][3]).is_relative_to(tier)
    assert not archive.exists() and len(list(project.dir.glob("software/*/archive/*"))) == 1
    project.cli("clean", project.dir, "--yes")
    assert not (project.dir / "software").exists()


@pytest.mark.parametrize(
    "problem", ["a node has room for 1.0 MiB", pytest.param("No space left", marks=pytest.mark.slow)]
)
def test_software_that_does_not_fit_is_read_in_place_with_a_warning(project, tier, faults, problem):
    if "room" in problem:
        project.site(stage_software=True, storage={"nvme": {"path": str(tier), "capacity": "1MiB"}})
    else:
        faults.arm("stage.write", "disk_full")
    project.run()
    message = project.status()["steps"]["a"]["message"]
    assert "warning: the software is read from the shared file system" in message and problem in message
    assert not Path(seen(project)["files"][0]).is_relative_to(tier)
    assert not list(tier.glob("*"))


@pytest.mark.slow
def test_a_step_that_names_no_software_gets_hpcdls_own_environment(project, tier):
    python = make_venv(project.folder / "own", without=["mpi"]) / "bin/python"
    (next(project.folder.glob("own/lib/*/site-packages")) / "hpcdl.pth").write_text(
        str(Path(hpcdl.__file__).parents[1])
    )
    project.write("x.csv", "x\n1.5\n2.5\n")
    project.write("f.py", f"import sys\ndef staged(x):\n    return float(sys.prefix.startswith({str(tier)!r}))")
    project.workflow("""
        steps:
          data: {convert: {files: x.csv, fields: {x: {source: x, map: 'f.py:staged'}}}, resources: {nodes: 2}}
          a: {run: 'python -c "import sys; print(sys.prefix)" > $(self.out)/$RANK', ranks: 2}
    """)
    subprocess.run([python, "-m", "hpcdl", "run", "w.yaml"], cwd=project.folder, check=True, timeout=300)
    assert hpcdl.open_dataset(project.out("data"), raw=True)[0]["x"] == 1
    assert Path((project.out("a") / "1").read_text()).is_relative_to(tier)


@pytest.mark.slow
def test_a_node_that_takes_anothers_place_gets_a_copy_although_another_job_has_packed_again(project, tier):
    run = RunDir(project.dir)
    attempt = run.step("b").attempt(JobRecord(number=1, token="job"))
    with launcher_here(load_site(None), Allocation("job", ("n1", "n2"), None), project.folder) as launcher:
        use_software(launcher, Software(venv="env"), project.folder, (), (), project.folder / "log")
        staging = SoftwareStaging(launcher, "nvme", run, attempt)
        for node in ("n1", "n2"):
            if node == "n2":
                next(project.folder.glob("env/lib/*/site-packages/only_in_venv.py")).write_text("OFFSET = 7")
                project.run()
                assert seen(project)["offset"] == 7 and len(list(run.software.glob("*/archive/*"))) == 2
            launcher.resources = dataclasses.replace(launcher.resources, nodes=[node])
            assert staging.lacking() == [node]
            staging.stage()
            assert not (staging.lacking() or staging.warning)
            command = launcher.in_software(Command(["look", str(project.folder)], str(project.folder / "log")))
            assert launcher.run_plain(command, launcher.one_per_node()).ok
            found = json.loads((project.folder / node).read_text())
            assert all(Path(file).is_relative_to(tier / "hpcdl-1-job" / node) for file in found["files"])
            assert found["offset"] != 7


def test_a_spare_on_slurm_runs_from_its_own_copy_and_all_copies_are_removed(project, slurm, tier):
    command = "if [ $RANK = 1 ] && mkdir waiting; then sleep 600; fi; look $(self.out)"
    step = {"run": command, "ranks": "all", "software": {"venv": "env"}, "resources": {"nodes": 2, "spare_nodes": 1}}
    project.workflow(json.dumps({"steps": {"a": step}}))
    site = project.write("slurm.yaml", json.dumps({"extends": str(slurm.site), "stage_software": True}))
    driver = project.start("run", "w.yaml", "--site", site)
    project.wait_for_file("waiting")
    first, second, spare = project.attempts("a")[0]["nodes"]
    slurm.control("kill-node", second)
    project.finish(driver)
    for node in (first, spare):
        files = seen(project, node)["files"]
        assert all(file.startswith("/mnt/nvme/") for file in files)
        assert files[0].split("/")[3] not in slurm.control("exec", node, "ls", "/mnt/nvme")


def test_one_process_alone_stages_nothing(project, tier):
    project.workflow("steps: {a: {run: look $(self.out), software: {venv: env}}}")
    project.run()
    assert not Path(seen(project)["files"][0]).is_relative_to(tier)
    assert not (project.dir / "software").exists()


@pytest.mark.slow
def test_an_image_runs_from_the_nodes_copy(project, tier, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{find_apptainer().parent}:{os.environ['PATH']}")
    (tmp_path / "image").mkdir()
    image = build_image(tmp_path / "image")
    project.site(stage_software=True, storage={"nvme": {"path": str(tier)}}, container_args=APPTAINER_ARGS)
    run = 'cat /etc/image > $(self.out)/$RANK; echo "$APPTAINER_CONTAINER" >> $(self.out)/$RANK'
    project.workflow(json.dumps({"steps": {"a": {"run": run, "ranks": 2, "software": {"container": str(image)}}}}))
    project.run()
    inside, source = (project.out("a") / "1").read_text().splitlines()
    assert inside == "inside" and Path(source).is_relative_to(tier)


@pytest.mark.slow
def test_a_rank_makes_few_calls_on_the_shared_file_system(project):
    if not shutil.which("strace"):
        pytest.skip("there is no strace")
    packages = copy_packages([*FOR_ANY_TRAINING, "mpi4py", "mpich"], project.folder / "env")
    shutil.copy(numpy_framework.__file__, packages)
    model = "from numpy_framework import *\ndef build(shapes):\n    return Network([6, 1], Adam(0.01), 'tanh')"
    project.write("model.py", model)
    (packages / "torch.py").touch()  # the job only checks that it is there
    write_training(project.folder, framework="torch", loss="mse")
    ranks = shared_calls(project.folder, True, os.environ | {STAND_IN_VARIABLE: "numpy_framework"})
    assert len(ranks) == 2
    for calls in ranks:
        assert any("model.py" in call for call in calls) and len(calls) < 300, "\n".join(calls)


def test_any_change_to_a_file_changes_the_fingerprint_and_bytecode_does_not(tmp_path):
    (tmp_path / "env/lib/__pycache__").mkdir(parents=True)
    module, link = tmp_path / "env/lib/a.py", tmp_path / "env/lib/link"
    module.write_text("1")
    link.symlink_to("a.py")
    contents, status = Contents({str(tmp_path / "env"): True}), module.stat()
    fingerprints = [contents.fingerprint(bool)[0]]
    (tmp_path / "env/lib/__pycache__/a.pyc").touch()
    assert contents.fingerprint(bool)[0] == fingerprints[0]

    def edit_keeping_size_and_time():
        while module.stat().st_ctime_ns == status.st_ctime_ns:
            module.write_text("2")
            os.utime(module, ns=(status.st_atime_ns, status.st_mtime_ns))

    for change in (
        edit_keeping_size_and_time,
        lambda: (link.unlink(), link.symlink_to(tmp_path / "current")),
        lambda: (tmp_path / "current").symlink_to("v2"),
        (tmp_path / "env/lib/package").mkdir,
        (tmp_path / "env/share").mkdir,
        module.unlink,
    ):
        change()
        fingerprints.append(contents.fingerprint(bool)[0])
    assert len(set(fingerprints)) == len(fingerprints)
    with pytest.raises(HpcdlError, match="changed while it was being packed"):
        pack(contents, fingerprints[0], RunDir(tmp_path / "run"), bool, 10)
    assert not list(tmp_path.glob("run/software/*/archive/*"))


def test_a_job_asks_for_the_tier_and_a_site_without_one_is_refused(project):
    project.workflow("steps: {a: {run: x, resources: {nodes: 2}}}")
    storage = {"nvme": {"path": "/mnt", "directives": ["--constraint=nvme"]}}
    project.write("site.yaml", json.dumps({"extends": "slurm", "stage_software": True, "storage": storage}))
    assert "#SBATCH --constraint=nvme" in project.run("--site", "site.yaml", "--dry-run")
    project.edit('"/mnt"', '"/mnt", "scope": "shared"', "site.yaml")
    assert "stage_software needs a storage with scope: node" in project.run("--site", "site.yaml", code=2)
