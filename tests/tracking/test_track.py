"""`track` and `hpcdl sync`, with real MLflow and TensorBoard stores, and W&B offline. The data is synthetic."""

import json
import os
import shutil
import socket
from importlib.util import find_spec

import pytest

import hpcdl
from hpcdl.engine.run import Run
from hpcdl.store.run_dir import RunDir
from hpcdl.tracking.processes import SenderProcess
from tests.clusters import wait_until
from tests.search.searches import trials_in, write_search
from tests.tracking.stores import in_mlflow, in_tensorboard, in_wandb
from tests.training import write_numpy_training

ALL = "track: {mlflow: 'sqlite:///mlflow.db', tensorboard: true, wandb: study, every: 1h, timeout: 10m}\n"
BOARD = "track: {tensorboard: true, every: 1h, timeout: 10m}\n"
STORES = {"mlflow": in_mlflow, "tensorboard": in_tensorboard, "wandb": in_wandb}
PAUSE = """
import os, pathlib, time

class Pause:
    def on_epoch_begin(self, model, epoch, logs):
        while epoch == 2 and not os.path.exists("go"):
            pathlib.Path("paused").touch()
            time.sleep(0.1)
"""


def needs(*trackers):
    for name in (name for name in trackers if not find_spec(name)):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is not installed")


def add(project, track):
    project.edit("steps:\n", f"{track}steps:\n")


def pause_after_two_epochs(project):
    project.write("pause.py", PAUSE)
    project.edit("xla: false", "callbacks: pause.py:Pause")


def wait_for_pause(project):
    wait_until((project.folder / "paused").exists, "the training's third epoch", 400)


def send_to(project, tracker):
    """As `sync` does, for one tracker alone."""
    return SenderProcess(Run(RunDir(project.dir)), tracker, follows=False).wait()


def curve(out, name):
    """TensorBoard keeps single precision."""
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [(line["epoch"], pytest.approx(line[name], rel=1e-6)) for line in lines]


@pytest.mark.slow
@pytest.mark.timeout(1800)  # it imports MLflow and W&B several times, and each of its waits has its own deadline
def test_no_point_is_repeated_after_a_restart_of_the_training_or_a_kill_of_the_sending(project, numpy_learner, faults):
    needs(*STORES)
    write_numpy_training(project)
    project.edit("{nodes: 2}", "{nodes: 1}\n    env: {KEY: $(env.KEY)}\n    hang_timeout: 1h")
    pause_after_two_epochs(project)
    add(project, ALL)
    env = {"KEY": "a-password"}

    assert "hpcdl sync" in project.run("fit", "--detach", env=env)
    wait_for_pause(project)
    project.cli("sync")
    for name, read in STORES.items():
        (held,) = read(project)["fit"]
        assert [step for step, _ in held.points["loss"]] == [1, 2], name
        assert held.state in ("RUNNING", "running", None)
    project.kill_all()
    (checkpoints,) = project.dir.glob("steps/fit/versions/*/work/checkpoints")
    shutil.rmtree(checkpoints)  # so that it writes again the lines that were sent
    project.write("go", "")

    project.run("fit", "--detach", env=env)
    project.wait_for_state("done", seconds=400)
    assert len(project.attempts("fit")) == 2
    for name in STORES:
        faults.arm("track.sent", "kill", tracker=name)
        assert "ended with code -9" in send_to(project, name).problem
        assert faults.fired("track.sent")
    (events,) = project.dir.glob("tensorboard/*/*")
    os.truncate(events, events.stat().st_size - 5)
    shutil.rmtree(project.dir / "tracking")
    project.cli("sync")
    before = [read(project) for read in STORES.values()]
    assert project.cli("sync", project.dir).splitlines() == [f"{name}: up to date" for name in STORES]
    assert [read(project) for read in STORES.values()] == before

    results = json.loads((project.out("fit") / "results.json").read_text())
    for name, read in STORES.items():
        runs = read(project)
        assert runs.keys() == {"fit"}
        (held,) = runs["fit"]
        assert held.points["val_loss"] == curve(project.out("fit"), "val_loss"), name
        assert [step for step, _ in held.points["seconds"]] == [1, 2, 3]
        assert held.points["results/loss"] == [(0, pytest.approx(results["loss"], rel=1e-6))]
        assert float(held.params["train.args.width"]) == float(held.params["params.width"]) == 8
        assert held.params["train.data"] == "$(steps.dataset.out)" and "a-password" not in repr(held)
        assert held.state in ("FINISHED", "done", None)


@pytest.mark.slow
def test_each_trial_is_a_run_with_its_params_and_more_trials_add_only_theirs(project, numpy_learner):
    needs("tensorboard")
    write_search(project)
    project.edit("    resources:", "    hang_timeout: 1h\n    resources:")
    add(project, BOARD)
    pause_after_two_epochs(project)
    driver = project.start("run", "w.yaml", "--set", "trials=3")
    wait_for_pause(project)
    project.cli("sync")
    assert [step for step, _ in in_tensorboard(project)["tune/0000"][0].points["loss"]] == [1, 2]
    project.write("go", "")
    project.finish(driver)
    project.run("--set", "trials=4")

    runs, trials = in_tensorboard(project), trials_in(project.out("tune"))
    assert sorted(runs) == [f"tune/000{number}" for number in range(4)]
    for trial in trials:
        (held,) = runs[f"tune/{trial['trial']:04}"]
        assert held.params["train.args.rate"] == held.params["trial.args.rate"] == trial["params"]["args.rate"]
        assert held.params["train.args.width"] == 4
        assert held.points["loss"] == curve(project.out("tune") / f"trials/{trial['trial']:04}", "loss")
        assert held.points["results/val_loss"] == [(0, pytest.approx(trial["value"], rel=1e-6))]


@pytest.mark.slow
def test_commands_are_sent_while_they_run_and_one_that_starts_over_is_another_run(project):
    needs("mlflow", "tensorboard")
    lines = [
        {"epoch": 1, "step": 0, "loss": 4, "top@1": 0.5, "note": "text", "ok": True, "nested": {"a": 1}},
        {"epoch": 1, "step": 1, "loss": 3},
        {"epoch": 2, "step": 0, "loss": float("nan"), "other": 1},
        {"epoch": 2, "step": 1, "loss": 2},
        {"epoch": 2, "step": 1, "loss": 2},
    ]
    project.write("lines", "\n".join([*map(json.dumps, lines), "[1]", '{"epoch": 3, "lo']))
    project.workflow("""
        track: {mlflow: 'sqlite:///mlflow.db', tensorboard: true, every: 0.2s, timeout: 10m}
        steps:
          odd: {run: cp lines $(self.out)/metrics.jsonl}
          sweep: {foreach: {n: [5, 6]}, run: 'echo "{\\"x\\": $(item.n)}" > $(self.out)/metrics.jsonl'}
          live:
            after: [odd, sweep]
            retries: 1
            run: |
              echo . >> tries
              echo "{\\"loss\\": $(wc -l < tries)}" > $(self.out)/metrics.jsonl
              until test -e go; do sleep 0.1; done
              test $(wc -l < tries) = 2
    """)
    driver = project.start("run", "w.yaml")
    sent = [project.dir / "tracking" / f"{name}.json" for name in ("mlflow", "tensorboard")]
    project.wait_for_file("tries")
    wait_until(lambda: sent[1].exists() and '"live"' in sent[1].read_text(), "the running step to be sent", 400)
    project.cli("sync")
    project.write("go", "")
    assert "could not" not in project.finish(driver)

    assert [(held.state, held.points) for held in in_mlflow(project)["live"]] == [
        ("KILLED", {"loss": [(1, 1)]}),
        ("FINISHED", {"loss": [(1, 2)]}),
    ]
    for runs in (in_mlflow(project), in_tensorboard(project)):
        (odd,) = runs["odd"]
        assert odd.points["loss"] == [(0, 4), (1, 3), (3, 2)] and odd.points["nested.a"] == [(0, 1)]
        assert len(odd.points) == 5 and any(name.startswith("top") for name in odd.points)
        (item,) = runs["sweep/0001"]
        assert float(item.params["item.n"]) == 6 and item.points == {"x": [(1, 6)]}


@pytest.mark.slow
def test_a_tracker_that_hangs_or_is_down_holds_up_no_step_and_no_other_tracker(project):
    needs("mlflow", "tensorboard")
    project.workflow("""
        params: {uri: "", timeout: 10m}
        track: {mlflow: $(params.uri), tensorboard: true, every: 0.2s, timeout: $(params.timeout)}
        steps:
          first: {run: 'echo {\\"loss\\":1} > $(self.out)/metrics.jsonl'}
          wait: {run: 'until test -e go; do sleep 0.1; done', after: first}
          last: {run: 'true', after: wait}
    """)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"uri=http://127.0.0.1:{silent.getsockname()[1]}"
        driver = project.start("run", "w.yaml", "--set", uri, env={"MLFLOW_HTTP_REQUEST_TIMEOUT": "600"})
        silent.settimeout(400)
        with silent.accept()[0]:
            project.write("go", "")
            project.wait_for_state("done", seconds=400)
            assert driver.poll() is None
            silent.close()
        assert "could not send to mlflow" in (output := project.finish(driver)) and "hpcdl sync" in output
    assert in_tensorboard(project)["first"][0].points == {"loss": [(1, 1)]}

    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"uri=http://127.0.0.1:{silent.getsockname()[1]}"
        assert "mlflow: it gave no answer for 2s" in project.run("--set", uri, "--set", "timeout=2s")
    project.assert_nothing_left()


@pytest.mark.parametrize(
    ("track", "problem"),
    [
        ("{mlfow: x}", "did you mean 'mlflow'"),
        ("{mlflow: 'https://me:hunter22@127.0.0.1'}", "cannot hold a password"),
        ("{mlflow: 'postgresql://me:a/hunter22@127.0.0.1/db'}", "cannot hold a password"),
        ("{mlflow: 'https://hunter22@127.0.0.1'}", "cannot hold a password"),
        ("{mlflow: 'https://127.0.0.1/?access_token=hunter22'}", "cannot hold a password"),
        ("{mlflow: 'mssql+pyodbc:///?odbc_connect=UID%3Dme%3BPWD%3Dhunter22'}", "cannot hold a password"),
        ("{wandb: a/b}", "project's name"),
        ("{mlflow: $(steps.a.out)}", "is not known here"),
    ],
)
def test_a_mistake_in_track_is_named(project, track, problem):
    project.workflow(f"track: {track}\nsteps: {{a: {{run: 'true'}}}}")
    with pytest.raises(hpcdl.HpcdlError, match=problem) as raised:
        hpcdl.run(project.folder / "w.yaml", dir=project.dir)
    assert "w.yaml:1" in str(raised.value) and "hunter22" not in str(raised.value) and not project.dir.exists()


@pytest.mark.slow
def test_sync_says_how_to_add_a_tracker_and_python_sends_too(project):
    needs("tensorboard")
    project.workflow("""steps:\n  a: {run: 'echo {\\"score\\":3} > $(self.out)/results.json'}""")
    project.run()
    assert "was run without a tracker" in project.cli("sync", code=2)
    add(project, BOARD)
    assert len(hpcdl.run(project.folder / "w.yaml", dir=project.dir)["steps"]["a"]["attempts"]) == 1
    assert in_tensorboard(project)["a"][0].points == {"results/score": [(0, 3)]}

    # A driver that is still at work asks for the trackers of the plan that it began with.
    files = set(project.folder.iterdir())
    assert send_to(project, "mlflow").points == 0 and set(project.folder.iterdir()) == files


def test_points_stay_at_their_steps_beside_a_validation_and_a_hidden_number(project):
    needs("tensorboard")
    lines = {
        "counted_on": [
            {"epoch": 0.9, "step": 100000, "loss": 3},
            {"epoch": 1, "step": 100000, "val": 2},
            {"epoch": 1.5, "step": 150000, "loss": 1},
        ],
        "anew": [{"epoch": 1, "step": 5, "loss": 3}, {"epoch": 2, "step": 5, "loss": 2, "val": 1}],
    }
    for name, content in lines.items():
        project.write(name, "\n".join(map(json.dumps, content)))
    project.workflow("""
        track: {tensorboard: true, every: 999999999d, timeout: 10m}
        steps:
          a:
            foreach: {file: [counted_on, anew]}
            env: {STEPS: $(env.STEPS)}
            run: cp $(item.file) $(self.out)/metrics.jsonl
    """)
    project.run(env={"STEPS": "150000"})
    (counted_on,), (anew,) = map(in_tensorboard(project).get, ("a/0000", "a/0001"))
    assert counted_on.points["loss"] == [(100000, 3), (150000, 1)] and counted_on.points["val"] == [(100000, 2)]
    assert anew.points["loss"] == [(5, 3), (10, 2)]


@pytest.mark.slow
def test_a_token_that_the_library_quotes_in_its_error_is_not_shown(project):
    needs("mlflow")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        project.workflow(f"track: {{mlflow: 'http://127.0.0.1:{silent.getsockname()[1]}', timeout: 10m}}\nsteps:\n")
        project.edit("steps:", """steps:\n  a: {run: 'echo {\\"score\\":3} > $(self.out)/results.json'}""")
        project.run("--detach")
        project.wait_for_state("done", seconds=400)
        output = project.cli("sync", code=1, env={"MLFLOW_TRACKING_TOKEN": "hunter22\r"})
    assert "error: could not send to mlflow" in output and "Bearer <hidden>" in output and "hunter22" not in output


@pytest.mark.slow
def test_members_of_each_round_and_trials_of_a_command_are_runs_and_compare(project, numpy_learner):
    needs("tensorboard")
    write_search(project)
    project.write("pause.py", PAUSE)
    project.workflow("""
        params: {seeds: 1, rounds: 2}
        track: {tensorboard: true, every: 1h, timeout: 10m}
        steps:
          dataset: {convert: {files: data.h5, fields: {x: {source: x}, y: {source: y}}, split: {train: 1}}}
          tune:
            search:
              run: echo {\\"error\\":$(trial.x)} > $(self.out)/metrics.jsonl
              space: {x: {choice: [5, 9]}}
              sampler: grid
              metric: error
          learn:
            repeat:
              rounds: $(params.rounds)
              steps:
                fit:
                  foreach: {seed: {range: $(params.seeds)}}
                  hang_timeout: 1h
                  train:
                    data: $(steps.dataset.out)
                    model: model.py:build
                    callbacks: pause.py:Pause
                    args: {width: $(round.number)}
                    seed: $(item.seed)
                    inputs: x
                    targets: y
                    epochs: 3
    """)
    driver = project.start("run", "w.yaml")
    wait_for_pause(project)
    project.cli("sync")
    assert [step for step, _ in in_tensorboard(project)["fit.1/0000"][0].points["loss"]] == [1, 2]
    project.write("go", "")
    assert "could not" not in project.finish(driver)
    shutil.copytree(project.dir, project.folder / "before", symlinks=True)
    project.run("--set", "seeds=2", "--set", "rounds=1")

    runs = in_tensorboard(project)
    assert sorted(runs) == ["fit.1/0000", "fit.1/0001", "fit.2/0000", "tune/0000", "tune/0001"]
    for round, seed in ((1, 0), (1, 1), (2, 0)):
        (held,) = runs[f"fit.{round}/000{seed}"]
        assert held.params["train.seed"] == held.params["item.seed"] == seed
        assert held.params["train.args.width"] == round
        assert held.points["loss"] == curve(project.out(f"fit.{round}") / f"000{seed}", "loss")
    for (held,) in (runs["tune/0000"], runs["tune/0001"]):
        assert held.points == {"error": [(1, held.params["trial.x"])], "results/error": [(0, held.params["trial.x"])]}

    compared = json.loads(project.cli("compare", "before", project.dir, "--json"))
    assert {(row["step"], row["what"], row["name"]) for row in compared["differences"]} == {
        (None, "param", "seeds"),
        (None, "param", "rounds"),
        ("learn", "key", "repeat.rounds"),
        ("fit.1", "item", "seed=1"),
        ("fit.2", "step", ""),
    }
    assert "members.0001.results.loss" in [row["name"] for row in compared["results"]]
