import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hpcdl.cluster.launchers import Launch, launch_command, srun
from hpcdl.cluster.mpi import bundled_mpiexec, mpi_environment
from hpcdl.errors import HpcdlError
from hpcdl.spec.site_files import load_site

HOSTS = ("n3", "n3", "n1", "n1")


def start(folder, command, **options):
    launch = launch_command(load_site("local"), Launch(HOSTS, command, folder, **options))
    return subprocess.run(launch.argv, env=os.environ | launch.env, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("launcher", [None, "srun"])
def test_local_ranks_form_one_world_even_in_a_slurm_allocation(odd_folder, monkeypatch, launcher):
    for name, value in {
        "JOBID": "5",
        "JOB_ID": "5",
        "NODELIST": "n[1-2]",
        "NNODES": "2",
        "TASKS_PER_NODE": "1",
    }.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    program = "from mpi4py.MPI import COMM_WORLD as world; n = world.allreduce(1); world.rank or print(n)"
    assert start(odd_folder, [sys.executable, "-c", program], launcher=launcher).stdout == "4\n"


@pytest.mark.parametrize(("failure", "code"), [("exit 3", 3), ("kill -9 $$", 137)])
def test_one_failing_rank_ends_the_launch_with_its_code(tmp_path, failure, code):
    result = start(tmp_path, ["sh", "-c", f'[ "$PMI_RANK" != 2 ] || {{ echo last words; {failure}; }}; sleep 600'])
    assert result.returncode == code
    assert "last words" in result.stdout


def test_helpers_fail_alone(tmp_path):
    result = start(tmp_path, ["sh", "-c", '[ "$PMI_RANK" != 2 ] || exit 3; sleep 0.5; echo done'], mpi=False)
    assert (result.returncode, result.stdout.count("done")) == (3, 3)


@pytest.mark.parametrize(
    ("version", "options", "host_file"),
    [
        ("HYDRA build details:", "-n 4 -f", "n3:2 n1:2"),
        ("mpiexec (OpenRTE) 4.1.4", "--map-by seq", "n3 n3 n1 n1"),
        ("mpiexec (Open MPI) 5.0.3", "--map-by seq", "n3 n3 n1 n1"),
        ("mpiexec version 1.2.12 revision 67a0", "-n 4 --ppn 2 --hostfile", "n3 n1"),
    ],
)
def test_with_system_mpi_the_sites_mpiexec_is_used_in_its_dialect(
    site_from, fake, tmp_path, version, options, host_file
):
    own = fake("mpiexec", f"echo '{version}'")
    site = site_from("extends: pbs\nmpi: system\nlauncher_args: [--site-option]")
    path = f"{bundled_mpiexec().parent}:{own.parent}"
    argv = launch_command(site, Launch(HOSTS, ["rank", "a b"], tmp_path, path=path)).argv
    assert (argv[0], argv[-2:]) == (str(own), ["rank", "a b"])
    assert options in " ".join(argv)
    assert "--site-option" in argv
    assert (tmp_path / "hosts").read_text().split() == host_file.split()


def test_a_steps_own_launcher_does_not_get_the_sites_arguments(site_from, fake, tmp_path):
    own = fake("mpirun", "echo 'mpirun (Open MPI) 4.1.4'")
    site = site_from("extends: slurm\nlauncher_args: [--gpu-bind=none]")
    argv = launch_command(site, Launch(HOSTS, ["rank"], tmp_path, launcher="mpirun")).argv
    assert argv[0] == str(own)
    assert "--gpu-bind=none" not in argv
    with pytest.raises(HpcdlError, match="launcher of the step, jsrun, is not in this job"):
        launch_command(site, Launch(HOSTS, ["rank"], tmp_path, launcher="jsrun", path=str(own.parent)))


def test_with_system_mpi_mpi4py_loads_the_sites_library(site_from, tmp_path):
    wheel = Path(sys.prefix, "lib")
    shutil.copy(wheel / "libmpi.so.12", tmp_path)
    (tmp_path / "mpich").symlink_to(wheel / "mpich")
    program = (
        "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; print(open('/proc/self/maps').read())"
    )

    def loaded(site):
        environ = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
        maps = subprocess.check_output([sys.executable, "-c", program], env=environ | mpi_environment(site, environ))
        return {Path(word).parent for word in maps.decode().split() if "/libmpi.so" in word}

    assert loaded(site_from("mpi: bundled")) == {wheel.resolve()}
    assert loaded(site_from("mpi: system")) == {tmp_path.resolve()}


def test_crays_library_is_found_under_mpichs_name(site_from, tmp_path):
    (tmp_path / "lib-abi-mpich").mkdir()
    (tmp_path / "lib-abi-mpich/libmpi.so.12").touch()
    found = mpi_environment(site_from("mpi: system"), {"CRAY_MPICH_DIR": str(tmp_path)})["MPI4PY_LIBMPI"]
    assert found.startswith(f"{tmp_path}/lib-abi-mpich/libmpi.so.12:")


def test_hydras_remote_shell_takes_slurms_extra_option_before_the_host(site_from, fake, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n1,n3")
    older = fake("mpiexec", "echo HYDRA")
    fake("srun", f'echo "$@" >> {tmp_path}/calls; exit 1')
    launch = launch_command(site_from("extends: slurm"), Launch(HOSTS, ["true"], tmp_path, launcher=str(older)))
    remote_shell = launch.argv[launch.argv.index("-launcher-exec") + 1]
    subprocess.run([remote_shell, "--external-launcher", "n3", '"/bin/proxy"', "--id", "0"], timeout=30)
    expected = "--external-launcher --nodes=1 --ntasks=1 --nodelist=n3 --input=none /bin/proxy --id 0\n"
    assert (tmp_path / "calls").read_text() == expected


def test_on_slingshot_a_step_reserves_only_its_own_share_of_the_card(site_from, fake, tmp_path, monkeypatch):
    fake("srun", "")
    monkeypatch.setenv("SLURM_JOB_ID", "5")
    monkeypatch.setenv("SLURM_NETWORK", "disable_rdzv_get")
    site, launch = site_from("extends: slurm\nmpi: system"), Launch(HOSTS, ["true"], tmp_path, cores=14)
    assert "SLURM_NETWORK" not in launch_command(site, launch).env
    monkeypatch.setattr(srun, "_SLINGSHOT", str(tmp_path))
    assert launch_command(site, launch).env["SLURM_NETWORK"] == "disable_rdzv_get,depth=14"
