"""What happens around a script on this rank: the set-up until it imports Keras, and the checks after its last line."""

import os
import random
import sys
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from hpcdl.frameworks.keras.patching import Around, ImportWatch, wrap
from hpcdl.frameworks.keras.script.files import Files
from hpcdl.frameworks.keras.script.journal import Journal
from hpcdl.frameworks.keras.script.ranks import Ranks
from hpcdl.frameworks.keras.script.task import ScriptTask
from hpcdl.train.control import StopRequest
from hpcdl.train.mpi_group import MpiGroup

if TYPE_CHECKING:
    from hpcdl.frameworks.keras.script.hook import Hook

OWN_PARALLELISM = "A script that is parallel by itself runs as it is in a run step with `ranks: all`"


class Session:
    """One run of a script on this rank."""

    def __init__(self, task: ScriptTask | None, stop: StopRequest | None) -> None:
        self.ranks = ranks = Ranks(MpiGroup.world())
        self.files = Files(ranks)
        self.journal = Journal(task, stop, ranks, self.files) if task and stop else None
        self.seed: int = ranks.group.broadcast(self.journal.seed if self.journal else random.randrange(2**31))
        self._hook: Hook | None = None
        self._importing = False
        random.seed(self.seed)
        np.random.seed(self.seed)
        # Where default_rng() finds its entropy.
        vars(np.random.bit_generator)["randbits"] = random.Random(f"entropy {self.seed}").getrandbits
        self.files.install()
        imports: dict[str, Around] = {"torch.optim": self._import_torch, "h5py": self._import_h5py}
        imports |= dict.fromkeys(("keras", "tensorflow"), self._import_keras)
        ImportWatch(imports | dict.fromkeys(("tf_keras", "horovod", "optax"), self._refuse_import))

    def finish(self) -> None:
        self.ranks.meet("the end of the script")
        if not (self._hook and self._hook.has_shared_work):
            if {"-h", "--help"} & set(sys.argv[1:]):
                return
            self.ranks.refuse("it never called fit or evaluate of a Keras model, so every rank did all the work")
        if self.journal:
            self.journal.finish(self._hook.last_trained)
        self.ranks.group.barrier()

    def _import_keras(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        """Installs the patches after the outermost import, since Keras and TensorFlow import each other."""
        if self._importing:
            return execute(module)
        self._importing = True
        self._require_tensorflow(os.environ.get("KERAS_BACKEND") or "tensorflow")
        with self.files.unshared():
            execute(module)
            import keras

            self._require_tensorflow(keras.backend.backend())
            from hpcdl.frameworks.keras.script.hook import Hook

            self._hook = Hook(self.ranks, self.files, self.journal, self.seed)

    def _require_tensorflow(self, backend: str) -> None:
        if backend != "tensorflow":
            self.ranks.refuse(f"its Keras backend is {backend}, and only tensorflow is supported")

    def _refuse_import(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        self.ranks.refuse(f"it uses {module.__name__}, and only Keras 3 is made parallel. {OWN_PARALLELISM}")

    def _import_torch(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        """Refuses PyTorch's optimizers, but not its import: a Keras script may well load its data with PyTorch."""
        execute(module)
        reason = f"it trains with PyTorch, and only Keras 3 is made parallel. {OWN_PARALLELISM}"
        wrap(module.Optimizer, "__init__", lambda *_, **__: self.ranks.refuse(reason))

    def _import_h5py(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        wrap(module.File, "__init__", self.files.open_hdf5)
