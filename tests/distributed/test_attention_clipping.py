"""QK-clip gives the same bits on every layout, with one all-reduce."""

import copy
import functools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from shardstep import AdamW, QKProjections, capture
from tests.optim.attention import clipping_reference as reference
from tests.optim.attention.clipping_reference import HEAD_COUNT, LAYERS, PRECISIONS, SHAPES
from tests.utils import layouts, runs
from tests.utils.optimizer_configs import ALL

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
# The graphs stay alive, to check that the process can still destroy its process group and exit.
GRAPHS = []


def assert_same(actual, expected):
    """Triton may fuse a multiplication and an addition in one variant of the step's kernel and not in another."""
    if not torch.cuda.is_available():
        runs.assert_equal(actual, expected)
        return
    for first, second in zip(runs.clone_tensors(actual), runs.clone_tensors(expected), strict=True):
        if first.dtype == torch.uint8:  # A byte of a split master weight, which may wrap around.
            assert ((first - second).view(torch.int8).int().abs() <= 8).all()
        else:
            torch.testing.assert_close(first, second, rtol=1e-6, atol=1e-8, equal_nan=True)


def build_optimizer(layout, precision, device):
    dtype, options = PRECISIONS[precision]
    if layout == "ddp":
        params = runs.make_params(SHAPES, device, dtype)
        return ALL["adamw"](params, **options), params
    return layouts.build_optimizer(ALL["adamw"], layout, SHAPES, device, dtype, **options)


def make_global_maxima(step):
    maxima = reference.make_maxima(step)
    maxima[0, :3] = torch.tensor([math.nan, math.inf, -math.inf])
    return maxima


def make_local_maxima(step):
    """Each head has its maximum on one rank. The other ranks have finite values, even where that one has not."""
    maxima = make_global_maxima(step)
    owners = torch.arange(maxima.numel()).view_as(maxima) % dist.get_world_size()
    return torch.where(owners == dist.get_rank(), maxima, maxima.nan_to_num(900, 900, -math.inf) - 50)


def list_weights(optimizer, params):
    states = [sorted(optimizer.state[param].items()) for param in params]
    return [*params, *(value for state in states for key, value in state if key.startswith("master"))]


def train(optimizer, params, make_maxima, steps=range(2), **options):
    for step in steps:
        runs.train(optimizer, params, [step])
        reference.clip(optimizer, params, make_maxima(step), **options)
    return list_weights(optimizer, params)


@functools.cache
def train_alone(precision, device, steps=range(2)):
    return train(*build_optimizer("ddp", precision, device), make_global_maxima, steps, process_group=False)


@pytest.mark.parametrize(
    ("layout", "precision"),
    [
        *(("zero", precision) for precision in ["bf16", "bf16-split"]),
        ("fsdp", "bf16"),
        ("ddp", "bf16-semi"),
        ("hsdp", "fp32"),
        ("column-parallel", "bf16-split"),
        ("row-parallel", "fp16"),
    ],
)
def test_equals_one_process_with_one_all_reduce(layout, precision, device):
    optimizer, params = build_optimizer(layout, precision, device)
    options = {"process_group": dist.group.WORLD} if layout == "ddp" else {}
    assert_same(train(optimizer, params, make_local_maxima, **options), train_alone(precision, device))

    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        maxima = reference.clip(optimizer, params, make_local_maxima(2), **options)
    assert all_reduce.call_count == (dist.get_world_size() > 1)
    assert_same(list(maxima.values()), make_global_maxima(2).nan_to_num(math.inf, math.inf, -math.inf))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(8, HEAD_COUNT * 5), nn.Linear(8, 2 * 5)

    def forward(self, x):
        q, k = (layer(x).unflatten(-1, (-1, 5)).transpose(1, 2) for layer in (self.query, self.key))
        logits = q @ k.repeat_interleave(3, 1).mT
        self.max_logits = logits.detach().amax((0, 2, 3))
        return logits.square().sum()


@pytest.mark.parametrize("kind", ["fsdp", "fsdp+tp", "fsdp+tp, DTensor maxima", "tp, data-parallel group"])
def test_parallel_model_reaches_the_threshold(kind, device):
    model, x = Attention().to(device), runs.make_random_tensor((12, 4, 8), 0).to(device)
    unsharded, options = copy.deepcopy(model), {}
    layer = QKProjections(model.query, model.key, num_heads=HEAD_COUNT, head_dim=5)
    data_mesh = mesh = layouts.get_mesh(device, 1 if kind == "fsdp" else 2)
    if kind != "fsdp":
        mesh = mesh if "fsdp" in kind else init_device_mesh(device, (2, 2), mesh_dim_names=("outer", "tp"))
        plan = {"query": ColwiseParallel(), "key": ColwiseParallel()}
        parallelize_module(model, mesh[mesh.mesh_dim_names[1]], plan)
        data_mesh = mesh["outer"]
    if "fsdp" in kind:
        fully_shard(model, mesh=data_mesh)
    else:
        options = {"process_group": data_mesh}
    optimizer = AdamW(model, lr=0.0, step_in_backward=kind == "fsdp")
    model(x[data_mesh.get_local_rank() :: data_mesh.size()]).backward()
    optimizer.step()
    max_logits = model.max_logits
    if "DTensor" in kind:
        max_logits = DTensor.from_local(max_logits, mesh, [Partial("max"), Shard(0)])
    maxima = optimizer.clip_attention_logits({layer: max_logits}, 0.5, **options)

    unsharded(x)
    torch.testing.assert_close(maxima[layer], unsharded.max_logits)
    unsharded.load_state_dict({name: runs.get_full_tensor(param) for name, param in model.named_parameters()})
    unsharded(x)
    assert unsharded.max_logits.view(2, 3).amax(1).tolist() == pytest.approx([0.5, 0.5], rel=1e-5)


def test_pipeline_stages_clip_their_own_layers(device):
    layouts.get_mesh(device, 2)
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("pp", "dp"))
    layers = [LAYERS[:1], LAYERS[1:4]][mesh["pp"].get_local_rank()]
    params = runs.make_params([shape for layer in layers for shape in layer.list_shapes()], device)
    params = [layouts.distribute_param(param, mesh["dp"], [Shard(0)]) for param in params]
    reference.assert_clipping_matches_reference(AdamW(params), params, reference.make_maxima(0, layers), layers)


def test_resumes_at_another_world_size(device, shared_directory):
    optimizer, params = build_optimizer("zero", "bf16-split", device)
    train(optimizer, params, make_local_maxima, [0])
    dcp.save(dict(enumerate(get_state_dict(nn.ParameterList(params), optimizer))), checkpoint_id=shared_directory)
    mesh = DeviceMesh(device, list(range(max(dist.get_world_size() - 1, 1))))
    if mesh.get_coordinate() is None:
        return
    model = nn.ParameterList(layouts.distribute_param(torch.zeros_like(p), mesh, [Shard(0)]) for p in params)
    resumed = ALL["adamw"](model.parameters(), master_weights="split")
    state = dict(enumerate(get_state_dict(model, resumed)))
    dcp.load(state, checkpoint_id=shared_directory, process_group=mesh.get_group())
    set_state_dict(model, resumed, model_state_dict=state[0], optim_state_dict=state[1])
    actual = train(resumed, list(model), make_global_maxima, [1], process_group=False)
    assert_same(actual, train_alone("bf16-split", device))


def test_one_rank_may_reorder_its_layers_and_plan_alone(device):
    optimizer, params = build_optimizer("fsdp", "bf16-semi", device)
    for step in range(2):
        runs.train(optimizer, params, [step])
        items = list(zip(reference.make_projections(params), make_local_maxima(step).to(device), strict=True))
        if dist.get_rank() == 0:
            items.reverse()
            optimizer.state[params[0]]["master_param"] = optimizer.state[params[0]]["master_param"].clone()
        optimizer.clip_attention_logits(dict(items))
    assert_same(list_weights(optimizer, params), train_alone("bf16-semi", device))


@pytest.mark.parametrize("mistake", ["no process group", "local heads under FSDP2", "one shape", "one threshold"])
def test_mistake_raises_on_every_rank(mistake, device):
    if dist.get_world_size() == 1:
        pytest.skip("needs several ranks")
    optimizer, params = build_optimizer("ddp" if mistake == "no process group" else "fsdp", "fp32", device)
    expected, is_first_rank = runs.clone_tensors(params), dist.get_rank() == 0
    head_count, threshold, message = {
        "no process group": (HEAD_COUNT, 100, "Pass their process_group"),
        "local heads under FSDP2": (HEAD_COUNT // dist.get_world_size(), 100, "pass a DTensor"),
        "one shape": (HEAD_COUNT - is_first_rank, 100, "max_logits has shape" if is_first_rank else "Another rank"),
        "one threshold": (HEAD_COUNT, 100 - is_first_rank, "The ranks disagree"),
    }[mistake]
    with pytest.raises((ValueError, RuntimeError), match=message):
        reference.clip(optimizer, params, reference.make_maxima(0)[:, :head_count], threshold=threshold)
    assert_same(params, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["fsdp", "zero"])
def test_replay_equals_one_process(layout, device):
    optimizer, params = build_optimizer(layout, "bf16-split", device)

    def step_and_clip(maxima):
        optimizer.step()
        reference.clip(optimizer, params, maxima)

    GRAPHS.append(capture(step_and_clip, optimizer))
    for step in range(4):
        runs.set_gradients(params, step)
        GRAPHS[-1](make_local_maxima(step).to(device))
    assert_same(list_weights(optimizer, params), train_alone("bf16-split", device, range(4)))
