"""How long the quick commands take beside an empty Python, and how long planning a huge job takes.

python -m benchmarks startup
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.results import at_most, figure, report, report_ratio

HPCDL = str(Path(sys.executable).with_name("hpcdl"))
REPEATS = 11
MANY_STEPS = 10_000


def chain_of(count: int) -> str:
    steps = (
        f"  s{n}: {{run: 'echo {n} > $(self.out)/v', after: [{f's{n - 1}' if n else ''}]}}\n" for n in range(count)
    )
    return "steps:\n" + "".join(steps)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    big = [HPCDL, "run", "demo/workflow.yaml", "--dry-run"]
    commands = {
        "python -c pass": [sys.executable, "-c", "pass"],
        "hpcdl --help": [HPCDL, "--help"],
        "hpcdl validate": [HPCDL, "validate", "demo/workflow.yaml"],
        "hpcdl status": [HPCDL, "status"],
        "cori": [*big, "--site=cori", "--set=nodes=9000"],
        "summit": [*big, "--site=summit", "--set=nodes=4560"],
    }
    commands |= {f"{count} steps": [HPCDL, "validate", f"{count}.yaml"] for count in (1, MANY_STEPS)}
    environ = {**os.environ, "SCRATCH": "/scratch"}
    times: dict[str, list[float]] = {name: [] for name in commands}
    with tempfile.TemporaryDirectory() as folder:
        for setup in (["init", "climate_forecast", "demo"], ["run", "demo/workflow.yaml", "dataset"]):
            subprocess.run([HPCDL, *setup], cwd=folder, check=True, capture_output=True, timeout=600)
        for count in (1, MANY_STEPS):
            Path(folder, f"{count}.yaml").write_text(chain_of(count))
        for _ in range(REPEATS):
            for name, command in commands.items():
                started = time.perf_counter()
                subprocess.run(command, cwd=folder, env=environ, check=True, capture_output=True, timeout=60)
                times[name].append(time.perf_counter() - started)
    median = {name: statistics.median(seconds) for name, seconds in times.items()}
    empty = f"an empty Python: {figure(median['python -c pass'])} s"
    report("`hpcdl --help`", median["hpcdl --help"], "s", at_most(0.5), empty)
    for name in ("hpcdl validate", "hpcdl status"):
        report(f"`{name}`", median[name], "s", at_most(0.5))
    pair = median[f"{MANY_STEPS} steps"], median["1 steps"]
    report_ratio(f"`hpcdl validate` on a chain of {MANY_STEPS:,} commands, over one", pair, "s", at_most(10))
    report("A dry run for 9,000 nodes of `cori`", median["cori"], "s", at_most(1))
    report("A dry run for 4,560 nodes of `summit`", median["summit"], "s", at_most(1))


if __name__ == "__main__":
    main()
