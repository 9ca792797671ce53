"""Lowers a program that has row or column values to several programs that have only element-wise ones.

Arithmetic on row values is an element-wise program over a vector. The programs over the matrix read a vector through a
view with a stride of 0, and add to one through a store with `Field.is_sum`. All programs keep the original's phases.
"""

from __future__ import annotations

import collections
import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from . import ops
from .fields import VECTOR_LEVELS, Field, Kind, Level
from .ops import Value
from .program import Phase, Program, get_summand, list_element_nodes


class Pass(enum.IntEnum):
    """What a lowered program runs over. Within a phase, they run in this order."""

    ROWS = 0
    COLUMNS = 1
    COLUMN_SUMS = 2
    ROW_SUMS = 3
    ELEMENTS = 4
    COUNTERS = 5
    """This has no elements. It runs once for each reduction group, after the others have read the counters."""


VECTOR_PASSES = {Level.ROW: Pass.ROWS, Level.COLUMN: Pass.COLUMNS}
_SUM_PASSES = {Level.ROW: Pass.ROW_SUMS, Level.COLUMN: Pass.COLUMN_SUMS}


class LoweredProgram(NamedTuple):
    programs: dict[Pass, Program]
    vector_fields: dict[str, Field]
    """The fields with one entry for each row or column: the original's, and the temporary ones."""
    sum_phases: dict[str, int]
    """The phase that computes each temporary field that is a sum."""


class _Kernel(NamedTuple):
    stores: list[tuple[Field, Value]]
    summands: dict[Value, Value]


@functools.cache
def lower_program(program: Program) -> LoweredProgram:
    lowering = _Lowering(program)
    passes = {kernel_pass for kernel_pass, _ in lowering.kernels}
    passes |= {Pass.COUNTERS} if program.phases[-1].counters else set()
    programs = {kernel_pass: lowering.make_program(kernel_pass) for kernel_pass in sorted(passes)}
    return LoweredProgram(programs, lowering.vector_fields, lowering.sum_phases)


def _lower_field(field: Field) -> Field:
    level = Level.ELEMENT if field.level in VECTOR_LEVELS else field.level
    return field._replace(level=level, indices=field.indices and _lower_field(field.indices))


class _Lowering:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._stored_fields = {field for phase in program.phases for field, _ in phase.stores}
        self._lowered: dict[tuple[int, bool], Value] = {}
        self._sum_fields: dict[Value, Field] = {}
        self.vector_fields = {field.name: field for field in program.fields if field.level in VECTOR_LEVELS}
        self.sum_phases: dict[str, int] = {}
        self.kernels = collections.defaultdict[tuple[Pass, int], _Kernel](lambda: _Kernel([], {}))
        for self._phase_index, phase in enumerate(program.phases):
            self._lower_phase(phase)

    def _lower_phase(self, phase: Phase) -> None:
        for node in phase.vector_sums:
            field = self._sum_fields[node] = self._add_temporary(node.level, torch.float32)
            self.sum_phases[field.name] = self._phase_index
            summand = self._lower(get_summand(node), is_vector_pass=False)
            self._get_kernel(_SUM_PASSES[node.level]).stores.append((field._replace(is_sum=True), summand))
        # The stores share the last pass that reads the elements, which saves reading them again.
        element_pass = max((_SUM_PASSES[node.level] for node in phase.vector_sums), default=Pass.ELEMENTS)
        for field, value in phase.stores:
            lowered = self._lower(value, is_vector_pass=field.level in VECTOR_LEVELS)
            self._get_kernel(VECTOR_PASSES.get(field.level, element_pass)).stores.append((_lower_field(field), lowered))
        for total, summand in zip(phase.totals, phase.summands, strict=True):
            lowered = self._lower(summand, is_vector_pass=summand.level in VECTOR_LEVELS)
            self._get_kernel(VECTOR_PASSES.get(summand.level, element_pass)).summands[total] = lowered

    def _get_kernel(self, kernel_pass: Pass) -> _Kernel:
        return self.kernels[kernel_pass, self._phase_index]

    def _add_temporary(self, level: Level, dtype: torch.dtype) -> Field:
        name = f"<vector {len(self.vector_fields)}>"
        self.vector_fields[name] = Field(name, dtype, level)
        return Field(name, dtype)

    def _lower(self, node: Value, is_vector_pass: bool) -> Value:
        key = id(node), is_vector_pass
        if key not in self._lowered:
            self._lowered[key] = self._rewrite(node, is_vector_pass)
        return self._lowered[key]

    def _rewrite(self, node: Value, is_vector_pass: bool) -> Value:
        if node.level == Level.TENSOR:
            return node
        if node.op == "vector_sum":
            return ops.load(self._sum_fields[node])
        is_unchanged_input = node.op == "load" and node.detail not in self._stored_fields
        if node.level in VECTOR_LEVELS and not (is_vector_pass or is_unchanged_input):
            return self._export_vector(node)
        if node.op == "load":
            return ops.load(_lower_field(node.detail))
        args = tuple(self._lower(arg, is_vector_pass) if isinstance(arg, Value) else arg for arg in node.args)
        return node.rebuild(args, Level.ELEMENT if is_vector_pass else node.level)

    def _export_vector(self, node: Value) -> Value:
        """Compute a vector once for each entry, and return the value that reads it at each element."""
        field = self._add_temporary(node.level, torch.int32 if node.kind == Kind.INT else torch.float32)
        value, is_bool = self._lower(node, is_vector_pass=True), node.kind == Kind.BOOL
        self._get_kernel(VECTOR_PASSES[node.level]).stores.append((field, ops.to_float(value) if is_bool else value))
        return ops.load(field) > 0.5 if is_bool else ops.load(field)

    def make_program(self, kernel_pass: Pass) -> Program:
        program, predicate = self._program, self._program.predicate
        is_vector_pass = kernel_pass in VECTOR_PASSES.values()
        if is_vector_pass:  # Vectors are replicated, so a rank without the gradient must follow the others.
            predicate = ops.is_active() if predicate is None else predicate & ops.is_active()
        phases, exported = [], set[Value]()
        for phase_index, phase in enumerate(program.phases):
            stores, summands = self.kernels.get((kernel_pass, phase_index), _Kernel([], {}))
            counters = phase.counters if kernel_pass == Pass.COUNTERS else ()
            nodes = list_element_nodes(stores, list(summands.values()))
            nodes += [predicate] if predicate is not None and (nodes or counters) else []
            exports = tuple(dict.fromkeys(n for n in nodes if n.level == Level.TENSOR and n not in exported))
            exported.update(exports)
            phases.append(Phase(exports, counters, tuple(stores), tuple(summands), (*summands.values(),), predicate))
        return Program(
            tuple(phases),
            program.store_phase,
            predicate,
            program.blocking if _uses_blocks(phases) else None,
            sum_level=next((level for level, sum_pass in _SUM_PASSES.items() if sum_pass == kernel_pass), None),
            source_totals=tuple(program.totals),
            needs_grad=not is_vector_pass,
        )


def _uses_blocks(phases: Sequence[Phase]) -> bool:
    levels = {node.level for phase in phases for node in phase.element_nodes}
    return bool(levels & {Level.BLOCK, Level.PART}) or any(field.bits for phase in phases for field in phase.fields)
