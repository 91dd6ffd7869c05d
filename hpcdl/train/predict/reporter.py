"""How the ranks of a prediction, which work each by itself, report progress and agree to stop."""

from hpcdl.train.control import Progress, StopRequest
from hpcdl.train.group import Group

SAVE_INTERVAL = 60.0
"""The seconds after which a rank saves its work at the latest."""


class Reporter:
    """A prediction's progress reports, which are also where its ranks learn that they are to stop."""

    def __init__(self, group: Group, progress: Progress, stop: StopRequest) -> None:
        self.group, self.progress, self._stop = group, progress, stop
        self.done = 0
        """The samples that all ranks have predicted, which the supervisor is told with each report."""
        self.stopping = False
        """Whether the ranks have agreed to stop. It changes on all at once."""
        self._saved = False

    @property
    def has_unshared_stop(self) -> bool:
        """Whether this rank was asked to stop, and the others do not know yet."""
        return not self.stopping and self._stop.asked(leader=self.group.leads)

    def count_saved(self) -> None:
        """Notes saved work.

        The supervisor learns of the leader's at once, and of another rank's at the next `report`.
        """
        self._saved = not self.group.leads
        self.progress.count_checkpoint()

    def report(self, text: str, *, flag: bool = False) -> bool:
        """Shows the progress, and shares any request to stop. All ranks call it. Returns whether any has set `flag`."""
        stop, saved, flags = self.group.sum([self.has_unshared_stop, self._saved, flag])
        self.stopping, self._saved = self.stopping or bool(stop), False
        self.progress.show(text, self.done)
        if saved:
            self.progress.count_checkpoint()
        return bool(flags)
