"""`python -m hpcdl.train.search MAILBOX WARNING`: one rank of a search's worker."""

import sys
from pathlib import Path

from hpcdl.errors import HpcdlError
from hpcdl.train import failure
from hpcdl.train.search.channel import Mailbox
from hpcdl.train.search.pruning_hook import PruningHook


def main() -> int:
    if len(sys.argv) != 3:
        raise HpcdlError("usage: python -m hpcdl.train.search MAILBOX WARNING")
    mailbox = Mailbox(Path(sys.argv[1]))
    pruning_hook = PruningHook(Path(sys.argv[2]), mailbox)
    from hpcdl.train.search.worker import work  # starts MPI, which takes long enough for a signal to come first

    return work(mailbox, pruning_hook)


if __name__ == "__main__":
    sys.exit(failure.guarded(main))
