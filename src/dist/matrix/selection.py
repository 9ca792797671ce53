"""The matrices that consist of the selected rows of a parameter's matrices.

A fixed number of rows is selected from each window of consecutive rows. They fill that window's slots, which are rows
of the compact matrix, so all sizes follow from shapes. A shard has all slots of each window that it overlaps. If
several shards share a window, each leaves zeros in the others' slots, and the owner adds them up.

With `selects_rows=False`, all of this applies to the columns.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass

from ..sharding import ShardRanges, round_up
from .splits import DimSplit, IndexRun, MatrixIndex, MatrixLayout

WINDOW_LENGTH = 64
"""Longer windows come closer to selecting among all rows. Shorter ones are shared by fewer shards."""


@dataclass(frozen=True)
class CompactLayout(MatrixLayout):
    """Its `indices` are those of the full matrices. Shapes and slices are those of the compact ones."""

    fraction: float
    selects_rows: bool

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def from_matrices(matrices: MatrixLayout, fraction: float, selects_rows: bool) -> CompactLayout:
        fields = matrices.shape, matrices.stack_dims, matrices.row_dim, matrices.rows, matrices.columns
        return CompactLayout(*fields, fraction, selects_rows)

    @property
    def selected_dim(self) -> int:
        return self.row_dim if self.selects_rows else self.row_dim + 1

    def get_split(self, matrix: MatrixIndex) -> DimSplit:
        return matrix.rows if self.selects_rows else matrix.columns

    def count_slots(self, row_count: int) -> int:
        """Return how many of a matrix's first `row_count` rows are selected. They must end where a window ends."""
        window_count, remainder = divmod(row_count, WINDOW_LENGTH)
        # 0.1 * 30 is slightly greater than 3.
        full, partial = (math.ceil(self.fraction * length * (1 - 1e-12)) for length in (WINDOW_LENGTH, remainder))
        return window_count * full + partial

    def get_shape(self, matrix: MatrixIndex) -> tuple[int, int]:
        row_count, column_count = super().get_shape(matrix)
        if self.selects_rows:
            return self.count_slots(row_count), column_count
        return row_count, self.count_slots(column_count)

    def list_runs(self, split: DimSplit, dim: int, shard_range: range) -> list[IndexRun]:
        if dim != self.selected_dim:
            return super().list_runs(split, dim, shard_range)
        return _list_slot_runs(self, shard_range)[split]

    def get_local_shape(self, shard_ranges: ShardRanges) -> tuple[int, ...]:
        shape, dim = super().get_local_shape(shard_ranges), self.selected_dim
        slot_count = sum(run.length for runs in _list_slot_runs(self, shard_ranges[dim]).values() for run in runs)
        return (*shape[:dim], slot_count, *shape[dim + 1 :])

    def has_partial_window(self, shard_ranges: ShardRanges) -> bool:
        """Return whether the shard holds only a part of any window."""
        shard_range = shard_ranges[self.selected_dim]
        splits = self.rows if self.selects_rows else self.columns
        bounds = (
            (split, split.count_below(index)) for split in splits for index in (shard_range.start, shard_range.stop)
        )
        return any(bound % WINDOW_LENGTH and bound != split.size for split, bound in bounds)


@functools.lru_cache(maxsize=4096)
def _list_slot_runs(layout: CompactLayout, shard_range: range) -> dict[DimSplit, list[IndexRun]]:
    """Return each split's slots in a shard. A shared window is a separate run, which is equal in all of its shards."""
    runs_by_split, shard_offset = dict[DimSplit, list[IndexRun]](), 0
    for split in layout.rows if layout.selects_rows else layout.columns:
        runs = runs_by_split[split] = []
        start, stop = split.count_below(shard_range.start), split.count_below(shard_range.start + len(shard_range))
        bounds = {min(round_up(index, WINDOW_LENGTH), split.size) for index in (start, stop)}
        bounds |= {index // WINDOW_LENGTH * WINDOW_LENGTH for index in (start, stop) if index < split.size}
        for first_slot, end_slot in itertools.pairwise(map(layout.count_slots, sorted(bounds) if start < stop else ())):
            runs.append(IndexRun(shard_offset, first_slot, 1, end_slot - first_slot, end_slot - first_slot))
            shard_offset += end_slot - first_slot
    return runs_by_split
