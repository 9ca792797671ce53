"""The kernels compile for each supported GPU architecture, fit its shared memory, and use vectorized loads."""

import re

import pytest
import torch

from shardstep import AdamW, Muon, TurboAdam
from shardstep.kernels.newton_schulz import symmetric_matmul_triton
from tests.utils import runs
from tests.utils.optimizer_configs import ALL
from tests.utils.runs import make_strided_params
from tests.utils.triton_compilation import compile_kernel, record_launches

# Shared memory per thread block, in KB, from the CUDA programming guide's table of compute capabilities.
SHARED_MEMORY_LIMITS = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
VECTORIZED_LOAD = r"ld\.global\.v4\.b32|cp\.async\.cg\.shared\.global|cp\.async\.bulk\.tensor"
parametrize_architectures = pytest.mark.parametrize("capability", SHARED_MEMORY_LIMITS)


def compile_kernels(capability, make_optimizer, params, name=None, **options):
    """Compile the kernels that a step launches, and check their shared memory. Yield their names and their PTX."""
    runs.set_gradients(params, 0)
    for launcher, args in record_launches(make_optimizer(params, execution="triton", **options).step, capability):
        if name is None or re.fullmatch(name, launcher.kernel.__name__):
            compiled = compile_kernel(launcher, args, capability)
            assert compiled.asm["cubin"]
            assert compiled.metadata.shared <= 1024 * SHARED_MEMORY_LIMITS[capability]
            yield launcher.kernel.__name__, compiled.asm


@parametrize_architectures
def test_elementwise_kernels_compile(capability):
    params = runs.make_params([(64,)], dtype=torch.float16)
    names = {name for name, _ in compile_kernels(capability, ALL["luminav-single-pass"], params, max_grad_norm=1.0)}
    assert names == {"scalar_kernel", "elementwise_kernel", "add_partials"}


def test_strided_quantized_update_compiles():
    params = make_strided_params("cpu", torch.float32)[0][:1]
    assert len(list(compile_kernels(86, ALL["lion-8"], params, "elementwise_kernel"))) == 1


@parametrize_architectures
def test_update_uses_128_bit_loads_and_stores(capability):
    ((_, asm),) = compile_kernels(
        capability, AdamW, runs.make_params([(64,)], dtype=torch.bfloat16), "elementwise_kernel"
    )
    assert re.search(VECTORIZED_LOAD, asm["ptx"])
    assert "st.global.v4.b32" in asm["ptx"]


@pytest.mark.parametrize(
    ("capability", "block_size"), [*((capability, 128) for capability in (80, 89, 90, 120)), (86, 1024), (86, 4096)]
)
def test_quantized_update_is_vectorized_and_fits_shared_memory(capability, block_size):
    """fp32 takes the most shared memory, and 1024 is the largest block that is prefetched."""
    params = runs.make_params([(2, 4096)])
    ((_, asm),) = compile_kernels(capability, TurboAdam, params, "elementwise_kernel", block_size=block_size)
    assert ("cp.async.cg" if block_size <= 1024 else "ld.global.v4.b32") in asm["ptx"]
    assert "st.global.v4.b32" in asm["ptx"]


# This is the slowest kernel to compile. sm_89 has the same tiling, loads and shared memory as sm_86.
@pytest.mark.parametrize("capability", sorted(SHARED_MEMORY_LIMITS.keys() - {89}))
def test_symmetric_matmul_loads_are_vectorized_and_prefetched(capability):
    # A tall matrix has transposed operands in its first product, and an addend in the others.
    params = runs.make_params([(200, 130), (8, 8)])
    compiled = list(
        compile_kernels(
            capability, Muon, params, "symmetric_matmul_kernel|exact_diagonal_sum_kernel", ns_dtype=torch.float16
        )
    )
    assert {name for name, _ in compiled} == {"symmetric_matmul_kernel", "exact_diagonal_sum_kernel"}
    for asm in (asm for name, asm in compiled if name == "symmetric_matmul_kernel"):
        assert re.search(VECTORIZED_LOAD, asm["ptx"])
        assert not re.search(r"(ld|st)\.global\.b(16|32)", asm["ptx"])
        main_loop = asm["ttgir"].split("scf.for")[1].split("scf.yield")[0]
        assert "tt.load" not in main_loop


def test_wide_tiling_fits_hopper_shared_memory(monkeypatch):
    monkeypatch.setattr(symmetric_matmul_triton, "select_tiling", lambda *_: symmetric_matmul_triton.WIDE_TILING)
    compiled = list(
        compile_kernels(90, Muon, runs.make_params([(264, 600)]), "symmetric_matmul_kernel", ns_dtype=torch.float16)
    )
    assert compiled
    assert all("wgmma" in asm["ptx"] for _, asm in compiled)


def test_row_and_column_passes_are_vectorized():
    """A wide matrix has row sums, column sums, indexed rows, and vectors that broadcast in both directions."""
    params = runs.make_params([(64, 128)])
    runs.set_gradients(params, 0)
    options = {"algo": "normuon", "normuon_dim": "longer", "row_fraction": 0.25, "ns_dtype": torch.float16}
    launches = record_launches(Muon(params, execution="triton", **options).step, 90)
    launches = [launch for launch in launches if re.search("locate_strip|apply_indices", launch[0].kernel.src)]
    assert len(launches) == 4
    for launcher, args in launches:
        compiled = compile_kernel(launcher, args, 90)
        assert re.search(VECTORIZED_LOAD, compiled.asm["ptx"])
        assert not re.search(r"(ld|st)\.global\.b16", compiled.asm["ptx"])
        assert compiled.metadata.shared <= 1024 * min(SHARED_MEMORY_LIMITS.values())
