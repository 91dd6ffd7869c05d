"""`many_helpers.py server|relay NUMBER TASK.json…`: serves in turn each of the tasks that has such a helper."""

import logging
import sys
from pathlib import Path

from hpcdl.train.param_server.__main__ import serve
from hpcdl.train.param_server.cluster_spec import ClusterSpec
from hpcdl.train.task import Task

logging.basicConfig()
role, number = sys.argv[1], int(sys.argv[2])
for task in map(Task.read, map(Path, sys.argv[3:])):
    if number < getattr(ClusterSpec.read(task.cluster), f"{role}s"):
        serve(task, role, number)
