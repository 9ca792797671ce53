"""Assigns each matrix an owner rank, and groups parameters into buckets of bounded size.

The result depends only on shapes and meshes, so all ranks compute it without communication. A rank may belong to meshes
that its peers do not, so `assign_owners` takes the parameters of one set of ranks at a time.
"""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..sharding import ShardingSpec, get_contiguous_strides
from .splits import MatrixLayout

Coordinate = tuple[int, ...]


class ShardedMatrices(NamedTuple):
    spec: ShardingSpec
    matrices: MatrixLayout
    ranks: tuple[int, ...]
    """The global rank at each index of the flattened mesh."""
    bucket_key: Hashable
    """Only parameters with equal keys may share a bucket."""

    def get_rank(self, coordinate: Coordinate) -> int:
        return self.ranks[_ravel(coordinate, self.spec.mesh_shape)]


@dataclass
class MatrixBucket:
    """Parameters whose matrices are sent in the same collectives."""

    split_mesh_dims: tuple[int, ...]
    """The mesh dimensions along which at least one matrix is split."""
    param_indices: list[int] = field(default_factory=list)
    owners: list[list[Coordinate]] = field(default_factory=list)
    """For each parameter, the mesh coordinate of each matrix's owner."""


class CandidateRanks(NamedTuple):
    mesh_indices: list[tuple[int, ...]]
    """For each matrix, the flat mesh indices of the ranks that hold a slice of it, including replicas."""
    split_mesh_dims: tuple[int, ...]


@functools.lru_cache(maxsize=256)
def get_candidate_ranks(spec: ShardingSpec, matrices: MatrixLayout) -> CandidateRanks:
    mesh_shape, strides = spec.mesh_shape, get_contiguous_strides(spec.mesh_shape)
    replica_offsets = [
        range(0, mesh_shape[mesh_dim] * strides[mesh_dim], strides[mesh_dim]) for mesh_dim in spec.replicated_mesh_dims
    ]
    shard_ranges_by_dim = {
        dim: [
            (coordinate, spec.get_shard_range(dim, coordinate))
            for coordinate in itertools.product(
                *(range(size if mesh_dim in mesh_dims else 1) for mesh_dim, size in enumerate(mesh_shape))
            )
        ]
        for dim, mesh_dims in enumerate(spec.mesh_dims_by_dim)
        if mesh_dims
    }
    mesh_indices, split_mesh_dims = [], set[int]()
    for matrix in matrices.indices:
        offsets_by_dim: list[Sequence[int]] = list(replica_offsets)
        for dim, shard_ranges in shard_ranges_by_dim.items():
            overlapping = [
                coordinate for coordinate, shard_range in shard_ranges if matrices.has_overlap(matrix, dim, shard_range)
            ]
            split_mesh_dims.update(
                mesh_dim
                for mesh_dim in spec.mesh_dims_by_dim[dim]
                if len({coordinate[mesh_dim] for coordinate in overlapping}) > 1
            )
            offsets_by_dim.append([_ravel(coordinate, mesh_shape) for coordinate in overlapping])
        mesh_indices.append(tuple(sorted(map(sum, itertools.product(*offsets_by_dim)))))
    return CandidateRanks(mesh_indices, tuple(sorted(split_mesh_dims)))


def assign_owners(
    parameters: Sequence[ShardedMatrices],
    estimate_cost: Callable[[int, int], float],
    get_workspace_numel: Callable[[int, int], int],
    max_bucket_numel: int,
) -> list[MatrixBucket]:
    """Assign each matrix, in order of decreasing cost, to the least loaded rank that holds a slice of it.

    A bucket is closed before its workspace on any rank, or its shards, would exceed `max_bucket_numel` elements. A
    parameter is never split between buckets. One that exceeds the limit alone may still share its bucket with matrices
    that other ranks own.
    """
    estimate_cost, get_workspace_numel = functools.cache(estimate_cost), functools.cache(get_workspace_numel)
    list_shapes = functools.cache(lambda matrices: [matrices.get_shape(matrix) for matrix in matrices.indices])
    load_by_rank = collections.defaultdict[int, float](float)
    buckets: list[MatrixBucket] = []
    open_buckets: dict[Hashable, tuple[MatrixBucket, collections.Counter[int | None]]] = {}

    def get_max_cost(param_index: int) -> tuple[float, tuple[int, int]]:
        return max((estimate_cost(*shape), shape) for shape in set(list_shapes(parameters[param_index].matrices)))

    for param_index in sorted(range(len(parameters)), key=get_max_cost, reverse=True):
        spec, matrices, ranks, bucket_key = parameters[param_index]
        candidates = get_candidate_ranks(spec, matrices)
        owners: list[Coordinate] = [()] * len(matrices.indices)
        # The key None accounts for the parameter's largest shard, which is staged and sent.
        required_numel = collections.Counter[int | None]()
        required_numel[None] = 4 * math.prod(
            matrices.get_local_shape(spec.get_shard_ranges([0] * len(spec.mesh_shape)))
        )
        for index, shape in sorted(enumerate(list_shapes(matrices)), key=lambda pair: -estimate_cost(*pair[1])):
            loads = [load_by_rank[ranks[mesh_index]] for mesh_index in candidates.mesh_indices[index]]
            mesh_index = candidates.mesh_indices[index][loads.index(min(loads))]
            load_by_rank[ranks[mesh_index]] += estimate_cost(*shape)
            required_numel[mesh_index] += get_workspace_numel(*shape)
            owners[index] = _unravel(mesh_index, spec.mesh_shape)
        if not (candidates.split_mesh_dims or spec.replicated_mesh_dims):
            del required_numel[None]

        key = (bucket_key, ranks, spec.mesh_shape, candidates.split_mesh_dims, spec.replicated_mesh_dims)
        if key not in open_buckets or _is_over_limit(open_buckets[key][1], required_numel, max_bucket_numel):
            buckets.append(MatrixBucket(candidates.split_mesh_dims))
            open_buckets[key] = (buckets[-1], collections.Counter())
        bucket, used_numel = open_buckets[key]
        bucket.param_indices.append(param_index)
        bucket.owners.append(owners)
        used_numel.update(required_numel)
    return buckets


def _is_over_limit(
    used_numel: Mapping[int | None, int], required_numel: Mapping[int | None, int], max_bucket_numel: int
) -> bool:
    return any(
        key in used_numel and used_numel[key] + numel > max_bucket_numel for key, numel in required_numel.items()
    )


@functools.cache
def _ravel(coordinate: Coordinate, mesh_shape: tuple[int, ...]) -> int:
    return sum(index * stride for index, stride in zip(coordinate, get_contiguous_strides(mesh_shape), strict=True))


@functools.cache
def _unravel(mesh_index: int, mesh_shape: tuple[int, ...]) -> Coordinate:
    return tuple(
        mesh_index // stride % size for stride, size in zip(get_contiguous_strides(mesh_shape), mesh_shape, strict=True)
    )
