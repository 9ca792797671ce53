"""Chooses the executors for a set of parameters."""

from collections.abc import Sequence

from ..planning.param_info import ParamInfo
from .base import Bucket, DeviceContext, Executor
from .elementwise import ElementwiseExecutor
from .grad_norm import ParamGradNormExecutor
from .matrix.matrix_pipeline import MatrixPipeline


def make_executors(parameters: Sequence[ParamInfo], context: DeviceContext) -> tuple[list[Executor], list[Bucket]]:
    """Return the executors that update `parameters`, in the order in which they run, and the buckets in them."""
    clipped = [parameter for parameter in parameters if parameter.clips_own_grad_norm]
    matrices = [parameter for parameter in parameters if parameter.recipe.matrix_transform]
    elementwise = [p for p in parameters if not (p.recipe.matrix_transform or p.recipe.make_bucket)]
    grad_norms = [ParamGradNormExecutor(clipped, context)] if clipped else []
    pipelines: list[ElementwiseExecutor | MatrixPipeline] = [ElementwiseExecutor(elementwise, context)]
    pipelines += [MatrixPipeline(matrices, context)] if matrices else []
    own_buckets = [p.recipe.make_bucket(p, context) for p in parameters if p.recipe.make_bucket]
    buckets = [*(bucket for pipeline in pipelines for bucket in pipeline.buckets), *own_buckets]
    return [*grad_norms, *pipelines, *own_buckets], buckets
