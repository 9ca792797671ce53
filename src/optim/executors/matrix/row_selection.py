"""Selects the rows with the greatest scores in each window, identically on every rank that holds a part of a matrix."""

import functools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.distributed import ReduceOp
from torch.nn import functional

from ....dist.consistency import Collective
from ....dist.matrix.selection import WINDOW_LENGTH, CompactLayout
from ....dist.matrix.vectors import VectorLayout, list_local_matrices
from ....dist.sharding import ShardRanges
from ....kernels.runtime.transfers import copy_to_device
from ....kernels.runtime.work_items import StepTensors
from ....kernels.vectors import lower_program
from ...planning.param_info import ParamInfo
from ..base import DeviceContext
from ..rule_apply import BoundRule, RuleApply


class RowSelection:
    """Selects rows by the scores that the first rules computed, and runs the rules that stage these rows.

    Attributes:
        rules: `first_rules`, with the `slot_indices` of the parameters that have a selection.
    """

    def __init__(
        self, first_rules: Sequence[BoundRule], vectors: Sequence[Mapping[str, Tensor]], context: DeviceContext
    ) -> None:
        indices = [index for index, rule in enumerate(first_rules) if rule.parameter.matrix_spec.selection]
        # The scores are the last sum, because no store depends on them.
        scores = [vectors[index][list(lower_program(first_rules[index].program).sum_phases)[-1]] for index in indices]
        self._selector = _RowSelector([first_rules[index].parameter for index in indices], scores)
        self.rules, staging_rules = list(first_rules), []
        self._shared_shards: list[tuple[torch.dtype, int, int]] = []
        for index, slot_indices in zip(indices, self._selector.slot_indices, strict=True):
            rule = self.rules[index] = first_rules[index]._replace(slot_indices=slot_indices)
            parameter, selection = rule.parameter, rule.parameter.matrix_spec.selection
            staging_rules.append(rule._replace(program=parameter.programs[1]))
            if selection and selection.has_partial_window(parameter.layout.shard_ranges):
                numel = math.prod(selection.get_local_shape(parameter.layout.shard_ranges))
                self._shared_shards.append((parameter.matrix_transform.input_dtype, rule.staged_offset, numel))
        self._stage = RuleApply(staging_rules, context)
        self.collectives = self._selector.collectives + self._stage.collectives

    def run(self, tensors: StepTensors) -> None:
        self._selector.run()
        for dtype, offset, numel in self._shared_shards:  # Other ranks fill some of these slots.
            tensors.workspace.view(dtype).narrow(0, offset, numel).zero_()
        self._stage.run(tensors)


class _RowSelector:
    """Turns the `scores` of each of `parameters`, which are at least 0, into its `slot_indices`.

    Attributes:
        slot_indices: for each parameter, the index of each selected row in the staged shard, and -1 for the others.
    """

    def __init__(self, parameters: Sequence[ParamInfo], scores: Sequence[Tensor]) -> None:
        layout, device, sizes = parameters[0].layout, scores[0].device, [len(vector) for vector in scores]
        # The last entry pads short windows. Its score is 0 and it comes last, so it is never selected.
        self._scores = [*scores, scores[0].new_zeros(1)]
        self._all_slot_indices = torch.zeros(sum(sizes) + 1, dtype=torch.int32, device=device)
        self.slot_indices = self._all_slot_indices[:-1].split_with_sizes(sizes)
        positions, slots, offset = [], [], 0
        for parameter, size in zip(parameters, sizes, strict=True):
            assert parameter.matrix_spec.selection is not None
            param_positions, param_slots = _make_window_tables(
                parameter.matrix_spec.selection, parameter.layout.shard_ranges
            )
            positions.append(torch.where(param_positions < 0, sum(sizes), param_positions + offset))
            slots.append(param_slots)
            offset += size
        self._positions, self._slots = (
            copy_to_device(table, torch.empty_like(table, device=device))
            for table in (torch.cat(positions), torch.cat(slots))
        )
        # Replicas' gradients are not assumed to be bitwise equal, but their selections must be.
        self._replica_groups = layout.get_groups(layout.spec.replicated_mesh_dims)
        self.collectives = [Collective(group, f"all-reduce of {offset} scores") for group in self._replica_groups]

    def run(self) -> None:
        scores = torch.cat(self._scores)
        for group in self._replica_groups:
            # The bits of a float of at least 0 are ordered like it, and an integer maximum treats NaN consistently.
            group.all_reduce(scores.abs_().view(torch.int32), ReduceOp.MAX)
        order = scores.take(self._positions).argsort(dim=1, descending=True, stable=True)
        self._all_slot_indices.scatter_(0, self._positions.gather(1, order).view(-1), self._slots)


@functools.lru_cache(maxsize=64)
def _make_window_tables(selection: CompactLayout, shard_ranges: ShardRanges) -> tuple[Tensor, Tensor]:
    """Return each window's positions in the local vector, and the slot that each rank of a score gets, or -1."""
    vector_layout, dim = VectorLayout(selection, selection.selects_rows), selection.selected_dim
    arange = functools.partial(torch.arange, device="cpu")
    all_positions, all_slots = [arange(0)], [arange(0)]
    for matrix in list_local_matrices(selection, shard_ranges):
        split, view = selection.get_split(matrix), vector_layout.get_matrix_view(matrix, shard_ranges)
        positions = view.offset + arange(view.shape[0]).unsqueeze(1) * view.strides[0] + arange(view.shape[1])
        all_positions.append(functional.pad(positions.flatten(), (0, -split.size % WINDOW_LENGTH), value=-1))

        rows, slots_per_window = arange(len(all_positions[-1])), selection.count_slots(WINDOW_LENGTH)
        ranks = rows % WINDOW_LENGTH
        slots = rows // WINDOW_LENGTH * slots_per_window + ranks
        is_selected = (ranks < slots_per_window) & (slots < selection.count_slots(split.size))
        # No element of this shard uses the slots of other windows, so only their signs matter.
        shift = next(
            (run.shard_offset - run.matrix_offset for run in selection.list_runs(split, dim, shard_ranges[dim])), 0
        )
        all_slots.append(torch.where(is_selected, (slots + shift).clamp(min=0), -1))
    return torch.cat(all_positions).view(-1, WINDOW_LENGTH), torch.cat(all_slots).int()
