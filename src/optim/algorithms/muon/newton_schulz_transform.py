"""Muon's matrix transform: normalization by the Frobenius norm, then the Newton-Schulz iteration."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ....kernels.backends.base import KernelBatch
from ....kernels.fields import Level
from ....kernels.newton_schulz.coefficients import PRESETS, NewtonSchulzConfig, estimate_flops
from ....kernels.newton_schulz.orthogonalize import NewtonSchulz, get_workspace_numel
from ....kernels.program import Program
from ...planning.param_info import ParamGroup, ParamInfo
from .update_rules import SCALES, SQUARED_NORM, get_unscaled_dtype, select_normuon_level, trace_normalization


@dataclass(frozen=True)
class NewtonSchulzTransform:
    """Implements `MatrixTransform`."""

    config: NewtonSchulzConfig

    @staticmethod
    def from_group(group: ParamGroup, dtype: torch.dtype) -> NewtonSchulzTransform:
        given = group["ns_coefficients"]
        if isinstance(given, str):
            rows = PRESETS[given]
        else:
            rows = tuple(tuple(map(float, row)) for row in (given if isinstance(given[0], Sequence) else [given]))
        if given != "fast":
            rows = tuple(rows[min(index, len(rows) - 1)] for index in range(group["ns_steps"]))
        always_restarts = group["ns_dtype"] in (torch.float32, torch.bfloat16)
        return NewtonSchulzTransform(NewtonSchulzConfig(rows, dtype, given == "fast", always_restarts))

    @property
    def dtype(self) -> torch.dtype:
        return self.config.dtype

    @property
    def input_dtype(self) -> torch.dtype:
        return get_unscaled_dtype(self.dtype)

    def estimate_cost(self, row_count: int, column_count: int) -> float:
        return estimate_flops(self.config, row_count, column_count)

    def get_workspace_numel(self, row_count: int, column_count: int) -> int:
        return get_workspace_numel(row_count, column_count)

    def make_batch(self, shapes: Sequence[tuple[int, int]], backend: type[KernelBatch]) -> NewtonSchulz:
        return NewtonSchulz(shapes, self.config, backend)

    def trace_input_program(self, parameter: ParamInfo) -> Program:
        return trace_normalization(self.dtype, SQUARED_NORM in parameter.counter_names, parameter.group["scale_eps"])

    def compute_constants(self, parameter: ParamInfo, shape: tuple[int, int]) -> dict[str, float]:
        group, spec = parameter.group, parameter.matrix_spec
        fan_out, fan_in = shape[::-1] if spec.is_transposed else shape
        matrix_count = len(spec.matrices.indices) if spec.is_batched_convolution else 1
        scale = SCALES[group["algo"]][group["adjust_lr_fn"]](fan_out, fan_in, matrix_count)
        # This restores the norm of a full update. A tall matrix loses less rank, so its update becomes larger.
        scale /= math.sqrt(group["row_fraction"])
        return {
            "scale": scale / math.sqrt(matrix_count if group["normalize_spatial"] else 1),
            "root_aspect": math.sqrt(fan_in / fan_out),
            "selected_count": spec.selection.count_slots(fan_out) if spec.selection else fan_out,
            "normalizes_rows": select_normuon_level(group["normuon_dim"], shape, spec.is_transposed) == Level.ROW,
        }
