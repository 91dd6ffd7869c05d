"""A workflow's `track`: the trackers that its metrics are sent to."""

import re
from typing import Annotated
from urllib.parse import unquote

from pydantic import AfterValidator

from hpcdl.spec.base import Duration, Model
from hpcdl.spec.document import Document
from hpcdl.spec.references import BadReference, Lookup, substitute
from hpcdl.spec.validation import validate


def _without_password(uri: str) -> str:
    before_the_host = re.match(r"(?is)\s*(https?://[^/]*@|[^/]*//[^/:]*:.*@)", uri)  # a user's name may be a token
    if before_the_host or re.search(r"(?is)[?&;].*(password|passwd|pwd|token|secret|api[_-]?key)=", unquote(uri)):
        raise ValueError(
            "the URI is stored and shown, so it cannot hold a password; set MLFLOW_TRACKING_USERNAME and "
            "MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN, or use the database's own password file"
        )
    return uri


def _project_name(name: str) -> str:
    if len(name) > 128 or re.search(r"[/\\#?%:]", name):
        raise ValueError("a W&B project's name has up to 128 characters, and none of / \\ # ? % :")
    return name


class TrackSpec(Model):
    mlflow: Annotated[str, AfterValidator(_without_password)] | None = None
    """The MLflow tracking URI of a server or a database, without a password. A relative path starts from the workflow's
    folder."""
    tensorboard: bool = False
    """`true` writes TensorBoard event files to `tensorboard/` in the run directory."""
    wandb: Annotated[str, AfterValidator(_project_name)] | None = None
    """The name of a Weights & Biases project. Log in with `wandb login` first."""
    every: Duration = 30.0
    """How often `hpcdl run` sends new metrics. It sends less often if sending takes long. `--once` sends each time."""
    timeout: Duration = 120.0
    """How long a tracker may take to answer."""

    @property
    def trackers(self) -> list[str]:
        return [name for name in ("mlflow", "tensorboard", "wandb") if getattr(self, name)]


def read_track(document: Document, lookup: Lookup) -> TrackSpec:
    """The `track` of a workflow file, with its references filled in."""
    try:
        keys = substitute(document.data.get("track"), lookup, ("track",))
    except BadReference as error:
        raise document.error(error.place, str(error)) from None
    return validate(TrackSpec, {} if keys is None else keys, document, ("track",))
