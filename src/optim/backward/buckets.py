"""The buckets of one device under `step_in_backward`."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ...kernels.runtime.work_items import StepTensors
from ..executors.assembly import make_executors
from ..executors.base import DeviceContext
from ..planning.param_info import ParamInfo
from ..state.offload.staging import KernelState, StagedState, bind_to_buffers
from .partition import get_nbytes, partition_parameters


class BackwardBucket:
    """Implements `Bucket`. It may run several times in a step, each time for the gradients that it is given."""

    def __init__(self, parameters: Sequence[ParamInfo], context: DeviceContext, staged: StagedState | None) -> None:
        self.parameters, self._staged = parameters, staged
        self.slots = range(context.slots[parameters[0]], context.slots[parameters[-1]] + 1)
        self._executors, _ = make_executors(parameters, context)
        self.workspace_nbytes = max(executor.workspace_nbytes for executor in self._executors)
        self.collectives = [collective for executor in self._executors for collective in executor.collectives]

    def run(self, tensors: StepTensors) -> None:
        if self._staged:
            self._staged.upload()
        for executor in self._executors:
            executor.run(tensors)
        if self._staged:
            self._staged.download()


class BackwardLayout:
    """The partition of a device's parameters, and the staging of their state. It redirects `kernel_state`."""

    def __init__(
        self, parameters: Sequence[ParamInfo], state: Mapping[Tensor, dict[str, Any]], kernel_state: KernelState
    ) -> None:
        self._partition, device = partition_parameters(parameters), parameters[0].device
        self.bucket_nbytes = self._partition.bucket_nbytes
        self._staged_states = [self._make_staged_state(bucket, state) for bucket in self._partition.buckets]
        self.staging_streams = bind_to_buffers(list(filter(None, self._staged_states)), device, kernel_state)

    def _make_staged_state(
        self, parameters: Sequence[ParamInfo], state: Mapping[Tensor, dict[str, Any]]
    ) -> StagedState | None:
        if not parameters[0].is_offloaded or get_nbytes(parameters[0]) > self._partition.max_staged_nbytes:
            return None
        staged = StagedState(parameters, state)
        return staged if staged.nbytes else None

    def make_buckets(self, context: DeviceContext) -> list[BackwardBucket]:
        pairs = zip(self._partition.buckets, self._staged_states, strict=True)
        return [BackwardBucket(parameters, context, staged) for parameters, staged in pairs]
