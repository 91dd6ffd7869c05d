"""What is refused before an ensemble runs."""

from hpcdl.spec.ensemble import as_template, member_keys
from tests.search.searches import write_search

TRAIN = "data: $(steps.dataset.out), model: 'model.py:build', inputs: x"
SEEDS = "foreach: {seed: [1, 2]}"
MISTAKES = [
    (SEEDS, "sead: $(item.seed)", "train.sead: unknown key; did you mean 'seed'?"),
    (SEEDS, "seed: $(item.sead)", "train.seed: $(item.sead): item has no 'sead'; did you mean 'seed'?"),
    (SEEDS, "seed: $(item.seed), epochs: 0", "train.epochs: should be greater than or equal to 1"),
    (SEEDS, "args: {widht: $(item.seed)}", "train.args.widht: model.py:build takes no 'widht'; did you mean 'width'?"),
    (SEEDS, "epochs: 2", "foreach: the members with seed=1 and with seed=2 would be the same training; use $(item.s"),
    (f"{SEEDS}, ranks: 2", "seed: $(item.seed)", "ranks is 2, but the job has 1 rank"),
    (f"{SEEDS}, retries: $(item.seed)", "seed: $(item.seed)", "$(item.seed) can only stand in train and env"),
    (SEEDS, "strategy: easgd, groups: $(item.seed)", "train.groups is 2, but a member has 1 rank"),
    ("foreach: {seed: [1, -1]}", "seed: $(item.seed)", "train.seed: with seed=-1: should be greater than or equal"),
    ("foreach: {y: [y, z]}", "targets: $(item.y)", "train.targets: with y=z: the dataset has no field 'z'"),
    ("foreach: {f: [build, gone]}", "augment: 'model.py:$(item.f)'", "with f=gone: model.py has no function 'gone'"),
    ("foreach: {f: [data.h5, gone.pt]}", "init: $(item.f)", "train.init: there is no "),
    ("foreach: {a: [1, null]}, env: {A: $(item.a)}", "epochs: 2", "foreach: with a=null: env.A has no value"),
    ("foreach: twice.csv", "seed: $(item.seed)", 'foreach: it has the item {"seed": 1} twice'),
    ("foreach: {seed: []}", "seed: $(item.seed)", "foreach: there are no items"),
    ("foreach: $(steps.two.results.items)", "sead: $(item.seed)", "train.sead: unknown key"),
    ("foreach: {n: [1, 2, 3]}", "init: $(steps.two.out)", "each of the 3 members would start from its own in"),
    ("retries: 0", "init: $(steps.two.out)", "train.init: this is an ensemble; name one of its members"),
    ("retries: 0", "seed: $(item.seed)", "train.seed: $(item.seed) needs foreach"),
]


def test_each_mistake_is_named_with_its_line(project):
    write_search(project)
    project.write("twice.csv", "seed\n1\n01\n")
    start = (project.folder / "w.yaml").read_text().partition("  tune:")[0]
    start += f"  two: {{{SEEDS}, train: {{{TRAIN}, seed: $(item.seed)}}}}\n"
    steps = [f"  s{n}: {{{keys}, train: {{{TRAIN}, {train}}}}}\n" for n, (keys, train, _) in enumerate(MISTAKES)]
    project.workflow(start + "".join(steps) + f"  bare: {{{SEEDS}, train: {{data: $(item.seed)}}}}\n")
    *lines, last = project.cli("validate", "w.yaml", code=2).splitlines()
    assert len(lines) == len(MISTAKES), lines
    for number, (line, (*_, words)) in enumerate(zip(lines, MISTAKES, strict=True)):
        assert f"w.yaml:{start.count(chr(10)) + 1 + number}: steps.s{number}." in line and words in line
        assert ("name that step in after" in line) == ("there is no " in words), line
    assert "steps.bare.train.model: this key is required" in last


def test_what_is_put_in_is_not_searched_for_references_again():
    params = {"params.note": "$(item.seed)", "params.epochs": 3}
    written = {"epochs": "$(params.epochs)", "args": {"a": "$(params.note)", "b": "$(item.seed) $(params.note)"}}
    template = as_template(written, params.__getitem__)
    assert template["epochs"] == 3
    assert member_keys(template, params, {"seed": 1})["args"] == {"a": "$(item.seed)", "b": "1 $(item.seed)"}
