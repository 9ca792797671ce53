"""Runs the update rules that need no full matrix: AdamW, Lion, LuminaV and the like."""

from collections.abc import Sequence

from ...kernels.runtime.streams import SideStream
from ...kernels.runtime.work_items import StepTensors
from .._compat import profile_range
from ..planning.param_info import ParamInfo
from .base import DeviceContext
from .rule_apply import BoundRule, RuleApply
from .zero_all_gather import ZeroAllGather, needs_all_gather

ALL_GATHER_BYTES = 256 * 2**20
"""The size of a ZeRO bucket's parameters, unless one parameter alone is larger."""


def partition_all_gathers(parameters: Sequence[ParamInfo]) -> list[list[ParamInfo]]:
    """Divide those of `parameters` that need ZeRO's all-gather into buckets of `ALL_GATHER_BYTES`."""
    partitions, free_nbytes = list[list[ParamInfo]](), 0
    for parameter in filter(needs_all_gather, parameters):
        if parameter.tensor.nbytes > free_nbytes:
            partitions.append([])
            free_nbytes = ALL_GATHER_BYTES
        partitions[-1].append(parameter)
        free_nbytes -= parameter.tensor.nbytes
    return partitions


class ElementwiseBucket:
    def __init__(self, parameters: Sequence[ParamInfo], context: DeviceContext) -> None:
        self.parameters = parameters
        self._update = RuleApply([BoundRule(parameter, parameter.programs[0]) for parameter in parameters], context)
        self.all_gather = ZeroAllGather(parameters, context)
        self.workspace_nbytes = self.all_gather.workspace_nbytes
        self.collectives = self._update.collectives + self.all_gather.collectives

    def update(self, tensors: StepTensors) -> None:
        with profile_range("shardstep::elementwise_update"):
            self._update.run(tensors)

    def run(self, tensors: StepTensors) -> None:
        self.update(tensors)
        self.all_gather.run(tensors)


class ElementwiseExecutor:
    """Under ZeRO, each bucket's all-gather runs on a side stream, where it overlaps the next bucket's update."""

    def __init__(self, parameters: Sequence[ParamInfo], context: DeviceContext) -> None:
        partitions = [[parameter for parameter in parameters if not needs_all_gather(parameter)]]
        partitions += partition_all_gathers(parameters)
        self.buckets = [ElementwiseBucket(partition, context) for partition in partitions if partition]
        self.workspace_nbytes = max((bucket.workspace_nbytes for bucket in self.buckets), default=0)
        self.collectives = [collective for bucket in self.buckets for collective in bucket.collectives]
        self._stream = SideStream(context.tables.device)

    def run(self, tensors: StepTensors) -> None:
        for bucket in self.buckets:
            bucket.update(tensors)
            if bucket.workspace_nbytes:
                self._stream.wait_for_current_stream()
                with self._stream.use_stream():
                    bucket.all_gather.run(tensors)
        if self.workspace_nbytes:
            self._stream.make_current_stream_wait()
