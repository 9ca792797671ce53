"""The Triton backend: one launch runs a phase's kernel on all items of a batch."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...ops import Level
from ...program import Program
from ...runtime.strides import ceil_div, coalesce_dims, is_contiguous
from ...runtime.transfers import copy_to_device, upload
from ...runtime.work_items import DeviceTables, MemorySource, ReductionBuffers, ReductionSlot, StepTensors, WorkItem
from ..base import KernelBatch
from . import codegen, device_functions
from .launcher import Launcher
from .variant import INDEX_OPERAND, KernelVariant, LoopConfig, OperandAccess, TileShape

_THREAD_COUNT, _CONDITIONAL_WORKER_COUNT = 128, 64
_EMPTY_GRID = (0, 1, 1)
# These configurations were measured on an H100. For quantized state, this gives the elements per thread and the loop,
# keyed by whether two moments are quantized and by the largest dtype's itemsize.
_QUANTIZED_CONFIGS = {
    (False, 2): (8, LoopConfig(tiles_per_chunk=8, stage_count=3)),
    (False, 4): (8, LoopConfig(tiles_per_chunk=8, stage_count=3)),
    (True, 2): (16, LoopConfig(tiles_per_chunk=16, stage_count=3, max_registers=128)),
    (True, 4): (8, LoopConfig(tiles_per_chunk=8, stage_count=3, max_registers=80)),
}
_MAX_REGISTERS_WITH_SUMS = {2: 168, 4: 96}
# Not tuned: the threads of a program, and those that share a row. A warp reads 256 elements of a row and sums them
# with shuffles. Columns are summed in strips of 64, which are full cache lines and still give each SM a program.
_SUM_THREAD_COUNTS = {Level.ROW: (128, 32), Level.COLUMN: (512, 8)}


@functools.cache
def _select_launch_config(program: Program) -> tuple[TileShape, LoopConfig]:
    # Sums and indices are not accessed at every element, so they do not limit the width of an access.
    excluded_fields = {field.indices for field in program.fields} | {field for field in program.fields if field.is_sum}
    fields = [field for field in program.fields if field not in excluded_fields]
    itemsizes = (field.dtype.itemsize for field in fields if field.level == Level.ELEMENT and not field.bits)
    max_itemsize = max(itemsizes, default=4)
    access_width = 16 // max_itemsize
    if program.blocking is None and program.sum_level:
        thread_count, threads_per_row = _SUM_THREAD_COUNTS[program.sum_level]
        return TileShape(8 // access_width, 1, thread_count, access_width, 1, threads_per_row), LoopConfig(1, 1)
    if program.blocking is None:
        # A 16-bit tile moves too few bytes to amortize the reductions at the end of a chunk.
        loop = LoopConfig(tiles_per_chunk=4 if program.totals and max_itemsize == 2 else 1, stage_count=1)
        return TileShape(8 // access_width, 1, _THREAD_COUNT, access_width, 1, _THREAD_COUNT), loop
    elements_per_thread, loop = _QUANTIZED_CONFIGS[sum(field.bits > 0 for field in program.fields) > 1, max_itemsize]
    if program.totals and loop.max_registers:
        loop = loop._replace(max_registers=_MAX_REGISTERS_WITH_SUMS[max_itemsize])
    block, part = program.blocking
    vectors_per_thread = min(elements_per_thread, part) // 8
    thread_count = max(_THREAD_COUNT, block // 8 // vectors_per_thread)
    tile = TileShape(
        vectors_per_thread,
        8 // access_width,
        thread_count,
        access_width,
        block // part,
        part // 8 // vectors_per_thread,
    )
    if program.sum_level:
        return tile, LoopConfig(1, 1)
    # Prefetching larger tiles can exceed the 99 KB of shared memory of sm_86, sm_89 and sm_120.
    return tile, loop if thread_count == _THREAD_COUNT else loop._replace(stage_count=1)


def _count_tiles(item: WorkItem) -> int:
    """For row and column sums, return the number of strips, each of which is one chunk."""
    if item.numel == 0:
        return 0
    (tile, _), length = _select_launch_config(item.program), item.row_length or item.numel
    if item.program.sum_level == Level.ROW:
        return ceil_div(item.numel // length, tile.block_count)
    if item.program.sum_level == Level.COLUMN:
        return item.numel // (length * item.column_length) * ceil_div(length, tile.block_numel)
    return ceil_div(item.numel // length * ceil_div(length, tile.block_numel), tile.block_count)


class _OperandLayout(NamedTuple):
    """An operand without its data pointer, so that similar tensors are equal."""

    name: str
    base: MemorySource | None
    strides: tuple[int, ...] | None
    is_aligned: bool
    indices_name: str | None = None
    index_stride: int = 0


def _get_data_pointers(item: WorkItem) -> list[int]:
    """Return each operand's data pointer, or its byte offset if it has a `MemorySource`, then the global offset."""
    data_pointers = []
    for field in item.program.fields:
        base, offset, *_ = item.operands[field.name]
        base_pointer = 0 if isinstance(base, MemorySource) else base().data_ptr()
        data_pointers.append(base_pointer + offset * field.dtype.itemsize)
    return data_pointers + [item.global_view[0]] * item.program.reads_index


def _describe_item(item: WorkItem, data_pointers: Sequence[int]) -> tuple[KernelVariant, list[list[int]]]:
    """Return the kernel variant for `item`, and each operand's sizes and strides for the item table."""
    layouts = []
    for field, data_pointer in zip(item.program.fields, data_pointers, strict=False):
        base, _, strides, index_stride = item.operands[field.name]
        is_strided = field.level == Level.ELEMENT and not field.bits
        is_aligned = base is MemorySource.GRADIENT or data_pointer % 16 == 0
        source, indices_name = base if isinstance(base, MemorySource) else None, field.indices and field.indices.name
        layouts.append(
            _OperandLayout(field.name, source, strides if is_strided else None, is_aligned, indices_name, index_stride)
        )
    if item.program.reads_index:
        layouts.append(_OperandLayout(INDEX_OPERAND, None, item.global_view[1], False))
    return _specialize(item.program, item.shape, item.row_length, tuple(layouts))


@functools.lru_cache(maxsize=1024)
def _specialize(
    program: Program, shape: tuple[int, ...], row_length: int, layouts: tuple[_OperandLayout, ...]
) -> tuple[KernelVariant, list[list[int]]]:
    (tile, loop), numel = _select_launch_config(program), math.prod(shape)
    size_divisor = 8 if (row_length or numel) % 8 == 0 else 1
    accesses, columns, needs_int64 = [], [], False
    broadcast_names = set()
    for name, base, strides, is_aligned, indices_name, index_stride in layouts:
        dims = [] if strides is None or is_contiguous(shape, strides) else coalesce_dims(shape, strides)[::-1]
        is_vectorizable = size_divisor == 8 and (
            not dims
            or (dims[0][1] == 1 and all(value % 8 == 0 for value in [dims[0][0], *(stride for _, stride in dims[1:])]))
        )
        is_broadcast = size_divisor == 8 and bool(dims) and dims[0][1] == 0 and dims[0][0] % 8 == 0
        if indices_name:  # `Program.fields` lists the indices before the field that they index.
            is_vectorizable &= indices_name in broadcast_names and index_stride % 8 == 0
            is_broadcast = False
        if is_broadcast:
            broadcast_names.add(name)
        needs_int64 |= bool(dims) and max(numel, sum(size * stride for size, stride in dims)) >= 2**31
        flags = is_vectorizable, is_vectorizable and is_aligned, is_broadcast, bool(indices_name)
        accesses.append(OperandAccess(name, base, len(dims), *flags))
        columns.append([*itertools.chain.from_iterable(dims), *[index_stride] * bool(indices_name)])
    has_partial_blocks = row_length % tile.block_numel != 0
    return KernelVariant(program, tile, loop, tuple(accesses), has_partial_blocks, size_divisor, needs_int64), columns


@functools.cache
def _get_add_partials_launcher(device: torch.device) -> Launcher:
    return Launcher(device_functions.add_partials, num_warps=16)


class TritonBatch(KernelBatch):
    name = "triton"

    def __init__(
        self,
        items: Sequence[WorkItem],
        slots: Sequence[Sequence[ReductionSlot]],
        reductions: ReductionBuffers,
        tables: DeviceTables,
    ) -> None:
        super().__init__(items, slots, reductions, tables)
        device = tables.device
        chunk_counts = [self.count_partials(item, device) for item in items]
        table, self._chunk_count = [], 0
        for item, item_slots, chunk_count in zip(items, slots, chunk_counts, strict=True):
            data_pointers = _get_data_pointers(item)
            variant, operand_dims = _describe_item(item, data_pointers)
            header = [item.slot, item.group_index, self._chunk_count, _count_tiles(item), item.numel, item.row_length]
            table += [*header, item.column_length, *itertools.chain.from_iterable(item_slots)]
            for data_pointer, dim_columns in zip(data_pointers, operand_dims, strict=True):
                table += [data_pointer, *dim_columns]
            self._chunk_count += chunk_count
        self._table = upload(table, torch.int64, device)
        sizes = upload([len(items), len(tables.grad_pointers)], torch.int64, device)
        host_item_indices = torch.repeat_interleave(torch.tensor(chunk_counts, dtype=torch.int32, device="cpu"))
        item_indices = copy_to_device(host_item_indices, torch.empty_like(host_item_indices, device=device))

        names = tuple(tables.hyperparameter_names), tuple(tables.counter_names)
        shared_tables = tables.active_flags, tables.hyperparameters, tables.counters, tables.grad_norm_squared
        self._scalar_launchers = {
            phase_index: Launcher(
                codegen.generate_scalar_kernel(variant, phase, *names),
                (self._table, sizes, self.scalars, reductions.totals, *shared_tables),
                num_warps=1,
            )
            for phase_index, phase in enumerate(self.program.phases)
            if phase.scalar_nodes
        }
        self._elementwise_launchers = {
            phase_index: Launcher(
                codegen.generate_elementwise_kernel(variant, phase),
                (item_indices, self._table, self.scalars, reductions.partials, tables.grad_pointers),
                num_warps=variant.tile.thread_count // 32,
                maxnreg=variant.loop.max_registers,
            )
            for phase_index, phase in enumerate(self.program.phases)
            if phase.element_nodes and self._chunk_count
        }
        # Compile now. It takes seconds, and an interrupt or a failure during a step would leave it partly applied.
        for launch in self._scalar_launchers.values():
            launch(_EMPTY_GRID)
        for launch in self._elementwise_launchers.values():
            launch(_EMPTY_GRID, self._table)
        if self.program.totals:
            _get_add_partials_launcher(device)(_EMPTY_GRID, reductions.partials, self._table, reductions.totals)

    @staticmethod
    def get_signature(item: WorkItem) -> KernelVariant:
        return _describe_item(item, _get_data_pointers(item))[0]

    @classmethod
    def count_partials(cls, item: WorkItem, device: torch.device) -> int:
        return ceil_div(_count_tiles(item), _select_launch_config(item.program)[1].tiles_per_chunk)

    @staticmethod
    def add_partials(partials: Tensor, bounds: Tensor, totals: Tensor) -> None:
        _get_add_partials_launcher(totals.device)((len(totals), 1, 1), partials, bounds, totals)

    def run(self, phase_index: int, tensors: StepTensors) -> None:
        item_count = len(self.items)
        if launch := self._scalar_launchers.get(phase_index):
            launch((ceil_div(item_count, codegen.ITEMS_PER_PROGRAM), 1, 1))
        if launch := self._elementwise_launchers.get(phase_index):
            uses_worker_grid = codegen.is_conditional(self.program, self.program.phases[phase_index])
            grid = (item_count, _CONDITIONAL_WORKER_COUNT, 1) if uses_worker_grid else (self._chunk_count, 1, 1)
            launch(grid, self._table if tensors.workspace is None else tensors.workspace)
