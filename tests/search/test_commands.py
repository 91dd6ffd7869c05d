"""Searches over a command."""

import json

import pytest

from tests.clusters import wait_until
from tests.search.searches import trials_in
from tests.support import NASTY

pytestmark = pytest.mark.slow

# A bad trial never ends by itself, so only pruning gets the search past it.
SOLVER = """
echo "$1" >> started
printf '%s' "$LABEL" > "$2/.label"
echo "$2/.label" > "$2/path"
echo '{"step": 1}' >> "$2/metrics.jsonl"
echo "{\\"error\\": $1}" >> "$2/metrics.jsonl"
case $1 in
  9) sleep 1000 ;;
  4) until test -e open; do sleep 0.05; done ;;
esac
for _ in 2 3 4; do echo "{\\"error\\": 0.$1}" >> "$2/metrics.jsonl"; done
if [ "$1" = 3 ]; then echo '{"error": 0.03, "drag": 7}' > "$2/results.json"; fi
"""
WORKFLOW = """
params: {trials: 4, solver: solver.sh}
steps:
  tune:
    search:
      run: bash $(params.solver) $(trial.x) $(self.out)
      space: {x: {choice: [5, 9, 4, 3, 2]}, label: {choice: [LABEL]}}
      sampler: grid
      trials: $(params.trials)
      metric: error
      epochs: 4
    env: {LABEL: $(trial.label)}
    cores: 1
    resources: {cores: 1}
  use: {run: echo $(steps.tune.results.best.params.x) $(steps.tune.results.best.results.drag) > used}
"""


def test_trials_are_pruned_survive_a_kill_and_hand_on_the_best(project):
    project.write("solver.sh", SOLVER)
    project.workflow(WORKFLOW.replace("[LABEL]", json.dumps([NASTY])))
    project.start("run", "w.yaml")
    wait_until(lambda: project.lines("started") == ["5", "9", "4"], "the third trial", 300)
    project.kill_all()
    project.write("open", "")
    assert "best error 0.03 with x=3" in project.run()
    out = project.out("tune")
    assert [(each["params"]["x"], each["state"], each["value"], each["curve"]) for each in trials_in(out)] == [
        (5, "complete", 0.5, [5, 0.5, 0.5, 0.5]),
        (9, "pruned", 9, [9]),
        (4, "complete", 0.4, [4, 0.4, 0.4, 0.4]),
        (3, "complete", 0.03, [3, 0.3, 0.3, 0.3]),
    ]
    assert project.lines("used") == ["3 7"]
    assert project.lines((out / "best/path").read_text().strip()) == [NASTY]
    assert "error by epoch" in (project.dir / "report.html").read_text()

    (out / "trials/0000/path").unlink()
    assert "3 from before" in project.run("--set", "trials=5")
    assert project.lines("started") == ["5", "9", "4", "4", "3", "5", "2"]
    project.edit("0.03", "0.02", "solver.sh")
    assert "the file solver.sh changed" in project.run("--dry-run")
    project.assert_nothing_left()


def test_a_trial_without_a_value_ends_alone_and_says_why(project):
    files = ['{"val_loss": 2}', '{"val_loss": NaN}', '{"val_los": 1}', '{"val_loss": "1"}', "{", "fail"]
    run = "case $(trial.text) in fail) echo $TOKEN; exit 3;; esac; "
    search = {"run": run + "echo $(trial.text) > $(self.out)/results.json", "space": {"text": {"choice": files}}}
    step = {"search": search | {"sampler": "grid", "epochs": 9}, "secrets": "TOKEN"}
    project.workflow(json.dumps({"steps": {"tune": step}}))
    assert "so none could be stopped early" in project.run(env={"TOKEN": "hunter2-hunter2"})
    trials = sorted(trials_in(project.out("tune")), key=lambda each: each["trial"])
    assert [each["state"] for each in trials] == ["complete", "nan", *["crashed"] * 4]
    words = ["did you mean 'val_los'?", "is not a number", "results.json is not JSON", "code 3"]
    assert [word in each["message"] for word, each in zip(words, trials[2:], strict=True)] == [True] * 4
    assert "hunter2" not in json.dumps(trials)

    search = "{run: sleep $(trial.n), space: {n: {int: [900, 999]}}, trials: 1}"
    project.workflow(f"steps: {{slow: {{timeout: 1s, search: {search}}}}}")
    output = project.run(code=1)
    assert "the only trial crashed" in output and "ran past its timeout" in output


def test_each_mistake_is_named_with_its_line(project):
    space = "space: {x: {uniform: [0, 1]}}, trials: 2"
    run = f"run: 'echo $(trial.x)', {space}"
    mistakes = [
        (f"search: {{run: 'echo $(trial.x) $(trial.xx)', {space}}}", "search.run: $(trial.xx): trial has no 'xx'"),
        (f"search: {{run: echo, {space}}}", "search.space.x: the command never gets it"),
        (f"search: {{run: 'echo $(( $(trial.x) ))', {space}}}", "it must be a whole number"),
        (f"search: {{run: 'if $(trial.x)', {space}}}", "search.run: bash cannot read"),
        (f"search: {{{run}, halving: true}}", "search.halving: it needs epochs"),
        (f"search: {{{run}, cores: 2}}", "search.cores: this is a key of the step"),
        (f"search: {{{run}, train: {{}}}}", "search.train: a search takes train or run"),
        (f"search: {{{run}}}, ranks: 2", "ranks: a trial's ranks go in search.ranks"),
        (f"search: {{{run}}}, env: {{A: $(trial.y)}}", "env.A: $(trial.y): trial has no 'y'"),
        ("run: echo $(trial.x)", "$(trial.x) needs a search with run"),
    ]
    project.workflow("steps:\n" + "".join(f"  s{n}: {{{step}}}\n" for n, (step, _) in enumerate(mistakes)))
    lines = project.cli("validate", "w.yaml", code=2).splitlines()
    for number, (line, (_, words)) in enumerate(zip(lines, mistakes, strict=True)):
        assert f"w.yaml:{number + 2}: steps.s{number}." in line and words in line
