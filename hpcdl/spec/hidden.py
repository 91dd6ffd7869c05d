"""Which variables of the user's environment a workflow hides."""

from collections.abc import Iterator

from hpcdl.errors import suggest
from hpcdl.spec.base import as_list
from hpcdl.spec.document import Place, Problem
from hpcdl.spec.references import BadReference, references_in, substitute
from hpcdl.spec.workflow import StepSource, Workflow


def hidden_variables(workflow: Workflow) -> set[str]:
    """The variables in `secrets` and in a step's `env`, unless the workflow builds a path or a setting from them."""
    uses = list(_uses(workflow))
    in_env = {name for place, name in uses if _in_step(place)[:1] == ("env",)}
    public = {name for place, name in uses if not _stays_a_variable(place)}
    return (in_env | secret_variables(workflow)) - public


def secret_variables(workflow: Workflow) -> set[str]:
    return {name for source in workflow.steps.values() for name in _secrets_of(workflow, source)}


def check_secrets(workflow: Workflow, targets: list[str]) -> Iterator[Problem]:
    for source in map(workflow.steps.__getitem__, targets):
        for _, name in references_in(source.data.get("secrets")):
            if name.startswith("round."):
                yield (*source.place, "secrets"), f"$({name}) is not known here; use $(params.X) or $(env.X)"
        for name in _secrets_of(workflow, source):
            if name not in workflow.environ:
                hint = suggest(name, workflow.environ)
                yield (*source.place, "secrets"), f"the variable {name} is not set{hint * hint.endswith('?')}"
    secrets = secret_variables(workflow)
    for place, name in _uses(workflow) if secrets else ():
        if name in secrets and not _stays_a_variable(place):
            yield place, f"{name} is a secret, so $(env.{name}) can only stand in a step's env, run and setup"


def _secrets_of(workflow: Workflow, source: StepSource) -> list[str]:
    if "secrets" not in source.data:
        return []
    try:
        names = as_list(substitute(source.data["secrets"], workflow.lookup))
    except BadReference:
        return []
    return [name for name in names if isinstance(name, str) and name.isidentifier()]


def _uses(workflow: Workflow) -> Iterator[tuple[Place, str]]:
    found = references_in(workflow.document.data)
    return ((place, name.removeprefix("env.")) for place, name in found if name.startswith("env."))


def _stays_a_variable(place: Place) -> bool:
    """Whether a `$(env.X)` in this place is only read in the job. Elsewhere its value is stored and shown."""
    keys = _in_step(place)
    return keys[:1] in (("env",), ("run",), ("setup",)) or keys[:2] in (("train", "script"), ("search", "run"))


def _in_step(place: Place) -> Place:
    """The part of a place that lies within its step. Empty for a place outside the steps."""
    if place[0] != "steps":
        return ()
    return place[5:] if place[2:4] == ("repeat", "steps") else place[2:]
