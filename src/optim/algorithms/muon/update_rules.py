"""The element-wise parts of Muon and its variants: before the orthogonalization, and after it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ....kernels import ops
from ....kernels.newton_schulz.orthogonalize import FP16_SCALE
from ....kernels.ops import Field, Level, Value
from ....kernels.program import Program, partition_graph
from ...rule import Rule, Step, interpolate, make_slot_indices_field

SQUARED_NORM = "<squared norm>"
_MOMENTUM, _WAS_SELECTED = "momentum_buffer", "was_selected"
VARIANT_STATE_NAMES = frozenset([_WAS_SELECTED, "row_exp_avg_sq", "column_exp_avg_sq"])
"""The state of NorMuon and of row selection. It can start from zero at any step, so a run can change its variant."""
_NORMUON_EPS = 1e-8
_TINY = 1e-30
"""Prevents 0 / 0 for a zero gradient with eps = 0."""

SCALES: dict[str, dict[str | None, Callable[[int, int, int], float]]] = {
    # Functions of a matrix's numbers of outputs (rows) and inputs (columns),
    # and of the number of matrices in a batched convolution.
    "muon": {
        "match_rms_adamw": lambda rows, columns, _: 0.2 * math.sqrt(max(rows, columns)),
        "original": lambda rows, columns, _: math.sqrt(max(1, rows / columns)),
        "rms_to_rms": lambda rows, columns, _: math.sqrt(rows / columns),
        "spectral_unclamped": lambda rows, columns, _: math.sqrt(rows / columns),
        None: lambda *_: 1.0,
    },
    "adamuon": {
        "match_rms_adamw": lambda rows, columns, count: 0.2 * math.sqrt(rows * columns * count),
        "rms_to_rms": lambda rows, columns, _: math.sqrt(rows / columns),
        "rsqrt_in": lambda _, columns, __: 1 / math.sqrt(columns),
        None: lambda *_: 1.0,
    },
}
SCALES["normuon"] = SCALES["muon"]


def get_unscaled_dtype(ns_dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of a momentum before it is normalized. A small one would underflow float16."""
    return torch.float32 if ns_dtype == torch.float32 else torch.bfloat16


@dataclass(frozen=True)
class Momentum(Rule):
    nesterov: bool
    ns_dtype: torch.dtype
    computes_norm: bool
    """The local tensor is one full matrix, so this pass can compute its norm, and save reading it again."""

    def __call__(self, step: Step) -> None:
        beta, dtype = step.hyperparameter("momentum"), get_unscaled_dtype(self.ns_dtype)
        m = step.average(_MOMENTUM, step.grad, beta)
        x = step.store_matrix(interpolate(m, step.grad, beta) if self.nesterov else m)
        if self.computes_norm:
            x = x if dtype == torch.float32 else ops.round_to(x, dtype)
            step.counters[SQUARED_NORM] = ops.total(x * x)


def _sum_vectors(x: Value, level: Level) -> Value:
    return ops.row_sum(x) if level == Level.ROW else ops.column_sum(x)


def _load_selection(level: Level) -> Value:
    return ops.load(make_slot_indices_field(level)) > -1


@dataclass(frozen=True)
class AccumulateRows(Rule):
    """The momentum of row selection, after Dion2 and Dion3 (Amsel et al.).

    Only selected rows decay. They do so at the start of the next step, which saves writing them twice in one step.
    """

    fraction: float
    level: Level

    def __call__(self, step: Step) -> None:
        beta, was_selected = step.hyperparameter("momentum"), step.load_moment(_WAS_SELECTED, level=self.level) > 0.5
        # A row is selected once in 1 / fraction steps on average, so it forgets as fast as Muon's momentum.
        decay = ops.where(was_selected, ops.power_of_positive(beta, 1 / self.fraction), 1.0)
        m = step.store_moment(_MOMENTUM, decay * step.load_moment(_MOMENTUM) + (1.0 - beta) * step.grad)
        step.selection_scores = _sum_vectors(abs(m), self.level)


@dataclass(frozen=True)
class StageSelectedRows(Rule):
    level: Level
    advances = False

    def __call__(self, step: Step) -> None:
        step.store_moment(_WAS_SELECTED, ops.to_float(_load_selection(self.level)))
        step.store_matrix(step.load_moment(_MOMENTUM))


def trace_normalization(ns_dtype: torch.dtype, has_norm_counter: bool, scale_eps: bool) -> Program:
    """Return the program that copies a matrix into the batch, scaled to a Frobenius norm of at most `FP16_SCALE`."""
    eps = ops.hyperparameter("eps")
    x = ops.load(Field("source", get_unscaled_dtype(ns_dtype)))
    squared = ops.counter(SQUARED_NORM) if has_norm_counter else ops.total(x * x)
    norm = ops.hyperparameter("safety_factor") * ops.sqrt(squared)
    divisor = norm + eps * ops.constant("root_aspect") if scale_eps else ops.maximum(norm, eps)
    return partition_graph(stores=((Field("target", ns_dtype), x * (FP16_SCALE / ops.maximum(divisor, _TINY))),))


@dataclass(frozen=True)
class MuonUpdate(Rule):
    advances = False

    def __call__(self, step: Step) -> None:
        direction = self.compute_direction(step, step.load_matrix())
        step.descend(direction * (step.lr * ops.constant("scale")))

    def compute_direction(self, step: Step, orthogonal: Value) -> Value:
        return orthogonal


@dataclass(frozen=True)
class AdaMuonUpdate(MuonUpdate):
    """Si, Zhang and Shen, 2025, "AdaMuon: Adaptive Muon Optimizer", in timm's form."""

    has_unit_norm: bool

    def compute_direction(self, step: Step, orthogonal: Value) -> Value:
        beta2, eps = step.hyperparameter("beta2"), ops.maximum(step.hyperparameter("eps"), _TINY)
        v = step.average("exp_avg_sq", orthogonal * orthogonal, beta2, squared=True)
        if not self.has_unit_norm:
            return orthogonal / (ops.sqrt(v / step.compute_bias_correction(beta2)) + eps)
        scaled = orthogonal / (ops.sqrt(v) + eps)
        return scaled / (ops.sqrt(ops.total(scaled * scaled)) + eps)


@dataclass(frozen=True)
class NorMuonUpdate(Rule):
    """Li et al., 2025, "NorMuon: Making Muon more efficient and scalable"."""

    levels: tuple[Level, ...]
    """Whether to normalize the rows or the columns. With both, each matrix takes those of its longer dimension."""
    selected_level: Level | None
    advances = False

    def __call__(self, step: Step) -> None:
        orthogonal = step.load_matrix()
        factor, *other_factors = (self._compute_factor(step, orthogonal, level) for level in self.levels)
        if other_factors:
            factor = ops.where(ops.constant("normalizes_rows") > 0.5, factor, *other_factors)
        step.descend(orthogonal * factor)

    def _compute_factor(self, step: Step, orthogonal: Value, level: Level) -> Value:
        """Return what each row or column is multiplied by, including the learning rate."""
        name, squares = f"{level.name.lower()}_exp_avg_sq", _sum_vectors(orthogonal * orthogonal, level)
        length = "column_count" if level == Level.ROW else "row_count"
        mean = squares / ops.constant(length if self.selected_level in (None, level) else "selected_count")
        old_v = step.load_moment(name, level=level)
        v = interpolate(old_v, mean, step.hyperparameter("beta2"))
        step.store_moment(name, ops.where(_load_selection(level), v, old_v) if level == self.selected_level else v)
        factor = 1.0 / (ops.sqrt(v) + _NORMUON_EPS)
        # The sums give the Frobenius norms before and after the normalization, without another pass over the matrix.
        norm_ratio = ops.sqrt(ops.total(squares) / ops.maximum(ops.total(squares * factor * factor), _TINY))
        return factor * (norm_ratio * step.lr * ops.constant("scale"))


def select_normuon_level(normuon_dim: str, shape: tuple[int, int], is_transposed: bool) -> Level:
    """Return whether NorMuon normalizes the stored rows or the stored columns of a matrix of `shape`."""
    fan_out, fan_in = shape[::-1] if is_transposed else shape
    normalizes_outputs = normuon_dim == "rows" or fan_out >= fan_in
    return Level.ROW if normalizes_outputs != is_transposed else Level.COLUMN
