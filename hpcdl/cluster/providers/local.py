"""A scheduler for one machine. A job is a detached keeper process, which runs the job script."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hpcdl.cluster.providers import local_keeper
from hpcdl.cluster.providers.base import Allocation, JobRequest, JobStatus, Provider, Refused
from hpcdl.cluster.script import script_body
from hpcdl.errors import HpcdlError
from hpcdl.store.atomic import read_record, write_record
from hpcdl.store.process_id import is_alive, name_process

_KEEPER = (
    "import sys; sys.path.append(sys.argv[1]); from hpcdl.cluster.providers.local_keeper import main; main(sys.argv[2])"
)
_KILLED: dict[str, Any] = {"reason": "killed", "detail": "its processes were killed"}
_NODES, _ENDS, _NODE_FOLDER = "HPCDL_LOCAL_NODES", "HPCDL_LOCAL_ENDS", "HPCDL_LOCAL_FOLDER"


def virtual_node_folder(environ: Mapping[str, str]) -> Path:
    """The folder that holds one folder for each of the job's virtual nodes. It is removed when the job ends."""
    return Path(environ[_NODE_FOLDER])


class LocalProvider(Provider):
    """Runs jobs as processes on this machine. A job's id is its name."""

    chains = False

    def script(self, request: JobRequest) -> str:
        return "#!/bin/bash\n" + script_body(self.site, request)

    def submit(self, request: JobRequest) -> str:
        self.records.mkdir(exist_ok=True)
        script = request.folder / "job.sh"
        script.write_text(self.script(request))
        # The name holds a random token, so nobody can have prepared this path.
        node_folder = f"{tempfile.gettempdir()}/{request.name}"
        ends = request.walltime and time.time() + request.walltime
        environ = {name: value for name, value in os.environ.items() if name != local_keeper.MARK}
        environ |= {_NODES: str(request.nodes), _ENDS: str(ends or ""), _NODE_FOLDER: node_folder}
        argv = [sys.executable, "-P", "-c", _KEEPER, str(Path(__file__).parents[3]), str(self._record(request.name))]
        try:
            with (request.folder / "job.log").open("ab") as log:
                keeper = subprocess.Popen(
                    argv, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environ, cwd="/", start_new_session=True
                )
        except OSError as error:
            raise Refused(f"cannot start a job: {error}") from None
        threading.Thread(target=keeper.wait, daemon=True).start()
        assert keeper.stdin
        # The keeper starts nothing until the pipe closes, and then only if this record names it.
        with keeper.stdin:
            job: dict[str, Any] = {
                "name": request.name,
                "script": str(script),
                "ends": ends,
                "node_folder": node_folder,
            }
            job |= {"keeper": name_process(keeper.pid), "epilogue": request.epilogue}
            write_record(self._record(request.name), job, durable=False)
        return request.name

    def status(self, jobs: Sequence[str]) -> dict[str, JobStatus]:
        return {job: self._status(job) for job in jobs}

    def _status(self, job: str) -> JobStatus:
        record = _read(self._record(job))
        if record is None:
            return JobStatus("unknown")
        alive = is_alive(record["keeper"])
        if end := _read(local_keeper.end_record(self._record(job))):
            return JobStatus("ended", end["reason"], end["detail"])
        if alive is None and record["keeper"]["host"] != socket.gethostname():
            return JobStatus("unknown", detail=f"it was started on {record['keeper']['host']}")
        return JobStatus("running") if alive else JobStatus("ended", **_KILLED)

    def find(self, name: str) -> list[str]:
        return [name] if self._record(name).exists() else []

    def cancel(self, jobs: Sequence[str]) -> None:
        for job in jobs:
            record = _read(self._record(job))
            if record is None or local_keeper.end_record(self._record(job)).exists():
                continue
            if is_alive(record["keeper"]):
                with suppress(ProcessLookupError):
                    os.kill(record["keeper"]["pid"], signal.SIGTERM)
            elif record["keeper"]["host"] == socket.gethostname():
                local_keeper.clean_up(record)
                write_record(local_keeper.end_record(self._record(job)), _KILLED, durable=False)

    def allocation(self) -> Allocation | None:
        if local_keeper.MARK not in os.environ:
            return None
        nodes = tuple(f"n{number + 1}" for number in range(int(os.environ[_NODES])))
        return Allocation(os.environ[local_keeper.MARK], nodes, float(os.environ[_ENDS] or 0) or None)

    def _record(self, job: str) -> Path:
        return self.records / f"{job}.json"


def _read(record: Path) -> dict[str, Any] | None:
    """A job's record, or None if it is unreadable. It is written without fsync, so a power cut may leave it empty."""
    with suppress(HpcdlError):
        return read_record(record)
    return None
