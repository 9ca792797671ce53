"""The part of the base class that saves, gathers and loads state dicts."""

import collections
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...dist.consistency import raise_on_all_ranks
from ...kernels.runtime.streams import is_capturing
from .. import options
from .._compat import disable_dynamo, get_load_hooks
from ..backward.stepper import BackwardStepper
from ..param_groups import iterate_parameters
from ..planning.flat_parameters import get_original_shapes
from ..planning.step_plan import StepPlan
from ..rule import STEP_COUNT
from ..validated_groups import ValidatedGroupsOptimizer
from . import checkpoint_format
from .allocation import init_state
from .dcp.detection import is_called_by_dcp, mark_unallocated
from .loading import prepare_load
from .regrouping import adopt_groups, regroup


class StateDictOptimizer(ValidatedGroupsOptimizer):
    _consolidated_state: collections.defaultdict[Tensor, Any] | None = None
    _restarted_tensors: set[Tensor]
    """The parameters whose step count has started from zero since the last plan."""

    # These have no class-level values, which would hide the optimizer's from Lightning's wrapper, a subclass.
    _state: collections.defaultdict[Tensor, Any]
    _plan: StepPlan | None
    _stepper: BackwardStepper | None

    @property
    def state(self) -> collections.defaultdict[Tensor, Any]:
        """Each parameter's state. With `offload_state`, reading it waits for the GPU, which may still be writing it."""
        if self._modes.offload_state and self._plan and not is_capturing():
            for device in (device for device in self._plan.hyperparameters.tables if device.type == "cuda"):
                torch.cuda.synchronize(device)
        return self._state

    @state.setter
    def state(self, state: collections.defaultdict[Tensor, Any]) -> None:
        self._state = state

    def _translate_third_party_state(self, group: dict[str, Any], states: list[dict[str, Any]]) -> None:
        """Rewrite, in place, a group and its parameters' states that a third-party optimizer saved."""
        raise ValueError(f"Cannot load state_dict: {self.NAME} loads only its own, and this one is third-party.")

    @disable_dynamo
    def state_dict(self) -> dict[str, Any]:
        """Return the live state, with sharded state as DTensors. No collective runs, so one rank may call it alone."""
        if self._stepper:
            self._stepper.check_no_pending_step("state_dict()")
        # torch.distributed.checkpoint fills only the tensors that exist, and with gradients present it creates none.
        tensors = (tensor for tensor, _, _ in iterate_parameters(self.param_groups))
        stateless = [tensor for tensor in tensors if tensor.requires_grad and not self._has_state(tensor)]
        if stateless and (is_called_by_dcp() or any(tensor.grad is not None for tensor in stateless)):
            parameters = [p for p in self._describe_parameters(self.param_groups) if not self._has_state(p.tensor)]
            self._restarted_tensors |= init_state(parameters, self.state)
        # Kept any longer, the full state would set this rank apart in torch.distributed.checkpoint's collectives.
        live_state, full_state, self._consolidated_state = self.state, self._consolidated_state, None
        try:
            self.state = live_state if full_state is None else full_state
            saved = super().state_dict()
        finally:
            self.state = live_state
        saved["state"] = {key: dict(param_state) for key, param_state in saved["state"].items()}
        groups = (options.normalize(group, self.OPTIONS) for group in saved["param_groups"])
        saved["param_groups"] = [checkpoint_format.make_saved_group(group, self.NAME) for group in groups]
        if not any(map(self._has_state, self.state)):
            mark_unallocated(saved)
        elif full_state is None and (zero_mesh := self._get_zero_mesh()) is not None and zero_mesh.size() > 1:
            return checkpoint_format.ShardedStateDict(saved)
        return saved

    def _has_state(self, tensor: Tensor) -> bool:
        """The entries of a wrapper such as Lookahead do not count."""
        return STEP_COUNT in self.state.get(tensor, ())

    def consolidate_state_dict(self, to: int = 0) -> None:
        """Gather sharded state, so that the next `state_dict()` on one rank is full. Call it on every rank.

        Args:
            to: the global rank that keeps the full state, in host memory.
        """
        self._consolidated_state = None
        if self._list_mesh_groups():
            parameters = [p for p in self._describe_parameters(self.param_groups) if self.state.get(p.tensor)]
            self._restarted_tensors |= init_state(parameters, self.state)
            full_state = {p.tensor: checkpoint_format.gather_state(p, self.state[p.tensor], to) for p in parameters}
            self._consolidated_state = collections.defaultdict(dict, full_state) if dist.get_rank() == to else None

    @disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Validate `state_dict`, then copy it in place, keeping dtypes. With sharded state, call it on every rank.

        Args:
            state_dict: the result of `state_dict()` of this optimizer class, or of one whose state it can convert.
        """
        state_dict, (pre_hooks, post_hooks) = dict(state_dict), get_load_hooks(self)
        for hook in pre_hooks:
            state_dict = hook(self, state_dict) or state_dict
        with torch.inference_mode(False), torch.no_grad():
            with raise_on_all_ranks(self._list_mesh_groups(), "load its state dict"):
                target_groups, state_dict = regroup(self.param_groups, state_dict)
                loaded_groups, loads = prepare_load(self, state_dict, target_groups)
            self._consolidated_state = None
            self._restarted_tensors.clear()
            if self._stepper:
                self._stepper.reset()
            for group, loaded_group in zip(target_groups, loaded_groups, strict=True):
                checkpoint_format.assign_options(group, loaded_group)
            if target_groups is not self.param_groups:
                adopt_groups(self.param_groups, target_groups)
                self._original_shapes = [get_original_shapes(group["params"]) for group in target_groups]
            for load in loads:
                load.commit(self.state[load.parameter.tensor])
        for hook in post_hooks:
            hook(self)
