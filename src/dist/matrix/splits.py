"""Describes the matrices in a parameter, and the slices of them that a shard holds."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..sharding import ShardRanges, StridedView


class IndexRun(NamedTuple):
    """`repeats` segments of `length` indices, `period` apart in the parameter and adjacent in the matrix."""

    shard_offset: int
    matrix_offset: int
    repeats: int
    length: int
    period: int


class DimSplit(NamedTuple):
    """The rows or the columns of a parameter that belong to one matrix."""

    start: int
    length: int
    period: int
    repeats: int

    @property
    def size(self) -> int:
        return self.length * self.repeats

    def count_below(self, index: int) -> int:
        """Return how many of the matrix's rows or columns are before `index` in the parameter."""
        period_count, remainder = divmod(max(index - self.start, 0), self.period)
        return min(period_count * self.length + min(remainder, self.length), self.size)

    def list_runs(self, shard_range: range) -> list[IndexRun]:
        """Return the indices within `shard_range`: the full segments, and a partial one at either end."""
        runs = []
        start, end = self.count_below(shard_range.start), self.count_below(shard_range.start + len(shard_range))
        while start < end:
            segment, skipped = divmod(start, self.length)
            length = min(self.length - skipped, end - start)
            repeats = (end - start) // length if length == self.length else 1
            shard_offset = self.start + segment * self.period + skipped - shard_range.start
            runs.append(IndexRun(shard_offset, start, repeats, length, self.period))
            start += repeats * length
        return runs


def split_dim(size: int, split: int | Sequence[int]) -> tuple[DimSplit, ...]:
    """Split a dimension into `split` equal blocks, or by a list of sizes that repeats to fill it."""
    period = split if isinstance(split, int) else sum(split)
    if size % period:
        raise ValueError(f"a dimension of size {size} cannot be split by {split}")
    sizes = [size // split] * split if isinstance(split, int) else split
    period = sum(sizes)
    starts = itertools.accumulate(sizes, initial=0)
    return tuple(DimSplit(start, length, period, size // period) for start, length in zip(starts, sizes, strict=False))


class MatrixIndex(NamedTuple):
    position: tuple[int, ...]
    """The matrix's index in each of `stack_dims`."""
    rows: DimSplit
    columns: DimSplit


class MatrixSlice(NamedTuple):
    position: tuple[int, ...]
    rows: IndexRun
    columns: IndexRun
    flattened_shape: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.rows.repeats, self.rows.length, self.columns.repeats, self.columns.length, *self.flattened_shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class MatrixLayout:
    """How a parameter is viewed as matrices.

    Rows are along `row_dim`. Columns are along the next dimension, flattened with all later ones except `stack_dims`.
    Each index of `stack_dims` selects separate matrices.
    """

    shape: tuple[int, ...]
    stack_dims: tuple[int, ...]
    row_dim: int
    rows: tuple[DimSplit, ...]
    columns: tuple[DimSplit, ...]

    @staticmethod
    def from_shape(shape: tuple[int, ...], stack_dim_count: int = 0) -> MatrixLayout:
        """Return the layout with one matrix at each index of the first `stack_dim_count` dimensions."""
        rows, columns = ((DimSplit(0, size, size or 1, 1),) for size in shape[stack_dim_count : stack_dim_count + 2])
        return MatrixLayout(shape, tuple(range(stack_dim_count)), stack_dim_count, rows, columns)

    @functools.cached_property
    def flattened_dims(self) -> tuple[int, ...]:
        return tuple(dim for dim in range(self.row_dim + 2, len(self.shape)) if dim not in self.stack_dims)

    @functools.cached_property
    def flattened_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[dim] for dim in self.flattened_dims)

    @functools.cached_property
    def indices(self) -> list[MatrixIndex]:
        positions = itertools.product(*(range(self.shape[dim]) for dim in self.stack_dims))
        return [MatrixIndex(*matrix) for matrix in itertools.product(positions, self.rows, self.columns)]

    def get_shape(self, matrix: MatrixIndex) -> tuple[int, int]:
        return matrix.rows.size, matrix.columns.size * math.prod(self.flattened_shape)

    def get_local_shape(self, shard_ranges: ShardRanges) -> tuple[int, ...]:
        """Return the shape of the tensor that holds a shard's slices of all matrices."""
        return tuple(map(len, shard_ranges))

    def list_runs(self, split: DimSplit, dim: int, shard_range: range) -> list[IndexRun]:
        return split.list_runs(shard_range)

    def has_overlap(self, matrix: MatrixIndex, dim: int, shard_range: range) -> bool:
        if dim in self.stack_dims:
            return matrix.position[self.stack_dims.index(dim)] in shard_range
        return bool((matrix.rows if dim == self.row_dim else matrix.columns).list_runs(shard_range))

    def get_slices(self, matrix: MatrixIndex, shard_ranges: ShardRanges) -> list[MatrixSlice]:
        stack_ranges = [shard_ranges[dim] for dim in self.stack_dims]
        if not all(index in shard_range for index, shard_range in zip(matrix.position, stack_ranges, strict=True)):
            return []
        position = tuple(
            index - shard_range.start for index, shard_range in zip(matrix.position, stack_ranges, strict=True)
        )
        runs = itertools.product(
            self.list_runs(matrix.rows, self.row_dim, shard_ranges[self.row_dim]),
            self.list_runs(matrix.columns, self.row_dim + 1, shard_ranges[self.row_dim + 1]),
        )
        return [MatrixSlice(position, rows, columns, self.flattened_shape) for rows, columns in runs]

    def get_shard_view(self, matrix_slice: MatrixSlice, offset: int, strides: Sequence[int]) -> StridedView:
        """Return the view of `matrix_slice` in a shard that is stored at `offset` with `strides`."""
        row_stride, column_stride = strides[self.row_dim : self.row_dim + 2]
        offset += sum(index * strides[dim] for index, dim in zip(matrix_slice.position, self.stack_dims, strict=True))
        return StridedView(
            offset + matrix_slice.rows.shard_offset * row_stride + matrix_slice.columns.shard_offset * column_stride,
            matrix_slice.shape,
            (
                matrix_slice.rows.period * row_stride,
                row_stride,
                matrix_slice.columns.period * column_stride,
                column_stride,
                *(strides[dim] for dim in self.flattened_dims),
            ),
        )
