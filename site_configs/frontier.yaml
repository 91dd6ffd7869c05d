# From OLCF's Frontier user guide. Not run for real. Install hpcdl and ROCm's PyTorch with these modules loaded.
# Unconfirmed: the value of LMOD_SYSTEM_NAME, and that each 128 hosts in a row are one dragonfly group.
description: "OLCF Frontier: 8 AMD GPUs per node, with NVMe"
extends: slurm
detect: {env: {LMOD_SYSTEM_NAME: frontier}, hostname: '^frontier\d{5}|^login\d+\.frontier'}
account: $(env.PROJECT)
directives: ["--network=disable_rdzv_get"]       # for the protocol that rccl-net-plugin selects
whole_nodes: true
login_shell: true
queues:
  - {name: batch, nodes: [1, 91], walltime: 2h, jobs: 100}
  - {name: batch, nodes: [92, 183], walltime: 6h, jobs: 100}
  - {name: batch, nodes: [184, 9472], walltime: 12h, jobs: 100}
  - {name: extended, nodes: [1, 64], walltime: 24h, jobs: 100}
  - {name: debug, qos: true, nodes: [1, 9472], walltime: 2h, jobs: 1, chain: false}
setup:
  - module load PrgEnv-gnu/8.7.0 cpe/26.03 miniforge3/23.11.0-0 rocm/7.1.1 rccl-net-plugin craype-accel-amd-gfx90a
  - export LD_LIBRARY_PATH="$CRAY_LD_LIBRARY_PATH:$LD_LIBRARY_PATH" PATH="$HPCDL_PATH:$PATH"
  - export NCCL_SOCKET_IFNAME=hsn0,hsn1,hsn2,hsn3
  - export MIOPEN_USER_DB_PATH=/tmp/miopen-$USER MIOPEN_CUSTOM_CACHE_DIR=/tmp/miopen-$USER   # not on the shared disks
  - export MPICH_OFI_NIC_POLICY=BLOCK            # the default aborts a rank that spans NUMA domains
max_launches: 100
launcher_args: ["--gpus-per-node=8", "--gpu-bind=none"]
mpi: system
node: {cores: 56, gpus: 8, memory: 512GB, gpu_order: [4, 5, 2, 3, 6, 7, 0, 1]}
topology: {source: hostname, pattern: '^frontier(\d+)', per_switch: 128, first: 1}
storage:
  nvme: {scope: node, path: /mnt/bb/$USER, capacity: 3.84TB, directives: ["--constraint=nvme"]}
