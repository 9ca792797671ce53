"""The Triton functions for row and column sums.

One program loops over a strip of the item: all columns of a few rows, or all rows of a few columns. No other program of
the launch adds to the same sums, so they need neither atomics nor partial sums. Each block of a tile is in another row.
"""

import triton
import triton.language as tl

from .device_functions import (
    compute_offsets,
    load,
    make_tile_indices,
    reduce_across_threads,
    reduce_within_thread,
    store,
    sum_across_blocks,
)


@triton.jit
def locate_strip(
    strip: tl.tensor,
    numel: tl.tensor,
    row_length: tl.tensor,
    column_length: tl.tensor,
    BLOCK_COUNT: tl.constexpr,
    BLOCK_NUMEL: tl.constexpr,
    SUMS_ROWS: tl.constexpr,
) -> tl.tuple:
    """Return the strip's first row, its first block within a row, its row count and its tile count."""
    blocks_per_row = (row_length + BLOCK_NUMEL - 1) // BLOCK_NUMEL
    if SUMS_ROWS:
        first_row, first_block = strip * BLOCK_COUNT, strip * 0
        row_count, tile_count = tl.minimum(numel // row_length - first_row, BLOCK_COUNT), blocks_per_row
    else:
        first_row, first_block = strip // blocks_per_row * column_length, strip % blocks_per_row
        row_count, tile_count = column_length, (column_length + BLOCK_COUNT - 1) // BLOCK_COUNT
    return first_row, first_block.to(tl.int32), row_count.to(tl.int32), tile_count.to(tl.int32)


@triton.jit
def locate_strip_tile(
    iteration: tl.tensor,
    first_row: tl.tensor,
    first_block: tl.tensor,
    row_count: tl.tensor,
    row_length: tl.tensor,
    VECTORS_PER_THREAD: tl.constexpr,
    ACCESSES_PER_VECTOR: tl.constexpr,
    THREAD_COUNT: tl.constexpr,
    ACCESS_WIDTH: tl.constexpr,
    PARTS_PER_BLOCK: tl.constexpr,
    THREADS_PER_PART: tl.constexpr,
    SIZE_DIVISOR: tl.constexpr,
    SUMS_ROWS: tl.constexpr,
) -> tl.tuple:
    """Return what `locate_tile` does. The thread and vector indices count from the item's first quantization block."""
    THREADS_PER_BLOCK: tl.constexpr = PARTS_PER_BLOCK * THREADS_PER_PART
    VECTORS_PER_BLOCK: tl.constexpr = THREADS_PER_BLOCK * VECTORS_PER_THREAD
    BLOCK_NUMEL: tl.constexpr = VECTORS_PER_BLOCK * ACCESSES_PER_VECTOR * ACCESS_WIDTH
    access_offsets, element, thread, vector = make_tile_indices(
        VECTORS_PER_THREAD, ACCESSES_PER_VECTOR, THREAD_COUNT, ACCESS_WIDTH, THREADS_PER_PART
    )
    if SUMS_ROWS:
        first_block += iteration
    else:
        first_row += iteration * (THREAD_COUNT // THREADS_PER_BLOCK)
        row_count -= iteration * (THREAD_COUNT // THREADS_PER_BLOCK)
    length = row_length.to(tl.int32) // SIZE_DIVISOR * SIZE_DIVISOR
    row = thread // THREADS_PER_BLOCK
    column = (first_block - row) * BLOCK_NUMEL + access_offsets
    skipped_blocks = (first_row + row) * ((length + BLOCK_NUMEL - 1) // BLOCK_NUMEL) + first_block - row
    thread_mask = row < row_count
    return (
        first_row * length,
        row * length + column,
        element,
        thread + skipped_blocks * THREADS_PER_BLOCK,
        vector + skipped_blocks * VECTORS_PER_BLOCK,
        thread_mask & (column + element < length),
        thread_mask & (column < length),
        thread_mask,
    )


@triton.jit
def make_zero_tile(
    VECTORS_PER_THREAD: tl.constexpr,
    ACCESSES_PER_VECTOR: tl.constexpr,
    THREAD_COUNT: tl.constexpr,
    ACCESS_WIDTH: tl.constexpr,
) -> tl.tensor:
    access_offsets, element, _, _ = make_tile_indices(
        VECTORS_PER_THREAD, ACCESSES_PER_VECTOR, THREAD_COUNT, ACCESS_WIDTH, 1
    )
    return tl.zeros((access_offsets + element).shape, tl.float32)


@triton.jit
def add_strip_sums(
    address: tl.tensor,
    accumulator: tl.tensor,
    first_tile: tl.tuple,
    row_length: tl.tensor,
    dims: tl.tensor,
    NDIM: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
    THREADS_PER_BLOCK: tl.constexpr,
    SUMS_ROWS: tl.constexpr,
) -> None:
    """Reduce `accumulator`, the sum of the strip's tiles, and add the result to the buffer at `address`."""
    start, access_offsets, element, _, _, mask, _, thread_mask = first_tile
    _, _, thread, _ = make_tile_indices(1, 1, thread_mask.numel, 1, 1)
    if SUMS_ROWS:
        sums = reduce_across_threads(reduce_within_thread(accumulator, "sum_over"), THREADS_PER_BLOCK, 1, "sum_over")
        row_offsets = thread // THREADS_PER_BLOCK * row_length
        base_offset, offset = compute_offsets(dims, start, row_offsets, thread * 0, NDIM, False, INDEX_DTYPE)
        is_writer = thread_mask & (thread % THREADS_PER_BLOCK == 0)
    else:
        sums = sum_across_blocks(accumulator, THREADS_PER_BLOCK)
        base_offset, offset = compute_offsets(dims, start, access_offsets, element, NDIM, False, INDEX_DTYPE)
        is_writer = mask & (thread < THREADS_PER_BLOCK)
    sums += load(address, base_offset, offset, is_writer, tl.float32, False)
    store(address, base_offset, offset, is_writer, sums, tl.float32, False)
