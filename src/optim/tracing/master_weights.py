"""The storage of an fp32 master weight for a 16-bit parameter: a full copy, or the bits that bfloat16 lacks."""

from typing import Literal

import torch

from ...kernels import ops
from ...kernels.ops import Field, Value

MasterFormat = Literal["copy", "split"]
MASTER_PARAM = "master_param"
REMAINDER_NAMES = ("master_remainder_high", "master_remainder_low")
"""The bytes of a signed 16-bit remainder. They are two tensors, because neither NCCL nor Gloo can send int16."""
MASTER_NAMES = frozenset([MASTER_PARAM, *REMAINDER_NAMES])
HALF_ULP = 0x8000
"""Half of the distance between the float32 bit patterns of adjacent bfloat16 values."""

_COPY = Field(MASTER_PARAM, torch.float32)
_HIGH_BYTE, _LOW_BYTE = (Field(name, torch.uint8) for name in REMAINDER_NAMES)


def load_master_weight(param: Field, master_format: MasterFormat) -> Value:
    """Return the fp32 weight. If the parameter was modified after the last step, the result follows it."""
    rounded = ops.load(param)
    if master_format == "copy":
        master = ops.load(_COPY)
        return ops.where(ops.equal(ops.round_to(master, param.dtype), rounded), master, rounded)
    remainder = (((ops.load(_HIGH_BYTE) << 8) | ops.load(_LOW_BYTE)) ^ HALF_ULP) - HALF_ULP
    # A parameter that was set to 0 may have kept a negative remainder, which would borrow from the sign bit.
    remainder = ops.where(ops.equal(rounded, 0.0), ops.maximum(remainder, 0), remainder)
    return ops.from_bits(ops.bits_of(rounded) + remainder)


def store_master_weight(param: Field, master_format: MasterFormat, weight: Value) -> dict[Field, Value]:
    """Return the stores that keep every bit of `weight`, and round it to the nearest value of the parameter."""
    if master_format == "copy":
        return {_COPY: weight, param: weight}
    # Ties round away from zero. Rounding them to even would need one more value than the remainder has.
    bits = ops.bits_of(weight)
    rounded = ops.from_bits((bits + HALF_ULP) & -(2 * HALF_ULP))
    # A GPU's NaN has every mantissa bit set, and would carry into the sign bit.
    rounded = ops.where(ops.equal(weight, weight), rounded, weight)
    return {_HIGH_BYTE: (bits >> 8) & 0xFF, _LOW_BYTE: bits & 0xFF, param: rounded}
