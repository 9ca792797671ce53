"""The Inductor backend, compared with the eager one. Each distinct kernel takes seconds to compile."""

import math
import sys
from pathlib import Path

import pytest
import torch

from shardstep import AdamW, Lion
from shardstep.kernels.backends import selection
from shardstep.kernels.backends.inductor import batch, elementary_functions
from shardstep.kernels.backends.inductor.compiler import compile_function
from tests.optim.algorithms.muon import row_cases
from tests.utils import processes, runs
from tests.utils.optimizer_configs import ALL
from tests.utils.runs import make_strided_params

# Lengths around the SIMD width, and one that spans several chunks.
SHAPES = [(), (0, 8), (7,), (8,), (17,), (40, 17), (301, 256)]


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(batch, "_CHUNK_NUMEL", 2**15)
    monkeypatch.setattr(batch, "_QUANTIZED_CHUNK_NUMEL", 2**15)


def run_both_backends(make_optimizer, **options):
    return (
        runs.run_optimizer(make_optimizer, SHAPES, execution=execution, **options)
        for execution in ("inductor", "torch")
    )


@pytest.mark.parametrize("name", ["amsgrad", "luminav-single-pass", "adamuon", "lion-8"])
def test_matches_eager_backend(name):
    runs.assert_updates_close(*run_both_backends(ALL[name], max_grad_norm=5.0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_matches_eager_backend_bitwise(dtype):
    runs.assert_equal(*run_both_backends(ALL["lion"], dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_master_weights_accumulate_small_updates_and_reset_from_parameter(dtype):
    param = torch.nn.Parameter(torch.ones(37, dtype=dtype))
    param.grad = torch.ones_like(param)
    optimizer = Lion([param], lr=2**-14, master_weights=True, execution="inductor")
    for _ in range(3):
        optimizer.step()
    assert (optimizer.state[param]["master_param"] == 1 - 3 * 2**-14).all()
    param.data.fill_(2)
    optimizer.step()
    assert (optimizer.state[param]["master_param"] == 2 - 2**-14).all()


def test_bitcast_is_vectorized_without_temporary_buffer():
    x = torch.randn(37)
    kernel = compile_function(lambda x: [(x.view(torch.int32) & -(2**16)).view(torch.float32) * 2], x)
    assert (kernel([x])[0].view(torch.int32) == (2 * x).view(torch.int32) & -(2**16)).all()
    source = Path(kernel.__code__.co_filename).read_text()
    assert "Vectorized" in source
    assert "tmpbuf" not in source


def test_elementary_functions_are_accurate_and_independent_of_position():
    x = torch.cat([torch.linspace(0, 160, 10**6), torch.logspace(-45, 38.5, 10**5), torch.tensor([math.inf, math.nan])])
    x = torch.cat([x, -x])
    kernel = compile_function(lambda x: [function(x) for function in elementary_functions.FUNCTIONS.values()], x)
    results = kernel([x])
    for name, actual in zip(elementary_functions.FUNCTIONS, results, strict=True):
        expected = getattr(torch, name)(x.double()).float()
        torch.testing.assert_close(actual, expected, rtol=4e-7, atol=2.0**-149, equal_nan=True)
    assert results[0].nan_to_num().abs().max() == 1
    for start in range(0, len(x), 1001):
        runs.assert_equal(kernel([x[start : start + 3]]), [result[start : start + 3] for result in results])


@pytest.mark.parametrize("name", elementary_functions.FUNCTIONS)
def test_elementary_functions_ignore_default_dtype(name):
    x = torch.ones(3)
    torch.set_default_dtype(torch.float64)
    try:
        assert elementary_functions.FUNCTIONS[name](x).dtype == torch.float32
    finally:
        torch.set_default_dtype(torch.float32)


def test_turboadam_matches_eager_backend_bitwise_for_any_chunk_size(monkeypatch):
    """Covers full and padded rows, a single block, strides, a row of zeros and a NaN, all with one compiled kernel."""
    build_count = batch._compile.cache_info().misses

    def train(execution):
        params = runs.make_params([(301, 250), (1, 70), (9, 8, 3, 3), (40, 128)])
        params[2].data = params[2].data.contiguous(memory_format=torch.channels_last)
        optimizer = ALL["turboadam"](params, block_size=64, execution=execution)
        for step in range(3):
            runs.set_gradients(params, step)
            params[0].grad[5], params[0].grad[-1, -1] = 0, math.nan
            optimizer.step()
        return params, runs.get_state_tensors(optimizer)

    (actual, actual_state), (expected, expected_state) = train("inductor"), train("torch")
    # The last row has the NaN, whose block's codes are arbitrary.
    for actual_tensor, expected_tensor in zip([*actual, *actual_state], [*expected, *expected_state], strict=True):
        runs.assert_equal(
            [actual_tensor[:300]] if actual_tensor.ndim else [actual_tensor],
            [expected_tensor[:300]] if actual_tensor.ndim else [expected_tensor],
        )
    assert actual[0].isnan().sum() == actual[0][-1, 192:].isnan().sum() > 0
    monkeypatch.setattr(batch, "_QUANTIZED_CHUNK_NUMEL", 1)
    by_rows, state_by_rows = train("inductor")
    runs.assert_equal([*by_rows, *state_by_rows], [*actual, *actual_state])
    assert batch._compile.cache_info().misses <= build_count + 1


def test_strided_parameters_match_contiguous_ones():
    params, paddings = make_strided_params("cpu", torch.bfloat16)
    runs.train(ALL["lion"](params, execution="inductor"), params)
    runs.assert_equal(params, runs.run_optimizer(ALL["lion"], [p.shape for p in params], dtype=torch.bfloat16))
    assert not any(padding.any() for padding in paddings)


def test_skipping_and_missing_gradients():
    params = runs.make_params([(8, 8), (9,)])
    optimizer = ALL["amsgrad"](params, max_grad_norm=5.0, execution="inductor")
    runs.set_gradients(params, 0)
    params[1].grad[8] = math.nan
    optimizer.step()
    runs.assert_equal(params, runs.make_params([(8, 8), (9,)]))
    params[1].grad = None
    optimizer.step()
    assert [optimizer.state[p]["step"] for p in params] == [1, 0]


def test_grad_norm_spans_chunks_and_excludes_missing_gradients():
    params = runs.make_params(SHAPES)
    optimizer = ALL["amsgrad"](params, max_grad_norm=5.0, execution="inductor")
    for missing_indices in [], [2, 6]:
        runs.set_gradients(params, 0, missing_indices)
        optimizer.step()
        expected = torch.nn.utils.get_total_norm([p.grad.double() for p in params if p.grad is not None])
        assert optimizer.grad_norm.item() == pytest.approx(expected.item(), rel=1e-6)


def test_auto_selects_inductor_from_min_compiled_numel():
    large, small = ([torch.nn.Parameter(torch.empty(selection.MIN_COMPILED_NUMEL - offset))] for offset in (0, 1))
    assert "inductor" in AdamW(large).summary()
    assert "inductor" not in AdamW(small).summary()


STEP_WITH_STRICT_WARNINGS = """
import warnings, torch, shardstep
p = torch.nn.Parameter(torch.ones(2**20))
p.grad = torch.zeros_like(p)
optimizer = shardstep.Lion([p])
warnings.simplefilter("error")
optimizer.step()
print("unchanged" if (p == 1).all() else "wrong", optimizer.summary())
"""


@pytest.mark.parametrize(
    ("environment", "backend"),
    [
        ({"CXX": "false"}, "torch"),
        ({"TORCHINDUCTOR_CPP_ENABLE_UNSAFE_MATH_OPT_FLAG": "1", "TORCHINDUCTOR_SIZE_ASSERTS": "0"}, "inductor"),
    ],
)
def test_auto_backend_is_correct_for_any_compiler_setting(environment, backend):
    output = processes.run_command(sys.executable, "-c", STEP_WITH_STRICT_WARNINGS, **environment)
    assert "unchanged" in output
    assert f" {backend}\n" in output


FIRST_STEPS_IN_THREADS = """
import concurrent.futures, torch, shardstep
def run_first_step(make):
    p = torch.nn.Parameter(torch.ones(2**16))
    p.grad = torch.ones_like(p)
    (optimizer := make([p])).step()
    return optimizer.summary().count("inductor")
# The threads must outlive both steps: torch 2.11 crashes in any fake mode after a thread that used one has ended.
with concurrent.futures.ThreadPoolExecutor() as pool:
    print("compiled", sum(pool.map(run_first_step, [shardstep.Lion, shardstep.AdamW])))
"""


def test_threads_can_compile_concurrently():
    assert "compiled 2" in processes.run_command(sys.executable, "-c", FIRST_STEPS_IN_THREADS)


def test_explicit_inductor_raises_without_compiler(monkeypatch):
    monkeypatch.setattr(batch, "get_build_error", lambda: "no compiler")
    with pytest.raises(ValueError, match="no compiler"):
        AdamW(runs.make_params(), execution="inductor").step()


STEPS_AROUND_A_FORK = """
import multiprocessing, torch, shardstep

torch.set_num_threads(3)
params = [torch.nn.Parameter(torch.zeros(32, 32)) for _ in range(64)]
for param in params:
    param.grad = torch.ones_like(param)
optimizers = [shardstep.Lion(params, lr=1.0, execution=execution) for execution in ("torch", "inductor")]

def run_step(process_name):
    for optimizer in optimizers:
        optimizer.step()
    print(process_name, int(torch.stack(params).max()), torch.get_num_threads(), flush=True)

run_step("parent")
child = multiprocessing.get_context("fork").Process(target=run_step, args=["child"], daemon=True)
child.start()
child.join(60)
run_step("parent")
"""


def test_forked_child_can_step():
    assert "child -4 3\nparent -4 3" in processes.run_command(sys.executable, "-c", STEPS_AROUND_A_FORK)


def test_row_sums_and_indexed_rows_match_reference():
    row_cases.check_muon("quarter", "long-qkv", execution="inductor")
