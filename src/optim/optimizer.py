"""The base class of every optimizer: the constructor, `step`, `zero_grad` and `summary`."""

import collections
import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast, overload

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ..dist.replicas import reject_ddp_join
from ..dist.sharding import get_local_grad
from ..kernels.backends.selection import EXECUTIONS
from ..kernels.runtime.streams import is_capturing
from . import options
from ._compat import disable_dynamo, foreach_zero, get_version, profile_range
from .attention.mixin import AttentionClippingMixin
from .backward.stepper import BackwardStepper, release_parameters
from .cuda_graphs.user_graphs import guard_captured_plan, observe_captured_step
from .executors.update_stats import make_missing_statistics, name_statistics
from .observable_dict import ObservableDict, ObservableState
from .options import CommonOptions, Option
from .param_groups import Params, iterate_parameters, to_param_list
from .planning.flat_parameters import check_flat_parameters
from .planning.param_info import Modes
from .planning.planner import Planner, PlanRequest
from .planning.rank_agreement import select_backends
from .planning.step_plan import StepPlan
from .state.allocation import init_state
from .state.dcp.detection import is_dcp_init_step
from .state.state_dict import StateDictOptimizer
from .summary import format_summary

_EXECUTIONS = {name: name for name in EXECUTIONS} | {"foreach": "torch", "single": "torch"}
_GLOBAL_OPTIONS = {
    "execution": options.make_choice_option(*_EXECUTIONS),
    **dict.fromkeys(["capturable", *Modes._fields], options.FLAG),
    "shard_state": Option(
        "True, False, a process group or a 1-D mesh",
        lambda value: isinstance(value, bool) or options.is_one_dimensional_group(value),
        convert=options.FLAG.convert,
    ),
    "grad_norm_group": options.OPTIONAL_GROUP,
}
_GLOBAL_DEFAULTS = {"execution": "auto", "capturable": False, "shard_state": False, "grad_norm_group": None}
_GLOBAL_DEFAULTS |= Modes()._asdict()
_PICKLED_ATTRIBUTES = (
    "_execution",
    "_shard_state",
    "_grad_norm_group",
    "_modes",
    "_original_shapes",
    "_unlisted_defaults",
    "grad_norm",
    "skipped_steps",
)


class ShardedOptimizer(AttentionClippingMixin, StateDictOptimizer):
    """The base class of every optimizer. A subclass supplies `NAME`, `OPTIONS` and `_recipe`.

    Every subclass takes these keywords:

    Args:
        max_grad_norm: clip the gradients by their global L2 norm inside the step, without writing them. A norm that
            is not finite skips the step.
        max_param_grad_norm: clip each parameter's gradient by its own L2 norm over all shards, after `max_grad_norm`.
            A parameter whose norm is not finite skips the step.
        skip_nonfinite: skip the step on all ranks if any gradient is inf or NaN.
        grad_norm_group: one more process group or 1-D mesh for the norm and the skip to span, with one rank of each
            pipeline stage. None is the "pp" dimension of the parameters' root mesh, if it has one; False is no group.
        shard_state: ZeRO-1 for replicated parameters: True (all ranks), a process group or a 1-D mesh.
        state_dtype: the dtype of unquantized moments: float32, bfloat16 or float16. None is the parameter's dtype, or
            float32 with `master_weights="full"`. A second moment that would be float16 is float32.
        master_weights: for 16-bit parameters, "semi" keeps a float32 copy, and "full" (or True) also float32 moments.
            "split" keeps the same float32 value in a bfloat16 parameter and 2 bytes of state.
        stochastic_rounding: round every 16-bit store stochastically, and not to nearest.
        seed: the seed of the random bits for rounding. It advances if an earlier optimizer used it on the same
            parameters.
        decay_1d: False turns weight decay off for parameters with fewer than two dimensions, such as biases and norms.
        cautious_weight_decay: decay only the elements that the update does not move away from zero (Chen et al., 2025).
        offload_state: keep the state of GPU parameters in pinned host memory. The GPU still computes the update.
        step_in_backward: update the parameters during `backward()`, as their gradients arrive, and free the gradients.
            Call `step()` after each backward pass as usual, and see `accumulate_gradients`.
        track_update_stats: measure the values that `get_update_stats` returns.
        execution: the backend: "triton" (GPU kernels), "inductor" (compiled for a CPU), "torch" (eager) or "auto".
        capturable: accepted for compatibility with torch.optim. Every GPU step can be captured in a CUDA graph.

    Attributes:
        state: each parameter's state. With `offload_state`, reading the attribute waits for the GPU.
        grad_norm: the last step's gradient norm before clipping, as a float32 device tensor. It needs `max_grad_norm`,
            or `max_param_grad_norm` in every group.
        skipped_steps: the number of steps that this object has skipped, as an int64 tensor. It is not saved.
    """

    _grad_norm_group: bool | dist.ProcessGroup | DeviceMesh | None = None

    @torch.inference_mode(False)
    def __init__(self, params: Params, defaults: Mapping[str, Any], common: CommonOptions) -> None:
        if unexpected_keys := common.keys() - CommonOptions.__annotations__.keys():
            raise TypeError(f"{self.NAME} has no argument {sorted(unexpected_keys)[0]!r}.")
        if isinstance(params, Tensor):
            raise TypeError("params must be an iterable or a module; wrap a single tensor in a list.")
        given = options.normalize({**_GLOBAL_DEFAULTS, **common}, _GLOBAL_OPTIONS)
        options.check(given, _GLOBAL_OPTIONS)
        self._execution, self._shard_state = _EXECUTIONS[given["execution"]], given["shard_state"]
        self._grad_norm_group = given["grad_norm_group"]
        self._modes = Modes(*(given[name] for name in Modes._fields))
        self._plan = self._stepper = None
        self.grad_norm: Tensor | None = None
        self.skipped_steps = torch.zeros((), dtype=torch.int64, device="cpu")

        items = to_param_list(params)
        # A user's own CUDA graph needs groups that report changes. Those that are made here do from the start.
        groups = items if not items or isinstance(items[0], dict) else [ObservableDict(params=items)]
        group_options = {name: value for name, value in given.items() if name in options.COMMON}
        self._init_groups(groups, {**options.COMMON_DEFAULTS, **group_options, **defaults})
        self._init_runtime_state()

    def _init_runtime_state(self) -> None:
        self._plan = self._stepper = self._zero_mesh = self._consolidated_state = None
        self._restarted_tensors = set()
        self._observe_state()
        if self._shard_state is not False and dist.is_initialized() and dist.get_world_size() > 1:
            reject_ddp_join(self)
        if self._modes.step_in_backward:
            self._stepper = BackwardStepper(self)
            self._stepper.register_hooks()
        else:
            release_parameters({id(tensor) for tensor, _, _ in iterate_parameters(self.param_groups)})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self._stepper:
            self._stepper.register_hooks()

    def _observe_state(self) -> ObservableState:
        """Frameworks replace `state`, or the dicts in it, by plain dicts."""
        state = self.state if isinstance(self.state, ObservableState) else ObservableState(self.state)
        state.wrap_param_states()
        self.state = cast("collections.defaultdict[Tensor, Any]", state)
        return state

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @disable_dynamo
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient. Only a step that needs a new plan synchronizes with the host.

        Args:
            closure: recomputes the loss and the gradients first. `step` returns its result.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not self._state and is_dcp_init_step(self.param_groups):
            self._restarted_tensors |= init_state(self._describe_parameters(self.param_groups), self.state)
            return loss
        with torch.no_grad():
            plan = self._finish_backward_step(self._stepper) if self._stepper else self._run_plan()
            for stats in plan.update_stats:
                stats.end_step()
        if is_capturing():
            observe_captured_step(plan, self.param_groups)
        return loss

    def _run_plan(self, started_plan: StepPlan | None = None) -> StepPlan:
        """Update every parameter that has a gradient now. `started_plan` has already updated others in this step."""
        plan, replan_reason = self._plan, self._begin_step()
        if plan is None or replan_reason or (grads := plan.collect_grads()) is None:
            plan = self._make_plan(replan_reason or "a gradient's dtype or strides changed")
            if (grads := plan.collect_grads()) is None:
                raise RuntimeError("A gradient has no memory of its own; use plain tensors or DTensors.")
        if is_capturing():
            guard_captured_plan(plan)
        if plan is not started_plan:
            plan.reset_sums()
        grad_norm = self._record_grad_norm(plan, plan.run(self.param_groups, grads))
        self._end_step(plan, [device_grads.pointers for device_grads in grads], grad_norm)
        return plan

    def _finish_backward_step(self, stepper: BackwardStepper) -> StepPlan:
        plan = stepper.complete_pass()
        tensors = [tensor for group in self.param_groups for tensor in group["params"] if tensor.grad is not None]
        if plan is None or tensors:
            plan = self._run_plan(plan)
        for tensor in tensors:  # A loop that relies on the hooks to free them may never call `zero_grad`.
            tensor.grad = None
        stepper.refresh_hooks()
        return plan

    def accumulate_gradients(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which `backward()` only accumulates gradients, as it does without `step_in_backward`.

        Run every micro-batch but the last inside it.
        """
        return self._stepper.accumulate() if self._stepper else contextlib.nullcontext()

    def _begin_step(self) -> str | None:
        """Start an eager step or a graph replay. Return why the plan cannot run, or None if it can."""
        self._consolidated_state = None
        self._check_shared_lr()
        with profile_range("shardstep::validate_plan"):
            return self._plan.get_invalid_reason(self.param_groups, self._state) if self._plan else "first step"

    def _end_step(self, plan: StepPlan, grad_pointers: Sequence[list[int]], grad_norm: Tensor | None) -> None:
        """Finish an eager step or a graph replay on the host."""
        self.grad_norm = grad_norm
        for device_plan, pointers in zip(plan.device_plans, grad_pointers, strict=True):
            device_plan.increment_versions(pointers)

    def _record_grad_norm(self, plan: StepPlan, grad_norm_squared: Tensor | None) -> Tensor | None:
        """Count a skipped step on the device, and return the value for `grad_norm`."""
        if grad_norm_squared is not None:
            if self.skipped_steps.device != grad_norm_squared.device:
                with torch.inference_mode(False):
                    self.skipped_steps = self.skipped_steps.to(grad_norm_squared.device)
            self.skipped_steps += grad_norm_squared * 0 != 0
            if self.param_groups[0]["max_grad_norm"] is not None:
                return grad_norm_squared.sqrt().float()
        grad_norm = plan.compute_clipped_grad_norm()
        return self.grad_norm if grad_norm is None else grad_norm

    @torch.inference_mode(False)
    @torch.no_grad()
    def _make_plan(self, reason: str) -> StepPlan:
        if is_capturing():
            raise RuntimeError(
                f"The step needs a new plan ({reason}). Run one eager step before capturing, with the same parameters, "
                "options and gradient dtypes; or use shardstep.capture, which does."
            )
        self._normalize_groups(self.param_groups)
        request = PlanRequest(
            optimizer_name=self.NAME,
            groups=self.param_groups,
            state=self._observe_state(),
            restarted_tensors=self._restarted_tensors,
            options=self.OPTIONS,
            constructor_only_names=self._get_constructor_only_names(),
            check_betas=type(self)._check_betas,
            execution=self._execution,
            shard_state=self._shard_state,
            zero_mesh=self._get_zero_mesh(),
            grad_norm_group=self._grad_norm_group,
        )
        with profile_range("shardstep::make_plan"):
            planner = Planner(request, self._plan)
            with planner.validate_on_all_ranks():
                parameters = self._describe_parameters(self.param_groups)
                has_grad_norm_group = self._grad_norm_group not in (None, False)
                check_flat_parameters(parameters, self._original_shapes, self._recipe, has_grad_norm_group)
                planner.check_parameters(parameters)
            self._plan = planner.make_plan(parameters, reason)
        return self._plan

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients.

        Args:
            set_to_none: False fills them with zeros, in one launch, and keeps their memory.
        """
        if self._stepper:
            self._stepper.check_no_pending_step("zero_grad()")
            self._stepper.refresh_hooks()
        if set_to_none:
            super().zero_grad()
            return
        grads = [tensor.grad for group in self.param_groups for tensor in group["params"] if tensor.grad is not None]
        for grad in grads:
            if grad.requires_grad:
                grad.detach_()
        if grads:
            foreach_zero(list(map(get_local_grad, grads)))

    def get_update_stats(self) -> dict[str, dict[str, Tensor]]:
        """Return the last step's statistics by parameter name. It needs `track_update_stats`, and runs no collective.

        Each parameter has three root mean squares over all shards, as float32 scalars on its device: "grad_rms" before
        clipping, "update_rms" with the learning rate but without weight decay, and "weight_rms" after the step. They
        are NaN for a parameter that did not take the step. A name that several parameters have gets "#" and an index.
        """
        if not self._modes.track_update_stats:
            raise RuntimeError("get_update_stats() needs an optimizer that was built with track_update_stats=True.")
        if self._plan is None:  # For example, GradScaler has skipped the first step.
            return name_statistics(make_missing_statistics(self._describe_parameters(self.param_groups)))
        return name_statistics({p: rms for stats in self._plan.update_stats for p, rms in stats.compute_rms().items()})

    def summary(self) -> str:
        """Return a table of each parameter's rule, effective lr and weight decay, placement and state size.

        Repeated layers share a row, and the last rows give totals by rule. The model may be on the meta device.
        """
        parameters = self._describe_parameters(self.param_groups, allows_meta=True)
        materialized = [parameter for parameter in parameters if parameter.device.type != "meta"]
        agreement = self._plan.distributed.agreement if self._plan else None
        return format_summary(parameters, select_backends(self._execution, materialized, agreement))

    def __getstate__(self) -> dict[str, Any]:
        if self._stepper:
            self._stepper.check_no_pending_step("__getstate__()")
        return super().__getstate__() | {name: getattr(self, name) for name in _PICKLED_ATTRIBUTES}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_modes": Modes()} | state)
        if "state" in state:  # torch has written it to `__dict__`, past the property.
            self.state = vars(self).pop("state")
        lr = self.defaults["lr"]
        is_copied = isinstance(lr, Tensor) and all(group["lr"] is not lr for group in self.param_groups)
        self._shared_lr_version = get_version(lr) if is_copied else None
        self._init_runtime_state()
