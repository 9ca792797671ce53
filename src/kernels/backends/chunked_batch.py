"""The base class of the eager and Inductor backends, in which the host loops over chunks of elements."""

import abc
from collections.abc import Sequence

import torch
from torch import Tensor

from ..ops import Value
from ..program import Phase, Program
from ..runtime.fork_safety import register_fork_handler
from ..runtime.transfers import upload
from ..runtime.work_items import DeviceTables, ReductionBuffers, ReductionSlot, StepTensors, WorkItem
from .base import KernelBatch
from .eager.chunks import BlockedChunk, TensorChunk, split_item
from .eager.evaluator import Evaluator, get_dtype


class ChunkedBatch(KernelBatch):
    """Computes per-tensor scalars with torch operations. Subclasses implement the elementwise kernels."""

    def __init__(
        self,
        items: Sequence[WorkItem],
        slots: Sequence[Sequence[ReductionSlot]],
        reductions: ReductionBuffers,
        tables: DeviceTables,
    ) -> None:
        super().__init__(items, slots, reductions, tables)
        device, program = tables.device, self.program
        if device.type == "cpu":
            register_fork_handler()
        self._slots = upload([item.slot for item in items], torch.int64, device)
        self._group_indices = upload([item.group_index for item in items], torch.int64, device)
        self._total_indices = [
            upload([slot.total for slot in column], torch.int64, device) for column in zip(*slots, strict=True)
        ]
        self._scalar_columns = dict(zip([*program.exports, *program.constants], self.scalars.unbind(1), strict=True))
        self._counters = dict(zip(tables.counter_names, tables.counters.unbind(), strict=True))
        self._hyperparameters = dict(zip(tables.hyperparameter_names, tables.hyperparameters.unbind(1), strict=True))
        self._scalar_evaluators = {
            phase: Evaluator(
                phase.scalar_nodes,
                [*phase.exports, *(value for _, value in phase.counters)],
                lambda node: not node.args or node.op == "total",
                device,
            )
            for phase in program.phases
        }
        self._chunks_by_item = [
            self._make_chunks(item_index, item_slots) for item_index, item_slots in enumerate(slots)
        ]

    @staticmethod
    @abc.abstractmethod
    def get_max_chunk_numel(program: Program, device: torch.device) -> int: ...

    @abc.abstractmethod
    def _run_elementwise(self, phase: Phase, item_indices: Sequence[int], tensors: StepTensors) -> None: ...

    @classmethod
    def count_partials(cls, item: WorkItem, device: torch.device) -> int:
        return len(split_item(item, cls.get_max_chunk_numel(item.program, device)))

    @staticmethod
    def add_partials(partials: Tensor, bounds: Tensor, totals: Tensor) -> None:
        totals.copy_(torch.segment_reduce(partials.double(), "sum", offsets=bounds, unsafe=True))

    def _make_chunks(self, item_index: int, slots: Sequence[ReductionSlot]) -> list[TensorChunk]:
        item, chunk_type = self.items[item_index], TensorChunk if self.program.blocking is None else BlockedChunk
        specs = split_item(item, self.get_max_chunk_numel(self.program, self.tables.device))
        return [
            chunk_type(item_index, item, spec, [slot.first_partial + index for slot in slots])
            for index, spec in enumerate(specs)
        ]

    def run(self, phase_index: int, tensors: StepTensors) -> None:
        phase = self.program.phases[phase_index]
        if phase.scalar_nodes:
            self._run_scalars(phase)
        if phase.element_nodes:
            self._run_elementwise(phase, self._list_active_items(phase, tensors), tensors)

    def _run_scalars(self, phase: Phase) -> None:
        evaluate = self._scalar_evaluators[phase]
        results = evaluate([self._get_scalar_input(node) for node in evaluate.inputs])
        for value, result in zip(phase.exports, results, strict=False):
            self._scalar_columns[value].copy_(result)
        for (name, _), result in zip(phase.counters, results[len(phase.exports) :], strict=True):
            is_active = self.tables.active_flags.index_select(0, self._slots) != 0
            if self.program.predicate is not None:
                is_active &= self._get_export(self.program.predicate)
            counters = self._counters[name]
            counters.index_copy_(0, self._slots, torch.where(is_active, result, counters.index_select(0, self._slots)))

    def _get_scalar_input(self, node: Value) -> Tensor:
        match node.op:
            case "hyperparameter":
                return self._hyperparameters[node.detail].index_select(0, self._group_indices)
            case "counter":
                return self._counters[node.detail].index_select(0, self._slots)
            case "constant":
                return self._scalar_columns[node.detail]
            case "is_active":
                return self.tables.active_flags.index_select(0, self._slots) != 0
            case "total":
                return self.reductions.totals.index_select(0, self._total_indices[self.program.totals[node]])
        return self.tables.grad_norm_squared.expand(len(self.items))

    def _get_export(self, value: Value) -> Tensor:
        return self._scalar_columns[value].to(get_dtype(value.kind, is_per_tensor=False))

    def _list_active_items(self, phase: Phase, tensors: StepTensors) -> Sequence[int]:
        """Return the indices of the items to run. Only items that the host can exclude without a sync are omitted."""
        item_indices: Sequence[int] = range(len(self.items))
        if tensors.has_missing_grad and self.program.needs_grad:
            item_indices = [
                item_index for item_index in item_indices if tensors.grads[self.items[item_index].slot] is not None
            ]
        if phase.predicate is not None and self.scalars.is_cpu:
            predicates = self._scalar_columns[phase.predicate].tolist()
            item_indices = [item_index for item_index in item_indices if predicates[item_index]]
        return item_indices
