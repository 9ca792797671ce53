"""Decides between a checkpoint's storage options and the optimizer's.

An option at its default value yields to the checkpoint's, so a default constructor resumes any checkpoint exactly.
"""

from typing import Any

from ..algorithms.turboadam_storage import M_CODEC_DEFAULTS, STORAGE_DEFAULTS, select_m_codec
from ..planning.param_info import ParamGroup
from .checkpoint_format import OPTIMIZER_KEY
from .third_party import drop_torch_adamw_options

_8BIT_OPTIONS = {"Lion": ("optim_bits", "block_size", "min_8bit_size"), "Muon": ("momentum_bits", "block_size")}
"""The 8-bit storage options by optimizer name, with the bit width first."""


def select_options(optimizer_name: str, saved: ParamGroup, group: ParamGroup, defaults: ParamGroup) -> dict[str, Any]:
    """Return the `saved` options that replace those of `group`."""
    selected, saved_name = dict(saved), saved.get(OPTIMIZER_KEY)
    if saved_name is None:  # A third-party optimizer's group has no storage options.
        return selected
    selected[OPTIMIZER_KEY] = optimizer_name
    overridden: list[str] = []
    if (saved_name, optimizer_name) == ("AdamW", "TurboAdam"):
        drop_torch_adamw_options(selected)
        overridden = [*STORAGE_DEFAULTS]
    elif (saved_name, optimizer_name) == ("TurboAdam", "AdamW"):
        selected.update(amsgrad=False, maximize=False)
        overridden = [*STORAGE_DEFAULTS]
    elif optimizer_name == "TurboAdam":
        overridden = _list_turboadam_overrides(saved, group, defaults)
    elif names := _8BIT_OPTIONS.get(optimizer_name):
        overridden = [*names] if group[names[0]] == 8 and saved.get(names[0]) != 8 else []
    if optimizer_name == "Muon" and (saved.get("algo"), group["algo"]) == ("muon", "normuon"):
        overridden.append("algo")
    return {name: value for name, value in selected.items() if name not in overridden}


def _list_turboadam_overrides(saved: ParamGroup, group: ParamGroup, defaults: ParamGroup) -> list[str]:
    names = [name for name, default in STORAGE_DEFAULTS.items() if group[name] not in (default, None)]
    # Each group's m_codec is resolved at construction, so only `defaults` shows an explicit "linear".
    has_explicit_codec = defaults["m_codec"] is not None or not M_CODEC_DEFAULTS.keys().isdisjoint(names)
    if has_explicit_codec and select_m_codec(group) != select_m_codec({**group, **saved}):
        names += M_CODEC_DEFAULTS
    return names
