"""The strategies that work across groups, by their names in a workflow."""

from hpcdl.train.strategies.downpour import Downpour
from hpcdl.train.strategies.easgd import Easgd
from hpcdl.train.strategies.local_sgd import LocalSgd
from hpcdl.train.strategies.ps_strategy import ParameterServerStrategy

# Hybrid differs from Downpour in its groups, which the step places, and in the momentum, which the servers correct.
ACROSS_GROUPS: dict[str, type[ParameterServerStrategy]] = {
    "downpour": Downpour,
    "hybrid": Downpour,
    "easgd": Easgd,
    "local_sgd": LocalSgd,
}
