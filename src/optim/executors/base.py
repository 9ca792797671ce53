"""Buckets and executors, and the per-device context that they are built from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from ...dist.collectives import MeshDimGroup
from ...dist.consistency import Collective
from ...dist.sharding import StridedView
from ...kernels import ops
from ...kernels.backends.base import KernelBatch
from ...kernels.ops import Field
from ...kernels.program import Program, partition_graph
from ...kernels.runtime.multi_tensor_apply import MultiTensorApply, ReductionGroup, VectorSums
from ...kernels.runtime.strides import round_up
from ...kernels.runtime.work_items import DeviceTables, MemorySource, Operand, StepTensors, WorkItem
from ..planning.operands import make_work_item
from ..planning.param_info import ParamInfo


class Executor(Protocol):
    """Runs one bucket, or several with their communication overlapped."""

    workspace_nbytes: int
    """The plan allocates the workspace before the first update, so that running out of memory changes nothing."""
    collectives: list[Collective]
    """In the order in which `run` issues them."""

    def run(self, tensors: StepTensors) -> None: ...


class Bucket(Executor, Protocol):
    """The complete update of some parameters, communication included. It can run alone, on the current stream."""

    @property
    def parameters(self) -> Sequence[ParamInfo]: ...


class DeviceContext:
    """The tables, backend and state of the parameters on one device."""

    def __init__(
        self,
        parameters: Sequence[ParamInfo],
        state: Mapping[Tensor, dict[str, Any]],
        tables: DeviceTables,
        backend: type[KernelBatch],
        random_stream_indices: Mapping[Tensor, int],
    ) -> None:
        self.tables, self.backend, self._random_stream_indices = tables, backend, random_stream_indices
        self.slots = {parameter: slot for slot, parameter in enumerate(parameters, 1)}
        self.states = {parameter: state[parameter.tensor] for parameter in parameters}

    def make_work_item(self, parameter: ParamInfo, program: Program, **options: Any) -> WorkItem:
        stream_index = self._random_stream_indices.get(parameter.tensor, parameter.param_index)
        return make_work_item(
            parameter, program, self.slots[parameter], self.states[parameter], stream_index, **options
        )

    def make_apply(
        self, reduction_groups: Sequence[ReductionGroup], vector_sums: Sequence[VectorSums] = ()
    ) -> MultiTensorApply:
        return MultiTensorApply(reduction_groups, self.tables, self.backend, vector_sums)

    def allocate_workspace(self, nbytes: int) -> Tensor:
        """Allocate for one step only, so that the forward and backward passes can reuse the memory."""
        return torch.empty(round_up(nbytes, 16), dtype=torch.uint8, device=self.tables.device)


def list_apply_collectives(apply: MultiTensorApply) -> list[Collective]:
    all_reduces = apply.list_all_reduces()
    return [Collective(cast(MeshDimGroup, group), f"all-reduce of {count} sums") for group, count in all_reduces]


def get_shard_groups(parameter: ParamInfo) -> list[MeshDimGroup]:
    """Return the process group of each mesh dimension that shards `parameter`."""
    return parameter.layout.get_groups(parameter.layout.spec.sharded_mesh_dims)


def make_copy(
    dtype: torch.dtype,
    source: StridedView,
    target: StridedView,
    bases: Sequence[MemorySource | Callable[[], Tensor]] = (MemorySource.WORKSPACE,) * 2,
) -> ReductionGroup:
    program = partition_graph(stores=((Field("target", dtype), ops.load(Field("source", dtype))),))
    operands = {
        "source": Operand(bases[0], source.offset, source.strides),
        "target": Operand(bases[1], target.offset, target.strides),
    }
    return ReductionGroup.from_item(WorkItem(program, source.shape, operands))


def make_addition(dtype: torch.dtype, source: StridedView, target: StridedView) -> ReductionGroup:
    """Return the work that adds one view of the workspace to another."""
    source_field, target_field = Field("source", dtype), Field("target", dtype)
    program = partition_graph(stores=((target_field, ops.load(target_field) + ops.load(source_field)),))
    return ReductionGroup.from_item(make_copy(dtype, source, target).items[0]._replace(program=program))
