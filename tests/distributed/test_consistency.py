"""Ranks whose inputs differ either make the same decision, or all raise before any parameter changes."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from shardstep import AdamW, Muon
from shardstep.dist.host_collectives import all_reduce_max_on_host
from shardstep.kernels.backends import selection
from shardstep.kernels.backends.inductor import batch
from shardstep.optim.executors.matrix import matrix_bucket, matrix_pipeline
from tests.utils import layouts, runs
from tests.utils.optimizer_configs import ALL


@pytest.fixture(autouse=True)
def _require_four_ranks():
    if dist.get_world_size() != 4:
        pytest.skip("needs 4 ranks")


@functools.cache
def get_pipeline_mesh(device):
    return init_device_mesh(device, (2, 2), mesh_dim_names=("pp", "dp"))


@pytest.mark.parametrize("name", ["muon", "adamuon", "luminav-1"])
def test_submeshes_with_different_parameters_match_one_process(name, device, monkeypatch):
    monkeypatch.setattr(matrix_pipeline, "BUCKET_NUMEL", 8000)
    mesh = layouts.get_mesh(device, 2)
    row, column = mesh.get_coordinate()
    layouts_and_shapes = [
        *[(mesh["outer"], [Shard(0)], (64, 40 + 8 * column))] * (1 + column),
        *[(mesh, [Shard(0), Shard(1)], (32, 32))] * 3,
        *[(mesh["inner"], [Replicate()], (32, 32))] * (2 * row),
    ]
    shapes = [shape for *_, shape in layouts_and_shapes]

    def train(params):
        optimizer = ALL[name](params)
        for step in range(2):
            for param in params:
                grad = runs.make_random_tensor(param.shape, step).to(device)
                param.grad = (
                    layouts.distribute_param(grad, param.device_mesh, param.placements)
                    if isinstance(param, DTensor)
                    else grad
                )
            optimizer.step()
        return params

    start = [runs.make_random_tensor(shape, 9).to(device) for shape in shapes]
    actual = train(
        [layouts.distribute_param(x.clone(), *entry[:2]) for x, entry in zip(start, layouts_and_shapes, strict=True)]
    )
    runs.assert_updates_close(actual, train([nn.Parameter(x.clone()) for x in start]), start=start)


@pytest.mark.parametrize("fault", ["owners", "split sizes"])
def test_plan_mismatch_on_one_rank_raises_on_all(fault, device, monkeypatch):
    assign_owners, make_plan = matrix_pipeline.assign_owners, matrix_bucket.AllToAllPlan

    def assign_other_owners(*args):
        buckets = assign_owners(*args)
        buckets[0].owners.reverse()
        return buckets

    def make_other_plan(*args):
        plan = make_plan(*args)
        plan.stages[0].input_split_sizes[0] += 8
        return plan

    if dist.get_rank() == 3:
        if fault == "owners":
            monkeypatch.setattr(matrix_pipeline, "assign_owners", assign_other_owners)
        else:
            monkeypatch.setattr(matrix_bucket, "AllToAllPlan", make_other_plan)
    optimizer, params = layouts.build_optimizer(Muon, "fsdp", [(16, 16)] * 3, device)
    with pytest.raises(ValueError, match="disagree about the step's collectives"):
        runs.train(optimizer, params)
    runs.assert_equal(params, runs.make_params([(16, 16)] * 3))


def test_auto_selects_one_backend_for_all_ranks(device, monkeypatch):
    if device == "cuda":
        monkeypatch.setattr(selection, "_get_triton_error", lambda _: "too old" if dist.get_rank() == 2 else None)
    else:
        monkeypatch.setattr(selection, "MIN_COMPILED_NUMEL", 1)
        monkeypatch.setattr(batch, "get_build_error", lambda: "no compiler" if dist.get_rank() == 2 else None)
    optimizer, params = layouts.build_optimizer(AdamW, "hsdp", [(8, 8)], device)
    runs.train(optimizer, params, [0])
    assert optimizer.summary().splitlines()[1].endswith(" torch")


def test_replicas_round_identically_at_different_param_indices(device):
    (replica,) = layouts.make_params("replicated", [(64, 64)], device, torch.bfloat16)
    optimizer = AdamW([*runs.make_params([(3,)] * dist.get_rank(), device), replica])
    runs.train(optimizer, [replica])
    layouts.assert_equal_across_ranks([replica])


@pytest.mark.parametrize("difference", ["one bit", "row order", "names"])
def test_zero_rejects_parameters_that_are_not_replicas(difference, device):
    params = runs.make_params([(8, 8), (12, 6)], device)
    is_different = dist.get_rank() == 2
    if is_different and difference == "one bit":
        params[1].data.view(torch.int32)[11, 5] ^= 1
    if is_different and difference == "row order":
        params[1].data = params[1].data.flip(0)
    names = ["first", "other" if is_different and difference == "names" else "second"]
    before, optimizer = runs.clone_tensors(params), AdamW(zip(names, params, strict=True), shard_state=True)
    with pytest.raises(ValueError, match="replicas" if difference == "names" else r"\['second'\] differ"):
        runs.train(optimizer, params)
    runs.assert_equal(params, before)
    assert not optimizer.state


def test_zero_warns_about_unreduced_gradients(device):
    optimizer, params = layouts.build_optimizer(AdamW, "zero", [(8, 8)], device)
    params[0].grad = runs.make_random_tensor((8, 8), dist.get_rank()).sign().to(device)  # The norms are equal.
    with pytest.warns(UserWarning, match="gradients of .* differ between ranks"):
        optimizer.step()


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_zero_supports_mesh_with_unsorted_ranks(name, device):
    shapes, mesh = [(9, 16), (7,)], DeviceMesh(device, [3, 1, 0, 2])
    runs.assert_updates_close(
        runs.run_optimizer(ALL[name], shapes, device, shard_state=mesh), runs.run_optimizer(ALL[name], shapes, device)
    )


@pytest.mark.parametrize("name", ["luminav-single-pass", "adamuon", "costate"])
@pytest.mark.parametrize("layout", ["zero", "fsdp", "hsdp"])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_gradient_missing_on_one_rank_keeps_replicas_equal_and_resumes_bitwise(name, layout, device, shared_directory):
    shapes = [(12, 32), ()]
    (optimizer, params), (resumed, copies) = (
        layouts.build_optimizer(ALL[name], layout, shapes, device) for _ in range(2)
    )
    for step in range(3):
        runs.set_gradients(params, step, missing_indices=[0, 1] * (step > 0 and dist.get_rank() == step))
        optimizer.step()
    layouts.assert_equal_across_ranks([*params, *runs.get_state_tensors(optimizer)])
    # A parameter with replicas skips a step in which any rank lacks its gradient.
    assert [optimizer.state[param]["step"] for param in params] == [1 if layout == "hsdp" else 3, 1]

    dcp.save(get_optimizer_state_dict(nn.ParameterList(params), optimizer), checkpoint_id=shared_directory)
    loaded = get_optimizer_state_dict(nn.ParameterList(copies), resumed)
    dcp.load(loaded, checkpoint_id=shared_directory)
    set_optimizer_state_dict(nn.ParameterList(copies), resumed, loaded)
    nn.ParameterList(copies).load_state_dict(nn.ParameterList(params).state_dict())
    runs.assert_equal(runs.train(resumed, copies, [3]), runs.train(optimizer, params, [3]))


def test_shard_without_gradient_does_not_block_other_shards(device):
    optimizer, params = layouts.build_optimizer(ALL["adamw"], "hsdp", [(8, 8)], device)
    runs.set_gradients(params, 0, missing_indices=[0] * layouts.get_mesh(device, 2).get_local_rank("inner"))
    optimizer.step()
    (stepped,), (initial,) = runs.run_optimizer(ALL["adamw"], [(8, 8)], steps=1), runs.make_params([(8, 8)])
    torch.testing.assert_close(runs.get_full_tensor(params[0]), torch.cat([stepped[:4], initial[4:]]))
    assert optimizer.state[params[0]]["step"] == 1


def test_replica_seed_is_independent_of_local_state(device):
    params = [
        *layouts.make_params("replicated", [(64, 64)], device, torch.bfloat16),
        *runs.make_params([(8,)], device, torch.bfloat16),
    ]
    runs.train(AdamW(params), params, [0])
    optimizer = AdamW(params)
    if dist.get_rank() == 0:  # With gradients present this allocates the state.
        optimizer.state_dict()
    runs.train(optimizer, params, [1])
    if dist.get_rank() == 0:
        del optimizer.state[params[1]]
    layouts.assert_equal_across_ranks(runs.train(optimizer, params, [2, 3])[:1])


@pytest.mark.parametrize("is_dtensor", [False, True])
def test_gradient_from_async_collective_is_awaited(is_dtensor, device):
    (param,) = layouts.make_params("replicated" if is_dtensor else "zero", [(4, 4)], device)
    optimizer = AdamW([param], eps=1.0)
    for step in range(3):
        partial_grad = DTensor.from_local(
            runs.make_grad(param, 0, step).to(device) / 4, layouts.get_mesh(device), [Partial()]
        )
        grad = partial_grad.redistribute(placements=[Replicate()], async_op=True)
        param.grad = grad if is_dtensor else grad._local_tensor
        optimizer.step()
    runs.assert_updates_close([param], runs.run_optimizer(AdamW, [(4, 4)], device, eps=1.0), 1e-3)


def make_stage(device, group_source):
    """Return one pipeline stage's parameter and the options that connect it to the other stage."""
    mesh, param = get_pipeline_mesh(device), nn.Parameter(torch.zeros(2, 2, device=device))
    if group_source == "root mesh":
        return layouts.distribute_param(param, mesh["dp"], [Shard(0)]), {}
    if group_source == "zero mesh":
        return param, {"shard_state": mesh["dp"]}
    return param, {"grad_norm_group": mesh["pp"] if group_source == "mesh" else mesh["pp"].get_group()}


@pytest.mark.parametrize("group_source", ["root mesh", "zero mesh", "mesh", "process group"])
def test_grad_norm_and_skip_span_pipeline_stages(group_source, device):
    stage = get_pipeline_mesh(device).get_local_rank("pp")
    param, options = make_stage(device, group_source)
    optimizer = ALL["lion"]([param], max_grad_norm=1.0, betas=(0.0, 0.0), **options)
    param.grad = torch.full_like(param, [3.0, 4.0][stage])
    optimizer.step()
    assert optimizer.grad_norm.item() == pytest.approx(10)
    torch.testing.assert_close(
        runs.get_full_tensor(optimizer.state[param]["exp_avg"]), torch.full((2, 2), [0.3, 0.4][stage])
    )

    if stage == 1:  # Only this stage replans.
        optimizer.add_param_group({"params": [make_stage(device, group_source)[0]]})
    param.grad = torch.full_like(param, [math.nan, 4.0][stage])
    optimizer.step()
    assert (optimizer.skipped_steps, optimizer.state[param]["step"]) == (1, 1)


@pytest.mark.parametrize("stage_kind", ["frozen", "no gradient", "no parameters"])
def test_stage_without_gradients_joins_grad_norm_reduction(stage_kind, device):
    stage = get_pipeline_mesh(device).get_local_rank("pp")
    param, options = make_stage(device, "process group" if stage_kind == "no parameters" else "root mesh")
    param.requires_grad_(stage == 1 or stage_kind != "frozen")
    params = [param] * (stage == 1 or stage_kind != "no parameters")
    optimizer = AdamW([{"params": params}], max_grad_norm=1.0, **options)
    for _ in range(2):
        param.grad = torch.full_like(param, 4.0) if stage else None
        optimizer.step()
        assert optimizer.grad_norm.item() == pytest.approx(8)
        if params:  # With empty state this calls step(), which must not wait for the other stage.
            get_optimizer_state_dict(nn.ParameterList(params), optimizer)


def test_parameter_on_all_stages_counts_once_and_false_disables_reduction(device):
    mesh = get_pipeline_mesh(device)
    params = [
        make_stage(device, "root mesh")[0],
        layouts.distribute_param(torch.zeros(2, 2), mesh, [Replicate(), Shard(0)]),
    ]
    for param in params:
        param.grad = torch.ones_like(param)
    for grad_norm_group, element_count in (None, 12), (False, 8):
        optimizer = AdamW(params, max_grad_norm=1.0, grad_norm_group=grad_norm_group)
        optimizer.step()
        assert optimizer.grad_norm.item() == pytest.approx(element_count**0.5)


def test_error_in_one_stage_raises_in_all(device):
    stage = get_pipeline_mesh(device).get_local_rank("pp")
    param, _ = make_stage(device, "root mesh")
    optimizer = AdamW([param, *runs.make_params([(2,)] * stage, dtype=torch.float64)], skip_nonfinite=True)
    with pytest.raises((ValueError, RuntimeError), match="float64" if stage else "Another rank"):
        optimizer.step()


def test_host_all_reduce_spans_both_mesh_dims(device):
    groups = layouts.get_mesh(device, 2).get_all_groups()
    assert [all_reduce_max_on_host(groups, int(dist.get_rank() == rank)) for rank in range(5)] == [1, 1, 1, 1, 0]
