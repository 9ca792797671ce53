"""The Triton backend in Triton's interpreter, which must be enabled before Triton is imported."""

import math

import pytest
import torch

from shardstep import AdamW, Lion, Muon, TurboAdam
from shardstep.kernels.newton_schulz import coefficients, symmetric_matmul, symmetric_matmul_triton
from shardstep.kernels.newton_schulz.symmetric_matmul import Epilogue
from tests.optim.algorithms.muon import row_cases
from tests.utils import golden, runs, user_rules
from tests.utils.optimizer_configs import ALL, DECLARATIONS, WITHOUT_ROW_SELECTION
from tests.utils.runs import make_strided_params

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


def assert_backends_agree(make_optimizer, tolerance=2e-4, **options):
    actual, expected = (
        runs.run_optimizer(make_optimizer, execution=execution, steps=2, **options) for execution in ("triton", "torch")
    )
    runs.assert_updates_close(actual, expected, tolerance)


@pytest.mark.parametrize(
    "name", ["adabelief_decay", "lion_gaps", "luminav_fused", "luminav_fp16_master", "luminav_nonfinite"]
)
def test_matches_upstream(name):
    golden.check_trajectory(name, "cpu", last_step=2, execution="triton")


@pytest.mark.parametrize("name", WITHOUT_ROW_SELECTION)
def test_matches_eager_backend(name):
    assert_backends_agree(ALL[name], max_grad_norm=5.0, shapes=[(64, 80), (40, 17), ()])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_matches_eager_backend(dtype):
    assert_backends_agree(AdamW, tolerance=0.02, lr=0.01, dtype=dtype, shapes=[(3000,), (37,)])


@pytest.mark.parametrize("bits", [2, 3, 4, 6, 8])
def test_quantized_codes_match_eager_backend(bits):
    states = []
    for execution in ("triton", "torch"):
        params = runs.make_params([(33, 256)])
        optimizer = TurboAdam(params, v_bits=bits, execution=execution)
        runs.train(optimizer, params, [0, 1])
        states.append(runs.get_state_tensors(optimizer))
    for actual, expected in zip(*states, strict=True):
        is_equal = (
            torch.isclose(actual, expected, rtol=1e-5, atol=0) if actual.is_floating_point() else actual == expected
        )
        assert is_equal.float().mean() > 0.99


@pytest.mark.parametrize("name", ["lion", "lion-8"])
def test_strided_parameters_and_misaligned_gradients(name):
    params, paddings = make_strided_params("cpu", torch.bfloat16)
    optimizer = ALL[name](params, execution="triton")
    for step in range(2):
        runs.set_gradients(params, step)
        for param in params:
            param.grad = param.grad.new_empty(param.numel() + step)[step:].view_as(param).copy_(param.grad)
        optimizer.step()
    runs.assert_equal(params, runs.run_optimizer(ALL[name], [p.shape for p in params], dtype=torch.bfloat16, steps=2))
    assert not any(padding.any() for padding in paddings)


def test_skipping_and_missing_gradients():
    params = runs.make_params([(8, 8), (9,)])
    optimizer = Lion(params, skip_nonfinite=True, execution="triton")
    runs.set_gradients(params, 0)
    params[1].grad[8] = math.inf
    optimizer.step()
    runs.assert_equal(params, runs.make_params([(8, 8), (9,)]))
    params[1].grad = None
    optimizer.step()
    assert [optimizer.state[p]["step"] for p in params] == [1, 0]
    assert optimizer.skipped_steps == 1


@pytest.mark.parametrize("coefficients", ["quintic", "fast"])
def test_symmetric_matmul_matches_eager_backend(coefficients):
    shapes = [(20, 50), (150, 130), (130, 201), (16, 16)]
    assert_backends_agree(Muon, tolerance=0.03, ns_dtype=torch.float16, ns_coefficients=coefficients, shapes=shapes)


@pytest.mark.parametrize("case", ["grouped-queries", "fused-experts"])
def test_declared_matrices_match_eager_backend(case):
    shape, declaration, _ = DECLARATIONS[case]
    assert_backends_agree(
        lambda p, **options: ALL["adamuon"]([{"params": p, "matrices": declaration}], **options), shapes=[shape]
    )


def test_symmetric_matmul_without_restart(monkeypatch):
    monkeypatch.setattr(coefficients, "_MIN_SIZE_WITHOUT_RESTART", 139)
    assert_backends_agree(Muon, tolerance=0.03, ns_dtype=torch.float16, ns_coefficients="fast", shapes=[(139, 300)])


@pytest.mark.parametrize("transposed", [False, True])
def test_pointer_loads_mask_padding(transposed, monkeypatch):
    monkeypatch.setattr(symmetric_matmul_triton, "get_capability", lambda _: (8, 0))
    monkeypatch.setattr(symmetric_matmul_triton, "_prepare_launch", symmetric_matmul_triton._prepare_launch.__wrapped__)

    def make_padded(rows, columns):
        return torch.full((2, rows, columns + -columns % 8), math.nan, dtype=torch.float16)[..., :columns]

    x = make_padded(75, 131).mT if transposed else make_padded(131, 75)
    x.copy_(torch.randn(x.shape))
    addend, out = make_padded(131, 131).copy_(x.float() @ x.float().mT), make_padded(131, 131)
    symmetric_matmul_triton.multiply_symmetric(x, x, out, Epilogue(0.5, 2.0, 3.0, addend))
    torch.testing.assert_close(out, (0.5 * x.float() @ x.float().mT + 2 * addend + 3 * torch.eye(131)).half())


def test_wide_tiling_writes_result_and_rounding_residual(monkeypatch):
    monkeypatch.setattr(symmetric_matmul_triton, "select_tiling", lambda *_: symmetric_matmul_triton.WIDE_TILING)
    x = torch.randn(2, 392, 72).half()
    out, residual = torch.full((2, 2, 392, 392), math.nan, dtype=torch.float16)
    symmetric_matmul_triton.multiply_symmetric(x, x, out, Epilogue(0.5, identity=3, rounding_residual=residual))
    expected = 0.5 * x.float() @ x.float().mT + 3 * torch.eye(392)
    torch.testing.assert_close(out, expected.half())
    torch.testing.assert_close(out.float() + residual, expected)


@pytest.mark.parametrize("kernels", [symmetric_matmul, symmetric_matmul_triton])
def test_rows_are_scaled_by_diagonal_rounding_factor(kernels):
    a, b, out = (torch.randn(3, 3, 37, 40) / 8).half()[..., :37]
    kernels.sum_with_exact_diagonal(a, b, out, 3.0, 16.1)
    expected = a.double() + 3 * b.double() + 16.1 * torch.eye(37)
    factors = (out / expected).diagonal(dim1=1, dim2=2).unsqueeze(2)
    assert (factors - 1).abs().max() <= 2**-11
    assert (out == (expected * factors).half()).float().mean() > 0.99


def test_custom_rule_operators():
    for name in user_rules.EXPRESSIONS:
        user_rules.check_expression(name, execution="triton")
    user_rules.check_boolean_arithmetic(execution="triton")


@pytest.mark.parametrize(("variant", "case"), [("longer-half", "wide"), ("normuon", "grouped-queries")])
def test_muon_variants_match_reference(variant, case):
    row_cases.check_muon(variant, case, steps=2, execution="triton")


@pytest.mark.parametrize("matrices", [{"stack": 1}, {"stack": 1, "transposed": True}])
def test_row_selection_with_8bit_momentum_matches_eager_backend(matrices):
    def make_optimizer(params, **options):
        return ALL["muon-8"]([{"params": params, "matrices": matrices}], nesterov=False, row_fraction=0.25, **options)

    assert_backends_agree(make_optimizer, tolerance=0.01, shapes=[(2, 70, 40)])


def test_factored_rule_matches_reference():
    params = runs.make_params([(70, 72), (5, 3, 3)])
    row_cases.check_against_reference(user_rules.Factored(params, execution="triton"), params, steps=2)


def test_expanded_gradient_matches_contiguous_one():
    def train(convert):
        (param,) = runs.make_params([(6, 32)])
        param.grad = convert(runs.make_random_tensor((6, 1), 0).expand(6, 32))
        optimizer = ALL["ustate"]([param], max_grad_norm=1.0, execution="triton")
        optimizer.step()
        return [param, *runs.get_state_tensors(optimizer)]

    runs.assert_equal(train(lambda grad: grad), train(torch.Tensor.contiguous))
