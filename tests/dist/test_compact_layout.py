"""The slots of selected rows, for any split of the rows into matrices and shards."""

import collections
import itertools

from hypothesis import given
from hypothesis import strategies as st

from shardstep.dist.matrix.selection import WINDOW_LENGTH, CompactLayout
from shardstep.dist.matrix.splits import MatrixLayout, split_dim
from shardstep.dist.sharding import ShardingSpec


@given(st.lists(st.integers(1, 150), min_size=1, max_size=3), st.integers(1, 3), st.integers(1, 9), st.integers(1, 99))
def test_shards_hold_the_slots_of_their_windows(sizes, repeats, shard_count, percent):
    shape = (sum(sizes) * repeats, 4)
    layout = CompactLayout.from_matrices(
        MatrixLayout(shape, (), 0, split_dim(shape[0], sizes), split_dim(4, 1)), percent / 100, True
    )
    spec, runs_by_matrix = ShardingSpec(shape, (shard_count,), ((0,), ())), collections.defaultdict(set)
    for rank in range(shard_count):
        shard_ranges, local_slots = spec.get_shard_ranges([rank]), []
        for matrix in layout.indices:
            rows = [row for row in range(shape[0]) if 0 <= row % sum(sizes) - matrix.rows.start < matrix.rows.length]
            windows = [rows[start : start + WINDOW_LENGTH] for start in range(0, len(rows), WINDOW_LENGTH)]
            slot_windows = [window for window in windows for _ in range((len(window) * percent + 99) // 100)]
            expected = [slot for slot, window in enumerate(slot_windows) if set(window) & set(shard_ranges[0])]
            runs = [matrix_slice.rows for matrix_slice in layout.get_slices(matrix, shard_ranges)]
            assert [run.matrix_offset + index for run in runs for index in range(run.length)] == expected
            assert layout.get_shape(matrix) == (len(slot_windows), 4)
            if not all(set(slot_windows[slot]) <= set(shard_ranges[0]) for slot in expected):
                assert layout.has_partial_window(shard_ranges)
            local_slots += [run.shard_offset + index for run in runs for index in range(run.length)]
            runs_by_matrix[matrix] |= {(run.matrix_offset, run.matrix_offset + run.length) for run in runs}
        assert local_slots == list(range(layout.get_local_shape(shard_ranges)[0]))
    # The owner adds runs that are equal, so distinct ones must not overlap.
    for runs in runs_by_matrix.values():
        assert all(first[1] == second[0] for first, second in itertools.pairwise(sorted(runs)))
