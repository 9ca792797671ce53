"""The table that `summary()` returns."""

import collections
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence

import torch

from ..kernels.backends.base import KernelBatch
from .backward.partition import partition_parameters
from .executors.matrix.matrix_pipeline import get_owner_ranks
from .param_groups import strip_wrappers
from .planning.param_info import ParamInfo

_HEADINGS = (
    "parameter",
    "shape",
    "rule",
    "lr",
    "weight decay",
    "elements",
    "placement",
    "owner",
    "state bytes",
    "backend",
)
_LAYER_INDEX = re.compile(r"(?<![^.\[])(\d+)(?![^.\]])")


def format_summary(parameters: Sequence[ParamInfo], backends: Mapping[torch.device, type[KernelBatch]]) -> str:
    repeats = collections.defaultdict[tuple[object, ...], list[ParamInfo]](list)
    by_rule = collections.defaultdict[tuple[str, ...], list[ParamInfo]](list)
    for parameter in parameters:
        rates, name_pattern = _format_rates(parameter), _LAYER_INDEX.sub("*", strip_wrappers(parameter.name))
        repeats[name_pattern, parameter.layout, parameter.recipe.label, rates, parameter.device].append(parameter)
        by_rule[re.sub(r", \d+ matrices", "", parameter.recipe.label), *rates].append(parameter)

    table: list[tuple[str, ...]] = [_HEADINGS]
    is_partitioned = any(parameter.modes.step_in_backward for parameter in parameters)
    partitions = partition_parameters(parameters).buckets if is_partitioned else [list(parameters)]
    owner_ranks = {key: ranks for partition in partitions for key, ranks in get_owner_ranks(partition).items()}
    for members in repeats.values():
        first, ranks = members[0], {rank for member in members for rank in owner_ranks.get(member, ())}
        table.append(
            (
                _fold_names([strip_wrappers(member.name) for member in members]),
                "x".join(map(str, first.layout.shape)) or "scalar",
                first.recipe.label,
                *_format_rates(first),
                _format_element_count(members),
                _format_placement(first),
                f"rank {_format_ranges(ranks)}" if len(ranks) > 1 else f"rank {min(ranks)}" if ranks else "-",
                _format_state_bytes(members),
                backends[first.device].name if first.device in backends else "-",
            )
        )
    totals = [(f"total of {len(members)} parameters", key, members) for key, members in by_rule.items()]
    for title, key, members in [*totals, ("total on this rank", ("", "", ""), list(parameters))]:
        sizes = _format_element_count(members), "", "", _format_state_bytes(members), ""
        table.append((title, "", *key, *sizes))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def _fold_names(names: Sequence[str]) -> str:
    """Return "layers.{0-2,5}.weight" for the names of layers 0, 1, 2 and 5."""
    columns = zip(*map(_LAYER_INDEX.split, names), strict=True)
    return "".join(parts[0] if len(set(parts)) == 1 else _format_ranges(map(int, parts)) for parts in columns)


def _format_ranges(indices: Iterable[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(set(indices))), key=lambda pair: pair[1] - pair[0])
    ranges = [[index for _, index in run] for _, run in runs]
    return "{" + ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in ranges) + "}"


def _format_rates(parameter: ParamInfo) -> tuple[str, str]:
    """Return the effective learning rate and weight decay."""
    group, lr_scale = parameter.group, parameter.recipe.lr_scale
    lr = float(group["lr"]) * (float(group[lr_scale]) if lr_scale else 1)
    weight_decay = float(group["weight_decay"]) if group["decay_1d"] or parameter.tensor.ndim >= 2 else 0
    return f"{lr:.4g}", f"{weight_decay:.4g}"


def _format_element_count(parameters: Sequence[ParamInfo]) -> str:
    return f"{sum(parameter.tensor.numel() for parameter in parameters):,}"


def _format_state_bytes(parameters: Sequence[ParamInfo]) -> str:
    specs = (spec for parameter in parameters for spec in parameter.state_specs.values())
    return f"{sum(math.prod(layout.local_shape) * dtype.itemsize for layout, dtype in specs):,}"


def _format_placement(parameter: ParamInfo) -> str:
    layout = parameter.layout
    if layout.mesh is None:
        return "unsharded"
    placement = f"{','.join(map(str, layout.placements))} on {'x'.join(map(str, layout.spec.mesh_shape))}"
    return f"ZeRO {placement}" if parameter.is_zero_replica else placement
