"""Steps in a venv, a conda environment or a container. Apptainer is the real one; Shifter and podman-hpc are stand-ins."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys

import h5py
import numpy as np
import psutil
import pytest
import uproot

import hpcdl
from tests.clusters import STANDINS, wait_until
from tests.environments import make_venv
from tests.images import APPTAINER_ARGS, build_image, find_apptainer
from tests.support import NASTY

IMAGE = "registry/image:1"


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    return build_image(tmp_path_factory.mktemp("image"))


@pytest.fixture(params=["apptainer", "shifter", "podman-hpc"])
def container(request, project, monkeypatch):
    """Writes a local site with that runtime, and gives the image's name."""
    is_real = request.param == "apptainer"
    monkeypatch.setenv("PATH", f"{find_apptainer().parent if is_real else STANDINS / 'bin'}:{os.environ['PATH']}")
    # Without the folders that Apptainer mounts by itself, only what hpcdl mounts is there.
    arguments = [*APPTAINER_ARGS, "--no-mount", "tmp,home,cwd"] if is_real else []
    monkeypatch.setenv("HPCDL_SITE", str(project.site(container_runtime=request.param, container_args=arguments)))
    return request.getfixturevalue("image") if is_real else IMAGE


def mounts_of(image):
    """Apptainer gives these processes no environment, so they are known by the file that they hold."""
    found = []
    for process in psutil.process_iter(["name"]):
        with contextlib.suppress(psutil.Error):
            if "squashfuse" in process.info["name"] and str(image) in (file.path for file in process.open_files()):
                found.append(process)
    return found


def test_a_container_sees_the_steps_files_variables_and_gpus(project, container, tmp_path):
    (outside := tmp_path / 'else, "where": x').mkdir()
    (outside / "input").write_text("input\n")
    project.write("data/file", "staged\n")
    project.write(
        "look.sh",
        """
        { cat "$1" "$2/file"; echo "$OF_THE_IMAGE|$WORD|$TOKEN|$CUDA_VISIBLE_DEVICES|${PYTHONPATH##*:}|$PWD"; } > "$3/$RANK"
    """,
    )
    step = {
        "run": "bash look.sh $(params.input) $(self.data) $(self.out)",
        "data": "data",
        "ranks": 2,
        "secrets": "TOKEN",
    }
    step |= {"env": {"OF_THE_IMAGE": "step", "WORD": "$(params.word)"}, "software": {"container": str(container)}}
    items = {"foreach": {"n": [1]}, "run": "echo $OF_THE_IMAGE > $(self.out)/x", "software": step["software"]}
    params = {"input": str(outside / "input"), "word": NASTY}
    project.workflow(json.dumps({"params": params, "steps": {"a": step, "items": items}}))
    project.dir = tmp_path / "far away"
    project.run("--dir", project.dir, env={"CUDA_VISIBLE_DEVICES": "3,4", "TOKEN": "a $(secret)"})
    for rank, gpu in enumerate("34"):
        expected = f"input\nstaged\nstep|{NASTY}|a $(secret)|{gpu}|/of/the/image|{project.folder}\n"
        assert (project.out("a") / str(rank)).read_text() == expected
    assert (project.out("items") / "0000/x").read_text() == "image\n"


@pytest.mark.slow
def test_exit_codes_and_timeouts_pass_through_a_container(project, container):
    project.workflow(f"""
        steps:
          fails: {{run: echo last words; exit 7, software: &image {{container: "{container}"}}}}
          slow: {{run: "trap '' TERM; sleep 600", timeout: 3s, software: *image}}
    """)
    output = project.run(code=1)
    assert "exited with code 7\n  | last words" in output
    assert "ran past its timeout" in output
    wait_until(lambda: not mounts_of(container), "the image to be unmounted", 20)
    project.assert_nothing_left()


@pytest.mark.slow
@pytest.mark.parametrize("ranks", ["", "ranks: 1,"])
def test_a_command_in_a_container_is_warned_and_has_time_to_save(project, container, ranks):
    """It saves with programs of the image, which must therefore outlive the signal."""
    project.write(
        "work.sh",
        """
        [ ! -e "$1/saved" ] || exit 0
        trap 'trap "" USR1; sleep 0.5; uname > "$1/saving" && cat "$1/saving" > "$1/saved"; exit 0' USR1
        echo > started
        while true; do sleep 0.1 || true; done
    """,
    )
    project.workflow(f"""
        steps:
          a: {{run: bash work.sh $(self.out); echo done, {ranks} resumable: true, signal: USR1, software: {{container: "{container}"}}}}
    """)
    process = project.start("run", "w.yaml")
    project.wait_for_file("started")
    project.warn("a")
    project.finish(process)
    assert project.outcomes("a") == ["walltime", "ok"]
    assert (project.out("a") / "saved").read_text() == "Linux\n"


@pytest.mark.slow
def test_a_venv_runs_commands_and_conversions_and_identifies_the_step(project):
    for name in ("env", "other"):
        make_venv(project.folder / name, without=())
    with h5py.File(project.folder / "x.h5", "w") as file:
        file["x"] = np.zeros((20, 1), "f4")
    project.write("f.py", "import only_in_venv\ndef add(x):\n    return x + only_in_venv.OFFSET")
    project.workflow("""
        steps:
          data:
            convert: {files: x.h5, fields: {x: {source: x, map: 'f.py:add'}}}
          read:
            run: python -c 'import hpcdl, sys; print(sys.prefix, len(hpcdl.open_dataset(sys.argv[1])))' $(steps.data.out)
            software: {venv: env}
            show: true
          plain: {run: 'python -c "import sys; print(sys.prefix)"', software: {}, show: true}
    """)
    output = project.run("--site", project.site(software={"venv": "other"}))
    assert f"    {project.folder / 'env'} " in output
    assert f"    {sys.prefix}\n" in output
    assert hpcdl.open_dataset(project.out("data"), raw=True)[0]["x"] == 100
    assert "Nothing to do" in project.run("--site", project.site(software={"venv": "env"}))
    project.edit("{venv: env}", "{venv: other}")
    assert 'software.venv changed from "env" to "other"' in project.run("--dry-run")


def test_a_conda_environment_is_activated_by_name_or_path(project, monkeypatch, tmp_path):
    if not shutil.which("micromamba"):
        pytest.skip("there is no micromamba")
    monkeypatch.setenv("MAMBA_ROOT_PREFIX", str(tmp_path / "mamba"))
    monkeypatch.setenv("HOME", str(tmp_path))
    subprocess.run(["micromamba", "create", "--offline", "-qy", "-n", "science"], check=True, timeout=60)
    prefix = tmp_path / "mamba/envs/science"
    project.write(prefix / "etc/conda/activate.d/lib.sh", 'export LIB_HOME="$CONDA_PREFIX/lib"')
    project.write(prefix / "bin/tool", '#!/bin/sh\necho "tool $LIB_HOME"').chmod(0o755)
    project.workflow(f"""
        steps:
          named: {{run: tool, ranks: 1, software: {{conda: science}}, show: true}}
          by_path: {{run: tool, software: {{conda: "{prefix}"}}, show: true}}
          wrong: {{run: tool, software: {{conda: sciense}}}}
    """)
    output = project.run(code=1)
    assert output.count(f"    tool {prefix}/lib\n") == 2
    assert "there is no conda environment 'sciense'; did you mean 'science'" in output


def test_what_the_software_lacks_is_named_with_the_line_that_installs_it(project):
    make_venv(project.folder / "env")
    project.write("train.py", "")
    project.workflow("steps: {fit: {train: {script: train.py}, software: {venv: env}}}")
    line = "env/bin/python -m pip install numpy h5py xxhash pydantic pyzmq tensorflow keras mpi4py mpich"
    assert line in project.run(code=1)


def test_a_reader_that_the_software_lacks_is_named(project):
    make_venv(project.folder / "env", without=["uproot"])
    with uproot.recreate(project.folder / "x.root") as file:
        file["tree"] = {"x": np.zeros(20)}
    project.workflow("steps: {a: {convert: {files: x.root, fields: {x: {source: tree/x}}}, software: {venv: env}}}")
    assert "env/bin/python -m pip install uproot" in project.run(code=1)


def test_items_and_conversions_on_other_nodes_run_in_the_software(project, slurm_with_gpus):
    make_venv(project.folder / "env", without=())
    with h5py.File(project.folder / "x.h5", "w") as file:
        file["x"] = np.zeros((20, 1), "f4")
    project.write("f.py", "import only_in_venv\ndef add(x):\n    return x + only_in_venv.OFFSET")
    project.workflow("""
        steps:
          data: {convert: {files: x.h5, fields: {x: {source: x, map: 'f.py:add'}}}, resources: &two {nodes: 2, cores: 1}}
          items: {foreach: {n: [1, 2]}, run: python -m only_in_venv, resources: *two}
    """)
    site = {"extends": str(slurm_with_gpus.site), "software": {"venv": "env"}}
    project.run("--site", project.write("site.yaml", json.dumps(site)))
    assert hpcdl.open_dataset(project.out("data"), raw=True)[0]["x"] == 100


def test_a_python_that_setup_activates_is_still_ignored_but_with_a_warning(project):
    make_venv(project.folder / "env")
    with h5py.File(project.folder / "x.h5", "w") as file:
        file["x"] = np.zeros((20, 1), "f4")
    project.workflow(
        "steps: {data: {setup: source env/bin/activate, convert: {files: x.h5, fields: {x: {source: x}}}}}"
    )
    project.run()
    assert (
        f"warning: setup activates {project.folder}/env/bin/python, but" in project.status()["steps"]["data"]["message"]
    )


@pytest.mark.parametrize(
    ("software", "message", "code"),
    [
        ("{venv: nowhere}", "w.yaml:1: steps.a.software: .*nowhere is not a virtual environment", 2),
        ("{conda: ./nowhere}", "nowhere is not a conda environment", 2),
        ("{container: no.sif}", "there is no image .*no.sif", 2),
        ("{container: --privileged}", "neither a path nor a name", 2),
        ("{venv: a, conda: b}", "choose one of venv and conda", 2),
        ("{container: w.yaml}", "the job has no shifter; load it in setup", 1),
    ],
)
def test_mistakes(project, software, message, code):
    project.workflow(f"steps: {{a: {{run: x, software: {software}}}}}")
    site = project.site(container_runtime="shifter" if code == 1 else "apptainer")
    assert re.search(message, project.run("--site", site, code=code))
