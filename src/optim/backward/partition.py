"""Divides the parameters into the buckets that run during the backward pass. Every rank gets the same result."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...dist.sharding import ShardLayout
from ..planning.param_info import ParamInfo

MAX_BUCKET_BYTES = 128 * 2**20
"""The size of a bucket's local gradients, or of its offloaded state, unless one parameter alone is larger."""
_MIN_BUCKET_COUNT = 16
_MIN_STAGED_BUCKET_COUNT = 32
"""A larger share of the state than one in this many is not worth a staging buffer of its size."""


class Partition(NamedTuple):
    buckets: list[list[ParamInfo]]
    """Consecutive parameters of one group, which are likely to get their gradients at nearly the same time."""
    bucket_nbytes: int
    max_staged_nbytes: int


def _get_max_local_numel(layout: ShardLayout) -> int:
    return math.prod(map(len, layout.spec.get_shard_ranges([0] * len(layout.spec.mesh_shape))))


def get_nbytes(parameter: ParamInfo) -> int:
    """Return the device memory that an update of `parameter` holds, on the rank with the largest shard."""
    specs = parameter.state_specs.values() if parameter.is_offloaded else ()
    state_nbytes = sum(_get_max_local_numel(layout) * dtype.itemsize for layout, dtype in specs)
    return max(_get_max_local_numel(parameter.layout) * parameter.tensor.itemsize, state_nbytes)


def partition_parameters(parameters: Sequence[ParamInfo]) -> Partition:
    sizes = list(map(get_nbytes, parameters))
    bucket_nbytes = min(MAX_BUCKET_BYTES, sum(sizes) // _MIN_BUCKET_COUNT)
    buckets, free_nbytes = list[list[ParamInfo]](), 0
    for parameter, nbytes in zip(parameters, sizes, strict=True):
        if not buckets or nbytes > free_nbytes or parameter.group_index != buckets[-1][0].group_index:
            buckets.append([])
            free_nbytes = bucket_nbytes
        buckets[-1].append(parameter)
        free_nbytes -= nbytes
    return Partition(buckets, bucket_nbytes, max(bucket_nbytes, sum(sizes) // _MIN_STAGED_BUCKET_COUNT))
