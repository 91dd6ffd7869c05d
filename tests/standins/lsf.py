"""Answers in the form that the manual of LSF 10.1 gives. `-nnodes` makes it Summit's, with a launch node."""

import json
import os
import re
import sys
import time
from pathlib import Path

import jobs

QUEUES = ("batch", "long")
EXIT_REASONS = {
    "walltime": "TERM_RUNLIMIT: job killed after reaching LSF run time limit",
    "cancelled": "TERM_OWNER: job killed by owner",
}


def bsub(arguments):
    script = Path(arguments[-1]).read_text(errors="surrogateescape") if arguments else sys.stdin.read()
    words = jobs.directive_words(script.split("\n"), "#BSUB")
    with_value = ("-J", "-nnodes", "-n", "-R", "-W", "-o", "-P", "-q", "-w", "-alloc_flags", "-gpu")
    every, rest = jobs.parse_options(words, with_value, ("-rn", "-x"))
    options = {option: values[-1] for option, values in every.items()}
    after = re.fullmatch(r"ended\((\d+)\)", options["-w"])[1] if "-w" in options else None
    if rest or ("-nnodes" in options) != bool(arguments):
        return _complain("Bad job submission. Job not submitted.")
    if options.get("-q", QUEUES[0]) not in QUEUES:
        return _complain(f"{options['-q']}: No such queue. Job not submitted.")
    if after and not jobs.read(after):
        return _complain(f"{after}: Dependency condition invalid or never satisfied. Job not submitted.")

    number, folder = jobs.reserve()
    if "-nnodes" in options:
        first, nodes, slots = "127.0.2.254\n", int(options["-nnodes"]), 2
    else:
        slots = int(re.search(r"span\[ptile=(\d+)\]", " ".join(every["-R"]))[1])
        first, nodes = "", int(options["-n"]) // slots
    (folder / "hosts").write_text(first + "".join(f"127.0.2.{node + 1}\n" * slots for node in range(nodes)))
    environ = os.environ | {"LSB_JOBID": str(number), "LSB_DJOB_HOSTFILE": str(folder / "hosts")}
    if "-gpu" in options:
        environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(int(re.search(r"num=(\d+)", options["-gpu"])[1]))))
    hours, _, minutes = options["-W"].rpartition(":")
    walltime = (int(hours or 0) * 60 + int(minutes)) * float(os.environ.get("STANDIN_MINUTE", 60))
    job = {"name": options["-J"], "walltime": walltime, "after": after, "log": options["-o"], "cwd": os.getcwd()}
    jobs.start(number, script, job, environ)
    print(
        f"Job <{number}> is submitted to {'' if '-q' in options else 'default '}queue <{options.get('-q', 'batch')}>."
    )


def bjobs(arguments):
    options, ids = jobs.parse_options(arguments, ("-o", "-J"), ("-a", "-json"))
    if "-J" in options:
        name = options["-J"][-1]
        ids = [str(job["number"]) for job in jobs.every_job() if job["name"] == name]
        if not ids:
            return _complain(f"Job <{name}> is not found")
    fields, records = options["-o"][-1].upper().split(), []
    for number in ids:
        job = jobs.read(number)
        known = job and {field: _describe(job)[field] for field in fields}
        records.append(known or {"JOBID": number, "ERROR": f"Job <{number}> is not found"})
    print(json.dumps({"COMMAND": "bjobs", "JOBS": len(records), "RECORDS": records}))
    return 255 if any("ERROR" in record for record in records) else 0


def bkill(ids):
    code = 0
    for number in ids:
        job = jobs.read(number)
        if not job:
            code = _complain(f"Job <{number}>: No matching job found")
        elif job["state"] == "ended":
            code = _complain(f"Job <{number}>: Job has already finished")
        else:
            jobs.cancel(number)
            print(f"Job <{number}> is being terminated")
    return code


def _describe(job):
    has_failed = job.get("why") or job.get("code")
    return {
        "JOBID": str(job["number"]),
        "STAT": {"queued": "PEND", "running": "RUN", "ended": "EXIT" if has_failed else "DONE"}[job["state"]],
        "EXIT_CODE": str(job.get("code") or ""),
        "EXIT_REASON": EXIT_REASONS.get(job.get("why"), ""),
        "PEND_REASON": "Job dependency condition not satisfied;" if job["state"] == "queued" and job["after"] else "",
        "RUNTIMELIMIT": f"{job['walltime'] / 60}/127.0.2.254",
        "RUN_TIME": f"{int(time.time() - job.get('started', time.time()))} second(s)",
    }


def _complain(message):
    print(message, file=sys.stderr)
    return 255
