"""What a rule is traced for: one parameter's dtypes and common options, and its matrices."""

from typing import NamedTuple

import torch

from ...dist.matrix.selection import CompactLayout
from ...dist.matrix.splits import MatrixLayout
from ...kernels.fields import Field, Level
from .master_weights import MasterFormat


class TraceConfig(NamedTuple):
    """The dtypes and the common options with which a rule is traced for one parameter."""

    param_dtype: torch.dtype
    grad_dtype: torch.dtype
    moment_dtype: torch.dtype
    master_format: MasterFormat | None
    stochastic_rounding: bool
    applies_weight_decay: bool
    clips_grad_norm: bool
    skips_nonfinite: bool
    is_replicated: bool
    """Other ranks hold the same elements, so the update runs only if the replicas agree that there is a gradient."""
    clips_param_grad_norm: bool = False
    has_cautious_weight_decay: bool = False
    tracks_update_stats: bool = False
    staged_field: Field | None = None
    """The input of the matrix transform for the rule before it, and its result for the rule after it."""


class MatrixSpec(NamedTuple):
    """The matrices inside a parameter that a matrix optimizer transforms."""

    matrices: MatrixLayout
    is_batched_convolution: bool = False
    is_transposed: bool = False
    """The matrices are stored as (in_features, out_features), the transpose of nn.Linear's layout."""
    selection: CompactLayout | None = None
    """If given, only selected rows are transformed. A rule that sets `Step.selection_scores` precedes the other two."""

    @property
    def transformed_matrices(self) -> MatrixLayout:
        return self.selection or self.matrices

    @property
    def selected_level(self) -> Level | None:
        """Whether stored rows or stored columns are selected, if any."""
        return None if self.selection is None else Level.ROW if self.selection.selects_rows else Level.COLUMN
