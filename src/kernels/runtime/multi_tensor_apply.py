"""Runs many work items in batches, phase by phase, with the reductions between the phases."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..backends.base import KernelBatch
from ..fields import VECTOR_LEVELS
from ..program import Program, get_summand
from .transfers import upload
from .work_items import DeviceTables, ReductionBuffers, ReductionSlot, StepTensors, WorkItem


class RankGroup(Protocol):
    """A group of ranks that can sum a tensor in place. Equal groups compare equal, and all ranks sort them alike."""

    def all_reduce(self, tensor: Tensor, /) -> None: ...

    def __lt__(self, other: Any, /) -> bool: ...


class ReductionGroup(NamedTuple):
    """The scope of a full-tensor sum: `items` on this rank, and the corresponding items of `rank_groups`."""

    program: Program
    items: Sequence[WorkItem]
    rank_groups: Sequence[RankGroup] = ()
    vector_replica_groups: Sequence[RankGroup] = ()
    """Those of `rank_groups` whose ranks hold the same row and column values, which a sum counts only once."""

    @staticmethod
    def from_item(item: WorkItem, rank_groups: Sequence[RankGroup] = ()) -> ReductionGroup:
        return ReductionGroup(item.program, [item], rank_groups)


class VectorSums(NamedTuple):
    """The buffer to which the items add a phase's row and column sums, and the ranks over which it is then reduced."""

    phase_index: int
    rank_groups: Sequence[RankGroup]
    buffer: Tensor


class _Reduction(NamedTuple):
    bounds: Tensor
    totals: Tensor
    all_reduces: list[tuple[RankGroup, Tensor | None]]  # The indices into `totals`, or None for all.


class MultiTensorApply:
    """Batches work items, so that launches scale with the distinct programs and collectives with the rank groups.

    All ranks of a rank group must pass its reduction groups in the same order. Their items may differ.
    """

    def __init__(
        self,
        groups: Sequence[ReductionGroup],
        tables: DeviceTables,
        backend: type[KernelBatch],
        vector_sums: Sequence[VectorSums] = (),
    ) -> None:
        self._tables, self._backend, self._vector_sums = tables, backend, vector_sums
        self._phase_count = max((len(group.program.phases) for group in groups), default=0)
        slots = self._allocate_reductions(groups)

        by_signature = collections.defaultdict[Hashable, list[tuple[WorkItem, list[ReductionSlot]]]](list)
        for group, group_slots in zip(groups, slots, strict=True):
            for item, item_slots in zip(group.items, group_slots, strict=True):
                by_signature[item.launch_order, backend.get_signature(item)].append((item, item_slots))
        self._batches = [
            backend([item for item, _ in pairs], [item_slots for _, item_slots in pairs], self.reductions, tables)
            for pairs in sorted(by_signature.values(), key=lambda pairs: pairs[0][0].launch_order)
        ]

    def _allocate_reductions(self, groups: Sequence[ReductionGroup]) -> list[list[list[ReductionSlot]]]:
        """Assign each sum a range of partial sums, so that each phase's results are contiguous."""
        slots: list[list[list[ReductionSlot]]] = [[[] for _ in group.items] for group in groups]
        bounds = [0]
        phase_ranges, statistics = [], list[tuple[int, int, int]]()
        for phase_index in range(self._phase_count):
            start = len(bounds) - 1
            indices_by_rank_group = collections.defaultdict[RankGroup, list[int]](list)
            for group, group_slots in zip(groups, slots, strict=True):
                phases = group.program.phases
                for total in phases[phase_index].totals if phase_index < len(phases) else ():
                    total_index, partial_offset = len(bounds) - 1, bounds[-1]
                    for item, item_slots in zip(group.items, group_slots, strict=True):
                        item_slots.append(ReductionSlot(partial_offset, total_index))
                        if total in set(item.program.phases[phase_index].totals):
                            partial_offset += self._backend.count_partials(item, self._tables.device)
                    bounds.append(partial_offset)
                    if total.detail is not None:
                        statistics += [(total_index, item.slot, total.detail) for item in group.items[:1]]
                    sums_vector = get_summand(total).level in VECTOR_LEVELS
                    for rank_group in group.rank_groups if total.detail is None else ():
                        if not (sums_vector and rank_group in group.vector_replica_groups):
                            indices_by_rank_group[rank_group].append(total_index - start)
            phase_ranges.append((start, len(bounds) - 1, indices_by_rank_group))

        device = self._tables.device
        self.reductions = ReductionBuffers(
            torch.zeros(max(bounds[-1], 1), dtype=torch.float32, device=device),
            torch.zeros(max(len(bounds) - 1, 1), dtype=torch.float64, device=device),
        )
        self._statistic_indices = [upload(column, torch.int64, device) for column in zip(*statistics, strict=True)]
        self._reductions_by_phase = {
            phase_index: _Reduction(
                upload(bounds[start : end + 1], torch.int64, device),
                self.reductions.totals[start:end],
                [
                    (rank_group, None if len(indices) == end - start else upload(indices, torch.int64, device))
                    for rank_group, indices in sorted(indices_by_rank_group.items())
                ],
            )
            for phase_index, (start, end, indices_by_rank_group) in enumerate(phase_ranges)
            if end > start
        }
        return slots

    def list_all_reduces(self) -> list[tuple[RankGroup, int]]:
        """Return the rank group and the element count of each all-reduce, in the order of issue."""
        all_reduces = []
        for phase_index in range(self._phase_count):
            all_reduces += [(group, len(buffer)) for group, buffer in self._list_vector_all_reduces(phase_index)]
            if reduction := self._reductions_by_phase.get(phase_index):
                all_reduces += [
                    (rank_group, len(reduction.totals if indices is None else indices))
                    for rank_group, indices in reduction.all_reduces
                ]
        return all_reduces

    def _list_vector_all_reduces(self, phase_index: int) -> list[tuple[RankGroup, Tensor]]:
        phase_sums = (sums for sums in self._vector_sums if sums.phase_index == phase_index)
        return [(rank_group, sums.buffer) for sums in phase_sums for rank_group in sums.rank_groups]

    def run(self, tensors: StepTensors) -> None:
        if self._statistic_indices or (self._reductions_by_phase and tensors.has_missing_grad):
            self.reductions.partials.zero_()
        for sums in self._vector_sums:
            sums.buffer.zero_()
        for phase_index in range(self._phase_count):
            for batch in self._batches:
                if phase_index < len(batch.program.phases):
                    batch.run(phase_index, tensors)
            for rank_group, buffer in self._list_vector_all_reduces(phase_index) if self._vector_sums else ():
                rank_group.all_reduce(buffer)
            if phase_index in self._reductions_by_phase:
                self._reduce(self._reductions_by_phase[phase_index])
        if self._statistic_indices and (statistics := self._tables.statistics) is not None:
            total_indices, slots, columns = self._statistic_indices
            positions = torch.add(columns, slots, alpha=statistics.shape[1])
            statistics.view(-1).index_add_(0, positions, self.reductions.totals.index_select(0, total_indices))

    def _reduce(self, reduction: _Reduction) -> None:
        self._backend.add_partials(self.reductions.partials, reduction.bounds, reduction.totals)
        for rank_group, indices in reduction.all_reduces:
            if indices is None:
                rank_group.all_reduce(reduction.totals)
            else:
                selected = reduction.totals.index_select(0, indices)
                rank_group.all_reduce(selected)
                reduction.totals.index_copy_(0, indices, selected)
