"""One node's rank of a staging. It exits with 0 when verified copies are in place, 73 if they do not fit, or else 1."""

import argparse
import os
import sys
from pathlib import Path

from hpcdl.data.staging.nodes import Nodes, StagingStopped
from hpcdl.data.staging.stage import stage


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m hpcdl.data.staging", description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("--capacity", type=int, help="the most bytes that a node may take")
    parser.add_argument("--whole", action="store_true", help="never share a dataset out over the nodes")
    arguments = parser.parse_args()
    if not (destination := os.environ.get("HPCDL_DATA")):
        parser.error("HPCDL_DATA must name the destination")
    try:
        nodes = Nodes(int(os.environ.get("WORLD_SIZE", "1")))
        summary = stage(nodes, arguments.source, Path(destination), arguments.capacity, arguments.whole)
    except StagingStopped as stop:
        return stop.report()
    sys.stderr.write(f"{summary}\n" if nodes.rank == 0 else "")
    return 0


if __name__ == "__main__":
    sys.exit(main())
