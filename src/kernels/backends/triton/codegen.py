"""Generates the Triton source of each phase's multi-tensor kernels.

A kernel reads one row of an item table per work item. A chunk is a range of one item's tiles, which one Triton program
processes.
"""

import functools
import hashlib
import linecache
from collections.abc import Sequence
from typing import Any

import triton

from ...program import Phase, Program
from . import device_functions, vector_sums
from .expressions import format_expression, indent
from .loop_emitter import LoopEmitter
from .variant import (
    FIRST_CHUNK,
    GROUP_INDEX,
    HEADER_LENGTH,
    SLOT,
    KernelVariant,
)

ITEMS_PER_PROGRAM = 32


def _count_scalars(program: Program) -> int:
    return len(program.exports) + len(program.constants)


@functools.cache
def generate_scalar_kernel(
    variant: KernelVariant, phase: Phase, hyperparameter_names: tuple[str, ...], counter_names: tuple[str, ...]
) -> Any:
    """Return the kernel in which each thread computes one item's per-tensor scalars."""
    program = variant.program
    lines = [
        f"item = tl.program_id(0) * {ITEMS_PER_PROGRAM} + tl.arange(0, {ITEMS_PER_PROGRAM})",
        "in_bounds = item < tl.load(sizes)",
        f"row = table + tl.where(in_bounds, item, 0) * {variant.get_column(None)}",
        f"item_scalars = scalars + tl.where(in_bounds, item, 0) * {_count_scalars(program)}",
        f"slot = tl.load(row + {SLOT})",
        "slot_count = tl.load(sizes + 1)",
    ]
    names = {node: f"v{index}" for index, node in enumerate(phase.scalar_nodes)}
    for node, name in names.items():
        match node.op:
            case "hyperparameter":
                column = hyperparameter_names.index(node.detail)
                group_offset = f"tl.load(row + {GROUP_INDEX}) * {len(hyperparameter_names)}"
                expression = f"tl.load(hyperparameters + {group_offset} + {column})"
            case "counter":
                expression = f"tl.load(counters + {counter_names.index(node.detail)} * slot_count + slot)"
            case "constant":
                expression = f"tl.load(item_scalars + {len(program.exports) + program.constants.index(node.detail)})"
            case "total":
                expression = f"tl.load(totals + tl.load(row + {HEADER_LENGTH + 2 * program.totals[node] + 1}))"
            case "is_active":
                expression = "tl.load(active_flags + slot) != 0"
            case "grad_norm_squared":
                expression = "tl.load(grad_norm_squared + item * 0)"
            case _:
                expression = format_expression(node, names)
        lines.append(f"{name} = {expression}")
    for value in phase.exports:
        lines.append(f"tl.store(item_scalars + {program.exports[value]}, {names[value]}.to(tl.float64), in_bounds)")
    lines.append("active = in_bounds & (tl.load(active_flags + slot) != 0)")
    if (predicate := program.predicate) is not None:
        predicate_value = names.get(predicate, f"(tl.load(item_scalars + {program.exports[predicate]}) != 0)")
        lines.append(f"active &= {predicate_value}")
    for name, value in phase.counters:
        lines.append(f"tl.store(counters + {counter_names.index(name)} * slot_count + slot, {names[value]}, active)")
    parameters = "table, sizes, scalars, totals, active_flags, hyperparameters, counters, grad_norm_squared"
    return _define_kernel("scalar_kernel", parameters, lines)


def is_conditional(program: Program, phase: Phase) -> bool:
    """Return whether the phase has its own predicate, and is therefore usually skipped.

    Its grid is then (items, workers), instead of one program per chunk.
    """
    return phase.predicate is not program.predicate


@functools.cache
def generate_elementwise_kernel(variant: KernelVariant, phase: Phase) -> Any:
    """Return the kernel in which each program processes one chunk."""
    program, emitter = variant.program, LoopEmitter(variant, phase)
    uses_worker_grid = is_conditional(program, phase)
    lines = [
        "item = tl.program_id(0)" if uses_worker_grid else "item = tl.load(item_indices + tl.program_id(0))",
        f"row = table + item * {variant.get_column(None)}",
        f"item_scalars = scalars + item * {_count_scalars(program)}",
        f"grad_pointer = tl.load(grad_pointers + tl.load(row + {SLOT}))",
        *emitter.emit_preamble(),
        "active = grad_pointer != 0" if program.needs_grad else "active = tile_count > 0",
    ]
    if phase.predicate is not None:
        lines.append(f"active &= tl.load(item_scalars + {program.exports[phase.predicate]}) != 0")
    if uses_worker_grid:
        lines += [
            "chunk = tl.program_id(1).to(tl.int64)",
            f"while active & (chunk * {variant.loop.tiles_per_chunk} < tile_count):",
            *indent([*emitter.emit_body(), "chunk += tl.num_programs(1)"]),
        ]
    else:
        lines += [
            f"chunk = tl.program_id(0) - tl.load(row + {FIRST_CHUNK})",
            "if active:",
            *indent(emitter.emit_body()),
        ]
    return _define_kernel(
        "elementwise_kernel", "item_indices, table, scalars, partials, grad_pointers, workspace", lines
    )


def _define_kernel(name: str, parameters: str, body: Sequence[str]) -> Any:
    return _compile_source(name, "\n".join([f"def {name}({parameters}):", *indent(body), ""]))


@functools.cache
def _compile_source(name: str, source: str) -> Any:
    # Triton reads a function's source with `inspect`, which looks it up in linecache.
    filename = f"<shardstep kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = vars(vector_sums) | vars(device_functions)
    exec(compile(source, filename, "exec"), scope)
    return triton.jit(scope[name])
