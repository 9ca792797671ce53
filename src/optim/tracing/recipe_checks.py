"""Names the mistakes in a user's recipe, and the combinations of row or column values that cannot be planned."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from ...kernels.program import Program
from ...kernels.vectors import lower_program
from ..rule import STAGED, Recipe, Rule, is_state

if TYPE_CHECKING:
    from ..planning.param_info import ParamInfo


def check_recipe(recipe: object) -> None:
    """Raise `ValueError` unless `recipe` has the right number of rule instances."""
    if not isinstance(recipe, Recipe):
        raise ValueError(f'_recipe returned {recipe!r}; return Recipe("name", (rule,))')
    if not isinstance(recipe.rules, Sequence):
        raise ValueError(f"Recipe.rules is {recipe.rules!r}, not a tuple; write Recipe({recipe.label!r}, (rule,))")
    for rule in recipe.rules:
        if not isinstance(rule, Rule):
            raise ValueError(f"Recipe.rules holds {rule!r}; pass an instance of a subclass of Rule")
        if not isinstance(rule, Hashable):
            raise ValueError(f"the rule {rule!r} is not hashable; declare its class with @dataclass(frozen=True)")
    if recipe.make_bucket:
        return
    if recipe.matrix_transform and not recipe.matrix_spec:
        raise ValueError("its recipe has a matrix_transform, and no matrix_spec that says what the matrices are")
    count = 1 if not (recipe.matrix_transform and recipe.matrix_spec) else 3 if recipe.matrix_spec.selection else 2
    if len(recipe.rules) != count:
        raise ValueError(
            f"its recipe has {len(recipe.rules)} rules, and needs {count}; an element-wise update is one rule, and "
            "a matrix_transform has one rule before it and one after it"
        )
    if (advancing_count := sum(rule.advances for rule in recipe.rules)) != 1:
        raise ValueError(
            f"{advancing_count} of its rules increment the step count; set advances = False in all but the first"
        )


def check_programs(parameter: ParamInfo, programs: Sequence[Program]) -> None:
    """Raise `ValueError` if the traced rules of `parameter` cannot run on it."""
    if parameter.recipe.matrix_transform:
        _check_transform_programs(parameter, programs)
    stored_names = {field.name for program in programs for phase in program.phases for field, _ in phase.stores}
    for name in (
        f.name for program in programs for f in program.fields if is_state(f.name) and f.name not in stored_names
    ):
        raise ValueError(
            f"a rule loads the moment {name!r}, which no rule stores; check its name, or store it back unchanged"
        )
    for program in (program for program in programs if program.vector_levels):
        if len(parameter.layout.shape) < 2:
            raise ValueError("row and column values need 2 dims; return another rule from _recipe for this shape")
        flattened_dims = parameter.vector_matrices.flattened_dims
        if any(parameter.layout.spec.mesh_dims_by_dim[dim] for dim in flattened_dims):
            raise ValueError(f"dims {flattened_dims} are flattened into its columns; shard an earlier dim")
        if program.blocking and (conflict := _find_quantization_conflict(parameter, program)):
            raise ValueError(
                f"quantized state cannot be combined with row or column values, such as row_fraction's, {conflict}; "
                "do not quantize its state (for Muon, momentum_bits=32)"
            )


def _check_transform_programs(parameter: ParamInfo, programs: Sequence[Program]) -> None:
    for program, position, method_name in (
        (programs[-2], "before", "store_matrix"),
        (programs[-1], "after", "load_matrix"),
    ):
        if _list_staged_accesses(program) != {method_name}:
            raise ValueError(
                f"the rule {position} the matrix transform must call step.{method_name}(), and not the other of "
                "store_matrix() and load_matrix()"
            )
    if parameter.recipe.quantization and not any(program.blocking for program in programs):
        names = [name for name, _ in parameter.recipe.quantization.codecs]
        raise ValueError(f"its options quantize the moments {names}, which no rule uses; rename the rule's moment")
    if len(parameter.matrix_spec.matrices.indices) > 1 and (programs[-1].blocking or programs[-1].phases[-1].counters):
        raise ValueError(
            "the rule after the matrix transform runs on each of its matrices, so it cannot assign step.counters or "
            "use quantized moments; do that in the rule before the transform"
        )


def _list_staged_accesses(program: Program) -> set[str]:
    stores = {"store_matrix" for phase in program.phases for field, _ in phase.stores if field.name == STAGED}
    loads = (node for phase in program.phases for node in phase.element_nodes if node.op == "load")
    return stores | {"load_matrix" for node in loads if node.detail.name == STAGED}


def _find_quantization_conflict(parameter: ParamInfo, program: Program) -> str | None:
    """A pass over quantized state covers the entire shard at once, whatever its matrices are."""
    matrices = parameter.vector_matrices
    if any(dim > matrices.row_dim for dim in matrices.stack_dims):
        return 'with conv_mode="batched"'
    if parameter.row_dim_count != matrices.row_dim + 1:
        return "if its last dim is at least block_size long and is not the only dim of its columns"
    if any(parameter.get_vector_layout(level).cross_split_count > 1 for level in program.vector_levels):
        return "if the declared matrices split these rows or columns"
    constants = {name for p in lower_program(program).programs.values() if p.blocking for name in p.constants}
    if constants & {"row_count", "column_count"} and len(set(map(matrices.get_shape, matrices.indices))) > 1:
        return "if they read the shapes of unequal matrices"
    return None
