"""GPUs that a scheduler deals out: the real Slurm's stand-in GPUs, and those of the PBS and LSF stand-ins."""

import json
import re

import pytest

from tests.clusters import STANDINS

SEEN = 'echo "$HPCDL_NODE $LOCAL_RANK $CUDA_VISIBLE_DEVICES $HPCDL_GPUS" > $(self.out)/$RANK'


def seen(project, step):
    return [file.read_text().split() for file in sorted(project.out(step).iterdir())]


def site_with(project, site, **keys):
    return project.write("more.yaml", json.dumps({"extends": str(site.site), **keys}))


def test_two_runs_that_ask_for_one_gpu_share_a_node_and_see_different_ones(project, slurm_with_gpus):
    project.workflow("""
        steps:
          a:
            run: |
              echo "$(hostname) $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS $SLURM_MEM_PER_NODE $HPCDL_GPUS" >> seen
              for i in $(seq 600); do [ $(wc -l < seen) = 2 ] && exit; sleep 0.1; done; exit 1
            resources: {gpus: 1, cores: 2, memory: 1GiB}
    """)
    site = site_with(project, slurm_with_gpus, directives=["--nodelist=n2"])
    for process in [project.start("run", "w.yaml", "--site", site, "--dir", name) for name in "xy"]:
        project.finish(process)
    assert sorted(project.lines("seen")) == ["n2 0 2 1024 required", "n2 1 2 1024 required"]
    assert re.search(r"<dt>GPU-hours</dt><dd>(0\.0|&lt;)", (project.folder / "x/report.html").read_text())


def test_four_ranks_on_two_nodes_each_get_their_own_gpu(project, slurm_with_gpus):
    """The site states no GPUs, so `found` has only those that come with exclusive nodes."""
    project.write("torchrun_style.py", "import os; print(os.environ['LOCAL_RANK'])")
    project.workflow(f"""
        steps:
          found: {{run: '{SEEN}', ranks: all, resources: {{nodes: 2}}}}
          by_code: {{run: 'python torchrun_style.py; {SEEN}', ranks: all, resources: {{nodes: 2, gpus: 2}}}}
          by_key: {{run: '{SEEN}', ranks: all, gpu_binding: local_rank, launcher: mpiexec, resources: {{nodes: 2}}}}
          none: {{run: '{SEEN}', ranks: 2, gpus: 0, resources: {{nodes: 2}}}}
    """)
    project.run("--site", slurm_with_gpus.site)
    assert [row[1:] for row in seen(project, "found")] == [["0", "0", "present"], ["1", "1", "present"]] * 2
    assert [row[1:] for row in seen(project, "by_code")] == [["0", "0,1", "required"], ["1", "0,1", "required"]] * 2
    assert [row[1:] for row in seen(project, "by_key")] == [["0", "0,1", "present"], ["1", "0,1", "present"]] * 2
    assert [row[1:] for row in seen(project, "none")] == [["0"]] * 2
    assert len({row[0] for row in seen(project, "found")}) == 2
    assert "gpu_binding: local_rank, as torchrun_style.py picks" in project.cli("logs", project.dir, "by_code")
    assert "gpu_binding: own" in project.cli("logs", project.dir, "found")


def test_a_sites_cpus_per_task_does_not_multiply_with_the_ranks(project, slurm_with_gpus):
    """Slurm 22.05 reads SRUN_CPUS_PER_TASK where 23.11 and later read SLURM_CPUS_PER_TASK, so srun is wrapped."""
    project.write(
        "bin/srun",
        """
        #!/bin/bash
        [ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
        exec /usr/bin/srun "$@"
    """,
    ).chmod(0o755)
    site = site_with(
        project, slurm_with_gpus, directives=["--cpus-per-task=4"], setup=f'PATH="{project.folder}/bin:$PATH"'
    )
    project.workflow(
        "steps: {a: {run: 'echo $SLURM_CPUS_ON_NODE > $(self.out)/$RANK', ranks: 4, resources: {nodes: 2}}}"
    )
    project.run("--site", site)
    assert seen(project, "a") == [["4"]] * 4


def test_mpi_starts_under_srun_with_a_heap_as_used_as_after_loading_a_framework(project, slurm_with_gpus):
    project.write(
        "late.py",
        """
        import os
        used = [os.urandom(size) for size in range(520, 6000, 8) for _ in range(20)]
        del used[::2]
        from mpi4py import MPI
        print("world", MPI.COMM_WORLD.allreduce(1))
    """,
    )
    project.workflow("steps: {a: {run: python late.py, ranks: 2, resources: {nodes: 2, cores: 1}, show: true}}")
    assert "[1] world 2" in project.run("--site", slurm_with_gpus.site)


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", ["pbs", "lsf"])
def test_the_gpus_of_pbs_and_lsf_reach_the_ranks(project, request, scheduler):
    site = site_with(project, request.getfixturevalue(scheduler), launcher=str(STANDINS / "pals" / "mpiexec"))
    project.workflow(f"steps: {{a: {{run: '{SEEN}', ranks: all, resources: {{nodes: 2, gpus: 2, memory: 1GB}}}}}}")
    project.run("--site", site)
    assert [row[1:] for row in seen(project, "a")] == [["0", "0", "required"], ["1", "1", "required"]] * 2


def test_on_one_machine_a_step_sees_only_the_gpus_that_it_asked_for(project):
    project.workflow("steps: {a: {run: 'echo $CUDA_VISIBLE_DEVICES > $(self.out)/0', resources: {gpus: 2}}}")
    project.run(env={"CUDA_VISIBLE_DEVICES": "5,6,7"})
    assert seen(project, "a") == [["5,6"]]
