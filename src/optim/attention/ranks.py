"""Finds the ranks that combine their attention logits, and the heads that this rank has logits for."""

from collections.abc import Sequence
from typing import TypeAlias

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from ...dist._compat import get_split_factor
from ...dist.collectives import MeshDimGroup, get_mesh_ranks
from ...dist.sharding import ShardLayout
from ..executors.grad_norm import find_grad_norm_group
from ..planning.rank_agreement import list_optimizer_mesh_groups

ProcessGroupArgument: TypeAlias = bool | dist.ProcessGroup | DeviceMesh | None
_TENSOR_PARALLEL_NAMES = ("tp", "tensor", "tensor_parallel")


def find_reduction_groups(
    tensors: Sequence[Tensor], zero_mesh: DeviceMesh | None, process_group: ProcessGroupArgument, stage_count: int
) -> list[MeshDimGroup]:
    """Return groups that together span the meshes of `tensors` and `process_group`: one, if an existing one does."""
    if not dist.is_initialized():
        return []
    groups = list_optimizer_mesh_groups([{"params": tensors}], zero_mesh)
    meshes = {getattr(tensor, "device_mesh", zero_mesh) for tensor in tensors}
    mesh_ranks = {dist.get_rank()}.union(*(get_mesh_ranks(mesh) for mesh in meshes if mesh is not None))
    if process_group is None and len(mesh_ranks) * stage_count < dist.get_world_size():
        raise ValueError(
            f"The attention parameters' meshes span {len(mesh_ranks)} of {dist.get_world_size()} ranks, so other ranks "
            "may hold replicas that must be clipped alike. Pass their process_group, such as "
            "torch.distributed.group.WORLD under DistributedDataParallel, or process_group=False if there are none."
        )
    if process_group is not None and (given := find_grad_norm_group(process_group, tensors, False)):
        spans_meshes = mesh_ranks.issubset(dist.get_process_group_ranks(given.process_group))
        # Sorting would give the ranks different orders, in which a maximum need not reach all of them.
        return [given] if spans_meshes else [*groups, given]
    if len(groups) > 1 and len(mesh_ranks) == dist.get_world_size():
        world = find_grad_norm_group(dist.group.WORLD, tensors, False)
        # A default group with another backend than the meshes' would copy the maxima to its own device.
        if world and world.device.type == groups[0].device.type:
            return [world]
    return groups


def get_tensor_parallel_heads(query: Tensor, feature_dim: int, head_count: int) -> range | None:
    """Return the heads that this rank computes, if tensor parallelism shards the weight `query` between heads."""
    if not isinstance(query, DTensor):
        return None
    layout = ShardLayout.from_tensor(query)
    if not (mesh_dims := layout.spec.mesh_dims_by_dim[feature_dim]):
        return None
    # FSDP2's shards look like those of tensor parallelism, unless they are strided inside them.
    mesh_dim, names = mesh_dims[0], query.device_mesh.mesh_dim_names
    is_outside_fsdp = any(get_split_factor(placement) > 1 for placement in layout.placements)
    is_named = names is not None and names[mesh_dim] in _TENSOR_PARALLEL_NAMES
    local_count, remainder = divmod(head_count, layout.spec.mesh_shape[mesh_dim])
    if remainder or not (is_outside_fsdp or is_named):
        return None
    return range(layout.coordinate[mesh_dim] * local_count, (layout.coordinate[mesh_dim] + 1) * local_count)


def get_dtensor_heads(max_logits: DTensor) -> range:
    """Return the heads of the local tensor. The all-reduce completes a partial maximum."""
    placements = [Replicate() if placement == Partial("max") else placement for placement in max_logits.placements]
    return ShardLayout.from_shape(max_logits.shape, max_logits.device_mesh, placements).shard_ranges[0]
