"""What the tests of the science examples share. With SCIENCE_TESTS=full the examples also run at their default size."""

import json
import os
import re
import runpy
import shlex
from pathlib import Path

import h5py
import pytest

import hpcdl

WORKFLOWS = Path(__file__).parents[2] / "workflows"
full_size = pytest.mark.skipif(os.environ.get("SCIENCE_TESTS") != "full", reason="SCIENCE_TESTS is not full")


def scores(project, name, *arguments):
    """Runs an example, and returns the results of its step `score`."""
    project.cli("init", name, ".")
    run = project.start("run", "workflow.yaml", "--dir", project.dir, *arguments)
    run.wait(1500)
    print(project.finish(run))
    return json.loads((project.out("score") / "results.json").read_text())


def error_of_the_untrained_demo(project):
    """The test RMSE of the mean of the past years, which is what the models of climate_forecast start as."""
    test = hpcdl.open_dataset(project.out("dataset"), "test", raw=True)
    maps = test.take(range(len(test)), ["past", "next"])
    return float(((maps["past"].mean(axis=1, dtype=float) - maps["next"]) ** 2).mean() ** 0.5)


def code(name):
    return runpy.run_path(str(WORKFLOWS / name))


def published_dry_run(project, name, scratch):
    """What the README's command for the published size prints."""
    project.cli("init", name, ".")
    readme = (project.folder / "README.md").read_text().replace("\\\n", "")
    (command,) = re.findall(r"^    hpcdl (run .*--dry-run.*)", readme, re.MULTILINE)
    return project.cli(*shlex.split(command), env={"SCRATCH": str(scratch), "PROJECT": "abc"})


def shapes_from_real_layout(project, name, path, arrays):
    """Runs the README's step for real data on ten files with these arrays, and returns the dataset's shapes."""
    (step,) = re.findall(r"```yaml\n(.*?)```", (WORKFLOWS / name / "README.md").read_text(), re.DOTALL)
    project.workflow("steps:\n" + "".join(f"  {line}\n" for line in step.splitlines()))
    for number in range(10):
        with h5py.File(project.write(path.format(number), ""), "w") as file:
            for key, (shape, dtype) in arrays.items():
                file.create_dataset(key, shape, dtype, fillvalue=number)[0] = number + 1
    project.run()
    return hpcdl.open_dataset(project.out("dataset"), "test").shapes
