"""Binds a program's fields to a parameter's memory: the operands of a work item."""

import functools
import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ...dist.sharding import StridedView, get_contiguous_strides, get_local_tensor, make_strided_view
from ...kernels.program import Program
from ...kernels.runtime.work_items import MemorySource, Operand, WorkItem
from ..rule import GRAD, PARAM, STAGED
from .param_info import ParamInfo


def make_work_item(
    parameter: ParamInfo,
    program: Program,
    slot: int,
    state: dict[str, Any],
    random_stream_index: int,
    *,
    staged_offset: int = 0,
    constants: Mapping[str, float] = {},
    narrow: Callable[[int, tuple[int, ...]], StridedView] | StridedView | None = None,
    shard_operands: Mapping[str, Operand] = {},
) -> WorkItem:
    """Return the work item that runs `program` on the local shard of `parameter`.

    Args:
        slot: the parameter's index in the device tables.
        state: the parameter's state dict.
        random_stream_index: selects the random bits, together with the group's `seed`.
        staged_offset: the offset of the local shard in the workspace, in elements.
        constants: values for `ops.constant`, in addition to "random_stream" and "numel".
        narrow: maps the offset and strides of the local shard to a slice of it, to run on that slice only. A
            `StridedView` is instead the view of every operand.
        shard_operands: the operands of row and column values, as views with the shape of the local shard.
    """
    layout, local_shape = parameter.layout, parameter.layout.local_shape
    contiguous_strides = get_contiguous_strides(local_shape)

    def make_view(offset: int, strides: tuple[int, ...]) -> StridedView:
        if isinstance(narrow, StridedView):
            return narrow
        return narrow(offset, strides) if narrow else StridedView(offset, local_shape, strides)

    def make_shard_view(strides: tuple[int, ...]) -> StridedView:
        # Under ZeRO the parameter and its gradient are unsharded, so the local shard starts at an offset.
        return make_view(
            make_strided_view(layout.shard_ranges, strides).offset if parameter.is_zero_replica else 0, strides
        )

    operands = {}
    for field in program.fields:
        base: MemorySource | Callable[[], Tensor]
        index_stride = 0
        if field.name in shard_operands:
            base, offset, strides, _ = shard_operands[field.name]
            view = make_view(offset, strides)
        elif field.name == PARAM:
            base = functools.partial(get_local_tensor, parameter.tensor)
            view = make_shard_view(get_local_tensor(parameter.tensor).stride())
        elif field.name == GRAD:
            base, view = MemorySource.GRADIENT, make_shard_view(parameter.grad_format[1])
        elif field.name == STAGED:
            strides = contiguous_strides
            if field.indices and (selection := parameter.matrix_spec.selection):
                dim, strides = (
                    selection.selected_dim,
                    get_contiguous_strides(selection.get_local_shape(layout.shard_ranges)),
                )
                index_stride, strides = strides[dim], (*strides[:dim], 0, *strides[dim + 1 :])
            base, view = MemorySource.WORKSPACE, make_view(staged_offset, strides)
        else:
            base, view = functools.partial(get_local_state, state, field.name), make_view(0, contiguous_strides)
        operands[field.name] = Operand(base, view.offset, view.strides, index_stride)
    global_view = make_strided_view(layout.shard_ranges, get_contiguous_strides(layout.shape))
    global_view = make_view(global_view.offset, global_view.strides)
    random_stream = zlib.crc32(f"{parameter.group['seed']} {random_stream_index}".encode()) >> 1
    constants = {"random_stream": random_stream, "numel": math.prod(layout.shape) or 1, **constants}
    for name in (name for name in program.constants if name not in constants):
        raise ValueError(
            f"The rule {parameter.recipe.label!r} reads ops.constant({name!r}), but its constants are "
            f"{sorted(constants)}. Read an option with step.hyperparameter(), or make it a field of the rule."
        )
    return WorkItem(
        program,
        global_view.shape,
        operands,
        slot,
        parameter.group_index,
        constants,
        (global_view.offset, global_view.strides),
        math.prod(local_shape[parameter.row_dim_count :]) if program.blocking else 0,
    )


def get_local_state(state: Mapping[str, Any], name: str) -> Tensor:
    return get_local_tensor(state[name])
