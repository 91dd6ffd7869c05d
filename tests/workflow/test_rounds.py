"""`repeat`, with shell commands and with a small loop of simulating, converting and training on synthetic data."""

import json
import shutil

import numpy as np
import pytest

import hpcdl
from hpcdl.engine.planning import RunOptions, draft_plan
from tests.clusters import wait_until
from tests.support import NASTY

COUNTING = """
params: {rounds: 2, enough: 99}
steps:
  learn:
    repeat:
      rounds: $(params.rounds)
      carry:
        points: {first: [{x: 1}, {x: 2}], then: $(steps.choose.results.points)}
      steps:
        simulate:
          foreach: $(round.points)
          run: |
            while test -e hold$(item.x); do touch held; sleep 0.1; done
            echo $(item.x) | tee $(self.out)/x >> simulated
        choose:
          run: |
            echo choosing in round $(round.number)
            n=$(cat $(rounds.simulate.out)/*/*/x | wc -l)
            good=$(test $n -ge $(params.enough) && echo true || echo false)
            echo '{"points": [{"x": '$((n+1))'}, {"x": '$((n+2))'}], "seen": '$n', "good": '$good'}' \\
              > $(self.out)/results.json
  summary:
    run: echo $(steps.choose.results.seen) $(cat $(rounds.simulate.out)/*/*/x) > $(self.out)/all
"""
UNTIL = ("      carry:", "      until: $(steps.choose.results.good)\n      carry:")


def simulated(project):
    return sorted(map(int, project.lines("simulated")))


def summary(project):
    return (project.out("summary") / "all").read_text().split()


def states(project):
    return {name: step["state"] for name, step in project.status()["steps"].items()}


@pytest.mark.slow
def test_rounds_carry_values_and_raising_them_runs_only_the_new_one(project):
    project.workflow(COUNTING)
    plan = project.run("--dry-run")
    assert "learn, round 2 of 2:\nsimulate.2  would run: first run" in plan
    assert plan.count("job script of simulate") == 1 and not project.dir.exists()
    assert "learn: 2 rounds done." in project.run()
    assert summary(project) == ["4", "1", "2", "3", "4"]

    project.edit("rounds: 2", "rounds: 3")
    project.edit("echo choosing", "echo picking")
    assert "simulate.2  would run: choose.1 runs before it" in project.run("--dry-run")
    plan = project.run("--dry-run", "--keep", "choose")
    assert "choose.2    up to date" in plan and "simulate.3  would run: first run\n            1 node, 2 items" in plan
    project.run("--keep", "choose")
    assert simulated(project) == [1, 2, 3, 4, 5, 6] and summary(project)[0] == "6"
    jobs = {name: len(step["attempts"]) for name, step in project.status()["steps"].items()}
    assert jobs.pop("summary") == 2 and set(jobs.values()) == {1}
    assert project.out("choose").resolve() == project.out("choose.3").resolve()

    assert project.status()["repeats"]["learn"]["results"]["choose"] == {"seen": [2, 4, 6]}
    assert "learn: 3 rounds done\nROUND         1  2  3\nchoose: seen  2  4  6" in project.cli("status")
    page = (project.dir / "report.html").read_text()
    assert "choose: seen" in page and "3 rounds done" in page and "could not be drawn" not in page
    assert "picking in round 3" in project.cli("logs", project.dir, "choose")
    assert "choosing in round 1" in project.cli("logs", project.dir, "choose.1")

    project.cli("clean", project.dir, "--yes")
    shutil.copytree(project.dir, project.folder / "copy")  # as `cp -rL` does, with folders in place of links
    assert "Nothing to do." in project.run("--dir", "copy", "--dry-run")
    assert not (project.folder / "copy/steps/simulate.3/rounds/0001").is_symlink()
    assert "Nothing to do" in project.run("--dir", "copy")
    assert (project.folder / "copy/steps/simulate.3/rounds/0001").is_symlink()


@pytest.mark.slow
def test_until_ends_the_rounds_and_later_steps_get_the_last_that_ran(project):
    project.workflow(COUNTING)
    project.edit(*UNTIL)
    settings = ("--set", "rounds=4", "--set", "enough=4")
    assert "learn: ended by until after round 2 of 4." in project.run(*settings)
    assert summary(project) == ["4", "1", "2", "3", "4"] and project.status()["state"] == "done"
    assert [name for name, state in states(project).items() if state == "skipped"] == [
        f"{step}.{number}" for number in (3, 4) for step in ("simulate", "choose")
    ]
    assert project.out("choose").resolve() == project.out("choose.2").resolve()
    assert "simulate.3" not in project.cli("status")
    plan = project.run("--set", "rounds=5", "--set", "enough=4", "--dry-run")
    assert "simulate.5  skipped" in plan and "Nothing to do." in plan

    shutil.copytree(project.dir, project.folder / "ended", symlinks=True)
    assert "skipped" not in project.cli("compare", project.dir, "ended")
    project.edit(*reversed(UNTIL))
    project.run("--set", "rounds=3", "--set", "enough=4")
    differences = json.loads(project.cli("compare", project.dir, "ended", "--json"))["differences"]
    assert {row["name"]: list(row["values"].values()) for row in differences if row["step"] == "learn"} == {
        "repeat.rounds": [3, 4],
        "repeat.until": ["$(steps.choose.results.good)"],
    }
    assert simulated(project) == [1, 2, 3, 4, 5, 6] and project.outcomes("choose.2") == ["ok"]

    project.edit(UNTIL[0], UNTIL[1].replace("good", "seen"))
    output = project.run(*settings, code=1)
    assert "w.yaml:6: steps.learn.repeat.until: expected true or false, but round 1 gave 2" in output


@pytest.mark.slow
def test_a_detached_run_that_is_killed_or_cancelled_in_a_round_repeats_no_simulation(project):
    project.workflow(COUNTING)
    hold = project.write("hold4", "")
    project.run("--detach")
    wait_until(lambda: list(project.dir.glob("steps/simulate.2/versions/*/out/0000")), "the third simulation")
    project.wait_for_file("held")
    assert "learn: round 2 of 2" in project.cli("status")
    project.kill_all()
    (project.folder / "held").unlink()
    project.run("--detach")
    project.wait_for_file("held")
    assert "Cancelled 1 job" in project.cli("cancel", project.dir)
    project.run("--detach")
    project.out("simulate.1").unlink()  # as a purge of old files would
    hold.unlink()
    project.wait_for_state("done", seconds=300)
    assert project.attempts("choose.2")[0]["cause"] == "damaged_input"
    assert simulated(project) == [1, 2, 3, 4] and summary(project)[0] == "4"


@pytest.mark.slow
def test_names_choose_rounds_and_a_round_only_waits_for_the_one_before(project):
    workflow = {
        "carry": {"word": {"then": NASTY}},
        "steps": {
            "a": {"run": 'echo "a$(round.number) ${WORD-unset} $KEY" >> ran', "env": {"WORD": "$(round.word)"}},
            "b": {"run": "echo b$(round.number) >> ran", "after": "a"},
        },
    }
    workflow["steps"]["a"]["env"]["KEY"] = "$(env.KEY)"
    project.workflow(json.dumps({"steps": {"both": {"repeat": {"rounds": 2, **workflow}}}}))
    env = {"KEY": "hunter2-hunter2"}
    project.run("a.2", env=env)
    assert project.lines("ran") == ["a1 unset hunter2-hunter2", "b1", f"a2 {NASTY} hunter2-hunter2"]
    assert [path.name for path in project.dir.rglob("*.json") if env["KEY"] in path.read_text()] == ["secrets.json"]
    assert "a.2  up to date" in project.run("--force", "b.1", "--dry-run", env=env)
    project.run("--force", "b", env=env)
    assert project.lines("ran")[3:] == ["b1", "b2"]
    assert project.run("--force", "both", "--dry-run", env=env).count("would run: forced") == 4
    assert "has no step 'a.3'" in project.run("a.3", code=2, env=env)
    assert "both is a repeat; name one of its steps: a, b" in project.cli("logs", project.dir, "both", code=2)


@pytest.mark.slow
def test_later_steps_and_links_follow_a_rerun_round_and_a_changed_number_of_rounds(project):
    project.workflow("""
        params: {rounds: 2}
        steps:
          learn:
            repeat:
              rounds: $(params.rounds)
              until: $(steps.judge.results.good)
              steps:
                make: {run: 'echo "$(cat word)$(round.number)" > $(self.out)/x'}
                judge: {run: cp verdict $(self.out)/results.json, after: make}
          summary: {run: cat $(rounds.make.out)/*/x > $(self.out)/all}
    """)
    project.write("verdict", '{"good": false}')
    project.write("word", "old")
    project.run()
    project.write("word", "new")
    project.run("--force", "make.1")
    assert summary(project) == ["new1", "old2"]
    project.run("make", "--set", "rounds=3")
    assert (project.out("make") / "x").read_text() == "new3\n"
    project.run("--set", "rounds=1")
    assert summary(project) == ["new1"] == (project.out("make") / "x").read_text().split()

    project.write("verdict", '{"good": "false"}')
    assert "round 1 gave the text 'false'" in project.run("--force", "judge.1", code=1)


LEARNING = """
steps:
  learn:
    repeat:
      rounds: 2
      carry:
        model: {first: null, then: $(steps.fit.out)}
        scales: {then: $(steps.dataset.out)}
        rate: {first: 0.05, then: 0.0}
      steps:
        simulate:
          foreach: {part: {range: 4}}
          run: cp made/$(round.number)-$(item.part).npz $(self.out)/flow.npz
        dataset:
          convert:
            files: $(rounds.simulate.out)/*/*/flow.npz
            fields: {x: {source: x, normalize: standardize}, y: {source: y}, part: {source: "@item.part"}}
            split: {train: 0.75, val: 0.25}
            like: $(round.scales)
        fit:
          train:
            data: $(steps.dataset.out)
            model: model.py:build
            args: {rate: $(round.rate)}
            init: $(round.model)
            inputs: x
            targets: y
            epochs: 2
            batch_size: 8
"""
CONVERTING = LEARNING.partition("        fit:")[0].replace("steps.fit", "steps.dataset")
MODEL = """
from tests.numpy_framework import Network, Sgd
def build(shapes, rate):
    return Network([*shapes["x"], 4, 1], Sgd(rate))
"""
READER = """
import numpy as np
def read(path):
    with open("read", "a") as log:
        print(*path.parts[-3:-1], file=log)
    return dict(np.load(path))
"""


def write_learning(project):
    project.workflow(LEARNING)
    project.write("model.py", MODEL)
    (project.folder / "made").mkdir()
    for number, part in np.ndindex(2, 4):
        x = np.random.default_rng([number, part]).normal(size=(8, 3)).astype("float32")
        np.savez(project.folder / f"made/{number + 1}-{part}.npz", x=x, y=x[:, :1] * 2)


def rows(project, step, split):
    dataset = hpcdl.open_dataset(project.out(step), split, raw=True)
    return {dataset[at]["x"].tobytes() for at in range(len(dataset))}


def results(project, step):
    return json.loads((project.out(step) / "results.json").read_text())


@pytest.mark.slow
def test_a_round_converts_only_new_files_keeps_the_splits_and_starts_from_the_last_model(project, numpy_learner):
    write_learning(project)
    assert "warning" not in project.run()
    first, second = results(project, "dataset.1"), results(project, "dataset.2")
    assert second["samples"] == {"train": 48, "val": 16} and second["reused_shards"] == first["shards"]
    for split in ("train", "val"):
        assert rows(project, "dataset.1", split) < rows(project, "dataset.2", split)
    # With a rate of zero, the second training ends where it began.
    before, after = (dict(np.load(project.out(step) / "model.npz")) for step in ("fit.1", "fit.2"))
    kernel = next(name for name in before if name.endswith("kernel0") and "velocity" not in name)
    np.testing.assert_array_equal(before[kernel], after[kernel])
    by_round = project.status()["repeats"]["learn"]["results"]
    assert by_round["fit"]["val_loss"] == [results(project, step)["val_loss"] for step in ("fit.1", "fit.2")]


@pytest.mark.slow
def test_a_reader_sees_only_the_new_files_until_an_earlier_round_is_made_again(project):
    write_learning(project)
    project.write("reader.py", READER)
    project.workflow(CONVERTING + "        mark: {run: mv read read$(round.number), after: dataset}")
    project.edit("like: $(round.scales)", "reader: reader.py:read")
    project.run()
    assert {line.split()[0] for line in project.lines("read2")} == {"0002"}

    x = np.full((8, 3), 7, "float32")
    np.savez(project.folder / "made/1-0.npz", x=x, y=x[:, :1])
    project.run("dataset.2", "--force", "simulate.1")
    assert x[0].tobytes() in rows(project, "dataset.2", "train")


@pytest.mark.slow
def test_samples_that_change_their_split_are_named_before_and_after(project):
    write_learning(project)
    project.workflow(CONVERTING)
    project.edit("like: $(round.scales)", "split_by: order")
    output = project.run()
    assert output.count("w.yaml:18: steps.learn.repeat.steps.dataset.convert.split_by: all rows are split anew") == 1
    assert rows(project, "dataset.1", "val") & rows(project, "dataset.2", "train")
    (warning,) = results(project, "dataset.2")["warnings"]
    assert (
        warning.startswith("samples of rounds/simulate/0001/0003/flow.npz are in another split") and warning in output
    )


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("rounds: $(params.rounds)", "rounds: 0", "5: steps.learn.repeat.rounds: should be greater than or equal to 1"),
        ("rounds: $(params.rounds)", "rounds: 1001", "less than or equal to 1000"),
        ("rounds: $(params.rounds)", "rounds: $(steps.summary.results.n)", "is not known here"),
        ("    repeat:", "    repeet:", "unknown key; did you mean 'repeat'?"),
        ("    repeat:", "    retries: 1\n    repeat:", "steps.learn.retries: unknown key"),
        ("      carry:", "      until: loss < 3\n      carry:", "until: expected one reference"),
        ("      carry:", "      until: $(steps.chose.results.good)\n      carry:", "until: there is no step 'chose'"),
        ("      carry:", "      until: $(steps.choose.out)\n      carry:", "until: expected true or false"),
        ("      carry:", "      until: $(params.enough)\n      carry:", "until: expected true or false"),
        ("points: {first", "number: {first", "a carried value needs another name"),
        (", then: $(steps.choose.results.points)", "", "carry.points.then: this key is required"),
        ("[{x: 1}, {x: 2}]", "$(steps.choose.results.points)", "has no value before the first round"),
        ("[{x: 1}, {x: 2}]", "null", "simulate.foreach: $(round.points) is null, so there are no items"),
        ("[{x: 1}, {x: 2}]", "[{y: 1}]", "steps.learn.repeat.steps.simulate.run: $(item.x): item has no 'x'"),
        ("then: $(steps.choose.results.points)", "then: $(round.points)", "cannot be made from another"),
        ("foreach: $(round.points)", "foreach: $(round.point)", "10: steps.learn.repeat.steps.simulate.foreach"),
        ("foreach: $(round.points)", "foreach: $(steps.choose.results.points)", "carry brings a value"),
        ("  summary:", "  choose:", "steps.learn.repeat.steps.choose: another step of the workflow has this name"),
        ("        choose:", "        inner: {repeat: {}}\n        choose:", "a repeat cannot hold another"),
        ("$(steps.choose.results.seen)", "$(steps.learn.out)", "name one of its steps: simulate, choose"),
        ("$(steps.choose.results.seen)", "$(round.number)", "can only stand in the steps of a repeat"),
        ("$(steps.choose.results.seen)", "$(rounds.choose.results.seen)", "only have 'out'"),
        ("$(steps.choose.results.seen)", "$(steps.choose.1.out)", "a step has no '1.out'"),
        ("        choose:", "        choose:\n          inputs: in$(round.number)", "choose.inputs: there is no "),
    ],
)
def test_a_mistake_is_told_once_at_its_place(project, old, new, problem):
    project.workflow(COUNTING)
    project.write("in1", "")
    project.edit(old, new)
    with pytest.raises(hpcdl.HpcdlError) as error:
        draft_plan(RunOptions(project.folder / "w.yaml", "local", project.dir))
    assert str(error.value).count(problem) == 1, error.value


def draft_with(project, step, **carry):
    repeat = {"rounds": 2, "carry": carry, "steps": {"a": step}}
    project.workflow(json.dumps({"steps": {"learn": {"repeat": repeat}}}))
    return draft_plan(RunOptions(project.folder / "w.yaml", "local", project.dir))


@pytest.mark.parametrize(
    ("step", "problem"),
    [
        ({"run": "true", "env": {"INIT": "$(round.x)/model"}}, "a.env.INIT: $(round.x) is null, so it cannot be part"),
        ({"run": "ls $(self.data)/*", "data": "$(round.x)"}, "a.data: $(round.x) is null, so $(self.data) has no"),
        ({"search": {"run": "$(round.x)"}}, "a.search.run: $(round.x) is null, so there is no command"),
        ({"run": "true", "secrets": "$(round.name)"}, "a.secrets: $(round.name) is not known here"),
    ],
)
def test_a_carried_value_is_refused_where_it_would_mean_something_else(project, step, problem):
    with pytest.raises(hpcdl.HpcdlError) as error:
        draft_with(project, step, x={"then": "$(steps.a.out)"}, name={"first": "HOME", "then": "HOME"})
    assert str(error.value).count(problem) == 1, error.value


def test_dots_reach_into_a_result_in_a_carried_mapping_but_not_into_a_folder(project):
    step, first = {"run": "echo $(round.x.best.rate)"}, {"best": {"rate": 1}}
    draft = draft_with(project, step, x={"first": first, "then": {"best": "$(steps.a.results.best)"}})
    assert draft.run.plan.needs["a.2"] == ["a.1"]
    with pytest.raises(hpcdl.HpcdlError, match="is a single value, with no 'best' in it"):
        draft_with(project, step, x={"first": first, "then": "$(steps.a.out)"})


def test_five_rounds_on_slurm_outlive_a_kill_and_a_sixth_is_added(project, slurm):
    project.workflow(COUNTING)
    hold = project.write("hold6", "")
    project.run("--site", slurm.site, "--set", "rounds=5", "--detach")
    wait_until(lambda: list(project.dir.glob("steps/simulate.3/versions/*/out/0000")), "the fifth simulation", 300)
    project.wait_for_file("held")
    slurm.control("kill-node", project.attempts("simulate.3")[0]["nodes"][0])
    hold.unlink()
    project.wait_for_state("done", seconds=400)
    assert project.outcomes("simulate.3") == ["node_failure", "ok"]
    assert simulated(project) == list(range(1, 11))

    project.cli("run", project.dir, "--set", "rounds=6", "--detach")
    project.wait_for_state("done", seconds=200)
    assert simulated(project) == list(range(1, 13)) and summary(project)[0] == "12"
    again = [name for name, step in project.status()["steps"].items() if len(step["attempts"]) != 1]
    assert again == ["simulate.3", "summary"]
    wait_until(lambda: not slurm.live_jobs(), "the jobs to end", 60)
