"""The checkpoint format: matching a saved state dict to an optimizer, and gathering the full state."""

import copy
import numbers
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...dist.sharding import ShardLayout, get_local_tensor
from ..options import FLOAT_DTYPES, parse_master_mode, to_builtin
from ..planning.param_info import ParamGroup, ParamInfo

FORMAT = 3
"""Before format 3, Muon infers no expert stacks or transposed weights.

Format 1 also differs in the grid of 8-bit momentum, and in having no UState block with a zero code.
"""
FORMAT_KEY, OPTIMIZER_KEY = "shardstep_format", "shardstep_optimizer"
"""Both are stored in the groups, because torch.distributed.checkpoint drops other top-level keys."""
_NON_OPTION_KEYS = ("params", "param_names")
# These select a third-party optimizer's implementation, and do not describe the training run.
_THIRD_PARTY_EXECUTION_KEYS = (
    "foreach",
    "fused",
    "capturable",
    "differentiable",
    "execution",
    "verbose",
    "_step",
    "is_paged",
    "args",
)

_DTYPES_BY_NAME = {str(dtype): dtype for dtype in FLOAT_DTYPES}

Translate = Callable[[dict[str, Any], list[dict[str, Any]]], None]
"""Rewrites a third-party group and its parameters' states in place, or raises ValueError."""


class ShardedStateDict(dict[str, Any]):
    """A state dict with one rank's shard of ZeRO state. It cannot be pickled, so it is not saved as the full state."""

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise RuntimeError(
            "With shard_state, state_dict() holds only this rank's shard. Call consolidate_state_dict() on "
            "every rank first (with transformers' Trainer, use shardstep.integrations.transformers."
            "use_optimizer), or save with torch.distributed.checkpoint."
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedStateDict":
        return ShardedStateDict(copy.deepcopy(dict(self), memo))

    def __copy__(self) -> "ShardedStateDict":
        return ShardedStateDict(self)


def _convert_for_saving(value: Any) -> Any:
    """torch's full and offloaded state dicts reject a dtype. `torch.load` rejects NumPy and OmegaConf values."""
    if isinstance(value, torch.dtype):
        return str(value)
    is_config_node = type(value).__module__.startswith("omegaconf")
    return to_builtin(value) if is_config_node or isinstance(value, numbers.Real) else value


def make_saved_group(group: ParamGroup, optimizer_name: str) -> dict[str, Any]:
    saved = {name: _convert_for_saving(value) for name, value in group.items()}
    # Another optimizer may have overwritten the tag, if it was built on the same group dict.
    return saved | {OPTIMIZER_KEY: optimizer_name}


def check_group_sizes(saved_groups: Sequence[ParamGroup], groups: Sequence[ParamGroup]) -> None:
    sizes, saved_sizes = ([len(group["params"]) for group in group_list] for group_list in (groups, saved_groups))
    if sizes != saved_sizes:
        raise ValueError(
            f"The state dict's groups have {saved_sizes} parameters and this optimizer's have {sizes}. "
            "Build the optimizer with the same groups as the one that was saved."
        )


def match_state_dict(
    saved: Mapping[str, Any], groups: Sequence[ParamGroup], optimizer_name: str, translate: Translate
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Return the saved options of each group, and the saved state of each parameter in the order of `groups`."""
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(f"An optimizer's state dict has 'state' and 'param_groups', not {list(saved)[:5]}.")
    check_group_sizes(saved["param_groups"], groups)
    listed_keys = {key for group in saved["param_groups"] for key in group["params"]}
    # Loading a raw state dict, torch.distributed.checkpoint leaves plain values under extra string keys.
    unlisted_states = {key: state for key, state in saved["state"].items() if key not in listed_keys}
    if unexpected_keys := [key for key, state in unlisted_states.items() if any(map(torch.is_tensor, state.values()))]:
        raise ValueError(f"The state dict has state under {unexpected_keys[:5]}, which none of its groups lists.")
    options, states = [], []
    for index, (group, saved_group) in enumerate(zip(groups, saved["param_groups"], strict=True)):
        keys, names, saved_names = (saved_group["params"], group.get("param_names"), saved_group.get("param_names"))
        # torch.distributed.checkpoint's keys are names already, and in this optimizer's order.
        has_index_keys = not any(isinstance(key, str) for key in keys)
        if has_index_keys and names and len(set(names)) == len(names) and set(names) == set(saved_names or ()):
            keys_by_name = dict(zip(saved_names, keys, strict=True))
            keys = [keys_by_name[name] for name in names]
        group_states = [dict(saved["state"].get(key, {})) for key in keys]
        group_options = {name: value for name, value in saved_group.items() if name not in _NON_OPTION_KEYS}
        group_options.update(
            {name: _DTYPES_BY_NAME.get(value, value) for name, value in group_options.items() if isinstance(value, str)}
        )
        if "lr" not in group_options:
            raise ValueError(
                f"Cannot load state_dict: param group {index} has no saved options. Build the optimizer with the "
                "same parameters in each group as the one that was saved."
            )
        if FORMAT_KEY in group_options:
            _check_origin(group_options, optimizer_name)
            if optimizer_name != "Muon" and group_options.get("optim_bits") != 8:
                group_options[FORMAT_KEY] = FORMAT
        else:
            translate(group_options, group_states)
            group_options = {
                name: value for name, value in group_options.items() if name not in _THIRD_PARTY_EXECUTION_KEYS
            }
        options.append(group_options)
        states += group_states
    return options, states


def _check_origin(saved: ParamGroup, optimizer_name: str) -> None:
    if saved[FORMAT_KEY] not in range(1, FORMAT + 1):
        raise ValueError(f"The state dict has format {saved[FORMAT_KEY]}, not 1 to {FORMAT}; upgrade shardstep.")
    if saved[OPTIMIZER_KEY] != optimizer_name and {saved[OPTIMIZER_KEY], optimizer_name} != {"AdamW", "TurboAdam"}:
        raise ValueError(f"Cannot load {saved[OPTIMIZER_KEY]}'s state_dict into {optimizer_name}.")


def merge_group(group: ParamGroup, saved_options: ParamGroup, option_names: Set[str]) -> dict[str, Any]:
    """Return the group after loading. As in torch, keys added after the save, such as `initial_lr`, are removed."""
    kept_keys = {*option_names, *_NON_OPTION_KEYS, FORMAT_KEY, OPTIMIZER_KEY}
    merged = {name: value for name, value in group.items() if name in kept_keys} | dict(saved_options)
    # A checkpoint saved without clipping, skipping or master weights does not turn them off in this optimizer.
    for name in group.keys() & {"max_grad_norm", "max_param_grad_norm"}:
        if merged[name] is None:
            merged[name] = group[name]
    if not merged["skip_nonfinite"]:
        merged["skip_nonfinite"] = group["skip_nonfinite"]
    saved_mode, mode = (parse_master_mode(options["master_weights"]) for options in (merged, group))
    if saved_mode == "none" or (mode != "none" and "split" in (saved_mode, mode)):
        merged["master_weights"] = group["master_weights"]
    # A tensor in the state dict may be another group's live tensor, which the load overwrites.
    return {
        name: value if name in _NON_OPTION_KEYS or value is group.get(name) else copy.deepcopy(value)
        for name, value in merged.items()
    }


def check_required_keys(group: ParamGroup, keys: Sequence[str], origin: str) -> None:
    """Raise unless `group` has the `keys` that `origin` saves. Other optimizers reuse its state keys differently."""
    if missing_keys := [key for key in keys if key not in group]:
        raise ValueError(
            f"Cannot load state_dict: it lacks {missing_keys}. Expected one saved by shardstep or {origin}."
        )


def rename_state_keys(states: Sequence[dict[str, Any]], names: Mapping[str, str]) -> None:
    for state in states:
        state.update({new: state.pop(old) for old, new in names.items() if old in state})


def assign_options(group: dict[str, Any], options: ParamGroup) -> None:
    """Set `group` to `options`, filling its tensors in place because a CUDA graph or the user may hold them."""
    replacements = {}
    for name, value in options.items():
        current_value = group.get(name)
        if value is current_value and name in group:
            continue
        if isinstance(current_value, Tensor) and current_value.numel() == 1 and value is not None:
            current_value.fill_(value.reshape(()) if isinstance(value, Tensor) else value)
        else:
            is_number = isinstance(value, Tensor) and isinstance(current_value, int | float)
            replacements[name] = float(value) if is_number else value
    group.update(replacements)
    for name in group.keys() - options.keys():
        del group[name]


def gather_state(parameter: ParamInfo, state: Mapping[str, Any], destination_rank: int) -> dict[str, Any]:
    """Gather a parameter's full state into host memory on `destination_rank`, one tensor at a time."""
    full_state = dict(state)
    for name, value in state.items():
        if name in parameter.state_specs:
            value = parameter.state_specs[name].layout.gather_full(get_local_tensor(value))
        elif isinstance(value, DTensor):
            value = ShardLayout.from_tensor(value).gather_full(get_local_tensor(value))
        if isinstance(value, Tensor) and dist.get_rank() == destination_rank:
            full_state[name] = value.to("cpu", copy=True)
    return full_state
