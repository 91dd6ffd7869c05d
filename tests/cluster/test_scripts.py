"""Queues, job scripts and storage, against what the centres' guides say."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from hpcdl.cluster.providers.base import JobRequest, Refused, Staging
from hpcdl.cluster.providers.table import provider_for
from hpcdl.cluster.queues import Fit, fit_job
from hpcdl.cluster.script import script_body
from hpcdl.cluster.tiers import choose_tier, filled_by_scheduler, staged_path
from hpcdl.errors import HpcdlError
from hpcdl.spec.site_files import load_site

HOUR, GIB = 3600, 2**30


def shipped(name):
    return load_site(name, placeholders=True)


def script_lines(site, nodes, walltime, size=GIB, source="/scratch/run/data"):
    fit, tier = fit_job(site, nodes, walltime, None), choose_tier(site, "auto")
    staging = tier and Staging(tier, Path(source), size)
    request = JobRequest("fit-1", ["supervise"], Path("/runs/a"), nodes, 1, fit.walltime, fit.queue, staging)
    return provider_for(site, Path("/runs/records")).script(request).splitlines()


@pytest.mark.parametrize(
    ("site", "nodes", "walltime", "queue", "expected"),
    [
        ("local", 9000, None, "debug", Fit(None, None)),
        ("local", 1, 2.5, None, Fit(None, 2.5)),
        ("slurm", 4, 30, None, Fit(None, 60)),
        ("slurm", 4, None, "any", Fit("any", HOUR)),
        ("pbs", 4, 90, None, Fit(None, 90)),
        ("cori", 64, None, "debug", Fit("debug", 1800, False, 5)),
        ("summit", 46, 6 * HOUR, None, Fit("batch", 6 * HOUR, True, 100)),
        ("summit", 45, 6 * HOUR, None, Fit("killable", 6 * HOUR, True, 100)),
        ("polaris", 2, 60, None, Fit("capacity", 300, True, 2)),
        ("aurora", 100, None, None, Fit("debug-scaling", HOUR, False, 1)),
    ],
)
def test_a_job_gets_the_first_queue_that_fits(site, nodes, walltime, queue, expected):
    assert fit_job(shipped(site), nodes, walltime, queue) == expected


@pytest.mark.parametrize(
    ("site", "asked", "message"),
    [
        ("summit", (5000, HOUR, None), "5,000 nodes .*922 to 4,608"),
        ("frontier", (100, 7 * HOUR, None), r"at most 6h \(queue batch\), not 7h"),
        ("polaris", (2, HOUR, "prod"), "prod takes 10 to 24"),
        ("cori", (1, HOUR, "regulr"), "did you mean 'regular'"),
        ("slurm", (1, HOUR, "a --uid=0"), "one word"),
    ],
)
def test_a_refusal_names_the_limit(site, asked, message):
    with pytest.raises(Refused, match=message):
        fit_job(shipped(site), *asked)


@pytest.mark.parametrize(
    ("site", "nodes", "prefix", "options"),
    [
        ("cori", 9000, "#SBATCH", "--nodes=9000|--time=02:00:00|--qos=regular|--constraint=knl|--no-requeue|--no-kill"),
        ("cori", 9000, "#SBATCH", "--signal=B:USR1@120|--exclusive"),
        ("summit", 4560, "#BSUB", "-nnodes 4560|-W 2:00|-P <PROJECT>|-q batch|-alloc_flags NVME|-rn|-J fit-1"),
        ("frontier", 9000, "#SBATCH", "--account=<PROJECT>|--partition=batch|--constraint=nvme"),
        ("perlmutter", 64, "#SBATCH", "--qos=regular|--constraint=gpu|--gpus-per-node=4"),
        ("polaris", 64, "#PBS", "-l select=64|-l walltime=02:00:00|-l place=scatter|-l filesystems=home:eagle|-q prod"),
        ("aurora", 512, "#PBS", "-A <PROJECT>|-l filesystems=flare:home|-r n"),
        ("pbs", 4, "#PBS", "-l select=4:ncpus=1|-l place=scatter:excl"),
        ("lsf", 4, "#BSUB", '-n 4|-R "span[ptile=1]"'),
    ],
)
def test_directives(site, nodes, prefix, options):
    lines = script_lines(shipped(site), nodes, 2 * HOUR)
    header = lines[: next(number for number, line in enumerate(lines) if not line.startswith("#"))]
    assert {f"{prefix} {option}" for option in options.split("|")} <= set(header)
    assert lines[0] == ("#!/bin/bash -l" if site in ("polaris", "aurora", "frontier", "perlmutter") else "#!/bin/bash")
    assert lines[-1] == "exec supervise"


def test_a_queue_may_be_a_partition_a_qos_or_both(site_from):
    for entry, expected in [
        ("", ["--partition=a"]),
        ("qos: true", ["--qos=a"]),
        ("qos: b", ["--partition=a", "--qos=b"]),
    ]:
        lines = script_lines(site_from(f"extends: slurm\nqueues: [{{name: a, {entry}}}]"), 1, HOUR)
        assert [line.split()[1] for line in lines if "--partition" in line or "--qos" in line] == expected


def test_datawarp_is_sized_from_the_data_and_stands_before_the_first_command():
    site = shipped("cori")
    lines = script_lines(site, 9000, HOUR, size=1000 * GIB + 1, source="/scratch/100%/data")
    first = next(number for number, line in enumerate(lines) if not line.startswith(("#!", "#SBATCH")))
    assert lines[first : first + 2] == [
        "#DW jobdw capacity=1101GiB access_mode=striped type=scratch",
        "#DW stage_in source=/scratch/100%%/data destination=$DW_JOB_STRIPED/data type=directory",
    ]
    assert filled_by_scheduler(site.storage["datawarp"])
    assert staged_path(site, "datawarp", "fit-1", {"DW_JOB_STRIPED": "/dws/7/"}) == Path("/dws/7/data")
    assert "capacity=<size not yet known>" in "".join(script_lines(site, 1, HOUR, size=None))
    with pytest.raises(HpcdlError, match="no DataWarp space"):
        staged_path(site, "datawarp", "fit-1", {"DW_JOB_STRIPED": ""})
    with pytest.raises(Refused, match="holds at most"):
        script_lines(site, 1, HOUR, size=60 * 10**12)
    with pytest.raises(Refused, match="no spaces"):
        script_lines(site, 1, HOUR, source="/scratch/a type=file")


def test_a_job_finds_what_the_directives_put_in_a_persistent_reservation(site_from, tmp_path):
    site = site_from("extends: slurm\nstorage: {bb: {kind: datawarp, persistent: P, capacity: 1TiB, stage_out: /out}}")
    request = JobRequest("fit-1", ["env"], tmp_path, 1, 1, 60, staging=Staging("bb", Path("/data"), GIB))
    script = provider_for(site, tmp_path).script(request)
    create, mount, stage_in, stage_out = (line for line in script.splitlines() if line.startswith(("#DW", "#BB")))
    assert create == "#BB create_persistent name=P capacity=1024GiB access=striped type=scratch"
    assert mount == "#DW persistentdw name=P"
    assert stage_out == "#DW stage_out source=$DW_PERSISTENT_STRIPED_P/out-fit-1 destination=/out/fit-1 type=directory"
    subprocess.run(["bash", "-c", script], env={"PATH": os.defpath, "DW_PERSISTENT_STRIPED_P": tmp_path}, check=True)
    environ = dict(line.split("=", 1) for line in (tmp_path / "job.log").read_text().splitlines())
    found = staged_path(site, "bb", "fit-1", environ).relative_to(tmp_path)
    assert f" destination=$DW_PERSISTENT_STRIPED_P/{found} " in stage_in
    assert Path(environ["HPCDL_STAGE_OUT"]).is_dir()


def test_tiers():
    site = shipped("summit")
    assert [choose_tier(site, stage) for stage in ("auto", "none", "nvme")] == ["nvme", None, "nvme"]
    assert choose_tier(shipped("slurm"), "auto") is None
    assert staged_path(site, "nvme", "fit-1", {"USER": "ada"}) == Path("/mnt/bb/ada/hpcdl-fit-1")
    with pytest.raises(Refused, match="did you mean 'nvme'"):
        choose_tier(site, "nvm")
    with pytest.raises(HpcdlError, match="USER is not set"):
        staged_path(site, "nvme", "fit-1", {})


@pytest.mark.parametrize("name", ["slurm", "pbs", "lsf"])
def test_no_value_adds_a_line_to_a_script(name, tmp_path):
    folder = tmp_path / "a\n#BSUB -q other\ntouch made\n'"
    folder.mkdir()
    word = "x\n#PBS -q other\n$(touch made)\r"
    request = JobRequest("fit-1", ["printf", "%s", word], folder, 1, 1, 60)
    provider = provider_for(shipped(name), tmp_path)
    script = provider.script(request)
    plain = provider.script(replace(request, command=["true"], folder=tmp_path))
    assert len(script.splitlines()) == len(plain.splitlines())
    subprocess.run(["bash", "-c", script], cwd=tmp_path, check=True)
    assert (folder / "job.log").read_bytes() == word.encode()
    assert not (tmp_path / "made").exists()
    for field in ("name", "queue", "after"):
        with pytest.raises(Refused, match="one word"):
            provider.script(replace(request, **{field: "1 -q other"}))


def test_a_failing_setup_stops_the_job(site_from, tmp_path):
    request = JobRequest("fit-1", ["echo", "started"], tmp_path, 1, 1, 60)
    result = subprocess.run(["bash", "-c", script_body(site_from("setup: no-such-module"), request)])
    assert result.returncode == 127
    assert (tmp_path / "job.log").read_text().endswith("no-such-module: command not found\n")


def test_with_system_mpi_a_job_finds_our_python_but_the_sites_mpiexec(site_from, fake, odd_folder):
    fake("mpiexec", "echo of the site")
    request = JobRequest("fit-1", ["bash", "-c", "mpiexec; type -P python"], odd_folder, 1, 1, 60)
    subprocess.run(["bash", "-c", script_body(site_from("mpi: system"), request)], check=True)
    assert (odd_folder / "job.log").read_text() == f"of the site\n{Path(sys.executable).parent / 'python'}\n"


@pytest.mark.parametrize(
    ("name", "module", "variable"),
    [
        ("perlmutter", "pytorch", ""),
        ("frontier", "rocm/", "MPICH_OFI_NIC_POLICY=BLOCK"),
        ("polaris", "conda", "TMPDIR=/tmp"),
        ("aurora", "frameworks", "TMPDIR=/tmp"),
    ],
)
def test_a_centres_modules_are_loaded_and_hpcdls_python_stays_first(name, module, variable, fake, odd_folder):
    theirs = fake("python", "").parent
    stand_ins = f'module() {{ echo "module $*"; PATH={theirs}:$PATH; }}; conda() {{ :; }}\n'
    request = JobRequest("fit-1", ["bash", "-c", "type -P python; env"], odd_folder, 1, 1, 60)
    subprocess.run(["bash", "-c", stand_ins + script_body(shipped(name), request)], check=True)
    lines = (odd_folder / "job.log").read_text().splitlines()
    assert any(line.startswith("module load") and module in line for line in lines)
    assert str(Path(sys.executable).parent / "python") in lines
    assert not variable or variable in lines
