"""Validates the parameters, allocates their state and builds a step plan, with the same outcome on every rank."""

import collections
import contextlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ...dist.collectives import MeshDimGroup, list_mesh_dim_groups
from ...dist.consistency import is_plan_consistent, raise_on_all_ranks
from ...dist.replicas import ReplicaCheck
from ..executors.grad_norm import GradNormGroup, find_grad_norm_group
from ..observable_dict import ObservableState
from ..options import Option
from ..param_groups import iterate_parameters
from ..state import allocation
from ..state.rounding_seeds import advance_used_seeds, record_used_seeds
from .grad_placement import GradPlacementTracker
from .guards import ParamGroupGuard
from .hyperparameters import Hyperparameters
from .memory_overlap import check_memory_overlap
from .param_info import ParamGroup, ParamInfo
from .rank_agreement import describe_meshes, list_optimizer_mesh_groups, make_agreement, select_backends
from .step_plan import DistributedContext, StepPlan

logger = logging.getLogger(__name__)


class PlanRequest(NamedTuple):
    """What the planner needs from an optimizer."""

    optimizer_name: str
    groups: Sequence[dict[str, Any]]
    state: ObservableState
    restarted_tensors: set[Tensor]
    options: Mapping[str, Option]
    constructor_only_names: Set[str]
    check_betas: Callable[[ParamGroup, str], None]
    execution: str
    shard_state: object
    zero_mesh: DeviceMesh | None
    grad_norm_group: GradNormGroup


class Planner:
    """Builds one plan. Call `check_parameters` inside `validate_on_all_ranks`, and then `make_plan`."""

    def __init__(self, request: PlanRequest, old_plan: StepPlan | None) -> None:
        self._request, self._old_plan, self._start_time = request, old_plan, time.perf_counter()
        # State that moved, or a gradient with new strides, may concern this rank alone, so no collective may run.
        self._is_local = old_plan is not None and old_plan.group_guard.check(request.groups)
        self._mesh_groups = [] if self._is_local else list_optimizer_mesh_groups(request.groups, request.zero_mesh)
        self._stage_group, first_group = None, request.groups[0]
        if not self._is_local and (first_group["max_grad_norm"] is not None or first_group["skip_nonfinite"]):
            tensors = [tensor for tensor, _, _ in iterate_parameters(request.groups)]
            self._stage_group = find_grad_norm_group(request.grad_norm_group, tensors, request.shard_state)
        # After the first step, one pipeline stage may plan again while the others do not.
        self._error_groups = self._mesh_groups + ([self._stage_group] if self._stage_group and not old_plan else [])

    def validate_on_all_ranks(self) -> contextlib.AbstractContextManager[None]:
        """Raise on every rank if the body raises on any, or if the ranks differ in their parameters or options."""
        request, descriptions = self._request, {}
        if self._mesh_groups:
            descriptions = describe_meshes(request.optimizer_name, request.groups, request.options, request.zero_mesh)
        if self._stage_group:
            is_clipping_off = request.groups[0]["max_grad_norm"] is None
            descriptions.setdefault(self._stage_group, f"max_grad_norm is None: {is_clipping_off}")
        return raise_on_all_ranks(self._error_groups, "plan its step", descriptions)

    def check_parameters(self, parameters: Sequence[ParamInfo]) -> None:
        """Do everything that can fail on one rank before the ranks exchange data."""
        live_tensors = []
        for parameter in parameters:
            param_state = self._request.state.get(parameter.tensor, {})
            allocation.check_storage_not_freed(parameter, param_state)
            allocation.get_local_values(parameter, param_state, strict=False)
            live_tensors += allocation.list_live_tensors(parameter, param_state)
        check_memory_overlap(live_tensors)
        if not self._is_local:
            self._backends = select_backends(self._request.execution, parameters)
            zero_mesh, replicas = self._request.zero_mesh, [p for p in parameters if p.is_zero_replica]
            zero_groups = list_mesh_dim_groups([(zero_mesh, replicas[0].device)]) if zero_mesh and replicas else []
            self._replica_checks = [ReplicaCheck([(p.name, p.tensor) for p in replicas], g) for g in zero_groups]

    def make_plan(self, parameters: Sequence[ParamInfo], reason: str) -> StepPlan:
        if self._old_plan and self._is_local:
            plan = self._build_plan(parameters, self._old_plan.distributed)
        else:
            plan = self._build_plan_on_all_ranks(parameters)
        record_used_seeds(parameters)
        logger.info(
            "Planned %s for %d parameters in %.2f s (%s): %s",
            self._request.optimizer_name,
            len(parameters),
            time.perf_counter() - self._start_time,
            reason,
            "; ".join(map(str, plan.device_plans)),
        )
        return plan

    def _build_plan_on_all_ranks(self, parameters: Sequence[ParamInfo]) -> StepPlan:
        agreement = make_agreement(self._mesh_groups, parameters, self._backends)
        replica_errors = [error for check in self._replica_checks if (error := check.compare())]
        with raise_on_all_ranks(self._error_groups, "allocate its state and build its step"):
            if replica_errors:
                raise replica_errors[0]
            placements = self._old_plan.distributed.placement_tracker.last_placements if self._old_plan else {}
            tracker = GradPlacementTracker(parameters, self._error_groups, placements)
            plan = self._build_plan(parameters, DistributedContext(agreement, tracker, self._stage_group))

        is_consistent = is_plan_consistent(self._mesh_groups, plan.list_collectives())
        with raise_on_all_ranks(self._error_groups, "compare its plan with the other ranks'", _describe_choices(plan)):
            if not is_consistent:
                raise ValueError(
                    "The ranks disagree about the step's collectives. Build the same optimizer on every rank of a "
                    "mesh; if you have, this is a bug in shardstep. Nothing was changed."
                )
        return plan

    def _build_plan(self, parameters: Sequence[ParamInfo], distributed: DistributedContext) -> StepPlan:
        """If this fails, the old plan can no longer run, but remains the record of what the ranks have agreed on."""
        request = self._request
        backends = select_backends(request.execution, parameters, distributed.agreement)
        if self._old_plan:
            self._old_plan.invalidate()
        request.restarted_tensors.update(allocation.init_state(parameters, request.state))
        advance_used_seeds(parameters, request.restarted_tensors)
        request.restarted_tensors.clear()
        group_guard = ParamGroupGuard(request.groups, request.options, parameters, request.constructor_only_names)
        hyperparameters = Hyperparameters(request.options, request.check_betas, request.groups, list(backends))
        return StepPlan(parameters, request.state, group_guard, hyperparameters, backends, distributed)


def _describe_choices(plan: StepPlan) -> dict[MeshDimGroup, str]:
    """Describe, for each process group, what was chosen after the ranks had compared their options."""
    backends = {device_plan.tables.device: device_plan.backend.name for device_plan in plan.device_plans}
    choices = collections.defaultdict[MeshDimGroup, set[str]](set)
    for mesh, device, seed in {(p.layout.mesh, p.device, p.group["seed"]) for p in plan.parameters}:
        for group in [] if mesh is None else list_mesh_dim_groups([(mesh, device)]):
            choices[group].add(f"execution={backends[device]!r} with {seed=}")
    return {group: ", ".join(sorted(descriptions)) for group, descriptions in choices.items()}
