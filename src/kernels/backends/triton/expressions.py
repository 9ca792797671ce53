"""Formats traced operations as Triton source."""

from collections.abc import Sequence

import torch

from ...ops import Kind, Level, Value, operand_kind

_TEMPLATES = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "divide({}, {})",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "shift_left": "{} << {}",
    "shift_right": "{} >> {}",
    "less": "{} < {}",
    "equal": "{} == {}",
    "abs": "tl.abs({})",
    "maximum": "tl.maximum({}, {})",
    "minimum": "tl.minimum({}, {})",
    "where": "tl.where({}, {}, {})",
    "sqrt": "tl.sqrt({})",
    "rsqrt": "tl.rsqrt({})",
    "exp2": "tl.exp2({})",
    "log2": "compute_log2({})",
    "tanh": "compute_tanh({})",
    "sign": "compute_sign({})",
    "nearest_integer": "round_to_integer({})",
    "round_to": "upcast(downcast({}, {detail}))",
    "to_int": "{}.to(tl.int32)",
    "to_float": "{}.to({dtype})",
    "bits_of": "{}.to(tl.int32, bitcast=True)",
    "from_bits": "{}.to(tl.float32, bitcast=True)",
}


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).replace("torch.", "tl.")


def format_kind(kind: Kind, is_per_tensor: bool) -> str:
    if kind == Kind.FLOAT:
        return "tl.float64" if is_per_tensor else "tl.float32"
    return "tl.int32" if kind == Kind.INT else "tl.int1"


def format_expression(node: Value, names: dict[Value, str]) -> str:
    is_per_tensor = node.level == Level.TENSOR
    dtype = format_kind(operand_kind(node.args), is_per_tensor)
    args = [
        names[arg]
        if isinstance(arg, Value)
        else f"tl.full([1], {arg if dtype == 'tl.int32' else f'float({str(arg)!r})'}, {dtype})"
        for arg in node.args
    ]
    detail = node.detail and format_dtype(node.detail)
    return _TEMPLATES[node.op].format(*args, detail=detail, dtype=format_kind(node.kind, is_per_tensor))


def indent(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]
