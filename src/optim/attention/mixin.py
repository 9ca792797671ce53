"""The part of the base class that clips attention logits."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, TypeVar, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ...dist.collectives import MeshDimGroup
from ...dist.consistency import raise_on_all_ranks
from ...kernels.runtime.streams import is_capturing
from .. import options
from .._compat import disable_dynamo, profile_range
from ..cuda_graphs.user_graphs import begin_capture
from ..executors.grad_norm import find_grad_norm_group
from ..planning.step_plan import StepPlan
from .clipping_plan import ClippingPlan
from .projections import AttentionProjections, parse_option
from .ranks import ProcessGroupArgument, find_reduction_groups

if TYPE_CHECKING:
    from ..optimizer import ShardedOptimizer

logger = logging.getLogger(__name__)
Layer = TypeVar("Layer", bound=AttentionProjections)
_THRESHOLD = options.Option(
    "a Python number above 0", lambda value: options.is_real(value) and options.POSITIVE.accepts(value)
)


def _check_max_logits(max_logits: object) -> None:
    if not isinstance(max_logits, Mapping):
        raise TypeError(
            f"max_logits must map each layer's projections to a tensor, not be a {type(max_logits).__name__}."
        )
    if not max_logits:
        raise ValueError("max_logits is empty. Record each attention layer's maxima in the forward pass.")
    for index, (layer, logits) in enumerate(max_logits.items()):
        if not isinstance(layer, AttentionProjections):
            raise TypeError(
                f"Key {index} of max_logits is a {type(layer).__name__}; use a QKProjections, a FusedQKVProjection or "
                "an MLAProjections."
            )
        if not (isinstance(logits, Tensor) and logits.is_floating_point()):
            actual = logits.dtype if isinstance(logits, Tensor) else type(logits).__name__
            raise TypeError(f"Value {index} of max_logits must be a floating-point tensor, not {actual}.")


class _ClippingPlanCache:
    """The clipping plans of one step plan, by layers and process group. CUDA graphs read their tables."""

    def __init__(self, step_plan: StepPlan, old_cache: _ClippingPlanCache | None) -> None:
        self.step_plan, self.plans = step_plan, dict[Hashable, ClippingPlan]()
        # One rank may replace its step plan alone. It must then rebuild the clipping plans without a collective.
        self.validated_groups: dict[Hashable, list[MeshDimGroup]] = {}
        if old_cache and old_cache.step_plan.distributed is step_plan.distributed:
            self.validated_groups = old_cache.validated_groups


class AttentionClippingMixin:
    _clipping_plan_cache: _ClippingPlanCache | None = None

    @disable_dynamo
    @torch.no_grad()
    def clip_attention_logits(
        self,
        max_logits: Mapping[Layer, Tensor],
        threshold: float = 100.0,
        *,
        process_group: bool | ProcessGroup | DeviceMesh | None = None,
    ) -> dict[Layer, Tensor]:
        """QK-clip (Kimi Team, 2025): scale down the queries and keys of each head whose logits exceed `threshold`.

        Call it on every rank after `step()`. Only the first call with a set of layers synchronizes with the host. It
        returns each layer's maxima over all ranks, in float32. A head with a maximum of NaN or inf is reported as inf,
        and is not scaled.

        Args:
            max_logits: maps each layer's `QKProjections`, `FusedQKVProjection` or `MLAProjections` to the greatest
                softmax input of each query head on this rank, with shape (num_heads,). Under tensor parallelism, it may
                have this rank's heads only.
            threshold: the greatest logit that is not clipped.
            process_group: a process group or 1-D mesh of the ranks that hold replicas of the parameters, if their
                meshes do not span them, as under DistributedDataParallel without `shard_state`. False is no such ranks.
        """
        optimizer = cast("ShardedOptimizer", self)
        _check_max_logits(max_logits)
        threshold = float(parse_option("threshold", threshold, _THRESHOLD))
        process_group = parse_option("process_group", process_group, options.OPTIONAL_GROUP)
        if optimizer._stepper:
            optimizer._stepper.check_no_pending_step("clip_attention_logits()")
        step_plan, replan_reason = optimizer._plan, optimizer._begin_step()
        if step_plan is None or replan_reason:  # For example, GradScaler has skipped the first step.
            step_plan = optimizer._make_plan(replan_reason or "first step")
        if is_capturing():
            begin_capture(step_plan, optimizer.param_groups)

        with profile_range("shardstep::clip_attention_logits"):
            signatures = {layer: layer.get_signature() for layer in max_logits}
            logits = {signatures[layer]: tensor for layer, tensor in max_logits.items()}
            plan = self._get_clipping_plan(step_plan, list(max_logits), logits, threshold, process_group)
            maxima = plan.run(plan.concatenate_logits(logits), threshold)
        return {layer: maxima[signature] for layer, signature in signatures.items()}

    def _get_clipping_plan(
        self,
        step_plan: StepPlan,
        layers: list[Layer],
        logits: Mapping[Hashable, Tensor],
        threshold: float,
        process_group: ProcessGroupArgument,
    ) -> ClippingPlan:
        optimizer, cache = cast("ShardedOptimizer", self), self._clipping_plan_cache
        if cache is None or cache.step_plan is not step_plan:
            cache = self._clipping_plan_cache = _ClippingPlanCache(step_plan, cache)
        key = frozenset(logits), len(layers), process_group
        if key in cache.plans:
            return cache.plans[key]
        if is_capturing():
            raise RuntimeError(
                "clip_attention_logits needs a new plan. Call it once before capturing, with the same layers and "
                "process_group; or call it in every call of the function that you give to shardstep.capture."
            )
        with torch.inference_mode(False), torch.no_grad():
            if key in cache.validated_groups:
                plan = ClippingPlan(layers, step_plan, cache.validated_groups[key])
            else:
                tensors = [tensor for layer in layers for _, tensor in layer.list_named_tensors()]
                stages = find_grad_norm_group(optimizer._grad_norm_group, tensors, optimizer._shard_state)
                # Without a mesh, nothing shows whether those ranks are stages or replicas.
                has_mesh = optimizer._get_zero_mesh() is not None or any(isinstance(t, DTensor) for t in tensors)
                stage_count = stages.process_group.size() if stages and has_mesh else 1
                groups = find_reduction_groups(tensors, optimizer._get_zero_mesh(), process_group, stage_count)
                descriptions: dict[MeshDimGroup, str] = {}
                with raise_on_all_ranks(groups, "clip its attention logits", descriptions):
                    plan = ClippingPlan(layers, step_plan, groups)
                    plan.concatenate_logits(logits)
                    descriptions.update(dict.fromkeys(groups, f"clip_attention_logits with {threshold=} for {plan}"))
                cache.validated_groups[key] = groups
        logger.info("Planned QK-clip for %d layers", len(layers))
        cache.plans[key] = plan
        return plan
