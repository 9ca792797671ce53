"""The decisions that the ranks make together, at the first step and whenever the parameters or options change."""

import collections
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ...dist.collectives import MeshDimGroup, all_reduce_max, list_mesh_dim_groups
from ...dist.sharding import get_local_tensor
from ...kernels.backends.base import KernelBatch
from ...kernels.backends.selection import select_backend
from ..options import Option, fill_omitted
from ..param_groups import iterate_parameters
from .guards import list_clipping_modes
from .param_info import ParamGroup, ParamInfo


class RankAgreement(NamedTuple):
    groups: Sequence[MeshDimGroup] = ()
    """The process groups of the meshes of all parameters, including frozen ones."""
    eager_device_types: frozenset[str] = frozenset()
    """The device types for which execution="auto" selects the eager backend on some rank, and therefore on all."""
    has_mixed_meshes: bool = False
    """Whether some rank has parameters on several meshes, counting no mesh as one of them."""
    random_stream_indices: Mapping[Tensor, int] = {}
    """Replicas must draw the same random bits, even if their indices in the optimizers differ."""


def list_optimizer_mesh_groups(groups: Sequence[ParamGroup], zero_mesh: DeviceMesh | None) -> list[MeshDimGroup]:
    tensors = (tensor for tensor, _, _ in iterate_parameters(groups))
    meshes_and_devices = (
        (getattr(tensor, "device_mesh", zero_mesh), get_local_tensor(tensor).device) for tensor in tensors
    )
    return list_mesh_dim_groups((mesh, device) for mesh, device in meshes_and_devices if mesh is not None)


def describe_meshes(
    optimizer_name: str, groups: Sequence[ParamGroup], options: Mapping[str, Option], zero_mesh: DeviceMesh | None
) -> dict[MeshDimGroup, str]:
    """Return what the ranks of each process group must agree on. Their parameters on other meshes may differ."""
    static_names = [name for name, option in options.items() if not option.is_dynamic and name != "verbose"]
    descriptions_by_mesh = collections.defaultdict[DeviceMesh, list[object]](list)
    for group in (fill_omitted(group, options) for group in groups):
        metadata_by_mesh = collections.defaultdict[DeviceMesh, list[object]](list)
        for tensor, name, _ in iterate_parameters([group]):
            if (mesh := getattr(tensor, "device_mesh", zero_mesh)) is not None:
                metadata = tuple(tensor.shape), tensor.dtype, tensor.requires_grad, getattr(tensor, "placements", None)
                metadata_by_mesh[mesh].append((name, *metadata) if "param_names" in group else metadata)
        for mesh, group_metadata in metadata_by_mesh.items():
            descriptions_by_mesh[mesh].append(
                (group_metadata, [group[name] for name in static_names], list_clipping_modes(group))
            )
    descriptions = collections.defaultdict[MeshDimGroup, str](lambda: optimizer_name)
    for mesh, description in descriptions_by_mesh.items():
        for mesh_group in list_mesh_dim_groups([(mesh, torch.device(mesh.device_type))]):
            descriptions[mesh_group] += f" {description}"
    return dict(descriptions)


def select_backends(
    execution: str, parameters: Sequence[ParamInfo], agreement: RankAgreement | None = None
) -> dict[torch.device, type[KernelBatch]]:
    element_counts = collections.Counter[torch.device]()
    for parameter in parameters:
        element_counts[parameter.device] += parameter.tensor.numel()
    eager_device_types = agreement.eager_device_types if agreement and execution == "auto" else frozenset()
    return {
        device: select_backend("torch" if device.type in eager_device_types else execution, device, count)
        for device, count in element_counts.items()
    }


def make_agreement(
    mesh_groups: Sequence[MeshDimGroup],
    parameters: Sequence[ParamInfo],
    backends: Mapping[torch.device, type[KernelBatch]],
) -> RankAgreement:
    parameters_by_mesh = collections.defaultdict[DeviceMesh | None, list[ParamInfo]](list)
    for parameter in parameters:
        parameters_by_mesh[parameter.layout.mesh].append(parameter)

    device_types = "cpu", "cuda"
    local_eager_types = {device.type for device, backend in backends.items() if backend.name == "torch"}
    has_mixed_meshes, *uses_eager = all_reduce_max(
        mesh_groups, [len(parameters_by_mesh) > 1, *(device_type in local_eager_types for device_type in device_types)]
    )

    random_stream_indices: dict[Tensor, int] = {}
    parameters_by_mesh_groups = collections.defaultdict[tuple[MeshDimGroup, ...], list[ParamInfo]](list)
    for mesh, mesh_parameters in parameters_by_mesh.items():
        if mesh is not None:
            dim_groups = tuple(list_mesh_dim_groups([(mesh, mesh_parameters[0].device)]))
            parameters_by_mesh_groups[dim_groups] += mesh_parameters
    for dim_groups, mesh_parameters in sorted(parameters_by_mesh_groups.items()):
        indices = all_reduce_max(dim_groups, [parameter.param_index for parameter in mesh_parameters])
        random_stream_indices.update(zip((parameter.tensor for parameter in mesh_parameters), indices, strict=True))
    eager_device_types = frozenset(
        device_type for device_type, is_eager in zip(device_types, uses_eager, strict=True) if is_eager
    )
    return RankAgreement(mesh_groups, eager_device_types, bool(has_mixed_meshes), random_stream_indices)
