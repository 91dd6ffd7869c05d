"""Runs a script's ranks on this machine, or inside an allocation that the user holds."""

import os
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path

from hpcdl.cluster.providers.base import Allocation
from hpcdl.cluster.providers.here import held_allocation, site_of_allocation
from hpcdl.errors import HpcdlError, suggest
from hpcdl.frameworks.keras.script.task import DEFAULTS, RUNNER
from hpcdl.job.here import launcher_here
from hpcdl.job.slots import cut_slots
from hpcdl.steps.commands import Command, Exit, Shape
from hpcdl.train.task import rank_environment


def launch_here(
    script: Path, arguments: list[str], ranks: int | None, site: str | None, show: Callable[[bytes], None]
) -> Exit:
    """Runs the script to its end. `show` is given the output as it comes, that of rank 0 without its label."""
    if not script.is_file():
        hint = suggest(script.name, (path.name for path in script.parent.glob("*.py")))
        raise HpcdlError(f"{script}: no such file{hint if hint.endswith('?') else ''}")
    chosen = site_of_allocation(site)
    allocation = Allocation("launch", ("n1",), None) if chosen.is_local else held_allocation(chosen)
    shared = tempfile.gettempdir() if chosen.is_local else Path.cwd() if os.access(".", os.W_OK) else Path.home()
    with launcher_here(chosen, allocation, Path(shared)) as launcher:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda *_: launcher.stop_signal.ending.set())
        slot = cut_slots(
            launcher.resources, Shape(ranks or len(allocation.nodes) * max(launcher.resources.gpus, 1)), 1
        )[0]
        defaults = rank_environment(slot.bindings[0][1], launcher.resources.cores) | DEFAULTS
        log = launcher.scratch / "output.log"
        log.touch()
        with log.open("rb") as output:

            def relay(*, to_the_end: bool = False) -> bool:
                lines = output.readlines()
                if lines and not lines[-1].endswith(b"\n") and not to_the_end:
                    output.seek(-len(lines.pop()), os.SEEK_CUR)
                show(b"".join(line.removeprefix(b"[0] ") for line in lines))
                return False

            try:
                return launcher.run_ranks(
                    Command([*RUNNER, str(script), *arguments], str(log), {}, defaults), slot, None, relay
                )
            finally:
                relay(to_the_end=True)
