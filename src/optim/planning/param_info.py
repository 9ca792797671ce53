"""Describes one parameter for planning: its layout, its programs and the state that they need."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ...dist.matrix.splits import MatrixLayout
from ...dist.matrix.vectors import VectorLayout
from ...dist.sharding import (
    ShardLayout,
    get_contiguous_strides,
    get_local_grad,
    get_local_tensor,
)
from ...kernels.fields import VECTOR_LEVELS, Field, Level
from ...kernels.program import Program
from ...kernels.runtime.strides import ceil_div
from .._compat import is_zero_tensor
from ..options import FLOAT_DTYPES, parse_master_mode
from ..rule import STAGED, STEP_COUNT, MatrixSpec, Recipe, TraceConfig, is_state, make_slot_indices_field, trace
from ..tracing.grad_clipping import PARAM_GRAD_NORM_SQUARED
from ..tracing.master_weights import MasterFormat
from ..tracing.recipe_checks import check_programs, check_recipe

if TYPE_CHECKING:
    from ..executors.matrix.matrix_transform import MatrixTransform

ParamGroup = Mapping[str, Any]
GetRecipe = Callable[[ShardLayout, ParamGroup, torch.device], Recipe]


class StateSpec(NamedTuple):
    """The sharding and dtype of one state tensor."""

    layout: ShardLayout
    dtype: torch.dtype


class Modes(NamedTuple):
    """The constructor's flags that select how a step runs. They change no result, and checkpoints do not hold them."""

    offload_state: bool = False
    step_in_backward: bool = False
    track_update_stats: bool = False


def count_row_dims(shape: tuple[int, ...], block_size: int) -> int | None:
    """Return how many leading dimensions index rows, or None if a row is shorter than a quantization block."""
    if len(shape) >= 2 and shape[-1] >= block_size:
        return len(shape) - 1
    if len(shape) >= 3 and math.prod(shape[1:]) >= block_size:  # A convolution weight: a row is one output channel.
        return 1
    return None


@dataclass(eq=False)
class ParamInfo:
    """A parameter with its group, layout and recipe, and what is derived from them."""

    tensor: Tensor
    name: str
    param_index: int
    """The index among all of the optimizer's parameters."""
    group_index: int
    group: ParamGroup
    layout: ShardLayout
    recipe: Recipe
    modes: Modes

    @staticmethod
    def describe(
        tensor: Tensor,
        name: str,
        param_index: int,
        group_index: int,
        group: ParamGroup,
        get_recipe: GetRecipe,
        zero_mesh: DeviceMesh | None,
        modes: Modes,
        allows_meta: bool = False,
    ) -> ParamInfo:
        """Validate a parameter and its gradient, and return its description. Nothing is modified."""
        try:
            _check_tensor("it", tensor)
            if get_local_tensor(tensor).is_meta and not allows_meta:
                raise ValueError("it is on the meta device; call to_empty() and initialize the model first")
            if is_lazy(get_local_tensor(tensor)):
                raise ValueError(
                    "it is a zero tensor or a negated view, whose memory does not hold its values; clone it"
                )
            if tensor.grad is not None:
                _check_gradient(tensor, tensor.grad)
            if tensor.dtype == torch.float16 and parse_master_mode(group["master_weights"]) == "split":
                raise ValueError('master_weights="split" needs bfloat16, but it is float16; use "semi"')
            layout = ShardLayout.from_tensor(tensor, zero_mesh)
            recipe = get_recipe(layout, group, get_local_tensor(tensor).device)
            check_recipe(recipe)
            parameter = ParamInfo(tensor, name, param_index, group_index, group, layout, recipe, modes)
            parameter.check_block_alignment()
        except ValueError as error:
            raise ValueError(f"Parameter {name} of shape {tuple(tensor.shape)}: {error}.") from None
        return parameter

    @property
    def device(self) -> torch.device:
        return get_local_tensor(self.tensor).device

    @property
    def is_offloaded(self) -> bool:
        """Whether the tensors of `state_specs` are in pinned host memory."""
        return self.modes.offload_state and self.device.type == "cuda"

    @property
    def master_format(self) -> MasterFormat | None:
        mode = parse_master_mode(self.group["master_weights"])
        return None if mode == "none" or self.tensor.dtype == torch.float32 else "split" if mode == "split" else "copy"

    @property
    def clips_own_grad_norm(self) -> bool:
        return self.group["max_param_grad_norm"] is not None

    @property
    def matrix_spec(self) -> MatrixSpec:
        assert self.recipe.matrix_spec is not None
        return self.recipe.matrix_spec

    @property
    def matrix_transform(self) -> MatrixTransform:
        assert self.recipe.matrix_transform is not None
        return self.recipe.matrix_transform

    @functools.cached_property
    def vector_matrices(self) -> MatrixLayout:
        """The matrices that row and column values refer to."""
        return self.matrix_spec.matrices if self.recipe.matrix_spec else MatrixLayout.from_shape(self.layout.shape)

    def get_vector_layout(self, level: Level) -> VectorLayout:
        return VectorLayout(self.vector_matrices, level == Level.ROW)

    def is_after_transform(self, program: Program) -> bool:
        """Return whether `program` is the rule after the matrix transform, which runs on each matrix separately."""
        return self.recipe.matrix_transform is not None and program is self.programs[-1]

    @property
    def is_zero_replica(self) -> bool:
        """Whether, under ZeRO, this rank holds the full parameter and gradient and updates only its local shard."""
        return self.layout.mesh is not None and not isinstance(self.tensor, DTensor)

    def has_freed_storage(self, state: Mapping[str, Any]) -> bool:
        """Offloading libraries resize a tensor's storage to zero bytes, and keep its shape."""
        tensors = [
            get_local_tensor(value)
            for value in (self.tensor, *map(state.get, self.state_specs))
            if isinstance(value, Tensor)
        ]
        return any(
            tensor.numel() and not is_lazy(tensor) and not tensor.untyped_storage().nbytes() for tensor in tensors
        )

    @functools.cached_property
    def grad_format(self) -> tuple[torch.dtype, tuple[int, ...]]:
        """The dtype and strides of the local gradient, or the expected ones if there is none yet."""
        grad, local_tensor = self.tensor.grad, get_local_tensor(self.tensor)
        if grad is None:
            return getattr(self.tensor, "grad_dtype", None) or local_tensor.dtype, local_tensor.stride()
        if isinstance(grad, DTensor) and grad.placements != self.layout.placements:
            return grad.dtype, get_contiguous_strides(local_tensor.shape)
        return grad.dtype, get_local_grad(grad).stride()

    @functools.cached_property
    def programs(self) -> list[Program]:
        group, dtype = self.group, self.tensor.dtype
        master_mode = parse_master_mode(group["master_weights"])
        config = TraceConfig(
            param_dtype=dtype,
            grad_dtype=self.grad_format[0],
            moment_dtype=group["state_dtype"] or (torch.float32 if master_mode == "full" else dtype),
            master_format=self.master_format,
            stochastic_rounding=group["stochastic_rounding"],
            applies_weight_decay=group["decay_1d"] or self.tensor.ndim >= 2,
            clips_grad_norm=group["max_grad_norm"] is not None,
            skips_nonfinite=group["skip_nonfinite"],
            is_replicated=bool(self.layout.spec.replicated_mesh_dims),
            clips_param_grad_norm=self.clips_own_grad_norm,
            has_cautious_weight_decay=group["cautious_weight_decay"],
            tracks_update_stats=self.modes.track_update_stats,
        )
        programs = [
            trace(rule, config._replace(staged_field=self._make_staged_field(index)), self.recipe.quantization)
            for index, rule in enumerate(self.recipe.rules)
        ]
        try:
            check_programs(self, programs)
        except ValueError as error:
            raise ValueError(f"Parameter {self.name} of shape {self.layout.shape}: {error}.") from None
        return programs

    def _make_staged_field(self, rule_index: int) -> Field | None:
        if (transform := self.recipe.matrix_transform) is None:
            return None
        level, is_result = self.matrix_spec.selected_level, rule_index == len(self.recipe.rules) - 1
        indices = None if level is None else make_slot_indices_field(level)
        return Field(STAGED, transform.dtype if is_result else transform.input_dtype, indices=indices)

    @functools.cached_property
    def counter_names(self) -> list[str]:
        stored_names = (name for program in self.programs for name, _ in program.phases[-1].counters)
        return list(dict.fromkeys([STEP_COUNT, *stored_names, *[PARAM_GRAD_NORM_SQUARED] * self.clips_own_grad_norm]))

    @functools.cached_property
    def saved_counter_names(self) -> list[str]:
        """The counters that are saved in the state dict."""
        return [name for name in self.counter_names if is_state(name)]

    @functools.cached_property
    def state_specs(self) -> dict[str, StateSpec]:
        """The layout and dtype of each state tensor, except the counters."""
        specs = {}
        for program in self.programs:
            for field in program.fields:
                if not is_state(field.name):
                    continue
                layout = self.layout
                if field.level in VECTOR_LEVELS:
                    layout = self.get_vector_layout(field.level).make_shard_layout(layout)
                elif program.blocking and (field.bits or field.level < Level.ELEMENT):
                    block_count = ceil_div(math.prod(layout.shape[self.row_dim_count :]), program.blocking.block)
                    layout = layout.replace_shape(
                        (*layout.shape[: self.row_dim_count], block_count * program.blocking.count_items(field))
                    )
                specs[field.name] = StateSpec(layout, field.dtype)
        for name, (shape, dtype) in self.recipe.replicated_state.items():
            specs[name] = StateSpec(ShardLayout.from_shape(shape), dtype)
        return specs

    @functools.cached_property
    def row_dim_count(self) -> int:
        assert self.recipe.quantization is not None
        count = count_row_dims(self.layout.shape, self.recipe.quantization.blocking.block)
        assert count is not None
        return count

    def check_block_alignment(self) -> None:
        """Raise `ValueError` if a shard boundary would fall inside a quantization block."""
        if self.recipe.quantization is None:
            return
        spec, block_size = self.layout.spec, self.recipe.quantization.blocking.block
        if any(spec.mesh_dims_by_dim[self.row_dim_count + 1 :]):
            raise ValueError("quantized state cannot be sharded along a convolution kernel's dims; shard dim 0 or 1")
        shard_count = math.prod(spec.mesh_shape[mesh_dim] for mesh_dim in spec.mesh_dims_by_dim[self.row_dim_count])
        shard_width = math.prod(spec.shape[self.row_dim_count :]) // shard_count
        is_even = spec.shape[self.row_dim_count] % shard_count == 0
        if shard_count > 1 and not (is_even and shard_width % block_size == 0):
            has_valid_block_size = is_even and shard_width % 8 == 0
            hint = (
                f"use block_size={math.gcd(shard_width, block_size)}"
                if has_valid_block_size
                else "do not quantize its state"
            )
            raise ValueError(
                f"its {shard_count} column shards would split a quantization block of {block_size} elements; {hint}"
            )


def has_data_pointer(tensor: Tensor) -> bool:
    """Return whether a kernel can access the elements through a data pointer and strides."""
    return tensor.layout == torch.strided and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def is_lazy(tensor: Tensor) -> bool:
    """Autograd creates zero tensors that have no storage, and negated views that only set a flag."""
    return is_zero_tensor(tensor) or tensor.is_neg()


def _check_tensor(subject: str, tensor: Tensor) -> None:
    if tensor.layout != torch.strided:
        raise ValueError(f"{subject} is sparse; use dense tensors (for an embedding, sparse=False)")
    if tensor.dtype not in FLOAT_DTYPES:
        hint = "use torch.view_as_real" if tensor.is_complex() else "use float32, bfloat16 or float16"
        raise ValueError(f"{subject} is {tensor.dtype}; {hint}")
    local_tensor = get_local_tensor(tensor)
    if not has_data_pointer(local_tensor):
        raise ValueError(
            f"{subject} is a {type(local_tensor).__name__}, which has no data pointer; use plain tensors or DTensors"
        )


def _check_gradient(tensor: Tensor, grad: Tensor) -> None:
    _check_tensor("its gradient", get_local_grad(grad))
    if getattr(grad, "device_mesh", None) != getattr(tensor, "device_mesh", None):
        raise ValueError("it and its gradient are on different meshes; make both DTensors of one mesh, or neither")
    if grad.shape != tensor.shape or get_local_tensor(grad).device != get_local_tensor(tensor).device:
        raise ValueError(
            f"its gradient has shape {tuple(grad.shape)} on {grad.device}; clear it after moving the model"
        )
