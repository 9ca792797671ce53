"""Assigns matrix parameters to buckets, and overlaps one bucket's communication with another's transform."""

import collections
import itertools
from collections.abc import Sequence

from torch import Tensor

from ....dist.collectives import get_mesh_ranks
from ....dist.matrix.owner_assignment import MatrixBucket, ShardedMatrices, assign_owners
from ....kernels.runtime.streams import SideStream
from ....kernels.runtime.strides import round_up
from ....kernels.runtime.work_items import StepTensors
from ...planning.param_info import ParamInfo
from ..base import DeviceContext
from .matrix_bucket import MatrixTransformBucket
from .matrix_transform import MatrixTransform

BUCKET_NUMEL = 370_000_000
"""The workspace elements that one bucket may need on a rank. Two buckets run concurrently."""
_MIN_BUCKET_NUMEL = 170_000_000
"""Below this size, a second stream gains less than its extra launches cost."""
_WORKSPACE_ALIGNMENT = 512
_warmed_up_batches: set[object] = set()
"""The batches that have run on each device and stream, which a new plan need not run again."""


def plan_buckets(parameters: Sequence[ParamInfo]) -> tuple[list[ShardedMatrices], list[list[MatrixBucket]]]:
    """Return each parameter's matrices, and the buckets of each set of ranks.

    A set's buckets depend only on its own parameters, which all of its ranks have. Every rank lists the sets in the
    same order.
    """
    sharded_matrices, indices_by_ranks = [], collections.defaultdict[tuple[int, ...], list[int]](list)
    for index, parameter in enumerate(parameters):
        layout = parameter.layout
        ranks = () if layout.mesh is None else get_mesh_ranks(layout.mesh)
        bucket_key = parameter.matrix_transform, layout.mesh
        sharded_matrices.append(
            ShardedMatrices(layout.spec, parameter.matrix_spec.transformed_matrices, ranks or (0,), bucket_key)
        )
        indices_by_ranks[tuple(sorted(ranks))].append(index)
    buckets_by_ranks = []
    for _, indices in sorted(indices_by_ranks.items()):
        buckets = _make_buckets([sharded_matrices[index] for index in indices], parameters[indices[0]].matrix_transform)
        for bucket in buckets:
            bucket.param_indices = [indices[index] for index in bucket.param_indices]
        buckets_by_ranks.append(buckets)
    return sharded_matrices, buckets_by_ranks


def _make_buckets(sharded_matrices: Sequence[ShardedMatrices], transform: MatrixTransform) -> list[MatrixBucket]:
    counts = collections.Counter((item.matrices, len(item.ranks)) for item in sharded_matrices)
    mean_numel = sum(
        count * transform.get_workspace_numel(*matrices.get_shape(matrix)) / rank_count
        for (matrices, rank_count), count in counts.items()
        for matrix in matrices.indices
    )
    # A model that would fit in one bucket gets two, so that they can overlap.
    max_numel = min(BUCKET_NUMEL, max(_MIN_BUCKET_NUMEL, int(0.6 * mean_numel)))
    return assign_owners(sharded_matrices, transform.estimate_cost, transform.get_workspace_numel, max_numel)


def get_owner_ranks(parameters: Sequence[ParamInfo]) -> dict[ParamInfo, set[int]]:
    """Return the ranks that own the matrices of each distributed matrix parameter."""
    parameters = [p for p in parameters if p.recipe.matrix_transform and p.layout.mesh is not None]
    sharded_matrices, buckets_by_ranks = plan_buckets(parameters)
    return {
        parameters[index]: set(map(sharded_matrices[index].get_rank, coordinates))
        for bucket in itertools.chain.from_iterable(buckets_by_ranks)
        for index, coordinates in zip(bucket.param_indices, bucket.owners, strict=True)
    }


class MatrixPipeline:
    """Buckets alternate between two streams, each with its own workspace.

    One stream's communication and memory-bound passes overlap the other's matrix products, and each fills the
    multiprocessors that the other's last wave of tiles leaves idle.
    """

    def __init__(self, parameters: Sequence[ParamInfo], context: DeviceContext) -> None:
        sharded_matrices, buckets_by_ranks = plan_buckets(parameters)
        self.buckets: list[MatrixTransformBucket] = []
        self._schedule: list[tuple[int, bool]] = []
        """A bucket's index, and whether to gather it (True) or to transform and apply it (False)."""
        for buckets in buckets_by_ranks:
            indices = range(len(self.buckets), len(self.buckets) + len(buckets))
            self.buckets += [MatrixTransformBucket(bucket, sharded_matrices, parameters, context) for bucket in buckets]
            # Issue bucket i + 1's gather before bucket i's scatter, so that it overlaps the transform. Doing so
            # between two sets of ranks would make the order of one's collectives depend on the other.
            self._schedule.append((indices[0], True))
            for previous_index, index in itertools.pairwise(indices):
                self._schedule += [(index, True), (previous_index, False)]
            self._schedule.append((indices[-1], False))
        device = context.tables.device
        self._streams = [SideStream(device, index) for index in range(min(2, len(self.buckets)))]
        sizes = [max(b.workspace_nbytes for b in self.buckets[index::2]) for index in range(len(self._streams))]
        # A rank that holds no part of any matrix still needs a workspace to take empty views of.
        self._workspace_sizes = [round_up(max(size, 1), _WORKSPACE_ALIGNMENT) for size in sizes]
        self.workspace_nbytes = sum(self._workspace_sizes)
        self.collectives = [
            collective
            for index, is_gather in self._schedule
            for collective in self.buckets[index].list_collectives(is_gather)
        ]
        batch_keys = {(device, index % 2, bucket.batch_key) for index, bucket in enumerate(self.buckets)}
        if context.backend.name == "triton" and device.type == "cuda" and not batch_keys <= _warmed_up_batches:
            self._warm_up(context.allocate_workspace(self.workspace_nbytes))
            _warmed_up_batches.update(batch_keys)

    def _warm_up(self, workspace: Tensor) -> None:
        """Compile the kernels and let cuBLAS allocate its memory now, while a failure changes nothing."""
        for index, (stream, stream_workspace) in enumerate(zip(self._streams, self._split(workspace), strict=True)):
            stream.wait_for_current_stream()
            with stream.use_stream():
                for bucket in self.buckets[index::2]:
                    bucket.batch.run(stream_workspace)
            stream.make_current_stream_wait()

    def _split(self, workspace: Tensor) -> Sequence[Tensor]:
        return workspace[: self.workspace_nbytes].split_with_sizes(self._workspace_sizes)

    def run(self, tensors: StepTensors) -> None:
        stream_tensors = [tensors._replace(workspace=workspace) for workspace in self._split(tensors.workspace)]
        self._streams[0].wait_for_current_stream()
        for index, is_gather in self._schedule:
            bucket, tensors = self.buckets[index], stream_tensors[index % 2]
            with self._streams[index % 2].use_stream():
                if not is_gather:
                    bucket.transform_and_apply(tensors)
                    continue
                bucket.update_momentum(tensors)
                if index == 0:  # Streams that started together would both be memory-bound, then both compute-bound.
                    self._streams[-1].wait_for_current_stream()
                bucket.gather_to_owners(tensors)
        for stream in self._streams:
            stream.make_current_stream_wait()
