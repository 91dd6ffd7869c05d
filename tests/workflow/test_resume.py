"""Resume by content, and the frozen plan."""

import os
import shutil

import pytest

import hpcdl
from tests.clusters import wait_until

WORKFLOW = """
params: {n: 1}
steps:
  a:
    run: python a.py $(params.n) > $(self.out)/v; echo a >> ran
    inputs: [table.txt]
    resources: {walltime: 1h, nodes: 1}
  b:
    run: cp $(steps.a.out)/v $(self.out); echo b >> ran
  c:
    run: echo c >> ran
"""


@pytest.fixture
def done(project):
    project.write(
        "a.py", "import sys\nfrom lib import helper\nprint(helper.WORD, sys.argv[1], open('table.txt').read())"
    )
    project.write("lib/helper.py", "WORD = 'one'")
    project.write("table.txt", "t")
    project.workflow(WORKFLOW)
    project.run()
    assert reran(project) == "abc"
    return project


def reran(project):
    steps = "".join(sorted(project.lines("ran")))
    (project.folder / "ran").unlink(missing_ok=True)
    return steps


def snapshot(folder):
    return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}


def test_what_does_not_change_the_work_reruns_nothing(done):
    done.edit("    inputs: [table.txt]\n", "")
    done.edit("  a:\n", "  a:   # a comment\n    inputs: table.txt\n    retries: 2\n    cores: 1\n    stage: none\n")
    done.edit("{walltime: 1h, nodes: 1}", "{nodes: 2, walltime: 2h, queue: debug}")
    for name in ("a.py", "table.txt", "lib/helper.py"):
        os.utime(done.folder / name)
    assert "Nothing to do" in done.run("--set", "n=1", "--site", done.site(setup="true"))
    moved = done.folder.rename(done.folder.with_name("moved"))
    done.folder, done.dir = moved, moved / "runs/w"
    assert "Nothing to do" in done.run()
    assert (reran(done), (done.out("b") / "v").read_text()) == ("", "one 1 t\n")


@pytest.mark.parametrize(
    ("file", "old", "new", "reason"),
    [
        pytest.param("w.yaml", "n: 1", "n: 2", "params.n changed from 1 to 2", marks=pytest.mark.slow),
        pytest.param("table.txt", "t", "u", "the file table.txt changed", marks=pytest.mark.slow),
        ("lib/helper.py", "one", "other", "the file lib/helper.py changed"),
    ],
)
def test_an_edit_reruns_the_step_and_its_dependants_and_undoing_it_is_free(done, file, old, new, reason):
    done.edit(old, new, file)
    before = snapshot(done.folder)
    plan = done.run("--dry-run")
    assert f"a  would run: {reason}" in plan
    assert "b  would run: a runs before it" in plan
    assert "c  up to date" in plan
    assert snapshot(done.folder) == before
    output = done.run()
    assert reason in output
    assert "the output of a changed" in output
    assert reran(done) == "ab"
    assert (done.out("b") / "v").read_text() != "one 1 t\n"
    done.edit(new, old, file)
    done.run()
    assert (reran(done), (done.out("b") / "v").read_text()) == ("", "one 1 t\n")


@pytest.mark.slow
def test_force_keep_and_named_steps(done):
    assert "(forced)" in done.run("--force", "a")
    assert reran(done) == "ab"
    done.edit("import sys", "import sys  # a remark", "a.py")
    done.run("--keep", "a")
    done.run()
    assert reran(done) == ""
    done.run("--set", "n=5", "a")
    assert reran(done) == "a"
    assert (done.status()["state"], done.status()["steps"]["b"]["state"]) == ("done", "waiting")
    done.cli("run", done.dir)
    assert (reran(done), (done.out("b") / "v").read_text()) == ("b", "one 5 t\n")
    assert "did you mean 'a'?" in done.run("--force", "A", code=2)


@pytest.mark.slow
def test_a_removed_output_is_made_again_and_what_follows_only_if_it_differs(done):
    shutil.rmtree(done.out("a").resolve())
    assert "its output was removed" in done.run()
    assert (reran(done), (done.out("a") / "v").read_text()) == ("a", "one 1 t\n")
    done.edit("; echo a", "; date +%N >> $(self.out)/v; echo a")
    done.run()
    reran(done)
    shutil.rmtree(done.out("a").resolve())
    done.run()
    assert (reran(done), (done.out("b") / "v").read_text()) == ("ab", (done.out("a") / "v").read_text())


@pytest.mark.slow
def test_clean_lists_and_then_removes_only_what_is_superseded(done):
    old = done.out("a").resolve()
    done.run("--set", "n=2")
    assert str(old.parent.relative_to(done.folder)) in done.cli("clean", "runs/w")
    assert old.exists()
    done.cli("clean", "runs/w", "--yes")
    assert not old.exists()
    assert "Nothing is superseded" in done.cli("clean", "runs/w")
    assert "Nothing to do" in done.cli("run", "runs/w")


@pytest.mark.parametrize(
    ("step", "script"),
    [
        ("{setup: cd sub, run: bash a.sh}", "sub/a.sh"),
        ("{setup: source env.sh, run: 'true'}", "env.sh"),
        ("{run: 'cd $(self.out); bash \"$OLDPWD/b.sh\"'}", "b.sh"),
        ("{run: 'echo color=#fff; bash tool'}", "tool"),
        ("{foreach: {program: [sim]}, run: ./$(item.program)}", "sim"),
    ],
)
def test_code_is_found_however_the_command_names_it(project, step, script):
    project.write(script, "#!/bin/bash\ntrue").chmod(0o755)
    project.workflow(f"steps: {{a: {step}}}")
    project.run()
    project.edit("true", ":", script)
    assert f"the file {script} changed" in project.run("--dry-run")


@pytest.mark.slow
def test_a_program_that_one_step_builds_for_the_next(project):
    project.write("sim.src", "#!/bin/bash\necho one >> ran")
    project.workflow("""
        steps:
          build: {run: install sim.src sim, inputs: sim.src}
          go: {run: ./sim, after: build}
    """)
    project.run()
    assert "Nothing to do" in project.run()
    project.edit("one", "two", "sim.src")
    project.run()
    assert project.lines("ran") == ["one", "two"]


def test_an_output_made_while_its_script_changed_is_not_reused(project):
    project.write("s.sh", "echo old")
    project.workflow("steps: {a: {run: 'mkdir once && sed -i s/old/new/ s.sh; bash s.sh > $(self.out)/v'}}")
    assert "the file s.sh changed while it ran" in project.run()
    project.edit("new", "old", "s.sh")
    assert "changed while it last ran" in project.run()
    assert (project.out("a") / "v").read_text() == "old\n"
    assert "Nothing to do" in project.run()


def test_projects_do_not_take_each_others_runs(project):
    for name in "AB":
        project.write(f"{name}/v", name)
        project.write(f"{name}/workflow.yaml", "name: sim\nsteps: {a: {run: cp v $(self.out), inputs: v}}")
    project.cli("run", "A/workflow.yaml")
    assert "use --dir" in project.cli("run", "B/workflow.yaml", code=2)
    project.folder = shutil.copytree(project.folder, project.folder.with_name("copy"), symlinks=True)
    project.write("A/v", "edited")
    project.cli("run", "runs/sim")
    assert (project.folder / "runs/sim/steps/a/out/v").read_text() == "edited"


def test_going_on_with_named_steps_starts_no_others(project):
    project.workflow("steps:\n  small: {run: '! mkdir first || false'}\n  big: {run: touch spent}")
    project.run("small", code=1)
    project.cli("run", project.dir)
    assert (project.status()["state"], (project.folder / "spent").exists()) == ("done", False)


GATED = """
params: {v: old}
steps:
  gate: {run: "touch waiting; until test -e open; do sleep 0.05; done; echo $(params.v) >> ran"}
  then: {run: "bash s.sh $(params.v) $(env.WORD)", after: gate}
"""


@pytest.fixture
def gated(project, monkeypatch):
    monkeypatch.setenv("WORD", "word")
    project.write("s.sh", "echo script $@ >> ran")
    project.workflow(GATED)
    project.run("--detach")
    project.wait_for_file("waiting")
    return project


def test_a_detached_run_finishes_alone_with_the_frozen_plan(gated):
    assert gated.status()["state"] == "running"
    gated.workflow("not: [a workflow")
    gated.write("open", "")
    gated.wait_for_state("done")
    assert gated.lines("ran") == ["old", "script old word"]
    gated.assert_nothing_left()


def test_a_script_that_changed_meanwhile_stops_its_step(gated):
    gated.write("s.sh", "echo edited >> ran")
    gated.write("open", "")
    gated.wait_for_state("failed")
    assert "s.sh changed after the run was started" in gated.cli("status")
    gated.cli("run", gated.dir, env={"WORD": "ignored"})
    assert gated.lines("ran") == ["old", "edited"]


@pytest.mark.slow
def test_a_run_that_would_supersede_a_live_job_needs_force(gated):
    assert "--force gate" in gated.run("--set", "v=new", code=2)
    gated.run("--once")
    assert gated.outcomes("gate") == [None]
    forced = gated.start("run", "w.yaml", "--set", "v=new", "--force", "gate")
    wait_until(lambda: len(gated.attempts("gate")) == 2, "the second attempt")
    gated.write("open", "")
    gated.finish(forced)
    assert gated.outcomes("gate") == ["cancelled", "ok"]
    assert gated.lines("ran") == ["new", "script new word"]


def test_once_does_not_start_a_failed_step_again(project):
    project.workflow("steps: {a: {run: 'echo >> ran; false'}}")
    project.run("--once")
    project.wait_for_state("failed")
    project.run("--once", code=1)
    project.cli("run", project.dir, "--once", code=1)
    assert len(project.lines("ran")) == 1


def test_the_python_interface(project):
    project.workflow("params: {file: x}\nsteps: {a: {run: 'cp $(params.file) $(self.out)/v'}}")
    result = hpcdl.run(project.folder / "w.yaml", dir=project.dir, params={"file": project.write("in", "text")})
    assert result == hpcdl.status(project.dir)
    assert (result["state"], (project.out("a") / "v").read_text()) == ("done", "text")
    assert hpcdl.run(project.dir, params={"file": "missing"})["state"] == "failed"
    with pytest.raises(hpcdl.HpcdlError, match="not a run directory"):
        hpcdl.status(project.folder)
