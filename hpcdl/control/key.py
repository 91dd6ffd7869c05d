"""A value that the processes of a job share through its supervisor."""

import atexit
import threading
from pathlib import Path
from typing import Any, NamedTuple, Protocol

_LAST_FLUSH = 30.0


class SharedValues(Protocol):
    def put(self, name: str, value: Any) -> None: ...

    def get(self, name: str, seconds: float = 0) -> Any: ...


CONNECTIONS: dict[str, SharedValues] = {}
"""This process's connections, by contact file. The supervisor's entry is the server itself."""
_connecting = threading.Lock()


class Key(NamedTuple):
    """The name of one shared value, which is plain JSON. A record stores a key as a list of two strings."""

    contact: str
    """The file that says how the supervisor is reached."""
    name: str = ""

    def __truediv__(self, part: object) -> "Key":
        return Key(self.contact, f"{self.name}/{part}")

    def put(self, value: Any) -> None:
        """Sets the value without waiting. One process's values arrive in order, and before it exits normally."""
        _connection(self.contact).put(self.name, value)

    def get(self, seconds: float = 0) -> Any:
        """The latest value that this process has heard of, or None if there is none after waiting so long."""
        return _connection(self.contact).get(self.name, seconds)


def _connection(contact: str) -> SharedValues:
    if contact not in CONNECTIONS:
        from hpcdl.control.client import ControlClient  # most ranks never need ZeroMQ

        with _connecting:
            if contact not in CONNECTIONS:
                client = CONNECTIONS[contact] = ControlClient(Path(contact))
                atexit.register(client.flush, _LAST_FLUSH)
    return CONNECTIONS[contact]
