"""The manual's examples are valid, its links lead somewhere, and it names every key, command and option."""

import inspect
import json
import re
import textwrap
from pathlib import Path

import pytest
import typer

from docs import key_tables
from hpcdl.cli.app import app
from hpcdl.spec.check import check_workflow
from hpcdl.spec.descriptions import description_of
from hpcdl.spec.document import parse_document
from hpcdl.spec.schema import workflow_schema
from hpcdl.spec.site import Site
from hpcdl.spec.site_files import load_site
from hpcdl.spec.steps import KIND_MODELS, STEP_MODELS, Step
from hpcdl.spec.train import TrainSpec
from hpcdl.spec.workflow import Workflow

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [ROOT / "README.md", *MANUAL, *sorted(ROOT.glob("workflows/*/README.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
TRAIN = {"data": "$(steps.dataset.out)", "model": "model.py:build", "inputs": "x"}


def examples():
    for page in PAGES:
        text = page.read_text()
        for block in BLOCK.finditer(text):
            if block[1] in ("yaml", "yml"):
                line = text.count("\n", 0, block.start()) + 1
                yield pytest.param(textwrap.dedent(block[2]), id=f"{page.relative_to(ROOT)}:{line}")


def as_workflow(data):
    """An example may be a whole file, some steps, some keys of a step, or some keys of `train`."""
    if "steps" in data:
        return data
    if all(isinstance(step, dict) and step.keys() & STEP_MODELS.keys() - {"train"} for step in data.values()):
        return {"steps": data}
    if data.keys() & STEP_MODELS.keys():
        is_partial = "train" in data and not data["train"].keys() & {"model", "script"}
        return {"steps": {"example": {**data, "train": TRAIN | data["train"]} if is_partial else data}}
    if data.keys() & Step.model_fields.keys():
        return {"steps": {"example": {"train": TRAIN, **data}}}
    if data.keys() & TrainSpec.model_fields.keys():
        return {"steps": {"example": {"train": TRAIN | data}}}
    return {"steps": data}


def provide_what_it_mentions(workflow, folder):
    text = json.dumps(workflow)
    for file, function in re.findall(r"([\w.]+\.py):(\w+)", text):
        with open(folder / file, "a") as code:
            code.write(f"def {function}(): ...\n")
    for pattern in re.findall(r'"glob": "([^$"]+)"', text):
        (folder / pattern.replace("*", "x")).parent.mkdir(parents=True, exist_ok=True)
        (folder / pattern.replace("*", "x")).touch()
    for file in re.findall(r'"script": \[?"([\w.]+\.py)', text):
        (folder / file).touch()
    columns = sorted(set(re.findall(r"\$\(item\.(\w+)", text)))
    for file in re.findall(r'"foreach": "([\w.]+\.csv)"', text):
        (folder / file).write_text(",".join(columns) + "\n" + ",".join("1" * len(columns)) + "\n")


@pytest.mark.parametrize("text", list(examples()))
def test_an_example_is_valid(text, tmp_path, monkeypatch):
    environ = dict.fromkeys(re.findall(r"\$\(env\.(\w+)\)", text), "value")
    data = parse_document(text, "example").data
    if data.keys() & Site.model_fields.keys() - Step.model_fields.keys() - {"name"}:
        for name, value in {**environ, "XDG_CONFIG_HOME": str(tmp_path)}.items():
            monkeypatch.setenv(name, value)
        (tmp_path / "site.yaml").write_text(text)
        load_site(str(tmp_path / "site.yaml"))
        return
    whole = as_workflow(data)
    if whole is not data:
        earlier = {name: {"run": "true"} for name in re.findall(r"\$\(steps\.([\w-]+)", json.dumps(whole))}
        whole["steps"] = earlier | whole["steps"]
    provide_what_it_mentions(whole, tmp_path)
    document = parse_document(text if whole is data else json.dumps(whole), "example")
    assert check_workflow(Workflow(document, tmp_path / "workflow.yaml", {}, environ)).problems == []


def test_the_tables_of_keys_are_up_to_date():
    stale = [page.name for page in MANUAL if key_tables.with_tables(page.read_text()) != page.read_text()]
    assert stale == [], "run `make docs`"


def test_every_key_has_a_description():
    models = key_tables.models()
    keys = [(title, name) for title, model in models.items() for name in model.model_fields]
    assert {("TrainSpec", "epochs"), ("Queue", "walltime")} < set(keys)
    assert [(title, name) for title, name in keys if not description_of(models[title], name)] == []


def test_the_schema_has_the_descriptions_without_their_links():
    rollout = workflow_schema()["$defs"]["TrainSpec"]["properties"]["rollout"]
    assert rollout["description"].startswith("Feeds the model its own output for this many steps")


def test_every_key_is_in_a_table():
    def declared(model, name):
        return next(base.__name__ for base in model.__mro__ if name in inspect.get_annotations(base)), name

    in_tables = {declared(*field) for page in MANUAL for field in key_tables.fields_in(page.read_text())}
    kinds = re.findall(r"^\| \[`(\w+)`\]", (ROOT / "docs/reference/workflows.md").read_text(), re.MULTILINE)
    in_tables |= {(model.__name__, kind) for model in KIND_MODELS.values() for kind in kinds}
    keys = {declared(model, name) for model in key_tables.models().values() for name in model.model_fields}
    assert sorted(keys - in_tables) == []


def test_the_index_lists_every_page_of_the_reference():
    folder = ROOT / "docs/reference"
    listed = re.findall(r"\]\(([\w-]+\.md)\)", (folder / "README.md").read_text())
    assert {page.name for page in folder.glob("*.md")} - {*listed, "README.md"} == set()


@pytest.mark.parametrize("name", [name for name, one in typer.main.get_command(app).commands.items() if not one.hidden])
def test_a_command_and_its_options_are_documented(name):
    """Each spelling of each option, in the command's rows of the table or in its own section."""
    page = (ROOT / "docs/reference/commands.md").read_text()
    rows = re.findall(rf"^\| `{name}\b.*", page, re.MULTILINE)
    assert rows
    known = set(re.findall(r"[\w-]+", " ".join(rows) + page.partition(f"## Options of {name}\n")[2].split("\n## ")[0]))
    options = {word for one in typer.main.get_command(app).commands[name].params for word in one.opts if word[0] == "-"}
    assert options - known == set()


def test_links_lead_to_files_and_headings_that_exist():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text())):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {file}#{anchor}")
    assert broken == []
