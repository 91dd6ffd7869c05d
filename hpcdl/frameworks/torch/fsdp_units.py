"""Chooses the units of a sharded model: the submodules whose weights are gathered together, while they run."""

from collections import defaultdict
from collections.abc import Iterator

from hpcdl.errors import HpcdlError, suggest
from hpcdl.frameworks.torch.backend import Module, torch
from hpcdl.train.learner import LARGE

_CONTAINERS = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)


def choose_units(module: Module, shard: bool | list[str]) -> dict[str, Module]:
    """The units by their paths, the inner before the outer. What is in none of them is gathered for the whole step."""
    candidates = _candidates(module)
    if isinstance(shard, list):
        chosen = {part for name in shard for part in _named(module, name, candidates)}
    else:
        chosen = {unit for child in module.children() for unit in _blocks(child, _size(module), candidates)}
    paths = {part: path for path, part in module.named_modules()}
    return {paths[part]: part for part in _inner_first(module) if part in chosen}


def _named(module: Module, name: str, candidates: set[Module]) -> list[Module]:
    parts = [part for part in module.modules() if name in (kind.__name__ for kind in type(part).__mro__)]
    if not parts:
        known = sorted({type(part).__name__ for part in module.modules() if _size(part)})
        raise HpcdlError(f"shard: the model has no module of the class '{name}'{suggest(name, known)}")
    if module not in parts and candidates.isdisjoint(parts):
        raise HpcdlError(
            f"shard: no {name} can be a unit, which needs a forward method and weights that no other module has"
        )
    return [part for part in parts if part in candidates]


def _blocks(part: Module, total: int, candidates: set[Module]) -> list[Module]:
    """The units in a submodule.

    It stays whole if that costs little memory, as it may use its layers' weights directly.
    """
    if (size := _size(part)) < LARGE:
        return []
    own = [part] if part in candidates else []
    is_stack = any(isinstance(inner, _CONTAINERS) for inner in part.modules())
    if own and (size <= total / (8 if is_stack else 2) or isinstance(part, torch.nn.MultiheadAttention)):
        return own
    return [unit for child in part.children() for unit in _blocks(child, total, candidates)] or own


def _candidates(module: Module) -> set[Module]:
    """The submodules that can be called, and whose weights cannot be reached but through them."""
    owners = defaultdict(set)
    for part in module.modules():
        for held in (*part.children(), *part.parameters(recurse=False)):
            owners[id(held)].add(part)

    def can_be_unit(part: Module) -> bool:
        inside = set(part.modules())
        held = [*part.parameters(), *(inner for inner in inside - {part} if _size(inner))]
        has_forward = type(part).forward is not torch.nn.Module.forward
        return has_forward and bool(held) and all(owners[id(each)] <= inside for each in held)

    return {part for part in module.modules() if part is not module and can_be_unit(part)}


def _inner_first(module: Module) -> Iterator[Module]:
    for child in module.children():
        yield from _inner_first(child)
    yield module


def _size(module: Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
