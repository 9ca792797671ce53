"""Param groups, state and loading follow torch.optim, and a failure before the update changes nothing."""

import collections
import copy
import io
import itertools
import math
import sys

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

from shardstep import AdamW, Lion, LuminaV, Muon, TurboAdam
from shardstep.dist.sharding import ShardLayout
from shardstep.optim.executors import base
from tests.utils import runs
from tests.utils.optimizer_configs import ALL, ONE_PER_OPTIMIZER

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
SHAPES = [(8, 8), (8, 8)]


def make_stepped_optimizer(make_optimizer=AdamW, shapes=SHAPES, dtype=torch.float32, **options):
    params = runs.make_params(shapes, dtype=dtype)
    optimizer = make_optimizer(params, **options)
    runs.train(optimizer, params, [0])
    optimizer.zero_grad()
    return optimizer, params


def save_and_reload(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()))


def test_loading_keeps_constructor_clipping_skipping_and_master_weights():
    saved, params = make_stepped_optimizer(dtype=torch.bfloat16)
    resumed = AdamW(params, max_grad_norm=1.0, skip_nonfinite=True, master_weights=True)
    resumed.load_state_dict(saved.state_dict())
    runs.assert_equal([resumed.state[params[0]]["master_param"]], [params[0].float()])
    params[0].grad = torch.full_like(params[0], math.nan)
    resumed.step()
    assert resumed.skipped_steps == 1
    assert resumed.param_groups[0]["skip_nonfinite"]

    resumed.load_state_dict(make_stepped_optimizer(dtype=torch.bfloat16, max_grad_norm=5.0)[0].state_dict())
    assert resumed.param_groups[0]["max_grad_norm"] == 5.0


def test_loading_removes_keys_added_after_save():
    optimizer, _ = make_stepped_optimizer(lr=1e-7)
    snapshot = copy.deepcopy(optimizer.state_dict())
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 10)
    optimizer.load_state_dict(snapshot)
    assert optimizer.state_dict()["param_groups"] == snapshot["param_groups"]


MUON_OPTIONS = {
    "lr": 0.125,
    "betas": [0.5, 0.75],
    "nesterov": True,
    "ns_steps": 2,
    "ns_coefficients": [[1.5, -0.5, 0.0]],
    "seed": 3,
    "decay_1d": False,
    "block_size": 64,
}


@pytest.mark.parametrize(
    "options",
    [
        OmegaConf.create(MUON_OPTIONS | {"state_dtype": "bfloat16"}),
        {name: numpy.array(value)[()] for name, value in (MUON_OPTIONS | {"state_dtype": "torch.bfloat16"}).items()},
        MUON_OPTIONS | {"nesterov": 1, "ns_steps": 2.0, "decay_1d": 0, "block_size": 64.0, "state_dtype": "bfloat16"},
    ],
    ids=["omegaconf", "numpy", "other spellings"],
)
@pytest.mark.parametrize("destination", ["constructor", "group", "assignment"])
def test_config_file_values_behave_like_builtin_types(options, destination):
    expected_optimizer, expected = make_stepped_optimizer(Muon, **MUON_OPTIONS, state_dtype=torch.bfloat16)
    params = runs.make_params(SHAPES)
    group = {"params": params, **(options if destination == "group" else {})}
    optimizer = Muon([group], **(options if destination == "constructor" else {}))
    group.update(options if destination == "assignment" else {})
    runs.assert_equal(runs.train(optimizer, params, [0]), expected)
    (saved_group,) = save_and_reload(optimizer.state_dict())["param_groups"]
    (expected_group,) = expected_optimizer.state_dict()["param_groups"]
    assert repr(sorted(saved_group.items())) == repr(sorted(expected_group.items()))


def test_numeric_string_error_mentions_pyyaml():
    with pytest.raises(ValueError, match=r"lr .*PyYAML"):
        AdamW(runs.make_params(), lr="1e-3")


@pytest.mark.parametrize(
    ("optimizer_class", "name", "value", "is_accepted"),
    [
        (Muon, "fallback_lr", 1e-5, False),
        (AdamW, "execution", "torch", False),
        (AdamW, "grad_norm_group", False, False),
        (Lion, "maximize", True, False),
        (TurboAdam, "betas", (0.99, 0.9), False),
        (AdamW, "decay_1d", 1, True),
        (AdamW, "master_weights", 0, True),
        (AdamW, "seed", 1337.0, True),
        (AdamW, "lr_scale", numpy.float64(0.5), True),
    ],
)
def test_assigned_option_raises_in_step_or_round_trips(optimizer_class, name, value, is_accepted):
    optimizer, params = make_stepped_optimizer(optimizer_class)
    optimizer.param_groups[0][name] = value
    if not is_accepted:
        with pytest.raises(ValueError, match=name):
            runs.train(optimizer, params, [1])
        assert optimizer.state[params[0]]["step"] == 1
        return
    runs.train(optimizer, params, [1])
    resumed = optimizer_class(params)
    resumed.load_state_dict(save_and_reload(optimizer.state_dict()))
    assert resumed.param_groups[0][name] == value


@pytest.mark.parametrize("first_class", [torch.optim.AdamW, AdamW])
def test_groups_can_be_reused_from_another_optimizer(first_class):
    params = runs.make_params(SHAPES)
    groups = [{"params": params}]
    first, second = first_class(groups), LuminaV(groups)
    runs.train(second, params, [0])
    resumed = LuminaV(params)
    resumed.load_state_dict(save_and_reload(second.state_dict()))
    assert resumed.state[params[0]]["step"] == 1
    if first_class is AdamW:
        assert first.state_dict()["param_groups"][0]["shardstep_optimizer"] == "AdamW"


@pytest.mark.parametrize("name", ONE_PER_OPTIMIZER)
def test_wrapper_state_entries_are_kept_saved_and_loaded(name):
    params = runs.make_params()
    optimizer = ALL[name](params)
    optimizer.state[params[3]]["slow_param"] = params[3].detach().half()
    runs.train(optimizer, params, [0])
    plan = optimizer._plan
    optimizer.state[params[3]].update(average=torch.ones(3), lookahead_step=7)
    runs.assert_equal(runs.train(optimizer, params, [1, 2]), runs.run_optimizer(ALL[name]))
    assert optimizer._plan is plan
    resumed = ALL[name](params)
    resumed.load_state_dict(save_and_reload(optimizer.state_dict()))
    torch.testing.assert_close(dict(resumed.state[params[3]]), dict(optimizer.state[params[3]]), rtol=0, atol=0)


@given(order=st.permutations(range(3)), swaps_moments=st.booleans())
def test_loading_permuted_aliases_of_live_state(order, swaps_moments):
    params = runs.make_params([(4, 4)] * 3)
    optimizer = AdamW([{"params": [param], "lr": torch.tensor(0.1 * n)} for n, param in enumerate(params, 1)])
    for step in range(3):
        runs.set_gradients(params, step, missing_indices=range(step))
        optimizer.step()
    saved = optimizer.state_dict()
    saved["state"] = {index: saved["state"][source] for index, source in enumerate(order)}
    saved["param_groups"] = [saved["param_groups"][source] | {"params": [index]} for index, source in enumerate(order)]
    if swaps_moments:
        first = saved["state"][0]
        first["exp_avg"], first["exp_avg_sq"] = first["exp_avg_sq"], first["exp_avg"].T
    expected = copy.deepcopy(saved)
    optimizer.load_state_dict(saved)
    torch.testing.assert_close(optimizer.state_dict()["state"], expected["state"], rtol=0, atol=0)
    assert [group["lr"] for group in optimizer.param_groups] == [group["lr"] for group in expected["param_groups"]]


@pytest.mark.parametrize("step_count", [math.nan, -1, math.inf, 1.5])
def test_invalid_step_count_raises(step_count):
    optimizer, params = make_stepped_optimizer()
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][1]["step"].fill_(step_count)
    with pytest.raises(ValueError, match="'step'"):
        optimizer.load_state_dict(saved)
    assert optimizer.state[params[1]]["step"] == 1


@pytest.mark.parametrize("optimizer_class", [Lion, AdamW, TurboAdam])
def test_group_without_saved_options_raises(optimizer_class):
    model = nn.ParameterList(runs.make_params([(4,)] * 3))
    params = list(model)
    saved = optimizer_class([{"params": params[:2]}, {"params": params[2:]}])
    resumed = optimizer_class([{"params": params[:1]}, {"params": params[1:]}])
    with pytest.raises(ValueError, match="group 0 has no saved options"):
        set_optimizer_state_dict(model, resumed, get_optimizer_state_dict(model, saved))


def test_dcp_restores_new_optimizer_or_raises(tmp_path):
    saved, _ = make_stepped_optimizer()
    dcp.save({"optimizer": saved}, checkpoint_id=tmp_path)
    resumed = AdamW(runs.make_params(SHAPES))
    state_dict = resumed.state_dict()
    resumed.load_state_dict(state_dict)
    assert save_and_reload(resumed.state_dict())["state"] == {}
    assert not resumed.state
    dcp.load({"optimizer": state_dict}, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match="restored no optimizer state"):
        resumed.load_state_dict(state_dict)
    dcp.load({"optimizer": resumed}, checkpoint_id=tmp_path)
    runs.assert_equal(runs.get_state_tensors(resumed), runs.get_state_tensors(saved))


def test_dcp_restores_optimizer_with_wrapper_state(tmp_path):
    def make_wrapped():
        model = nn.ParameterList(runs.make_params(SHAPES))
        optimizer = AdamW(model.parameters())
        for param in model:
            optimizer.state[param]["average"] = torch.rand(8, 8)
        return model, optimizer

    (model, saved), (resumed_model, resumed) = make_wrapped(), make_wrapped()
    runs.train(saved, list(model))
    dcp.save(get_optimizer_state_dict(model, saved), checkpoint_id=tmp_path)
    state_dict = get_optimizer_state_dict(resumed_model, resumed)
    dcp.load(state_dict, checkpoint_id=tmp_path)
    set_optimizer_state_dict(resumed_model, resumed, state_dict)
    runs.assert_equal(runs.get_state_tensors(resumed), runs.get_state_tensors(saved))


def test_user_group_keys_keep_their_types():
    optimizer, _ = make_stepped_optimizer()
    extras = {"compute_dtype": torch.bfloat16, "history": collections.deque([1.0], maxlen=3)}
    optimizer.param_groups[0].update(extras)
    resumed = AdamW(runs.make_params(SHAPES))
    resumed.load_state_dict(optimizer.state_dict())
    assert repr({name: resumed.param_groups[0][name] for name in extras}) == repr(extras)


def test_single_vector_group_is_not_detected_as_flat_parameter():
    matrix, vector, added = params = runs.make_params([(16, 16), (16,), (24,)])
    optimizer = Muon([{"params": [matrix]}, {"params": [vector]}])
    optimizer.param_groups.reverse()
    optimizer.param_groups.append({**optimizer.param_groups[0], "params": [added]})
    runs.assert_equal(runs.train(optimizer, params), runs.run_optimizer(Muon, [(16, 16), (16,), (24,)]))


def test_first_step_with_zero_lr_and_zero_gradients_is_counted():
    def train(optimizer_class):
        params = runs.make_params(SHAPES)
        optimizer = optimizer_class(params, lr=0.0)
        for param in params:
            param.grad = torch.zeros_like(param)
        optimizer.step()
        optimizer.param_groups[0]["lr"] = 0.01
        return runs.train(optimizer, params)

    runs.assert_updates_close(train(AdamW), train(torch.optim.AdamW))


@pytest.mark.parametrize("restart", ["rebuild", "rebuild with a seed", "clear the state"])
def test_rounding_stays_unbiased_when_the_step_count_restarts(restart):
    param = nn.Parameter(torch.ones(4096, dtype=torch.bfloat16))
    param.grad = -torch.ones_like(param)
    optimizer = Lion([param], lr=2**-10)
    for _ in range(48):
        optimizer.step()
        if restart == "clear the state":
            optimizer.state.clear()
        else:
            optimizer = Lion([param], lr=2**-10, **({"seed": 5} if "seed" in restart else {}))
    # Each step moves an element by one bf16 spacing with probability 1 / 8.
    assert ((param.float() - 1) * 2**7).var().item() == pytest.approx(48 / 8 * 7 / 8, rel=0.1)


def test_rebuilt_optimizer_resumes_bitwise():
    _, params = make_stepped_optimizer(dtype=torch.bfloat16)
    rebuilt = AdamW(params)
    copies = [nn.Parameter(param.detach().clone()) for param in runs.train(rebuilt, params, [1])]
    resumed = AdamW(copies)
    resumed.load_state_dict(save_and_reload(rebuilt.state_dict()))
    runs.assert_equal(runs.train(resumed, copies, [2]), runs.train(rebuilt, params, [2]))


STRIDED_VIEWS = st.tuples(st.integers(0, 12), st.tuples(*[st.integers(1, 3)] * 2), st.tuples(*[st.integers(0, 7)] * 2))


@given(st.lists(STRIDED_VIEWS, min_size=1, max_size=3))
def test_views_raise_if_and_only_if_they_overlap(views):
    memory, indices = torch.zeros(48), torch.arange(48)
    params = [nn.Parameter(memory.as_strided(shape, strides, offset)) for offset, shape, strides in views]
    used = torch.cat([indices.as_strided(shape, strides, offset).flatten() for offset, shape, strides in views])
    for param in params:
        param.grad = torch.ones(param.shape)
    if len(used.unique()) < len(used):
        with pytest.raises(ValueError, match="share memory"):
            Lion(params, lr=1.0).step()
        assert not memory.any()
    else:
        Lion(params, lr=1.0).step()
        assert torch.equal(memory, -torch.isin(indices, used).float())


def test_moments_that_share_memory_raise():
    optimizer, params = make_stepped_optimizer()
    optimizer.state[params[0]]["exp_avg_sq"] = optimizer.state[params[0]]["exp_avg"]
    with pytest.raises(ValueError, match=r"'exp_avg_sq'.* share memory"):
        runs.train(optimizer, params, [1])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("muon", {}, "'nadamw' in place of 'muon'"),
        ("turboadam", {}, "in place of"),
        ("lion-8", {}, "in place of"),
        ("luminav", {}, "norms"),
        ("adamw", {"decay_1d": False}, "weight decay"),
        ("adamw", {"max_grad_norm": 1.0}, None),
        ("lion", {}, None),
    ],
)
def test_flat_parameter_raises_if_it_changes_update(name, options, message):
    params = runs.make_params([(64, 80), (37,)])
    optimizer = ALL[name](params, **options)
    flat = nn.Parameter(nn.utils.parameters_to_vector(params).detach())
    flat.grad = torch.cat([runs.make_grad(param, index, 0).flatten() for index, param in enumerate(params)])
    optimizer.param_groups[0]["params"] = [flat]
    if message:
        with pytest.raises(ValueError, match=f"{message}.*FSDP2"):
            optimizer.step()
    else:
        optimizer.step()
        expected = runs.run_optimizer(ALL[name], [(64, 80), (37,)], steps=1, **options)
        torch.testing.assert_close(flat, nn.utils.parameters_to_vector(expected))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_keyboard_interrupt_in_planning_keeps_loaded_state():
    saved = make_stepped_optimizer()[0].state_dict()
    planning_modules = {
        f"shardstep.optim.{name}"
        for name in ("planning.step_plan", "planning.planner", "state.allocation", "observable_dict")
    }

    def raise_interrupt(frame, event, _):
        if event == "call" and frame.f_globals["__name__"] in planning_modules and next(call_indices) == target_index:
            raise KeyboardInterrupt

    for target_index in itertools.count():
        params, call_indices = runs.make_params(SHAPES), itertools.count()
        optimizer = AdamW(params)
        optimizer.load_state_dict(saved)
        sys.setprofile(raise_interrupt)
        try:
            optimizer.step()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        torch.testing.assert_close(optimizer.state_dict()["state"], saved["state"], rtol=0, atol=0)
        runs.train(optimizer, params, [1])
        assert optimizer.state[params[1]]["step"] == 2
        if next(call_indices) <= target_index:
            break
    assert target_index > 50


def raise_out_of_memory(*_):
    raise torch.OutOfMemoryError


def test_failed_workspace_allocation_changes_nothing(monkeypatch):
    optimizer, params = make_stepped_optimizer(Muon, [(16,), (16, 16)])
    before = runs.clone_tensors([*params, *runs.get_state_tensors(optimizer)])
    monkeypatch.setattr(base.DeviceContext, "allocate_workspace", raise_out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        runs.train(optimizer, params, [1])
    runs.assert_equal([*params, *runs.get_state_tensors(optimizer)], before)


@pytest.mark.parametrize("action", ["step", "load"])
def test_failed_state_allocation_changes_nothing(action, monkeypatch):
    saved, params = make_stepped_optimizer(lr=0.5)
    optimizer, allocators = AdamW(params), iter([ShardLayout.wrap_local] * 3 + [raise_out_of_memory])
    monkeypatch.setattr(ShardLayout, "wrap_local", lambda *args: next(allocators)(*args))
    with pytest.raises(torch.OutOfMemoryError):
        optimizer.step() if action == "step" else optimizer.load_state_dict(saved.state_dict())
    assert not optimizer.state
    assert optimizer.param_groups[0]["lr"] == 1e-3


def test_constructing_and_loading_in_inference_mode():
    expected_optimizer, expected = make_stepped_optimizer(max_grad_norm=1.0)
    params = [nn.Parameter(param.detach().clone()) for param in expected]
    with torch.inference_mode():
        optimizer = AdamW(params, max_grad_norm=1.0)
        optimizer.load_state_dict(expected_optimizer.state_dict())
    runs.assert_equal(runs.train(optimizer, params, [1]), runs.train(expected_optimizer, expected, [1]))
