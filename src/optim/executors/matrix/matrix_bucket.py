"""One bucket of matrix parameters: momentum on the shards, the transform at the owners, and the update."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from ....dist.consistency import Collective
from ....dist.matrix.all_to_all_plan import (
    AllToAllPlan,
    AllToAllStage,
    CopySpec,
    is_no_op,
    list_owned_matrices,
    split_off_additions,
)
from ....dist.matrix.owner_assignment import MatrixBucket, ShardedMatrices
from ....dist.sharding import ShardLayout
from ....kernels.runtime.multi_tensor_apply import MultiTensorApply, ReductionGroup
from ....kernels.runtime.work_items import MemorySource, Operand, StepTensors, WorkItem
from ..._compat import profile_range
from ...planning.param_info import ParamInfo
from ..base import DeviceContext, make_addition, make_copy
from ..rule_apply import BoundRule, RuleApply
from ..zero_all_gather import ZeroAllGather
from .matrix_transform import MatrixTransform
from .row_selection import RowSelection


class MatrixTransformBucket:
    def __init__(
        self,
        bucket: MatrixBucket,
        sharded_matrices: Sequence[ShardedMatrices],
        all_parameters: Sequence[ParamInfo],
        context: DeviceContext,
    ) -> None:
        self.parameters = parameters = [all_parameters[index] for index in bucket.param_indices]
        layout, transform = parameters[0].layout, parameters[0].matrix_transform
        self._dtype = transform.dtype
        self._signature = repr(([parameter.layout.shape for parameter in parameters], bucket.owners, self._dtype))

        owned_ids = list_owned_matrices(bucket, layout.coordinate)
        layouts = [parameter.matrix_spec.transformed_matrices for parameter in parameters]
        shapes = [layouts[index].get_shape(layouts[index].indices[matrix_index]) for index, matrix_index in owned_ids]
        self.batch, self.batch_key = transform.make_batch(shapes, context.backend), (tuple(shapes), transform)
        output_offsets = dict(zip(owned_ids, self.batch.output_offsets, strict=True))
        plan = AllToAllPlan(bucket, sharded_matrices, layout.coordinate, output_offsets, self.batch.workspace_numel)

        rules = [BoundRule(p, p.programs[0], offset) for p, offset in zip(parameters, plan.shard_offsets, strict=True)]
        self._momentum = RuleApply(rules, context)
        has_selection = any(parameter.matrix_spec.selection for parameter in parameters)
        self._selection = RowSelection(rules, self._momentum.vectors, context) if has_selection else None
        self._all_to_alls = [_AllToAll(stage, layout, transform, context) for stage in plan.stages]
        assembly_copies, addition_rounds = split_off_additions(plan.assembly_copies)
        self._additions = [
            context.make_apply([make_addition(transform.input_dtype, *copy) for copy in copies])
            for copies in addition_rounds
        ]
        self._assemble = context.make_apply(
            [
                _make_assembly(parameters[matrix_id[0]], shape, assembly_copies[matrix_id], input_offset, context)
                for matrix_id, shape, input_offset in zip(owned_ids, shapes, self.batch.input_offsets, strict=True)
            ]
        )
        result_copies = [CopySpec(*copy[::-1]) for copies in plan.assembly_copies.values() for copy in copies]
        self._disassemble = _make_copies(result_copies, self._dtype, context)
        self._replica_groups = layout.get_groups(layout.spec.replicated_mesh_dims)
        self._replica_range = plan.replica_range
        rules = self._selection.rules if self._selection else rules
        self._update = RuleApply([rule._replace(program=rule.parameter.programs[-1]) for rule in rules], context)
        self._all_gather = ZeroAllGather(parameters, context)
        self.workspace_nbytes = max(plan.workspace_numel * self._dtype.itemsize, self._all_gather.workspace_nbytes)
        self.collectives = self.list_collectives(is_gather=True) + self.list_collectives(is_gather=False)

    def list_collectives(self, is_gather: bool) -> list[Collective]:
        """Return the collectives of `update_momentum` and `gather_to_owners`, or of `transform_and_apply`."""
        all_to_alls = self._all_to_alls if is_gather else reversed(self._all_to_alls)
        collectives = [all_to_all.describe_collective(self._signature, is_gather) for all_to_all in all_to_alls]
        if is_gather:
            collectives[:0] = self._momentum.collectives + (self._selection.collectives if self._selection else [])
        else:
            signature = f"all-reduce of {len(self._replica_range)} elements {self._signature}"
            collectives += [Collective(group, signature) for group in self._replica_groups]
            collectives += self._update.collectives + self._all_gather.collectives
        return collectives

    def run(self, tensors: StepTensors) -> None:
        self.update_momentum(tensors)
        self.gather_to_owners(tensors)
        self.transform_and_apply(tensors)

    def update_momentum(self, tensors: StepTensors) -> None:
        with profile_range("shardstep::update_momentum"):
            if tensors.has_missing_grad and (self._all_to_alls or self._replica_groups):
                tensors.workspace.zero_()  # Other ranks may have the gradient that this one lacks.
            self._momentum.run(tensors)
        if self._selection:
            with profile_range("shardstep::select_rows"):
                self._selection.run(tensors)

    def gather_to_owners(self, tensors: StepTensors) -> None:
        with profile_range("shardstep::gather_to_owners"):
            for all_to_all in self._all_to_alls:
                all_to_all.gather(tensors)
            for addition in self._additions:
                addition.run(tensors)
            self._assemble.run(tensors)

    def transform_and_apply(self, tensors: StepTensors) -> None:
        with profile_range("shardstep::matrix_transform"):
            self.batch.run(tensors.workspace)
        with profile_range("shardstep::scatter_to_shards"):
            self._scatter_to_shards(tensors)
        with profile_range("shardstep::matrix_update"):
            self._update.run(tensors)
        self._all_gather.run(tensors)

    def _scatter_to_shards(self, tensors: StepTensors) -> None:
        if self._replica_groups:  # Each replica writes the results that it owns, and an all-reduce adds them up.
            start, stop = self._replica_range.start, self._replica_range.stop
            update_buffer = tensors.workspace.view(self._dtype)[start:stop].zero_()
        self._disassemble.run(tensors)
        for all_to_all in reversed(self._all_to_alls):
            all_to_all.scatter(tensors)
        for group in self._replica_groups:
            group.all_reduce(update_buffer)


class _AllToAll:
    """The all-to-all along one mesh dimension, towards the owners and back."""

    def __init__(
        self, stage: AllToAllStage, layout: ShardLayout, transform: MatrixTransform, context: DeviceContext
    ) -> None:
        assert layout.mesh is not None
        mesh_dim, coordinate = stage.mesh_dim, layout.coordinate
        (self._group,), self._stage, self._dtype = layout.get_groups([mesh_dim]), stage, transform.dtype
        ranks = layout.mesh.mesh.movedim(mesh_dim, -1)[coordinate[:mesh_dim] + coordinate[mesh_dim + 1 :]].tolist()
        if ranks != dist.get_process_group_ranks(self._group.process_group):
            raise ValueError(
                f"Muon needs a mesh whose ranks ascend along each dimension, not {ranks}; use init_device_mesh."
            )
        self._pack = _make_copies(stage.pack_copies, transform.input_dtype, context)
        self._unpack = _make_copies([CopySpec(*copy[::-1]) for copy in stage.pack_copies], self._dtype, context)

    def describe_collective(self, signature: str, is_gather: bool) -> Collective:
        sizes = self._stage.input_split_sizes, self._stage.output_split_sizes
        return Collective(self._group, f"all-to-all {is_gather=} {signature}", *(sizes if is_gather else sizes[::-1]))

    def _get_buffers(self, tensors: StepTensors) -> tuple[Tensor, Tensor]:
        """Return the buffers on the shard's side and on the owner's side."""
        stage, workspace = self._stage, tensors.workspace.view(self._dtype)
        return (
            workspace.narrow(0, stage.input_offset, sum(stage.input_split_sizes)),
            workspace.narrow(0, stage.output_offset, sum(stage.output_split_sizes)),
        )

    def gather(self, tensors: StepTensors) -> None:
        self._pack.run(tensors)
        stage, (shard_buffer, owner_buffer) = self._stage, self._get_buffers(tensors)
        self._group.all_to_all(owner_buffer, shard_buffer, stage.output_split_sizes, stage.input_split_sizes)

    def scatter(self, tensors: StepTensors) -> None:
        stage, (shard_buffer, owner_buffer) = self._stage, self._get_buffers(tensors)
        self._group.all_to_all(shard_buffer, owner_buffer, stage.input_split_sizes, stage.output_split_sizes)
        self._unpack.run(tensors)


def _make_copies(copies: Sequence[CopySpec], dtype: torch.dtype, context: DeviceContext) -> MultiTensorApply:
    return context.make_apply([make_copy(dtype, *copy) for copy in copies if not is_no_op(copy)])


def _make_assembly(
    parameter: ParamInfo, shape: tuple[int, int], copies: Sequence[CopySpec], input_offset: int, context: DeviceContext
) -> ReductionGroup:
    """Return the work that assembles one owned matrix in the batch, through the transform's input program."""
    program = parameter.matrix_transform.trace_input_program(parameter)
    constants = parameter.matrix_transform.compute_constants(parameter, shape)
    # Slot 0 always runs, as it must on an owner that lacks the gradient. Only reading a counter needs the real slot.
    slot = context.slots[parameter] if program.list_inputs("counter") else 0
    items = []
    for source, target in copies:
        operands = {
            "source": Operand(MemorySource.WORKSPACE, source.offset, source.strides),
            "target": Operand(MemorySource.WORKSPACE, target.offset + input_offset, target.strides),
        }
        items.append(WorkItem(program, source.shape, operands, slot, parameter.group_index, constants))
    return ReductionGroup(program, items)
