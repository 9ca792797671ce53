"""Given equal gradients, every sharding layout gives the same parameters as one process."""

import contextlib
import functools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, zeros

from shardstep import AdamW, Muon, TurboAdam
from shardstep.dist.collectives import MeshDimGroup
from shardstep.kernels.backends import selection
from shardstep.optim.executors import base, elementwise
from shardstep.optim.executors.matrix import matrix_pipeline
from shardstep.optim.planning import step_plan
from tests.utils import layouts, runs
from tests.utils.optimizer_configs import ALL, BITWISE, DECLARATIONS, ONE_PER_OPTIMIZER, WITHOUT_ROW_SELECTION

# Row shards are uneven or empty. At 1 to 4 ranks, column shards are multiples of the block size.
SHAPES = [(5, 192), (5, 192), (22, 192), (3,), (6, 12, 4, 4), ()]
# Each new kernel takes seconds to compile, so a GPU runs one configuration of each optimizer.
NAMES = ONE_PER_OPTIMIZER if torch.cuda.is_available() else WITHOUT_ROW_SELECTION


@functools.cache
def run_unsharded(name, device, **options):
    return runs.run_optimizer(ALL[name], SHAPES, device, **options)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("layout", layouts.LAYOUTS)
def test_matches_one_process(name, layout, device):
    # Triton may fuse a multiplication and an addition in one variant of a kernel and not in another.
    is_bitwise = name in BITWISE and device == "cpu"
    options = {"dtype": torch.bfloat16} if is_bitwise else {"max_grad_norm": 20.0}
    torch.manual_seed(dist.get_rank())
    actual = layouts.run_optimizer(ALL[name], layout, SHAPES, device, **options)
    tolerance = 0 if is_bitwise else 0.02 if "block_size" in ALL[name].keywords else 2e-4
    runs.assert_updates_close(actual, run_unsharded(name, device, **options), tolerance)
    layouts.assert_equal_across_ranks(actual)


# Every rank traces each kernel again, which takes seconds.
@pytest.mark.parametrize(("name", "layout"), [("adamw", "zero"), ("adamw", "row-parallel"), ("lion-8", "row-parallel")])
def test_inductor_backend_matches_one_process_bitwise(name, layout, device):
    if device != "cpu":
        pytest.skip("needs CPU ranks")
    options = {"dtype": torch.bfloat16, "execution": "inductor"}
    actual = layouts.run_optimizer(ALL[name], layout, SHAPES, device, **options)
    runs.assert_equal(actual, run_unsharded(name, device, **options))


def test_shard_transposed_at_same_data_pointer_replans(device):
    mesh = layouts.get_mesh(device)
    weight, grad = (runs.make_random_tensor((4, 4), n, dist.get_rank()).to(device) for n in range(2))
    sharded, unsharded = (torch.nn.Parameter(w) for w in (DTensor.from_local(weight.clone(), mesh, [Shard(0)]), weight))
    sharded.grad, unsharded.grad = DTensor.from_local(grad, mesh, [Shard(0)]), grad
    for local, optimizer in (sharded._local_tensor, AdamW([sharded])), (unsharded, torch.optim.AdamW([unsharded])):
        optimizer.step()
        local.data = local.data.T
        optimizer.step()
    torch.testing.assert_close(sharded.to_local(), unsharded)


def test_planning_failure_on_one_rank_raises_on_all(device, monkeypatch):
    optimizer, params = layouts.build_optimizer(ALL["adamw"], "zero", SHAPES, device)
    with monkeypatch.context() as patch:
        if dist.get_rank() == 0:
            patch.setattr(step_plan, "make_executors", mock.Mock(side_effect=RuntimeError("could not compile")))
        with pytest.raises(RuntimeError, match="could not"):
            runs.train(optimizer, params, [0])
    runs.assert_updates_close(runs.train(optimizer, params), runs.run_optimizer(ALL["adamw"], SHAPES, device))


@pytest.mark.parametrize("layout", ["zero", "hsdp", "row-parallel"])
@pytest.mark.parametrize(
    "options",
    [{"ns_dtype": torch.bfloat16}, {"ns_dtype": torch.float16, "ns_coefficients": "fast", "conv_mode": "batched"}],
)
def test_16bit_muon_with_many_buckets_matches_one_process(layout, options, device, monkeypatch):
    shapes = [(22, 16), (16, 22), (40, 130), (6, 8, 3, 3), (9,)] * 3
    expected = runs.run_optimizer(Muon, shapes, device, **options)
    monkeypatch.setattr(matrix_pipeline, "BUCKET_NUMEL", 4000)
    monkeypatch.setattr(elementwise, "ALL_GATHER_BYTES", 40)
    actual = layouts.run_optimizer(Muon, layout, shapes, device, **options)
    runs.assert_updates_close(actual, expected, 0.03)
    layouts.assert_equal_across_ranks(actual)


@pytest.mark.parametrize("case", DECLARATIONS)
@pytest.mark.parametrize(
    ("name", "layout"), [("muon", "fsdp"), ("adamuon", "zero"), ("adamuon", "row-parallel"), ("adamuon", "hsdp")]
)
def test_declared_matrices_split_by_shards_match_one_process(case, name, layout, device):
    shape, declaration, _ = DECLARATIONS[case]

    def make_optimizer(params, **options):
        return ALL[name]([{"params": params, "matrices": declaration}], **options)

    runs.assert_updates_close(
        layouts.run_optimizer(make_optimizer, layout, [shape], device),
        runs.run_optimizer(make_optimizer, [shape], device),
    )


@pytest.mark.parametrize("name", ["muon", "adamuon"])
def test_unsplit_experts_need_no_communication(name, device, monkeypatch):
    params = layouts.make_params("fsdp", [(4, 32, 16)], device)
    optimizer = ALL[name]([{"params": params, "matrices": {"stack": 1}}])
    runs.train(optimizer, params, [0])  # The first step compares the ranks' plans.
    before = runs.clone_tensors(params)
    for method in ("all_reduce", "all_to_all", "all_gather"):
        monkeypatch.setattr(MeshDimGroup, method, lambda *_: pytest.fail("a collective ran"))
    runs.train(optimizer, params)
    assert not torch.equal(runs.get_full_tensor(params[0]), before[0])


@pytest.mark.parametrize("name", ["adamuon", "luminav"])
def test_grad_norm_spans_several_meshes(name, device):
    shapes = [(4, 32, 16), (22, 16), (9, 16), (7,)]

    def make_optimizer(params):
        return ALL[name]([{"params": params[:1], "matrices": {"stack": 1}}, {"params": params[1:]}], max_grad_norm=5.0)

    full_params, mesh = runs.make_params(shapes, device), layouts.get_mesh(device, 2)
    params = [
        layouts.distribute_param(full_params[0], mesh, [Shard(1), Shard(0)]),
        layouts.distribute_param(full_params[1], layouts.get_mesh(device), [Shard(0)]),
        layouts.distribute_param(full_params[2], mesh["inner"], [Replicate()]),
        full_params[3],
    ]
    optimizer = make_optimizer(params)
    runs.assert_updates_close(runs.train(optimizer, params), runs.run_optimizer(make_optimizer, shapes, device))
    norm = torch.cat([runs.make_grad(p, n, 2).flatten() for n, p in enumerate(params)]).norm()
    assert optimizer.grad_norm.item() == pytest.approx(norm.item(), rel=1e-6)
    layouts.assert_equal_across_ranks([optimizer.grad_norm])


def test_nan_in_local_tensor_gradient_skips_on_all_ranks(device):
    params = [*layouts.make_params("fsdp", [(12, 4)], device), *runs.make_params([(3,)], device)]
    optimizer = AdamW(params, skip_nonfinite=True)
    runs.set_gradients(params, 0)
    params[1].grad[0] = 1 if dist.get_rank() else math.nan
    optimizer.step()
    assert optimizer.skipped_steps == 1


def test_partial_gradient_is_reduced_before_update(device):
    (param,) = layouts.make_params("replicated", [(12,)], device)
    optimizer = AdamW([param], eps=1.0)
    for step in range(3):
        if step == 1 and dist.get_rank() == 0:  # Only this rank replans.
            optimizer.state[param]["exp_avg"] = optimizer.state[param]["exp_avg"].clone()
        partial_grad = runs.make_grad(param, 0, step).to(device) / dist.get_world_size()
        param.grad = DTensor.from_local(partial_grad, param.device_mesh, [Partial()])
        optimizer.step()
    runs.assert_updates_close([param], runs.run_optimizer(AdamW, [(12,)], device, eps=1.0), 1e-3)

    if dist.get_rank() == 0:  # A rank without the gradient receives the others' sum.
        param.grad = None
        optimizer.state[param]["exp_avg"] = optimizer.state[param]["exp_avg"].clone()
    optimizer.step()
    assert optimizer.state[param]["step"] == (4 if dist.get_world_size() > 1 else 3)
    layouts.assert_equal_across_ranks([param])


def set_partial_grad(param):
    param.grad = DTensor.from_local(torch.ones_like(param.to_local()), param.device_mesh, [Partial()])


def get_first_moment(optimizer, param):
    return optimizer.state[param]["exp_avg"].to_local()[0].item()


@pytest.mark.parametrize("steps_without_grad", [0, 2])
def test_partial_gradient_never_seen_on_one_rank_raises(steps_without_grad, device):
    if dist.get_world_size() == 1:
        pytest.skip("needs a second rank")
    (param,) = layouts.make_params("replicated", [(12,)], device)
    optimizer = AdamW([("norm", param)])
    for _ in range(steps_without_grad):
        optimizer.step()
    if dist.get_rank():
        set_partial_grad(param)
        with pytest.raises(
            ValueError, match=("end the run" if steps_without_grad else "Nothing was changed") + ".*: norm"
        ):
            optimizer.step()
    else:  # After the first step, a rank without a new placement does not wait for the consistency check.
        with contextlib.nullcontext() if steps_without_grad else pytest.raises(ValueError, match="This rank has: none"):
            optimizer.step()
    assert optimizer.state[param]["step"] == 0
    if not steps_without_grad:
        set_partial_grad(param)
        optimizer.step()
        assert get_first_moment(optimizer, param) == pytest.approx(0.1 * dist.get_world_size())


def test_late_partial_placement_persists_after_add_param_group(device):
    param, added = layouts.make_params("replicated", [(12,)] * 2, device)
    optimizer = AdamW([*runs.make_params([(3,)] * dist.get_rank(), device), param])  # Plain tensors may differ by rank.
    optimizer.step()
    set_partial_grad(param)
    optimizer.step()
    optimizer.add_param_group({"params": [added]})
    if dist.get_rank() == 0:
        param.grad = None
    optimizer.step()
    world_size = dist.get_world_size()
    assert get_first_moment(optimizer, param) == pytest.approx(0.19 * world_size - 0.1 if world_size > 1 else 0.1)


def test_entire_submesh_can_lack_partial_gradient(device):
    if dist.get_world_size() != 4:
        pytest.skip("needs 4 ranks")
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("data", "tensor"))
    dense, expert = (torch.nn.Parameter(zeros(12, device_mesh=param_mesh)) for param_mesh in (mesh, mesh["tensor"]))
    optimizer, is_used = AdamW([dense, expert]), mesh.get_local_rank("data") == 0
    if is_used:
        set_partial_grad(expert)
    optimizer.step()
    assert get_first_moment(optimizer, expert) == pytest.approx(0.2 * is_used)


@pytest.mark.parametrize("name", ["luminav", "adamuon", "costate"])
@pytest.mark.parametrize("layout", ["fsdp", "zero"])
def test_missing_gradients_match_one_process(name, layout, device):
    def train(optimizer, params):
        for step, missing_indices in enumerate([[], [1], [1], []]):
            runs.set_gradients(params, step, missing_indices)
            optimizer.step()
        return params

    shapes, unsharded = [(12, 32)] * 3, runs.make_params([(12, 32)] * 3, device)
    optimizer, params = layouts.build_optimizer(ALL[name], layout, shapes, device, max_grad_norm=9.0)
    runs.assert_updates_close(train(optimizer, params), train(ALL[name](unsharded, max_grad_norm=9.0), unsharded), 1e-3)
    assert [optimizer.state[p]["step"] for p in params] == [4, 2, 4]

    # If only one rank lacks a gradient, its rows are unchanged and no rank blocks.
    before = runs.clone_tensors(params)[1]
    runs.set_gradients(params, 9, missing_indices=[1] * (dist.get_rank() == 0))
    optimizer.step()
    rows, after = math.ceil(12 / dist.get_world_size()), runs.get_full_tensor(params[1])
    assert torch.equal(after[:rows], before[:rows])
    assert (after[rows:] != before[rows:]).all()
    assert after.isfinite().all()


@pytest.mark.parametrize("layout", ["fsdp", "hsdp"])
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_nan_on_one_rank_skips_on_all_ranks(name, layout, device):
    optimizer, params = layouts.build_optimizer(ALL[name], layout, SHAPES, device, torch.bfloat16, skip_nonfinite=True)
    runs.train(optimizer, params, [0, 1])
    before = runs.clone_tensors([*params, *runs.get_state_tensors(optimizer)])
    if dist.get_rank() == dist.get_world_size() - 1:
        params[2].grad.to_local()[0, 0] = math.nan
    optimizer.step()
    runs.assert_equal([*params, *runs.get_state_tensors(optimizer)], before)
    assert optimizer.skipped_steps == 1


@pytest.mark.parametrize("layout", ["zero", "hsdp"])
def test_replicas_stay_bitwise_equal_with_stochastic_rounding(layout, device):
    torch.manual_seed(dist.get_rank())
    params = layouts.run_optimizer(ALL["adamw"], layout, [(16, 24), (7,)], device, torch.bfloat16, steps=100)
    layouts.assert_equal_across_ranks(params)


def test_quantized_state_is_sharded_evenly(device):
    world_size = dist.get_world_size()
    for layout in ("fsdp", "zero"):
        optimizer, params = layouts.build_optimizer(TurboAdam, layout, [(48, 128)], device)
        runs.train(optimizer, params, [0])
        local = [t.to_local() for t in runs.get_state_tensors(optimizer) if t.ndim]
        assert sum(8 * t.nbytes for t in local) == 8.5 * 48 * 128 / world_size


def test_errors_raise_on_all_ranks_before_any_change(device):
    if dist.get_world_size() == 1:
        pytest.skip("needs several ranks")
    optimizer, params = layouts.build_optimizer(TurboAdam, "columns", [(64, 192 * dist.get_world_size())], device)
    with pytest.raises(ValueError, match="block_size=64"):
        runs.train(optimizer, params)

    optimizer, params = layouts.build_optimizer(AdamW, "zero", [(8, 8 + dist.get_rank())], device)
    with pytest.raises(ValueError, match="ranks disagree"):
        runs.train(optimizer, params)

    optimizer, params = layouts.build_optimizer(AdamW, "zero", [(8, 8)], device)
    params[0].grad = torch.ones_like(params[0]).to_sparse() if dist.get_rank() == 0 else torch.ones_like(params[0])
    with pytest.raises((ValueError, RuntimeError), match="Another rank" if dist.get_rank() else "sparse"):
        optimizer.step()
    runs.assert_equal(params, runs.make_params([(8, 8)]))
    assert not optimizer.state


def test_workspace_is_independent_of_matrix_count(device, monkeypatch):
    monkeypatch.setattr(matrix_pipeline, "BUCKET_NUMEL", 25_000)
    monkeypatch.setattr(selection, "MIN_COMPILED_NUMEL", math.inf)  # Every backend requests the same workspace.
    requests, allocate = [], base.DeviceContext.allocate_workspace
    monkeypatch.setattr(
        base.DeviceContext, "allocate_workspace", lambda context, size: requests.append(size) or allocate(context, size)
    )
    for count in 9, 65, 130:
        layouts.run_optimizer(
            Muon, "fsdp", [(32, 128)] * count, device, steps=1, momentum_bits=8, ns_dtype=torch.float16
        )
        # Two streams and 2-byte elements. Each stream has a bucket, and at most as much again for communication.
        assert 0 < max(requests) <= 2 * 2 * 2 * 25_000
        requests.clear()
