"""Muon (Jordan et al., 2024) and its variants for a complete model, with the arguments of timm's Muon."""

import functools
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ....dist.matrix.owner_assignment import get_candidate_ranks
from ....dist.matrix.vectors import list_vector_replica_dims
from ....dist.sharding import ShardLayout
from ....kernels.newton_schulz.coefficients import PRESETS
from ... import options
from ...optimizer import ShardedOptimizer
from ...options import CommonOptions, Option
from ...param_groups import Params, iterate_parameters
from ...planning.param_info import GetRecipe, ParamGroup, ParamInfo
from ...planning.step_plan import StepPlan
from ...quantization import make_8bit_quantization
from ...rule import MatrixSpec, Recipe, Rule
from ...state import checkpoint_format
from ..adamw import AdamWRule
from .matrix_spec import MATRICES_OPTION
from .newton_schulz_transform import NewtonSchulzTransform
from .roles import Role, infer_role_from_shape
from .routing import AMBIGUOUS_ROLE, Overrides, RoleCache, muon_groups, route_parameter, split_groups
from .update_rules import SCALES, AdaMuonUpdate, MuonUpdate, NorMuonUpdate
from .variants import ROW_FRACTION_OPTION, add_row_selection, check_variant, make_input_rules, make_update_rule

_MIN_QUANTIZED_NUMEL = 4096
_THIRD_PARTY_KEYS = {
    **dict.fromkeys(["algorithm", "use_adamw", "use_adam", "is_muon", "muon"], "use_muon or use_fallback"),
    **dict.fromkeys(["adamw_betas", "adam_betas", "beta1", "beta2", "muon_beta2"], "betas"),
    **dict.fromkeys(["adamw_eps", "adam_eps"], "eps"),
    **dict.fromkeys(["adamw_wd", "adamw_weight_decay", "wd"], "weight_decay"),
    **dict.fromkeys(["adamw_lr_ratio", "adam_lr"], "fallback_lr_scale"),
    **dict.fromkeys(["ns_iters", "backend_steps", "num_ns_steps"], "ns_steps"),
    **dict.fromkeys(["num_heads", "split_sizes", "split_qkv"], "matrices"),
    **dict.fromkeys(["fraction", "rank_fraction"], "row_fraction"),
    **dict.fromkeys(["mu", "ef_decay"], "momentum"),
    "adjust_lr": "adjust_lr_fn",
    "flatten": "conv_mode",
}


def _is_triple(value: Any) -> bool:
    return (
        isinstance(value, Sequence) and len(value) == 3 and all(options.is_real(x) and math.isfinite(x) for x in value)
    )


_COEFFICIENTS = Option(
    f"one of {', '.join(map(repr, PRESETS))}, a triple of numbers, or a list of triples",
    lambda value: (
        value in PRESETS
        if isinstance(value, str)
        else _is_triple(value) or (isinstance(value, Sequence) and bool(value) and all(map(_is_triple, value)))
    ),
)


class Muon(ShardedOptimizer):
    """Orthogonalized momentum for a model's hidden matrices, and AdamW (the fallback) for everything else.

    Muon is by Jordan et al. (2024), AdaMuon by Si, Zhang and Shen (2025), and NorMuon by Li et al. (2025). Row
    selection follows Dion2 and Dion3, by Amsel et al. The arguments extend those of timm's Muon.

    ::

        m = momentum * m + (1 - momentum) * g
        p = p * (1 - lr * weight_decay) - lr * scale * newton_schulz(m)

    A parameter group may also set `use_muon` or `use_fallback`, which override the routing, and `matrices`, which
    declares the matrices inside its parameters: `{"stack": 1}` for experts, `{"rows": [32, 8, 8]}` for fused Q, K and
    V, `{"rows": 12}` for heads, `{"rows": [1, 1]}` for alternating rows and `{"transposed": True}` for (in, out).

    Args:
        params: a module, its parameters, its named parameters, or parameter groups. Hidden linear maps, convolutions
            and stacks of experts take Muon.
        lr: the learning rate, as a number or a one-element tensor.
        weight_decay: the decoupled weight decay.
        momentum: the decay rate of Muon's momentum, in [0, 1).
        nesterov: use Nesterov momentum. It also makes the fallback NAdamW.
        ns_steps: the number of Newton-Schulz iterations.
        ns_coefficients: "original", "quintic", "polar_express", "polar_express_safer", a triple (a, b, c) or a list of
            triples, of which the last repeats up to `ns_steps`. "fast" is a shorter schedule of fixed length.
        eps: the smallest norm that the momentum is divided by, and the epsilon of AdaMuon and of the fallback.
        safety_factor: multiplies that norm.
        adjust_lr_fn: selects `scale`: "match_rms_adamw", "rms_to_rms", None for 1, and for Muon and NorMuon
            "original" and torch's "spectral_unclamped" (the same as "rms_to_rms"), or for AdaMuon alone "rsqrt_in".
        conv_mode: "flatten" makes one matrix of a convolution's weight, and "batched" one of each kernel position.
        normalize_spatial: with `conv_mode="batched"`, divide `scale` by the square root of the kernel's size.
        adamw_lr: timm's deprecated name for `fallback_lr`.
        fallback_lr_scale: the fallback's learning rate is `lr` times this, so that one scheduler drives both.
        betas: the fallback's decay rates. The second is also AdaMuon's and NorMuon's.
        algo: "muon", "adamuon" or "normuon".
        scale_eps: add `eps * sqrt(inputs / outputs)` to the norm, in place of the lower bound `eps`.
        fallback_lr: sets `fallback_lr_scale` to `fallback_lr / lr`.
        overrides: group options by name pattern, such as `{"lm_head.*": {"lr": 1e-4}}`. A later pattern wins.
        normuon_dim: what NorMuon normalizes: "rows", which are the outputs also of a transposed weight, or "longer",
            the rows or columns along each matrix's longer dimension, as nanochat does.
        row_fraction: in (0, 1]. Below 1, a step orthogonalizes and updates only this fraction of each matrix's rows:
            in each window of 64, those whose momentum has the greatest L1 norm. It excludes `nesterov` and AdaMuon.
        verbose: print `summary()` whenever the step is planned.
        ns_dtype: the dtype of the Newton-Schulz iteration. None is the Gram iteration, in float16 on a GPU and float32
            on a CPU. bfloat16 and float32 select the plain iteration.
        momentum_bits: 32, or 8 to quantize the momentum of matrices with at least 4096 elements whose rows hold a
            block.
        block_size: the elements of a row that share a quantization scale: a power of two from 8 to 4096.
        **common: the keywords of `ShardedOptimizer`.

    State:
        step: the step count, float64.
        use_muon: whether the parameter takes Muon, a bool.
        momentum_buffer: Muon's momentum, in `state_dtype`.
        momentum_buffer_codes: with `momentum_bits=8`, the quantized momentum, uint8.
        momentum_buffer_scales: its scale for each block, float32.
        exp_avg: the fallback's first moment, in `state_dtype`.
        exp_avg_sq: the second moment of the fallback or of AdaMuon, in `state_dtype` but never float16.
        row_exp_avg_sq: NorMuon's second moment of each row, float32.
        column_exp_avg_sq: the same of each column, float32, if NorMuon normalizes the stored columns.
        was_selected: with `row_fraction`, 1 for each row that the last step updated and 0 for the others, float32.
        master_param: with `master_weights`, the parameter in float32.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Embedding(100, 64), torch.nn.Linear(64, 64))
        >>> optimizer = shardstep.Muon(model, lr=1e-3, weight_decay=0.1)
        >>> model(torch.arange(8)).square().mean().backward()
        >>> optimizer.step()
        >>> [optimizer.state[parameter]["use_muon"] for parameter in model.parameters()]
        [False, True, False]
    """

    NAME = "Muon"
    CONSTRUCTOR_ONLY = ("adamw_lr", "fallback_lr", "overrides")
    # OneCycleLR and CyclicLR cycle `momentum` only if `defaults` has no `betas`.
    UNLISTED_DEFAULTS = ("betas",)
    OPTIONS = options.COMMON | {
        "momentum": options.DECAY_RATE,
        "nesterov": options.FLAG,
        "ns_steps": options.make_integer_option(1),
        "ns_coefficients": _COEFFICIENTS,
        "eps": options.NON_NEGATIVE,
        "safety_factor": options.POSITIVE,
        "adjust_lr_fn": options.make_choice_option(*(SCALES["muon"] | SCALES["adamuon"])),
        "conv_mode": options.make_choice_option("flatten", "batched"),
        "normalize_spatial": options.FLAG,
        "fallback_lr_scale": options.NON_NEGATIVE,
        "algo": options.make_choice_option(*SCALES),
        "normuon_dim": options.make_omittable(options.make_choice_option("rows", "longer"), "rows"),
        "row_fraction": options.make_omittable(ROW_FRACTION_OPTION, 1.0),
        "scale_eps": options.FLAG,
        "verbose": options.FLAG,
        "ns_dtype": options.make_choice_option(None, *options.FLOAT_DTYPES),
        "momentum_bits": options.make_choice_option(32, 8),
        "block_size": options.BLOCK_SIZE,
        "use_muon": options.make_optional(options.FLAG),
        "use_fallback": options.make_optional(options.FLAG),
        "matrices": MATRICES_OPTION,
    }

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        nesterov: bool = False,
        ns_steps: int = 5,
        ns_coefficients: str | Sequence[float] | Sequence[Sequence[float]] = "quintic",
        eps: float = 1e-7,
        safety_factor: float = 1.0,
        adjust_lr_fn: str | None = "match_rms_adamw",
        conv_mode: str = "flatten",
        normalize_spatial: bool = True,
        adamw_lr: float | None = None,
        fallback_lr_scale: float = 1.0,
        betas: tuple[float, float] = (0.9, 0.95),
        algo: str = "muon",
        scale_eps: bool = False,
        *,
        fallback_lr: float | None = None,
        overrides: Overrides | None = None,
        normuon_dim: str = "rows",
        row_fraction: float = 1.0,
        verbose: bool = False,
        ns_dtype: torch.dtype | str | None = None,
        momentum_bits: int = 32,
        block_size: int = 128,
        **common: Unpack[CommonOptions],
    ) -> None:
        if adamw_lr is not None:
            warnings.warn("adamw_lr is deprecated; use fallback_lr.", FutureWarning, stacklevel=2)
            fallback_lr = adamw_lr
        if fallback_lr is not None:
            if not (options.is_real(lr) and lr > 0 and options.is_real(fallback_lr) and fallback_lr_scale == 1):
                raise ValueError(
                    "fallback_lr must be a float, beside a positive float lr; or use fallback_lr_scale alone."
                )
            fallback_lr_scale = fallback_lr / float(lr)
        defaults = {**self._own_options(locals()), "use_muon": None, "use_fallback": None, "matrices": None}
        groups = muon_groups(params) if isinstance(params, nn.Module) else params
        if overrides := options.to_builtin(overrides):
            self._check_overrides(overrides)
            groups = split_groups(groups, overrides)
        self._role_cache = RoleCache()
        super().__init__(groups, defaults, common)
        if any(is_lazy(tensor) for tensor, _, _ in iterate_parameters(self.param_groups)):
            return  # A lazy module has no shapes before its first forward pass.
        roles = self._role_cache.get_roles(self.param_groups, params if isinstance(params, nn.Module) else None)
        for (tensor, name, index), role in zip(iterate_parameters(self.param_groups), roles, strict=True):
            group = self.param_groups[index]
            if role is None and all(group[key] is None for key in ("use_muon", "use_fallback", "matrices")):
                raise ValueError(f"Parameter {name} of shape {tuple(tensor.shape)}: {AMBIGUOUS_ROLE}.")

    def _check_overrides(self, overrides: Any) -> None:
        if not isinstance(overrides, dict) or not all(isinstance(value, dict) for value in overrides.values()):
            raise TypeError(
                f'overrides must map name patterns to options, as {{"*.bias": {{"lr": 0.1}}}}, not {overrides}.'
            )
        for pattern, override in overrides.items():
            self._check_group_keys(override, f"overrides[{pattern!r}]")
            for key in override.keys() - self.OPTIONS.keys():
                raise ValueError(f"overrides[{pattern!r}] has {key!r}, which is not one of {sorted(self.OPTIONS)}.")

    def _check_group_keys(self, group: ParamGroup, location: str) -> None:
        for key in group.keys() & _THIRD_PARTY_KEYS.keys():
            raise ValueError(f"{key!r} in {location} is another Muon's option; use {_THIRD_PARTY_KEYS[key]}.")
        if group.get("kind") in ("muon", "adamw", "adam"):
            raise ValueError(f"'kind' in {location} is another Muon's option; use use_muon or use_fallback.")
        super()._check_group_keys(group, location)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_role_cache": self._role_cache}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_role_cache": RoleCache()} | state)

    def _check_group(self, group: ParamGroup, location: str) -> None:
        super()._check_group(group, location)
        check_variant(group, location)
        if group["ns_coefficients"] == "fast" and (group["ns_steps"] != 5 or group["ns_dtype"] == torch.bfloat16):
            raise ValueError(
                f'ns_coefficients="fast" has its own length and needs fp16; leave ns_steps and ns_dtype{location}.'
            )

    def _list_recipe_getters(
        self, groups: Sequence[ParamGroup], states: Sequence[Mapping[str, Any]]
    ) -> Iterable[GetRecipe]:
        pairs = zip(self._role_cache.get_roles(groups), states, strict=True)
        return [functools.partial(self._make_recipe, role, state.get("use_muon")) for role, state in pairs]

    def _describe_parameters(self, *args: Any, **kwargs: Any) -> list[ParamInfo]:
        parameters = super()._describe_parameters(*args, **kwargs)
        for parameter in parameters:
            parameter.name = self._role_cache.names[parameter.param_index]
        return parameters

    def _recipe(self, layout: ShardLayout, group: ParamGroup, device: torch.device) -> Recipe:
        return self._make_recipe(infer_role_from_shape(layout.shape), None, layout, group, device)

    def _make_recipe(
        self,
        role: Role | None,
        saved_uses_muon: bool | None,
        layout: ShardLayout,
        group: ParamGroup,
        device: torch.device,
    ) -> Recipe:
        if (spec := route_parameter(layout.shape, group, role, saved_uses_muon)) is None:
            rule = AdamWRule(nesterov=group["nesterov"], lr_scale="fallback_lr_scale")
            label = "nadamw" if rule.nesterov else "adamw"
            return Recipe(label, (rule,), state_flags={"use_muon": False}, lr_scale=rule.lr_scale)

        matrices = spec.matrices
        if any(layout.spec.mesh_dims_by_dim[dim] for dim in matrices.flattened_dims):
            raise ValueError(
                f"dims {matrices.flattened_dims} are flattened into its columns and cannot be sharded; shard an "
                'earlier dim, or declare a stack with matrices={"stack": 1}'
            )
        # Most CPUs emulate 16-bit products, several times more slowly than they do fp32.
        ns_dtype = group["ns_dtype"] or (torch.float32 if device.type == "cpu" else torch.float16)
        spec, input_rule = add_row_selection(spec, group), self._make_input_rule(spec, group)
        input_rules = make_input_rules(input_rule, spec, group, ns_dtype, not layout.spec.sharded_mesh_dims)
        update = self._make_update_rule(spec, group)
        is_quantized = group["momentum_bits"] == 8 and math.prod(layout.shape) >= _MIN_QUANTIZED_NUMEL
        quantization = make_8bit_quantization("momentum_buffer", layout.shape, group) if is_quantized else None
        is_custom = input_rule is not None or update != make_update_rule(spec, group)
        label = (
            (type(self).__name__ if is_custom else group["algo"])
            + f", {len(matrices.indices)} matrices" * (len(matrices.indices) > 1)
            + f", {group['row_fraction']:g} of the rows" * bool(spec.selection)
            + ", 8 bits" * bool(quantization)
        )
        # Entirely local experts need no communication, unless a rule reads their step count, or ranks share vectors.
        is_local = not (layout.spec.replicated_mesh_dims or get_candidate_ranks(layout.spec, matrices).split_mesh_dims)
        if spec.selection or type(update) is NorMuonUpdate:
            is_local &= not list_vector_replica_dims(layout.spec, matrices)
        ignores_count = input_rule is None and (
            type(update) in (MuonUpdate, NorMuonUpdate) or update == AdaMuonUpdate(True)
        )
        return Recipe(
            label,
            (*input_rules, update),
            quantization,
            state_flags={"use_muon": True},
            has_independent_shards=is_local and len(matrices.indices) > 1 and ignores_count,
            matrix_spec=spec,
            matrix_transform=NewtonSchulzTransform.from_group(group, ns_dtype),
        )

    def _make_input_rule(self, spec: MatrixSpec, group: ParamGroup) -> Rule | None:
        """Return the rule that calls `step.store_matrix`, or None for Muon's momentum. A subclass may override it."""
        return None

    def _make_update_rule(self, spec: MatrixSpec, group: ParamGroup) -> Rule:
        """Return the rule that calls `step.load_matrix` and `step.descend`. A subclass may override it."""
        return make_update_rule(spec, group)

    def _make_plan(self, reason: str) -> StepPlan:
        plan = super()._make_plan(reason)
        if any(group["verbose"] for group in self.param_groups):
            print(self.summary())
        return plan

    def _translate_third_party_state(self, group: dict[str, Any], states: list[dict[str, Any]]) -> None:
        checkpoint_format.check_required_keys(group, ["ns_steps", "ns_coefficients"], "torch's and timm's Muon")
        if "conv_mode" not in group:  # torch's has no fallback, and its None is not timm's.
            group.update(use_muon=True, use_fallback=None, adjust_lr_fn=group["adjust_lr_fn"] or "original")
        if (adamw_lr := group.pop("adamw_lr", None)) is not None and "fallback_lr_scale" not in group:
            initial_lr = float(group.get("initial_lr", group["lr"]))
            group["fallback_lr_scale"] = adamw_lr / initial_lr if initial_lr else 1.0
        for state in filter(None, states):
            state.setdefault("step", 0)
