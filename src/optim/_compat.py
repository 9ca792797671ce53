"""The private torch APIs that this package uses. Each has a contract test."""

import contextlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.autograd.function import BackwardCFunction

disable_dynamo = _disable_dynamo
"""Unlike `torch.compiler.disable`, it does not import Dynamo before the first call."""
assert_on_device = torch._assert_async
foreach_copy, foreach_zero = torch._foreach_copy_, torch._foreach_zero_
Convolution = nn.modules.conv._ConvNd
get_backward_id: Callable[[], int] = torch._C._current_graph_task_id
"""Returns the id of the backward call that this thread is executing, or -1."""
_NO_RANGE = contextlib.nullcontext()


class TensorGuard(Protocol):
    def check(self, *tensors: Tensor) -> bool: ...


def make_tensor_guard(tensors: Sequence[Tensor]) -> TensorGuard:
    """Return a guard that compares the dtypes, shapes and strides of many tensors in one call, as torch.compile does.

    It also fails for harmless changes, such as entering autocast.
    """
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


def profile_range(name: str) -> contextlib.AbstractContextManager[object]:
    """Return `record_function(name)` while a profiler runs. Otherwise its cost would show in a small step."""
    return torch.profiler.record_function(name) if torch._C._autograd._profiler_enabled() else _NO_RANGE


def get_version(tensor: Tensor) -> int:
    """Return the version counter, which every in-place write increments."""
    return tensor._version


def is_zero_tensor(tensor: Tensor) -> bool:
    """Return whether `tensor` is one of autograd's zero tensors, which have no storage."""
    return tensor._is_zerotensor()


def get_load_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Callable[..., Any]], list[Callable[..., Any]]]:
    """Return the pre-hooks and the post-hooks of `load_state_dict`."""
    pre_hooks, post_hooks = (
        optimizer._optimizer_load_state_dict_pre_hooks,
        optimizer._optimizer_load_state_dict_post_hooks,
    )
    return list(pre_hooks.values()), list(post_hooks.values())


def get_members(module: nn.Module) -> tuple[Mapping[str, object], Mapping[str, object]]:
    """Return a module's direct parameters and submodules, without running its code, even before its `__init__`."""
    return vars(module).get("_parameters", {}), vars(module).get("_modules", {})


def get_fsdp1_shapes(tensor: Tensor) -> Sequence[torch.Size] | None:
    """Return the shapes that FSDP1 flattened into `tensor`, or None if it did not flatten it.

    With `use_orig_params=True`, FSDP1 records no shapes on the tensor, and the result is empty.
    """
    if getattr(tensor, "_is_flat_param", False):
        return list(tensor._shapes)  # type: ignore[attr-defined]
    return [] if getattr(tensor, "_fsdp_flattened", False) else None


def queue_backward_callback(callback: Callable[[], None]) -> None:
    """Run `callback` on the caller's streams when the current backward call ends, unless that call raises."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_accumulating_leaf() -> bool:
    """Return whether autograd itself is calling a post-accumulate hook. FSDP2 calls them from elsewhere."""
    return isinstance(torch._C._current_autograd_node(), torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def find_reentrant_node() -> Any:
    """Return the node of the outermost backward call from which the current one was started, or None."""
    node, is_nested, frame = None, False, inspect.currentframe()
    while frame := frame and frame.f_back:
        is_nested |= frame.f_code.co_name == "_engine_run_backward"
        if is_nested and frame.f_code.co_name.startswith("apply"):
            node = owner if isinstance(owner := frame.f_locals.get("self"), BackwardCFunction) else node
    return node


def list_fsdp_parameters(list_instances: Callable[[type], list[Any]]) -> list[Tensor]:
    """Return the sharded parameters that FSDP2 manages. A parameter has no reference to its manager."""
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    return [manager.sharded_param for manager in list_instances(FSDPParam) if hasattr(manager, "sharded_param")]
