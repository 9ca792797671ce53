"""Allocates the state that a parameter's programs need, and reuses its existing state tensors.

Other entries of its state belong to wrappers such as Lookahead. They are kept, saved and loaded.
"""

import copy
import math
import operator
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...dist.sharding import ShardLayout, get_local_tensor
from ..algorithms.muon.update_rules import VARIANT_STATE_NAMES
from ..options import parse_master_mode
from ..planning.param_info import ParamGroup, ParamInfo, StateSpec, is_lazy
from ..rule import STEP_COUNT
from ..tracing.master_weights import MASTER_NAMES, MASTER_PARAM
from .offload.pinned_memory import allocate_pinned, find_arena


def get_local_values(parameter: ParamInfo, state: Mapping[str, Any], *, strict: bool) -> dict[str, Tensor]:
    """Validate the optimizer's tensors in `state` against `parameter`, and return their local shards.

    With `strict`, only the master weight may be missing, because it can be initialized from the parameter.
    """
    expected_names = {*parameter.state_specs, *parameter.saved_counter_names}
    # If tensors are both missing and unknown, the state has the same moments in another format.
    unknown_names = state.keys() - expected_names - MASTER_NAMES - VARIANT_STATE_NAMES
    has_unknown_tensors = any(isinstance(state[name], Tensor) for name in unknown_names)
    if (
        expected_names & state.keys()
        and expected_names - state.keys() - MASTER_NAMES
        and (strict or has_unknown_tensors)
    ):
        raise ValueError(
            f"The state of parameter {parameter.name} has {sorted(state)}, but its options need "
            f"{sorted(expected_names)}. Use the optimizer and the options that created this state, or delete it."
        )
    values = {
        name: torch.as_tensor(state[name], dtype=torch.float64)
        for name in parameter.saved_counter_names
        if name in state
    }
    for name, value in values.items():
        if value.numel() != 1:
            raise ValueError(f"State {name!r} of parameter {parameter.name} must be a scalar.")
        if strict:  # Reading a live counter would synchronize with the host.
            _check_counter(parameter, name, value.item())
    for name, (layout, dtype) in parameter.state_specs.items():
        if name in state:
            try:
                actual_dtype = getattr(state[name], "dtype", type(state[name]))
                is_castable = dtype.is_floating_point and getattr(actual_dtype, "is_floating_point", False)
                if actual_dtype != dtype and not is_castable:
                    raise ValueError(f"its dtype is {actual_dtype}, expected {dtype}")
                values[name] = layout.get_local_shard(state[name])
            except ValueError as error:
                raise ValueError(f"State {name!r} of parameter {parameter.name} does not fit: {error}.") from None
    return values


def _check_counter(parameter: ParamInfo, name: str, value: float) -> None:
    if name == STEP_COUNT and not (0 <= value < math.inf and value == int(value)):
        raise ValueError(
            f"State {name!r} of parameter {parameter.name} must be an integer of at least 0, not {value}. "
            "The checkpoint is corrupt; load another one."
        )


def check_storage_not_freed(parameter: ParamInfo, state: Mapping[str, Any]) -> None:
    """A parameter without a gradient may be offloaded, unless ZeRO has to gather it."""
    if (parameter.tensor.grad is not None or parameter.is_zero_replica) and parameter.has_freed_storage(state):
        raise ValueError(f"The storage of parameter {parameter.name}, or of its state, is freed. Restore it first.")


def check_precision(parameter: ParamInfo, state: Mapping[str, Any], saved_group: ParamGroup) -> None:
    """torch.distributed.checkpoint loads only the keys and dtypes that the optimizer already has."""
    master_mode, state_dtype = parse_master_mode(saved_group["master_weights"]), saved_group["state_dtype"]
    # If the modes differ, the constructor has added master weights to the run.
    if master_mode != parse_master_mode(parameter.group["master_weights"]):
        return
    if STEP_COUNT in state and (state_dtype or master_mode != "none"):
        for name, (_, dtype) in parameter.state_specs.items():
            if getattr(state.get(name), "dtype", None) != dtype:
                raise ValueError(
                    f"State {name!r} of parameter {parameter.name} was not loaded as {dtype}. Build the optimizer "
                    f"as it was saved: master_weights={saved_group['master_weights']!r}, {state_dtype=}."
                )


def list_live_tensors(parameter: ParamInfo, state: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
    """Return the parameter and the state tensors that a step would write in place, each with a description."""
    names = [name for name in parameter.state_specs if _is_usable(parameter, name, state.get(name))]
    described_tensors = [(f"state {name!r} of parameter {parameter.name}", state[name]) for name in names]
    return [(f"parameter {parameter.name}", parameter.tensor), *described_tensors]


@torch.inference_mode(False)
@torch.no_grad()
def init_state(parameters: Sequence[ParamInfo], state: MutableMapping[Tensor, Any]) -> set[Tensor]:
    """Allocate the missing state, and return the parameters that had no state. A failure changes nothing."""
    param_states = [state.get(parameter.tensor, {}) for parameter in parameters]
    new_entries = _allocate_entries(parameters, param_states)
    for parameter, param_state, entries in zip(parameters, param_states, new_entries, strict=True):
        for name in entries.keys() & parameter.state_specs.keys():
            old_value, layout = param_state.get(name), parameter.state_specs[name].layout
            old_shard = None if old_value is None else layout.get_local_shard(old_value)
            _fill_state_tensor(parameter, name, entries[name], old_shard)
    stateless = {
        parameter.tensor
        for parameter, param_state in zip(parameters, param_states, strict=True)
        if STEP_COUNT not in param_state
    }
    for parameter, entries in zip(parameters, new_entries, strict=True):
        state[parameter.tensor].update(entries)
    return stateless


def _allocate_entries(parameters: Sequence[ParamInfo], states: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Return uninitialized entries for those that are missing or have the wrong device, layout or dtype."""
    all_entries, offloaded = [], list[tuple[dict[str, Any], str, StateSpec]]()
    for parameter, state in zip(parameters, states, strict=True):
        entries: dict[str, Any] = dict(parameter.recipe.state_flags)
        for name in parameter.saved_counter_names:
            if name not in state:
                entries[name] = torch.zeros((), dtype=torch.float64, device=parameter.device)
        for name, (layout, dtype) in parameter.state_specs.items():
            if _is_usable(parameter, name, state.get(name)):
                continue
            if parameter.is_offloaded:
                offloaded.append((entries, name, StateSpec(layout, dtype)))
            else:
                entries[name] = layout.wrap_local(torch.empty(layout.local_shape, dtype=dtype, device=parameter.device))
        all_entries.append(entries)
    if offloaded:
        devices = {parameter.device for parameter in parameters if parameter.is_offloaded}
        tensors = allocate_pinned([(layout.local_shape, dtype) for _, _, (layout, dtype) in offloaded], devices)
        for (entries, name, spec), tensor in zip(offloaded, tensors, strict=True):
            entries[name] = spec.layout.wrap_local(tensor)
    return all_entries


def prepare_state_loads(
    parameters: Sequence[ParamInfo], state: Mapping[Tensor, Any], saved_states: Sequence[Mapping[str, Any]]
) -> list["StateLoad"]:
    """Validate `saved_states` and allocate what they need. Only `StateLoad.commit` changes anything."""
    live_states = [state.get(parameter.tensor, {}) for parameter in parameters]
    all_values = [get_local_values(p, saved, strict=True) for p, saved in zip(parameters, saved_states, strict=True)]
    reusable = [
        {name: live[name] for name in (*p.saved_counter_names, *p.state_specs) if isinstance(live.get(name), Tensor)}
        for p, live in zip(parameters, live_states, strict=True)
    ]
    entries = map(operator.or_, reusable, _allocate_entries(parameters, reusable))
    loads = list(map(StateLoad, parameters, live_states, saved_states, all_values, entries))
    StateLoad.clone_aliased_values(loads)
    return loads


class StateLoad:
    """Replaces one parameter's state, in place wherever the existing tensors match their specs."""

    def __init__(
        self,
        parameter: ParamInfo,
        live_state: Mapping[str, Any],
        saved_state: Mapping[str, Any],
        values: dict[str, Tensor],
        entries: dict[str, Any],
    ) -> None:
        self.parameter, self._values, self._entries = parameter, values, entries
        self._names = [*parameter.saved_counter_names, *parameter.state_specs]
        ignored_names = {*self._entries, *(MASTER_NAMES if parameter.tensor.dtype == torch.float32 else ())}
        for name in (name for name in saved_state if name not in ignored_names):
            is_live = name in live_state and saved_state[name] is live_state[name]
            self._entries[name] = saved_state[name] if is_live else _copy_extra_entry(parameter, saved_state[name])

    def commit(self, live_state: dict[str, Any]) -> None:
        for name in self._names:
            _fill_state_tensor(self.parameter, name, self._entries[name], self._values.get(name))
        live_state.update(self._entries)
        for name in live_state.keys() - self._entries.keys():
            del live_state[name]

    @staticmethod
    def clone_aliased_values(loads: Sequence["StateLoad"]) -> None:
        """A state dict can hold live tensors under other keys, which would be overwritten before they are read."""
        targets = [(load, name, get_local_tensor(load._entries[name])) for load in loads for name in load._names]
        written_pointers = {target.untyped_storage().data_ptr() for _, _, target in targets}
        for load, name, target in targets:
            value = load._values.get(name)
            if value is not None and not is_lazy(value) and value.untyped_storage().data_ptr() in written_pointers:
                has_same_format = (value.dtype, value.stride()) == (target.dtype, target.stride())
                is_target = has_same_format and value.data_ptr() == target.data_ptr()
                load._values[name] = value if is_target else value.clone()


def _copy_extra_entry(parameter: ParamInfo, value: Any) -> Any:
    """As in torch, a wrapper's tensor moves to its parameter's device. A full one is sharded like the parameter."""
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if isinstance(parameter.tensor, DTensor) and value.shape == parameter.tensor.shape:
        return parameter.layout.wrap_local(
            parameter.layout.get_local_shard(value).to(parameter.device, copy=True).contiguous()
        )
    return value.clone() if isinstance(value, DTensor) else value.to(parameter.device, copy=True)


def _fill_state_tensor(parameter: ParamInfo, name: str, target: Tensor, value: Tensor | None) -> None:
    """Copy the local `value` into a state tensor. If `value` is None, write the initial value."""
    local_tensor = get_local_tensor(target)
    if value is None and name == MASTER_PARAM:
        value = parameter.layout.get_local_shard(parameter.tensor.detach())
    if value is None:
        local_tensor.zero_()
    else:
        local_tensor.copy_(value.reshape(local_tensor.shape))


def _is_usable(parameter: ParamInfo, name: str, tensor: object) -> bool:
    if not isinstance(tensor, Tensor):
        return False
    spec, local_tensor = parameter.state_specs[name], get_local_tensor(tensor)
    if local_tensor.dtype != spec.dtype or not local_tensor.is_contiguous() or is_lazy(local_tensor):
        return False
    if local_tensor.device != (torch.device("cpu") if parameter.is_offloaded else parameter.device):
        return False
    if parameter.is_offloaded and local_tensor.numel() and find_arena(local_tensor) is None:
        return False
    if tuple(tensor.shape) != spec.layout.shape or local_tensor.is_inference():
        return False
    return ShardLayout.from_tensor(tensor) == spec.layout if isinstance(tensor, DTensor) else spec.layout.mesh is None
