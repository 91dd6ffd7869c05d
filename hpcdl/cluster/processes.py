"""Finds, signals and monitors Linux processes. Every node agent imports this module, so it imports little."""

import functools
import os
import signal
import time
from contextlib import suppress
from pathlib import Path

STACK_SIGNAL = int(getattr(signal, "SIGRTMAX", 2)) - 2
"""Has a rank's Python print its stacks. 0 where there are no real-time signals."""
FROZEN_AFTER = 5
"""The seconds for which a process must be stopped to count as frozen."""

_MEMORY_PERIOD = 10.0
_MEMORY_FILES = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
"""For control groups of version 2 and 1: the file with the limit, and the kinds of memory that cannot be reclaimed."""
_MOUNT_HELPERS = (b"squashfuse", b"fuse-overlayfs", b"fuse2fs", b"gocryptfs")


def process_tree(pid: int, parents: dict[int, int] | None = None) -> list[int]:
    """A process and all its descendants. `parents` is a cache, so that a later call reads only about new processes."""
    parents = {} if parents is None else parents
    alive = {int(name) for name in os.listdir("/proc") if name.isdecimal()} if os.path.isdir("/proc") else set()
    for gone in parents.keys() - alive:
        del parents[gone]
    parents |= {new: int(stat[1]) for new in alive - parents.keys() if (stat := _stat(new))}
    children: dict[int, list[int]] = {}
    for child, parent in parents.items():
        children.setdefault(parent, []).append(child)
    members = [pid]
    for member in members:
        members += children.pop(member, [])
    return members


def signal_tree(pid: int, number: int, parents: dict[int, int] | None = None) -> None:
    """Signals a process and its descendants. Those that keep a container's image mounted get only SIGKILL."""
    for member in process_tree(pid, parents):
        with suppress(ProcessLookupError):
            if number == signal.SIGKILL or not _name(member).startswith(_MOUNT_HELPERS):
                os.kill(member, number)


def kill_marked(variable: str, value: str) -> None:
    """Kills the other processes that were started with this variable, even those whose parents are gone."""
    import psutil

    give_up, killed = time.monotonic() + 10, True
    while killed and time.monotonic() < give_up:
        killed = False
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if process.environ().get(variable) == value and process.pid != os.getpid():
                    process.kill()
                    killed = True
        time.sleep(0.02 * killed)


def free_memory() -> float:
    """The bytes that a new process could take, within the machine's memory and this process's control groups."""
    return _free_memory(int(time.monotonic()))


@functools.lru_cache(maxsize=1)
def _free_memory(second: int) -> float:
    free = [_numbers(Path("/proc/meminfo")).get("MemAvailable:", 0) * 1024]
    with suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()):
            if controllers in _MEMORY_FILES:
                limit, used = _MEMORY_FILES[controllers]
                for group in (Path(path), *Path(path).parents):
                    folder = Path(f"/sys/fs/cgroup/{controllers}{group}")
                    with suppress(OSError, ValueError):  # it has no limit
                        most, counts = int((folder / limit).read_text()), _numbers(folder / "memory.stat")
                        free.append(most - sum(counts.get(name, 0) for name in used))
    return min(free)


def _numbers(file: Path) -> dict[str, int]:
    try:
        return {name: int(number) for name, number, *_ in map(str.split, file.read_text().splitlines())}
    except OSError:
        return {}


def _name(pid: int) -> bytes:
    try:
        return Path(f"/proc/{pid}/comm").read_bytes()
    except OSError:
        return b""


def ask_for_stacks(pid: int) -> bool:
    """Asks a process and its descendants to print their Python stacks. Returns whether any of them can."""
    asked = False
    for member in process_tree(pid) if STACK_SIGNAL else ():
        with suppress(OSError, IndexError):
            caught = int(Path(f"/proc/{member}/status").read_bytes().partition(b"SigCgt:")[2].split()[0], 16)
            if caught >> (STACK_SIGNAL - 1) & 1:
                os.kill(member, STACK_SIGNAL)
                os.kill(member, signal.SIGCONT)
                asked = True
    return asked


class ProcessMonitor:
    """Notices frozen processes and kills for memory. It counts polls, not time, so a suspended job is not frozen."""

    def __init__(self, pid: int, patience: int = FROZEN_AFTER, *, with_children: bool = True) -> None:
        self._pid, self._patience, self._with_children = pid, patience, with_children
        self.parents: dict[int, int] = {}
        self._next_look = time.monotonic() + 1
        self._stopped: dict[tuple[int, bytes], int] = {}
        self._kills = [_memory_kills()] * 2
        self._next_count = time.monotonic() + _MEMORY_PERIOD

    def frozen(self) -> int | None:
        """A process that a signal has stopped, and that has not run since. To be called at least once a second."""
        now = time.monotonic()
        if now >= self._next_count:
            self._kills, self._next_count = [self._kills[1], _memory_kills()], now + _MEMORY_PERIOD
        if now >= self._next_look:
            self._next_look = now + 1
            members = process_tree(self._pid, self.parents) if self._with_children else [self._pid]
            stats = ((pid, _stat(pid)) for pid in members)
            stopped = [(pid, b" ".join(stat[11:13])) for pid, stat in stats if stat and stat[0] == b"T"]
            self._stopped = {key: self._stopped.get(key, 0) + 1 for key in stopped}
        return next((pid for (pid, _), looks in self._stopped.items() if looks >= self._patience), None)

    def ran_out_of_memory(self, code: int) -> bool:
        """Whether the kernel has just killed something for memory, if this exit code is that of a kill."""
        return code in (-signal.SIGKILL, 128 + signal.SIGKILL) and _memory_kills() > self._kills[0]


def _stat(pid: int) -> list[bytes]:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            return file.read().rpartition(b")")[2].split()
    except OSError:
        return []


def _memory_kills() -> int:
    try:
        with open("/proc/vmstat", "rb") as file:
            return int(file.read().partition(b"\noom_kill ")[2].split(maxsplit=1)[0])
    except (OSError, IndexError):
        return 0
