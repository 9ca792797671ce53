"""Keeps a captured step consistent with its optimizer, also in a graph that the user captures and replays."""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ...kernels.runtime.streams import is_capturing
from .._compat import assert_on_device
from ..observable_dict import ObservableDict
from ..planning.step_plan import StepPlan
from .lifetime import release_capturing_graph_at_shutdown

GROUP_CHANGED_MESSAGE = "A graph would freeze this change to a parameter group. Step the scheduler between replays."
_STALE_GRAPH_MESSAGE = "The optimizer's state or options changed after this graph was captured. Use shardstep.capture."
_captured_flags: list[Tensor] = []
"""Graphs read these for as long as they live, and nothing reports when that ends."""
_observes_groups = contextvars.ContextVar("observes_groups", default=True)


@contextlib.contextmanager
def disable_group_observers() -> Iterator[None]:
    """For a capture whose caller reads the parameter groups before each replay."""
    token = _observes_groups.set(False)
    try:
        yield
    finally:
        _observes_groups.reset(token)


def begin_capture(plan: StepPlan, groups: list[dict[str, Any]]) -> None:
    """Prepare to capture work that uses `plan`. A step in backward makes the two calls on different threads."""
    guard_captured_plan(plan)
    observe_captured_step(plan, groups)


def guard_captured_plan(plan: StepPlan) -> None:
    """Make a replay fail, before its first update, if the plan has been invalidated."""
    devices = [device_plan.tables.device for device_plan in plan.device_plans]
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        raise RuntimeError(f"A graph captures one GPU's work, but the parameters are on {devices}. Step eagerly.")
    for device_plan in plan.device_plans:
        _captured_flags.append(device_plan.is_valid_flag)
        assert_on_device(device_plan.is_valid_flag, _STALE_GRAPH_MESSAGE)


def observe_captured_step(plan: StepPlan, groups: list[dict[str, Any]]) -> None:
    """A replay runs no Python that could read the groups, so from now on they upload their own changes."""
    for index, group in enumerate(groups if _observes_groups.get() else []):
        groups[index] = observable = group if isinstance(group, ObservableDict) else ObservableDict(group)
        observable.on_change = functools.partial(_on_group_change, weakref.ref(plan), index)
    if dist.is_initialized():
        release_capturing_graph_at_shutdown()


def _on_group_change(plan_reference: weakref.ref[StepPlan], index: int, group: ObservableDict) -> None:
    if is_capturing():
        raise RuntimeError(GROUP_CHANGED_MESSAGE)
    if plan := plan_reference():
        if plan.group_guard.check_group(index, group):
            plan.hyperparameters.update([group], index)
        else:
            plan.invalidate()
