"""Follows each backward pass through the parameters' hooks, and decides when a gradient is final."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from ...kernels.runtime.streams import is_capturing
from .._compat import (
    disable_dynamo,
    find_reentrant_node,
    get_backward_id,
    is_accumulating_leaf,
    queue_backward_callback,
)
from ..cuda_graphs.user_graphs import guard_captured_plan
from ..param_groups import iterate_parameters, make_group_snapshot
from ..planning.step_plan import StepPlan
from . import guards
from .dispatcher import Dispatcher

if TYPE_CHECKING:
    from ..optimizer import ShardedOptimizer

_RELOAD_HINT = "Load the last checkpoint into the model and into a new optimizer, or call load_state_dict()."
_steppers: weakref.WeakSet[BackwardStepper] = weakref.WeakSet()


@dataclass
class BackwardPass:
    """One step's backward pass, from its first gradient until `step()`."""

    plan: StepPlan
    group_snapshot: list[object]
    is_captured: bool
    defers_new_parameters: bool
    backward_id: int | None = None
    """The id of the outermost backward call. Reentrant checkpointing runs others inside it."""
    is_finished: bool = False
    hook_counts: dict[int, int] = field(default_factory=dict)
    deferred_ids: set[int] = field(default_factory=set)
    host_grads: dict[int, Tensor] = field(default_factory=dict)


class BackwardStepper:
    """The hooks and the progress of one optimizer. Parameters are keyed by `id`, so that it keeps none alive."""

    def __init__(self, optimizer: ShardedOptimizer) -> None:
        self._get_optimizer, self._lock = weakref.ref(optimizer), threading.RLock()
        self._handles: dict[int, RemovableHandle] = {}
        self._hooked_plan: StepPlan | None = None
        self._dispatched_plan: StepPlan | None = None
        self._dispatchers: list[Dispatcher] = []
        self._dispatcher_by_id: dict[int, Dispatcher] = {}
        self._max_hook_counts: dict[int, int] = {}
        self._pass: BackwardPass | None = None
        self._last_backward_id, self._is_nested = -1, False
        self._accumulation_depth = 0
        self._fatal_error: str | None = None
        _steppers.add(self)
        guards.install_guards(_has_updated)

    def __del__(self) -> None:
        self._remove_hooks()
        self.reset()

    @property
    def _optimizer(self) -> ShardedOptimizer:
        optimizer = self._get_optimizer()
        assert optimizer is not None
        return optimizer

    @property
    def is_idle(self) -> bool:
        return self._pass is None and self._fatal_error is None

    def register_hooks(self) -> None:
        """Hook the parameters that are in the groups now. Frameworks replace them after the constructor."""
        self._remove_hooks()
        tensors = [tensor for tensor, _, _ in iterate_parameters(self._optimizer.param_groups)]
        release_parameters(set(map(id, tensors)))
        hook = functools.partial(_call_hook, weakref.ref(self))
        for tensor in tensors:
            if tensor.requires_grad and tensor.is_leaf and not is_lazy(tensor):
                self._handles[id(tensor)] = tensor.register_post_accumulate_grad_hook(hook)
        self._hooked_plan = self._optimizer._plan

    def _remove_hooks(self) -> None:
        while self._handles:
            self._handles.popitem()[1].remove()

    def refresh_hooks(self) -> None:
        if self._hooked_plan is None or self._hooked_plan is not self._optimizer._plan:
            self.register_hooks()

    @contextlib.contextmanager
    def accumulate(self) -> Iterator[None]:
        self._accumulation_depth += 1
        try:
            yield
        finally:
            self._accumulation_depth -= 1

    def _receive_gradient(self, tensor: Tensor) -> None:
        # torch's pipeline schedules make FSDP2 reduce outside any backward pass, and then rescale the gradients.
        if (backward_id := get_backward_id()) < 0:
            return
        if backward_id != self._last_backward_id and not self._enter_backward(tensor, backward_id):
            return
        assert self._pass is not None
        backward_pass, key = self._pass, id(tensor)
        if tensor.grad is None or (dispatcher := self._dispatcher_by_id.get(key)) is None:
            return
        parameter = dispatcher.entries[key].parameter
        if parameter.layout.mesh is not None and parameter.layout.mesh.size() > 1 and is_accumulating_leaf():
            if self._has_consumed_gradients():
                self._raise_fatal_error(guards.describe_unmanaged_dtensor(parameter.name))
            raise RuntimeError(guards.describe_unmanaged_dtensor(parameter.name))
        count = backward_pass.hook_counts[key] = backward_pass.hook_counts.get(key, 0) + 1
        if key in dispatcher.updated_ids:
            self._raise_fatal_error(
                f"Parameter {parameter.name} received another gradient after step_in_backward had updated it. With "
                "activation checkpointing, pass use_reentrant=False."
            )
        max_count = self._max_hook_counts.get(key)
        is_unknown = max_count is None and (self._is_nested or backward_pass.defers_new_parameters)
        # A user's later hook may modify the gradient. `step()` moves this hook behind it.
        handle = self._handles[key]
        if not (is_last_hook := next(reversed(handle.hooks_dict_ref() or ())) == handle.id):
            self._hooked_plan = None
        if count == 1 and (max_count or 1) == 1 and not is_unknown and is_last_hook:
            dispatcher.add_gradient(tensor)
            return
        # Under reentrant checkpointing, only a whole pass shows which parameters get more than one gradient.
        dispatcher.remove_gradient(tensor)
        backward_pass.deferred_ids.add(key)
        if key in backward_pass.host_grads:
            tensor.grad += backward_pass.host_grads.pop(key).to(parameter.device)
        elif count == 1 and is_unknown and is_last_hook and not backward_pass.is_captured:
            backward_pass.host_grads[key], tensor.grad = tensor.grad.cpu(), None

    def _enter_backward(self, tensor: Tensor, backward_id: int) -> bool:
        """Handle the first gradient of a backward call. Return whether that call updates the parameters."""
        outer_node = find_reentrant_node()
        if self._pass and self._pass.is_finished:
            tensor.grad = None
            raise RuntimeError(
                "backward() ran twice before step(), but step_in_backward updates the parameters in the first call. "
                "Add the losses, or run all calls but the last inside `with optimizer.accumulate_gradients():`; "
                "docs/memory.md shows how in Accelerate and Lightning. If this optimizer is not in use, delete it."
            )
        if self._pass and outer_node is None and self._pass.backward_id not in (None, backward_id):
            self._handle_interrupted_pass()
        self._check_fatal_error()
        if self._accumulation_depth:
            return False
        backward_pass = self._pass or self._begin_pass()
        self._last_backward_id, self._is_nested = backward_id, outer_node is not None
        if outer_node is None:
            self._observe_outermost_backward(backward_pass)
        else:  # A callback would run at the end of the nested call, so continue from a node of the outermost one.
            next_node = next(node for node, _ in outer_node.next_functions if node is not None)
            handles: list[RemovableHandle] = []
            handles += [next_node.register_prehook(lambda _: self._observe_outermost_backward(backward_pass, handles))]
        return True

    def _observe_outermost_backward(self, backward_pass: BackwardPass, handles: Sequence[RemovableHandle] = ()) -> None:
        for handle in handles:
            handle.remove()
        if backward_pass is not self._pass or backward_pass.backward_id == get_backward_id():
            return
        if backward_pass.backward_id is not None:
            self._handle_interrupted_pass()
            return
        backward_pass.backward_id = get_backward_id()
        # Queuing twice puts the callback behind FSDP2's, which deliver the last gradients.
        queue_backward_callback(functools.partial(queue_backward_callback, self._finish_pass))

    def _begin_pass(self) -> BackwardPass:
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        guards.LossScaling.check()
        plan, replan_reason = optimizer._plan, optimizer._begin_step()
        if replan_reason or plan is not self._dispatched_plan:
            guards.check_data_parallelism([(name, t) for t, name, _ in iterate_parameters(groups) if t.requires_grad])
            if accelerate := sys.modules.get("accelerate"):
                guards.install_accelerate_guard(_has_updated, accelerate)
        if plan is None or replan_reason:
            plan = optimizer._make_plan(replan_reason or "first step")
        if plan is not self._dispatched_plan:
            self._dispatched_plan, self._dispatchers = plan, list(map(Dispatcher, plan.device_plans))
            self._dispatcher_by_id = {key: dispatcher for dispatcher in self._dispatchers for key in dispatcher.entries}
            self._max_hook_counts = {}
        if is_captured := is_capturing():
            guard_captured_plan(plan)
        plan.hyperparameters.update(groups)
        plan.reset_sums()
        for dispatcher in self._dispatchers:
            dispatcher.begin()
        defers = not self._max_hook_counts and guards.has_reentrant_checkpoint()
        self._pass = BackwardPass(plan, make_group_snapshot(groups, optimizer.OPTIONS), is_captured, defers)
        return self._pass

    @disable_dynamo
    @torch.no_grad()
    def _finish_pass(self) -> None:
        """Update with the deferred gradients, and with those that only earlier micro-batches have produced."""
        if (backward_pass := self._pass) is None:
            return
        for dispatcher in self._dispatchers:
            for key, entry in dispatcher.entries.items():
                tensor = entry.parameter.tensor
                if key in backward_pass.host_grads:
                    tensor.grad = backward_pass.host_grads.pop(key).to(entry.parameter.device)
                if tensor.grad is not None and (
                    key in backward_pass.deferred_ids or key not in backward_pass.hook_counts
                ):
                    dispatcher.add_gradient(tensor)
            dispatcher.run_pending_buckets()
            dispatcher.join()
        self._optimizer.grad_norm = backward_pass.plan.compute_clipped_grad_norm()
        for key, count in backward_pass.hook_counts.items():
            self._max_hook_counts[key] = max(count, self._max_hook_counts.get(key, 0))
        backward_pass.is_finished, self._last_backward_id = True, -1

    def _has_consumed_gradients(self) -> bool:
        return bool(self._pass and (self._pass.host_grads or any(d.updated_ids for d in self._dispatchers)))

    def _handle_interrupted_pass(self) -> None:
        """Handle a backward pass that has raised. If it has consumed no gradient, training can continue."""
        if self._has_consumed_gradients():
            self._raise_fatal_error(
                "A backward pass raised an exception after step_in_backward had applied a part of the step."
            )
        self.reset()

    def _raise_fatal_error(self, message: str) -> NoReturn:
        self.reset()
        self._fatal_error = f"{message} The model and the optimizer's state are inconsistent. {_RELOAD_HINT}"
        raise RuntimeError(self._fatal_error)

    def _check_fatal_error(self) -> None:
        if self._fatal_error:
            raise RuntimeError(self._fatal_error)

    def reset(self) -> None:
        """Forget any backward pass in progress, and any error."""
        if self._pass and not self._pass.is_finished:
            # The rest of a half-applied step's gradients must not be added to those of the next step.
            for parameter in self._pass.plan.parameters if self._has_consumed_gradients() else ():
                parameter.tensor.grad = None
            for dispatcher in self._dispatchers:
                dispatcher.join()
        self._pass, self._fatal_error, self._last_backward_id = None, None, -1

    def get_finished_pass(self) -> BackwardPass | None:
        """Return the pass that awaits `step()`, if any. Raise if one was interrupted. Call it outside of backward."""
        if self._pass and not self._pass.is_finished:
            self._handle_interrupted_pass()
        self._check_fatal_error()
        return self._pass

    def check_no_pending_step(self, call: str) -> None:
        if self.get_finished_pass():
            raise RuntimeError(
                f"{call} was called between backward() and step(), but step_in_backward has already applied the "
                "gradients. Call step() first. To skip a batch, decide before backward()."
            )

    def complete_pass(self) -> StepPlan | None:
        """Return the plan of the step's backward pass, if there was one. Raise if the user expected to affect it."""
        backward_pass, optimizer = self.get_finished_pass(), self._optimizer
        if backward_pass is None:
            return None
        self._pass = None
        if backward_pass.is_captured != is_capturing():
            raise RuntimeError("With step_in_backward, capture backward() and step() in one CUDA graph, or neither.")
        if backward_pass.group_snapshot != make_group_snapshot(optimizer.param_groups, optimizer.OPTIONS):
            raise RuntimeError(
                "A parameter group changed between backward() and step(), but step_in_backward has already applied "
                "the old values. Set lr and the other options before backward(), or after step()."
            )
        for dispatcher in self._dispatchers:
            for key in dispatcher.updated_ids:
                if (parameter := dispatcher.entries[key].parameter).tensor.grad is not None:
                    raise RuntimeError(
                        f"Parameter {parameter.name} was given a gradient after step_in_backward had updated it. "
                        "Change gradients in a hook from Tensor.register_hook, or add the term to the loss."
                    )
        return backward_pass.plan


@disable_dynamo
def _call_hook(stepper_reference: weakref.ref[BackwardStepper], tensor: Tensor) -> None:
    if (stepper := stepper_reference()) and stepper._get_optimizer():
        with stepper._lock, torch.no_grad():  # Autograd has a thread for each device.
            stepper._receive_gradient(tensor)


def _has_updated(tensors: Sequence[Tensor]) -> bool:
    """An empty list counts, because it is what remains of a list of the parameters that have gradients."""
    dispatchers = (dispatcher for stepper in _steppers if stepper._pass for dispatcher in stepper._dispatchers)
    return any(not (tensors and dispatcher.updated_ids.isdisjoint(map(id, tensors))) for dispatcher in dispatchers)


def release_parameters(param_ids: Set[int]) -> None:
    """Unhook older optimizers from the parameters of a newer one. Their next `step()` takes the parameters back."""
    for stepper in _steppers:
        for key in stepper._handles.keys() & param_ids:
            stepper._handles.pop(key).remove()
            stepper._hooked_plan = None
            if stepper._pass and not stepper._pass.is_finished:
                with contextlib.suppress(RuntimeError):  # The older optimizer raises it again if it is used.
                    stepper._handle_interrupted_pass()
