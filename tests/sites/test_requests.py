"""What a step's gpus, cores and memory become in a job script, and what is refused before submission."""

import json

import pytest

NODE = {"cores": 64, "gpus": 4, "memory": "480GiB"}
ONE_GPU = "{gpus: 1, cores: 8, memory: 32GiB}"


@pytest.fixture
def dry_run(project):
    def run(site, resources, step="run: 'true', ranks: all", code=0):
        project.workflow(f"steps: {{a: {{{step}, resources: {resources}}}}}")
        keys = {"extends": site} if isinstance(site, str) else site
        file = project.write("site.yaml", json.dumps(keys))
        return project.run("--dry-run", "--site", file, code=code, env={"SCRATCH": "/scratch", "PROJECT": "p"})

    return run


@pytest.mark.parametrize(
    ("site", "resources", "present", "absent"),
    [
        ("slurm", "{}", "--exclusive|--mem=0", "--gres"),
        ("slurm", ONE_GPU, "--mincpus=8|--gres=gpu:1|--mem=32768M", "--exclusive"),
        ("slurm", "{memory: 1GiB}", "--exclusive|--mem=1024M", "--mem=0"),
        ({"extends": "slurm", "node": NODE}, "{}", "--exclusive|--gres=gpu:4|--mem=0", "--mincpus"),
        ({"extends": "slurm", "node": NODE}, "{gpus: 1}", "--mincpus=16|--gres=gpu:1|--mem=122880M", "--exclusive"),
        ({"extends": "slurm", "node": NODE}, "{cores: 16}", "--mincpus=16", "--gres"),
        ({"extends": "slurm", "node": NODE, "directives": ["--gpus=8", "--mem-per-cpu=1G"]}, "{}", "--gpus=8", "--gres|--mem="),
        ({"extends": "slurm", "directives": ["--gres=gpu:a100:4", "--mem=9G"]}, ONE_GPU, "--gres=gpu:a100:1|--mem=32768M", "gpu:1|:4|9G"),
        ({"extends": "slurm", "directives": ["--gres=nvme:100"]}, "{gpus: 2}", "--gres=nvme:100|--gpus-per-node=2|--mincpus=2", "gpu:2"),
        ({"extends": "gpu-cluster", "node": NODE}, "{}", "--gres=gpu:4|--mincpus=64", "--exclusive"),
        ("frontier", "{gpus: 1}", "--exclusive|--gres=gpu:8", "--mem"),
        ("perlmutter", "{gpus: 1, pool: shared}", "--qos=shared|--gpus-per-node=1", "--exclusive"),
        ("pbs", ONE_GPU, "-l select=1:ncpus=8:ngpus=1:mem=32768mb|-l place=scatter", "excl"),
        ({"extends": "pbs", "node": NODE}, "{}", "-l select=1:ncpus=64:ngpus=4:mem=491520mb|-l place=scatter:excl", "none"),
        ({"extends": "pbs", "select": "ncpus=32:ngpus=4:model=x"}, "{gpus: 2, cores: 4}", "-l select=1:ncpus=4:ngpus=2:model=x", "excl"),
        ("aurora", "{gpus: 1}", "-l select=1", "ngpus"),
        ("lsf", ONE_GPU, '-n 8|-gpu "num=1"|-R "rusage[mem=32768MB/host]"', "-x"),
        ("summit", "{gpus: 1}", "-nnodes 1", "-gpu"),
    ],
)  # fmt: skip
def test_directives(dry_run, site, resources, present, absent):
    options = [line.partition(" ")[2] for line in dry_run(site, resources).splitlines() if line.startswith("#")]
    assert set(present.split("|")) <= set(options)
    assert not [
        option
        for option in options
        for part in absent.split("|")
        if part in option and "job-name" not in option and "hpcdl-a" not in option
    ]


def test_a_dry_run_counts_the_gpus_that_a_job_holds(dry_run):
    output = dry_run("slurm", "{gpus: 2, nodes: 3, walltime: 2h}")
    assert "6 ranks, 2h, 6 node-hours, 6 GPUs, 12 GPU-hours" in output
    assert "At most 6 node-hours and 12 GPU-hours" in output
    assert "1 rank, queue batch, 1h, 1 node-hours, 8 GPUs, 8 GPU-hours" in dry_run("frontier", "{gpus: 1}")
    assert "GPU" not in dry_run({"extends": "gpu-cluster", "node": NODE}, "{}", "run: 'true'").partition("-----")[0]


@pytest.mark.parametrize(
    ("site", "resources", "step", "message"),
    [
        ("summit", "{gpus: 8}", "run: 'true'", "gpus is 8 for each node, and a node of site has 6"),
        ("polaris", "{memory: 1TB}", "run: 'true'", "memory is 1000GB for each node, and a node of site has 512GB"),
        ("frontier", "{cores: 64}", "run: 'true'", "cores is 64 for each node, and a node of site has 56"),
        ("slurm", "{gpus: 1}", "run: 'true', gpus: 2", "a process needs 2 GPUs, and resources.gpus is 1"),
        ("slurm", "{gpus: 4, cores: 2}", "run: 'true', ranks: all", "its processes need 4 cores, and resources.cores is 2"),
        ("local", "{gpus: 99}", "run: 'true'", "gpus is 99 for each node, and this machine has"),
        ("slurm", "{memory: 32}", "run: 'true'", "write it like 800GB"),
        ({"parsl": {"provider": "GridEngineProvider"}}, "{gpus: 1}", "run: 'true'", "cannot ask Parsl's GridEngineProvider"),
        ("frontier", "{nodes: 40}", "search: {trials: 500, ranks: 2, space: {args.x: {uniform: [0, 1]}}, train: {data: d, model: 'm.py:f', inputs: x}}", "160 trials at a time"),
    ],
)  # fmt: skip
def test_what_cannot_be_granted_is_refused(project, dry_run, site, resources, step, message):
    project.write("m.py", "def f(x): ...")
    project.write("d/manifest.json", "{}")
    output = dry_run(site, resources, step, code=2)
    assert message in output
    assert "w.yaml:1: steps.a.resources" in output
