"""Computes the gradient norms for clipping and for `skip_nonfinite`. `tracing.grad_clipping` applies them."""

import itertools
import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ...dist._compat import get_root_mesh
from ...dist.collectives import MeshDimGroup, get_mesh_ranks, list_mesh_dim_groups
from ...dist.consistency import Collective
from ...dist.sharding import get_local_tensor
from ...kernels import ops
from ...kernels.ops import Field, Value
from ...kernels.program import Program, partition_graph
from ...kernels.runtime.multi_tensor_apply import ReductionGroup
from ...kernels.runtime.work_items import StepTensors
from .._compat import profile_range
from ..planning.param_info import ParamInfo
from ..planning.rank_agreement import RankAgreement
from ..rule import GRAD
from ..tracing.grad_clipping import PARAM_GRAD_NORM_SQUARED
from .base import DeviceContext, list_apply_collectives

GradNormGroup = bool | dist.ProcessGroup | DeviceMesh | None


def find_grad_norm_group(group: GradNormGroup, tensors: Sequence[Tensor], shard_state: object) -> MeshDimGroup | None:
    """Return the ranks that `grad_norm_group` names: by default, the pipeline dimension of a root mesh."""
    devices = [get_local_tensor(tensor).device for tensor in tensors]
    if group is None:
        meshes = dict.fromkeys([shard_state, *(getattr(tensor, "device_mesh", None) for tensor in tensors)])
        roots = (get_root_mesh(mesh) for mesh in meshes if isinstance(mesh, DeviceMesh))
        group = next((root["pp"] for root in roots if "pp" in (root.mesh_dim_names or ())), None)
    elif isinstance(group, dist.ProcessGroup):
        # Stages with and without parameters must use the same backend.
        group = DeviceMesh.from_group(group, "cuda" if "nccl" in dist.get_backend_config(group) else "cpu")
    if not isinstance(group, DeviceMesh):
        return None
    device = next((device for device in devices if device.type == group.device_type), torch.device(group.device_type))
    return next(iter(list_mesh_dim_groups([(group, device)])), None)


def _sum_squares(parameter: ParamInfo, copy_count: int = 1) -> Value:
    spec, grad = parameter.layout.spec, ops.load(Field(GRAD, parameter.grad_format[0]))
    # Replicas are averaged and not assumed equal, so that all ranks make the same decision.
    copy_count *= math.prod(spec.mesh_shape[mesh_dim] for mesh_dim in spec.replicated_mesh_dims)
    return ops.total(grad * grad if copy_count == 1 else grad * grad / copy_count)


def _make_reduction_group(parameter: ParamInfo, program: Program, context: DeviceContext) -> ReductionGroup:
    mesh_dims = [mesh_dim for mesh_dim, size in enumerate(parameter.layout.spec.mesh_shape) if size > 1]
    return ReductionGroup.from_item(context.make_work_item(parameter, program), parameter.layout.get_groups(mesh_dims))


class ParamGradNormExecutor:
    """Sets the counter `PARAM_GRAD_NORM_SQUARED` of each of `parameters`, over all of its shards."""

    workspace_nbytes = 0

    def __init__(self, parameters: Sequence[ParamInfo], context: DeviceContext) -> None:
        programs = (partition_graph(counters=((PARAM_GRAD_NORM_SQUARED, _sum_squares(p)),)) for p in parameters)
        self._apply = context.make_apply(
            list(map(_make_reduction_group, parameters, programs, itertools.repeat(context)))
        )
        self.collectives = list_apply_collectives(self._apply)

    def run(self, tensors: StepTensors) -> None:
        with profile_range("shardstep::param_grad_norms"):
            self._apply.run(tensors)


class GradNormExecutor:
    """Sets one device's `grad_norm_squared` from the gradients of its parameters, over all of their shards.

    Without `clips`, the value is 0 if all gradients are finite, and NaN otherwise.
    """

    def __init__(
        self, parameters: Sequence[ParamInfo], context: DeviceContext, clips: bool, stage_group: MeshDimGroup | None
    ) -> None:
        reduction_groups = []
        stage_ranks = set(dist.get_process_group_ranks(stage_group.process_group)) if stage_group else set()
        for parameter in parameters:
            layout, grad = parameter.layout, ops.load(Field(GRAD, parameter.grad_format[0]))
            copy_count = 1
            if stage_ranks and layout.mesh is not None:  # Several stages report a parameter whose mesh spans them.
                copy_count = len(stage_ranks.intersection(get_mesh_ranks(layout.mesh)))
            total = _sum_squares(parameter, copy_count) if clips else ops.total(grad * 0.0)
            reduction_groups.append(_make_reduction_group(parameter, partition_graph(totals=(total,)), context))
        self._apply, self._grad_norm_squared = context.make_apply(reduction_groups), context.tables.grad_norm_squared
        self.collectives = list_apply_collectives(self._apply)

    def run(self, tensors: StepTensors) -> None:
        with profile_range("shardstep::grad_norm"):
            self._apply.run(tensors)
            torch.sum(self._apply.reductions.totals, 0, out=self._grad_norm_squared)


class GradNormReduction:
    """Adds up the squared norms of all devices and pipeline stages, and gives every rank the same result."""

    def __init__(self, norms: Sequence[Tensor], agreement: RankAgreement, stage_group: MeshDimGroup | None) -> None:
        self._norms, self._stage_group, self._has_grads = list(norms), stage_group, bool(norms)
        if stage_group and not norms:
            self._norms = [torch.zeros((), dtype=torch.float64, device=stage_group.device)]
        # A parameter that spans fewer ranks than the others could make only some of them skip or clip.
        self._max_groups = agreement.groups if self._norms and (agreement.has_mixed_meshes or stage_group) else ()
        self.collectives = [Collective(group, "all-reduce of the norm") for group in self._max_groups]

    def run(self) -> Tensor | None:
        if not self._norms:
            return None
        total, *other_norms = self._norms
        if not self._has_grads:
            total.zero_()
        for norm in other_norms:
            total += norm.to(total.device)
        if self._stage_group:
            self._stage_group.all_reduce(total)
        for group in self._max_groups:
            group.all_reduce(total.nan_to_num_(math.inf, math.inf), dist.ReduceOp.MAX)
        for norm in other_norms:
            norm.copy_(total)
        return total
