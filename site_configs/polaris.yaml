# From ALCF's user guides of August 2026. Not run for real. Unconfirmed: that qsub works on compute nodes.
# Install hpcdl beside the conda module's PyTorch and TensorFlow.
description: "ALCF Polaris: 4 A100 per node, with a local disk"
extends: pbs
detect: {hostname: '^polaris-login-|\.polaris\.alcf\.anl\.gov$'}
account: $(env.PROJECT)
directives: ["-l filesystems=home:eagle", "-l place=scatter"]
whole_nodes: true
login_shell: true
queues:
  - {name: prod, nodes: [10, 24], walltime: 3h, min_walltime: 5m, jobs: 100}
  - {name: prod, nodes: [25, 99], walltime: 6h, min_walltime: 5m, jobs: 100}
  - {name: prod, nodes: [100, 496], walltime: 24h, min_walltime: 5m, jobs: 100}
  - {name: capacity, nodes: [1, 4], walltime: 168h, min_walltime: 5m, jobs: 2}
  - {name: preemptable, nodes: [1, 10], walltime: 72h, min_walltime: 5m, jobs: 20}   # killed without warning
  - {name: debug, nodes: [1, 2], walltime: 1h, min_walltime: 5m}
  - {name: debug-scaling, nodes: [1, 10], walltime: 1h, min_walltime: 5m, jobs: 1}
setup:
  - module use /soft/modulefiles
  - module load conda
  - conda activate base
  - export PATH="$HPCDL_PATH:$PATH"
  - export TMPDIR=/tmp                           # PBS's own is too long for Unix sockets
launcher_args: ["--env", "TMPDIR=/tmp"]          # PALS sets its own
mpi: system
node: {cores: 32, gpus: 4, memory: 512GB, gpu_order: [3, 2, 1, 0]}
topology: {source: hostname, pattern: '^x(\d\d)(\d\d)c', per_switch: 4, first: 1}    # four racks of a row are a group
storage:
  nvme: {scope: node, path: /local/scratch, capacity: 3.2TB}
