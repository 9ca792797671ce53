"""Per-parameter clipping, cautious weight decay, update statistics and `betas`, on every optimizer."""

import math
from dataclasses import dataclass

import pytest
import torch

from shardstep import AdamW, Muon, ShardedOptimizer
from shardstep.optim import options
from shardstep.optim.rule import Recipe, Rule
from tests.utils import runs
from tests.utils.optimizer_configs import ALL, DECLARATIONS, ONE_PER_OPTIMIZER

NAMES = [*ONE_PER_OPTIMIZER, "ustate", "costate", "muon"]
SHAPES = runs.SHAPES[:-1]


@pytest.mark.parametrize("max_grad_norm", [None, 50.0])
@pytest.mark.parametrize("name", ["adamw", "luminav", "muon"])
def test_per_parameter_clipping_matches_clip_grad_norm(name, max_grad_norm, device):
    actual, expected = runs.make_params(SHAPES, device), runs.make_params(SHAPES, device)
    optimizer = ALL[name](actual, eps=0.1, max_param_grad_norm=10.0, max_grad_norm=max_grad_norm)
    reference = ALL[name](expected, eps=0.1)
    for step in range(3):
        runs.train(optimizer, actual, [step])
        runs.set_gradients(expected, step)
        norm = torch.nn.utils.clip_grad_norm_(expected, max_grad_norm or math.inf)
        for param in expected:
            torch.nn.utils.clip_grad_norm_(param, 10.0)
        reference.step()
        torch.testing.assert_close(optimizer.grad_norm, norm)
    runs.assert_updates_close(actual, expected)


@pytest.mark.parametrize("name", ["turboadam", "costate", "muon"])
def test_parameter_with_nonfinite_norm_skips_alone(name, device):
    params = runs.make_params([(24, 48)] * 2, device)
    optimizer = ALL[name](params, max_param_grad_norm=math.inf)
    runs.train(optimizer, params, [0])

    def list_tensors():
        return [params[0], *filter(torch.is_tensor, optimizer.state[params[0]].values())]

    before = runs.clone_tensors(list_tensors())
    params[0].grad[3, 3] = math.nan
    optimizer.step()
    runs.assert_equal(list_tensors(), before)
    assert optimizer.state[params[1]]["step"] == 2 and params[1].isfinite().all() and optimizer.grad_norm.isnan()


def step_beside_undecayed_copy(name, device, **options):
    """Yield the optimizer, and each parameter's index, new value, old value and update without weight decay."""
    params, copies = runs.make_params(SHAPES, device), runs.make_params(SHAPES, device)
    optimizer, reference = ALL[name](params, lr=0.1, **options), ALL[name](copies, lr=0.1, weight_decay=0.0)
    for step in range(2):
        with torch.no_grad():
            torch._foreach_copy_(copies, params)
        before = runs.clone_tensors(params)
        runs.train(optimizer, params, [step])
        runs.train(reference, copies, [step])
        for index, (old, new) in enumerate(zip(before, runs.clone_tensors(copies), strict=True)):
            yield optimizer, index, params[index].detach().cpu().double(), old.double(), old.double() - new


@pytest.mark.parametrize("name", NAMES)
def test_cautious_weight_decay_matches_its_formula(name, device):
    for _, _, actual, old, update in step_beside_undecayed_copy(name, device, cautious_weight_decay=True):
        is_resolved = (update.abs() > 1e-6) | (update == 0)
        expected = old - update - 0.1 * 0.1 * old * (update * old >= 0)
        torch.testing.assert_close(actual[is_resolved], expected[is_resolved], rtol=0, atol=2e-6)


def compute_rms(tensor):
    return tensor.double().square().mean().sqrt().item()


@pytest.mark.parametrize("name", NAMES)
def test_update_statistics_match_float64(name, device):
    for optimizer, index, new, _, update in step_beside_undecayed_copy(name, device, track_update_stats=True):
        stats, grad = (
            list(optimizer.get_update_stats().values())[index],
            optimizer.param_groups[0]["params"][index].grad,
        )
        expected = {"grad_rms": compute_rms(grad), "update_rms": compute_rms(update), "weight_rms": compute_rms(new)}
        assert {key: value.item() for key, value in stats.items()} == pytest.approx(expected, rel=2e-5)
        assert {(value.device, value.dtype) for value in stats.values()} == {(grad.device, torch.float32)}


@pytest.mark.parametrize("declaration", ["qkv", "fused-experts"])
def test_statistics_span_all_declared_matrices(declaration, device):
    shape, matrices, _ = DECLARATIONS[declaration]
    (param,) = runs.make_params([shape], device)
    before = param.detach().clone()
    optimizer = Muon(
        [{"params": [("weight", param)], "matrices": matrices}], 0.1, algo="adamuon", track_update_stats=True
    )
    runs.train(optimizer, [param], [0])
    actual = [value.item() for value in optimizer.get_update_stats()["weight"].values()]
    assert actual == pytest.approx(list(map(compute_rms, [param.grad, param - before, param])), rel=2e-5)


def test_statistics_are_nan_without_a_step_and_raise_without_the_option():
    params = runs.make_params([(4,), (4,)])
    optimizer = AdamW(params, track_update_stats=True, skip_nonfinite=True)
    assert [stats["grad_rms"].isnan() for stats in optimizer.get_update_stats().values()] == [True, True]
    runs.train(optimizer, params, [0])
    for grad, expected in (None, [True, False]), (torch.full((4,), math.inf), [True, True]):
        params[0].grad = grad
        optimizer.step()
        assert [stats["weight_rms"].isnan() for stats in optimizer.get_update_stats().values()] == expected
    with pytest.raises(RuntimeError, match="track_update_stats=True"):
        AdamW(params).get_update_stats()


def test_statistics_keep_parameters_with_equal_names():
    groups = [{"params": [("weight", param)]} for param in runs.make_params([(4,), (4,)])]
    assert list(AdamW(groups, track_update_stats=True).get_update_stats()) == ["weight#0", "weight#1"]


@pytest.mark.parametrize(
    ("optimizer_class", "key", "option"),
    [
        (AdamW, "cautious_wd", "cautious_weight_decay"),
        (Muon, "fraction", "row_fraction"),
        (Muon, "muon_beta2", "betas"),
    ],
)
def test_group_keys_of_dion_raise(optimizer_class, key, option):
    with pytest.raises(ValueError, match=option):
        optimizer_class([{"params": runs.make_params([(4, 4)]), key: 0.5}])


def test_added_options_are_saved_only_if_set_and_can_be_assigned():
    params, expected = runs.make_params(), runs.make_params()
    added = {"cautious_weight_decay": True, "max_param_grad_norm": 1.0}
    optimizer, reference = (
        AdamW(params, cautious_weight_decay=False, max_param_grad_norm=None),
        AdamW(expected, **added),
    )
    assert optimizer.state_dict()["param_groups"][0].keys().isdisjoint(added)
    optimizer.step()
    optimizer.param_groups[0].update(added)
    runs.assert_equal(runs.train(optimizer, params), runs.train(reference, expected))
    resumed = AdamW(params)
    resumed.load_state_dict(optimizer.state_dict())
    assert resumed.param_groups[0].items() >= added.items()


@dataclass(frozen=True)
class SubtractBeta(Rule):
    name: str

    def __call__(self, step):
        step.descend(step.grad * step.hyperparameter(self.name))


class ThreeBetas(ShardedOptimizer):
    NAME, OPTIONS = "ThreeBetas", options.COMMON

    def __init__(self, params, lr=1.0, betas=(0.5, 0.25, 0.125), weight_decay=0.0, **common):
        super().__init__(params, self._own_options(locals()), common)

    def _recipe(self, layout, group, device):
        return Recipe("three", (SubtractBeta("beta3"),))


def test_number_of_betas_follows_the_constructor(device):
    param = torch.nn.Parameter(torch.zeros(1, device=device))
    param.grad, optimizer = torch.ones_like(param), ThreeBetas([param])
    optimizer.step()
    optimizer.param_groups[0]["betas"] = (0.0, 0.0, 0.5)
    optimizer.step()
    assert param.item() == -0.625
    for optimizer_class, betas, count in (ThreeBetas, (0.9, 0.9), 3), (AdamW, (0.9, 0.9, 0.9), 2), (Muon, [0.9], 2):
        with pytest.raises(ValueError, match=f"betas must be {count} numbers"):
            optimizer_class([param], betas=betas)
