"""Runs a parameter's codecs outside a step, to decode or encode the local shard of its moments."""

import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from ...kernels import ops
from ...kernels.backends.eager.batch import EagerBatch
from ...kernels.ops import Field
from ...kernels.program import Program, partition_graph
from ...kernels.runtime.multi_tensor_apply import MultiTensorApply, ReductionGroup
from ...kernels.runtime.transfers import upload
from ...kernels.runtime.work_items import DeviceTables, StepTensors
from ..planning.operands import make_work_item
from ..planning.param_info import ParamInfo
from ..rule import STEP_COUNT, Quantization, Step, TraceConfig

_TRACE_CONFIG = TraceConfig(
    param_dtype=torch.float32,
    grad_dtype=torch.float32,
    moment_dtype=torch.float32,
    master_format=None,
    stochastic_rounding=False,
    applies_weight_decay=False,
    clips_grad_norm=False,
    skips_nonfinite=False,
    is_replicated=False,
)
# Codecs adjust the momentum's decay where the gradient is zero. Here no step is taken, so nothing decays.
_HYPERPARAMETERS = {"beta1": 1.0, "beta2": 1.0}
_CONSTANTS = {"grad": 0.0}
_RANDOM_STREAM_INDEX = -1
"""No step uses these random bits, and they are the same on replicas whose parameter indices differ."""


def _make_step(quantization: Quantization) -> Step:
    step = Step(_TRACE_CONFIG, quantization, advances=False)
    step.grad = ops.constant("grad")
    return step


@functools.cache
def _trace_decoder(quantization: Quantization) -> Program:
    step = _make_step(quantization)
    stores = tuple((Field(name, torch.float32), step.load_moment(name)) for name in step.codecs)
    return partition_graph(stores=stores, blocking=quantization.blocking)


@functools.cache
def _trace_encoder(quantization: Quantization, moment_names: tuple[str, ...]) -> Program:
    step = _make_step(quantization)
    step.updated_moments.update({name: ops.load(Field(name, torch.float32)) for name in moment_names})
    for name, codec in step.codecs.items():
        codec.encode(step, name, step.updated_moments[name])
    return partition_graph(stores=tuple(step.stores.items()), blocking=quantization.blocking)


def decode_moments(parameter: ParamInfo, values: Mapping[str, Tensor], step_count: float) -> dict[str, Tensor]:
    """Dequantize the quantized moments among the local `values`, to fp32 on the parameter's device."""
    assert parameter.recipe.quantization is not None
    return _run_program(parameter, _trace_decoder(parameter.recipe.quantization), values, step_count)


def encode_moments(parameter: ParamInfo, moments: Mapping[str, Tensor], step_count: float) -> dict[str, Tensor]:
    """Quantize the local `moments`, and return the codecs' fields. The result does not depend on the sharding."""
    assert parameter.recipe.quantization is not None
    program = _trace_encoder(parameter.recipe.quantization, tuple(sorted(moments)))
    return _run_program(parameter, program, moments, step_count)


def _run_program(
    parameter: ParamInfo, program: Program, inputs: Mapping[str, Tensor], step_count: float
) -> dict[str, Tensor]:
    device, output_names = parameter.device, [field.name for field, _ in program.phases[-1].stores]
    tensors = {}
    for field in program.fields:
        spec = parameter.state_specs.get(field.name)
        shape = (spec.layout if spec else parameter.layout).local_shape
        tensors[field.name] = torch.empty(shape, dtype=field.dtype, device=device)
        if field.name not in output_names:
            tensors[field.name].copy_(inputs[field.name])

    hyperparameter_names = program.list_inputs("hyperparameter")
    hyperparameters = [float(_HYPERPARAMETERS.get(name) or parameter.group[name]) for name in hyperparameter_names]
    is_active = upload([1], torch.int64, device)
    tables = DeviceTables(
        hyperparameter_names=hyperparameter_names,
        hyperparameters=upload(hyperparameters, torch.float64, device).view(1, len(hyperparameter_names)),
        counter_names=[STEP_COUNT],
        counters=upload([step_count], torch.float64, device).view(1, 1),
        grad_pointers=is_active,
        active_flags=is_active,
        grad_norm_squared=torch.zeros((), dtype=torch.float64, device=device),
    )
    item = make_work_item(parameter, program, 0, tensors, _RANDOM_STREAM_INDEX, constants=_CONSTANTS)
    item = item._replace(group_index=0)
    # The program runs once for each tensor, so compiling it would cost more than it saves.
    MultiTensorApply([ReductionGroup.from_item(item)], tables, EagerBatch).run(StepTensors())
    return {name: tensors[name] for name in output_names}
