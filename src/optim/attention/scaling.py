"""Multiplies rows of parameters, and of their master weights, by clipping factors that are in device memory."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...dist.sharding import ShardLayout, StridedView
from ...kernels import ops
from ...kernels.ops import Field
from ...kernels.program import Program, partition_graph
from ...kernels.runtime.multi_tensor_apply import ReductionGroup
from ...kernels.runtime.work_items import StepTensors, WorkItem
from ...kernels.stochastic_rounding import generate_random_bits, round_stochastically
from ..executors.base import DeviceContext
from ..executors.elementwise import partition_all_gathers
from ..executors.zero_all_gather import ZeroAllGather
from ..planning.param_info import ParamInfo
from ..planning.step_plan import DevicePlan, StepPlan
from ..rule import PARAM, STEP_COUNT
from ..state.offload.staging import make_kernel_state
from ..tracing.master_weights import MasterFormat, load_master_weight, store_master_weight

_FACTOR = "clipping_factor"


class ScaledSlice(NamedTuple):
    """The global indices of one dimension of a parameter that one factor scales."""

    dim: int
    indices: range
    factor_index: int
    takes_square_root: bool


@functools.cache
def trace_scaling(dtype: torch.dtype, master_format: MasterFormat | None, stochastic_rounding: bool) -> Program:
    """Return the program that scales a slice. With a factor of 1, its memory is neither read nor written."""
    param, factor = Field(PARAM, dtype), ops.hyperparameter(_FACTOR)
    multiplier = ops.where(ops.constant("takes_square_root") > 0.0, ops.sqrt(factor), factor)
    if master_format:
        stores = store_master_weight(param, master_format, load_master_weight(param, master_format) * multiplier)
    else:
        scaled = ops.load(param) * multiplier
        if stochastic_rounding and dtype != torch.float32:
            # The step has just rounded with the bits of this count. Negating it gives bits that no step uses.
            bits = generate_random_bits(ops.constant("random_stream"), -1.0 - ops.counter(STEP_COUNT), PARAM)
            scaled = round_stochastically(scaled, dtype, bits)
        stores = {param: scaled}
    return partition_graph(stores=tuple(stores.items()), predicate=factor < 1.0)


def _use_full_replica(parameter: ParamInfo) -> ParamInfo:
    """Under ZeRO, every rank can scale its full replica and skip the all-gather, unless master weights are sharded."""
    if parameter.is_zero_replica and not parameter.master_format:
        return dataclasses.replace(parameter, layout=ShardLayout.from_shape(parameter.layout.shape))
    return parameter


def _make_narrowed_view(
    shape: tuple[int, ...], dim: int, indices: range, offset: int, strides: Sequence[int]
) -> StridedView:
    narrowed_shape = (*shape[:dim], len(indices), *shape[dim + 1 :])
    return StridedView(offset + indices.start * strides[dim], narrowed_shape, tuple(strides))


def _make_work_items(parameter: ParamInfo, slices: Sequence[ScaledSlice], context: DeviceContext) -> Iterator[WorkItem]:
    layout = parameter.layout
    program = trace_scaling(parameter.tensor.dtype, parameter.master_format, parameter.group["stochastic_rounding"])
    for dim, indices, factor_index, takes_square_root in () if 0 in layout.local_shape else slices:
        shard = layout.shard_ranges[dim]
        local_indices = range(
            max(indices.start, shard.start) - shard.start, min(indices.stop, shard.stop) - shard.start
        )
        if local_indices:
            narrow = functools.partial(_make_narrowed_view, layout.local_shape, dim, local_indices)
            constants = {"takes_square_root": float(takes_square_root)}
            item = context.make_work_item(parameter, program, constants=constants, narrow=narrow)
            yield item._replace(group_index=factor_index)


class SliceScaler:
    """Scales the local parts of slices on one device.

    Each slice is a work item, whose row in the table of hyperparameters is its factor.
    """

    def __init__(
        self, slices: Mapping[Tensor, Sequence[ScaledSlice]], factor_count: int, plan: StepPlan, device_plan: DevicePlan
    ) -> None:
        self._device_plan, device = device_plan, device_plan.tables.device
        self._factors = torch.ones(factor_count, dtype=torch.float64, device=device)
        # A parameter without a gradient is clipped too.
        active_flags = torch.ones_like(device_plan.tables.grad_pointers)
        tables = dataclasses.replace(
            device_plan.tables,
            hyperparameter_names=(_FACTOR,),
            hyperparameters=self._factors.unsqueeze(1),
            grad_pointers=active_flags,
            active_flags=active_flags,
        )
        # Listing all of the device's parameters keeps their slots, which index the plan's step counts.
        parameters = list(map(_use_full_replica, device_plan.context.slots))
        # With step_in_backward, the plan's own context may point at staging buffers.
        state = make_kernel_state(parameters, plan._state)
        stream_indices = plan.distributed.agreement.random_stream_indices
        self._context = context = DeviceContext(parameters, state, tables, device_plan.backend, stream_indices)

        scaled = [parameter for parameter in parameters if parameter.tensor in slices]
        self._tensors = [parameter.tensor for parameter in scaled]
        items = (item for p in scaled for item in _make_work_items(p, slices[p.tensor], context))
        with device_plan.device_guard:
            self._scale = context.make_apply([ReductionGroup.from_item(item) for item in items])
            self._all_gathers = [ZeroAllGather(partition, context) for partition in partition_all_gathers(scaled)]
        self._workspace_nbytes = max((all_gather.workspace_nbytes for all_gather in self._all_gathers), default=0)

    def run(self, factors: Tensor) -> None:
        with self._device_plan.device_guard:
            workspace = self._context.allocate_workspace(self._workspace_nbytes) if self._all_gathers else None
            self._factors.copy_(factors)
            self._scale.run(StepTensors())
            for all_gather in self._all_gathers:
                all_gather.run(StepTensors(workspace=workspace))
        self._device_plan.increment_tensor_versions(self._tensors)
