# From ALCF's user guides of August 2026. Not run for real. Unconfirmed: that qsub works on compute nodes.
# Install hpcdl beside the frameworks module, and train PyTorch models: the machine's TensorFlow is too old for hpcdl.
description: "ALCF Aurora: 12 Intel GPU tiles per node"
extends: pbs
detect: {hostname: '^aurora-uan-|\.aurora\.alcf\.anl\.gov$'}
account: $(env.PROJECT)
directives: ["-l filesystems=flare:home", "-l place=scatter"]
whole_nodes: true
login_shell: true
queues:
  - {name: prod, nodes: [256, 1024], walltime: 12h, min_walltime: 5m, jobs: 100}
  - {name: prod, nodes: [1025, 1999], walltime: 18h, min_walltime: 5m, jobs: 100}
  - {name: prod, nodes: [2000, 10624], walltime: 24h, min_walltime: 5m, jobs: 100}
  - {name: capacity, nodes: [1, 16], walltime: 168h, min_walltime: 5m, jobs: 5}
  - {name: debug, nodes: [1, 2], walltime: 1h, min_walltime: 5m, jobs: 1}
  - {name: debug-scaling, nodes: [2, 256], walltime: 1h, min_walltime: 5m, jobs: 1}
setup:
  - module load frameworks
  - export PATH="$HPCDL_PATH:$PATH"
  - export CCL_PROCESS_LAUNCHER=pmix CCL_ATL_TRANSPORT=mpi CCL_KVS_MODE=mpi FI_MR_CACHE_MONITOR=userfaultfd
  - export TMPDIR=/tmp                           # PBS's own is too long for Unix sockets
  - export ZE_FLAT_DEVICE_HIERARCHY=FLAT ZE_AFFINITY_MASK=0,1,2,3,4,5,6,7,8,9,10,11
launcher_args: ["--env", "TMPDIR=/tmp"]          # PALS sets its own
mpi: system
node: {cores: 102, gpus: 12}
topology: {source: hostname, pattern: '^(x\d{4})'}                  # a rack is a group
