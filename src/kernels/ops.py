"""The operations that update rules are written in.

A rule is a Python function of `Value`s. Calling it traces an expression graph, which `program` partitions into phases
and which every backend can execute.

Values that are constant over a tensor, such as learning rates, bias corrections and sums, are computed once in float64.
All other values are float32, int32 or bool.
"""

from __future__ import annotations

import math
import weakref
from typing import Any, TypeAlias

import torch

from . import misuse
from .fields import Field as Field
from .fields import Kind as Kind
from .fields import Level as Level
from .fields import broadcast_levels


class Value(misuse.MisuseGuard):
    """A symbolic value: a node of the traced graph.

    It supports Python's arithmetic, comparison and bitwise operators, but has no truth value; use `where` instead of
    `if`. Equal expressions are the same object, so each is computed once.
    """

    __slots__ = ("__weakref__", "args", "detail", "kind", "level", "op")
    op: str
    args: tuple[Number, ...]
    detail: Any
    level: Level
    kind: Kind

    def rebuild(self, args: tuple[Number, ...], level: Level) -> Value:
        """Return the same operation on other arguments."""
        return _make_node(self.op, args, level, self.kind, self.detail)

    def __add__(self, other: Number) -> Value:
        return _apply("add", self, other)

    def __sub__(self, other: Number) -> Value:
        return _apply("sub", self, other)

    def __rsub__(self, other: Number) -> Value:
        return _apply("sub", other, self)

    def __mul__(self, other: Number) -> Value:
        return _apply("mul", self, other)

    def __truediv__(self, other: Number) -> Value:
        # One reciprocal per tensor, block or row is cheaper than one division per element.
        if not isinstance(other, Value) or broadcast_levels([self.level, other.level]) != other.level:
            return self * (1.0 / other)
        return _apply("div", self, other)

    def __rtruediv__(self, other: Number) -> Value:
        return _apply("div", other, self)

    def __neg__(self) -> Value:
        return self * -1

    def __pow__(self, exponent: Number) -> Value:
        return power(self, exponent)

    def __rpow__(self, base: float) -> Value:
        return power(base, self)

    def __invert__(self) -> Value:
        return equal(to_int(self), 0) if self.kind == Kind.BOOL else self ^ -1

    def __abs__(self) -> Value:
        return _apply("abs", self)

    def __and__(self, other: Number) -> Value:
        return _apply("and", self, other)

    def __or__(self, other: Number) -> Value:
        return _apply("or", self, other)

    def __xor__(self, other: Number) -> Value:
        return _apply("xor", self, other)

    def __lshift__(self, other: int) -> Value:
        return _apply("shift_left", self, other)

    def __rshift__(self, other: int) -> Value:
        return _apply("shift_right", self, other)

    def __lt__(self, other: Number) -> Value:
        return _apply("less", self, other, kind=Kind.BOOL)

    def __gt__(self, other: Number) -> Value:
        return _apply("less", other, self, kind=Kind.BOOL)

    def __le__(self, other: Number) -> Value:
        return (self < other) | equal(self, other)

    def __ge__(self, other: Number) -> Value:
        return (self > other) | equal(self, other)

    def __eq__(self, other: Number) -> Value:  # type: ignore[override]
        return equal(self, other)

    def __ne__(self, other: Number) -> Value:  # type: ignore[override]
        return ~equal(self, other)

    # As with a tensor, dicts and sets compare by identity, and `list.index` and `in` on a list do not work.
    __hash__ = object.__hash__
    __radd__ = __add__
    __rmul__ = __mul__


Number: TypeAlias = Value | float
_ARITHMETIC = ("add", "sub", "mul", "div", "abs", "sign", "maximum", "minimum")
_MAX_UNROLLED_EXPONENT = 64
_NODES: weakref.WeakValueDictionary[object, Value] = weakref.WeakValueDictionary()


def _make_node(op: str, args: tuple[Number, ...], level: Level, kind: Kind, detail: Any = None) -> Value:
    key = (op, tuple(id(arg) if isinstance(arg, Value) else repr(arg) for arg in args), level, detail)
    node = _NODES.get(key)
    if node is None:
        node = _NODES[key] = Value()
        node.op, node.args, node.level, node.kind, node.detail = op, args, level, kind, detail
    return node


def operand_kind(args: tuple[Number, ...]) -> Kind:
    """Return the kind to which an operation promotes `args`."""
    return max(arg.kind if isinstance(arg, Value) else Kind.INT if isinstance(arg, int) else Kind.FLOAT for arg in args)


def _apply(op: str, *args: Number, kind: Kind | None = None, detail: Any = None) -> Value:
    args = tuple(arg if isinstance(arg, Value) else misuse.to_number(op, arg) for arg in args)
    if not any(isinstance(arg, Value) for arg in args):
        raise TypeError(f"ops.{op} needs a traced value, not only the numbers {args}; use Python's math for numbers.")
    if op in _ARITHMETIC:  # The backends differ in boolean arithmetic and in integer division.
        promoted_kinds = (Kind.BOOL, Kind.INT) if op == "div" else (Kind.BOOL,)
        args = tuple(to_float(a) if isinstance(a, Value) and a.kind in promoted_kinds else a for a in args)
    level = broadcast_levels(arg.level for arg in args if isinstance(arg, Value))
    return _make_node(op, args, level, operand_kind(args) if kind is None else kind, detail)


# Inputs


def load(field: Field) -> Value:
    """Return the contents of `field`. Codes are integer-valued floats, and the padding after a row is 0."""
    is_float = field.dtype.is_floating_point or field.bits > 0
    return _make_node("load", (), field.level, Kind.FLOAT if is_float else Kind.INT, field)


def index() -> Value:
    """Return each element's row-major index in the global tensor, modulo 2**32."""
    return _make_node("index", (), Level.ELEMENT, Kind.INT)


def hyperparameter(name: str) -> Value:
    """Return the option `name` of the parameter's group. Its value may change between steps without a new plan."""
    return _make_node("hyperparameter", (), Level.TENSOR, Kind.FLOAT, name)


def counter(name: str) -> Value:
    """Return the per-parameter scalar `name` that persists between steps, such as the step count."""
    return _make_node("counter", (), Level.TENSOR, Kind.FLOAT, name)


def constant(name: str) -> Value:
    """Return the per-parameter scalar `name` that is fixed when the step is planned.

    Every rule has "numel", the global element count. A rule with row or column values also has "row_count" and
    "column_count", the global shape of the matrix.
    """
    return _make_node("constant", (), Level.TENSOR, Kind.FLOAT, name)


def is_active() -> Value:
    """Return whether the ranks agreed to update the parameter in this step."""
    return _make_node("is_active", (), Level.TENSOR, Kind.BOOL)


def grad_norm_squared() -> Value:
    """Return the squared global gradient norm, which is available with `max_grad_norm` or `skip_nonfinite`."""
    return _make_node("grad_norm_squared", (), Level.TENSOR, Kind.FLOAT)


# Reductions


def total(x: Value, *, only_if: Value | None = None) -> Value:
    """Return the sum of `x` over the global tensor, including the shards of other ranks.

    For a value with one entry for each row or column, it is the sum of these entries.

    The result is undefined for a parameter whose per-tensor condition `only_if` is false, so that the reduction can be
    skipped.
    """
    if not isinstance(x, Value) or x.level == Level.TENSOR:
        raise ValueError('ops.total needs a value that varies within the parameter; multiply a scalar by "numel".')
    return _make_node("total", (x,) if only_if is None else (x, only_if), Level.TENSOR, Kind.FLOAT)


def row_sum(x: Value) -> Value:
    """Return the sum of `x` over each row of the global matrix, including the shards of other ranks.

    The result has one entry for each row, and broadcasts along the row when it is combined with element-wise values.
    """
    return _make_vector_sum("row_sum", x, Level.ROW)


def column_sum(x: Value) -> Value:
    """Return the sum of `x` over each column of the global matrix, as `row_sum` does for the rows."""
    return _make_vector_sum("column_sum", x, Level.COLUMN)


def row_mean(x: Value) -> Value:
    """Return the mean of `x` over each row of the global matrix."""
    return row_sum(x) / constant("column_count")


def column_mean(x: Value) -> Value:
    """Return the mean of `x` over each column of the global matrix."""
    return column_sum(x) / constant("row_count")


def _make_vector_sum(name: str, x: Value, level: Level) -> Value:
    if not isinstance(x, Value) or x.level != Level.ELEMENT:
        raise ValueError(f"ops.{name} needs an element-wise value; use ops.total to sum a row or column value.")
    return _make_node("vector_sum", (x if x.kind == Kind.FLOAT else to_float(x),), level, Kind.FLOAT)


def statistic(column: int, x: Value) -> Value:
    """Return a sum that no rule reads: it adds the local elements of `x` to a column of `DeviceTables.statistics`."""
    return _make_node("total", (x,), Level.TENSOR, Kind.FLOAT, column)


def sum_over(level: Level, x: Value) -> Value:
    """Return the sum of `x` over each quantization block or part, as `level` selects."""
    return _make_node("sum_over", (x,), level, x.kind)


def max_over(level: Level, x: Value) -> Value:
    """Return the maximum of `x` over each quantization block or part, as `level` selects."""
    return _make_node("max_over", (x,), level, x.kind)


def min_over(level: Level, x: Value) -> Value:
    """Return the minimum of `x` over each quantization block or part, as `level` selects."""
    return _make_node("min_over", (x,), level, x.kind)


# Elementwise functions


def where(condition: Value, a: Number, b: Number) -> Value:
    """Return `a` where `condition` is true, and `b` elsewhere. Both are computed."""
    return _apply("where", condition, a, b)


def equal(a: Value, b: Number) -> Value:
    """Return whether `a` equals `b`."""
    return _apply("equal", a, b, kind=Kind.BOOL)


def maximum(a: Value, b: Number) -> Value:
    """Return the maximum of `a` and `b`. The result for a NaN depends on the backend."""
    return _apply("maximum", a, b)


def minimum(a: Value, b: Number) -> Value:
    """Return the minimum of `a` and `b`. The result for a NaN depends on the backend."""
    return _apply("minimum", a, b)


def clamp(x: Value, low: Number, high: Number) -> Value:
    """Return `x` clamped to the range from `low` to `high`. The result for a NaN depends on the backend."""
    if low is None or high is None:
        raise TypeError("ops.clamp needs both bounds, not None; use ops.maximum(x, low) or ops.minimum(x, high).")
    return minimum(maximum(x, low), high)


def is_finite(x: Value) -> Value:
    """Return whether `x` is neither infinite nor NaN."""
    return abs(x) < math.inf


def sqrt(x: Value) -> Value:
    """Return the square root of `x`."""
    return _apply("sqrt", x)


def rsqrt(x: Value) -> Value:
    """Return the reciprocal of the square root of `x`."""
    return _apply("rsqrt", x)


def exp2(x: Value) -> Value:
    """Return `2 ** x`."""
    return _apply("exp2", x)


def log2(x: Value) -> Value:
    """Return the base-2 logarithm of `x`."""
    return _apply("log2", x)


def exp(x: Value) -> Value:
    """Return `e ** x`."""
    return exp2(x * math.log2(math.e))


def log(x: Value) -> Value:
    """Return the natural logarithm of `x`."""
    return log2(x) * math.log(2)


def tanh(x: Value) -> Value:
    """Return the hyperbolic tangent of `x`."""
    return _apply("tanh", x)


def sign(x: Value) -> Value:
    """Return the sign of `x`: -1, 0 or 1. Unlike `torch.sign`, it propagates NaN, so that divergence is visible."""
    return _apply("sign", x)


def power(base: Number, exponent: Number) -> Value:
    """Return `base ** exponent`. As in torch, a negative base with a fractional exponent gives NaN."""
    if not isinstance(base, Value):
        assert isinstance(exponent, Value)
        return power(where(exponent < 0.0, float(base), float(base)), exponent)
    if isinstance(exponent, Value):
        return _compute_general_power(base, to_float(exponent))
    if exponent == int(exponent) and 0 < abs(exponent) <= _MAX_UNROLLED_EXPONENT:
        if exponent < 0:
            return 1.0 / power(base, -exponent)
        if exponent == 1:
            return base
        half_power = power(base, exponent // 2)
        return half_power * half_power * base if exponent % 2 else half_power * half_power
    return _compute_general_power(base, where(base < 0.0, float(exponent), float(exponent)))


def _compute_general_power(base: Value, exponent: Value) -> Value:
    magnitude = where(equal(exponent, 0.0), 1.0, power_of_positive(abs(to_float(base)), exponent))
    integer = to_int(exponent)
    signed = where(equal(integer & 1, 1), -magnitude, magnitude)
    return where(base < 0.0, where(equal(to_float(integer), exponent), signed, math.nan), magnitude)


def power_of_positive(base: Value, exponent: Number) -> Value:
    """Return `base ** exponent` for `base >= 0` and `exponent > 0`. It is cheaper than `power`."""
    return exp2(exponent * log2(base))


def nearest_integer(x: Value) -> Value:
    """Return the integer nearest to `x`, as a float. It requires `abs(x) < 2**22`."""
    return _apply("nearest_integer", x)


def round_to(x: Value, dtype: torch.dtype) -> Value:
    """Return `x` rounded to the nearest value of the 16-bit `dtype`, as a float32.

    `x` must be within the range of `dtype`, and must not be a per-tensor value.
    """
    return _apply("round_to", x, detail=dtype)


def to_int(x: Value) -> Value:
    """Return `x` converted to int32, truncated toward zero."""
    return _apply("to_int", x, kind=Kind.INT)


def to_float(x: Value) -> Value:
    """Return the integer or boolean `x` converted to a float."""
    return _apply("to_float", x, kind=Kind.FLOAT)


def bits_of(x: Value) -> Value:
    """Return the bits of the float32 `x`, reinterpreted as an int32."""
    return _apply("bits_of", x, kind=Kind.INT)


def from_bits(x: Value) -> Value:
    """Return the bits of the int32 `x`, reinterpreted as a float32."""
    return _apply("from_bits", x, kind=Kind.FLOAT)
