"""Chooses the rules of the variant that `algo`, `normuon_dim` and `row_fraction` select."""

import torch

from ....dist.matrix.selection import CompactLayout
from ... import options
from ...planning.param_info import ParamGroup
from ...rule import MatrixSpec, Rule
from .update_rules import (
    SCALES,
    AccumulateRows,
    AdaMuonUpdate,
    Momentum,
    MuonUpdate,
    NorMuonUpdate,
    StageSelectedRows,
    select_normuon_level,
)

ROW_FRACTION_OPTION = options.Option("a number in (0, 1]", lambda value: options.is_real(value) and 0 < value <= 1)
"""It is static, because it decides the sizes of the messages."""


def check_variant(group: ParamGroup, location: str) -> None:
    """Raise `ValueError` if the options of `group` do not fit its `algo`."""
    algo, fraction = group["algo"], group["row_fraction"]
    options.check(group, {"adjust_lr_fn": options.make_choice_option(*SCALES[algo])}, f" with {algo=}{location}")
    if group["use_fallback"] or group["use_muon"] is False:
        return
    if group["normuon_dim"] != "rows" and algo != "normuon":
        raise ValueError(
            f'normuon_dim={group["normuon_dim"]!r} has no effect with {algo=}{location}; use algo="normuon".'
        )
    if fraction < 1 and algo == "adamuon":
        raise ValueError(f'row_fraction={fraction} is not defined for {algo=}{location}; use "muon" or "normuon".')
    if fraction < 1 and group["nesterov"]:
        raise ValueError(f"row_fraction={fraction} has no Nesterov term{location}; pass nesterov=False.")


def add_row_selection(spec: MatrixSpec, group: ParamGroup) -> MatrixSpec:
    """A matrix's rows are its outputs, so a transposed weight has its stored columns selected."""
    if group["row_fraction"] == 1:
        return spec
    if spec.is_transposed and spec.matrices.flattened_dims:
        raise ValueError(
            "row_fraction cannot select the outputs of a transposed convolution; give it row_fraction=1 with "
            'overrides, or use conv_mode="batched"'
        )
    selection = CompactLayout.from_matrices(spec.matrices, float(group["row_fraction"]), not spec.is_transposed)
    return spec._replace(selection=selection)


def make_input_rules(
    custom_rule: Rule | None, spec: MatrixSpec, group: ParamGroup, ns_dtype: torch.dtype, is_unsharded: bool
) -> tuple[Rule, ...]:
    """Return the rules before the orthogonalization."""
    if level := spec.selected_level:
        if custom_rule is not None:
            raise ValueError("row_fraction has its own momentum, which _make_input_rule replaces; use row_fraction=1")
        return AccumulateRows(float(group["row_fraction"]), level), StageSelectedRows(level)
    return (custom_rule or Momentum(group["nesterov"], ns_dtype, is_unsharded and len(spec.matrices.indices) == 1),)


def make_update_rule(spec: MatrixSpec, group: ParamGroup) -> Rule:
    """Return the rule after the orthogonalization."""
    if group["algo"] == "adamuon":
        return AdaMuonUpdate(has_unit_norm=group["adjust_lr_fn"] == "match_rms_adamw")
    if group["algo"] == "muon":
        return MuonUpdate()
    shapes = set(map(spec.matrices.get_shape, spec.matrices.indices))
    levels = {select_normuon_level(group["normuon_dim"], shape, spec.is_transposed) for shape in shapes}
    return NorMuonUpdate(tuple(sorted(levels)), spec.selected_level)
