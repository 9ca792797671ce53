"""QK-clip (Kimi Team, 2025, "Kimi K2: Open Agentic Intelligence") for one set of attention layers."""

import contextlib
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp
from torch.distributed.tensor import DTensor

from ...dist.collectives import MeshDimGroup
from ...dist.sharding import get_local_tensor
from ...kernels.runtime.transfers import upload
from ..param_groups import strip_wrappers
from ..planning.param_info import ParamInfo
from ..planning.step_plan import StepPlan
from .projections import AttentionProjections, HeadLayout
from .ranks import get_dtensor_heads, get_tensor_parallel_heads
from .scaling import ScaledSlice, SliceScaler


class _Layer(NamedTuple):
    projections: AttentionProjections
    parameters: list[ParamInfo]
    head_layout: HeadLayout
    tensor_parallel_heads: range | None


@contextlib.contextmanager
def _add_layer_name_to_errors(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Cannot clip the attention logits of {name}: {error}.") from None


def _describe_layer(index: int, projections: AttentionProjections, parameters: Mapping[Tensor, ParamInfo]) -> _Layer:
    named_tensors = projections.list_named_tensors()
    with _add_layer_name_to_errors(f"entry {index} of max_logits"):
        for name, tensor in named_tensors:
            if tensor not in parameters:
                raise ValueError(
                    f"{name} has a tensor of shape {tuple(tensor.shape)} that this optimizer does not train. It is "
                    "frozen, belongs to another optimizer, or is a copy, such as a slice or FSDP2's unsharded "
                    "parameter. Pass the layers' modules, and call this directly after step()"
                )
    query_name, query = named_tensors[0]
    with _add_layer_name_to_errors(parameters[query].name):
        head_layout = projections.get_head_layout()
    heads = get_tensor_parallel_heads(query, projections.get_feature_dim(query_name, query), projections.num_heads)
    layer_parameters = [parameters[tensor] for _, tensor in named_tensors]
    return _Layer(projections, layer_parameters, head_layout, heads if projections.has_contiguous_heads else None)


def _get_local_heads(layer: _Layer, max_logits: Tensor) -> range:
    """Return the heads that this rank's `max_logits` belong to."""
    head_count, local_heads = layer.projections.num_heads, layer.tensor_parallel_heads
    if max_logits.shape == (head_count,) and not isinstance(max_logits, DTensor):
        return range(head_count)
    with _add_layer_name_to_errors(layer.parameters[0].name):
        if isinstance(max_logits, DTensor):
            if max_logits.shape == (head_count,):
                return get_dtensor_heads(max_logits)
        elif local_heads and max_logits.shape == (len(local_heads),):
            return local_heads
        hint = "If this rank computes only some heads, pass a DTensor that is sharded like them"
        raise ValueError(
            f"max_logits has shape {tuple(max_logits.shape)}, expected one value for each query head, ({head_count},); "
            "reduce the other dimensions with amax. "
            + (f"A plain tensor may instead have this rank's {len(local_heads)} heads" if local_heads else hint)
        )


class ClippingPlan:
    """Combines the layers' maxima over the ranks, and scales the heads that exceed the threshold.

    Building it changes nothing, and runs no collective.
    """

    def __init__(self, layers: Sequence[AttentionProjections], plan: StepPlan, groups: Sequence[MeshDimGroup]) -> None:
        parameters = {parameter.tensor: parameter for parameter in plan.parameters}
        described = [_describe_layer(index, projections, parameters) for index, projections in enumerate(layers)]
        # The optimizer's order is the same on all ranks, whatever the order of the caller's mapping.
        described.sort(key=lambda layer: layer.parameters[0].param_index)
        self._layers = {layer.projections.get_signature(): layer for layer in described}
        self._groups, self._device = groups, described[0].parameters[0].device
        self._head_counts = [layer.projections.num_heads for layer in described]
        self._padding = torch.full((max(self._head_counts),), -math.inf, dtype=torch.float32, device=self._device)

        slices: dict[Tensor, list[ScaledSlice]] = {}
        heads_by_factor: list[range] = []
        for projections, _, (key_head_count, row_ranges), _ in described:
            for name, tensor in projections.list_named_tensors():
                if tensor in slices:
                    raise ValueError(
                        f"Parameter {parameters[tensor].name} is in two projections, and would be scaled twice. Use "
                        "FusedQKVProjection for a fused weight. List a shared layer once, with the maximum of its uses."
                    )
                dim = projections.get_feature_dim(name, tensor)
                slices[tensor] = [
                    ScaledSlice(dim, rows, len(heads_by_factor) + key_head_index, takes_square_root)
                    for projection_name, rows, key_head_index, takes_square_root in row_ranges
                    if projection_name == name
                ]
            start, size = heads_by_factor[-1].stop if heads_by_factor else 0, projections.num_heads // key_head_count
            heads_by_factor += [
                range(first, first + size) for first in range(start, start + projections.num_heads, size)
            ]

        # A row for each factor, with the query heads that share it. Shorter rows repeat their heads.
        width = max(map(len, heads_by_factor))
        head_indices = [heads[column % len(heads)] for heads in heads_by_factor for column in range(width)]
        self._head_indices, self._width = upload(head_indices, torch.int64, self._device), width
        devices = {parameters[tensor].device for tensor in slices}
        self._scalers = [
            SliceScaler(slices, len(heads_by_factor), plan, device_plan)
            for device_plan in plan.device_plans
            if device_plan.tables.device in devices
        ]

    def __str__(self) -> str:
        """Describe what the ranks must agree on. Placeholder names may differ between them."""
        return "; ".join(
            f"{layer.projections.get_settings()} of "
            f"{[strip_wrappers(p.name) if 'param_names' in p.group else p.layout.shape for p in layer.parameters]}"
            for layer in self._layers.values()
        )

    def concatenate_logits(self, max_logits: Mapping[Hashable, Tensor]) -> Tensor:
        """Return this rank's maximum for every head of every layer, with -inf for the heads of other ranks."""
        parts = []
        for signature, layer in self._layers.items():
            heads, head_count = _get_local_heads(layer, max_logits[signature]), layer.projections.num_heads
            local = get_local_tensor(max_logits[signature]).to(self._device)
            if len(heads) == head_count:
                parts.append(local)
            else:
                parts += [self._padding[: heads.start], local, self._padding[: head_count - heads.start - len(heads)]]
        # An all-reduce may drop a NaN, but not an infinity.
        return torch.cat(parts).float().nan_to_num_(math.inf, math.inf, -math.inf)

    def run(self, maxima: Tensor, threshold: float) -> dict[Hashable, Tensor]:
        """Clip by the result of `concatenate_logits`, and return each layer's maxima over all ranks."""
        for group in self._groups:
            group.all_reduce(maxima, ReduceOp.MAX)
        shared_maxima = maxima.index_select(0, self._head_indices).view(-1, self._width).amax(1).double()
        # An overflow says nothing about the scale, and a factor of 0 would erase the head.
        is_clipped = (shared_maxima > threshold) & (shared_maxima < math.inf)
        factors = torch.where(is_clipped, threshold / shared_maxima, 1.0)
        for scaler in self._scalers:
            scaler.run(factors)
        return dict(zip(self._layers, maxima.split(self._head_counts), strict=True))
