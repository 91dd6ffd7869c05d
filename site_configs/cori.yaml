# From NERSC's documentation of February 2019. Not run for real; the machine is retired.
description: "NERSC Cori (retired): KNL nodes, with DataWarp"
extends: slurm
detect: {env: {NERSC_HOST: cori}}
directives: ["--constraint=knl"]
whole_nodes: true
queues:
  - {name: regular, qos: true, nodes: [1, 9489], walltime: 48h, jobs: 5000}
  - {name: debug, qos: true, nodes: [1, 512], walltime: 30m, jobs: 5, chain: false}
node: {cores: 68, gpus: 0}
mpi: system
storage:
  datawarp: {kind: datawarp, capacity: 50TB}     # stages only from the scratch file system
run_root: $(env.SCRATCH)/hpcdl
pools:
  knl: {}
  haswell:
    directives: ["--constraint=haswell"]
    queues:
      - {name: regular, qos: true, nodes: [1, 1932], walltime: 48h, jobs: 5000}
      - {name: debug, qos: true, nodes: [1, 64], walltime: 30m, jobs: 5, chain: false}
    node: {cores: 32}
