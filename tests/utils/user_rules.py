"""Custom update rules, and checks that compare them with the same expressions on tensors."""

import itertools
import math
from dataclasses import dataclass

import torch

from shardstep import Muon, ShardedOptimizer
from shardstep.dist.matrix.splits import MatrixLayout
from shardstep.kernels import ops
from shardstep.kernels.program import partition_graph
from shardstep.optim import options
from shardstep.optim.rule import MatrixSpec, Recipe, Rule

from . import reference, runs

GRADIENT = [3.0, -2.0, 0.0, 0.5]
# Functions of the gradient and the step count, which is 1.
EXPRESSIONS = {
    "equality": lambda g, t: g * (t == 1) + 2.0 * (g == 3) + 4.0 * (g != 0) + 8.0 * (g == g * t),
    "order": lambda g, t: 1.0 * (g >= 0) + 2.0 * (g <= -2) + 4.0 * ~(g > 0),
    "integer powers": lambda g, t: g**2 + g**3 + g**0 + (g + 4) ** -2,
    "traced exponents": lambda g, t: g ** (t + 2) + g ** (t + 1) + g ** (t - 1) + (-0.5) ** t + 2**g,
    "fractional power": lambda g, t: g**0.5,
}


@dataclass(frozen=True)
class UserRule(Rule):
    function: object

    def __call__(self, step):
        self.function(step)


class UserOptimizer(ShardedOptimizer):
    NAME, OPTIONS = "UserOptimizer", options.COMMON

    def __init__(self, params, function, lr=1.0, betas=(0.9, 0.0), weight_decay=0.0, **common):
        self.function = function
        super().__init__(params, self._own_options(locals()), common)

    def _recipe(self, layout, group, device):
        return Recipe("user", (UserRule(self.function),))


def run_rule(function, device="cpu", **options):
    """Return the update of one step."""
    param = torch.nn.Parameter(torch.zeros(len(GRADIENT), device=device))
    param.grad = torch.tensor(GRADIENT, device=device)
    UserOptimizer([param], function, **options).step()
    return -param.detach().cpu()


def check_expression(name, device="cpu", **options):
    actual = run_rule(lambda step: step.descend(EXPRESSIONS[name](step.grad, step.count)), device, **options)
    torch.testing.assert_close(actual, EXPRESSIONS[name](torch.tensor(GRADIENT), torch.tensor(1.0)), equal_nan=True)


def check_boolean_arithmetic(device="cpu", **options):
    def apply(step):
        is_positive, is_large = step.grad > 0, abs(step.grad) > 1
        step.descend((is_positive + is_large) * 10 + (1 - is_positive) + ops.to_int(step.grad) / 2)

    assert run_rule(apply, device, **options).tolist() == [21.5, 10.0, 1.0, 10.0]


@dataclass(frozen=True)
class FactoredRule(Rule):
    def __call__(self, step):
        squares, beta = step.grad * step.grad + 1e-30, step.hyperparameter("beta1")
        rows = step.average("row_avg", ops.row_mean(squares), beta)
        columns = step.average("column_avg", ops.column_mean(squares), beta)
        update = step.grad * ops.rsqrt(rows / (ops.total(rows) / ops.constant("row_count"))) * ops.rsqrt(columns)
        rms = ops.sqrt(ops.total(update * update) / ops.constant("numel"))
        step.descend(step.lr * update / ops.maximum(rms, 1.0))


class Factored(ShardedOptimizer):
    NAME, OPTIONS = "Factored", options.COMMON

    def __init__(self, params, lr=0.01, betas=(0.9,), weight_decay=0.1, **common):
        super().__init__(params, self._own_options(locals()), common)

    def _recipe(self, layout, group, device):
        return Recipe("factored", (FactoredRule(),))


@dataclass(frozen=True)
class UserUpdateRule(UserRule):
    advances = False


class CustomMuon(Muon):
    def __init__(self, params, before=None, after=None, **options):
        self.before, self.after = before, after
        super().__init__(params, ns_dtype=torch.float32, **options)

    def _make_input_rule(self, spec, group):
        return self.before and UserRule(self.before)

    def _make_update_rule(self, spec, group):
        return UserUpdateRule(self.after) if self.after else super()._make_update_rule(spec, group)


def check_custom_muon(params, **options):
    """The rule before centers the momentum's columns and adds a global mean. The rule after masks by the gradient."""

    def store_centered(step):
        m = step.average("momentum_buffer", step.grad, step.hyperparameter("momentum"))
        step.store_matrix(m - ops.column_mean(m) + ops.total(abs(m)) / ops.constant("numel"))

    def apply_cautiously(step):
        orthogonal = step.load_matrix()
        step.descend(ops.where(orthogonal * step.grad > 0, orthogonal, 0.0) * step.lr * ops.constant("scale"))

    (param,) = params
    expected, m = runs.get_full_tensor(param).double(), 0.0
    for step in range(2):
        grad = runs.make_grad(param, 0, step).double()
        m = 0.95 * m + 0.05 * grad
        orthogonal = reference.apply_polynomial(m - m.mean(0) + m.abs().mean())
        expected = expected - 0.01 * 0.2 * max(m.shape) ** 0.5 * orthogonal * (orthogonal * grad > 0)
    runs.train(CustomMuon(params, store_centered, apply_cautiously, lr=0.01, **options), params, range(2))
    runs.assert_updates_close(params, [expected])


@dataclass(frozen=True)
class StageGrad(Rule):
    def __call__(self, step):
        step.store_matrix(step.grad)


@dataclass(frozen=True)
class ApplyStaged(Rule):
    advances = False

    def __call__(self, step):
        step.descend(step.load_matrix() * ops.constant("scale"))


class FlipBatch:
    """A `MatrixBatch` that reverses the rows and columns of each matrix in place, which no shard can do alone."""

    def __init__(self, shapes):
        *offsets, self.workspace_numel = itertools.accumulate(map(math.prod, shapes), initial=0)
        self.shapes, self.input_offsets = shapes, [0] * len(shapes)
        self.output_offsets = [(offset, shape[1]) for offset, shape in zip(offsets, shapes, strict=True)]

    def run(self, workspace):
        for (offset, _), shape in zip(self.output_offsets, self.shapes, strict=True):
            matrix = workspace.view(torch.float32).narrow(0, offset, math.prod(shape))
            matrix.copy_(matrix.flip(0))


@dataclass(frozen=True)
class FlipTransform:
    dtype = input_dtype = torch.float32

    def estimate_cost(self, row_count, column_count):
        return row_count * column_count

    def get_workspace_numel(self, row_count, column_count):
        return row_count * column_count

    def make_batch(self, shapes, backend):
        return FlipBatch(shapes)

    def trace_input_program(self, parameter):
        source = ops.load(ops.Field("source", torch.float32))
        return partition_graph(stores=((ops.Field("target", torch.float32), source * 2.0),))

    def compute_constants(self, parameter, shape):
        return {"scale": 1 / shape[0]}


class FlipOptimizer(UserOptimizer):
    def _recipe(self, layout, group, device):
        spec = MatrixSpec(MatrixLayout.from_shape(layout.shape))
        return Recipe("flip", (StageGrad(), ApplyStaged()), matrix_spec=spec, matrix_transform=FlipTransform())


def check_matrix_transform(params, **options):
    expected = [
        runs.get_full_tensor(param) - runs.make_grad(param, index, 0).flip(0, 1) * 2 / len(param)
        for index, param in enumerate(params)
    ]
    runs.train(FlipOptimizer(params, None, **options), params, [0])
    torch.testing.assert_close(runs.clone_tensors(params), expected)
