"""Stands between a rank and Slurm's PMI server, to correct the one limit that the server overstates.

Slurm says that a value may have 1,024 characters, but reads only lines of that length, key included. MPICH 5 fills its
values whenever the memory behind its address is not mostly zeros, as after loading a framework, and then cannot start.
"""

import os
import socket
import threading
from contextlib import suppress


def relay_pmi(server: int) -> int:
    """`server` is the descriptor in PMI_FD. Returns the one that the rank is to inherit in its place."""
    near, far = (end.detach() for end in socket.socketpair())
    os.set_inheritable(far, True)
    for ends in ((server, near), (near, server)):
        threading.Thread(target=_copy, args=ends, daemon=True).start()
    return far


def _copy(source: int, destination: int) -> None:
    with suppress(OSError):
        while data := os.read(source, 65536):
            data = data.replace(b" vallen_max=1024", b" vallen_max=768")
            while data:
                data = data[os.write(destination, data) :]
