"""Parses what a user passes as parameters, and names the parameters in groups."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, TypeAlias

from torch import Tensor, nn

from ._compat import get_version

Params: TypeAlias = nn.Module | Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[dict[str, Any]]
_SYNONYMS = {"learning_rate": "lr", "epsilon": "eps", "cautious_wd": "cautious_weight_decay"}
_WRAPPER_COMPONENTS = {"module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}
_MIN_MISSPELLED_LENGTH = 5
"""A key that is one edit away from a shorter option is more likely a word of its own."""


def to_param_list(params: Any) -> list[Any]:
    """Return a module's named parameters, or the items of an iterable, which may be readable only once."""
    if isinstance(params, set | frozenset):
        raise TypeError("Parameters must come in the same order on every rank and run; pass a list, not a set.")
    if isinstance(params, nn.Module):
        return list(params.named_parameters())
    return [params] if isinstance(params, Tensor) else list(params)


def parse_param_group(
    group: Mapping[str, Any], group_index: int, other_param_ids: Set[int]
) -> tuple[list[Tensor], list[str] | None]:
    """Return a new group's tensors, tied ones once, and their names if it gives any."""
    items, given_names = to_param_list(group["params"]), group.get("param_names")
    entries: dict[int, tuple[Tensor, str]] = {}
    for index, item in enumerate(items):
        default_name = given_names[index] if given_names else make_placeholder_name(group_index, index)
        name, tensor = item if isinstance(item, tuple) else (default_name, item)
        if not isinstance(tensor, Tensor):
            raise TypeError(f"Parameter {name} is a {type(tensor).__name__}; an optimizer takes tensors.")
        if not (tensor.is_leaf or tensor.retains_grad):
            raise ValueError(f"Parameter {name} is not a leaf tensor; pass the model's own parameters.")
        if id(tensor) in other_param_ids:
            raise ValueError(f"Parameter {name} is in more than one group; list a tied parameter in one only.")
        entries.setdefault(id(tensor), (tensor, name))
    has_names = given_names is not None or any(isinstance(item, tuple) for item in items)
    return [tensor for tensor, _ in entries.values()], [name for _, name in entries.values()] if has_names else None


def make_placeholder_name(group_index: int, index: int) -> str:
    return f"groups[{group_index}][{index}]"


def iterate_parameters(groups: Sequence[Mapping[str, Any]]) -> Iterator[tuple[Tensor, str, int]]:
    """Yield every tensor, with its name and its group's index."""
    for group_index, group in enumerate(groups):
        names = group.get("param_names", ())
        for index, tensor in enumerate(group["params"]):
            yield tensor, names[index] if index < len(names) else make_placeholder_name(group_index, index), group_index


def make_group_snapshot(groups: Sequence[Mapping[str, Any]], names: Iterable[str]) -> list[object]:
    """Return a value that differs once any of the options `names` has changed, without a synchronization."""
    return [_make_snapshot(group.get(name)) for group in groups for name in names]


def _make_snapshot(value: object) -> object:
    if isinstance(value, Tensor):
        return id(value), get_version(value)
    return list(map(_make_snapshot, value)) if isinstance(value, list | tuple) else value


def strip_wrappers(name: str) -> str:
    """Remove what DistributedDataParallel, torch.compile and activation checkpointing add to a parameter's name."""
    return ".".join(component for component in name.split(".") if component not in _WRAPPER_COMPONENTS)


def find_misspelled_option(key: str, option_names: Set[str]) -> str | None:
    """Return the option that `key` misspells, if any. An option's name with a digit added is the user's own key."""
    if key.rstrip("0123456789") in option_names:
        return None
    variants = _list_deletions(_SYNONYMS.get(key, key.lower()))
    for name in sorted(option_names):
        if name == variants[0] or (len(name) >= _MIN_MISSPELLED_LENGTH and set(variants) & set(_list_deletions(name))):
            return name
    return None


def _list_deletions(word: str) -> list[str]:
    return [word, *(word[:index] + word[index + 1 :] for index in range(len(word)))]
