"""An ensemble on the test Slurm."""

from tests.clusters import wait_until
from tests.ensemble.test_members import alone, members, trained, write_ensemble


def test_a_member_whose_node_is_lost_ends_on_the_other_as_if_alone(project, slurm, numpy_learner):
    write_ensemble(project, alone("first", 0, 3), alone("second", 0, 5))
    project.edit("    counter.builds += 1", "    while os.path.exists('hold'):\n        time.sleep(0.1)", "model.py")
    project.edit("import ctypes, os", "import ctypes, os, time", "model.py")
    project.write("hold", "")
    site = project.site(extends=str(slurm.site), heartbeat_timeout="20s")
    driver = project.start("run", "w.yaml", "fit", "--site", site, "--set", "seeds=1")
    wait_until(lambda: len(project.lines("builds")) == 2 or driver.poll() is not None, "two members", 240)
    assert driver.poll() is None, project.finish(driver)
    slurm.control("kill-node", project.attempts("fit")[0]["nodes"][1])
    wait_until(lambda: project.attempts("fit")[0]["restarts"], "the loss to be noticed", 240)
    (project.folder / "hold").unlink()
    project.finish(driver)
    assert project.outcomes("fit") == ["ok"] and len(project.lines("builds")) == 3
    project.cli("run", project.dir, "first", "second")
    ensemble = [trained(project.out("fit") / member["name"]) for member in members(project)]
    assert ensemble == [trained(project.out(name)) for name in ("first", "second")]
