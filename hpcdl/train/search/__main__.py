"""`python -m hpcdl.train.search FRAMEWORK DEVICE CONTACT KEY`: one rank of a search's worker."""

import sys

from hpcdl.control.key import Key
from hpcdl.errors import HpcdlError
from hpcdl.train import failure
from hpcdl.train.search.channel import Mailbox
from hpcdl.train.search.pruning_hook import PruningHook


def main() -> int:
    if len(sys.argv) != 5:
        raise HpcdlError("usage: python -m hpcdl.train.search FRAMEWORK DEVICE CONTACT KEY")
    mailbox = Mailbox(Key(*sys.argv[3:]))
    pruning_hook = PruningHook(Key(sys.argv[3]) / "stop", mailbox)
    from hpcdl.train.search.worker import work  # takes long enough for a signal to come first

    return work(mailbox, pruning_hook, *sys.argv[1:3])


if __name__ == "__main__":
    sys.exit(failure.guarded(main))
