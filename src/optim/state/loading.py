"""Validates a saved state dict against an optimizer, and prepares its load without changing anything."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .. import options
from ..param_groups import iterate_parameters
from ..planning.param_info import ParamGroup, ParamInfo
from . import allocation, checkpoint_format
from .conversion import add_variant_state, convert_master_weight, convert_state, drop_merged_entries
from .dcp.detection import check_dcp_loaded_state
from .storage_options import select_options

if TYPE_CHECKING:
    from .state_dict import StateDictOptimizer


def prepare_load(
    optimizer: StateDictOptimizer, state_dict: dict[str, Any], target_groups: Sequence[dict[str, Any]]
) -> tuple[list[dict[str, Any]], list[allocation.StateLoad]]:
    """Return `target_groups` with the saved options, and each parameter's allocated but uncommitted state."""
    check_dcp_loaded_state(state_dict)
    saved_groups, saved_states = checkpoint_format.match_state_dict(
        state_dict, target_groups, optimizer.NAME, optimizer._translate_third_party_state
    )
    for (tensor, _, _), saved_state in zip(iterate_parameters(target_groups), saved_states, strict=True):
        drop_merged_entries(saved_state, optimizer.state.get(tensor, {}))
    saved_groups = [_normalize_saved_group(optimizer, group) for group in saved_groups]
    groups = []
    for group, saved_group in zip(target_groups, saved_groups, strict=True):
        selected = select_options(optimizer.NAME, saved_group, group, optimizer.defaults)
        if optimizer._modes.step_in_backward and group.get("max_param_grad_norm") is not None:
            selected.update(max_grad_norm=None, skip_nonfinite=False)
        groups.append(checkpoint_format.merge_group(group, selected, optimizer.OPTIONS.keys()))
    optimizer._check_groups(groups)
    # A state dict from before the first step allocates nothing, because accelerate loads one before it
    # replaces the parameters.
    has_state = any(saved_states) or any(optimizer.state.values())
    parameters = optimizer._describe_parameters(groups, saved_states) if has_state else []
    # Every conversion ends before the first allocation, so that its workspace does not add to the peak.
    converted = [
        _convert_and_check(parameter, saved_states[parameter.param_index], saved_groups[parameter.group_index])
        for parameter in parameters
    ]
    return groups, allocation.prepare_state_loads(parameters, optimizer.state, converted)


def _normalize_saved_group(optimizer: StateDictOptimizer, group: ParamGroup) -> dict[str, Any]:
    # Format 1 saved assigned keys that had no effect. Another optimizer's `maximize` had one, so it must raise.
    ignored_names = optimizer._get_constructor_only_names()
    if group.get(checkpoint_format.OPTIMIZER_KEY) == optimizer.NAME or not group.get("maximize"):
        ignored_names = ignored_names | {"maximize"}
    ignored_names = ignored_names - optimizer.OPTIONS.keys()
    return options.normalize({name: group[name] for name in group if name not in ignored_names}, optimizer.OPTIONS)


def _convert_and_check(parameter: ParamInfo, saved_state: dict[str, Any], saved_group: ParamGroup) -> dict[str, Any]:
    converted = add_variant_state(parameter, convert_master_weight(parameter, saved_state), saved_group)
    converted = convert_state(parameter, converted, saved_group)
    if converted is saved_state and checkpoint_format.FORMAT_KEY in saved_group:
        allocation.check_precision(parameter, saved_state, saved_group)
    return converted
