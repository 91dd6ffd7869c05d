"""Copies a step's software to its nodes, so that its ranks start without reading the shared file system."""

import logging
import os
import sys
from pathlib import Path
from typing import Any

from hpcdl.data.manifest import format_size
from hpcdl.errors import HpcdlError
from hpcdl.job.enter_software import IMAGE, moved, node_copy, places_in
from hpcdl.job.launcher import Launcher
from hpcdl.job.process import STUB
from hpcdl.job.slots import Slot
from hpcdl.job.software import description_of, entering
from hpcdl.job.software_archive import CODE, Contents, archive_path, pack
from hpcdl.job.software_unpack import ARCHIVE
from hpcdl.job.staging import Interrupted, remove_folders, run_staging, tier_folder
from hpcdl.store.atomic import write_record
from hpcdl.store.run_dir import AttemptDir, RunDir

log = logging.getLogger(__name__)


class SoftwareStaging:
    """Stages the software that `launcher` has been given, or else hpcdl's own environment."""

    def __init__(self, launcher: Launcher, tier: str, run: RunDir, attempt: AttemptDir) -> None:
        self._launcher, self._tier, self._run, self._attempt = launcher, tier, run, attempt
        self._unstaged, self._file = launcher.software, launcher.scratch / "staged-software.json"
        self._staged: dict[str, Any] = {}
        self._staged_nodes: set[str] = set()
        self.size = 0
        """The bytes that the software takes on a node."""
        self.warning = ""
        """Why the software is read from the shared file system after all, if it is."""

    def lacking(self) -> list[str]:
        return (
            [] if self.warning else [node for node in self._launcher.resources.nodes if node not in self._staged_nodes]
        )

    def stage(self) -> None:
        """Copies the software to the nodes that lack it.

        Raises Interrupted on an accident, and warns of other failures.
        """
        if not (nodes := self.lacking()):
            return
        launcher, slot = self._launcher, Slot(0, [(node, 1, None) for node in nodes])
        try:
            self._staged = self._staged or self._prepare()
            argv = [sys.executable, "-P", "-m", "hpcdl.job.software_unpack", str(self._file)]
            log.info("software: %s", run_staging(launcher, argv, slot))
        except Interrupted:
            raise
        except (HpcdlError, OSError) as problem:
            self.warning = f"the software is read from the shared file system, as it could not be staged: {problem}"
            log.warning("%s", self.warning)
            launcher.software, launcher.software_stub = self._unstaged, STUB
            if self._staged:  # the data may need the room
                remove_folders(launcher, sorted({str(node_copy(self._staged, node)) for node in nodes}), slot)
            self.size *= bool(self._staged_nodes)
            return
        self._staged_nodes.update(nodes)
        # All nodes have it under one path. Virtual nodes do not, but each can read the first one's.
        root = node_copy(self._staged, launcher.resources.nodes[0])
        places = places_in(root, self._staged)
        python, stub = (moved(path, places) or path for path in map(os.path.realpath, (STUB[0], STUB[-1])))
        launcher.software_stub = [python, *STUB[1:-1], stub]
        launcher.software = entering(python, root / CODE, self._file)

    def _prepare(self) -> dict[str, Any]:
        """Puts what the nodes are to receive into one folder, and tells them where it goes."""
        launcher, description = self._launcher, description_of(self._launcher)
        folder = tier_folder(launcher, self._tier, self._attempt.path.name)
        capacity = launcher.site.storage[self._tier].capacity
        environment = Path(description["prefix"]) if description["prefix"] else None
        image = description["container"] and description["container"]["image"]
        image = image if image and os.path.isabs(image) and os.path.isfile(image) else None
        contents = Contents.of(environment, Path(sys.executable))
        fingerprint, size = contents.fingerprint(self._check)
        image_size = os.path.getsize(image) if image else 0
        self._check_room(size, image_size, capacity)
        archive, source = archive_path(contents, fingerprint, self._run), self._attempt.software
        source.mkdir(parents=True, exist_ok=True)
        # The link comes before the archive, so that a job which packs a newer one never finds this one unused.
        for name, original in {ARCHIVE: archive, **({IMAGE: image} if image else {})}.items():
            (source / name).unlink(missing_ok=True)
            (source / name).symlink_to(original)
        pack(contents, fingerprint, self._run, self._check, launcher.site.start_timeout)
        self._check_room(archive.stat().st_size, image_size, capacity)
        self.size = archive.stat().st_size + image_size
        # Variables and scripts may spell a path by way of links.
        spellings = {os.path.realpath(path): str(path) for path in (sys.base_prefix, environment) if path}
        places = dict(contents.copied) | {str(launcher.scratch / CODE): CODE}
        places |= {other: name for path, name in contents.copied.items() if (other := moved(path, spellings))}
        staged: dict[str, Any] = {"source": str(source), "folder": str(folder), "per_node": launcher.site.is_local}
        staged |= {"capacity": capacity, "places": places, "prefixes": contents.names, "image": bool(image)}
        staged |= {"python": os.path.realpath(sys.executable), "first_node": launcher.resources.nodes[0]}
        write_record(self._file, description | {"staged": staged}, private=True)
        launcher.leftovers.append(str(folder))
        return staged

    def _check_room(self, packed: int, image: int, capacity: int | None) -> None:
        if capacity and (needed := 2 * packed + image) > capacity:
            raise HpcdlError(f"it needs {format_size(needed)}, and a node has room for {format_size(capacity)}")

    def _check(self) -> None:
        if self._launcher.stop_signal.ending.is_set():
            raise HpcdlError("the job is ending")
