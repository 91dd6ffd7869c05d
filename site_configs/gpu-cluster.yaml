# An ordinary Slurm cluster whose GPU nodes are shared: a step gets what its `resources` ask for, such as
# {gpus: 1, cores: 8, memory: 32GB}. Run for real on Slurm 22.05, with stand-in GPUs.
#
# To adapt it, write a site file with `extends: gpu-cluster` and any of:
#   queue: gpu                                   # the partition
#   account: my-project
#   directives: ["--gres=gpu:a100:1"]            # the type of GPU; a step's own number replaces the 1
#   node: {cores: 64, gpus: 4, memory: 480GB}    # one GPU then comes with a quarter of the cores and memory
#   software: {container: /images/pytorch.sif}
description: A Slurm cluster with shared GPU nodes
extends: slurm
exclusive: false
