"""Generates the loop in which a Triton program processes the tiles of one chunk."""

from ...ops import Field, Level, Value, load
from ...program import Phase, list_element_nodes
from ...runtime.work_items import MemorySource
from .expressions import format_dtype, format_expression, format_kind, indent
from .variant import (
    COLUMN_LENGTH,
    HEADER_LENGTH,
    INDEX_OPERAND,
    NUMEL,
    ROW_LENGTH,
    TILE_COUNT,
    KernelVariant,
    OperandAccess,
)

_SIZE_COLUMNS = {"tile_count": TILE_COUNT, "numel": NUMEL, "row_length": ROW_LENGTH}
_TILE_LOCATION = "start, access_offsets, element, thread, vector, mask, access_mask, thread_mask"
_BASE_ADDRESSES = {
    None: "",
    MemorySource.GRADIENT: "grad_pointer + ",
    MemorySource.WORKSPACE: "workspace.to(tl.int64) + ",
}


class LoopEmitter:
    """Emits the loop over a chunk's tiles: locate the tile, load, compute and store."""

    def __init__(self, variant: KernelVariant, phase: Phase) -> None:
        self._variant, self._phase = variant, phase
        self._accesses = {access.name: access for access in variant.accesses}
        self._names = {node: f"v{index}" for index, node in enumerate(phase.element_nodes)}

    def emit_preamble(self) -> list[str]:
        """Emit the loop-invariant loads, which are independent of each other."""
        variant = self._variant
        lines = [f"{name} = tl.load(row + {column})" for name, column in _SIZE_COLUMNS.items()]
        for access in variant.accesses:
            base = _BASE_ADDRESSES[access.base]
            lines.append(f"{self._format_address(access)} = {base}tl.load(row + {variant.get_column(access.name)})")
        for node, name in self._names.items():
            if node.level == Level.TENSOR:
                scalar = f"tl.load(item_scalars + {variant.program.exports[node]})"
                lines.append(f"{name} = {scalar}.to({format_kind(node.kind, is_per_tensor=False)})")
        return lines

    def emit_body(self) -> list[str]:
        loaded_names = [node.detail.name for node in self._names if node.op == "load"]
        for access in self._variant.accesses:
            if access.base is MemorySource.GRADIENT and access.is_aligned and access.name in loaded_names:
                # A gradient that is a view of a flat buffer can have any alignment, which may change between steps.
                return [
                    f"if {self._format_address(access)} % 16 == 0:",
                    *indent(self._emit_loop(is_grad_aligned=True)),
                    "else:",
                    *indent(self._emit_loop(is_grad_aligned=False)),
                ]
        return self._emit_loop(is_grad_aligned=False)

    def _emit_loop(self, is_grad_aligned: bool) -> list[str]:
        variant, loop = self._variant, self._variant.loop
        total_indices = [variant.program.totals[total] for total in self._phase.totals]
        constants = f"{', '.join(map(str, variant.tile))}, {variant.size_divisor}"
        if variant.program.sum_level:
            prologue, locate, epilogue = self._emit_vector_sums(constants)
            trip_count = "trip_count"
        else:
            prologue, epilogue = [], []
            locate = [
                f"tile = chunk * {loop.tiles_per_chunk} + iteration",
                f"{_TILE_LOCATION} = locate_tile(tile, numel, row_length, {constants}, {variant.has_partial_blocks})",
            ]
            trip_count = f"tl.minimum(tile_count - chunk * {loop.tiles_per_chunk}, {loop.tiles_per_chunk}).to(tl.int32)"
        return [
            *prologue,
            *(f"sum{index} = tl.zeros([{variant.tile.thread_count}], tl.float32)" for index in total_indices),
            f"for iteration in tl.range({trip_count}, num_stages={loop.stage_count}):",
            *indent([*locate, *self._emit_tile(is_grad_aligned)]),
            *epilogue,
            *(
                f"tl.store(partials + tl.load(row + {HEADER_LENGTH + 2 * index}) + chunk, tl.sum(sum{index}))"
                for index in total_indices
            ),
        ]

    def _emit_vector_sums(self, constants: str) -> tuple[list[str], list[str], list[str]]:
        """Emit the lines before the loop, those that locate a tile, and those that add the sums to their buffers."""
        tile, sums_rows = self._variant.tile, self._variant.program.sum_level == Level.ROW
        prologue = [
            "first_row, first_block, row_count, trip_count = locate_strip(chunk, numel, row_length, "
            f"tl.load(row + {COLUMN_LENGTH}), {tile.block_count}, {tile.block_numel}, {sums_rows})"
        ]
        arguments = f"first_row, first_block, row_count, row_length, {constants}, {sums_rows}"
        # Loop variables must keep their types, so the location of the first tile has other names.
        epilogue = [f"first_tile = locate_strip_tile(0, {arguments})"]
        for access in (self._accesses[field.name] for field, _ in self._phase.stores if field.is_sum):
            accumulator = f"{self._format_address(access)}_sums"
            prologue.append(f"{accumulator} = make_zero_tile({', '.join(map(str, tile[:4]))})")
            epilogue.append(
                f"add_strip_sums({self._format_address(access)}, {accumulator}, first_tile, row_length, "
                f"{self._format_dims(access)}, {access.ndim}, {self._format_index_dtype()}, "
                f"{tile.thread_count // tile.block_count}, {sums_rows})"
            )
        locate = ["tile = 0", f"{_TILE_LOCATION} = locate_strip_tile(iteration, {arguments})"]
        return prologue, locate, epilogue

    def _emit_tile(self, is_grad_aligned: bool) -> list[str]:
        names, lines = self._names, []
        # Issue all loads first, so that their latencies overlap. The sums come next, to free their registers early.
        summand_nodes = set(list_element_nodes((), self._phase.summands))
        for node in sorted(names, key=lambda node: (node.op != "load", node not in summand_nodes)):
            if node.level == Level.TENSOR:
                continue
            if node.op == "load":
                expression = self._format_memory_access("load", node.detail, "", is_grad_aligned)
            elif node.op == "index":
                access = self._accesses[INDEX_OPERAND]
                lines.append(f"base_offset, offset = {self._format_offsets(access)}")
                expression = f"({self._format_address(access)} + base_offset).to(tl.int32) + offset.to(tl.int32)"
            elif node.op.endswith("_over"):
                expression = self._format_reduction(node)
            else:
                expression = format_expression(node, names)
            lines.append(f"{names[node]} = {expression}")
            if node.op == "load" and self._is_index_of_all_stores(node.detail):
                lines.append(f"mask &= {names[node]} >= 0")
            if node.op != "load":
                lines += self._emit_outputs(node, is_grad_aligned)
        for node in names:
            if node.op == "load" or node.level == Level.TENSOR:
                lines += self._emit_outputs(node, is_grad_aligned)
        return lines

    def _is_index_of_all_stores(self, indices: Field) -> bool:
        """Return whether the rows with negative `indices` affect no result, so that they need not be read."""
        is_only_output = not self._phase.totals and all(field.indices == indices for field, _ in self._phase.stores)
        return is_only_output and self._accesses[indices.name].is_broadcast

    def _emit_outputs(self, node: Value, is_grad_aligned: bool) -> list[str]:
        value = f"{self._names[node]}, "
        return [
            self._format_memory_access("store", field, value, is_grad_aligned)
            for field, stored in self._phase.stores
            if stored is node
        ] + [
            f"sum{self._variant.program.totals[total]} += sum_within_thread({value}mask)"
            for total, summand in zip(self._phase.totals, self._phase.summands, strict=True)
            if summand is node
        ]

    def _format_reduction(self, node: Value) -> str:
        (source,), tile = node.args, self._variant.tile
        assert isinstance(source, Value)
        expression, count = self._names[source], tile.parts_per_block if node.level == Level.BLOCK else 1
        if source.level == Level.PART:
            return f"reduce_across_threads({expression}, {count}, {tile.threads_per_part}, {node.op!r})"
        # A value that depends only on broadcast operands has one entry for each access.
        expression = f"reduce_within_thread({expression}.broadcast_to(mask.shape), {node.op!r})"
        return f"reduce_across_threads({expression}, {count * tile.threads_per_part}, 1, {node.op!r})"

    def _format_address(self, access: OperandAccess) -> str:
        return f"address{self._variant.accesses.index(access)}"

    def _format_dims(self, access: OperandAccess) -> str:
        return f"row + {self._variant.get_column(access.name) + 1}"

    def _format_index_dtype(self) -> str:
        return "tl.int64" if self._variant.needs_int64 else "tl.uint32"

    def _format_offsets(self, access: OperandAccess) -> str:
        element = "thread * 0" if access.is_broadcast else "element"
        constants = f"{access.ndim}, {access.is_vectorizable}, {self._format_index_dtype()}"
        return f"compute_offsets({self._format_dims(access)}, start, access_offsets, {element}, {constants})"

    def _format_memory_access(self, operation: str, field: Field, value: str, is_grad_aligned: bool) -> str:
        access, tile = self._accesses[field.name], self._variant.tile
        address, dtype = self._format_address(access), format_dtype(field.dtype)
        if field.is_sum:
            return f"{address}_sums += tl.where(mask, {value}0.0)"
        if field.bits:
            word = f"tl.uint{8 * (field.bits & -field.bits)}"
            location = f"tile * {tile.vector_count}, vector, thread_mask, mask"
            return f"{operation}_codes({address}, {location}, {value}{field.bits}, {word})"
        if field.level < Level.ELEMENT:
            # Every thread loads its own copy, and the first thread of each block or part stores it.
            threads_per_value = tile.threads_per_part * (tile.parts_per_block if field.level == Level.BLOCK else 1)
            mask = f"thread_mask & (thread % {threads_per_value} == 0)" if value else "thread_mask"
            location = f"tile * {tile.thread_count // threads_per_value}, thread // {threads_per_value}, {mask}"
            return f"{operation}({address}, {location}, {value}{dtype}, False)"
        is_aligned = access.is_aligned and (is_grad_aligned or access.base is not MemorySource.GRADIENT)
        location = f"{self._format_offsets(access)}, {'access_mask' if access.is_broadcast else 'mask'}"
        if field.indices:
            stride = f"tl.load({self._format_dims(access)} + {2 * access.ndim})"
            indices = self._names[load(field.indices)]
            location = f"apply_indices(*{location}, {indices}, {stride}, {access.is_vectorizable})"
        return f"{operation}({address}, *{location}, {value}{dtype}, {is_aligned})"
