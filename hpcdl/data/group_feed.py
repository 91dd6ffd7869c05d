"""The batches of one group among several, when staging has shared the dataset out over the job's nodes."""

from collections.abc import Sequence

from hpcdl.data.dataset import Dataset
from hpcdl.data.feed import Augment, Feed
from hpcdl.errors import HpcdlError


def is_shared_out(ds: Dataset) -> bool:
    return bool(ds._part)


class GroupFeed(Feed):
    """A feed whose batch is what the group's ranks would hold of a batch of the whole job.

    So all groups have equally many batches. A `batch_size` is that of the whole job, and a share's `total` that of the
    group. Ranks are numbered across the job, and fill the nodes evenly, in the order in which those were staged.
    """

    def __init__(
        self, ds: Dataset, fields: Sequence[str], rank: int, group: range, ranks: int, augment: Augment | str | None
    ) -> None:
        assert ds._part
        self.nodes: int = ds._part["nodes"]
        if ranks % self.nodes:
            raise HpcdlError(f"{ds.path} is one of {self.nodes} parts of a dataset, which {ranks} ranks cannot share")
        super().__init__(ds, fields, rank, [each * self.nodes // ranks for each in range(ranks)], augment)
        self._group = group

    @property
    def is_empty(self) -> bool:
        """Whether the group's nodes hold no sample."""
        return not any(self._held[self._group[0] // self._peers : self._group[-1] // self._peers + 1])

    def total(self, step: int, batch_size: int) -> int:
        """How many samples the group has in this step. Beyond the last step it has none."""
        begin, end = min(step * batch_size, self.samples), min((step + 1) * batch_size, self.samples)

        def before(rank: int) -> int:
            node, place = divmod(rank, self._peers)
            each, extra = divmod(self._used(end, node) - self._used(begin, node), self._peers)
            return self._used_before(end, node) - self._used_before(begin, node) + place * each + min(place, extra)

        return before(self._group.stop) - before(self._group.start)

    def _span(self, step: int, batch_size: int) -> tuple[range, int]:
        return super()._span(step, batch_size)[0], self.total(step, batch_size)
