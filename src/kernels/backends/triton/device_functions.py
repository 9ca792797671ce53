"""The Triton functions that generated kernels call: addressing, bit packing, reductions and approximate math.

A tile has four axes: the threads, the vectors of a thread, the accesses of a vector, and the elements of an access. The
thread axis matches the program's threads exactly, and an access is 16 bytes of the largest dtype. Triton then has one
natural layout for all loads and stores, so no value passes through shared memory.

A vector is `ACCESSES_PER_VECTOR * ACCESS_WIDTH` adjacent elements. `THREADS_PER_PART` threads share a part, and
`PARTS_PER_BLOCK` parts form a block. Without quantized state, the tile is a single block.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Adding this puts a small float's nearest integer in the low bits, and avoids the slow conversion unit.
_ROUNDING_BIAS = tl.constexpr(1.5 * 2**23)
_ROUNDING_BIAS_BITS = tl.constexpr(0x4B400000)
# After the contiguous axis, Triton 3.6 maps threads to the first axis, and later versions to the last.
_AXIS_ORDER = (0, 1, 2, 3) if triton.__version__.startswith("3.6") else (2, 0, 1, 3)
_THREAD_AXIS, _VECTOR_AXIS, _ACCESS_AXIS, _ELEMENT_AXIS = map(tl.constexpr, _AXIS_ORDER)


@triton.jit
def _make_axis_indices(AXIS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    indices = tl.arange(0, SIZE)
    for axis in tl.static_range(4):
        if axis != AXIS:
            indices = tl.expand_dims(indices, axis)
    return indices


@triton.jit
def make_tile_indices(
    VECTORS_PER_THREAD: tl.constexpr,
    ACCESSES_PER_VECTOR: tl.constexpr,
    THREAD_COUNT: tl.constexpr,
    ACCESS_WIDTH: tl.constexpr,
    THREADS_PER_PART: tl.constexpr,
) -> tl.tuple:
    """Return the offsets of the accesses and of the elements within them, and the thread and vector indices."""
    thread, thread_vector = (
        _make_axis_indices(_THREAD_AXIS, THREAD_COUNT),
        _make_axis_indices(_VECTOR_AXIS, VECTORS_PER_THREAD),
    )
    access, element = (
        _make_axis_indices(_ACCESS_AXIS, ACCESSES_PER_VECTOR),
        _make_axis_indices(_ELEMENT_AXIS, ACCESS_WIDTH),
    )
    vector = (
        thread // THREADS_PER_PART * VECTORS_PER_THREAD + thread_vector
    ) * THREADS_PER_PART + thread % THREADS_PER_PART
    return vector * (ACCESSES_PER_VECTOR * ACCESS_WIDTH) + access * ACCESS_WIDTH, element, thread, vector


@triton.jit
def locate_tile(
    tile: tl.tensor,
    numel: tl.tensor,
    row_length: tl.tensor,
    VECTORS_PER_THREAD: tl.constexpr,
    ACCESSES_PER_VECTOR: tl.constexpr,
    THREAD_COUNT: tl.constexpr,
    ACCESS_WIDTH: tl.constexpr,
    PARTS_PER_BLOCK: tl.constexpr,
    THREADS_PER_PART: tl.constexpr,
    SIZE_DIVISOR: tl.constexpr,
    HAS_PARTIAL_BLOCKS: tl.constexpr,
) -> tl.tuple:
    """Locate an item's tile with index `tile`. `numel` and `row_length` are multiples of `SIZE_DIVISOR`.

    Returns the index of the tile's first element, the results of `make_tile_indices` with offsets from that element,
    and the masks of the elements, the accesses and the threads.
    """
    VECTOR_NUMEL: tl.constexpr = ACCESSES_PER_VECTOR * ACCESS_WIDTH
    BLOCK_NUMEL: tl.constexpr = PARTS_PER_BLOCK * VECTORS_PER_THREAD * THREADS_PER_PART * VECTOR_NUMEL
    BLOCK_COUNT: tl.constexpr = THREAD_COUNT // (PARTS_PER_BLOCK * THREADS_PER_PART)
    access_offsets, element, thread, vector = make_tile_indices(
        VECTORS_PER_THREAD, ACCESSES_PER_VECTOR, THREAD_COUNT, ACCESS_WIDTH, THREADS_PER_PART
    )
    block = thread // (PARTS_PER_BLOCK * THREADS_PER_PART)
    if HAS_PARTIAL_BLOCKS:
        length = row_length.to(tl.int32) // SIZE_DIVISOR * SIZE_DIVISOR
        blocks_per_row = (length + BLOCK_NUMEL - 1) // BLOCK_NUMEL
        first_row = tile * BLOCK_COUNT // blocks_per_row
        relative_block = (tile * BLOCK_COUNT - first_row * blocks_per_row).to(tl.int32) + block
        row = relative_block // blocks_per_row
        column = (relative_block - row * blocks_per_row - block) * BLOCK_NUMEL + access_offsets
        start = first_row * length
        access_offsets = row * length + column
        thread_mask = start + row * length < numel
        mask = thread_mask & (column + element < length)
        access_mask = thread_mask & (column < length)
    else:
        start = tile * (BLOCK_COUNT * BLOCK_NUMEL)
        remaining = tl.minimum(numel - start, BLOCK_COUNT * BLOCK_NUMEL).to(tl.int32) // SIZE_DIVISOR * SIZE_DIVISOR
        thread_mask = block * BLOCK_NUMEL < remaining
        mask = access_offsets + element < remaining
        access_mask = access_offsets < remaining
    return start, access_offsets, element, thread, vector, mask, access_mask, thread_mask


@triton.jit
def compute_offsets(
    dims: tl.tensor,
    start: tl.tensor,
    access_offsets: tl.tensor,
    element: tl.tensor,
    NDIM: tl.constexpr,
    IS_VECTORIZABLE: tl.constexpr,
    INDEX_DTYPE: tl.constexpr,
) -> tl.tuple:
    """Return an operand's offsets for the tile, as a scalar base offset and a tensor to add to it.

    `dims` points to `NDIM` pairs of size and stride, innermost first. `NDIM` is 0 for contiguous memory.
    `IS_VECTORIZABLE` guarantees that each group of 8 elements is contiguous and starts at a multiple of 8.
    """
    if NDIM == 0:
        return start, access_offsets + element
    else:
        index = start.to(INDEX_DTYPE) + access_offsets.to(INDEX_DTYPE)
        if not IS_VECTORIZABLE:
            index = index + element.to(INDEX_DTYPE)
        offset = index * 0
        for dim in tl.static_range(NDIM - 1):
            size = tl.load(dims + 2 * dim).to(INDEX_DTYPE)
            outer = index // size
            offset += (index - outer * size) * tl.load(dims + 2 * dim + 1).to(INDEX_DTYPE)
            index = outer
        offset += index * tl.load(dims + 2 * NDIM - 1).to(INDEX_DTYPE)
        if IS_VECTORIZABLE:
            return start * 0, offset.to(tl.int64) // element.numel * element.numel + element
        else:
            return start * 0, offset.to(tl.int64)


@triton.jit
def apply_indices(
    base_offset: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    indices: tl.tensor,
    stride: tl.tensor,
    IS_VECTORIZABLE: tl.constexpr,
) -> tl.tuple:
    """Return the base offset, the offsets and the mask of a field that has `indices`."""
    if IS_VECTORIZABLE:
        stride = stride // 8 * 8
    return base_offset, offset + indices.to(tl.int64) * stride, mask & (indices >= 0)


@triton.jit
def _make_pointer(
    address: tl.tensor, base_offset: tl.tensor, DTYPE: tl.constexpr, IS_ALIGNED: tl.constexpr
) -> tl.tensor:
    pointer = address.to(tl.pointer_type(DTYPE))
    if IS_ALIGNED:
        # Without these hints, pointers loaded from a table compile to 2-byte accesses. The second one is lost if
        # `base_offset` is a constant 0, as it is for strided operands.
        return tl.multiple_of(tl.multiple_of(pointer, 16) + base_offset, 16)
    else:
        return pointer + base_offset


@triton.jit
def upcast(x: tl.tensor) -> tl.tensor:
    if INTERPRETED and x.dtype == tl.bfloat16:  # The interpreter's own bf16 casts are wrong.
        return (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif x.dtype.is_floating():
        return x.to(tl.float32)
    else:
        return x.to(tl.int32)


@triton.jit
def downcast(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = x.to(tl.int32, bitcast=True)
        nearest = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return nearest.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(DTYPE)


@triton.jit
def load(
    address: tl.tensor,
    base_offset: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    DTYPE: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
) -> tl.tensor:
    return upcast(tl.load(_make_pointer(address, base_offset, DTYPE, IS_ALIGNED) + offset, mask, other=0))


@triton.jit
def store(
    address: tl.tensor,
    base_offset: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    value: tl.tensor,
    DTYPE: tl.constexpr,
    IS_ALIGNED: tl.constexpr,
) -> None:
    tl.store(_make_pointer(address, base_offset, DTYPE, IS_ALIGNED) + offset, downcast(value, DTYPE), mask)


@triton.jit
def _compute_bit_shifts(shape_like: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    ACCESS_WIDTH: tl.constexpr = shape_like.shape[_ELEMENT_AXIS]
    return (
        _make_axis_indices(_ACCESS_AXIS, shape_like.shape[_ACCESS_AXIS]) * ACCESS_WIDTH
        + _make_axis_indices(_ELEMENT_AXIS, ACCESS_WIDTH)
    ) * BITS


@triton.jit
def load_codes(
    address: tl.tensor,
    base_offset: tl.tensor,
    vector: tl.tensor,
    mask: tl.tensor,
    shape_like: tl.tensor,
    BITS: tl.constexpr,
    WORD: tl.constexpr,
) -> tl.tensor:
    """Load and unpack codes. A vector's 8 codes fill `BITS` bytes: one `WORD`, or three for 3 and 6 bits."""
    WORD_COUNT: tl.constexpr = 8 * BITS // WORD.primitive_bitwidth
    PACKED_DTYPE: tl.constexpr = tl.uint32 if BITS <= 4 else tl.uint64
    words = address.to(tl.pointer_type(WORD)) + base_offset * WORD_COUNT + vector * WORD_COUNT
    packed = tl.load(words, mask, other=0).to(PACKED_DTYPE)
    for word in tl.static_range(1, WORD_COUNT):
        packed |= tl.load(words + word, mask, other=0).to(PACKED_DTYPE) << (word * WORD.primitive_bitwidth)
    codes = (packed >> _compute_bit_shifts(shape_like, BITS).to(PACKED_DTYPE)).to(tl.int32) & (2**BITS - 1)
    return codes.to(tl.float32)


@triton.jit
def store_codes(
    address: tl.tensor,
    base_offset: tl.tensor,
    vector: tl.tensor,
    mask: tl.tensor,
    shape_like: tl.tensor,
    value: tl.tensor,
    BITS: tl.constexpr,
    WORD: tl.constexpr,
) -> None:
    WORD_COUNT: tl.constexpr = 8 * BITS // WORD.primitive_bitwidth
    PACKED_DTYPE: tl.constexpr = tl.uint32 if BITS <= 4 else tl.uint64
    words = address.to(tl.pointer_type(WORD)) + base_offset * WORD_COUNT + vector * WORD_COUNT
    codes = ((value + _ROUNDING_BIAS).to(tl.uint32, bitcast=True) - _ROUNDING_BIAS_BITS).to(PACKED_DTYPE)
    shifted = codes << _compute_bit_shifts(shape_like, BITS).to(PACKED_DTYPE)
    packed = tl.sum(tl.sum(shifted, _ELEMENT_AXIS, keep_dims=True), _ACCESS_AXIS, keep_dims=True)
    for word in tl.static_range(WORD_COUNT):
        tl.store(words + word, (packed >> (word * WORD.primitive_bitwidth)).to(WORD), mask)


@triton.jit
def _reduce(x: tl.tensor, AXIS: tl.constexpr, OP: tl.constexpr) -> tl.tensor:
    if OP == "sum_over":
        return tl.sum(x, AXIS, keep_dims=True)
    elif OP == "max_over":
        return tl.max(x, AXIS, keep_dims=True)
    else:
        return tl.min(x, AXIS, keep_dims=True)


@triton.jit
def reduce_within_thread(x: tl.tensor, OP: tl.constexpr) -> tl.tensor:
    return _reduce(_reduce(_reduce(x, _ELEMENT_AXIS, OP), _ACCESS_AXIS, OP), _VECTOR_AXIS, OP)


@triton.jit
def reduce_across_threads(x: tl.tensor, STEP_COUNT: tl.constexpr, STRIDE: tl.constexpr, OP: tl.constexpr) -> tl.tensor:
    """Reduce over each group of `STEP_COUNT` threads that are `STRIDE` apart, and broadcast the result to the group."""
    groups = x.reshape(x.shape[_THREAD_AXIS] // (STEP_COUNT * STRIDE), STEP_COUNT, STRIDE)
    return _reduce(groups, 1, OP).broadcast_to(groups.shape).reshape(x.shape)


@triton.jit
def sum_across_blocks(x: tl.tensor, THREADS_PER_BLOCK: tl.constexpr) -> tl.tensor:
    """Sum the corresponding elements of the tile's blocks, and broadcast the result to all blocks."""
    BLOCK_COUNT: tl.constexpr = x.shape[_THREAD_AXIS] // THREADS_PER_BLOCK
    OUTER_NUMEL: tl.constexpr = x.shape[0] * x.shape[1] if _THREAD_AXIS == 2 else 1
    blocks = x.reshape(OUTER_NUMEL, BLOCK_COUNT, x.numel // (OUTER_NUMEL * BLOCK_COUNT))
    return tl.sum(blocks, 1, keep_dims=True).broadcast_to(blocks.shape).reshape(x.shape)


@triton.jit
def sum_within_thread(x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return reduce_within_thread(tl.where(mask, x, 0.0), "sum_over").reshape(x.shape[_THREAD_AXIS])


@triton.jit
def round_to_integer(x: tl.tensor) -> tl.tensor:
    return (x + _ROUNDING_BIAS) - _ROUNDING_BIAS


@triton.jit
def compute_sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, x))


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    if INTERPRETED or x.dtype == tl.float64:
        return x / y
    else:  # Triton's division uses four more instructions to handle divisors above 2**126.
        return x * tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [y], tl.float32, True, 1)


@triton.jit
def compute_log2(x: tl.tensor) -> tl.tensor:
    if INTERPRETED or x.dtype == tl.float64:
        return tl.log2(x)
    else:
        return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def compute_tanh(x: tl.tensor) -> tl.tensor:
    if INTERPRETED or x.dtype == tl.float64:
        x_fp64 = x.to(tl.float64)
        return tl.where(tl.abs(x_fp64) < 1e-6, x_fp64, 1 - 2 / (tl.exp(2 * x_fp64) + 1)).to(x.dtype)
    else:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit(do_not_specialize_on_alignment=["totals"])
def add_partials(partials: tl.tensor, bounds: tl.tensor, totals: tl.tensor) -> None:
    """Each program reduces the partial sums of one total, in float64 and in a fixed order."""
    BLOCK_SIZE: tl.constexpr = 8192
    start = tl.load(bounds + tl.program_id(0))
    end = tl.load(bounds + tl.program_id(0) + 1)
    sums = tl.zeros([BLOCK_SIZE], tl.float64)
    while start < end:
        indices = start + tl.arange(0, BLOCK_SIZE)
        sums += tl.load(partials + indices, indices < end, other=0).to(tl.float64)
        start += BLOCK_SIZE
    tl.store(totals + tl.program_id(0), tl.sum(sums))
