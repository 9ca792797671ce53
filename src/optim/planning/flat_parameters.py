"""Rejects the flat parameters of FSDP1 and DeepSpeed wherever flattening changes the update."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parameter import is_lazy

from ...dist.sharding import ShardLayout
from .._compat import get_fsdp1_shapes
from ..rule import Recipe
from .param_info import ParamGroup, ParamInfo

Shapes = Sequence[tuple[int, ...]]
_TYPICAL_MATRIX_SHAPE = (1024, 1024)
_MIN_SUBGROUP_NUMEL, _MAX_PADDING = 10**6, 64
"""DeepSpeed's stage 3 splits a large group into subgroups, and every stage pads its partitions."""


def get_original_shapes(tensors: Sequence[Tensor]) -> Shapes:
    """DeepSpeed's stage 3 has emptied the parameters before the optimizer sees them. Lazy ones have no shape."""
    return [() if is_lazy(tensor) else tuple(getattr(tensor, "ds_shape", tensor.shape)) for tensor in tensors]


def _find_flattened_shapes(parameter: ParamInfo, shapes_by_group: Sequence[Shapes]) -> Shapes:
    """Return the shapes of the tensors that `parameter` was flattened from. A regular parameter has none."""
    tensor = parameter.tensor
    if tensor.ndim != 1:
        return []
    if (fsdp1_shapes := get_fsdp1_shapes(tensor)) is not None:
        # With use_orig_params=True, FSDP1 records no shape on the tensor.
        return [tuple(shape) for shape in fsdp1_shapes] or [_TYPICAL_MATRIX_SHAPE]
    # DeepSpeed replaces each group's parameters by one vector, and may step one group at a time.
    if len(parameter.group["params"]) > 1 or any(tuple(tensor.shape) in shapes for shapes in shapes_by_group):
        return []
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    group_index = parameter.group_index
    for shapes in [*shapes_by_group[group_index:], *shapes_by_group[:group_index]]:
        numel = sum(map(math.prod, shapes))
        is_partition = min(numel, _MIN_SUBGROUP_NUMEL) // world_size <= len(tensor) <= numel + _MAX_PADDING * world_size
        if is_partition and sum(map(len, shapes)) > 1:
            return shapes
    return []


def check_flat_parameters(
    parameters: Sequence[ParamInfo],
    shapes_by_group: Sequence[Shapes],
    get_recipe: Callable[[ShardLayout, ParamGroup, torch.device], Recipe],
    has_grad_norm_group: bool,
) -> None:
    for parameter in parameters:
        shapes, group = _find_flattened_shapes(parameter, shapes_by_group), parameter.group
        if not shapes:
            continue
        recipes = [
            get_recipe(ShardLayout.from_shape(shape), group, parameter.device) for shape in dict.fromkeys(shapes)
        ]
        has_local_norm = dist.is_initialized() and dist.get_world_size() > 1 and not has_grad_norm_group
        if unflattened_recipe := next((recipe for recipe in recipes if recipe != parameter.recipe), None):
            effect = f"it would use the rule {parameter.recipe.label!r} in place of {unflattened_recipe.label!r}"
        elif parameter.clips_own_grad_norm or any(program.totals for program in parameter.programs):
            effect = f"the norms of {parameter.recipe.label!r} would span the wrong elements"
        elif not group["decay_1d"] and group["weight_decay"] and any(len(shape) >= 2 for shape in shapes):
            effect = "decay_1d=False would remove all weight decay"
        elif has_local_norm and (group["max_grad_norm"] is not None or group["skip_nonfinite"]):
            effect = "max_grad_norm and skip_nonfinite would see only this rank's gradients"
        else:
            continue
        raise ValueError(
            f"Parameter {parameter.name} is flattened, as by FSDP1 or DeepSpeed's ZeRO, so {effect}. "
            "Use FSDP2 (fully_shard), or DistributedDataParallel with shard_state=True."
        )
