"""Outputs that lose files, and run directories that are moved or copied."""

import json
import os
import random
import shutil
import subprocess
import time

import pytest

import hpcdl
from tests.clusters import wait_until
from tests.released.installs import RELEASED, extract
from tests.search.searches import trials_in, write_search
from tests.training import ON_NUMPY

CAMPAIGN = """
params: {items: 6}
steps:
  sim:
    foreach: {i: {range: $(params.items)}}
    run: python -S sim.py $(item.i) $(self.out)
  data:
    convert:
      files: $(steps.sim.out)/*/deep/x.csv
      fields: {x: {source: x, map: "note.py:note", normalize: standardize}}
      shard_size: 170
  links:
    run: |
      echo links >> ran
      ln -s $(steps.sim.out)/0000/deep/x.csv $(steps.data.out)/train $(self.out)
      mkdir $(self.out)/empty
      echo own > $(self.out)/own
      ln -s $(self.out)/own $(self.out)/same
  last:
    run: echo last >> ran; cat $(steps.links.out)/{x.csv,same} $(steps.sim.out)/*/deep/x.csv > $(self.out)/all
"""

SIMULATION = """
import os, sys
i, out = int(sys.argv[1]), sys.argv[2]
os.mkdir(f"{out}/deep")
print("x", *(100 * i + row + 0.5 for row in range(10)), sep="\\n", file=open(f"{out}/deep/x.csv", "w"))
print("converged", file=open(f"{out}/log", "w"))
os.symlink(f"{out}/log", f"{out}/latest")
print(f"item {i}", file=open("ran", "a"))
"""

NOTE = """
def note(x):
    if x % 100 == 9.5:
        print(f"shard {int(x // 100)}", file=open("ran", "a"))
    return x
"""

STEPS = ("sim", "data", "links", "last")


def write_campaign(project):
    project.write("sim.py", SIMULATION)
    project.write("note.py", NOTE)
    project.workflow(CAMPAIGN)


@pytest.fixture
def campaign(project):
    write_campaign(project)
    project.run()
    assert reran(project) == sorted([*(f"{part} {i}" for part in ("item", "shard") for i in range(6)), "links", "last"])
    return project


def reran(project):
    lines = sorted(project.lines("ran"))
    (project.folder / "ran").unlink(missing_ok=True)
    return lines


def contents(project, steps=STEPS):
    """As a reader sees them, through links."""
    return {
        (step, os.path.relpath(os.path.join(folder, file), project.out(step))): open(f"{folder}/{file}", "rb").read()
        for step in steps
        for folder, _, files in os.walk(project.out(step), followlinks=True)
        for file in files
    }


@pytest.mark.slow
def test_random_purges_are_repaired_with_nothing_else_redone(campaign):
    original, rng, seen = contents(campaign), random.Random(3), set()
    own = [key for key in original if not key[1].startswith("train/") or key[0] != "links"]
    for _ in range(5):
        expected = set()
        for step, name in rng.sample(own, 5):
            path = campaign.out(step) / name
            is_cut = rng.random() < 0.5 and not path.is_symlink()
            os.truncate(path, rng.randrange(path.stat().st_size)) if is_cut else path.unlink()
            if step == "sim":
                expected.add(f"item {int(name[:4])}")
            elif step != "data":
                expected.add(step)
            elif is_cut and name.endswith(".h5"):  # a deleted one is still in the step's work folder
                expected.add(f"shard {int(name[6:11])}")
        shown = campaign.run()
        assert reran(campaign) == sorted(expected), shown
        assert contents(campaign) == original
        seen |= {line.split()[0] for line in expected}
    assert seen >= {"item", "shard", "links"}
    assert "Nothing to do" in campaign.run()
    campaign.cli("clean", campaign.dir, "--yes")
    assert not list(campaign.dir.glob("steps/*/versions/*/*damaged*"))
    assert contents(campaign) == original


@pytest.mark.slow
def test_more_items_take_over_only_whole_ones(campaign):
    for item in ("0001", "0004"):
        (campaign.out("sim") / item / "deep/x.csv").unlink()
    assert "missing or cut short (0001/deep/x.csv, 0004/deep/x.csv)" in campaign.run("--dry-run")
    campaign.run("--set", "items=7")
    assert [line for line in reran(campaign) if "item" in line] == ["item 1", "item 4", "item 6"]
    assert len(hpcdl.open_dataset(campaign.out("data"))) == 70


def test_an_unfinished_step_makes_its_purged_items_again(project):
    project.workflow("""
        steps:
          a: {foreach: {i: {range: 3}}, run: 'test $(item.i) != 2 -o -e open; echo $(item.i) | tee -a ran > $(self.out)/v'}
    """)
    project.run(code=1)
    next(project.dir.glob("steps/a/versions/*/out/0000/v")).unlink()
    project.write("open", "")
    project.run()
    assert (reran(project), len(contents(project, ["a"]))) == (list("0012"), 3)


@pytest.mark.slow
def test_keep_accepts_files_that_were_removed_on_purpose(campaign):
    (campaign.out("sim") / "0002/log").unlink()
    shown = campaign.run("--keep", "sim")
    assert "kept, though its output has files that are missing or cut short (0002/log)" in shown
    assert "Nothing to do" in campaign.run()
    campaign.run("--force", "last")
    assert reran(campaign) == ["last"]


def test_a_resumable_command_never_goes_on_from_its_damaged_output(project):
    project.workflow("""
        steps:
          a:
            resumable: true
            run: cd $(self.out); test -e finished || { echo data > data; touch finished; }
          b: {run: echo b >> ran, after: a}
    """)
    project.run()
    (project.out("a") / "data").write_text("d")
    assert "repaired, with the same content" in project.run()
    assert ((project.out("a") / "data").read_text(), reran(project)) == ("data\n", ["b"])


PURGED_WHILE_WAITING = """
steps:
  a: {run: 'echo a >> ran; mkdir $(self.out)/d; CONTENT > $(self.out)/d/v'}
  early: {run: 'echo early >> ran; cp $(steps.a.out)/d/v $(self.out)'}
  purge: {run: 'if mkdir purged; then rm $(steps.a.out)/d/v; fi', after: early}
  late: {run: 'echo late >> ran; cmp $(steps.a.out)/d/v $(steps.early.out)/v', after: purge}
"""


@pytest.mark.slow
@pytest.mark.parametrize(("content", "again"), [("echo same", ["a"]), ("date +%N", ["a", "early"])])
def test_a_job_that_finds_its_input_damaged_has_it_repaired_first(project, content, again):
    project.workflow(PURGED_WHILE_WAITING.replace("CONTENT", content))
    assert "the output of a has files that are missing or cut short (d/v)" in project.run()
    assert project.lines("ran") == ["a", "early", *again, "late"]
    assert [attempt["cause"] for attempt in project.attempts("late")] == ["damaged_input", "ok"]


@pytest.mark.slow
def test_an_output_that_never_stays_whole_fails_the_step_that_needs_it(project):
    project.workflow(PURGED_WHILE_WAITING.replace("CONTENT", "date +%N").replace("mkdir purged", "true"))
    assert "step late failed: the output of a has files that are missing" in project.run(code=1)
    assert (project.lines("ran").count("a"), "late" in project.lines("ran")) == (2, False)
    assert "add --keep a" in project.cli("status")


ITEMS = """
steps:
  a: {foreach: {i: {range: 3}}, run: 'test ! -e broken; echo $(item.i) | tee -a ran $(self.out)/w > $(self.out)/v'}
  b: {run: 'cat $(steps.a.out)/*/v > $(self.out)/all'}
"""


@pytest.mark.slow
@pytest.mark.parametrize(("lost", "again"), [([], ""), (["0001/v"], "012"), (["../*.json", "*/?"], "012")])
def test_the_list_of_files_may_be_purged_too(project, lost, again):
    project.workflow(ITEMS)
    project.run()
    reran(project)
    out = project.out("a").resolve()
    for pattern in ["../files-out.jsonl", *lost]:
        for file in out.glob(pattern):
            file.unlink()
    project.run("--force", "b")
    assert (reran(project), (project.out("b") / "all").read_text()) == (list(again), "0\n1\n2\n")


@pytest.mark.slow
def test_keep_brings_back_what_a_failed_repair_set_aside(project):
    project.workflow(ITEMS)
    project.run()
    for file in project.out("a").glob("*/w"):
        file.unlink()
    project.write("broken", "")
    project.run(code=1)
    project.cli("clean", project.dir, "--yes")
    assert "Nothing to do" in project.run("--keep", "a")
    assert list(contents(project, ["a"]).values()).count(b"1\n") == 1
    assert "Nothing to do" in project.run()


@pytest.mark.slow
def test_links_lead_where_they_did_when_they_are_copied_and_after_a_move(project):
    project.write("mesh", "of the project")
    project.workflow("""
        params: {baseline: /dev/null}
        steps:
          a: {run: 'date +%N > $(self.out)/v'}
          b: {run: 'ln -s $(steps.a.out)/v "$PWD/mesh" $(self.out); ln -s $(params.baseline) $(self.out)/baseline'}
          c: {run: 'cp -r $(steps.b.out) $(self.out)/case; cat $(self.out)/case/{v,mesh}; echo c >> ran'}
    """)
    other = project.folder.with_name("other")
    project.run("--dir", other, "a")
    theirs = (other / "steps/a/out/v").resolve()
    project.run("--set", f"baseline={theirs}")
    before = contents(project, "bc")
    assert before["b", "baseline"] == theirs.read_bytes() != before["b", "v"]
    project.folder = project.folder.rename(project.folder.with_name("moved"))
    project.dir = project.folder / "runs/w"
    assert "Nothing to do" in project.cli("run", project.dir)
    assert contents(project, "bc") == before


@pytest.mark.slow
def test_a_job_also_checks_the_outputs_that_its_inputs_link_to(project):
    project.workflow("""
        steps:
          a: {run: 'echo a >> ran; mkdir $(self.out)/d; echo data > $(self.out)/d/v'}
          b: {run: 'ln -s $(steps.a.out)/d $(self.out); rm $(self.out)/d/v'}
          c: {run: 'cat $(steps.b.out)/d/v >> ran'}
    """)
    project.run()
    assert project.lines("ran") == ["a", "a", "data"]


@pytest.mark.slow
def test_a_login_node_looks_at_a_sample_and_the_job_that_reads_an_output_at_all(project, pbs):
    project.workflow("""
        steps:
          a: {run: 'echo a >> ran; cd $(self.out); mkdir d; cd d; seq 30000 | xargs touch'}
          b: {run: 'ls $(steps.a.out)/d | wc -l >> ran'}
    """)
    project.run("--site", pbs.site)
    (project.out("a") / "d/777").unlink()
    project.run("--site", pbs.site, "--force", "b")
    assert project.lines("ran") == ["a", "30000", "a", "30000"]


@pytest.mark.slow
def test_a_file_that_shows_up_late_on_a_node_is_not_taken_for_purged(project, pbs):
    site = project.write("site.yaml", json.dumps({"extends": str(pbs.site), "file_grace": "5m"}))
    project.workflow("""
        steps:
          a: {run: 'echo a >> ran; mkdir $(self.out)/d; echo data > $(self.out)/d/v'}
          hide: {run: 'mv $(steps.a.out)/d/v hidden'}
          b: {run: 'cat $(steps.a.out)/d/v >> ran', after: hide}
    """)
    driver = project.start("run", "w.yaml", "--site", site)
    wait_until(lambda: list(project.dir.glob("steps/b/attempts/*/ballast")), "the job of b to begin")
    time.sleep(2)
    (project.folder / "hidden").rename(project.out("a") / "d/v")
    project.finish(driver)
    assert (project.lines("ran"), project.outcomes("b")) == (["a", "data"], ["ok"])


@pytest.mark.slow
@pytest.mark.parametrize("how", ["mv", "cp -rL", "cp -a"])
def test_a_moved_or_copied_run_is_up_to_date_and_goes_on(campaign, how):
    original, before = contents(campaign), campaign.folder
    campaign.folder = before.with_name("elsewhere")
    campaign.dir = campaign.folder / "runs/w"
    subprocess.run([*how.split(), before, campaign.folder], check=True)
    shutil.rmtree(before, ignore_errors=True)
    assert "Nothing to do" in campaign.run()
    assert contents(campaign) == original
    campaign.run("--set", "items=7")
    assert [line for line in reran(campaign) if "item" in line] == ["item 6"]
    campaign.cli("clean", campaign.dir, "--yes")
    assert not list(campaign.dir.glob("steps/*/.out*"))
    assert (campaign.out("sim") / "0003/latest").read_text() == "converged\n"
    assert len(hpcdl.open_dataset(campaign.out("data"))) == 70


@pytest.mark.slow
def test_released_outputs_are_listed_as_they_are_found(project, tmp_path):
    write_campaign(project)
    (tmp_path / "old").mkdir()
    project.run(env={"PYTHONPATH": str(extract(RELEASED[0], tmp_path / "old"))})
    original = contents(project)
    reran(project)
    project.folder = project.folder.rename(project.folder.with_name("moved"))
    project.dir = project.folder / "runs/w"
    assert not (project.out("links") / "x.csv").exists()
    assert "Nothing to do" in project.run()
    assert contents(project) == original
    (project.out("sim") / "0005/deep/x.csv").unlink()
    project.run()
    assert (reran(project), contents(project)) == (["item 5"], original)


@pytest.mark.slow
def test_a_released_dataset_that_lost_a_shard_before_the_upgrade_is_noticed(project, tmp_path):
    write_campaign(project)
    (tmp_path / "old").mkdir()
    project.run("data", env={"PYTHONPATH": str(extract(RELEASED[0], tmp_path / "old"))})
    (project.out("data") / "train/00002.h5").unlink()
    assert "missing or cut short (train/00002.h5)" in project.run("data")
    assert len(hpcdl.open_dataset(project.out("data"))[:]["x"]) == 60


@pytest.mark.slow
def test_a_search_and_a_training_are_repaired_from_their_checkpoints_also_in_a_copy(project, monkeypatch):
    for name, value in ON_NUMPY.items():
        monkeypatch.setenv(name, value)
    write_search(project, "args.rate: {choice: [0.01, 0.02, 0.03]}", "halving: false")
    project.write(
        "w.yaml",
        (project.folder / "w.yaml").read_text()
        + """\
  fit:
    train: {data: $(steps.dataset.out), model: model.py:build, args: {width: 4}, inputs: x, targets: y, epochs: 2}
  then: {run: echo then >> ran, after: fit}
""",
    )
    project.run()
    trials, fitted = trials_in(project.out("tune")), contents(project, ["fit"])
    for name in ("metrics.jsonl", "results.json", "model.json"):
        (project.out("fit") / name).unlink()
    (project.out("tune") / "trials/0001/model.json").unlink()
    project.run()
    assert (contents(project, ["fit"]), project.lines("ran")) == (fitted, ["then"])
    subprocess.run(["cp", "-rL", project.dir, project.folder / "copy"], check=True)
    project.dir = project.folder / "copy"
    next(project.dir.glob("steps/tune/versions/*/out/results.json")).unlink()
    project.cli("run", "copy")
    again = {trial["trial"]: trial for trial in trials_in(project.out("tune"))}
    assert [again[trial["trial"]] == trial for trial in trials] == [True, False, True]
    assert again[1]["curve"] == trials[1]["curve"]
    assert (project.out("tune") / "trials/0001/model.json").exists()
    assert (project.out("tune") / "best/model.json").exists()
