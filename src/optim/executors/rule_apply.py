"""Runs one rule of each of several parameters: their work items, and the buffers of their row and column values."""

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...dist.collectives import MeshDimGroup
from ...dist.matrix.owner_assignment import get_candidate_ranks
from ...dist.matrix.splits import MatrixIndex
from ...dist.matrix.vectors import list_local_matrices, list_vector_replica_dims
from ...dist.sharding import StridedView, round_up
from ...kernels.program import Program
from ...kernels.runtime.multi_tensor_apply import ReductionGroup, VectorSums
from ...kernels.runtime.work_items import Operand, WorkItem
from ...kernels.vectors import VECTOR_PASSES, Pass, lower_program
from ..planning.operands import get_local_state
from ..planning.param_info import ParamInfo
from ..rule import SLOT_INDICES, is_state
from .base import DeviceContext, get_shard_groups, list_apply_collectives

_VECTOR_ALIGNMENT = 8
_VECTOR_PASS_LEVELS = {kernel_pass: level for level, kernel_pass in VECTOR_PASSES.items()}


class BoundRule(NamedTuple):
    """One of a parameter's programs, and the temporary memory that it accesses."""

    parameter: ParamInfo
    program: Program
    staged_offset: int = 0
    slot_indices: Tensor | None = None
    """With row selection, each row's index in the staged shard, or -1."""

    @property
    def is_after_transform(self) -> bool:
        return self.parameter.is_after_transform(self.program)


class RuleApply:
    """One `MultiTensorApply` for `rules`. A program with row or column values becomes several items for each matrix.

    Attributes:
        vectors: for each rule, its temporary row and column values by field name.
    """

    def __init__(self, rules: Sequence[BoundRule], context: DeviceContext) -> None:
        self._context = context
        self.vectors, vector_sums = _allocate_vectors(rules, context.tables.device)
        groups = [
            group
            for rule, vectors in zip(rules, self.vectors, strict=True)
            for group in (
                self._make_vector_groups(rule, vectors) if rule.program.vector_levels else self._make_groups(rule)
            )
        ]
        apply = context.make_apply(groups, vector_sums)
        self.run, self.collectives = apply.run, list_apply_collectives(apply)

    def _make_groups(self, rule: BoundRule) -> list[ReductionGroup]:
        """After a transform, each declared matrix has its own sums. A batched convolution's matrices share theirs."""
        parameter, program, layout = rule.parameter, rule.program, rule.parameter.layout
        make_item = functools.partial(
            self._context.make_work_item, parameter, program, staged_offset=rule.staged_offset
        )
        if not rule.is_after_transform:
            return [ReductionGroup.from_item(make_item(), get_shard_groups(parameter))]
        matrices = parameter.matrix_spec.matrices
        if len(matrices.indices) == 1 or parameter.matrix_spec.is_batched_convolution:
            constants = _compute_constants(rule, matrices.indices[0]) | {"numel": parameter.tensor.numel() or 1}
            item = make_item(constants=constants)
            return [ReductionGroup.from_item(item, get_shard_groups(parameter))]

        rank_groups, groups = layout.get_groups(get_candidate_ranks(layout.spec, matrices).split_mesh_dims), []
        for matrix in matrices.indices:
            constants = _compute_constants(rule, matrix)
            items = [
                make_item(constants=constants, narrow=functools.partial(matrices.get_shard_view, matrix_slice))
                for matrix_slice in matrices.get_slices(matrix, layout.shard_ranges)
            ]
            if items or (rank_groups and program.totals):
                groups.append(ReductionGroup(program, items, rank_groups))
        return groups

    def _make_vector_groups(self, rule: BoundRule, vectors: Mapping[str, Tensor]) -> list[ReductionGroup]:
        parameter, programs = rule.parameter, lower_program(rule.program).programs
        matrices = list_local_matrices(parameter.vector_matrices, parameter.layout.shard_ranges)
        replica_groups = _get_vector_replica_groups(parameter)
        scopes = [[matrix] for matrix in matrices] if rule.is_after_transform else [matrices]
        rank_groups = replica_groups if rule.is_after_transform else get_shard_groups(parameter)
        groups = []
        for scope in scopes:
            items = []
            for kernel_pass, program in programs.items():
                if kernel_pass == Pass.COUNTERS:
                    view = StridedView(0, (0,), (1,))
                    constants = _compute_constants(rule, (scope or parameter.vector_matrices.indices)[0])
                    item = self._context.make_work_item(parameter, program, constants=constants, narrow=view)
                    items.append(item._replace(launch_order=(kernel_pass,)))
                    continue
                # Quantized state is addressed by block, so one item covers the shard.
                for matrix in scope[:1] if program.blocking else scope:
                    items += self._make_matrix_items(rule, kernel_pass, matrix, vectors)
            groups.append(ReductionGroup(rule.program, items, rank_groups, replica_groups))
        return groups

    def _make_matrix_items(
        self, rule: BoundRule, kernel_pass: Pass, matrix: MatrixIndex, vectors: Mapping[str, Tensor]
    ) -> list[WorkItem]:
        parameter, lowered, shard_ranges = (
            rule.parameter,
            lower_program(rule.program),
            rule.parameter.layout.shard_ranges,
        )
        program, matrices, operands = lowered.programs[kernel_pass], parameter.vector_matrices, {}
        for name in lowered.vector_fields.keys() & {field.name for field in program.fields}:
            view = parameter.get_vector_layout(lowered.vector_fields[name].level).get_broadcast_view(
                matrix, shard_ranges
            )
            tensors = self._context.states[parameter] if is_state(name) else vectors
            operands[name] = Operand(functools.partial(get_local_state, tensors, name), view.offset, view.strides)
        make_item = functools.partial(
            self._context.make_work_item,
            parameter,
            program,
            staged_offset=rule.staged_offset,
            constants=_compute_constants(rule, matrix),
            shard_operands=operands,
        )
        if level := _VECTOR_PASS_LEVELS.get(kernel_pass):
            view = parameter.get_vector_layout(level).get_matrix_view(matrix, shard_ranges)
            return [make_item(narrow=view)._replace(launch_order=(kernel_pass,))]
        if program.blocking:
            return [
                make_item()._replace(column_length=len(shard_ranges[matrices.row_dim]), launch_order=(kernel_pass,))
            ]
        items = []
        for index, matrix_slice in enumerate(matrices.get_slices(matrix, shard_ranges)):
            item = make_item(narrow=functools.partial(matrices.get_shard_view, matrix_slice))
            if program.sum_level:
                item = item._replace(row_length=math.prod(item.shape[2:]), column_length=math.prod(item.shape[:2]))
            # Slices of one matrix may add to the same sums, so they must not run concurrently.
            items.append(item._replace(launch_order=(kernel_pass, index if program.sum_level else 0)))
        return items


def _compute_constants(rule: BoundRule, matrix: MatrixIndex) -> dict[str, float]:
    parameter = rule.parameter
    row_count, column_count = shape = parameter.vector_matrices.get_shape(matrix)
    constants: dict[str, float] = {"row_count": row_count or 1, "column_count": column_count or 1}
    if rule.is_after_transform:  # "numel" counts the elements that `ops.total` spans.
        constants |= {"numel": math.prod(shape) or 1, **parameter.matrix_transform.compute_constants(parameter, shape)}
    return constants


def _get_vector_replica_groups(parameter: ParamInfo) -> list[MeshDimGroup]:
    return parameter.layout.get_groups(list_vector_replica_dims(parameter.layout.spec, parameter.vector_matrices))


def _allocate_vectors(
    rules: Sequence[BoundRule], device: torch.device
) -> tuple[list[dict[str, Tensor]], list[VectorSums]]:
    """The sums of one phase over the same ranks share a buffer, and therefore an all-reduce."""
    all_vectors: list[dict[str, Tensor]] = [{} for _ in rules]
    requests = collections.defaultdict[tuple[int, tuple[MeshDimGroup, ...]], list[tuple[int, str, int]]](list)
    for rule_index, (parameter, program, _, slot_indices) in enumerate(rules):
        lowered = lower_program(program) if program.vector_levels else None
        for name, field in lowered.vector_fields.items() if lowered else ():
            assert lowered is not None
            numel = math.prod(parameter.get_vector_layout(field.level).get_local_shape(parameter.layout.shard_ranges))
            if name in lowered.sum_phases:
                key = lowered.sum_phases[name], tuple(_get_vector_replica_groups(parameter))
                requests[key].append((rule_index, name, numel))
            elif name == SLOT_INDICES and slot_indices is not None:
                all_vectors[rule_index][name] = slot_indices
            elif not is_state(name):
                all_vectors[rule_index][name] = torch.zeros(numel, dtype=field.dtype, device=device)
    vector_sums = []
    for (phase_index, rank_groups), entries in sorted(requests.items()):
        sizes = [round_up(numel, _VECTOR_ALIGNMENT) for _, _, numel in entries]
        buffer = torch.zeros(sum(sizes), dtype=torch.float32, device=device)
        vector_sums.append(VectorSums(phase_index, rank_groups, buffer))
        for (rule_index, name, numel), vector in zip(entries, buffer.split_with_sizes(sizes), strict=True):
            all_vectors[rule_index][name] = vector[:numel]
    return all_vectors, vector_sums
