"""The interface between the matrix pipeline and a function of full matrices, such as Newton-Schulz."""

from collections.abc import Hashable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ....kernels.backends.base import KernelBatch
from ....kernels.program import Program
from ...planning.param_info import ParamInfo


class MatrixBatch(Protocol):
    """A transform of fixed shapes, laid out at the start of a workspace. Offsets count elements."""

    @property
    def workspace_numel(self) -> int: ...

    @property
    def output_offsets(self) -> Sequence[tuple[int, int]]:
        """The offset and the row stride of each result."""

    @property
    def input_offsets(self) -> Sequence[int]:
        """The offset of each input, relative to its result."""

    def run(self, workspace: Tensor, /) -> None: ...


class MatrixTransform(Hashable, Protocol):
    """Only parameters with equal transforms share a bucket."""

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the batch and of its results."""

    @property
    def input_dtype(self) -> torch.dtype:
        """The dtype that the parameter's first rule stages. Its size equals that of `dtype`."""

    def estimate_cost(self, row_count: int, column_count: int) -> float:
        """Return the relative cost of one matrix, by which the owners are balanced."""

    def get_workspace_numel(self, row_count: int, column_count: int) -> int: ...

    def make_batch(self, shapes: Sequence[tuple[int, int]], backend: type[KernelBatch]) -> MatrixBatch: ...

    def trace_input_program(self, parameter: ParamInfo) -> Program:
        """Return the program that copies a staged matrix (field "source") into the batch (field "target")."""

    def compute_constants(self, parameter: ParamInfo, shape: tuple[int, int]) -> dict[str, float]:
        """Return the constants that the input program and the parameter's second rule read for one matrix."""
