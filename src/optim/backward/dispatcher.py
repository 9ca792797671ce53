"""Runs each bucket on a side stream once its gradients have arrived, and frees them when that is safe."""

import collections
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.runtime.streams import SideStream
from ...kernels.runtime.work_items import StepTensors
from .._compat import profile_range
from ..planning.param_info import ParamInfo
from ..planning.step_plan import DevicePlan
from .buckets import BackwardBucket
from .partition import get_nbytes

_MAX_PENDING_BUCKETS = 3
"""An incomplete bucket runs once gradients of this many buckets' size have arrived after its first one.

That bounds the memory whatever the order of arrival, with unused parameters, and with FSDP2, where one small gradient
keeps its whole unit's buffer alive. It depends on global shapes alone, so all ranks issue collectives in one order.
"""
_MAX_RUNNING_BUCKETS = 3
"""The backward pass waits for the oldest update once the running ones hold gradients of this many buckets' size."""


class _Entry(NamedTuple):
    parameter: ParamInfo
    slot: int
    bucket: BackwardBucket
    nbytes: int


@dataclass
class _PendingGrads:
    """The gradients that one bucket has received since it last ran."""

    start_nbytes: int
    grads: dict[int, tuple[_Entry, Tensor]] = field(default_factory=dict)
    streams: set[torch.cuda.Stream] = field(default_factory=set)


class Dispatcher:
    """Dispatches the buckets of one device.

    Attributes:
        updated_ids: the `id` of each parameter that has been updated since `begin`.
    """

    def __init__(self, plan: DevicePlan) -> None:
        assert plan.backward_layout is not None
        self._plan, self._device, self._bucket_nbytes = plan, plan.tables.device, plan.backward_layout.bucket_nbytes
        self._stream = SideStream(self._device, purpose="backward")
        self.entries = {
            id(parameter.tensor): _Entry(parameter, slot, bucket, get_nbytes(parameter))
            for bucket in plan.backward_buckets
            for parameter, slot in zip(bucket.parameters, bucket.slots, strict=True)
        }
        self._running = collections.deque[tuple[torch.cuda.Event, int, _PendingGrads]]()
        self._pending: dict[BackwardBucket, _PendingGrads] = {}
        self._received_counts = collections.Counter[BackwardBucket]()
        self._received_nbytes = 0
        self.updated_ids: set[int] = set()

    def begin(self) -> None:
        self._received_counts.clear()
        self.updated_ids.clear()
        with self._plan.device_guard:
            self._stream.wait_for_current_stream()
            self._plan.fork_staging_streams()

    def add_gradient(self, tensor: Tensor) -> None:
        """Take the final gradient of `tensor`. One that needs a new plan or a collective is left for `step()`."""
        entry = self.entries[id(tensor)]
        if (grad := self._plan.grad_collector.collect_one(entry.slot - 1)) is None:
            return
        pending = self._pending.setdefault(entry.bucket, _PendingGrads(self._received_nbytes))
        pending.grads[entry.slot] = entry, grad
        if self._device.type == "cuda":
            pending.streams.add(torch.cuda.current_stream(self._device))
        elif (mesh := entry.parameter.layout.mesh) is not None and mesh.device_type == "cuda":
            torch.cuda.current_stream().synchronize()  # FSDP2's CPU offload may still be copying the gradient.
        self._received_nbytes += entry.nbytes
        self._received_counts[entry.bucket] += 1
        if self._received_counts[entry.bucket] == len(entry.bucket.parameters):
            self._run(entry.bucket)
        oldest_start = self._received_nbytes - _MAX_PENDING_BUCKETS * self._bucket_nbytes
        for bucket in [bucket for bucket, pending in self._pending.items() if pending.start_nbytes < oldest_start]:
            self._run(bucket)

    def remove_gradient(self, tensor: Tensor) -> None:
        """Undo `add_gradient` for a parameter that has not been updated."""
        entry = self.entries[id(tensor)]
        if (pending := self._pending.get(entry.bucket)) and pending.grads.pop(entry.slot, None):
            self._received_counts[entry.bucket] -= 1
            if not pending.grads:
                del self._pending[entry.bucket]

    def _run(self, bucket: BackwardBucket) -> None:
        plan, pending = self._plan, self._pending.pop(bucket)
        grads: list[Any] = [plan.is_valid_flag] + [None] * len(self.entries)
        pointers = [0] * len(bucket.slots)
        for slot, (_, grad) in pending.grads.items():
            # An empty shard has no data pointer, but its step count must advance.
            grads[slot], pointers[slot - bucket.slots.start] = grad, grad.data_ptr() or 1
        with plan.device_guard, profile_range("shardstep::backward_bucket"):
            self._stream.wait_for_streams(pending.streams)
            with self._stream.use_stream():
                workspace = (
                    plan.context.allocate_workspace(bucket.workspace_nbytes) if bucket.workspace_nbytes else None
                )
                self.updated_ids.update(id(entry.parameter.tensor) for entry, _ in pending.grads.values())
                plan.upload_bucket_pointers(bucket.slots, pointers)
                bucket.run(StepTensors(grads, 0 in pointers, workspace))
                if pending.streams:
                    self._keep_grads_alive(pending)
        tensors = [entry.parameter.tensor for entry, _ in pending.grads.values()]
        for tensor in tensors:
            tensor.grad = None
        plan.increment_tensor_versions(tensors)

    def _keep_grads_alive(self, pending: _PendingGrads) -> None:
        """Keep references, because after `record_stream` the host would run ahead and allocate new gradients."""
        stream = torch.cuda.current_stream()
        for entry, grad in pending.grads.values():
            if entry.parameter.layout.spec.replicated_mesh_dims:  # HSDP allocates it on another stream than the hook's.
                grad.record_stream(stream)
        nbytes = sum(entry.nbytes for entry, _ in pending.grads.values())
        self._running.append((stream.record_event(), nbytes, pending))
        max_nbytes = _MAX_RUNNING_BUCKETS * self._bucket_nbytes
        while len(self._running) > 1 and sum(nbytes for _, nbytes, _ in self._running) > max_nbytes:
            self._release_oldest()

    def _release_oldest(self) -> None:
        event, _, pending = self._running.popleft()
        for stream in pending.streams:  # The allocator reuses a gradient's memory on this stream.
            stream.wait_event(event)

    def run_pending_buckets(self) -> None:
        for bucket in list(self._pending):
            self._run(bucket)

    def join(self) -> None:
        """Make the current stream wait for all updates, and drop all references to gradients."""
        with self._plan.device_guard:
            self._stream.make_current_stream_wait()
            self._plan.join_staging_streams()
        while self._running:
            self._release_oldest()
        self._pending.clear()
