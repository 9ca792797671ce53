"""What a generated kernel is specialized for, and the layout of its item table."""

from typing import NamedTuple

from ...program import Program
from ...runtime.work_items import MemorySource

# The first columns of an item's row in the table. Two columns per full-tensor sum follow, then the operands.
SLOT, GROUP_INDEX, FIRST_CHUNK, TILE_COUNT, NUMEL, ROW_LENGTH, COLUMN_LENGTH, HEADER_LENGTH = range(8)
INDEX_OPERAND = "<index>"
"""The name of the pseudo-operand whose offsets are the elements' global indices."""


class OperandAccess(NamedTuple):
    """How the kernel addresses one operand. Its columns are a data pointer, then `ndim` pairs of size and stride."""

    name: str
    base: MemorySource | None
    ndim: int
    is_vectorizable: bool
    is_aligned: bool
    """Whether 16-byte accesses are safe. For a gradient, the kernel also checks the data pointer at run time."""
    is_broadcast: bool = False
    """All elements of an access have the same address, so one scalar load serves them."""
    is_indexed: bool = False
    """One more column holds `Operand.index_stride`."""


class TileShape(NamedTuple):
    """The shape of a tile. `device_functions` defines the dimensions."""

    vectors_per_thread: int
    accesses_per_vector: int
    thread_count: int
    access_width: int
    parts_per_block: int
    threads_per_part: int

    @property
    def vector_count(self) -> int:
        return self.vectors_per_thread * self.thread_count

    @property
    def block_numel(self) -> int:
        vector_numel = self.accesses_per_vector * self.access_width
        return self.parts_per_block * self.threads_per_part * self.vectors_per_thread * vector_numel

    @property
    def block_count(self) -> int:
        return self.thread_count // (self.parts_per_block * self.threads_per_part)


class LoopConfig(NamedTuple):
    """The loop in which one program processes a chunk's tiles."""

    tiles_per_chunk: int
    stage_count: int
    """Loads are prefetched `stage_count - 1` tiles ahead, through shared memory."""
    max_registers: int | None = None


class KernelVariant(NamedTuple):
    """Everything that a kernel is specialized for. Sizes and data pointers are run-time values."""

    program: Program
    tile: TileShape
    loop: LoopConfig
    accesses: tuple[OperandAccess, ...]
    has_partial_blocks: bool
    size_divisor: int
    """A known divisor of the row length, or of the element count if there are no blocks: 8 or 1."""
    needs_int64: bool
    """Whether a strided offset needs more than 31 bits."""

    def get_column(self, name: str | None) -> int:
        """Return the first column of the operand `name`, or the row's length if `name` is None."""
        column = HEADER_LENGTH + 2 * len(self.program.totals)
        for access in self.accesses:
            if access.name == name:
                break
            column += 1 + 2 * access.ndim + access.is_indexed
        return column
