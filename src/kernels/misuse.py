"""Explains what to write in a rule in place of torch's functions, methods and operands."""

import numbers
from typing import Any, NoReturn

_SAME_NAMES = ["sqrt", "rsqrt", "exp", "exp2", "log", "log2", "tanh", "sign"]
_REPLACEMENTS = {
    **{name: f"ops.{name}(x)" for name in _SAME_NAMES},
    **dict.fromkeys(["sum", "mean", "norm", "vector_norm"], "ops.total, ops.row_sum or ops.column_sum"),
    **dict.fromkeys(["clamp", "clip"], "ops.clamp(x, low, high)"),
    **dict.fromkeys(["maximum", "clamp_min"], "ops.maximum(x, y)"),
    **dict.fromkeys(["minimum", "clamp_max"], "ops.minimum(x, y)"),
    **dict.fromkeys(["add", "sub", "mul", "div", "neg", "pow", "square", "reciprocal", "lerp"], "Python's operators"),
    "abs": "abs(x)",
    "where": "ops.where(condition, x, y)",
    "isfinite": "ops.is_finite(x)",
    "float": "ops.to_float(x)",
    "numel": 'ops.constant("numel")',
}


class MisuseGuard:
    """The base class of traced values, which raises where one is used as a tensor or as a number."""

    __slots__ = ()
    __array_ufunc__ = None  # NumPy's scalars then defer to the reflected operators.

    def __bool__(self) -> bool:
        raise TypeError("A traced value has no truth value; use ops.where.")

    def __float__(self) -> float:
        raise TypeError("A traced value is not a number; use the functions of shardstep.kernels.ops, such as ops.sqrt.")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_describe_tensor_function(f"A traced value has no attribute {name!r}", name))

    @classmethod
    def __torch_function__(cls, function: Any, *_: object, **__: object) -> NoReturn:
        name = function.__name__
        raise TypeError(_describe_tensor_function(f"torch's {name}() does not accept a traced value", name))


def _describe_tensor_function(problem: str, name: str) -> str:
    """Return the error message for using torch's function or method `name` on a traced value."""
    replacement = _REPLACEMENTS.get(name.removeprefix("linalg_").rstrip("_"), "Python's operators and these functions")
    return f"{problem}, because it is not a tensor. Rules use shardstep.kernels.ops: write {replacement}."


def to_number(op: str, operand: object) -> float:
    """Return an operand that is not traced as a built-in number, or raise `TypeError`."""
    if not isinstance(operand, numbers.Real):
        raise TypeError(
            f"An operand of {op!r} in a rule must be a traced value or a number, not {type(operand).__name__}. "
            "Read a value that changes between steps with step.hyperparameter()."
        )
    return int(operand) if isinstance(operand, numbers.Integral) else float(operand)
