"""`offload_state`. Without a GPU, CPU parameters use the same arenas and staging buffers."""

import copy
import io
import itertools

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict

from shardstep import AdamW
from shardstep.optim.state.offload import pinned_memory
from tests.optim.memory import models
from tests.utils import runs
from tests.utils.optimizer_configs import ALL, ONE_PER_OPTIMIZER

MODES = {
    "resident": {},
    "offloaded": {"offload_state": True},
    "offloaded in backward": {"offload_state": True, "step_in_backward": True},
}


@pytest.fixture(autouse=True)
def _emulate_offloading(request, monkeypatch):
    if not request.node.get_closest_marker("gpu"):
        models.emulate_offloading_on_cpu(monkeypatch)


def build(name, mode, device, **options):
    model = models.TiedModel().to(device, torch.bfloat16)
    return model, ALL[name](model, master_weights="split", **MODES[mode], **options)


def assert_state_is_offloaded(optimizer):
    tensors = [tensor for tensor in runs.get_state_tensors(optimizer) if tensor.dtype != torch.float64]
    assert tensors and all(tensor.is_cpu and pinned_memory.find_arena(tensor) is not None for tensor in tensors)


@pytest.mark.parametrize("name", [*ONE_PER_OPTIMIZER, "costate", "muon-8", "normuon-half"])
@pytest.mark.parametrize("step_in_backward", [False, True])
def test_same_bits_as_resident_state(name, step_in_backward, device):
    options = {"max_param_grad_norm": 0.05, "step_in_backward": step_in_backward}
    model, optimizer = build(name, "offloaded", device, **options)
    runs.assert_equal(models.train(model, optimizer), models.train(*build(name, "resident", device, **options)))
    assert_state_is_offloaded(optimizer)


@pytest.mark.parametrize("execution", ["auto", "torch"])
def test_edge_case_shapes_with_global_clipping(execution, device):
    options = {"device": device, "max_grad_norm": 1.0, "execution": execution}
    actual = runs.run_optimizer(ALL["turboadam"], offload_state=True, **options)
    runs.assert_equal(actual, runs.run_optimizer(ALL["turboadam"], **options))


def resume_with_torch_save(source, target, directory):
    torch.save(source[1].state_dict(), buffer := io.BytesIO())
    target[1].load_state_dict(torch.load(io.BytesIO(buffer.getvalue())))


def resume_with_dcp(source, target, directory):
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    dcp.save(get_optimizer_state_dict(*source, options=options), checkpoint_id=directory)
    dcp.load(loaded := get_optimizer_state_dict(*target, options=options), checkpoint_id=directory)
    set_optimizer_state_dict(*target, loaded, options=options)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("resume", [resume_with_torch_save, resume_with_dcp])
def test_checkpoint_moves_between_modes(resume, device, tmp_path):
    expected, current = models.train(*build("turboadam", "resident", device), range(4)), None
    for step, mode in enumerate([*MODES, "resident"]):
        previous, current = current, build("turboadam", mode, device)
        if previous:
            current[0].load_state_dict(previous[0].state_dict())
            resume(previous, current, tmp_path / str(step))
        actual = models.train(*current, [step])
    runs.assert_equal(actual, expected)


def test_replaced_and_copied_state_is_offloaded_again(device):
    model, optimizer = build("adamw", "offloaded in backward", device)
    models.train(model, optimizer, [0])
    for state in optimizer.state.values():
        state["exp_avg"] = state["exp_avg"].clone()
    models.train(model, optimizer, [1])
    model, optimizer = copy.deepcopy((model, optimizer))
    runs.assert_equal(models.train(model, optimizer, [2]), models.train(*build("adamw", "resident", device)))
    assert_state_is_offloaded(optimizer)


@given(st.lists(st.tuples(st.lists(st.integers(0, 9), max_size=3), st.sampled_from([torch.uint8, torch.float32]))))
def test_arena_tensors_are_disjoint_and_free_their_memory(specs):
    old_arenas = set(pinned_memory._ARENAS)
    tensors = pinned_memory.allocate_pinned(specs, {torch.device("cpu")})
    assert [(list(tensor.shape), tensor.dtype) for tensor in tensors] == specs
    ranges = [(t.data_ptr(), t.data_ptr() + t.nbytes) for t in tensors if t.numel()]
    assert all(stop <= start and start % 16 == 0 for (_, stop), (start, _) in itertools.pairwise(ranges))
    del tensors
    assert set(pinned_memory._ARENAS) <= old_arenas


def test_option_has_no_effect_on_cpu_parameters(monkeypatch):
    monkeypatch.undo()
    params = runs.make_params()
    optimizer = AdamW(params, offload_state=True)
    runs.train(optimizer, params, [0])
    assert not any(map(pinned_memory.find_arena, runs.get_state_tensors(optimizer)))
