"""Measures one rank's part of a Muon step at world sizes up to 512, under torch's fake process group.

Compute and memory are measured on the rank with the most estimated FLOPs. Communication is counted, not timed: a local
copy replaces each all-to-all.

python benchmarks/scaling.py
"""

import collections
import gc
import itertools
from unittest import mock

import torch
from harness import measure, workloads
from harness.fake_process_group import use_fake_process_group
from harness.result_files import ResultWriter, Values, make_argument_parser
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

import shardstep
from shardstep.dist.collectives import MeshDimGroup
from shardstep.dist.matrix.owner_assignment import get_candidate_ranks
from shardstep.dist.sharding import ShardLayout
from shardstep.optim.executors.matrix.matrix_pipeline import plan_buckets

EXPERT_PARALLEL_SIZE = 8
_ATTENTION_SHAPES = [(4096, 2048), (512, 2048), (512, 2048), (2048, 4096)]
_EXPERT_SHAPES = [(128, 768, 2048), (128, 768, 2048), (128, 2048, 768)]
MODELS = {
    "8B dense": workloads.make_projection_shapes(4096, 14336, 1024) * 32,
    "30B, 128 experts": (_ATTENTION_SHAPES + _EXPERT_SHAPES) * 48,
}


def build_optimizer(shapes: workloads.Shapes, world_size: int) -> shardstep.Muon:
    dense_mesh = init_device_mesh(measure.DEVICE, (world_size,))
    expert_mesh_shape = max(world_size // EXPERT_PARALLEL_SIZE, 1), min(world_size, EXPERT_PARALLEL_SIZE)
    expert_mesh = init_device_mesh(measure.DEVICE, expert_mesh_shape)
    groups_by_ndim = {2: {"params": [], "use_muon": True}, 3: {"params": [], "matrices": {"stack": 1}}}
    for shape in shapes:
        mesh, placements = (dense_mesh, [Shard(0)]) if len(shape) == 2 else (expert_mesh, [Shard(1), Shard(0)])
        layout = ShardLayout.from_shape(shape, mesh, placements)
        data, grad = (
            layout.wrap_local(torch.randn(layout.local_shape, dtype=torch.bfloat16, device=measure.DEVICE))
            for _ in range(2)
        )
        groups_by_ndim[len(shape)]["params"].append(param := torch.nn.Parameter(data))
        param.grad = grad
    return shardstep.Muon([group for group in groups_by_ndim.values() if group["params"]], nesterov=True)


def estimate_flops_by_rank(optimizer: shardstep.Muon) -> collections.Counter[int]:
    parameters = optimizer._describe_parameters(optimizer.param_groups)
    sharded_matrices, buckets_by_ranks = plan_buckets(parameters)
    estimate_flops, flops_by_rank = parameters[0].matrix_transform.estimate_cost, collections.Counter[int]()
    for bucket in itertools.chain.from_iterable(buckets_by_ranks):
        for param_index, owners in zip(bucket.param_indices, bucket.owners, strict=True):
            sharded = sharded_matrices[param_index]
            for matrix_index, owner in zip(sharded.matrices.indices, owners, strict=True):
                flops_by_rank[sharded.get_rank(owner)] += estimate_flops(*sharded.matrices.get_shape(matrix_index))
    return flops_by_rank


def measure_busiest_rank(shapes: workloads.Shapes, world_size: int) -> Values:
    with use_fake_process_group(0, world_size):
        flops_by_rank = estimate_flops_by_rank(build_optimizer(shapes, world_size))
    [(busiest_rank, max_flops)] = flops_by_rank.most_common(1)
    values = {"load_imbalance": max_flops * world_size / flops_by_rank.total()}
    gc.collect()
    sent_nbytes: list[int] = []
    # Matrix products of zeros draw less power, and therefore run faster than those of real data.
    random_data = torch.randn(2**29, dtype=torch.bfloat16, device=measure.DEVICE)

    def copy_random_data(_: MeshDimGroup, output: Tensor, source: Tensor, *split_sizes: list[int]) -> None:
        sent_nbytes.append(source.nbytes)
        output = output.view(random_data.dtype)
        output.copy_(random_data[: len(output)])

    with (
        use_fake_process_group(busiest_rank, world_size),
        mock.patch.object(MeshDimGroup, "all_to_all", copy_random_data),
    ):
        optimizer = build_optimizer(shapes, world_size)
        optimizer.step()
        values |= {"all_to_all_count": len(sent_nbytes), "sent_gb": sum(sent_nbytes) / 1e9}
        get_candidate_ranks.cache_clear()
        optimizer._plan = None
        values["planning_s"] = measure.time_call(lambda: optimizer._make_plan("benchmark")) / 1e3
        values["compute_ms"] = measure.measure_median_ms(optimizer.step, target_seconds=0)
        values["temporary_gb"] = measure.measure_temporary_gb(optimizer.step)
    return values


def main() -> None:
    writer = ResultWriter(make_argument_parser(__doc__).parse_args().output_path)
    measure.require_gpu()
    for model, world_size in [("8B dense", 1), *itertools.product(MODELS, (8, 64, 512))]:
        values = measure_busiest_rank(MODELS[model], world_size)
        writer.add_row({"model": model, "world_size": world_size}, {"values": values})


if __name__ == "__main__":
    main()
