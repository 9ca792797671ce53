"""A backend's inputs: work items, and the device tables that they index."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..program import Program


class MemorySource(enum.Enum):
    """A buffer whose data pointer may change at every step."""

    GRADIENT = enum.auto()
    WORKSPACE = enum.auto()


class Operand(NamedTuple):
    """A strided view, in elements.

    A persistent tensor is given by a function that returns it, so that a plan does not keep it alive.
    """

    base: MemorySource | Callable[[], Tensor]
    offset: int
    strides: tuple[int, ...]
    index_stride: int = 0
    """For a field with `indices`, what an index is multiplied by. `strides` are 0 in the dimensions that it selects."""


class WorkItem(NamedTuple):
    """One program applied to one local tensor, or to a slice of it."""

    program: Program
    shape: tuple[int, ...]
    operands: Mapping[str, Operand]
    """Keyed by field name. The fields of quantized state are contiguous, and their strides are ignored."""
    slot: int = 0
    """The parameter's index in the gradient and counter tables. Slot 0 is always active."""
    group_index: int = 0
    constants: Mapping[str, float] = {}
    global_view: tuple[int, tuple[int, ...]] = (0, ())
    """The offset and strides of this item in the global tensor."""
    row_length: int = 0
    """For quantized state and for row or column sums, the number of elements in a row. No block spans two rows."""
    column_length: int = 0
    """For column sums, the number of rows of each matrix in this item."""
    launch_order: tuple[int, ...] = ()
    """Within a phase, items run in this order, and share a launch only if it is equal."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass
class DeviceTables:
    """The tables that all work items on one device share."""

    hyperparameter_names: Sequence[str]
    hyperparameters: Tensor  # (groups, names) float64
    counter_names: Sequence[str]
    counters: Tensor  # (names, slots) float64
    grad_pointers: Tensor  # (slots,) int64: each gradient's data pointer, or 0 if the gradient is None
    active_flags: Tensor  # (slots,) int64: nonzero where counters advance; `grad_pointers` unless reduced over ranks
    grad_norm_squared: Tensor  # () float64
    statistics: Tensor | None = None  # (slots, columns) float64: the sums of `ops.statistic`

    @property
    def device(self) -> torch.device:
        return self.grad_norm_squared.device


class StepTensors(NamedTuple):
    """The tensors whose data pointers may differ at every step."""

    grads: Sequence[Any] = ()
    """The local gradient in each slot, or None."""
    has_missing_grad: bool = False
    workspace: Any = None
    """The buffer of the operands whose base is `MemorySource.WORKSPACE`."""


class ReductionSlot(NamedTuple):
    """For one item and one full-tensor sum, the index of its first partial sum and the index of the result."""

    first_partial: int
    total: int


class ReductionBuffers(NamedTuple):
    partials: Tensor  # float32, several per sum
    totals: Tensor  # float64
