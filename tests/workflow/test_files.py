"""Workflow files: what they mean, and how their mistakes are shown."""

import codecs
import json

import jsonschema
import pytest
import yaml

import hpcdl
from hpcdl.shipped import shipped_folder
from hpcdl.spec.base import parse_duration
from hpcdl.spec.document import parse_document

TRAIN = """
steps:
  d:
    convert: {files: w.yaml, fields: {density: {source: x}}}
  t:
    train:
      data: $(steps.d.out)
      model: model.py:build
      inputs: density
"""

MISTAKES = [
    ("step:\n  a: {run: x}", "w.yaml:1: step: unknown key; did you mean 'steps'?"),
    ("steps:\n  a:\n    run: x\n    retrys: 2", "w.yaml:4: steps.a.retrys: unknown key; did you mean 'retries'?"),
    (
        "steps:\n  a:\n    run: x\n    resources:\n      node: 2",
        ":5: steps.a.resources.node: unknown key; did you mean",
    ),
    ("steps:\n  a:\n    rnu: x", ":3: steps.a.rnu: unknown key; did you mean 'run'?"),
    ("steps:\n  a:\n    run: x\n    run: y", ":4: duplicate key 'run'; it is first given on line 3"),
    ("steps:\n  a:\n    run: x\n    predict: {}", "a step has one kind"),
    ("steps:\n  a:\n    run: x\n    resources: {walltime: 30}", ":4: steps.a.resources.walltime: 30 is not a time"),
    ("steps:\n  a:\n    run: x\n    resources: {nodes: true}", "expected a number, not true"),
    ("steps:\n  a:\n    run: x\n    resources: {nodes: 0}", "greater than or equal to 1"),
    ("steps:\n  a:\n    run: x\n    ranks: al", "did you mean 'all'?"),
    (
        "params: {sims: 1}\nsteps:\n  a:\n    run: x $(params.sim)",
        ":4: steps.a.run: $(params.sim): params has no 'sim'; did",
    ),
    ("params: {n: 1}\nsteps:\n  a:\n    run: x $(param.n)", "did you mean 'params'?"),
    ("params: {n: }\nsteps:\n  a:\n    run: x $(params.n)", "$(params.n) has no value"),
    ("params: {a: $(params.b), b: $(params.a)}\nsteps:\n  a: {run: x}", "params refer to each other"),
    ("params: {n: x}\nsteps:\n  a:\n    run: echo $(( $(params.n) + 1 ))", "must be a whole number"),
    ("steps:\n  a:\n    run: x $(env.HPCDL_NO_SUCH)", "HPCDL_NO_SUCH is not set"),
    (
        "steps:\n  sim: {run: x}\n  b: {run: x $(steps.sims.out)}",
        ":3: steps.b.run: there is no step 'sims'; did you mean",
    ),
    ("steps:\n  a: {run: x}\n  b: {run: x $(steps.a.output)}", "did you mean 'out'?"),
    ("steps:\n  a: {run: x, after: b}\n  b: {run: x, after: [a]}", "wait for each other in a circle"),
    ("steps:\n  a: {run: x $(item.i)}", "$(item.i) needs foreach"),
    ("steps:\n  a: {run: x $(item.sed), foreach: {seed: [1]}}", "did you mean 'seed'?"),
    ("steps:\n  a: {run: x $(self.data)}", "names a folder in data"),
    ("steps:\n  a: {run: x, foreach: {i: {rang: 3}}}", "did you mean 'range'?"),
    ("steps:\n  a: {run: x, foreach: {i: 3}}", "expected a list of values"),
    ("steps:\n  a: {run: x, foreach: {i: [1, 2, 1]}}", "i has the value 1 twice"),
    ("steps:\n  a: {run: x, foreach: {f: {glob: '*.h5'}}}", "no file matches '*.h5'"),
    ("steps:\n  a: {run: x, foreach: [{a: 1}, {b: 2}]}", "item 2 has the keys b"),
    ("steps:\n  a: {run: x, foreach: {i: {range: 1001}, j: {range: 1000}}}", "more than the limit of 1,000,000"),
    ("steps:\n  a:\n    run: x\n    inputs: modl.py", ":4: steps.a.inputs: there is no"),
    ("steps:\n  a: {run: x, inputs: f$(item.i), foreach: {i: [1]}}", "steps.a.inputs: there is no"),
    ("steps:\n  a: {run: x $(item.i), foreach: {i: [1, null]}}", "$(item.i) has no value"),
    ("steps:\n  a: {run: x, foreach: ~nobody-here/m.csv}", "No such file"),
    ("steps:\n  a:\n    run: if true; then x", ":3: steps.a.run: bash cannot read its line"),
    ("steps:\n  a: {run: x, signal: USR1}", "signal needs resumable"),
    ("steps:\n  a: {run: x, gpus: 64}", "needs 64 GPUs"),
    ("steps:\n  a: {run: x, stage: nvm}", "did you mean 'nvme'?"),
    ("steps:\n  a/b: {run: x}", "a step's name"),
    ("steps:\n\ta: {run: x}", ":2: indent with spaces"),
    ("steps:\n  a:\n    run: echo a: b", ":3: not valid YAML"),
    ("steps:\n  a: {run: !!python/object/apply:os.getcwd []}", "is not supported"),
    ("", "a workflow is a mapping"),
    (TRAIN.replace("inputs: density", "inputs: densty"), ":8: steps.t.train.inputs: the dataset has no field"),
    (TRAIN.replace(":build", ":biuld"), ":7: steps.t.train.model: model.py has no function 'biuld'; did you mean"),
    (TRAIN.replace("model.py", "modl.py"), "did you mean 'model.py'?"),
    (TRAIN.replace("w.yaml", "none*.nc"), ":3: steps.d.convert.files: no file matches"),
    (TRAIN + "      epoch: 3", ":9: steps.t.train.epoch: unknown key; did you mean 'epochs'?"),
]


@pytest.mark.parametrize(("text", "message"), MISTAKES, ids=[message[-40:] for _, message in MISTAKES])
def test_a_mistake_is_shown_before_anything_runs(project, text, message):
    project.write("model.py", "def build(): ...")
    with pytest.raises(hpcdl.HpcdlError) as error:
        hpcdl.run(project.workflow(text), dir=project.dir)
    assert message in str(error.value)
    assert len(str(error.value).splitlines()) == 1
    assert not project.dir.exists()


def test_all_mistakes_are_shown_at_once_with_exit_code_2(project):
    project.workflow("steps:\n  a: {run: x, core: 2}\n  b: {run: x $(params.n), timeout: 5}\n  c: {run: touch ran}")
    for command in ("validate", "run"):
        lines = project.cli(command, "w.yaml", code=2).splitlines()
        assert [line.removeprefix("error: ")[:8] for line in lines][:2] == ["w.yaml:2", "w.yaml:3"]
    assert not (project.folder / "ran").exists()
    assert "No such file" in project.cli("validate", "none.yaml", code=2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "a: &a [x, x, x, x, x, x, x, x, x, x]\n"
            + "".join(f"{b}: &{b} [{f'*{a}, ' * 10}]\n" for a, b in zip("abcdefgh", "bcdefghi", strict=True)),
            "100,000 values",
        ),
        ("a: " + "[" * 5000 + "]" * 5000, "nested deeper"),
        ("a: &a " + "[" * 60 + "]" * 60 + "\nb: " + "[" * 60 + "*a" + "]" * 60, "nested deeper"),
        ("a: &a [*a]", "no anchor"),
        ("#" * 10_000_001, "10 MB"),
        ("steps:\n" + "".join(f"  s{n}: {{run: x}}\n" for n in range(10_001)), "limit of 10,000"),
    ],
    ids=["aliases", "depth", "depth by alias", "recursion", "size", "steps"],
)
def test_limits(project, text, message):
    with pytest.raises(hpcdl.HpcdlError, match=message):
        hpcdl.run(project.workflow(text), dir=project.dir)


def test_scalars_follow_yaml_1_2_and_merges_work():
    text = "a: &a {t: 12:00:00, n: no, f: 1e-3, d: 2026-01-02, o: 010, q: '1', u: 1_000}\nb: {<<: *a, f: .5, e: }"
    first = {"t": "12:00:00", "n": "no", "f": 0.001, "d": "2026-01-02", "o": 10, "q": "1", "u": "1_000"}
    assert parse_document(text, "x").data == {"a": first, "b": {**first, "f": 0.5, "e": None}}


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("2h30m", 9000), ("12:00:00", 43200), ("1-00:00:01", 86401)]
)
def test_times(text, seconds):
    assert parse_duration(text) == seconds


def test_set_follows_the_same_rules_and_values_keep_their_types(project):
    project.workflow("""
        params: {rate: 0.1, word: x, tag: x, time: 1h, n: 1, list: [0], opt: {a: 1, b: 2}, path: $(env.HOME)/$(params.word)}
        steps:
          a:
            foreach: {i: {range: $(params.n)}, j: $(params.list)}
            run: echo $(item.i) $(item.j) $(params.rate) $(params.word) $(params.tag) $(params.opt) $(params.path) >> ran
            resources: {walltime: $(params.time)}
    """)
    settings = ["rate=1e-3", "word=no", "tag=007", "time=12:00:00", "n=2", "list=[5]", "opt.b=3"]
    project.run(*(f"--set={setting}" for setting in settings), env={"HOME": "/h"})
    assert sorted(project.lines("ran")) == [f'{i} 5 0.001 no 007 {{"a": 1, "b": 3}} /h/no' for i in (0, 1)]
    assert "did you mean 'rate'?" in project.run("--set", "rat=1", code=2)


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("cp1252"),
    ],
    ids=["bom and crlf", "utf-16", "windows-1252"],
)
def test_a_file_as_editors_save_it(project, encode):
    text = "---\nsteps:\n  a:\n    run: |\n      echo é > ran\n      echo two >> ran\n"
    (project.folder / "w.yaml").write_bytes(encode(text))
    project.run()
    assert project.lines("ran") == ["é", "two"]


@pytest.mark.slow
def test_the_schema_accepts_the_examples_and_refuses_an_unknown_key(project):
    schema = json.loads(project.cli("schema"))
    examples = list(shipped_folder("workflows").glob("*/workflow.yaml"))
    assert examples
    validator = jsonschema.validators.validator_for(schema)(schema)
    validator.check_schema(schema)
    for example in examples:
        validator.validate(parse_document(example.read_text(), example.name).data)
    with pytest.raises(jsonschema.ValidationError):
        validator.validate(yaml.safe_load("steps: {a: {run: x, retrys: 1}}"))


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("name:\xa0demo\nsteps:\n  s: {run: echo hi}\n", 1),
        ("steps:\n\xa0\xa0s: {run: x}\n", 2),
        ("steps:\n  s:\n    run: x\n    retries: \xa0two\n", 4),
    ],
)
def test_a_no_break_space_is_named_with_its_line(project, text, line):
    (project.folder / "w.yaml").write_bytes(text.encode())
    shown = project.cli("validate", "w.yaml", code=2)
    assert any(f"w.yaml:{line}: " in row and "no-break space (U+00A0)" in row for row in shown.splitlines()), shown
