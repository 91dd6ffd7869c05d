"""Providers against recorded answers, and against commands that fail, hang or lag."""

import os
import re
import shlex
import time
from pathlib import Path

import pytest

from hpcdl.cluster.providers.base import JobRequest, JobStatus, QueueFull, Refused, Unanswered
from hpcdl.cluster.providers.lsf import parse_seconds_left
from hpcdl.cluster.providers.table import provider_for
from tests.clusters import wait_until
from tests.support import has_ended

TRANSCRIPTS = Path(__file__).resolve().parents[3] / "shared" / "reference" / "pbs-transcripts"
COMMANDS = {
    "slurm": ("sbatch", "squeue", "scancel"),
    "pbs": ("qsub", "qstat", "qselect", "qdel"),
    "lsf": ("bsub", "bjobs", "bkill"),
}


@pytest.fixture
def provider(site_from, tmp_path):
    return lambda name, keys="": provider_for(site_from(f"extends: {name}\n{keys}"), tmp_path)


@pytest.fixture
def job(tmp_path):
    return JobRequest("fit-1", ["true"], tmp_path, 1, 1, 60)


def answer(out="", err="", code=0):
    return f"printf %s {shlex.quote(out)}; printf %s {shlex.quote(err)} >&2; exit {code}"


@pytest.fixture
def replay(fake):
    """Makes the command of a transcript answer as recorded, and returns the job ids that it was given."""
    if not TRANSCRIPTS.is_dir():
        pytest.skip("the recorded answers of OpenPBS are not at ../shared/reference/pbs-transcripts")

    def install(name):
        text = (TRANSCRIPTS / f"{name}.txt").read_text()
        command, out, err, code = re.split(r"^--- .*\n", text, flags=re.MULTILINE)
        fake(command.split()[1], answer(out, err, int(code)))
        return re.findall(r"\d+\.pbs1", command)

    return install


@pytest.mark.parametrize(
    ("transcript", "expected"),
    [
        ("x-queued", [("queued", None)]),
        ("x-held", [("queued", None)]),
        ("x-depend-waiting", [("queued", None)]),
        ("x-running", [("running", None)]),
        ("x-finished-ok", [("ended", None)]),
        ("x-finished-exit-1", [("ended", "error")]),
        ("x-walltime", [("ended", "walltime")]),
        ("x-deleted-running", [("ended", "cancelled")]),
        ("x-deleted-queued", [("ended", "cancelled")]),
        ("x-depend-unknown", [("ended", "error")]),
        ("x-unknown", [("unknown", None)]),
        ("mixed", [("running", None), ("unknown", None), ("unknown", None)]),
        ("finished-ok", [("unknown", None)]),
    ],
)
def test_pbs_states_as_recorded(provider, replay, transcript, expected):
    jobs = replay(f"qstat-{transcript}")
    statuses = provider("pbs").status(jobs)
    assert [(statuses[job].state, statuses[job].reason) for job in jobs] == expected


def test_pbs_is_asked_again_about_a_job_that_it_left_out(provider, replay, fake, tmp_path):
    [finished] = replay("qstat-x-finished-ok")
    alone = (tmp_path / "fakes" / "qstat").read_text()
    jobs = replay("qstat-x-mixed")
    together = (tmp_path / "fakes" / "qstat").read_text()
    fake("qstat", f'if [ "${{*: -1}}" = {finished} ]; then\n{alone}\nfi\n{together}')
    assert [status.state for status in provider("pbs").status(jobs).values()] == ["running", "ended", "unknown"]


def test_pbs_commands_as_recorded(provider, replay, job, tmp_path, monkeypatch):
    pbs = provider("pbs")
    replay("qsub-ok")
    assert pbs.submit(job) == "0.pbs1"
    for kind, words in {
        "name": "illegal -N",
        "queue": "Unknown queue",
        "resource": "bogus",
        "walltime": "limits",
    }.items():
        replay(f"qsub-refused-{kind}")
        with pytest.raises(Refused, match=words):
            pbs.submit(job)
    for transcript, found in {"qselect-x-name-finished": ["2.pbs1"], "qselect-name-none": []}.items():
        replay(transcript)
        assert pbs.find("ok") == found
    for transcript in ("qdel-running", "qdel-finished", "qdel-unknown"):
        pbs.cancel(replay(transcript))
    [waiting] = pbs.status(replay("qstat-x-queued")).values()
    assert "Can Never Run" in waiting.detail

    (tmp_path / "nodes").write_text("pbs1\n" * 4)
    monkeypatch.setenv("PBS_JOBID", *replay("qstat-running"))
    monkeypatch.setenv("PBS_NODEFILE", str(tmp_path / "nodes"))
    allocation = pbs.allocation()
    assert (allocation.nodes, time.ctime(allocation.ends)) == (("pbs1",), "Fri Dec 25 08:40:13 2026")


def test_pbs_without_history_and_with_bad_escapes(provider, fake):
    listing = r'{"Jobs": {"7.pbs.example": {"job_state": "R", "Variable_List": {"PS1": "\u@\h \\ \""}}}}'
    refusal = answer(err="qstat: PBS is not configured to maintain job history")
    fake("qstat", f'if [ "$1" = -x ]; then {refusal}; fi; {answer(listing)}')
    assert provider("pbs").status(["7.pbs"])["7.pbs"].state == "running"


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.parametrize(
    "behaviour", [answer(err="cannot connect to server", code=1), answer(code=1), "kill -9 $$", "exec sleep 60"]
)
def test_a_command_that_fails_or_hangs_gives_no_verdict(provider, fake, job, name, behaviour):
    for command in COMMANDS[name]:
        fake(command, behaviour)
    scheduler = provider(name, "command_timeout: 0.1s" if "sleep" in behaviour else "")
    for method, argument in [("submit", job), ("status", ["1"]), ("find", "fit-1"), ("cancel", ["1"])]:
        with pytest.raises(Unanswered):
            getattr(scheduler, method)(argument)


@pytest.mark.parametrize("name", COMMANDS)
def test_nonsense_is_not_taken_for_a_missing_job(provider, fake, job, name):
    for command in COMMANDS[name]:
        fake(command, answer("maintenance until noon\n"))
    with pytest.raises(Unanswered, match="maintenance"):
        provider(name).status(["1"])
    with pytest.raises(Unanswered, match="maintenance"):
        provider(name).submit(job)


def test_a_hung_command_is_killed_with_its_children(provider, fake, job, tmp_path):
    fake("sbatch", "sleep 60 & echo $! > child; wait")
    with pytest.raises(Unanswered, match="did not answer within 1s"):
        provider("slurm", "command_timeout: 1s").submit(job)
    child = int((tmp_path / "child").read_text())
    wait_until(lambda: has_ended(child), "the child")


def test_refusals_are_told_from_timeouts(provider, fake, job, monkeypatch):
    failed = "sbatch: error: Batch job submission failed: "
    for message, kind in [
        (failed + "Socket timed out on send/recv operation", Unanswered),
        (failed + "Invalid account or account/partition combination specified", Refused),
        ("sbatch: error: QOSMaxSubmitJobPerUserLimit\n" + failed + "Job violates accounting/QOS policy", QueueFull),
    ]:
        fake("sbatch", answer(err=message, code=1))
        with pytest.raises(kind, match=message.split()[-2]):
            provider("slurm").submit(job)
    monkeypatch.setenv("PATH", os.devnull)
    with pytest.raises(Refused, match="cannot run sbatch"):
        provider("slurm").submit(job)


def test_a_jobs_variables_do_not_reach_the_next_job(provider, fake, job, tmp_path, monkeypatch):
    dropped = ["SLURM_JOB_ID", "SLURM_CPU_BIND", "SLURM_MEM_PER_CPU", "SLURM_ARRAY_JOB_ID", "SBATCH_QOS", "PMI_FD"]
    for name in [*dropped, "CUDA_VISIBLE_DEVICES", "SLURM_CONF", "MINE"]:
        monkeypatch.setenv(name, "1")
    fake("sbatch", "env > seen; echo '12;other'")
    assert provider("slurm").submit(job) == "12"
    seen = {line.partition("=")[0] for line in (tmp_path / "seen").read_text().splitlines()}
    assert seen >= {"SLURM_CONF", "MINE"}
    assert seen.isdisjoint([*dropped, "CUDA_VISIBLE_DEVICES"])


def test_slurm_asks_accounting_only_how_forgotten_jobs_ended(provider, fake):
    fake("squeue", answer("1|PENDING|n/a||PartitionNodeLimit\n2|RUNNING|n1|n[2-4]|None\n3|COMPLETING|n1|n2|None\n"))
    fake("sacct", answer("4|RESIZING\n4|NODE_FAIL\n5|CANCELLED by 0\n6|RUNNING\n7|OUT_OF_MEMORY\n"))
    statuses = provider("slurm").status(list("12345678"))
    assert statuses["1"] == JobStatus("queued", None, "PENDING (PartitionNodeLimit)")
    assert [(statuses[job].state, statuses[job].reason) for job in "2345678"] == [
        ("running", "node_failure"),
        ("running", None),
        ("ended", "node_failure"),
        ("ended", "cancelled"),
        ("unknown", None),
        ("ended", "oom"),
        ("unknown", None),
    ]


@pytest.mark.parametrize(
    ("state", "why", "expected"),
    [
        ("PSUSP", "", ("queued", None)),
        ("SSUSP", "", ("running", None)),
        ("UNKWN", "", ("running", None)),
        ("EXIT", "", ("ended", "error")),
        ("EXIT", "TERM_PREEMPT: job killed after preemption", ("ended", "preempted")),
        ("EXIT", "job killed after reaching LSF memory usage limit", ("ended", "oom")),
        ("EXIT", "job killed after reaching LSF run time limit", ("ended", "walltime")),
    ],
)
def test_lsf_states(provider, fake, state, why, expected):
    fake("bjobs", answer(f'{{"RECORDS": [{{"JOBID": "3", "STAT": "{state}", "EXIT_REASON": "{why}"}}]}}'))
    status = provider("lsf").status(["3"])["3"]
    assert (status.state, status.reason) == expected


@pytest.mark.parametrize(("name", "reply"), [("slurm", "12"), ("pbs", "12.pbs1")])
def test_a_number_in_a_banner_is_not_taken_for_the_job(provider, job, fake, name, reply):
    fake(COMMANDS[name][0], answer(f"Hours left:\n4000\n{reply}\n"))
    assert provider(name).submit(job) == reply
    fake(COMMANDS[name][0], answer("Hours left:\n4000\n", "error: invalid account", 1))
    with pytest.raises(Refused, match="invalid account"):
        provider(name).submit(job)


@pytest.mark.parametrize("limit", ["queue prod's per-group limit", "complex's per-group limit", "group a's limit"])
def test_a_full_queue_of_pbs_is_waited_for(provider, job, fake, limit):
    fake("qsub", answer(err=f"qsub: would exceed {limit}", code=38))
    with pytest.raises(QueueFull):
        provider("pbs").submit(job)


def test_an_exclusive_pbs_job_asks_for_a_whole_node_unless_the_queue_refuses_that(provider, job, fake, replay):
    replay("pbsnodes")
    fake("qsub", answer("1.pbs1"))
    provider("pbs").submit(job)
    assert "#PBS -l select=1:ncpus=8:mem=24102mb\n" in (job.folder / "job.sh").read_text()
    fake("qsub", "! grep -q mem= job.sh && echo 2.pbs1 || { echo qsub: Job violates queue limits >&2; exit 188; }")
    assert provider("pbs").submit(job) == "2.pbs1"


@pytest.mark.parametrize(("limit", "used"), [("10.0/host", "65 second(s)"), ("00:10:00", "00:01:05"), ("0:10", "65")])
def test_lsf_writes_times_in_several_ways(limit, used):
    assert parse_seconds_left({"RUNTIMELIMIT": limit, "RUN_TIME": used}) == 535


def test_a_slurm_job_has_the_gpus_of_its_poorest_node(provider, fake, monkeypatch):
    for name, value in {"SLURM_JOB_ID": "5", "SLURM_GPUS_ON_NODE": "4", "SLURM_JOB_NUM_NODES": "3"}.items():
        monkeypatch.setenv(name, value)
    rich = "   JOB_GRES=gpu:10\n     Nodes=a[1-2] CPU_IDs=0-63 Mem=0 GRES=gpu:a100:4(IDX:0-3),nvme:9\n"
    for poor, gpus in (("", 4), ("GRES=gpu:2080ti:2(IDX:0,1)", 2), ("GRES=", 0)):
        fake("scontrol", answer(rich + f"     Nodes=b CPU_IDs=0-7 Mem=0 {poor}\n" * bool(poor)))
        assert provider("slurm").granted().gpus == gpus
