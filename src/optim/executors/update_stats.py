"""Turns the sums that the update kernels leave with `track_update_stats` into each parameter's RMS values."""

import collections
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ...dist.collectives import MeshDimGroup
from ...kernels.runtime.transfers import upload
from ...kernels.runtime.work_items import DeviceTables
from ..param_groups import strip_wrappers
from ..planning.param_info import ParamInfo
from ..rule import STATISTIC_NAMES, STEP_COUNT
from .base import get_shard_groups
from .grad_presence import SlotAllReduce

_Statistics = dict[ParamInfo, dict[str, Tensor]]


class UpdateStats:
    """Owns `DeviceTables.statistics`. A step adds one all-reduce for each mesh dimension."""

    def __init__(self, parameters: Sequence[ParamInfo], tables: DeviceTables) -> None:
        self._parameters, self._step_counts = parameters, tables.counters[tables.counter_names.index(STEP_COUNT)]
        self._sums = tables.statistics = tables.counters.new_full((len(parameters) + 1, len(STATISTIC_NAMES)), math.nan)
        self._old_step_counts = self._step_counts.clone()
        self._numels = upload([1, *(p.tensor.numel() for p in parameters)], torch.int64, tables.device)
        slots_by_group = collections.defaultdict[MeshDimGroup, list[int]](list)
        for slot, parameter in enumerate(parameters, 1):
            for group in get_shard_groups(parameter):
                slots_by_group[group].append(slot)
        self._reductions = [
            SlotAllReduce(group, self._sums, slots_by_group[group], ReduceOp.SUM) for group in sorted(slots_by_group)
        ]
        self.collectives = [reduction.collective for reduction in self._reductions]

    def begin_step(self) -> None:
        self._sums.zero_()
        self._old_step_counts.copy_(self._step_counts)

    def end_step(self) -> None:
        self._sums.masked_fill_((self._step_counts == self._old_step_counts).unsqueeze(1), math.nan)
        for reduction in self._reductions:
            reduction.run()

    def compute_rms(self) -> _Statistics:
        rows = (self._sums / self._numels.unsqueeze(1)).sqrt().float()[1:]
        return {
            parameter: dict(zip(STATISTIC_NAMES, row.unbind(), strict=True))
            for parameter, row in zip(self._parameters, rows.unbind(), strict=True)
        }


def make_missing_statistics(parameters: Sequence[ParamInfo]) -> _Statistics:
    return {p: {name: torch.full((), math.nan, device=p.device) for name in STATISTIC_NAMES} for p in parameters}


def name_statistics(statistics: _Statistics) -> dict[str, dict[str, Tensor]]:
    """Key by parameter name. Parameters of different modules may have equal names, which then get their indices."""
    names = {parameter: strip_wrappers(parameter.name) for parameter in statistics}
    counts = collections.Counter(names.values())
    return {name if counts[name] == 1 else f"{name}#{p.param_index}": statistics[p] for p, name in names.items()}
