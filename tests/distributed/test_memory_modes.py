"""`step_in_backward`, `offload_state`, split master weights and update statistics on several ranks."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from shardstep import AdamW, capture
from shardstep.optim.backward.buckets import BackwardBucket
from tests.optim.memory import models
from tests.utils import layouts, runs
from tests.utils.optimizer_configs import ALL

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
BOTH = {"offload_state": True, "step_in_backward": True}
SHAPES = [(5, 192), (22, 192), (3,)]
GRAPHS = []


@pytest.fixture(autouse=True)
def _emulate_offloading(monkeypatch, device):
    if device == "cpu":
        models.emulate_offloading_on_cpu(monkeypatch)


def build(name, kind, device, model_options=(), fsdp_options=(), dtype=torch.float32, **options):
    model = models.TiedModel(**dict(model_options)).to(device, dtype)
    if kind != "plain":
        mesh = layouts.get_mesh(device, 1 if kind == "fsdp" else 2)
        if kind == "fsdp+tp":
            for block in model.blocks:
                parallelize_module(block, mesh["inner"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
            mesh = mesh["outer"]
        for module in *model.blocks, model:
            fully_shard(module, mesh=mesh, **dict(fsdp_options))
    return model, ALL[name](model, **options)


def assert_matches_ordinary_step(name, kind, device, micro_batch_count=1, **options):
    rank = layouts.get_mesh(device, 2)["outer"].get_local_rank() if kind == "fsdp+tp" else dist.get_rank()
    actual, expected = (
        models.train(*build(name, kind, device, **options, **modes), range(2), micro_batch_count, rank)
        for modes in (BOTH, {})
    )
    if name in ("adamw", "turboadam"):
        runs.assert_equal(actual, expected)
    else:  # Other buckets give other owners and other orders of summation.
        torch.testing.assert_close(runs.clone_tensors(actual), runs.clone_tensors(expected), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("turboadam", "fsdp"), ("muon", "fsdp"), ("luminav", "hsdp"), ("muon", "hsdp"), ("adamw", "fsdp+tp")],
)
def test_both_options_match_ordinary_step(name, kind, device):
    assert_matches_ordinary_step(name, kind, device, micro_batch_count=2, max_param_grad_norm=0.05)


@pytest.mark.parametrize("use_reentrant", [None, False, True])
def test_unit_that_is_called_twice_matches_ordinary_step(use_reentrant, device):
    model_options = {"block_order": (0, 1, 0), "use_reentrant": use_reentrant}
    fsdp_options = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
    assert_matches_ordinary_step("adamw", "fsdp", device, model_options=model_options, fsdp_options=fsdp_options)


def test_gradients_are_freed_during_first_backward_pass(device):
    model, optimizer = build("muon", "fsdp", device, fsdp_options={"reshard_after_forward": False}, **BOTH)
    params, observations = list(model.parameters()), []
    last_weight = model.blocks[1].up.weight

    def observe_output(module, args, output):
        output.register_hook(lambda _: observations.append(last_weight.grad))

    model.embedding.register_forward_hook(observe_output)
    model(models.make_batch(device, 0)).backward()
    assert observations == [None] and all(param.grad is None for param in params)
    optimizer.step()
    assert optimizer.state[last_weight]["step"] == 1


def test_fsdp2_accumulation_without_reduction_and_cpu_offload(device):
    def train(**modes):
        policy = CPUOffloadPolicy(pin_memory=device == "cuda")
        model, optimizer = build("adamw", "fsdp", device, fsdp_options={"offload_policy": policy}, **modes)
        for index in range(4):
            model.set_requires_gradient_sync(index % 2 == 1)
            model(models.make_batch(device, index, dist.get_rank())).backward()
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        return [param.to_local() for param in model.parameters()]

    runs.assert_equal(train(step_in_backward=True), train())


@pytest.mark.parametrize("kind", ["ddp", "dtensor", "dtensor beside fsdp2"])
def test_gradients_that_fsdp2_does_not_reduce_raise_before_any_update(kind, device):
    if kind != "ddp" and dist.get_world_size() == 1:
        pytest.skip("a DTensor on one rank needs no reduction")
    if kind == "ddp":
        model = DistributedDataParallel(torch.nn.Linear(4, 4, device=device))
        params, loss = list(model.parameters()), model(torch.ones(4, device=device)).sum()
    else:
        params = layouts.make_params("fsdp", SHAPES, device)
        loss = sum(param.to_local().sum() for param in params)
        if kind != "dtensor":
            model = fully_shard(torch.nn.Linear(1, 64, device=device), mesh=layouts.get_mesh(device))
            params += model.parameters()
            loss = model(loss.view(1, 1)).sum()
    before, optimizer = runs.clone_tensors(params), AdamW(params, step_in_backward=True)
    with pytest.raises(RuntimeError, match="fully_shard"):
        loss.backward()
    runs.assert_equal(params, before)
    del optimizer


@pytest.mark.parametrize(("name", "layout"), [("turboadam", "zero"), ("muon", "zero"), ("muon", "fsdp")])
def test_offloaded_state_has_same_bits_with_clipping_and_consolidation(name, layout, device):
    results = []
    for offload_state in True, False:
        options = {"max_grad_norm": 1.0, "master_weights": "split", "offload_state": offload_state}
        optimizer, params = layouts.build_optimizer(ALL[name], layout, SHAPES, device, torch.bfloat16, **options)
        runs.train(optimizer, params, range(2))
        optimizer.consolidate_state_dict(to=dist.get_rank())
        results.append((runs.clone_tensors(params), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("is_full", [False, True])
def test_checkpoint_moves_between_modes_and_world_sizes(is_full, device, shared_directory):
    """It goes from all ranks with both options to one process with neither, and back."""
    make_run = functools.partial(build, "turboadam", device=device, dtype=torch.bfloat16, master_weights="split")
    source, options = make_run("fsdp", **BOTH), StateDictOptions(full_state_dict=is_full)
    models.train(*source, [0], rank=dist.get_rank())
    expected = runs.clone_tensors(models.list_tensors(*source))
    for index, target in enumerate([make_run("plain"), make_run("fsdp", **BOTH)]):
        saved = dict(zip(["model", "optimizer"], get_state_dict(*source, options=options), strict=True))
        if not is_full:
            dcp.save(saved, checkpoint_id=shared_directory / str(index))
            saved = dict(zip(saved, get_state_dict(*target), strict=True))
            dcp.load(saved, checkpoint_id=shared_directory / str(index))
        set_state_dict(*target, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"], options=options)
        runs.assert_equal(models.list_tensors(*target), expected)
        source = target
    uninterrupted = models.train(*make_run("fsdp"), [0, 1], rank=dist.get_rank())
    runs.assert_equal(models.train(*source, [1], rank=dist.get_rank()), uninterrupted)


@pytest.mark.parametrize("layout", ["fsdp", "zero", "row-parallel", "hsdp"])
@pytest.mark.parametrize("name", ["turboadam", "muon"])
def test_statistics_clipping_and_cautious_decay_match_one_process(name, layout, device):
    options = {"track_update_stats": True, "max_param_grad_norm": 20.0, "cautious_weight_decay": True}
    optimizer, params = layouts.build_optimizer(ALL[name], layout, SHAPES, device, **options)
    reference = ALL[name](expected := runs.make_params(SHAPES, device), **options)
    runs.assert_updates_close(runs.train(optimizer, params, range(2)), runs.train(reference, expected, range(2)))
    results = [(item.get_update_stats(), item.grad_norm) for item in (optimizer, reference)]
    torch.testing.assert_close(*results, rtol=1e-4, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fsdp", "hsdp"])
def test_delayed_updates_change_no_bit(kind, device, monkeypatch):
    run = BackwardBucket.run
    monkeypatch.setattr(BackwardBucket, "run", lambda *args: (torch.cuda._sleep(20_000_000), run(*args)))
    assert_matches_ordinary_step("turboadam", kind, device)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["turboadam", "muon"])
def test_captured_fsdp2_iteration_equals_eager(name, device):
    def train(wrap):
        model, optimizer = build(name, "fsdp", device, track_update_stats=True, **BOTH)

        def run_iteration(batch):
            model(batch).backward()
            optimizer.step()

        GRAPHS.append(wrap(run_iteration, optimizer))
        for step in range(4):
            GRAPHS[-1](models.make_batch(device, step, dist.get_rank()))
        return [*models.list_tensors(model, optimizer), *optimizer.get_update_stats()["embedding.weight"].values()]

    runs.assert_equal(train(capture), train(lambda fn, _: fn))
