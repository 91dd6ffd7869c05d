# From docs.nersc.gov and its users' job scripts. Not run for real. Install hpcdl beside `module load pytorch`.
# Unconfirmed: the value of NERSC_HOST, the queues' limits, and that Slurm lists the switches.
description: "NERSC Perlmutter: 4 A100 per node"
extends: slurm
detect: {env: {NERSC_HOST: perlmutter}}
account: $(env.PROJECT)                          # for GPU nodes it may need the ending _g
directives: ["--constraint=gpu", "--gpus-per-node=4"]
whole_nodes: true
login_shell: true
queues:
  - {name: regular, qos: true, nodes: [1, 1792], walltime: 48h, jobs: 5000}
  - {name: debug, qos: true, nodes: [1, 8], walltime: 30m, jobs: 5, chain: false}
  - {name: preempt, qos: true, nodes: [1, 128], walltime: 48h, jobs: 5000}
setup:
  - module load pytorch                          # with NCCL's plugin for Slingshot
  - export PATH="$HPCDL_PATH:$PATH"
container_runtime: shifter
container_args: ["--module=gpu,nccl-plugin"]
launcher_args: ["--gpu-bind=none"]
mpi: system
node: {cores: 64, gpus: 4, memory: 256GB, gpu_order: [3, 2, 1, 0]}
run_root: $(env.SCRATCH)/hpcdl                   # all flash; the nodes have no disks to stage to
pools:
  gpu: {}
  shared:                                        # one or two GPUs, charged as such: resources: {pool: shared, gpus: 1}
    directives: ["--constraint=gpu", "--gpus-per-node=2", "--cpus-per-gpu=32"]
    queues: [{name: shared, qos: true, nodes: [1, 1], walltime: 48h, jobs: 5000}]
    whole_nodes: false
    exclusive: false
    node: {cores: 32, gpus: 2, memory: 110GB}
  cpu:
    directives: ["--constraint=cpu"]
    queues:
      - {name: regular, qos: true, nodes: [1, 3072], walltime: 48h, jobs: 5000}
      - {name: debug, qos: true, nodes: [1, 8], walltime: 30m, jobs: 5, chain: false}
      - {name: preempt, qos: true, nodes: [1, 128], walltime: 48h, jobs: 5000}
    container_args: []
    launcher_args: []
    node: {cores: 128, gpus: 0, memory: 512GB}
