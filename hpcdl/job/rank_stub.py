"""`python -I -S rank_stub.py SOCKET [RANK]`: the parent of one process that a node agent controls.

A launcher or the agent starts it. It asks the agent what to run, runs that in a process group of its own, and reports
how it ended. If the agent dies, it kills the group. Every rank of a job starts it, so it imports next to nothing.
"""

import _signal  # type: ignore[import-not-found, unused-ignore]
import _socket
import _thread
import marshal
import posix
import sys
import time

_PATIENCE = 60.0
_PASSED_ON = (_signal.SIGTERM, _signal.SIGINT, _signal.SIGHUP)
_PREFIX = "\0" if sys.platform == "linux" else "/tmp/"


def socket_address(launch: str, rank: object) -> str:
    return f"{_PREFIX}hpcdl-{launch}-{rank}"


def is_same_user(line: _socket.socket) -> bool:
    """Linux's abstract sockets have no permissions, so each end checks the other."""
    if sys.platform != "linux":
        return True
    return memoryview(line.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)).cast("I")[1] == posix.getuid()


def send(line: _socket.socket, value: object, descriptors: tuple[int, ...] = ()) -> None:
    data = marshal.dumps(value)  # type: ignore[arg-type]
    packed = b"".join(descriptor.to_bytes(4, sys.byteorder) for descriptor in descriptors)
    line.sendmsg([len(data).to_bytes(4, "big")], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, packed)] * bool(packed))
    line.sendall(data)


def receive(line: _socket.socket) -> tuple:
    """A value and the descriptors that came with it. Raises EOFError if the other end is gone."""
    head, extras, _, _ = line.recvmsg(4, 64)
    size, data = int.from_bytes(head, "big"), b""
    while len(data) < size and (more := line.recv(size - len(data))):
        data += more
    return marshal.loads(data), [number for _, _, packed in extras for number in memoryview(packed).cast("i")]


def _connect(address: str) -> _socket.socket:
    end_by = time.monotonic() + _PATIENCE
    while time.monotonic() < end_by:
        line = _socket.socket(_socket.AF_UNIX)
        if line.connect_ex(address) == 0 and is_same_user(line):
            return line
        line.close()
        time.sleep(0.05)
    sys.exit(f"hpcdl: a rank was started on {posix.uname().nodename}, where the job's agent does not expect it")


def _relay_pmi(server: int) -> int:
    """Stands between the rank and Slurm's PMI server, and returns the descriptor that takes the place of `server`.

    Slurm says that a value may have 1,024 characters, but reads only lines of that length, key included. MPICH 5 fills
    its values whenever the memory behind its address is not mostly zeros, as after loading a framework.
    """

    def copy(source: int, destination: int) -> None:
        try:
            while data := posix.read(source, 65536).replace(b" vallen_max=1024", b" vallen_max=768"):
                while data:
                    data = data[posix.write(destination, data) :]
        except OSError:
            pass

    near, far = (end.detach() for end in _socket.socketpair())
    posix.set_inheritable(far, True)
    _thread.start_new_thread(copy, (server, near))
    _thread.start_new_thread(copy, (near, server))
    return far


def _spawn(order: dict, stdin: int, output: int) -> int:
    environ = order["environ"]
    if order["relay_pmi"]:
        environ["PMI_FD"] = str(_relay_pmi(int(environ["PMI_FD"])))
    if order["cores"]:
        posix.sched_setaffinity(0, order["cores"])
    posix.chdir(order["folder"])
    posix.putenv("PATH", environ.get("PATH", "/usr/bin:/bin"))
    actions = [(posix.POSIX_SPAWN_DUP2, *pair) for pair in ((stdin, 0), (output, 1), (output, 2))]
    actions += [(posix.POSIX_SPAWN_CLOSE, descriptor) for descriptor in (stdin, output)]  # type: ignore[misc]
    ignored_by_python = (_signal.SIGPIPE, _signal.SIGXFSZ)
    argv = order["argv"]
    return posix.posix_spawnp(argv[0], argv, environ, file_actions=actions, setpgroup=0, setsigdef=ignored_by_python)


def _signal_group(pid: int, number: int) -> None:
    try:  # noqa: SIM105
        posix.killpg(pid, number)
    except OSError:
        pass


def _follow_agent(line: _socket.socket, pid: int) -> None:
    """Exits with the code that the agent names, once that has dealt with the process's end."""
    try:
        code = receive(line)[0]
    except (EOFError, OSError):
        _signal_group(pid, _signal.SIGKILL)
        code = 128 + _signal.SIGKILL
    posix._exit(code)


def main(launch: str, rank: str = "") -> None:
    rank = rank or posix.environ.get(posix.environ.get(b"HPCDL_RANK_VARIABLE", b""), b"").decode()
    if not rank:
        sys.exit(f"hpcdl: a process on {posix.uname().nodename} cannot start: the launcher gave it no rank")
    line = _connect(socket_address(launch, rank))
    send(line, (posix.environ, sorted(posix.sched_getaffinity(0)) if sys.platform == "linux" else []))
    order, (stdin, output) = receive(line)
    pid, told_to_end = 0, []

    def pass_on(number: int, _: object) -> None:
        told_to_end.append(number)
        if pid:
            _signal_group(pid, number)

    for number in (*_PASSED_ON, _signal.SIGUSR1, _signal.SIGUSR2):
        _signal.signal(number, pass_on if number in _PASSED_ON else lambda *_: None)
    try:
        pid = _spawn(order, stdin, output)
    except OSError as error:
        send(line, error.strerror)
        sys.exit(127)
    _thread.start_new_thread(_follow_agent, (line, pid))
    posix.close(stdin)
    posix.close(output)
    try:
        send(line, pid)
        send(line, (posix.waitstatus_to_exitcode(posix.waitpid(pid, 0)[1]), bool(told_to_end)))
    finally:
        time.sleep(2**30)  # until `_follow_agent` ends this process


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (EOFError, ConnectionError):
        sys.exit(128 + _signal.SIGKILL)  # the agent has given this process up
