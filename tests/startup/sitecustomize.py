"""Loaded by every Python that the tests start. It makes the import of a framework quicker, which they pay for most.

Keras, TensorFlow and MLflow import Matplotlib, pandas and SciPy if they find them. hpcdl needs none of these, but
the `dev` extra brings them, so the frameworks are shown an environment without them.
"""

import gc
import os
import sys

OPTIONAL = ("matplotlib", "pandas", "scipy")
FRAMEWORKS = {"keras": OPTIONAL, "tensorflow": OPTIONAL, "mlflow": OPTIONAL, "torch": (), "torch._dynamo": ()}
"""With the packages that each must not find."""


class FrameworkFinder:
    def find_spec(self, name, path=None, target=None):
        if name not in FRAMEWORKS:
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        if spec and spec.loader:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: load(execute, module)
        return spec


def load(execute, module):
    hidden, was_collecting = [name for name in FRAMEWORKS[module.__name__] if name not in sys.modules], gc.isenabled()
    sys.modules.update(dict.fromkeys(hidden))
    gc.disable()
    flags = sys.getdlopenflags()
    if module.__name__ == "tensorflow":  # its libraries have very many functions, of which few are called
        sys.setdlopenflags(flags & ~os.RTLD_NOW | os.RTLD_LAZY)
    try:
        execute(module)
    finally:
        sys.setdlopenflags(flags)
        for name in hidden:
            del sys.modules[name]
        gc.freeze()
        if was_collecting:
            gc.enable()


gc.set_threshold(20_000)
sys.meta_path.insert(0, FrameworkFinder())
