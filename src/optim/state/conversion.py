"""Converts one parameter's saved state to the storage that its options select.

Results stay in host memory until the load commits, so the device holds the fp32 moments of at most one parameter.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from ..algorithms import turboadam_storage
from ..algorithms.muon.update_rules import VARIANT_STATE_NAMES
from ..planning.param_info import ParamGroup, ParamInfo
from ..rule import STEP_COUNT, Quantization
from ..tracing.master_weights import HALF_ULP, MASTER_NAMES, MASTER_PARAM, REMAINDER_NAMES
from . import allocation
from .bitsandbytes_state import BlockwiseMoment
from .checkpoint_format import OPTIMIZER_KEY
from .transcoding import decode_moments, encode_moments

CODEC_SUFFIXES = ("_codes", "_scales", "_range", "_means")


def drop_merged_entries(saved_state: dict[str, Any], live_state: Mapping[str, Any]) -> None:
    """If a moment or the master weight appears in two forms, remove the form that came from `live_state`.

    With `full_state_dict`, `set_optimizer_state_dict` merges the saved entries into the optimizer's current ones.
    """
    if saved_state.keys() >= MASTER_NAMES:
        for key in MASTER_NAMES & live_state.keys():
            del saved_state[key]
    moment_names = [name for name in saved_state if f"{name}_codes" in saved_state]
    for name in moment_names:
        for key in {name, *(name + suffix for suffix in CODEC_SUFFIXES)} & live_state.keys():
            saved_state.pop(key, None)


def convert_master_weight(parameter: ParamInfo, saved_state: dict[str, Any]) -> dict[str, Any]:
    """Convert between a float32 copy and a remainder. The second needs the loaded parameter to give the first."""
    source_names = {"split": [MASTER_PARAM], "copy": REMAINDER_NAMES, None: ()}[parameter.master_format]
    if not source_names or not saved_state.keys() >= set(source_names):
        return saved_state
    layout = parameter.layout
    try:
        sources = [layout.get_local_shard(saved_state[name]).cpu() for name in source_names]
    except ValueError as error:
        raise ValueError(f"The master weight of parameter {parameter.name} does not fit: {error}.") from None
    # The formats round a tie differently. Moving it by one float32 ulp keeps the parameter's value.
    if parameter.master_format == "split":
        master = sources[0].float()
        remainder = (master.view(torch.int32) - master.bfloat16().float().view(torch.int32)).clamp(max=HALF_ULP - 1)
        results = dict(zip(REMAINDER_NAMES, ((remainder >> 8).byte(), remainder.byte()), strict=True))
    else:
        rounded = layout.get_local_shard(parameter.tensor.detach()).cpu().float()
        remainder = (sources[0].view(torch.int8).int() << 8 | sources[1]).clamp(min=1 - HALF_ULP)
        master = (rounded.view(torch.int32) + remainder).view(torch.float32)
        results = {MASTER_PARAM: torch.where(master.isnan(), rounded, master)}
    kept = {name: value for name, value in saved_state.items() if name not in source_names}
    return kept | {name: layout.wrap_local(result) for name, result in results.items()}


def add_variant_state(parameter: ParamInfo, saved_state: dict[str, Any], saved_group: ParamGroup) -> dict[str, Any]:
    """Start the state of NorMuon or of row selection from zero, if only the constructor has turned them on."""
    saved_variant = saved_group.get("algo"), saved_group.get("row_fraction", 1)
    missing_names = VARIANT_STATE_NAMES & parameter.state_specs.keys() - saved_state.keys()
    if not (saved_state and missing_names) or saved_variant == (
        parameter.group.get("algo"),
        parameter.group.get("row_fraction"),
    ):
        return saved_state
    specs = {name: parameter.state_specs[name] for name in missing_names}
    zeros = {
        name: torch.zeros(layout.local_shape, dtype=dtype, device="cpu") for name, (layout, dtype) in specs.items()
    }
    return saved_state | {name: specs[name].layout.wrap_local(zeros[name]) for name in missing_names}


def convert_state(parameter: ParamInfo, saved_state: dict[str, Any], saved_group: ParamGroup) -> dict[str, Any]:
    """Return the state in the format of `parameter`. That is `saved_state` itself if no conversion is needed."""
    if not saved_state:
        return saved_state
    if any(isinstance(value, BlockwiseMoment) for value in saved_state.values()):
        saved_state = {
            name: value.dequantize(parameter, name) if isinstance(value, BlockwiseMoment) else value
            for name, value in saved_state.items()
        }
    _check_costate(parameter, saved_state)
    saved_quantization = _get_saved_quantization(parameter, saved_state, saved_group)
    if saved_quantization == parameter.recipe.quantization:
        return saved_state

    source = dataclasses.replace(parameter, recipe=parameter.recipe._replace(quantization=saved_quantization))
    try:
        source.check_block_alignment()
    except ValueError as error:
        raise ValueError(
            f"Cannot decode the saved state of parameter {parameter.name}: {error}. Load it with the saved sharding."
        ) from None
    values = allocation.get_local_values(source, saved_state, strict=True)
    step_count = float(values[STEP_COUNT])
    decoded = decode_moments(source, values, step_count) if saved_quantization else {}
    obsolete_names = source.state_specs.keys() - parameter.state_specs.keys()
    converted = {name: value for name, value in saved_state.items() if name not in obsolete_names}
    results = dict(decoded)
    if parameter.recipe.quantization:
        moments = {name: value for name, value in values.items() if name not in source.saved_counter_names} | decoded
        results |= encode_moments(parameter, moments, step_count)
    for name in results.keys() & parameter.state_specs.keys():
        converted[name] = parameter.state_specs[name].layout.wrap_local(results[name].cpu())
    return converted


def _get_saved_quantization(
    parameter: ParamInfo, saved_state: Mapping[str, Any], saved_group: ParamGroup
) -> Quantization | None:
    """The state's keys take precedence, because users replace the saved groups to keep their new hyperparameters."""
    if saved_group.get(OPTIMIZER_KEY) == "TurboAdam" and any(str(name).endswith("_codes") for name in saved_state):
        return turboadam_storage.make_quantization(parameter.layout.shape, {**parameter.group, **saved_group})
    target = parameter.recipe.quantization
    is_unquantized = target and all(
        name in saved_state and name not in parameter.state_specs for name, _ in target.codecs
    )
    return None if is_unquantized else target


def _check_costate(parameter: ParamInfo, saved_state: Mapping[str, Any]) -> None:
    if STEP_COUNT in saved_state and ("sign_packed" in saved_state) != ("sign_packed" in parameter.state_specs):
        raise ValueError(
            f'Cannot convert the state of parameter {parameter.name} to or from m_codec="costate", which holds no '
            "momentum. Build the optimizer with the saved m_codec, compress_m and min_m_compress_elements."
        )
