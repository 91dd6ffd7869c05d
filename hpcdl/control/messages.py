"""The form of a control message."""

import json
from typing import Any

Body = dict[str, Any]
"""A message: plain JSON, with its `kind`."""

UNREACHABLE = "name the nodes' network as address_interface in the site file"
"""The end of what an agent prints if it cannot reach the supervisor."""


def encode(kind: str, **fields: Any) -> bytes:
    return json.dumps({"kind": kind, **fields}).encode()
