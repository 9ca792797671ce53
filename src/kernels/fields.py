"""The granularities of traced values, and the buffers that a rule reads and writes."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NamedTuple

import torch


class Level(enum.IntEnum):
    """The granularity of a value. A row of a quantized tensor consists of blocks, and a block of one or more parts.

    `ROW` and `COLUMN` have one value for each row or column of a matrix.
    """

    TENSOR = 0
    BLOCK = 1
    PART = 2
    ELEMENT = 3
    ROW = 4
    COLUMN = 5


VECTOR_LEVELS = (Level.ROW, Level.COLUMN)


def broadcast_levels(levels: Iterable[Level]) -> Level:
    """Return the level of an operation's result. A vector and any other kind of array broadcast to the elements."""
    array_levels = set(levels) - {Level.TENSOR}
    level = max(array_levels, default=Level.TENSOR)
    return Level.ELEMENT if level in VECTOR_LEVELS and len(array_levels) > 1 else level


class Kind(enum.IntEnum):
    """The dtype category of a value. Arithmetic promotes to the greatest kind of its arguments."""

    BOOL = 0
    INT = 1
    FLOAT = 2


class Field(NamedTuple):
    """A buffer that a rule reads or writes, such as the parameter, its gradient or a state tensor."""

    name: str
    dtype: torch.dtype
    level: Level = Level.ELEMENT
    bits: int = 0
    """If not 0, the field holds unsigned codes of this many bits, in a little-endian bit stream of full blocks.

    A store rounds to the nearest code.
    """
    indices: Field | None = None
    """If given, the buffer holds only some rows or columns, and this int32 vector holds the index of each in it.

    Where the index is negative, a load returns 0 and a store does nothing.
    """
    is_sum: bool = False
    """A store adds to the buffer, whose stride is 0 in the summed dimensions. Only lowered programs have these."""
