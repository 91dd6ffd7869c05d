"""A secret's value is in no file that others can read, and in no output of any command."""

import json
import os
import stat
import subprocess
import sys

import h5py
import pytest

from tests.released.installs import RELEASED, extract

KEY, NEW_KEY, TOKEN = "k3y-0f-th3-us3r", "an0th3r-0n3", "t0k3n with 'quotes'"
WORKFLOW = """
steps:
  a:
    env: {KEY: $(env.API_KEY), BOTH: "x-$(env.API_KEY)"}
    secrets: [TOKEN]
    setup: echo "$KEY"
    run: 'echo "$KEY $TOKEN" | tee -a ../seen; test ! -e fail'
    ranks: 2
    show: true
  items: {foreach: {n: [1, 2]}, secrets: TOKEN, run: 'echo "$TOKEN"; test ! -e fail'}
  data:
    env: {KEY: $(env.API_KEY)}
    convert: {files: x.h5, fields: {x: {source: x}}}
"""


def readable_by_others(folder):
    for entry in os.scandir(folder):
        if not entry.is_symlink() and entry.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH):
            yield from readable_by_others(entry.path) if entry.is_dir() else [entry.path]


def assert_hidden(project, outputs, *values):
    outputs = [
        *outputs,
        *(project.cli(*words) for words in [("status", project.dir), ("status", project.dir, "--json")]),
    ]
    files = {path: open(path, errors="replace").read() for path in readable_by_others(project.dir)}  # noqa: SIM115
    assert str(project.dir / "plan.json") in files
    for value in values:
        assert not [text for text in outputs if value in text]
        assert not [path for path, text in files.items() if value in text]


@pytest.mark.slow
def test_values_reach_the_step_and_nowhere_else(project):
    with h5py.File(project.folder / "x.h5", "w") as file:
        file["x"] = [[1.0]] * 20
    project.workflow(WORKFLOW)
    env = {"API_KEY": KEY, "TOKEN": TOKEN}
    project.write("fail", "")
    outputs = [project.run("--dry-run", env=env), project.run(env=env, code=1)]
    assert "<hidden> <hidden>" in outputs[1]
    assert_hidden(project, outputs, KEY, TOKEN)

    (project.folder / "fail").unlink()
    outputs.append(project.cli("run", project.dir))  # as from cron, without the variables
    assert project.lines("../seen")[-1] == f"{KEY} {TOKEN}"
    assert "Nothing to do" in project.run(env=env | {"TOKEN": "renewed-token"})

    env["API_KEY"] = NEW_KEY
    outputs += [project.run("--dry-run", env=env), project.run(env=env)]
    assert "env.API_KEY changed\n" in outputs[-2]
    assert project.lines("../seen")[-1] == f"{NEW_KEY} {TOKEN}"
    outputs += [project.cli("logs", project.dir, *words) for words in (["a"], ["a", "--attempt", "1"], ["items"])]
    assert_hidden(project, outputs, KEY, NEW_KEY, TOKEN)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_a_colleague_sees_the_status(project, tmp_path):
    project.workflow("steps: {a: {env: {KEY: $(env.API_KEY)}, run: echo $KEY}}")
    project.run(env={"API_KEY": KEY})
    # The test's folders and Python are closed to others, so the run becomes the root once all is imported.
    look = (
        "import os, sys, hpcdl; hpcdl.status(sys.argv[1]); os.chroot(sys.argv[1]); os.setgid(65534); os.setuid(65534); "
        "print(hpcdl.status('/')['state'], os.access('/secrets.json', os.R_OK))"
    )
    assert subprocess.check_output([sys.executable, "-c", look, project.dir], text=True, timeout=60) == "done False\n"


def test_a_pbs_job_gets_the_secret_without_inheriting_it(project, pbs):
    project.workflow("steps: {a: {secrets: TOKEN, run: 'echo \"$TOKEN\" | tee ../seen'}}")
    site = project.write("site.yaml", json.dumps({"extends": str(pbs.site), "directives": []}))
    assert_hidden(project, [project.run("--site", site, env={"TOKEN": TOKEN})], TOKEN)
    assert project.lines("../seen") == [TOKEN]


def test_a_path_from_the_environment_is_not_hidden(project):
    project.workflow("steps: {a: {env: {DATA: $(env.WHERE)}, run: echo $DATA, show: true}}")
    assert f"    {project.folder}\n" in project.run(env={"WHERE": str(project.folder)})


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("secrets: TOKEM, run: x", "steps.a.secrets: the variable TOKEM is not set; did you mean 'TOKEN'"),
        ("secrets: a-b, run: x", "not a name for an environment variable"),
        ("secrets: TOKEN, run: x, resources: {queue: $(env.TOKEN)}", "TOKEN is a secret, so $(env.TOKEN) can only"),
        ("secrets: TOKEN, run: 'echo $(( $(env.TOKEN) ))'", "must be a whole number"),
    ],
)
def test_mistakes(project, step, message):
    project.workflow(f"steps: {{a: {{{step}}}}}")
    output = project.run(env={"TOKEN": KEY}, code=2)
    assert message in output
    assert KEY not in output


@pytest.mark.slow
def test_a_run_from_before_values_were_hidden_stays_up_to_date_and_is_closed(project, tmp_path):
    (tmp_path / "released").mkdir()
    released = {"PYTHONPATH": str(extract(RELEASED[0], tmp_path / "released"))}
    project.workflow("steps: {a: {env: {KEY: $(env.API_KEY)}, run: echo $KEY, ranks: 1}}")
    for key in (KEY, NEW_KEY):
        project.run(env=released | {"API_KEY": key})
    assert NEW_KEY in (project.dir / "plan.json").read_text()
    outputs = [project.cli("status", project.dir, "--json"), project.run(env={"API_KEY": NEW_KEY})]
    assert "Nothing to do" in outputs[1]
    assert_hidden(project, outputs, KEY, NEW_KEY)
