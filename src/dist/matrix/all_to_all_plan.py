"""Plans, for one rank, the all-to-alls that move a bucket's matrix slices from their shards to their owners.

Each stage communicates along one mesh dimension, so only the meshes' own process groups are needed. Results return
through the same stages in reverse. All offsets and views refer to one workspace buffer.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..sharding import ShardingSpec, StridedView, get_contiguous_strides, round_up
from .owner_assignment import Coordinate, MatrixBucket, ShardedMatrices
from .splits import MatrixSlice

MatrixId = tuple[int, int]
"""The index of a parameter in the bucket, and the index of a matrix in that parameter."""
_ALIGNMENT_NUMEL = 64


class CopySpec(NamedTuple):
    source: StridedView
    target: StridedView


class AllToAllStage(NamedTuple):
    """Copies that pack the input buffer, then one all-to-all. Split sizes are indexed by `mesh_dim` coordinate."""

    mesh_dim: int
    pack_copies: list[CopySpec]
    input_offset: int
    input_split_sizes: list[int]
    output_offset: int
    output_split_sizes: list[int]


class _ShardTransfer(NamedTuple):
    matrix_id: MatrixId
    source_coordinate: Coordinate
    matrix_slice: MatrixSlice


def list_owned_matrices(bucket: MatrixBucket, coordinate: Coordinate) -> list[MatrixId]:
    return [
        (param_index, index)
        for param_index, owners in enumerate(bucket.owners)
        for index, owner in enumerate(owners)
        if owner == coordinate
    ]


class AllToAllPlan:
    """The communication plan of one bucket, for the rank at `coordinate`.

    Args:
        matrix_offsets: The workspace offset and row stride of each matrix that this rank owns.
        start_offset: The first workspace offset that the plan may allocate.

    Attributes:
        shard_offsets: For each parameter, the offset at which its contiguous shard is written and its result is read.
        replica_range: The workspace range to all-reduce over replicas, each of which writes the matrices it owns.
        stages: The all-to-alls toward the owners.
        assembly_copies: For each owned matrix, the copies that assemble it at its offset. With row selection, several
            may have the same target, which is then the sum of their sources.
        workspace_numel: The end of the workspace range that the plan uses.
    """

    def __init__(
        self,
        bucket: MatrixBucket,
        parameters: Sequence[ShardedMatrices],
        coordinate: Coordinate,
        matrix_offsets: Mapping[MatrixId, tuple[int, int]],
        start_offset: int,
    ) -> None:
        self._bucket, self._coordinate, self.workspace_numel = bucket, coordinate, start_offset
        self._parameters = [parameters[index] for index in bucket.param_indices]
        self._spec = self._parameters[0].spec

        local_transfers = [
            self._list_local_transfers(stage_count) for stage_count in range(len(bucket.split_mesh_dims) + 1)
        ]
        stages, target_views, source_views = [], [], []
        for mesh_dim, outgoing, incoming in zip(
            bucket.split_mesh_dims, local_transfers, local_transfers[1:], strict=False
        ):
            input_offset, input_split_sizes, input_views = self._allocate_buffer(
                mesh_dim, {transfer: self._get_owner(transfer)[mesh_dim] for transfer in outgoing}
            )
            output_offset, output_split_sizes, output_views = self._allocate_buffer(
                mesh_dim, {transfer: transfer.source_coordinate[mesh_dim] for transfer in incoming}
            )
            stages.append(
                AllToAllStage(mesh_dim, [], input_offset, input_split_sizes, output_offset, output_split_sizes)
            )
            target_views.append(input_views)
            source_views.append(output_views)
        target_views.append(
            {
                transfer: _get_matrix_view(transfer.matrix_slice, *matrix_offsets[transfer.matrix_id])
                for transfer in local_transfers[-1]
            }
        )

        source_views.insert(0, self._allocate_shards(local_transfers[0], target_views[0]))
        copies = [
            {transfer: CopySpec(sources[transfer], targets[transfer]) for transfer in targets}
            for sources, targets in zip(source_views, target_views, strict=True)
        ]
        self.stages = [
            stage._replace(pack_copies=[copy for copy in stage_copies.values() if not is_no_op(copy)])
            for stage, stage_copies in zip(stages, copies, strict=False)
        ]
        self.assembly_copies: dict[MatrixId, list[CopySpec]] = {matrix_id: [] for matrix_id in matrix_offsets}
        for transfer, copy in copies[-1].items():
            self.assembly_copies[transfer.matrix_id].append(copy)

    def _get_owner(self, transfer: _ShardTransfer) -> Coordinate:
        return self._bucket.owners[transfer.matrix_id[0]][transfer.matrix_id[1]]

    def _allocate(self, numel: int) -> int:
        offset = round_up(self.workspace_numel, _ALIGNMENT_NUMEL)
        self.workspace_numel = offset + numel
        return offset

    def _list_local_transfers(self, stage_count: int) -> list[_ShardTransfer]:
        """List the slices that are on this rank after `stage_count` stages.

        A slice then has its owner's coordinate in those stages' mesh dimensions, and its source's in the others.
        """
        coordinate, split_mesh_dims = self._coordinate, self._bucket.split_mesh_dims
        completed_dims, remaining_dims = split_mesh_dims[:stage_count], split_mesh_dims[stage_count:]
        owner_dims = [mesh_dim for mesh_dim in range(len(coordinate)) if mesh_dim not in remaining_dims]
        source_coordinates = list(
            itertools.product(
                *(
                    range(size) if mesh_dim in completed_dims else [coordinate[mesh_dim]]
                    for mesh_dim, size in enumerate(self._spec.mesh_shape)
                )
            )
        )
        get_shard_ranges = functools.cache(ShardingSpec.get_shard_ranges)
        return [
            _ShardTransfer((param_index, index), source_coordinate, matrix_slice)
            for param_index, (parameter, owners) in enumerate(zip(self._parameters, self._bucket.owners, strict=True))
            for index, owner in enumerate(owners)
            if all(owner[mesh_dim] == coordinate[mesh_dim] for mesh_dim in owner_dims)
            for source_coordinate in source_coordinates
            for matrix_slice in parameter.matrices.get_slices(
                parameter.matrices.indices[index], get_shard_ranges(parameter.spec, source_coordinate)
            )
        ]

    def _allocate_buffer(
        self, mesh_dim: int, peers: Mapping[_ShardTransfer, int]
    ) -> tuple[int, list[int], dict[_ShardTransfer, StridedView]]:
        """Allocate a buffer ordered by peer, and return its offset, its split sizes and each transfer's view.

        The sort is stable, so sender and receiver order each peer's transfers identically.
        """
        split_sizes = [0] * self._spec.mesh_shape[mesh_dim]
        start = cursor = self._allocate(sum(transfer.matrix_slice.numel for transfer in peers))
        views = {}
        for transfer in sorted(peers, key=peers.__getitem__):
            shape, numel = transfer.matrix_slice.shape, transfer.matrix_slice.numel
            views[transfer] = StridedView(cursor, shape, get_contiguous_strides(shape))
            split_sizes[peers[transfer]] += numel
            cursor += numel
        return start, split_sizes, views

    def _allocate_shards(
        self, transfers: Sequence[_ShardTransfer], target_views: Mapping[_ShardTransfer, StridedView]
    ) -> dict[_ShardTransfer, StridedView]:
        """Choose each shard's offset. Where possible, a shard aliases its `target_views`, which saves the copy."""
        transfers_by_param: list[list[_ShardTransfer]] = [[] for _ in self._parameters]
        for transfer in transfers:
            transfers_by_param[transfer.matrix_id[0]].append(transfer)
        self.shard_offsets: list[int] = []
        start_offset, views = self._allocate(0), {}
        for parameter, param_transfers in zip(self._parameters, transfers_by_param, strict=True):
            shape = parameter.matrices.get_local_shape(parameter.spec.get_shard_ranges(self._coordinate))
            relative_views = {
                transfer: parameter.matrices.get_shard_view(transfer.matrix_slice, 0, get_contiguous_strides(shape))
                for transfer in param_transfers
            }
            aliasing_offsets = {
                target_views[transfer].offset - view.offset if _has_same_strides(view, target_views[transfer]) else None
                for transfer, view in relative_views.items()
            }
            offset = (
                aliasing_offsets.pop() if len(aliasing_offsets) == 1 and not self._spec.replicated_mesh_dims else None
            )
            self.shard_offsets.append(self._allocate(math.prod(shape)) if offset is None else offset)
            views.update(
                {
                    transfer: view._replace(offset=view.offset + self.shard_offsets[-1])
                    for transfer, view in relative_views.items()
                }
            )
        self.replica_range = range(start_offset, self.workspace_numel) if self._spec.replicated_mesh_dims else range(0)
        return views


def _get_matrix_view(matrix_slice: MatrixSlice, offset: int, row_stride: int) -> StridedView:
    inner_strides = get_contiguous_strides(matrix_slice.shape[2:])
    offset += matrix_slice.rows.matrix_offset * row_stride
    offset += matrix_slice.columns.matrix_offset * math.prod(matrix_slice.flattened_shape)
    return StridedView(offset, matrix_slice.shape, (matrix_slice.rows.length * row_stride, row_stride, *inner_strides))


def _has_same_strides(left: StridedView, right: StridedView) -> bool:
    return all(
        size == 1 or left_stride == right_stride
        for size, left_stride, right_stride in zip(left.shape, left.strides, right.strides, strict=True)
    )


def is_no_op(copy: CopySpec) -> bool:
    return copy.source.offset == copy.target.offset and _has_same_strides(*copy)


def split_off_additions(
    assembly_copies: Mapping[MatrixId, Sequence[CopySpec]],
) -> tuple[dict[MatrixId, list[CopySpec]], list[list[CopySpec]]]:
    """Return the first copy to each target, and the additions that first sum the other sources into its source.

    The additions come in rounds. Those of one round have distinct targets, so they can run concurrently.
    """
    first_copies, rounds = {}, collections.defaultdict[int, list[CopySpec]](list)
    for matrix_id, copies in assembly_copies.items():
        sources_by_target = collections.defaultdict[StridedView, list[StridedView]](list)
        for source, target in copies:
            sources_by_target[target].append(source)
        first_copies[matrix_id] = [CopySpec(sources[0], target) for target, sources in sources_by_target.items()]
        for first_source, *other_sources in sources_by_target.values():
            for index, source in enumerate(other_sources):
                rounds[index].append(CopySpec(source, first_source))
    return first_copies, list(rounds.values())
