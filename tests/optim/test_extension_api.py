"""A custom rule computes the same as its expression on tensors, or raises when it is traced."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from shardstep import Muon
from shardstep.kernels import ops
from shardstep.optim.rule import Recipe, Rule
from tests.optim.algorithms.muon import row_cases
from tests.utils import runs, user_rules


@pytest.mark.parametrize("name", user_rules.EXPRESSIONS)
def test_operators_match_tensor_operators(name, device):
    user_rules.check_expression(name, device)


def test_boolean_and_integer_arithmetic_matches_python(device):
    user_rules.check_boolean_arithmetic(device)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda step: (step.descend(step.grad), step.descend(step.grad)), r"descend\(\) twice"),
        (lambda step: [step.average("m", step.grad, step.hyperparameter("beta1")) for _ in range(2)], "'m' twice"),
        (lambda step: step.descend(step.grad if step.count == 1 else -step.grad), "ops.where"),
        (lambda step: step.descend(step.grad * step.hyperparameter("momentum")), "hyperparameter 'momentum'"),
        (lambda step: step.lr * step.grad, r"call step.descend\(\)"),
        (lambda step: step.counters.update(norm=step.grad), "ops.total"),
        (lambda step: step.descend(step.grad * ops.counter("scale")), "never assigns"),
        (lambda step: step.descend(step.load_moment("step")), "reserved"),
        (lambda step: step.descend(step.grad * math.sqrt(step.lr)), "ops.sqrt"),
        (lambda step: step.descend(step.grad * ops.constant("size")), r"ops.constant\('size'\).*'numel'"),
        (lambda step: step.descend(ops.clamp(step.grad, 0, None)), r"ops.maximum\(x, low\)"),
        (lambda step: step.descend(step.grad.sqrt()), r"no attribute 'sqrt'.*ops.sqrt\(x\)"),
        (lambda step: step.descend(step.grad.abs_()), r"write abs\(x\)"),
        (lambda step: step.descend(torch.sign(step.grad)), r"torch's sign\(\).*ops.sign\(x\)"),
        (lambda step: step.descend(step.grad / torch.linalg.norm(step.grad)), "ops.total"),
        (lambda step: step.descend(step.grad * torch.tensor(2.0)), "a number, not Tensor"),
        (lambda step: step.descend(step.grad * ops.sqrt(2.0)), "Python's math"),
        (lambda step: step.store_moment("m", step.lr), r"step.counters\['m'\]"),
        (lambda step: step.store_matrix(step.grad), "no matrix_transform"),
        (lambda step: step.descend(ops.row_sum(ops.row_sum(step.grad))), "ops.row_sum needs an element-wise value"),
        (lambda step: step.store_moment("v", ops.row_sum(step.load_moment("v"))), "Pass the same level"),
        (lambda step: step.descend(ops.row_sum(step.grad)), r"shape \(4,\): row and column values need 2 dims"),
    ],
)
def test_untraceable_rule_raises(function, message):
    with pytest.raises((AttributeError, TypeError, ValueError), match=message):
        user_rules.run_rule(function)


def test_exp_and_log_match_torch(device):
    actual = user_rules.run_rule(lambda step: step.descend(ops.log(ops.exp(step.grad) + 1.0)), device)
    torch.testing.assert_close(actual, torch.tensor(user_rules.GRADIENT).exp().log1p())


@pytest.mark.parametrize(("decay_1d", "expected"), [(True, 0.25), (False, 0.0)])
def test_step_weight_decay_follows_decay_1d(decay_1d, expected):
    def apply(step):
        step.descend(step.grad * 0.0 + step.weight_decay, lr=0.0)

    assert user_rules.run_rule(apply, weight_decay=0.25, decay_1d=decay_1d).tolist() == [expected] * 4


def test_numpy_scalars_work_like_numbers():
    actual = user_rules.run_rule(lambda step: step.descend(np.float32(2) * step.grad + np.int64(1)))
    assert actual.tolist() == [2 * value + 1 for value in user_rules.GRADIENT]


@dataclass
class MutableRule(Rule):
    def __call__(self, step):
        step.descend(step.grad)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (Recipe("x", user_rules.FactoredRule()), r"not a tuple; write Recipe\('x', \(rule,\)\)"),
        (Recipe("x", (user_rules.FactoredRule,)), "pass an instance"),
        (Recipe("x", (MutableRule(),)), "frozen=True"),
        (Recipe("x", (user_rules.FactoredRule(),) * 2), "has 2 rules, and needs 1"),
        (Recipe("x", (user_rules.ApplyStaged(),)), "0 of its rules increment the step count"),
        (user_rules.FactoredRule(), "return Recipe"),
    ],
)
def test_invalid_recipe_raises(recipe, message, monkeypatch):
    monkeypatch.setattr(user_rules.Factored, "_recipe", lambda *_: recipe)
    with pytest.raises(ValueError, match=message):
        runs.run_optimizer(user_rules.Factored, [(4, 4)])


def test_factored_second_moment_matches_reference(device):
    params = runs.make_params([(70, 72), (5, 3, 3), (1, 7), (7, 1), (0, 8)], device)
    optimizer = user_rules.Factored(params, max_grad_norm=100.0)
    row_cases.check_against_reference(optimizer, params)
    assert [optimizer.state[params[1]][name].shape for name in ("row_avg", "column_avg")] == [(5,), (9,)]


def test_dependent_reductions_with_conditions_and_counters():
    def apply(step):
        centered = step.grad - ops.row_mean(step.grad)
        is_large = ops.column_sum(centered * centered) > 5.0
        step.counters["large_count"] = ops.total(ops.to_float(is_large)) + ops.total(ops.row_sum(step.grad > 0))
        step.descend(ops.where(is_large, centered, 0.0) + step.count)

    param = torch.nn.Parameter(torch.zeros(6, 9))
    optimizer = user_rules.UserOptimizer([param], apply)
    runs.train(optimizer, [param], [0])
    centered = param.grad - param.grad.mean(1, keepdim=True)
    is_large = centered.square().sum(0) > 5
    assert 0 < is_large.sum() < 9
    torch.testing.assert_close(-param.detach(), centered * is_large + 1)
    assert optimizer.state[param]["large_count"] == is_large.sum() + (param.grad > 0).sum()


def test_custom_rules_before_and_after_orthogonalization(device):
    user_rules.check_custom_muon(runs.make_params([(22, 16)], device))


def test_custom_update_rule_receives_zeros_in_unselected_rows():
    (param,) = params = runs.make_params([(16, 8)])
    optimizer = user_rules.CustomMuon(
        params, after=lambda step: step.descend(ops.sign(step.load_matrix())), row_fraction=0.25
    )
    change = runs.clone_tensors(params)[0] - runs.train(optimizer, params, [0])[0]
    is_selected = param.grad.abs().sum(1) >= param.grad.abs().sum(1).topk(4).values[-1]
    torch.testing.assert_close(change.abs(), is_selected.float().unsqueeze(1).expand(16, 8))


def store_grad(step):
    step.store_matrix(step.grad)


def count_and_descend(step):
    step.counters["norm"] = ops.total(step.load_matrix())
    step.descend(step.load_matrix())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"before": lambda step: step.average("m", step.grad, step.lr)}, r"before .* must call step.store_matrix"),
        ({"before": lambda step: step.store_matrix(step.load_matrix())}, r"before .* not the other"),
        ({"before": lambda step: (store_grad(step), store_grad(step))}, r"store_matrix\(\) twice"),
        ({"after": lambda step: step.descend(step.grad)}, r"after .* must call step.load_matrix"),
        ({"after": count_and_descend}, "cannot assign step.counters"),
        ({"before": store_grad, "row_fraction": 0.5}, "use row_fraction=1"),
        ({"before": store_grad, "momentum_bits": 8}, r"quantize the moments \['momentum_buffer'\]"),
    ],
)
def test_invalid_custom_muon_raises(options, message):
    params = runs.make_params([(32, 128)])
    with pytest.raises(ValueError, match=message):
        runs.train(user_rules.CustomMuon([{"params": params, "matrices": {"rows": 2}}], **options), params)


def make_muon_with_update(compute_update, shape, matrices):
    @dataclass(frozen=True)
    class Update(Rule):
        advances = False

        def __call__(self, step):
            step.descend(compute_update(step, step.load_matrix()))

    class CustomMuon(Muon):
        def _make_update_rule(self, spec, group):
            return Update()

    param = torch.nn.Parameter(torch.zeros(shape))
    return CustomMuon([{"params": [param], "matrices": matrices}]), param


@pytest.mark.parametrize(("shape", "matrices"), [((48, 16), {"rows": [32, 8, 8]}), ((4, 8, 16), {"stack": 1})])
def test_mean_after_orthogonalization_is_over_one_matrix(shape, matrices):
    optimizer, param = make_muon_with_update(
        lambda _, x: x * ops.rsqrt(ops.total(x * x) / ops.constant("numel")), shape, matrices
    )
    runs.train(optimizer, [param], [0])
    assert param.square().mean().item() == pytest.approx(1, rel=1e-5)
    assert "CustomMuon" in optimizer.summary()


@pytest.mark.parametrize(
    ("compute_update", "message"),
    [
        (lambda step, x: x + step.load_moment("typo"), "no rule stores"),
        (lambda step, x: x * ops.total(step.lr), "varies"),
    ],
)
def test_rule_that_would_compute_nothing_raises(compute_update, message):
    optimizer, param = make_muon_with_update(compute_update, (8, 8), {"rows": 2})
    with pytest.raises(ValueError, match=message):
        runs.train(optimizer, [param], [0])
