"""The layout of a tensor with one entry for each row, or for each column, of a parameter's matrices.

Such a tensor is small, so the ranks that share a matrix all hold its entire vector. Only stacks of matrices stay
sharded. One all-reduce then completes a sum, and everything that is computed from it is the same on every rank.
"""

import functools
import math
from dataclasses import dataclass

from torch.distributed.tensor import Replicate

from ..sharding import ShardingSpec, ShardLayout, ShardRanges, StridedView, get_contiguous_strides
from .splits import MatrixIndex, MatrixLayout


def list_vector_replica_dims(spec: ShardingSpec, matrices: MatrixLayout) -> list[int]:
    """Return the mesh dimensions that shard the parameter, and along which its vectors are replicated."""
    return sorted(mesh_dim for mesh_dims in spec.mesh_dims_by_dim[matrices.row_dim :] for mesh_dim in mesh_dims)


def list_local_matrices(matrices: MatrixLayout, shard_ranges: ShardRanges) -> list[MatrixIndex]:
    """Return the matrices whose vectors a shard holds. It need not hold any of their elements."""
    stack_ranges = shard_ranges[: matrices.row_dim]
    return [matrix for matrix in matrices.indices if all(map(range.__contains__, stack_ranges, matrix.position))]


@dataclass(frozen=True)
class VectorLayout:
    """The shape is (*stack sizes, length), with the entries in the parameter's order.

    If the other dimension is split, each row or column belongs to several matrices, and the shape is (*stack sizes,
    number of splits, length).
    """

    matrices: MatrixLayout
    is_per_row: bool

    @property
    def cross_split_count(self) -> int:
        """The number of matrices that each row or column of the parameter belongs to."""
        return len(self.matrices.columns if self.is_per_row else self.matrices.rows)

    @functools.cached_property
    def _dims(self) -> tuple[int, ...]:
        """The parameter's dimensions that are flattened into a vector."""
        row_dim = self.matrices.row_dim
        return (row_dim,) if self.is_per_row else (row_dim + 1, *self.matrices.flattened_dims)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        shape, split_count = self.matrices.shape, self.cross_split_count
        stack_shape = (shape[dim] for dim in self.matrices.stack_dims)
        return (*stack_shape, *[split_count] * (split_count > 1), math.prod(shape[dim] for dim in self._dims))

    def get_local_shape(self, shard_ranges: ShardRanges) -> tuple[int, ...]:
        return (*map(len, shard_ranges[: self.matrices.row_dim]), *self.shape[self.matrices.row_dim :])

    def make_shard_layout(self, layout: ShardLayout) -> ShardLayout:
        """Return the sharding of the vectors of a parameter that has `layout`."""
        stack_dims = range(self.matrices.row_dim)
        placements = [p if getattr(p, "dim", None) in stack_dims else Replicate() for p in layout.placements]
        return ShardLayout.from_shape(self.shape, layout.mesh, placements)

    def _compute_strides(self, matrix: MatrixIndex, shard_ranges: ShardRanges) -> tuple[int, dict[int, int]]:
        """Return the offset of the parameter's first element in the local tensor, and the stride of each dimension."""
        matrices, local_strides = self.matrices, get_contiguous_strides(self.get_local_shape(shard_ranges))
        strides = dict(zip(matrices.stack_dims, local_strides, strict=False))
        strides |= zip(self._dims, get_contiguous_strides([matrices.shape[dim] for dim in self._dims]), strict=True)
        split_index = matrices.columns.index(matrix.columns) if self.is_per_row else matrices.rows.index(matrix.rows)
        offset = split_index * self.shape[-1]
        return offset - sum(shard_ranges[dim].start * strides[dim] for dim in range(matrices.row_dim)), strides

    def get_broadcast_view(self, matrix: MatrixIndex, shard_ranges: ShardRanges) -> StridedView:
        """Return a view of the local tensor with the shard's shape. It is valid at the elements of `matrix`."""
        offset, strides = self._compute_strides(matrix, shard_ranges)
        offset += sum(shard_ranges[dim].start * stride for dim, stride in strides.items())
        broadcast_strides = tuple(strides.get(dim, 0) for dim in range(len(shard_ranges)))
        return StridedView(offset, tuple(map(len, shard_ranges)), broadcast_strides)

    def get_matrix_view(self, matrix: MatrixIndex, shard_ranges: ShardRanges) -> StridedView:
        """Return the view of the local tensor that holds the entire vector of `matrix`, in row-major order."""
        offset, strides = self._compute_strides(matrix, shard_ranges)
        offset += sum(
            index * strides[dim] for index, dim in zip(matrix.position, self.matrices.stack_dims, strict=True)
        )
        split, stride = matrix.rows if self.is_per_row else matrix.columns, strides[self._dims[0]]
        shape = split.repeats, split.length * stride
        return StridedView(offset + split.start * stride, shape, (split.period * stride, 1))
