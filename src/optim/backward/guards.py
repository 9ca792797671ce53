"""Detects training code that needs the gradients after `step_in_backward` has consumed them."""

import functools
import gc
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from .._compat import list_fsdp_parameters, queue_backward_callback
from ..planning.param_info import ParamGroup

_HasUpdated = Callable[[Sequence[Tensor]], bool]
_NEEDS_FSDP = (
    "step_in_backward would update {name} before its gradient is averaged over the ranks: {cause}. Apply FSDP2's "
    "fully_shard to the whole model (reshard_after_forward=False keeps the weights gathered), or turn step_in_backward "
    "off."
)


def check_options(group: ParamGroup, location: str) -> None:
    for name in ("max_grad_norm", "skip_nonfinite"):
        if group[name] is not None and group[name] is not False:
            raise ValueError(
                f"{name}={group[name]!r}{location} needs all gradients before the first update, which step_in_backward "
                "never has. Pass max_param_grad_norm instead: it clips each parameter by its own norm, skips one whose "
                "gradient is not finite, and may be math.inf. It also replaces a checkpoint's setting."
            )
    if "lookahead_k" in group:
        raise ValueError(
            f"Lookahead{location} skips the parameters whose gradients step_in_backward has freed; use one."
        )


def _list_instances(cls: type) -> list[Any]:
    """`isinstance` would read `__class__`, which runs the code of lazy proxies."""
    return [instance for instance in gc.get_objects() if issubclass(type(instance), cls)]


def check_data_parallelism(named_tensors: Sequence[tuple[str, Tensor]]) -> None:
    """DistributedDataParallel, FSDP1 and manual all-reduces all reduce a gradient after its hook has run."""
    dtensors = [(name, t) for name, t in named_tensors if isinstance(t, DTensor) and t.device_mesh.size() > 1]
    # After gc.freeze() the scan finds nothing, and the hooks have to tell.
    if dtensors and (managed_ids := set(map(id, list_fsdp_parameters(_list_instances)))):
        for name in (name for name, tensor in dtensors if id(tensor) not in managed_ids):
            raise RuntimeError(describe_unmanaged_dtensor(name))
    names = {id(tensor): name for name, tensor in named_tensors if not isinstance(tensor, DTensor)}
    if not (names and dist.is_initialized()):
        return
    if dist.get_world_size() > 1:
        cause = "it is a plain tensor, as under DistributedDataParallel (DDP)"
        raise RuntimeError(_NEEDS_FSDP.format(name=next(iter(names.values())), cause=cause))
    for model in _list_instances(DistributedDataParallel):
        for name in (names[id(tensor)] for tensor in model.parameters() if id(tensor) in names):
            raise RuntimeError(_NEEDS_FSDP.format(name=name, cause="it is in a DistributedDataParallel (DDP) module"))


def describe_unmanaged_dtensor(name: str) -> str:
    """Only FSDP2 delivers gradients in the same order on every rank, which the collectives of a step rely on."""
    return _NEEDS_FSDP.format(name=name, cause="it is a DTensor that FSDP2 does not manage")


def has_reentrant_checkpoint() -> bool:
    """Return whether a pending autograd graph has a node that will run a backward pass of its own."""
    return any("checkpoint" in type(node).__name__.lower() for node in _list_instances(BackwardCFunction))


class LossScaling:
    """Whether the running backward pass started from a loss that a GradScaler has scaled."""

    is_active = False

    @classmethod
    def check(cls) -> None:
        if cls.is_active:
            cls.is_active = False
            raise RuntimeError(
                "step_in_backward would update with gradients that GradScaler has neither unscaled nor checked. Train "
                "in bfloat16 without a GradScaler, or turn step_in_backward off. Nothing was changed."
            )

    @classmethod
    def _begin(cls, grad: Tensor) -> None:
        cls.is_active = True
        queue_backward_callback(functools.partial(setattr, cls, "is_active", False))

    @classmethod
    def observe(cls, losses: Any) -> None:
        for loss in losses if isinstance(losses, list | tuple) else [losses]:
            if isinstance(loss, Tensor) and loss.requires_grad:
                loss.register_hook(cls._begin)


@functools.cache
def install_guards(has_updated: _HasUpdated) -> None:
    """Wrap loss scaling and torch's clipping, which have no hooks. Both would otherwise fail silently or late."""
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    for scaler_class in torch.amp.GradScaler, ShardedGradScaler:
        scaler_class.scale = _add_scaling_observer(scaler_class.scale)  # type: ignore[method-assign]
    # `clip_grad_norm_` calls the first. Programs import both by name, so every module's reference is replaced.
    originals = nn.utils.clip_grads_with_norm_, nn.utils.clip_grad_value_
    wrappers = {id(original): _add_clipping_check(has_updated, original) for original in originals}
    for module in list(sys.modules.values()):
        namespace = vars(module) if type(module) is ModuleType else {}
        namespace.update(
            {name: wrappers[id(value)] for name, value in list(namespace.items()) if id(value) in wrappers}
        )


def _add_scaling_observer(scale: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(scale)
    def scale_and_observe(scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        losses = scale(scaler, outputs)
        if scaler.is_enabled():
            LossScaling.observe(losses)
        return losses

    return scale_and_observe


@functools.cache
def install_accelerate_guard(has_updated: _HasUpdated, accelerate: Any) -> None:
    """Accelerate, and so Trainer, never calls torch's clipping for parameters without gradients."""
    accelerate.Accelerator.clip_grad_norm_ = _add_clipping_check(has_updated, accelerate.Accelerator.clip_grad_norm_)


def _add_clipping_check(has_updated: _HasUpdated, clip: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(clip)

    @functools.wraps(clip)
    def check_and_clip(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        given = call.arguments["parameters"]
        parameters = call.arguments["parameters"] = [given] if isinstance(given, Tensor) else list(given)
        if has_updated(parameters) and call.arguments.get("max_norm") != math.inf:
            raise RuntimeError(
                "Cannot clip the gradients: step_in_backward has already applied and freed them. Remove the clipping "
                "call, or set the framework's clipping option to 0, and pass max_param_grad_norm to the optimizer."
            )
        return clip(*call.args, **call.kwargs)

    return check_and_clip
