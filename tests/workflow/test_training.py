"""Convert, train and predict through the command line."""

import json
import re
import signal

import pytest

from tests.clusters import wait_until
from tests.support import send
from tests.training import losses, weights, write_numpy_training
from tests.workflow.examples import error_of_the_untrained_demo


@pytest.mark.slow
def test_the_demo_beats_last_years_map_and_then_has_nothing_to_do(project):
    project.cli("init", "climate_forecast", ".")
    output = project.cli("run", "workflow.yaml", "--dir", project.dir)
    leads = json.loads((project.out("forecast") / "results.json").read_text())["leads"]["next"]
    assert leads["rmse"][0] <= 0.72 and leads["persistence"] == pytest.approx([0.808], abs=5e-4)
    assert leads["rmse"][0] < 0.995 * error_of_the_untrained_demo(project)
    assert f"{leads['rmse'][0]:.3g} K" in output
    assert json.loads((project.out("fit") / "layout.json").read_text())["groups"] == [["n1", "n2"]]
    assert "Nothing to do" in project.cli("run", "workflow.yaml", "--dir", project.dir)


@pytest.mark.slow
def test_kills_ctrl_c_and_more_epochs_end_with_the_weights_of_an_unbroken_run(project, faults, numpy_learner):
    write_numpy_training(project)
    project.edit("decay=0.9", "decay=0.9, noise=0.1", "model.py")
    project.run("fit", "--dir", "unbroken", "--set", "epochs=5")
    unbroken = project.folder / "unbroken/steps/fit/out"

    faults.arm("train.step", "freeze", step=27, rank=1)
    project.start("run", "w.yaml", "fit")
    wait_until(lambda: faults.fired("train.step"), "step 27")
    project.kill_all()

    faults.arm("train.step", "freeze", step=43, rank=0)
    driver = project.start("run", "w.yaml", "fit")
    wait_until(lambda: faults.fired("train.step"), "step 43")
    frozen = project.wait_until_frozen()
    driver.send_signal(signal.SIGINT)
    wait_until(lambda: "its nodes have been told" in project.all_logs(), "the warning")
    send(frozen, signal.SIGUSR1, signal.SIGCONT)  # the signal acts before the next step, however quick that is
    project.finish(driver, code=130)
    project.assert_nothing_left()

    project.run("fit")
    assert project.outcomes("fit") == ["killed", "cancelled", "ok"]
    assert losses(project.out("fit")) == losses(unbroken)[:3]

    assert "train.epochs changed from 3 to 5" in project.run("--set", "epochs=5")
    assert project.cli("logs", project.dir, "fit").count("val_loss") == 2
    assert (weights(project.out("fit")), losses(project.out("fit"))) == (weights(unbroken), losses(unbroken))
    assert (project.out("score") / "predictions.h5").exists()

    project.edit("nodes: 2", "nodes: 3, walltime: 3h")
    (project.folder / "model.py").touch()
    assert "Nothing to do" in project.run("--set", "epochs=5")
    project.edit("tanh", "relu", "layers.py")
    plan = project.run("--set", "epochs=5", "--dry-run")
    assert all(part in plan for part in ("dataset  up to date", "the file layers.py changed", "score    would run"))


@pytest.mark.slow
def test_a_job_uses_the_code_as_it_was_at_the_start_and_a_bug_in_it_is_shown(project, numpy_learner):
    write_numpy_training(project)
    project.edit("steps:\n", "steps:\n  gate: {run: 'until test -e open; do sleep 0.05; done'}\n")
    project.edit("  fit:\n", "  fit:\n    after: gate\n")
    project.edit("'tanh'", "frozen_name", "layers.py")
    driver = project.start("run", "w.yaml")
    wait_until((project.dir / "plan.json").exists, "the plan")
    project.edit("frozen_name", "edited_name", "layers.py")
    project.write("open", "")
    output = project.finish(driver, code=1)
    assert "NameError: name 'frozen_name' is not defined" in output
    assert project.outcomes("fit") == ["error"]
    project.assert_nothing_left()


@pytest.mark.slow
def test_the_trainer_its_servers_and_a_prediction_import_no_framework(project, numpy_learner):
    write_numpy_training(project)
    project.edit("xla: false", "strategy: hybrid\n      groups: 2\n      relays: 1")
    project.run(env={"PYTHONPROFILEIMPORTTIME": "1"})
    logs = "".join(log.read_text() for log in project.dir.glob("steps/*/attempts/**/*.log"))
    imported = set(re.findall(r"import time:.*\| +([\w.]+)$", logs, re.M))
    assert {"hpcdl.train.param_server.member", "hpcdl.train.param_server.server", "hpcdl.train.predict"} <= imported
    assert not {name.partition(".")[0] for name in imported} & {"tensorflow", "keras", "torch"}
