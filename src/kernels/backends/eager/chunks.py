"""Chunks, the units in which the eager and Inductor backends run: part of one tensor, or many small tensors."""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..._compat import foreach_copy, make_non_owning_storage
from ...ops import Field, Level
from ...runtime.strides import ceil_div, is_contiguous
from ...runtime.transfers import upload
from ...runtime.work_items import MemorySource, StepTensors, WorkItem
from .bit_packing import pack, unpack
from .indexed_access import add_reduced, gather, scatter


@torch.inference_mode(False)
def _make_non_owning_view(tensor: Tensor, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """Return a view that does not keep its storage alive. The plan checks that the data pointer is unchanged."""
    storage = make_non_owning_storage(tensor)
    return tensor.new_empty(0).set_(storage, int(tensor.storage_offset()) + offset, shape, strides)


def _make_view_getter(
    item: WorkItem, field: Field, chunk_offset: int, shape: Sequence[int], strides: Sequence[int]
) -> Callable[[StepTensors], Tensor]:
    """Return a function that returns the view of `field`.

    For a small tensor, creating views costs more than the arithmetic, so views of persistent tensors are cached.
    """
    base, offset, *_ = item.operands[field.name]
    if not isinstance(base, MemorySource):
        get_cached_view = functools.cache(lambda: _make_non_owning_view(base(), offset + chunk_offset, shape, strides))
        return lambda _: get_cached_view()

    def get_view(tensors: StepTensors) -> Tensor:
        buffer: Tensor = (
            tensors.grads[item.slot] if base is MemorySource.GRADIENT else tensors.workspace.view(field.dtype)
        )
        return buffer.as_strided(shape, strides, buffer.storage_offset() + offset + chunk_offset)

    return get_view


def _wrap_to_int32(index: int) -> int:
    return (index + 2**31) % 2**32 - 2**31


def _compute_global_indices(offset: int, shape: Sequence[int], strides: Sequence[int], device: torch.device) -> Tensor:
    if is_contiguous(shape, strides):
        return torch.arange(math.prod(shape), dtype=torch.int32, device=device).add_(_wrap_to_int32(offset)).view(shape)
    index = torch.full((), offset, device=device)
    for size, stride in zip(shape, strides, strict=True):
        index = index.unsqueeze(-1) + torch.arange(size, device=device) * stride
    return index.to(torch.int32)


class Chunk(abc.ABC):
    """Elements that are evaluated together."""

    @abc.abstractmethod
    def read(self, field: Field, tensors: StepTensors) -> Tensor: ...

    @abc.abstractmethod
    def write(self, field: Field, value: Tensor, tensors: StepTensors) -> None: ...

    @abc.abstractmethod
    def get_global_indices(self, device: torch.device) -> Tensor: ...

    @abc.abstractmethod
    def broadcast_scalars(self, scalars: Tensor) -> Tensor:
        """Make `scalars`, which has one value per item of the batch, broadcastable to this chunk's elements."""

    @abc.abstractmethod
    def store_partial_sums(self, value: Tensor, total_index: int, partials: Tensor) -> None: ...


class ChunkSpec(NamedTuple):
    """A range of an item's elements, in row-major order."""

    start: int
    shape: tuple[int, ...]
    is_flat: bool
    """If true, all operands are contiguous and `shape` is flat. Otherwise it is part of one dim and all later dims."""


def split_item(item: WorkItem, max_numel: int) -> list[ChunkSpec]:
    """Split `item` into chunks of at most `max_numel` elements. A row of quantized state is never split."""
    strides = [
        item.operands[field.name].strides
        for field in item.program.fields
        if field.level == Level.ELEMENT and not field.bits
    ]
    if item.program.reads_index:
        strides.append(item.global_view[1])
    numel, granularity = item.numel, item.row_length or 1
    if numel == 0:
        return []
    if all(is_contiguous(item.shape, operand_strides) for operand_strides in strides):
        step = max(max_numel // granularity, 1) * granularity
        return [ChunkSpec(start, (min(step, numel - start),), True) for start in range(0, numel, step)]
    length, *inner_shape = item.shape
    while math.prod(inner_shape) > max(max_numel, granularity):
        length, *inner_shape = inner_shape
    stride = math.prod(inner_shape)
    step = max(max_numel // stride, 1)
    return [
        ChunkSpec(outer_offset + index * stride, (min(step, length - index), *inner_shape), False)
        for outer_offset in range(0, numel, length * stride)
        for index in range(0, length, step)
    ]


class TensorChunk(Chunk):
    """A range of one item's elements."""

    def __init__(self, item_index: int, item: WorkItem, spec: ChunkSpec, partial_indices: Sequence[int]) -> None:
        self.item_index, self._item, self.partial_indices = item_index, item, partial_indices
        self._start, self.shape, self.is_flat = spec
        self.is_in_place = self.is_flat and item.program.blocking is None and item.program.has_plain_accesses
        self.view_getters = {field.name: self._make_view_getter(field) for field in item.program.fields}

    def _get_offset_and_strides(self, strides: Sequence[int]) -> tuple[int, Sequence[int]]:
        """Return this chunk's offset and strides in an operand that has `strides`."""
        if self.is_flat:
            return self._start, (1,)
        offset, remainder = 0, self._start
        for size, stride in zip(reversed(self._item.shape), reversed(strides), strict=True):
            remainder, coordinate = divmod(remainder, size)
            offset += coordinate * stride
        return offset, strides[-len(self.shape) :]

    def _make_view_getter(self, field: Field) -> Callable[[StepTensors], Tensor]:
        chunk_offset, strides = self._get_offset_and_strides(self._item.operands[field.name].strides)
        return _make_view_getter(self._item, field, chunk_offset, self.shape, strides)

    def read(self, field: Field, tensors: StepTensors) -> Tensor:
        view = self.view_getters[field.name](tensors)
        if field.indices:
            indices = self.view_getters[field.indices.name](tensors)
            return gather(view, indices, self._item.operands[field.name].index_stride)
        return view.new_zeros(view.shape) if field.is_sum else view

    def write(self, field: Field, value: Tensor, tensors: StepTensors) -> None:
        view = self.view_getters[field.name](tensors)
        value = value.reshape(view.shape)
        if field.indices:
            indices = self.view_getters[field.indices.name](tensors)
            scatter(view, indices, self._item.operands[field.name].index_stride, value)
        elif field.is_sum:
            add_reduced(view, value)
        else:
            view.copy_(value)

    def make_contiguous(self, values: Tensor) -> Tensor:
        return values.contiguous().view(-1)

    def get_contiguous_buffers(self, fields: Sequence[Field], tensors: StepTensors) -> list[Tensor]:
        """Return contiguous inputs for a compiled kernel: views where possible, and copies otherwise."""
        if self.is_in_place:
            return [self.view_getters[field.name](tensors) for field in fields]
        return [self.make_contiguous(self.read(field, tensors)) for field in fields]

    def _get_global_view(self) -> tuple[int, Sequence[int]]:
        chunk_offset, strides = self._get_offset_and_strides(self._item.global_view[1])
        return self._item.global_view[0] + chunk_offset, strides

    def get_global_indices(self, device: torch.device) -> Tensor:
        offset, strides = self._get_global_view()
        return _compute_global_indices(offset, self.shape, strides, device)

    @property
    def global_offset(self) -> int:
        return self._get_global_view()[0] if self._item.program.reads_index else 0

    @functools.cached_property
    def start_index(self) -> Tensor:
        return torch.tensor(_wrap_to_int32(self.global_offset), dtype=torch.int32, device="cpu")

    def broadcast_scalars(self, scalars: Tensor) -> Tensor:
        return scalars[self.item_index]

    def store_partial_sums(self, value: Tensor, total_index: int, partials: Tensor) -> None:
        partials[self.partial_indices[total_index]] = value.sum()


class BlockedChunk(TensorChunk):
    """Full rows of an item with quantized state, padded with zeros and shaped (blocks, parts, elements)."""

    def __init__(self, item_index: int, item: WorkItem, spec: ChunkSpec, partial_indices: Sequence[int]) -> None:
        assert item.program.blocking is not None
        self._blocking = item.program.blocking
        blocks_per_row = ceil_div(item.row_length, self._blocking.block)
        self._padding = blocks_per_row * self._blocking.block - item.row_length
        self._first_block = spec.start // item.row_length * blocks_per_row
        self._block_count = math.prod(spec.shape) // item.row_length * blocks_per_row
        super().__init__(item_index, item, spec, partial_indices)

    def _to_blocks(self, elements: Tensor) -> Tensor:
        rows = elements.reshape(-1, self._item.row_length)
        rows = functional.pad(rows, (0, self._padding)) if self._padding else rows
        return rows.reshape(self._block_count, -1, self._blocking.part)

    def _make_view_getter(self, field: Field) -> Callable[[StepTensors], Tensor]:
        if field.level == Level.ELEMENT and not field.bits:
            return super()._make_view_getter(field)
        count = self._blocking.count_items(field)
        return _make_view_getter(self._item, field, self._first_block * count, (self._block_count, count), (count, 1))

    def read(self, field: Field, tensors: StepTensors) -> Tensor:
        view = super().read(field, tensors)
        if field.bits:
            return unpack(view, field.bits).view(self._block_count, -1, self._blocking.part)
        return view.unsqueeze(2) if field.level < Level.ELEMENT else self._to_blocks(view)

    def write(self, field: Field, value: Tensor, tensors: StepTensors) -> None:
        if field.bits:
            value = pack(value, field.bits)
        elif field.level == Level.ELEMENT:
            length = self._item.row_length
            value = value.reshape(-1, length + self._padding)[:, :length]
        super().write(field, value, tensors)

    def make_contiguous(self, values: Tensor) -> Tensor:
        return values.contiguous()

    def get_global_indices(self, device: torch.device) -> Tensor:
        """The indices continue into the padding."""
        block_offsets = torch.arange(self._blocking.block, dtype=torch.int32, device=device)
        return self._get_block_starts(device) + block_offsets.view(-1, self._blocking.part)

    def _get_block_starts(self, device: torch.device) -> Tensor:
        indices = super().get_global_indices(device).view(-1, self._item.row_length)
        return indices[:, :: self._blocking.block].reshape(-1, 1, 1)

    @functools.cached_property
    def start_index(self) -> Tensor:
        """The global index of each block's first element."""
        return self._get_block_starts(torch.device("cpu")).clone(memory_format=torch.contiguous_format)


class PackedChunk(Chunk):
    """Small items, concatenated to amortize the overhead of each operation."""

    def __init__(self, chunks: Sequence[TensorChunk], device: torch.device) -> None:
        self._chunks = chunks
        self._sizes = [math.prod(chunk.shape) for chunk in chunks]
        self._lengths = upload(self._sizes, torch.int64, device)
        self._item_indices = upload([chunk.item_index for chunk in chunks], torch.int64, device)
        columns = zip(*(chunk.partial_indices for chunk in chunks), strict=True)
        self._partial_indices = [upload(column, torch.int64, device) for column in columns]
        self._is_flat = all(chunk.is_flat for chunk in chunks)
        starts = itertools.accumulate(self._sizes, initial=0)
        shifts = [chunk.global_offset - start for chunk, start in zip(chunks, starts, strict=False)]
        self._index_shifts = upload(shifts, torch.int64, device).to(torch.int32)

    def _get_views(self, field: Field, tensors: StepTensors) -> list[Tensor]:
        return [chunk.view_getters[field.name](tensors) for chunk in self._chunks]

    def _concatenate(self, slices: list[Tensor]) -> Tensor:
        return torch.cat(slices if self._is_flat else [values.flatten() for values in slices])

    def read(self, field: Field, tensors: StepTensors) -> Tensor:
        return self._concatenate(self._get_views(field, tensors))

    def write(self, field: Field, value: Tensor, tensors: StepTensors) -> None:
        views, slices = self._get_views(field, tensors), list(value.to(field.dtype).split_with_sizes(self._sizes))
        if not self._is_flat:
            slices = [values.view_as(view) for values, view in zip(slices, views, strict=True)]
        foreach_copy(views, slices)

    def get_global_indices(self, device: torch.device) -> Tensor:
        if not self._is_flat:
            return self._concatenate([chunk.get_global_indices(device) for chunk in self._chunks])
        shifts = self._repeat_per_element(self._index_shifts)
        return shifts.add_(torch.arange(len(shifts), dtype=torch.int32, device=device))

    def _repeat_per_element(self, chunk_values: Tensor) -> Tensor:
        return chunk_values.repeat_interleave(self._lengths, output_size=sum(self._sizes))

    def broadcast_scalars(self, scalars: Tensor) -> Tensor:
        return self._repeat_per_element(scalars.index_select(0, self._item_indices))

    def store_partial_sums(self, value: Tensor, total_index: int, partials: Tensor) -> None:
        sums = torch.segment_reduce(value.double(), "sum", lengths=self._lengths, unsafe=True)
        partials[self._partial_indices[total_index]] = sums.float()
