"""Answers in the form of OpenPBS 23.06, with job history on."""

import itertools
import json
import os
import re
import sys
import time
from pathlib import Path

import jobs

SERVER = "standin"
QUEUES = ("workq", "long")


def qsub(arguments):
    script = Path(arguments[-1]).read_text(errors="surrogateescape")
    header = itertools.takewhile(lambda line: line.startswith("#") or not line.strip(), script.split("\n"))
    words = [*jobs.directive_words(header, "#PBS"), *arguments[:-1]]
    options, rest = jobs.parse_options(words, ("-N", "-l", "-j", "-o", "-r", "-A", "-q", "-W"), ("-V",))
    resources = dict(text.split("=", 1) for text in options["-l"])
    name = options["-N"][-1]
    if rest or not re.fullmatch(r"[\w+.-]{1,230}", name):
        return _complain("qsub: directive error", 2)
    if options.get("-q", QUEUES)[-1] not in QUEUES:
        return _complain("qsub: Unknown queue", 170)
    if unknown := resources.keys() - {"select", "walltime", "place", "filesystems"}:
        return _complain(f"qsub: Unknown resource: {min(unknown)}", 187)

    number, folder = jobs.reserve()
    nodes = int(resources["select"].partition(":")[0])
    (folder / "nodes").write_text("".join(f"127.0.1.{node + 1}\n" * 2 for node in range(nodes)))
    # Without -V a job starts from a login environment.
    environ = dict(os.environ) if "-V" in options else {key: os.environ[key] for key in ("PATH", "HOME")}
    environ |= {"PBS_JOBID": f"{number}.{SERVER}", "PBS_JOBNAME": name, "PBS_NODEFILE": str(folder / "nodes")}
    environ |= {"PBS_O_WORKDIR": os.getcwd(), "PBS_ENVIRONMENT": "PBS_BATCH", "OMP_NUM_THREADS": "1", "NCPUS": "1"}
    chunk = dict(part.split("=") for part in resources["select"].split(":")[1:])
    environ["NCPUS"] = chunk.get("ncpus", "1")
    if "ngpus" in chunk:
        environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(int(chunk["ngpus"]))))
    hours, minutes, seconds = map(int, resources["walltime"].split(":"))
    after = re.fullmatch(rf"depend=afterany:(\d+)\.{SERVER}", options["-W"][-1])[1] if "-W" in options else None
    job = {"name": name, "walltime": hours * 3600 + minutes * 60 + seconds, "limit": resources["walltime"]}
    jobs.start(number, script, job | {"after": after, "log": options["-o"][-1], "cwd": str(folder)}, environ)
    print(f"{number}.{SERVER}")


def qstat(arguments):
    options, ids = jobs.parse_options(arguments, ("-F",), ("-x", "-f"))
    code, listed = 0, {}
    for name in ids:
        job = jobs.read(name.partition(".")[0])
        if not job:
            code = _complain(f"qstat: Unknown Job Id {name}", 153)
        elif job["state"] == "ended" and "-x" not in options:
            code = _complain(f"qstat: {name} Job has finished, use -x or -H to obtain historical job information", 35)
        else:
            listed[name] = _describe(job)
    print(json.dumps({"timestamp": int(time.time()), "pbs_server": SERVER} | ({"Jobs": listed} if listed else {})))
    return code


def qselect(arguments):
    options, _ = jobs.parse_options(arguments, ("-N",), ("-x",))
    for job in jobs.every_job():
        if job["name"] == options["-N"][-1] and ("-x" in options or job["state"] != "ended"):
            print(f"{job['number']}.{SERVER}")


def qdel(ids):
    code = 0
    for name in ids:
        job = jobs.read(name.partition(".")[0])
        if not job:
            code = _complain(f"qdel: Unknown Job Id {name}", 153)
        elif job["state"] == "ended":
            code = _complain(f"qdel: Job has finished {name}", 35)
        else:
            jobs.cancel(job["number"])
    return code


def _describe(job):
    record = {"Job_Name": job["name"], "Resource_List": {"walltime": job["limit"]}}
    if job["state"] == "queued":
        return record | ({"job_state": "H", "substate": 22} if job["after"] else {"job_state": "Q", "substate": 10})
    if "started" in job:
        record["stime"] = time.ctime(job["started"])
    if job["state"] == "running":
        return record | {"job_state": "R", "substate": 42}
    if job["code"] is not None:
        code = job["code"] if job["code"] >= 0 else 256 - job["code"]
        record["Exit_status"] = {"walltime": -29, "cancelled": 271}.get(job["why"], code)
    return record | {"job_state": "F", "substate": 91 if job["why"] == "cancelled" else 93 if job["code"] else 92}


def _complain(message, code):
    print(message, file=sys.stderr)
    return code
