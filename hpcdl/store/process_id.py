"""Names a process so that another one can tell whether it still lives, even after its id was reused."""

import os
import socket
from functools import cache
from pathlib import Path
from typing import TypedDict


class ProcessName(TypedDict):
    host: str
    machine: str
    pid: int
    born: str | None


def name_process(pid: int) -> ProcessName:
    return {"host": socket.gethostname(), "machine": _machine(), "pid": pid, "born": _birth(pid)}


def is_alive(process: ProcessName) -> bool | None:
    """Whether a process is running, or None if it is on another machine."""
    if process["machine"] != _machine():
        return None
    return process["born"] is not None and _birth(process["pid"]) == process["born"]


@cache
def _machine() -> str:
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return socket.gethostname()


def _birth(pid: int) -> str | None:
    """The start time of a process, or None if it has ended."""
    if os.path.exists("/proc/self/stat"):
        try:
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        except OSError:
            return None
        return None if not fields or fields[0] in b"ZX" else fields[19].decode()
    import psutil

    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else str(process.create_time())
    except psutil.Error:
        return None
