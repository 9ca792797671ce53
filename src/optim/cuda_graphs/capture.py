"""Captures a step, or a full training iteration, in a CUDA graph that is validated before each replay."""

import contextlib
import gc
import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ...dist.host_collectives import all_reduce_max_on_host
from ...dist.sharding import get_local_tensor
from ...kernels.runtime.transfers import copy_to_device, make_host_tensor
from ..optimizer import ShardedOptimizer
from ..param_groups import iterate_parameters, make_group_snapshot
from .user_graphs import GROUP_CHANGED_MESSAGE, disable_group_observers

logger = logging.getLogger(__name__)
Result = TypeVar("Result")
# Ordered so that the maximum over the ranks is an action that all of them can take.
_REPLAY, _CAPTURE, _RUN_EAGERLY = range(3)


def capture(
    fn: Callable[..., Result],
    optimizer: ShardedOptimizer,
    *,
    warmup: int = 1,
    process_group: dist.ProcessGroup | None = None,
) -> Callable[..., Result]:
    """Wrap `fn`, which calls `optimizer.step()` once, so that calling it replays a CUDA graph.

    Each call has the effect of exactly one call of `fn`. The first `warmup` calls run eagerly, as
    real steps, and the next one captures the graph. Whenever something changes that the graph cannot
    follow, the same happens again. Step schedulers between calls, not in `fn`::

        run_iteration = shardstep.capture(train_on_batch, optimizer)
        for inputs, targets in batches:
            loss = run_iteration(inputs, targets)
            scheduler.step()

    Args:
        fn: `optimizer.step`, or a function of CUDA tensors that does not synchronize with the host.
            Its result is overwritten by the next call.
        optimizer: the shardstep optimizer that `fn` steps. Its parameters must be on one GPU.
        warmup: the number of eager calls before the capture. DistributedDataParallel needs 11.
        process_group: the group of any collectives in `fn` that span other ranks than the optimizer's own do, such as
            DistributedDataParallel's without `shard_state`. All these ranks decide together when to capture again.
    """
    if not isinstance(optimizer, ShardedOptimizer):
        raise TypeError(f"capture needs a shardstep optimizer, not {type(optimizer).__name__}.")
    if optimizer._stepper and fn == optimizer.step:
        raise ValueError("With step_in_backward, fn must call backward() as well as optimizer.step().")
    if warmup < 1:
        raise ValueError(f"warmup must be at least 1, not {warmup}: the first step compiles the kernels.")
    if not (process_group is None or isinstance(process_group, dist.ProcessGroup)):
        raise TypeError(f"process_group must be a ProcessGroup or None, not {type(process_group).__name__}.")
    devices = set()
    for tensor, name, _ in iterate_parameters(optimizer.param_groups):
        if not get_local_tensor(tensor).is_cuda:
            raise ValueError(f"Parameter {name} is not on a GPU, so there is no graph to capture. Step eagerly.")
        devices.add(get_local_tensor(tensor).device)
    if len(devices) != 1:
        raise ValueError(f"A graph captures one GPU's work, but the parameters are on {list(devices)}. Step eagerly.")
    return _CapturedFunction(fn, optimizer, warmup, devices.pop(), [process_group] if process_group else [])


class _CapturedFunction(Generic[Result]):
    def __init__(
        self,
        fn: Callable[..., Result],
        optimizer: ShardedOptimizer,
        warmup: int,
        device: torch.device,
        process_groups: list[dist.ProcessGroup],
    ) -> None:
        self._fn, self._optimizer, self._remaining_warmup_count = fn, optimizer, warmup
        self._device, self._process_groups = device, process_groups
        self._stream = torch.cuda.Stream(device)
        self._graph: _Graph[Result] | None = None

    def __call__(self, *args: Any) -> Result:
        with torch.cuda.device(self._device):
            action = self._synchronize_action(self._choose_action(args))
            if action != _REPLAY:
                self._graph = None
            if action == _RUN_EAGERLY:
                self._remaining_warmup_count -= 1
                return self._run_eagerly(args)
            if self._graph is None:
                logger.info("Capturing a CUDA graph of %s's step", self._optimizer.NAME)
                self._graph = _Graph(self._fn, self._optimizer, args, self._stream)
            return self._graph.replay()

    def _choose_action(self, args: Sequence[Any]) -> int:
        stepper = self._optimizer._stepper
        if (stepper and not stepper.is_idle) or self._optimizer._begin_step() is not None:
            return _RUN_EAGERLY
        if self._graph is not None:
            return _REPLAY if self._graph.prepare_replay(args) else _RUN_EAGERLY
        return _CAPTURE if self._remaining_warmup_count <= 0 else _RUN_EAGERLY

    def _synchronize_action(self, action: int) -> int:
        """NCCL requires that all ranks of a collective capture it, or replay it, or neither."""
        plan = self._optimizer._plan
        mesh_groups = [*plan.distributed.agreement.groups, plan.distributed.stage_group] if plan else []
        process_groups = [group.process_group for group in mesh_groups if group] + self._process_groups
        return all_reduce_max_on_host(process_groups, action) if process_groups else action

    def _run_eagerly(self, args: Sequence[Any]) -> Result:
        # Autograd remembers the stream of each parameter's first backward pass; it must be the capture's.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = self._fn(*args)
        torch.cuda.current_stream().wait_stream(self._stream)
        return result


@contextlib.contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Destroying an unreachable graph in the middle of a capture would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _get_signature(value: Any) -> object:
    """Return what a graph fixes about an argument or a gradient."""
    return (value.shape, value.dtype, value.device) if isinstance(value, Tensor) else value


class _Graph(Generic[Result]):
    """One CUDA graph, with the static arguments and gradients that it reads."""

    def __init__(
        self, fn: Callable[..., Result], optimizer: ShardedOptimizer, args: Sequence[Any], stream: torch.cuda.Stream
    ) -> None:
        assert optimizer._plan is not None
        self._optimizer, self._plan = optimizer, optimizer._plan
        self._tensors = [parameter.tensor for parameter in self._plan.parameters]
        self._requires_grad = [tensor.requires_grad for tensor in self._tensors]
        self._static_args = [_make_static_argument(arg) for arg in args]
        self._grad_is_none = [tensor.grad is None for tensor in self._tensors]
        initial_grads = [None if tensor.grad is None else weakref.ref(tensor.grad) for tensor in self._tensors]

        grads_by_step: list[list[Tensor | None]] = []
        # With step_in_backward, the graph adds to and consumes the gradients of earlier micro-batches.
        consumed_grads = [tensor.grad for tensor in self._tensors] if optimizer._stepper else None
        self._graph = torch.cuda.CUDAGraph()
        hook = optimizer.register_step_post_hook(lambda *_: grads_by_step.append([t.grad for t in self._tensors]))
        group_snapshot = make_group_snapshot(optimizer.param_groups, optimizer.OPTIONS)
        # In the default mode, another thread's CUDA call, such as a DataLoader's pinning, invalidates the capture.
        capturing = torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local")
        with hook, disable_group_observers(), _disable_garbage_collection(), capturing:
            self._result = fn(*self._static_args)
        if make_group_snapshot(optimizer.param_groups, optimizer.OPTIONS) != group_snapshot:
            raise RuntimeError(GROUP_CHANGED_MESSAGE)
        if len(grads_by_step) != 1:
            raise ValueError(f"The captured function must call optimizer.step() once, not {len(grads_by_step)} times.")

        self._grad_norm, (device_plan,) = optimizer.grad_norm, self._plan.device_plans
        self._grad_collector = device_plan.grad_collector
        if consumed_grads is None:
            self._grad_pointers, self._pointer_table = device_plan.grad_pointer_table.captured[-1]
        else:
            self._grad_pointers, grads_by_step[0] = [1] * len(self._tensors), consumed_grads
        # A bare step reads the gradients through a table. Any other code has their data pointers built in.
        self._uses_pointer_table = fn == optimizer.step and device_plan.backend.name == "triton"
        self._uses_pointer_table &= not self._grad_collector.has_temporaries
        self._input_grads = [
            (tensor, grad)
            for tensor, initial_grad, grad in zip(self._tensors, initial_grads, grads_by_step[0], strict=True)
            if not self._uses_pointer_table and initial_grad is not None and grad is not None and initial_grad() is grad
        ]
        self._output_grads = [] if self._uses_pointer_table else [(tensor, tensor.grad) for tensor in self._tensors]

    def prepare_replay(self, args: Sequence[Any]) -> bool:
        """Copy the new inputs to where the graph reads them. Return False if the graph cannot take them."""
        if self._optimizer._plan is not self._plan:
            return False
        if not self._uses_pointer_table and [tensor.requires_grad for tensor in self._tensors] != self._requires_grad:
            return False
        if list(map(_get_signature, args)) != list(map(_get_signature, self._static_args)):
            return False
        if not (self._update_grad_pointers() if self._uses_pointer_table else self._copy_grads()):
            return False
        with torch.no_grad():
            for static_arg, arg in zip(self._static_args, args, strict=True):
                if isinstance(arg, Tensor):
                    static_arg.copy_(arg)
            self._plan.hyperparameters.update(self._optimizer.param_groups)
        return True

    def _update_grad_pointers(self) -> bool:
        grads = self._grad_collector.collect()
        if grads is None or self._grad_collector.has_temporaries:
            return False
        if grads.pointers != self._grad_pointers:
            if [pointer == 0 for pointer in grads.pointers] != self._grad_is_none:
                return False
            copy_to_device(make_host_tensor(grads.pointers, torch.int64), self._pointer_table)
            self._grad_pointers = grads.pointers
        return True

    def _copy_grads(self) -> bool:
        if [tensor.grad is None for tensor in self._tensors] != self._grad_is_none:
            return False
        copies = [(static, tensor.grad) for tensor, static in self._input_grads if tensor.grad is not static]
        if any(_get_signature(static) != _get_signature(grad) for static, grad in copies):
            return False
        with torch.no_grad():
            for static, grad in copies:
                assert grad is not None
                static.copy_(grad)
        return True

    def replay(self) -> Result:
        self._graph.replay()
        for tensor, grad in self._output_grads:  # As the function's Python code would have left them.
            tensor.grad = grad
        self._optimizer._end_step(self._plan, [self._grad_pointers], self._grad_norm)
        return self._result


def _make_static_argument(arg: Any) -> Any:
    if isinstance(arg, Tensor) and arg.is_cuda:
        return arg.detach().clone()
    if arg is None or isinstance(arg, int | float | str):
        return arg
    raise TypeError(f"A captured function takes CUDA tensors and plain constants, not this {type(arg).__name__}.")
