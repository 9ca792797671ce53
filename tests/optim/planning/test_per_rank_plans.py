"""Each rank plans separately, under torch's fake process group, and their collectives must match."""

import collections
import contextlib
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torch.testing._internal.distributed.fake_pg import FakeStore

from shardstep import LuminaV, Muon
from shardstep.dist.collectives import MeshDimGroup
from shardstep.optim.executors.matrix import matrix_pipeline

MATRIX_SHAPES = st.sampled_from([(8, 8), (16, 16), (12, 20), (24, 8)])


@contextlib.contextmanager
def use_fake_process_group(rank, world_size):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    try:
        yield
    finally:
        dist.destroy_process_group()
        _clear_sharding_prop_cache()  # It would give the next rank's tensors this rank's meshes.


@st.composite
def draw_model(draw):
    """Draw a mesh shape and parameters: shape, mesh dims, placements, and a rank of its only submesh or None."""
    mesh_shape = draw(st.sampled_from([(2, 2), (2, 2), (3, 2), (2, 2, 2)]))
    parameters = []
    for _ in range(draw(st.integers(2, 7))):
        dims = sorted(draw(st.sets(st.sampled_from(range(len(mesh_shape))))))
        placements = [draw(st.sampled_from([Shard(0), Shard(1), Replicate()])) for _ in dims]
        member_rank = draw(st.none() | st.integers(0, math.prod(mesh_shape) - 1))
        parameters.append((draw(MATRIX_SHAPES), dims, placements, member_rank))
    return mesh_shape, parameters


def record_collectives(rank, mesh_shape, parameters, make_optimizer, monkeypatch):
    """Return the collectives that the rank issues in its second step: group ranks, operation and sizes."""
    coordinates = list(itertools.product(*map(range, mesh_shape)))
    collectives = []
    with use_fake_process_group(rank, math.prod(mesh_shape)):
        names = tuple("abc"[: len(mesh_shape)])
        mesh, params = init_device_mesh("cpu", mesh_shape, mesh_dim_names=names), [torch.nn.Parameter(torch.ones(3))]
        for shape, dims, placements, member_rank in parameters:
            other = coordinates[rank if member_rank is None else member_rank]
            if all(other[dim] == coordinates[rank][dim] for dim in range(len(mesh_shape)) if dim not in dims):
                tensor = torch.ones(shape)
                if dims:
                    submesh = mesh[tuple(names[dim] for dim in dims)]
                    tensor = distribute_tensor(tensor, submesh, placements, src_data_rank=None)
                params.append(torch.nn.Parameter(tensor))
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer = make_optimizer(params)

        def record(group, *description):
            collectives.append((tuple(dist.get_process_group_ranks(group.process_group)), *description))

        with monkeypatch.context() as patch:
            patch.setattr(
                MeshDimGroup,
                "all_reduce",
                lambda group, tensor, op=None: record(group, (op, tensor.shape, tensor.dtype)),
            )
            patch.setattr(
                MeshDimGroup, "all_to_all", lambda group, _, source, *sizes: record(group, source.dtype, *sizes)
            )
            optimizer.step()
            collectives.clear()
            optimizer.step()
        assert len(collectives) == len(optimizer._plan.list_collectives())
    return collections.deque(collectives)


@settings(max_examples=25)
@given(
    model=draw_model(),
    name=st.sampled_from(["muon", "adamuon", "luminav"]),
    bucket_numel=st.sampled_from([1500, 10**6]),
)
def test_collectives_match_without_deadlock_on_any_submeshes(model, name, bucket_numel):
    def make_optimizer(params):
        return LuminaV(params, buffer=1) if name == "luminav" else Muon(params, algo=name, ns_steps=1)

    mesh_shape, parameters = model
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(matrix_pipeline, "BUCKET_NUMEL", bucket_numel)
        queues = [
            record_collectives(r, mesh_shape, parameters, make_optimizer, monkeypatch)
            for r in range(math.prod(mesh_shape))
        ]
    while any(queues):
        groups = {queue[0][0] for queue in queues if queue}
        ready = [ranks for ranks in groups if all(queues[rank] and queues[rank][0][0] == ranks for rank in ranks)]
        assert ready, "deadlock"
        calls = [queues[rank].popleft() for rank in ready[0]]
        assert all(call[1] == calls[0][1] for call in calls)
        if len(calls[0]) > 2:
            received, sent = (torch.tensor([call[index] for call in calls]) for index in (2, 3))
            assert torch.equal(received, sent.T)
