"""The real supervisor of a training, in a pretended allocation with thousands of simulated agents.

python -m benchmarks scale_supervisor [--nodes N...]
"""

import argparse
import json
import shlex
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.machine import ROOT
from benchmarks.recovery.trainings import Training, wait_for
from benchmarks.results import at_most, figure, report, report_text
from benchmarks.scale.simulated_agents import EVENTS
from benchmarks.strategies.common import synthetic

STEADY_SECONDS = 10


def measure(strategy: str, nodes: int, folder: Path, data: str) -> dict[str, float]:
    site = {"extends": "pbs", "launcher": str(folder / "simulator"), "address_interface": "lo", "node": {"cores": 1}}
    keys = {"data": data, "strategy": strategy} | ({"groups": nodes, "servers": 1} if strategy == "hybrid" else {})
    training, events = Training(folder, site, keys, {"nodes": nodes}), folder / "events"
    simulator = f"cd {shlex.quote(str(ROOT))}; exec {shlex.quote(sys.executable)} -m benchmarks.scale.simulated_agents"
    (folder / "simulator").write_text(f'#!/bin/sh\n{simulator} "$@"\n')
    (folder / "simulator").chmod(0o755)
    (folder / "nodes").write_text("".join(f"simulated{number}\n" for number in range(nodes)))
    events.touch()
    training.environ |= {"PBS_JOBID": "1", "PBS_NODEFILE": str(folder / "nodes"), EVENTS: str(events)}

    def when(event: str, agents: int) -> float:
        """The time at which so many agents had met this event."""

        def moment() -> float | None:
            assert training.drivers[0].poll() is None, (folder / "driver.log").read_text()
            lines = [line for line in map(json.loads, events.read_text().split("\n")[:-1]) if line["event"] == event]
            return max(line["time"] for line in lines) if sum(line["agents"] for line in lines) >= agents else None

        return wait_for(moment, f"{event} on {agents} agents", 120)

    try:
        training.start_driver("fit", "--here")
        begun = when("start", nodes)
        supervisor = training.supervisor()
        figures = {"start": begun - supervisor.create_time()}
        time.sleep(2)
        before = sum(supervisor.cpu_times()[:2])
        time.sleep(STEADY_SECONDS)
        figures["cpu"] = (sum(supervisor.cpu_times()[:2]) - before) / STEADY_SECONDS
        figures["memory"] = supervisor.memory_info().rss
        Path(f"{events}.kill").touch()
        figures["restart"] = when("start", nodes + (nodes if strategy == "sync" else 1)) - when("kill", 1)
        time.sleep(2)
        warned = time.time()
        supervisor.send_signal(signal.SIGUSR1)
        return figures | {"stop": when("stop", nodes) - warned}
    finally:
        training.end()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[100, 1000, 10_000])
    counts = parser.parse_args().nodes
    with tempfile.TemporaryDirectory() as scratch:
        data = synthetic(Path(scratch, "data"), x=[[0.0] * 6] * 100, y=[[0.0]] * 100)
        for strategy in ("sync", "hybrid"):
            runs = [measure(strategy, nodes, Path(scratch, f"{strategy}-{nodes}"), data) for nodes in counts]

            def each(name: str, unit: str, factor: float = 1, runs: list[dict[str, float]] = runs) -> str:
                return f"{', '.join(figure(factor * run[name]) for run in runs)} {unit}"

            size, growth = f"`{strategy}`, {counts[-1]:,} agents", at_most(counts[-1] / counts[-2])
            report(f"{size}: a stop reaches the last", runs[-1]["stop"], "s", at_most(2), each("stop", "s"))
            for name, what, note in (
                ("cpu", "steady CPU", each("cpu", "% of a core", 100)),
                ("memory", "memory", each("memory", "MB", 1e-6)),
            ):
                report(
                    f"… its {what}, over that with {counts[-2]:,}", runs[-1][name] / runs[-2][name], "", growth, note
                )
            report_text("… from its start until every agent has its order", each("start", "s"))
            report_text("… from a rank's death until the next launch is ordered", each("restart", "s"))


if __name__ == "__main__":
    main()
