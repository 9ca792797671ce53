"""The step plan: everything that a step needs, built once and validated at each step."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ...dist._compat import get_dtensor_local
from ...dist.collectives import MeshDimGroup
from ...dist.consistency import Collective
from ...kernels.backends.base import KernelBatch
from ...kernels.runtime.transfers import upload
from ...kernels.runtime.work_items import DeviceTables, StepTensors
from .._compat import foreach_copy, profile_range
from ..backward.buckets import BackwardBucket, BackwardLayout
from ..executors.assembly import make_executors
from ..executors.base import Bucket, DeviceContext, Executor
from ..executors.grad_norm import GradNormExecutor, GradNormReduction
from ..executors.grad_presence import GradPresence
from ..executors.update_stats import UpdateStats
from ..observable_dict import ObservableDict, ObservableState
from ..rule import PARAM
from ..state.offload.staging import make_kernel_state
from ..tracing.grad_clipping import PARAM_GRAD_NORM_SQUARED
from .grad_placement import GradPlacementTracker
from .gradients import GradCollector, GradPointerTable, LocalGrads
from .guards import OptimizerState, ParamGroupGuard, TensorMetadataGuard
from .hyperparameters import Hyperparameters
from .param_info import ParamGroup, ParamInfo
from .rank_agreement import RankAgreement

_PARAMETERS_PER_GUARD = 256
"""The metadata of this many parameters stays in the CPU's cache from one check to the next."""


class DistributedContext(NamedTuple):
    """What the ranks have agreed on. It outlives a plan that one rank replaces alone."""

    agreement: RankAgreement
    placement_tracker: GradPlacementTracker
    stage_group: MeshDimGroup | None
    """The ranks of `grad_norm_group`, if the optimizer clips or skips."""


class DevicePlan:
    """The tables and buckets of the parameters on one device.

    Attributes:
        buckets: every parameter is in one. Each can run alone, once the gradient norms are known.
        executors: they run all of the buckets, with communication overlapped.
        backward_buckets: with `step_in_backward`, these are both the buckets and the executors.
        is_valid_flag: a CUDA graph checks it before it touches any other memory of the plan.
    """

    def __init__(
        self,
        parameters: Sequence[ParamInfo],
        state: OptimizerState,
        hyperparameters: Hyperparameters,
        backend: type[KernelBatch],
        distributed: DistributedContext,
    ) -> None:
        device, group = parameters[0].device, parameters[0].group
        _check_rules(parameters, hyperparameters)
        self.backend, self.tables = backend, _make_tables(parameters, hyperparameters)
        self._move_counters_to_table(parameters, state)
        self.device_guard = torch.cuda.device(device if device.type == "cuda" else -1)  # -1 selects no device
        self.grad_presence = GradPresence(parameters, self.tables)
        self.update_stats = UpdateStats(parameters, self.tables) if parameters[0].modes.track_update_stats else None
        kernel_state, steps_in_backward = make_kernel_state(parameters, state), parameters[0].modes.step_in_backward
        self.backward_layout = BackwardLayout(parameters, state, kernel_state) if steps_in_backward else None
        self._staging_streams = self.backward_layout.staging_streams if self.backward_layout else []
        stream_indices = distributed.agreement.random_stream_indices
        self.context = context = DeviceContext(parameters, kernel_state, self.tables, backend, stream_indices)
        self.grad_norm, clips = None, group["max_grad_norm"] is not None
        with self.device_guard:
            if clips or group["skip_nonfinite"]:
                self.grad_norm = GradNormExecutor(parameters, context, clips, distributed.stage_group)
            self.backward_buckets = self.backward_layout.make_buckets(context) if self.backward_layout else []
            buckets: Sequence[BackwardBucket] = self.backward_buckets
            self.executors: Sequence[Executor]
            self.buckets: Sequence[Bucket]
            self.executors, self.buckets = (buckets, buckets) if buckets else make_executors(parameters, context)
        self.param_grad_norms = None
        if not clips and all(parameter.clips_own_grad_norm for parameter in parameters):
            self.param_grad_norms = self.tables.counters[self.tables.counter_names.index(PARAM_GRAD_NORM_SQUARED)]
        self._workspace_nbytes = max(executor.workspace_nbytes for executor in self.executors)

        self.is_valid_flag = torch.ones((), dtype=torch.bool, device=device)
        self.grad_collector = GradCollector(parameters, distributed.placement_tracker)
        self.grad_pointer_table = GradPointerTable(self.tables.grad_pointers[1:])
        self._tensors = [parameter.tensor for parameter in parameters]
        self._has_dtensors = any(isinstance(tensor, DTensor) for tensor in self._tensors)

    def __str__(self) -> str:
        sizes = f"{len(self.buckets)} buckets and {self._workspace_nbytes:,} bytes of workspace"
        return f"{self.backend.name} backend on {self.tables.device} with {sizes}"

    def _move_counters_to_table(self, parameters: Sequence[ParamInfo], state: OptimizerState) -> None:
        """Make each counter in the state a view of the table, so that one launch can advance them all."""
        views, values, destinations = [], [], []
        for name, row in zip(self.tables.counter_names, self.tables.counters, strict=True):
            for parameter, view in zip(parameters, row[1:].unbind(), strict=True):
                if name in parameter.saved_counter_names:
                    param_state = state[parameter.tensor]
                    views.append(view)
                    values.append(
                        torch.as_tensor(param_state[name], dtype=torch.float64, device=row.device).reshape(())
                    )
                    destinations.append((param_state, name))
        foreach_copy(views, values)
        # The state changes after the copy, in case of an interrupt.
        for (param_state, name), view in zip(destinations, views, strict=True):
            param_state[name] = view

    def make_step_tensors(self, grads: LocalGrads) -> StepTensors:
        workspace = self.context.allocate_workspace(self._workspace_nbytes) if self._workspace_nbytes else None
        # Slot 0 has no parameter, and must not count as lacking a gradient.
        return StepTensors([self.is_valid_flag, *grads.tensors], 0 in grads.pointers, workspace)

    def upload_bucket_pointers(self, slots: range, pointers: list[int]) -> None:
        """FSDP2 gives a gradient to every rank or to none, so the ranks need not compare these."""
        self.grad_pointer_table.upload_slice(slots.start - 1, pointers)
        if self.tables.active_flags is not self.tables.grad_pointers:
            self.tables.active_flags[slots.start : slots.stop].copy_(
                self.tables.grad_pointers[slots.start : slots.stop]
            )

    def reset_sums(self) -> None:
        if self.update_stats:
            self.update_stats.begin_step()
        if self.param_grad_norms is not None:
            self.param_grad_norms.zero_()

    def fork_staging_streams(self) -> None:
        for stream in self._staging_streams:
            stream.wait_for_current_stream()

    def join_staging_streams(self) -> None:
        for stream in self._staging_streams:
            stream.make_current_stream_wait()

    def increment_versions(self, grad_pointers: list[int]) -> None:
        self.increment_tensor_versions(list(itertools.compress(self._tensors, grad_pointers)))

    def increment_tensor_versions(self, updated: list[Tensor]) -> None:
        """Kernels write through raw pointers. Tell autograd, so that a pending backward pass raises."""
        if self._has_dtensors:  # A DTensor and its local shard count their versions separately.
            updated = updated + [get_dtensor_local(tensor) for tensor in updated if type(tensor) is DTensor]
        torch.autograd.graph.increment_version(updated)


def _check_rules(parameters: Sequence[ParamInfo], hyperparameters: Hyperparameters) -> None:
    """Catch the mistakes in a user's rule that tracing alone cannot."""
    for programs, parameter in {tuple(parameter.programs): parameter for parameter in parameters}.items():
        if not any(field.name == PARAM for p in programs for phase in p.phases for field, _ in phase.stores):
            raise ValueError(f"The rule {parameter.recipe.label!r} never updates the parameter; call step.descend().")
        for program in programs:
            for name in set(program.list_inputs("hyperparameter")).difference(hyperparameters.names):
                raise ValueError(
                    f"The rule reads hyperparameter {name!r}, but the dynamic options in OPTIONS are "
                    f"{hyperparameters.names}. Read a static option in _recipe, and make it a field of the rule."
                )
            for name in set(program.list_inputs("counter")).difference(parameter.counter_names):
                raise ValueError(f"The rule reads ops.counter({name!r}), but never assigns step.counters[{name!r}].")


def _make_tables(parameters: Sequence[ParamInfo], hyperparameters: Hyperparameters) -> DeviceTables:
    device = parameters[0].device
    counter_names = list(dict.fromkeys(name for parameter in parameters for name in parameter.counter_names))
    grad_pointers = upload([1] + [0] * len(parameters), torch.int64, device)
    return DeviceTables(
        hyperparameter_names=hyperparameters.names,
        hyperparameters=hyperparameters.tables[device],
        counter_names=counter_names,
        counters=torch.zeros((len(counter_names), len(parameters) + 1), dtype=torch.float64, device=device),
        grad_pointers=grad_pointers,
        active_flags=grad_pointers,
        grad_norm_squared=torch.zeros((), dtype=torch.float64, device=device),
    )


class StepPlan:
    def __init__(
        self,
        parameters: Sequence[ParamInfo],
        state: ObservableState,
        group_guard: ParamGroupGuard,
        hyperparameters: Hyperparameters,
        backends: Mapping[torch.device, type[KernelBatch]],
        distributed: DistributedContext,
    ) -> None:
        self.parameters, self.group_guard = parameters, group_guard
        self.hyperparameters, self.distributed = hyperparameters, distributed
        self.device_plans = [
            DevicePlan([p for p in parameters if p.device == device], state, hyperparameters, backend, distributed)
            for device, backend in sorted(backends.items(), key=lambda item: str(item[0]))
        ]
        norms = [device_plan.tables.grad_norm_squared for device_plan in self.device_plans if device_plan.grad_norm]
        self._grad_norm_reduction = GradNormReduction(norms, distributed.agreement, distributed.stage_group)
        self.update_stats = [plan.update_stats for plan in self.device_plans if plan.update_stats]
        param_grad_norms = [plan.param_grad_norms for plan in self.device_plans if plan.param_grad_norms is not None]
        self._param_grad_norms = param_grad_norms if len(param_grad_norms) == len(self.device_plans) else []
        self._tensor_guards: list[TensorMetadataGuard] | None = [
            TensorMetadataGuard(parameters[start : start + _PARAMETERS_PER_GUARD], state)
            for start in range(0, len(parameters), _PARAMETERS_PER_GUARD)
        ]
        self._state = state
        # The reference is weak, or the state would outlive its optimizer until a garbage collection.
        state.on_change = functools.partial(_invalidate_plan, weakref.ref(self))
        for parameter in parameters:
            state[parameter.tensor].on_change = state.on_change
            state[parameter.tensor].observed_keys = {*parameter.state_specs, *parameter.saved_counter_names}

    def list_collectives(self) -> list[Collective]:
        collectives = []
        for device_plan in self.device_plans:
            collectives += device_plan.grad_presence.collectives
            collectives += device_plan.grad_norm.collectives if device_plan.grad_norm else []
        executors = (executor for device_plan in self.device_plans for executor in device_plan.executors)
        collectives += self._grad_norm_reduction.collectives
        collectives += [collective for executor in executors for collective in executor.collectives]
        return collectives + [collective for stats in self.update_stats for collective in stats.collectives]

    def get_invalid_reason(self, groups: Sequence[ParamGroup], state: OptimizerState) -> str | None:
        """Return why the plan no longer describes the optimizer, or None if it does."""
        if not self.group_guard.check(groups):
            return "the parameter groups or their options changed"
        if self._tensor_guards is None or state is not self._state:
            return "the state was replaced"
        if not all(map(TensorMetadataGuard.check, self._tensor_guards)):
            return "the data pointer, dtype or strides of a parameter or of its state changed"
        return None

    def invalidate(self) -> None:
        """Release the state, and make CUDA graphs fail where they would write to memory that has been freed."""
        if self._tensor_guards is not None:
            self._tensor_guards = None
            for device_plan in self.device_plans:
                device_plan.is_valid_flag.fill_(False)

    def collect_grads(self) -> list[LocalGrads] | None:
        """Return each device's gradients, or None if a gradient's dtype or strides are not the planned ones."""
        all_grads = [device_plan.grad_collector.collect() for device_plan in self.device_plans]
        return None if None in all_grads else list(filter(None, all_grads))

    def reset_sums(self) -> None:
        """Call this once in a step, before its first bucket runs."""
        for device_plan in self.device_plans:
            device_plan.reset_sums()

    def compute_clipped_grad_norm(self) -> Tensor | None:
        """Return the norm of all gradients, if `max_param_grad_norm` has measured every one of them."""
        if not self._param_grad_norms:
            return None
        sums = [norms.sum().to(self._param_grad_norms[0].device) for norms in self._param_grad_norms]
        return functools.reduce(torch.add, sums).sqrt().float()

    def run(self, groups: Sequence[ParamGroup], all_grads: Sequence[LocalGrads]) -> Tensor | None:
        """Update the parameters that have `all_grads`. Return the squared global norm, if it clips or skips by it."""
        self.hyperparameters.update(groups)
        self._check_grad_placements()
        all_tensors = list(map(DevicePlan.make_step_tensors, self.device_plans, all_grads))
        for device_plan, grads, tensors in zip(self.device_plans, all_grads, all_tensors, strict=True):
            with device_plan.device_guard, profile_range("shardstep::prepare_grads"):
                device_plan.grad_collector.redistribute(grads)
                device_plan.grad_pointer_table.upload(grads.pointers)
                device_plan.grad_presence.update(device_plan.grad_collector.receive_only_indices)
                if device_plan.grad_norm:
                    device_plan.grad_norm.run(tensors)
        grad_norm_squared = self._grad_norm_reduction.run()
        for device_plan, tensors in zip(self.device_plans, all_tensors, strict=True):
            with device_plan.device_guard:
                device_plan.fork_staging_streams()
                for executor in device_plan.executors:
                    executor.run(tensors)
                device_plan.join_staging_streams()
        return grad_norm_squared

    def _check_grad_placements(self) -> None:
        tracker = self.distributed.placement_tracker
        is_first_step = tracker.is_first_step
        try:
            tracker.check_consistency()
        except ValueError:
            # After the first step, the ranks that have not noticed the mismatch wait in this collective.
            for device_plan in () if is_first_step else self.device_plans:
                device_plan.grad_presence.update(range(len(device_plan.tables.grad_pointers) - 1))
            raise


def _invalidate_plan(plan_reference: weakref.ref[StepPlan], changed: ObservableDict) -> None:
    if plan := plan_reference():
        plan.invalidate()
