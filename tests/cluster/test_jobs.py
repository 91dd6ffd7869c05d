"""Real jobs: on Slurm, and on the stand-ins for PBS and LSF."""

import json
import os
import shutil
import socket
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from hpcdl.cluster.providers.base import JobRequest, Refused, Unanswered
from hpcdl.cluster.providers.table import provider_for
from hpcdl.spec.site_files import load_site
from tests.clusters import wait_until

pytestmark = pytest.mark.slow

SCHEDULERS = ["slurm", "pbs", "lsf"]
IN_JOB = str(Path(__file__).with_name("in_job.py"))


def provider_of(cluster, folder, **changes):
    return provider_for(load_site(str(cluster.site)).model_copy(update=changes), folder / "records")


def unique(name):
    return f"{name}-{os.urandom(4).hex()}"


def reaches(provider, job, state):
    wait_until(lambda: provider.status([job])[job].state == state, f"job {job} to be {state}")
    return provider.status([job])[job]


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_job_starts_ranks_where_it_wants_and_queues_its_successor(request, name, odd_folder):
    cluster = request.getfixturevalue(name)
    provider = provider_of(cluster, odd_folder)
    command = ["python", IN_JOB, str(cluster.site), str(odd_folder)]
    job = provider.submit(JobRequest(unique("tour"), command, odd_folder, 4, 1, 240))
    assert reaches(provider, job, "ended").reason == "error"
    assert (odd_folder / "seen.json").exists(), (odd_folder / "job.log").read_text()

    seen = json.loads((odd_folder / "seen.json").read_text())
    assert seen["job"] == job
    assert 0 < seen["left"] <= 240
    for world in seen["worlds"]:
        hosts = world["asked"]
        neighbours = [hosts.count(host) if name == "slurm" else len(hosts) for host in hosts]
        assert world["code"] == 0
        assert world["ranks"] == [[rank, host, neighbours[rank]] for rank, host in enumerate(hosts)]
    assert seen["side_by_side"] == [0, 0]
    if name == "slurm":
        assert seen["groups"] == [["n1", "n3"], ["n2", "n4"]]
    # srun gives the highest code, that of the rank which it ended. The agents report the first one.
    assert seen["failure"] in ((137, 143) if name == "slurm" else (3,))

    assert seen["next_state"] == "queued"
    assert reaches(provider, seen["next"], "ended").reason is None
    assert json.loads((odd_folder / "next" / "job.log").read_text()) == seen


@pytest.mark.parametrize("name", [*SCHEDULERS, "slurm_with_accounting"])
def test_another_process_finds_follows_and_cancels_a_job(request, name, tmp_path):
    cluster = request.getfixturevalue(name)
    sleeper = JobRequest(unique("sleep"), ["sleep", "600"], tmp_path, 1, 1, 600)
    job = provider_of(cluster, tmp_path).submit(sleeper)
    stranger = job.replace(job.partition(".")[0], "99999")

    provider = provider_of(cluster, tmp_path)
    assert provider.allocation() is None
    assert provider.find(sleeper.name) == [job]
    assert provider.find(sleeper.name[:-1]) == []
    reaches(provider, job, "running")
    assert cluster.live_jobs() == [job]
    assert provider.status([stranger])[stranger].state == "unknown"
    assert [status.state for status in provider.status([job, stranger]).values()] == ["running", "unknown"]
    provider.cancel([job, stranger])
    assert reaches(provider, job, "ended").reason == "cancelled"
    provider.cancel([job])
    assert provider.find(sleeper.name) == [job]
    with pytest.raises(Refused, match=r"(?i)queue|partition"):
        provider.submit(replace(sleeper, queue="nope"))
    assert cluster.live_jobs() == []


def test_accounting_tells_how_a_job_ended_after_the_queue_forgot(slurm_with_accounting, fake, tmp_path):
    provider = provider_of(slurm_with_accounting, tmp_path)
    failing = JobRequest(unique("fail"), ["false"], tmp_path, 1, 1, 60)
    job = provider.submit(failing)
    fake("squeue", "exit 0")
    assert reaches(provider, job, "ended").reason == "error"
    assert wait_until(lambda: provider.find(failing.name), "accounting to list the name", 30) == [job]


def test_a_job_whose_sbatch_timed_out_is_found_by_name(slurm, fake, tmp_path):
    fake(
        "sbatch",
        f'{shutil.which("sbatch")} "$@" >/dev/null; echo "Socket timed out on send/recv operation" >&2; exit 1',
    )
    provider = provider_of(slurm, tmp_path)
    sleeper = JobRequest(unique("sleep"), ["sleep", "600"], tmp_path, 1, 1, 600)
    with pytest.raises(Unanswered):
        provider.submit(sleeper)
    assert provider.find(sleeper.name) == slurm.live_jobs() != []


@pytest.mark.parametrize(("name", "launcher"), [("pbs", "mpiexec"), ("lsf", "jsrun"), ("lsf", "mpiexec")])
def test_walltime(request, name, launcher, tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_MINUTE", "0.5")
    provider = provider_of(request.getfixturevalue(name), tmp_path, launcher=launcher)
    job = provider.submit(JobRequest("overtime", ["sleep", "600"], tmp_path, 2, 1, 1))
    assert reaches(provider, job, "ended").reason == "walltime"


def test_through_parsls_slurm_provider(slurm, odd_folder, tmp_path):
    site = tmp_path / "parsl.yaml"
    site.write_text(f"extends: {slurm.site}\nparsl: {{provider: SlurmProvider, partition: debug}}")
    provider = provider_for(load_site(str(site)), odd_folder / "records")
    tour = JobRequest(unique("tour"), ["python", IN_JOB, str(site), str(odd_folder)], odd_folder, 4, 1, 230)
    with pytest.raises(Refused, match="invalid partition"):
        provider_of(slurm, odd_folder, parsl={"provider": "SlurmProvider", "partition": "nope"}).submit(tour)
    job = provider.submit(tour)
    assert provider.find(tour.name) == [job]
    assert reaches(provider, job, "ended").reason == "error"
    seen = json.loads((odd_folder / "seen.json").read_text())
    assert seen["job"] == job
    assert [[host for _, host, _ in world["ranks"]] for world in seen["worlds"]] == [w["asked"] for w in seen["worlds"]]


def test_through_a_parsl_provider_of_an_unknown_scheduler(site_from, odd_folder):
    provider = provider_for(site_from("parsl: {provider: LocalProvider}"), odd_folder / "records")
    assert not (provider.chains or provider.attaches)
    assert provider.allocation().nodes == (socket.gethostname(),)
    failing = JobRequest("fail", [sys.executable, "-c", "print('ran'); exit(3)"], odd_folder, 1, 1, 60)
    job = provider.submit(failing)
    assert provider.find("fail") == [job]
    assert reaches(provider, job, "ended").reason == "error"
    assert (odd_folder / "job.log").read_text() == "ran\n"

    job = provider.submit(replace(failing, command=["sleep", "60"]))
    reaches(provider, job, "running")
    provider.cancel([job, "unheard-of"])
    assert reaches(provider, job, "ended").reason == "cancelled"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("provider: GridEngineProvder", "did you mean 'GridEngineProvider'"),
        ("provider: GridEngineProvider, queu: long", "did you mean 'queue'"),
        ("provider: GridEngineProvider, walltime: 1h", "hpcdl sets it"),
    ],
)
def test_mistakes_in_parsls_arguments(site_from, tmp_path, keys, message):
    with pytest.raises(Refused, match=message):
        provider_for(site_from(f"parsl: {{{keys}}}"), tmp_path).submit(JobRequest("a", ["true"], tmp_path, 1, 1, 60))
