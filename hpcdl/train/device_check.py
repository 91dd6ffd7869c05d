"""`python -m hpcdl.train.device_check [keras|torch]`: one rank of `hpcdl doctor`'s check of a framework.

It multiplies on the rank's device and sums over all ranks. Without a name it checks each that is installed.
"""

import importlib.util
import sys

from hpcdl.errors import HpcdlError
from hpcdl.train import failure
from hpcdl.train.framework import load_framework

_MODULES = {"torch": "torch", "keras": "tensorflow"}


def main() -> int:
    names = sys.argv[1:] or [name for name, module in _MODULES.items() if importlib.util.find_spec(module)]
    if not names:
        raise HpcdlError(f"{sys.executable} has neither PyTorch nor TensorFlow")
    for name in names:
        framework = load_framework(name)
        group = framework.world()
        found = group.gather(framework.check_device(group))
        if group.leads:
            devices = ", ".join(dict.fromkeys(device for device, _ in found))
            warnings = dict.fromkeys(warning for _, warnings in found for warning in warnings)
            line = f"{name} multiplies on {devices}, and sums over {group.size} rank{'s' * (group.size != 1)}"
            print("; warning: ".join([line, *warnings]), flush=True)  # noqa: T201
        group.barrier()
    return 0


if __name__ == "__main__":
    sys.exit(failure.guarded(main))
