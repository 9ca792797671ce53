"""Partitions a traced rule into phases at its reductions: full-tensor sums, row sums and column sums."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .fields import VECTOR_LEVELS, Field, Level
from .ops import Value, load

_REDUCTIONS = ("total", "vector_sum")


class Blocking(NamedTuple):
    """The number of elements in a quantization block, and in each of its parts. No block spans two rows."""

    block: int
    part: int

    def count_items(self, field: Field) -> int:
        """Return the number of storage elements per block of a quantized state's `field`."""
        if field.bits:
            return self.block * field.bits // 8
        return self.block // self.part if field.level == Level.PART else 1


@dataclass(frozen=True, eq=False)
class Phase:
    """A scalar kernel that computes per-tensor values, then an elementwise kernel. Either may be empty."""

    exports: tuple[Value, ...]
    """The per-tensor values that this phase computes for its own elementwise kernel or for a later one."""
    counters: tuple[tuple[str, Value], ...]
    stores: tuple[tuple[Field, Value], ...]
    totals: tuple[Value, ...]
    summands: tuple[Value, ...]
    """The value that each of `totals` sums."""
    predicate: Value | None
    """The elementwise kernel skips tensors for which this is false."""
    vector_sums: tuple[Value, ...] = ()
    """The row and column sums. `vectors.lower_program` turns them into stores, before a backend sees them."""

    @functools.cached_property
    def scalar_nodes(self) -> list[Value]:
        roots = [*self.exports, *(value for _, value in self.counters)]
        return _sort_topologically(roots, is_leaf=lambda node: node.op == "total")

    @functools.cached_property
    def element_nodes(self) -> list[Value]:
        return list_element_nodes(self.stores, [*self.summands, *self.vector_sums])

    @functools.cached_property
    def fields(self) -> list[Field]:
        loaded = [node.detail for node in self.element_nodes if node.op == "load"]
        return list(dict.fromkeys([*loaded, *(field for field, _ in self.stores)]))


@dataclass(frozen=True, eq=False)
class Program:
    """A rule, partitioned into phases.

    Only one phase stores. Earlier phases recompute their values from the unmodified inputs, which uses less memory
    bandwidth than storing intermediate results.
    """

    phases: tuple[Phase, ...]
    store_phase: int
    predicate: Value | None
    blocking: Blocking | None
    sum_level: Level | None = None
    """In a lowered program, whether its `Field.is_sum` stores sum each row or each column."""
    source_totals: tuple[Value, ...] = ()
    """In a lowered program, the full-tensor sums of the original, which all of its lowered programs can read."""
    needs_grad: bool = True
    """Whether the elementwise kernels skip a tensor whose gradient is None on this rank."""

    @functools.cached_property
    def exports(self) -> dict[Value, int]:
        """The index of each exported per-tensor value."""
        return {value: index for index, value in enumerate(value for phase in self.phases for value in phase.exports)}

    @functools.cached_property
    def totals(self) -> dict[Value, int]:
        """The index of each full-tensor sum."""
        totals = self.source_totals or (value for phase in self.phases for value in phase.totals)
        return {value: index for index, value in enumerate(totals)}

    @functools.cached_property
    def constants(self) -> list[str]:
        return self.list_inputs("constant")

    @functools.cached_property
    def fields(self) -> list[Field]:
        return list(dict.fromkeys(field for round_ in self.phases for field in round_.fields))

    @functools.cached_property
    def reads_index(self) -> bool:
        return any(node.op == "index" for phase in self.phases for node in phase.element_nodes)

    @functools.cached_property
    def vector_levels(self) -> list[Level]:
        """The levels of the row and column values. A program that has any must be lowered."""
        levels = {node.level for phase in self.phases for node in phase.element_nodes}
        levels |= {field.level for field in self.fields}
        return [level for level in VECTOR_LEVELS if level in levels]

    @functools.cached_property
    def has_plain_accesses(self) -> bool:
        """Whether every field is read and written as a strided view, without indices or summation."""
        return not any(field.indices or field.is_sum for field in self.fields)

    def list_inputs(self, op: str) -> list[str]:
        """Return the names of the constants, counters or hyperparameters that the program reads, as `op` selects."""
        return list(dict.fromkeys(node.detail for phase in self.phases for node in phase.scalar_nodes if node.op == op))


@functools.cache
def partition_graph(
    stores: tuple[tuple[Field, Value], ...] = (),
    counters: tuple[tuple[str, Value], ...] = (),
    totals: tuple[Value, ...] = (),
    predicate: Value | None = None,
    blocking: Blocking | None = None,
) -> Program:
    """Return a program that writes `stores` and `counters`, and computes `totals`, where `predicate` is true."""
    stored_values = [value for _, value in stores]
    counter_values = [value for _, value in counters]
    nodes = _sort_topologically([*stored_values, *counter_values, *totals, *([] if predicate is None else [predicate])])
    summands = [get_summand(node) for node in nodes if node.op in _REDUCTIONS]

    # The first phase in which each value is available. Sums that no pass depends on run in the store phase.
    ready_phases: dict[Value, int] = {}
    for node in _sort_topologically([*stored_values, *summands]):
        ready_phases[node] = _get_ready_phase(node, ready_phases) + (node.op in _REDUCTIONS)
    store_phase = max(ready_phases.values(), default=0)
    for node in nodes:
        if node not in ready_phases:
            ready_phases[node] = store_phase + 1 if node.op in _REDUCTIONS else _get_ready_phase(node, ready_phases)
    last_phase = max([store_phase, *(ready_phases[value] for value in counter_values)])

    kernel_specs = []
    exports: dict[Value, None] = {} if predicate is None else {predicate: None}
    for phase_index in range(last_phase + 1):
        phase_totals, vector_sums = (
            tuple(node for node in nodes if node.op == op and ready_phases[node] == phase_index + 1)
            for op in _REDUCTIONS
        )
        phase_summands = tuple(map(get_summand, phase_totals))
        phase_stores = stores if phase_index == store_phase else ()
        phase_predicate = predicate
        sum_predicates = {node.args[1:] for node in phase_totals}
        if not phase_stores and len(sum_predicates) == 1 and (shared := sum_predicates.pop()):
            assert isinstance(shared[0], Value)
            phase_predicate = shared[0]
            exports[phase_predicate] = None
        element_nodes = list_element_nodes(phase_stores, [*phase_summands, *vector_sums])
        exports.update((node, None) for node in element_nodes if node.level == Level.TENSOR)
        kernel_specs.append((phase_stores, phase_totals, phase_summands, phase_predicate, vector_sums))

    phases = tuple(
        Phase(
            tuple(value for value in exports if ready_phases[value] == phase_index),
            counters if phase_index == last_phase else (),
            *kernel_spec,
        )
        for phase_index, kernel_spec in enumerate(kernel_specs)
    )
    return Program(phases, store_phase, predicate, blocking)


def _get_ready_phase(node: Value, ready_phases: dict[Value, int]) -> int:
    return max((ready_phases[arg] for arg in node.args if isinstance(arg, Value)), default=0)


def get_summand(reduction: Value) -> Value:
    """Return the value that a full-tensor sum, a row sum or a column sum adds up."""
    assert isinstance(reduction.args[0], Value)
    return reduction.args[0]


def list_element_nodes(stores: Sequence[tuple[Field, Value]], summands: Sequence[Value]) -> list[Value]:
    """Return the values that an elementwise kernel computes or reads. The loads of `Field.indices` come first."""
    roots = [*(value for _, value in stores), *summands]
    nodes = _sort_topologically(roots, is_leaf=lambda node: node.level == Level.TENSOR)
    fields = [*(node.detail for node in nodes if node.op == "load"), *(field for field, _ in stores)]
    return list(dict.fromkeys([*(load(field.indices) for field in fields if field.indices), *nodes]))


def _sort_topologically(roots: Iterable[Value], is_leaf: Callable[[Value], bool] = lambda _: False) -> list[Value]:
    """Return `roots` and all their dependencies, each after its arguments."""
    visited: dict[Value, None] = {}

    def visit(node: Value) -> None:
        if node not in visited:
            for arg in () if is_leaf(node) else node.args:
                if isinstance(arg, Value):
                    visit(arg)
            visited[node] = None

    for root in roots:
        visit(root)
    return list(visited)
