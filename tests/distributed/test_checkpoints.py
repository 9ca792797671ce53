"""Sharded state through torch.distributed.checkpoint and torch.save."""

import copy
import functools
import io
import itertools
import math

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from shardstep import AdamW, Lion, load_dcp_state_dict
from tests.utils import golden, layouts, runs
from tests.utils.optimizer_configs import ALL, ONE_PER_OPTIMIZER

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
SHAPES = [(8, 192), (130, 96), (3,)]


def make_stepped_optimizer(name, layout, device, steps=2):
    optimizer, params = layouts.build_optimizer(ALL[name], layout, SHAPES, device)
    runs.train(optimizer, params, range(steps))
    return nn.ParameterList(params), optimizer


def load_checkpoint(model, optimizer, shared_directory, options=None, **load_options):
    loaded = get_optimizer_state_dict(model, optimizer, options=options)
    dcp.load(loaded, checkpoint_id=shared_directory, **load_options)
    set_optimizer_state_dict(model, optimizer, loaded, options=options)


@pytest.fixture(scope="module")
def smaller_mesh():
    """A mesh of all ranks but the last. Creating it is a collective of all ranks."""
    return DeviceMesh("cuda" if torch.cuda.is_available() else "cpu", list(range(max(dist.get_world_size() - 1, 1))))


# Resharding depends on the kinds of state tensor and not on the rule. TurboAdam has the most, so it has every source.
NAMES = ONE_PER_OPTIMIZER if torch.cuda.is_available() else [*ONE_PER_OPTIMIZER, "costate", "muon-8", "normuon-half"]
SOURCES = ["fsdp", "zero", "row-parallel"]


@pytest.mark.parametrize(
    ("name", "source"), sorted({*zip(NAMES, itertools.cycle(SOURCES)), *itertools.product(["turboadam"], SOURCES)})
)
def test_any_layout_loads_into_any_other(name, source, device, shared_directory, smaller_mesh):
    model, optimizer = make_stepped_optimizer(name, source, device)
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=shared_directory)
    expected = runs.clone_tensors(runs.get_state_tensors(optimizer))

    for target in ["fsdp", "zero", *["hsdp", "column-parallel"] * (dist.get_world_size() == 4)]:
        model_copy, resumed = make_stepped_optimizer(name, target, device, steps=0)
        load_checkpoint(model_copy, resumed, shared_directory)
        runs.assert_equal(runs.get_state_tensors(resumed), expected)

    unsharded_model = nn.ParameterList(runs.make_params(SHAPES, device))
    resumed = ALL[name](unsharded_model.parameters())
    load_checkpoint(unsharded_model, resumed, shared_directory, no_dist=True)
    runs.assert_equal(runs.get_state_tensors(resumed), expected)

    if smaller_mesh.get_coordinate() is not None:
        resharded_model = nn.ParameterList(
            layouts.distribute_param(p, smaller_mesh, [Shard(0)]) for p in unsharded_model
        )
        resumed = ALL[name](resharded_model.parameters())
        load_checkpoint(resharded_model, resumed, shared_directory, process_group=smaller_mesh.get_group())
        runs.assert_equal(runs.get_state_tensors(resumed), expected)


def assert_next_steps_equal(first, second):
    (model, optimizer), (model_copy, resumed) = first, second
    with torch.no_grad():
        for param, weight in zip(model_copy, model, strict=True):
            param.copy_(weight)
    runs.assert_equal(runs.train(resumed, list(model_copy), [2, 3]), runs.train(optimizer, list(model), [2, 3]))


@pytest.mark.parametrize(
    ("name", "layout"),
    [("turboadam", "fsdp"), ("turboadam", "zero"), ("adamuon", "fsdp"), ("luminav-single-pass", "zero")],
)
@pytest.mark.parametrize("method", ["async", "flattened", "full", "broadcast", "direct"])
def test_every_save_method_resumes_bitwise(name, layout, method, device, shared_directory):
    first, second = make_stepped_optimizer(name, layout, device), make_stepped_optimizer(name, layout, device, steps=0)
    options = StateDictOptions(
        flatten_optimizer_state_dict=method == "flattened",
        full_state_dict=method in ("full", "broadcast"),
        broadcast_from_rank0=method == "broadcast",
        cpu_offload=method == "broadcast",
    )
    saved = get_optimizer_state_dict(*first, options=options)
    if options.full_state_dict:
        set_optimizer_state_dict(*second, copy.deepcopy(saved), options=options)
    elif method == "direct":
        dcp.async_save(first[1].state_dict(), checkpoint_id=shared_directory).result()
        runs.train(second[1], list(second[0]), [9])
        loaded = second[1].state_dict()
        dcp.load(loaded, checkpoint_id=shared_directory)
        second[1].load_state_dict(loaded)
    else:
        dcp.async_save(saved, checkpoint_id=shared_directory).result() if method == "async" else dcp.save(
            saved, checkpoint_id=shared_directory
        )
        load_checkpoint(*second, shared_directory, options)
    assert_next_steps_equal(first, second)


@pytest.mark.parametrize("layout", ["zero", "fsdp"])
@pytest.mark.parametrize("name", ["turboadam", "adamuon"])
def test_rank_0_saves_consolidated_state(name, layout, device, shared_directory):
    first, second = make_stepped_optimizer(name, layout, device), make_stepped_optimizer(name, layout, device, steps=0)
    first[1].consolidate_state_dict()
    if dist.get_rank() == 0:
        torch.save(first[1].state_dict(), shared_directory / "state.pt")
    dist.all_reduce(torch.zeros(1))
    get_optimizer_state_dict(
        *first, options=StateDictOptions(full_state_dict=True)
    )  # Must work on all ranks afterward.
    saved = torch.load(shared_directory / "state.pt")
    assert (
        all(
            type(t) is torch.Tensor and t.is_cpu
            for state in saved["state"].values()
            for t in state.values()
            if torch.is_tensor(t)
        )
        or dist.get_world_size() == 1
    )
    second[1].load_state_dict(saved)
    assert_next_steps_equal(first, second)
    if layout == "zero" and dist.get_world_size() > 1:
        with pytest.raises(RuntimeError, match="consolidate_state_dict"):
            torch.save({"optimizer": first[1].state_dict()}, io.BytesIO())


def test_local_state_dict_loads_only_on_its_rank(device, shared_directory):
    first, second = (
        make_stepped_optimizer("adamw", "fsdp", device),
        make_stepped_optimizer("adamw", "fsdp", device, steps=1),
    )
    torch.save(first[1].state_dict(), shared_directory / f"{dist.get_rank()}.pt")
    dist.all_reduce(torch.zeros(1))
    if dist.get_world_size() > 1:
        before = runs.clone_tensors(runs.get_state_tensors(second[1]))
        with pytest.raises(
            (ValueError, RuntimeError), match="another rank's shard" if dist.get_rank() else "Another rank"
        ):
            second[1].load_state_dict(torch.load(shared_directory / "0.pt"))
        runs.assert_equal(runs.get_state_tensors(second[1]), before)
    second[1].load_state_dict(torch.load(shared_directory / f"{dist.get_rank()}.pt"))
    assert_next_steps_equal(first, second)


@pytest.mark.parametrize("name", golden.DCP_CONFIGS)
@pytest.mark.parametrize("layout", ["fsdp", "zero"])
def test_format_1_continues_at_another_world_size(name, layout, device):
    make_optimizer = functools.partial(golden.DCP_CONFIGS[name], shard_state=layout == "zero")
    golden.check_format_1_dcp(name, layouts.make_params(layout, golden.DCP_SHAPES, device), make_optimizer)


def test_consolidation_includes_sharded_wrapper_state(device, shared_directory):
    (model, optimizer), (_, resumed) = (
        make_stepped_optimizer("adamw", "fsdp", device),
        make_stepped_optimizer("adamw", "fsdp", device, steps=0),
    )
    optimizer.state[model[1]]["slow_param"] = model[1].detach().clone()
    optimizer.consolidate_state_dict()
    if dist.get_rank() == 0:
        torch.save(optimizer.state_dict(), shared_directory / "state.pt")
    dist.all_reduce(torch.zeros(1))
    resumed.load_state_dict(torch.load(shared_directory / "state.pt"))
    runs.assert_equal(runs.get_state_tensors(resumed), runs.get_state_tensors(optimizer))


CONVERSIONS = {
    "adamw-turboadam": (AdamW, ALL["turboadam"]),
    "adamw-ustate": (AdamW, ALL["ustate"]),
    "turboadam-adamw": (ALL["turboadam"], AdamW),
    "lion-lion-8": (Lion, ALL["lion-8"]),
    "muon-muon-8": (ALL["muon"], ALL["muon-8"]),
}


# A column shard changes which blocks a rank has, so every conversion runs with it.
@pytest.mark.parametrize(
    ("name", "layout"),
    [*zip(CONVERSIONS, itertools.cycle(["fsdp", "zero"])), *itertools.product(CONVERSIONS, ["columns"])],
)
def test_conversion_is_independent_of_layout(name, layout, device, shared_directory):
    make_source, make_target = CONVERSIONS[name]
    shapes = [(23, 192), (2, 192), (3,)]
    full_params = runs.make_params(shapes, device)
    source, expected = make_source(full_params), make_target(full_params)
    runs.train(source, full_params)
    expected.load_state_dict(source.state_dict())

    sharded_source, params = layouts.build_optimizer(make_source, layout, shapes, device)
    sharded_source.load_state_dict(source.state_dict())
    model = nn.ParameterList(params)
    dcp.save({"optimizer": get_optimizer_state_dict(model, sharded_source)}, checkpoint_id=shared_directory)
    for state_dict in (source.state_dict(), sharded_source.state_dict(), None):
        actual = make_target(params, shard_state=layout == "zero")
        if state_dict is None:
            load_dcp_state_dict(actual, shared_directory, model=model)
        else:
            actual.load_state_dict(state_dict)
        runs.assert_equal(runs.get_state_tensors(actual), runs.get_state_tensors(expected))
    runs.train(actual, params, [3])
    assert actual.state[params[0]]["step"] == 4


@pytest.mark.parametrize("name", ["turboadam", "costate", "adamuon"])
@pytest.mark.parametrize(
    ("source", "target"), [("fsdp", "zero"), ("zero", "fsdp"), ("row-parallel", "column-parallel")]
)
def test_load_dcp_state_dict_reads_only_local_shards(name, source, target, device, shared_directory):
    _, optimizer = make_stepped_optimizer(name, source, device)
    dcp.save({"optimizer": optimizer}, checkpoint_id=shared_directory)
    _, resumed = make_stepped_optimizer(name, target, device, steps=0)
    staged = {}
    resumed.register_load_state_dict_pre_hook(lambda _, state_dict: staged.update(state_dict["state"][1]))
    load_dcp_state_dict(resumed, shared_directory)
    runs.assert_equal(runs.get_state_tensors(resumed), runs.get_state_tensors(optimizer))
    shards = [value.to_local() for value in staged.values() if torch.is_tensor(value) and value.ndim == 2]
    assert shards and all(shard.is_cpu and len(shard) <= math.ceil(130 / dist.get_world_size()) for shard in shards)


@pytest.mark.parametrize("layout", ["fsdp", "zero", "columns"])
def test_bitsandbytes_blocks_span_shards(layout, device):
    optimizer, params = layouts.build_optimizer(Lion, layout, [(23, 100)], device)
    codes, qmap, absmax = torch.randint(256, (23, 100), dtype=torch.uint8), torch.randn(256), torch.rand(9)
    state = {"step": 3, "state1": codes, "qmap1": qmap, "absmax1": absmax}
    group = {"params": [0], "lr": 0.1, "betas": (0.9, 0.99), "eps": 0.0, "weight_decay": 0.0}
    optimizer.load_state_dict({"state": {0: state}, "param_groups": [group]})
    expected = qmap[codes.long()] * absmax[torch.arange(2300).view(23, 100) // 256]
    runs.assert_equal([optimizer.state[params[0]]["exp_avg"]], [expected])


def test_load_dcp_state_dict_raises_on_every_rank(device, shared_directory):
    _, optimizer = make_stepped_optimizer("adamw", "fsdp", device)
    dcp.save({"optimizer": optimizer}, checkpoint_id=shared_directory)
    _, resumed = make_stepped_optimizer("turboadam", "fsdp", device, steps=0)
    with pytest.raises((FileNotFoundError, RuntimeError), match="Another rank" if dist.get_rank() else "checkpoint_id"):
        load_dcp_state_dict(resumed, shared_directory if dist.get_rank() else shared_directory / "missing")
    assert not resumed.state
