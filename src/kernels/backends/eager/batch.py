"""The backend that runs a program with torch operations, on any device."""

import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch import Tensor

from ...ops import Level, Value
from ...program import Phase, Program
from ...runtime.streams import is_capturing
from ...runtime.work_items import DeviceTables, ReductionBuffers, ReductionSlot, StepTensors, WorkItem
from ..chunked_batch import ChunkedBatch
from ..inductor import elementary_functions
from .chunks import Chunk, PackedChunk, TensorChunk
from .evaluator import Evaluator, get_dtype

_CPU_CHUNK_NUMEL, _ACCELERATOR_CHUNK_NUMEL = 2**17, 2**22
_MAX_PACKED_NUMEL = 2**14
_CPU_QUANTIZATION_OVERRIDES: dict[str, Callable[..., Tensor]] = {
    "exp2": elementary_functions.compute_exp2,
    "log2": elementary_functions.compute_log2,
    # MKL's fp32 square root is not correctly rounded.
    "sqrt": lambda x: x.double().sqrt_().float(),
    "rsqrt": lambda x: x.double().sqrt_().float().reciprocal_(),
}
"""These match the Inductor backend bitwise. One differing bit can change a code, after which replicas diverge."""


def make_element_evaluator(
    phase: Phase, device: torch.device, overrides: Mapping[str, Callable[..., Tensor]] = {}
) -> Evaluator:
    """Return an evaluator of the values to store, followed by the values to sum."""
    outputs = [*(value for _, value in phase.stores), *phase.summands]
    return Evaluator(
        phase.element_nodes, outputs, lambda node: not node.args or node.level == Level.TENSOR, device, overrides
    )


def _is_uniform(column: Tensor) -> bool:
    """Return whether all values are equal. On an accelerator this returns False, to avoid a sync."""
    return column.is_cpu and len(set(column.tolist())) == 1


class EagerBatch(ChunkedBatch):
    name = "torch"

    def __init__(
        self,
        items: Sequence[WorkItem],
        slots: Sequence[Sequence[ReductionSlot]],
        reductions: ReductionBuffers,
        tables: DeviceTables,
    ) -> None:
        super().__init__(items, slots, reductions, tables)
        overrides = _CPU_QUANTIZATION_OVERRIDES if tables.device.type == "cpu" and self.program.blocking else {}
        self._element_evaluators = {
            phase: make_element_evaluator(phase, tables.device, overrides) for phase in self.program.phases
        }
        self._all_chunks = self._pack_chunks(range(len(items)))
        self._cached_subset: tuple[Sequence[int], list[Chunk]] = ([], [])

    @staticmethod
    def get_signature(item: WorkItem) -> Hashable:
        return item.program

    @staticmethod
    def get_max_chunk_numel(program: Program, device: torch.device) -> int:
        return _CPU_CHUNK_NUMEL if device.type == "cpu" else _ACCELERATOR_CHUNK_NUMEL

    def _pack_chunks(self, item_indices: Sequence[int]) -> list[Chunk]:
        chunks: list[Chunk] = []
        packs: list[list[TensorChunk]] = []
        remaining_numel = 0
        for item_index in item_indices:
            numel = self.items[item_index].numel
            if not 0 < numel < _MAX_PACKED_NUMEL or self.program.blocking or not self.program.has_plain_accesses:
                chunks += self._chunks_by_item[item_index]
                continue
            if numel > remaining_numel:
                packs.append([])
                remaining_numel = self.get_max_chunk_numel(self.program, self.tables.device)
            packs[-1] += self._chunks_by_item[item_index]
            remaining_numel -= numel
        return chunks + [PackedChunk(pack, self.tables.device) for pack in packs]

    def _get_chunks(self, item_indices: Sequence[int]) -> list[Chunk]:
        if len(item_indices) == len(self.items):
            return self._all_chunks
        if is_capturing():  # Packed chunks need index tensors, which cannot be allocated during capture.
            return list(itertools.chain.from_iterable(self._chunks_by_item[item_index] for item_index in item_indices))
        if item_indices != self._cached_subset[0]:
            self._cached_subset = item_indices, self._pack_chunks(item_indices)
        return self._cached_subset[1]

    def _run_elementwise(self, phase: Phase, item_indices: Sequence[int], tensors: StepTensors) -> None:
        evaluate = self._element_evaluators[phase]
        scalars = {node: self._get_export(node) for node in evaluate.inputs if node.level == Level.TENSOR}
        uniform_scalars = {node: column[0] for node, column in scalars.items() if _is_uniform(column)}
        predicates = None if phase.predicate is None or self.scalars.is_cpu else self._get_export(phase.predicate)

        def get_input(node: Value, chunk: Chunk) -> Tensor:
            if node in scalars:
                return uniform_scalars[node] if node in uniform_scalars else chunk.broadcast_scalars(scalars[node])
            if node.op == "index":
                return chunk.get_global_indices(self.tables.device)
            return chunk.read(node.detail, tensors).to(get_dtype(node.kind, is_per_tensor=False))

        for chunk in self._get_chunks(item_indices):
            results = evaluate([get_input(node, chunk) for node in evaluate.inputs])
            for total, result in zip(phase.totals, results[len(phase.stores) :], strict=True):
                chunk.store_partial_sums(result, self.program.totals[total], self.reductions.partials)
            for (field, _), result in zip(phase.stores, results, strict=False):
                if predicates is not None:
                    result = torch.where(chunk.broadcast_scalars(predicates), result, chunk.read(field, tensors))
                chunk.write(field, result, tensors)
