"""CoState, the first moment of turboadam 0.1.0: a multiple of the gradient, plus the signs of a residual.

The residual starts at zero and stays zero, so the method stores no momentum. This module reproduces that version in
eager torch operations, on one unsharded tensor at a time.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...dist.consistency import Collective
from ...kernels import ops
from ...kernels.backends.eager.bit_packing import pack, unpack
from ...kernels.ops import Field, Value
from ...kernels.runtime.multi_tensor_apply import ReductionGroup
from ...kernels.runtime.strides import ceil_div
from ...kernels.runtime.work_items import StepTensors
from ..executors.base import DeviceContext, get_shard_groups
from ..executors.zero_all_gather import ZeroAllGather
from ..planning.param_info import ParamGroup, ParamInfo
from ..rule import STAGED, STEP_COUNT, Rule, Step
from ..tracing.grad_clipping import PARAM_GRAD_NORM_SQUARED
from .adamw import AdamWRule

_WORKSPACE_FIELD = Field(STAGED, torch.float32)


@dataclass(frozen=True)
class CopyGradToWorkspace(Rule):
    advances = False

    def __call__(self, step: Step) -> None:
        step.stores[_WORKSPACE_FIELD] = step.grad


@dataclass(frozen=True)
class AdamWWithWorkspaceMoment(AdamWRule):
    def update_first_moment(self, step: Step, g: Value, beta1: Value) -> Value:
        return ops.load(_WORKSPACE_FIELD)


RULES = (CopyGradToWorkspace(), AdamWWithWorkspaceMoment())


def get_state_shapes(numel: int, group: ParamGroup) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    blocks_shape = (ceil_div(numel, group["block_size"]),)
    return {
        "alpha": ((1,), torch.float32),
        "labels": (blocks_shape, torch.uint8),
        "block_norms": (blocks_shape, torch.float32),
        "scales": (blocks_shape, torch.float16),
        "sign_packed": ((ceil_div(numel, 8),), torch.uint8),
        **({"error": ((numel,), torch.float32)} if group["error_feedback"] else {}),
    }


def _reshape_to_blocks(vector: Tensor, block_size: int) -> Tensor:
    return functional.pad(vector, (0, -len(vector) % block_size)).view(-1, block_size)


def _divide_or_zero(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator > 0, numerator / denominator, 0)


def encode(m: Tensor, g: Tensor, block_size: int, null_pct: float, amp_pct: float) -> dict[str, Tensor]:
    alpha = _divide_or_zero((m * g).sum(dtype=torch.float64), (g * g).sum(dtype=torch.float64)).float()
    residual = m - alpha * g
    norms = _reshape_to_blocks(residual, block_size).norm(dim=1)
    ratios = _divide_or_zero(norms, _reshape_to_blocks(m, block_size).norm(dim=1))
    sorted_ratios, block_count = ratios.sort().values, len(ratios)
    null_threshold = sorted_ratios[max(0, int(null_pct * block_count) - 1)]
    amplitude_threshold = sorted_ratios[min(block_count - 1, int(amp_pct * block_count))]
    return {
        "alpha": alpha.view(1),
        "labels": torch.where(ratios >= amplitude_threshold, 2, ratios >= null_threshold).to(torch.uint8),
        "block_norms": norms,
        "scales": (norms / math.sqrt(block_size)).half(),
        # The first element of each byte is its most significant bit.
        "sign_packed": pack(_reshape_to_blocks(residual < 0, 8).flip(1).float(), 1),
    }


def decode(state: Mapping[str, Tensor], g: Tensor, block_size: int) -> Tensor:
    labels = state["labels"]
    amplitudes = torch.where(labels == 2, state["scales"], (labels == 1) * state["block_norms"] / math.sqrt(block_size))
    signs = 1 - 2 * unpack(state["sign_packed"], 1).view(-1, 8).flip(1).flatten()[: len(g)]
    return state["alpha"] * g + (_reshape_to_blocks(signs, block_size) * amplitudes[:, None]).flatten()[: len(g)]


class CoStateBucket:
    """Gathers the gradient, updates the encoded first moment, and passes the moment to AdamW in the workspace."""

    def __init__(self, parameter: ParamInfo, context: DeviceContext) -> None:
        self.parameters, self._parameter, self._context = [parameter], parameter, context
        items = (context.make_work_item(parameter, program) for program in parameter.programs)
        self._copy_grad, self._update = (context.make_apply([ReductionGroup.from_item(item)]) for item in items)
        self._all_gather = ZeroAllGather([parameter], context)
        self.workspace_nbytes = self._all_gather.workspace_nbytes
        self.collectives = [
            Collective(group, f"gather of {parameter.layout.shape}") for group in get_shard_groups(parameter)
        ]
        self.collectives += self._all_gather.collectives

    def run(self, tensors: StepTensors) -> None:
        layout = self._parameter.layout
        workspace = torch.zeros(layout.local_shape, dtype=torch.float32, device=self._context.tables.device)
        self._copy_grad.run(tensors._replace(workspace=workspace))
        m = self._update_encoding(self._context.states[self._parameter], layout.gather_full(workspace).flatten())
        self._update.run(tensors._replace(workspace=workspace.copy_(layout.get_local_shard(m.view(layout.shape)))))
        self._all_gather.run(tensors)

    def _update_encoding(self, state: dict[str, Any], g: Tensor) -> Tensor:
        group, tables = self._parameter.group, self._context.tables
        block_size = group["block_size"]
        beta1 = tables.hyperparameters[self._parameter.group_index, tables.hyperparameter_names.index("beta1")]
        m = decode(state, g, block_size).lerp(g + state.get("error", 0), (1 - beta1).float())
        new_state = encode(m, g, block_size, group["null_pct"], group["amp_pct"])
        if "error" in state:
            error_weight = torch.where(state[STEP_COUNT] == 0, 1, 1 - beta1).float()
            new_state["error"] = state["error"].lerp(m - decode(new_state, g, block_size), error_weight)
        is_active = tables.active_flags[self._context.slots[self._parameter]] != 0
        is_step_applied = tables.grad_norm_squared.isfinite() & is_active
        if self._parameter.clips_own_grad_norm:
            counters = tables.counters[tables.counter_names.index(PARAM_GRAD_NORM_SQUARED)]
            is_step_applied &= counters[self._context.slots[self._parameter]].isfinite()
        for name, value in new_state.items():
            state[name].copy_(torch.where(is_step_applied, value, state[name]))
        return m
