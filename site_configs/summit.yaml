# From OLCF's Summit user guide. Not run for real; the machine is retired.
# Unconfirmed: the value of LMOD_SYSTEM_NAME, the limits of debug, and that the name of a host starts with its rack.
description: "OLCF Summit (retired): 6 V100 per node, with NVMe"
extends: lsf
detect: {env: {LMOD_SYSTEM_NAME: summit}}
account: $(env.PROJECT)
exclusive: true
whole_nodes: true
queues:
  - {name: batch, nodes: [1, 45], walltime: 2h, jobs: 100}
  - {name: batch, nodes: [46, 91], walltime: 6h, jobs: 100}
  - {name: batch, nodes: [92, 921], walltime: 12h, jobs: 100}
  - {name: batch, nodes: [922, 4608], walltime: 24h, jobs: 100}
  - {name: killable, nodes: [1, 91], walltime: 24h, jobs: 100}      # may be preempted past batch's limit
  - {name: debug, nodes: [1, 4608], walltime: 2h, jobs: 1, chain: false}
launcher: jsrun
mpi: system
node: {cores: 42, gpus: 6}
topology: {source: hostname, pattern: '^([a-z]\d+)n\d+'}            # h41n04 is in rack h41
storage:
  nvme: {scope: node, path: /mnt/bb/$USER, capacity: 1.4TB, directives: ["-alloc_flags NVME"]}
