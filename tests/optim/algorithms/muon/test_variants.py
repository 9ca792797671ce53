"""NorMuon and row selection, in one process."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from shardstep import Muon, capture
from shardstep.kernels.backends.eager import batch
from tests.optim.algorithms.muon import row_cases
from tests.optim.algorithms.muon.row_cases import (
    MATRICES,
    VARIANTS,
    check_against_reference,
    check_muon,
    make_params_on,
)
from tests.optim.memory import models
from tests.utils import runs
from tests.utils.optimizer_configs import ALL


@pytest.mark.parametrize(
    ("variant", "case"),
    [
        *zip(itertools.cycle(["longer", "quarter", "normuon"]), MATRICES),
        *itertools.product(["normuon-tenth", "longer-half"], MATRICES),
    ],
)
def test_matches_reference(variant, case):
    check_muon(variant, case)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variant", "case"),
    [("longer", "qkv"), ("longer-half", "wide"), ("normuon-tenth", "ragged"), ("quarter", "transposed")],
)
def test_triton_matches_reference(variant, case):
    check_muon(variant, case, make_params_on("cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["longer", "normuon-tenth"])
def test_large_matrices_match_reference_in_float16(variant):
    params = runs.make_params([(1032, 520), (520, 2056)], "cuda")
    check_against_reference(Muon(params, **VARIANTS[variant]), params, tolerance=0.03)


@settings(max_examples=10)
@given(st.integers(1, 200), st.integers(2, 40), st.integers(1, 99), st.sampled_from(["rows", "longer"]))
def test_any_shape_and_fraction_match_reference(row_count, column_count, percent, normuon_dim):
    params = runs.make_params([(row_count, column_count)])
    optimizer = ALL["normuon-half"](
        [{"params": params, "use_muon": True}], row_fraction=percent / 100, normuon_dim=normuon_dim
    )
    check_against_reference(optimizer, params, steps=2, tolerance=2e-3)


@pytest.mark.parametrize("case", ["wide", "transposed"])
def test_result_is_independent_of_chunk_size(case, monkeypatch):
    monkeypatch.setattr(batch, "_CPU_CHUNK_NUMEL", 600)
    check_muon("longer-half", case)


@pytest.mark.parametrize("variant", ["longer", "normuon-tenth"])
@pytest.mark.parametrize(
    "options",
    [{"max_grad_norm": 3.0}, {"cautious_weight_decay": True}, {"state_dtype": torch.float32, "betas": (0, 0)}],
)
def test_common_options_match_reference(variant, options):
    check_muon(variant, "qkv", **options)


@pytest.mark.parametrize("variant", ["longer", "quarter"])
@pytest.mark.parametrize("case", ["wide", "long-qkv"])
def test_8bit_momentum_is_close_to_reference(variant, case, device):
    """One step selects by the unquantized momentum, so it selects the same rows as the reference."""
    steps = 1 if variant == "quarter" else 3
    optimizer = check_muon(variant, case, make_params_on(device), steps, 0.06, momentum_bits=8, block_size=16)
    assert all("momentum_buffer_codes" in state for state in optimizer.state.values())


@pytest.mark.parametrize("variant", ["longer", "normuon-tenth"])
def test_update_stats_describe_the_step(variant):
    params = runs.make_params([MATRICES["qkv"][0]])
    optimizer = row_cases.make_muon(variant, "qkv", params, weight_decay=0, track_update_stats=True)
    (before,), (param,) = runs.clone_tensors(params), runs.train(optimizer, params, [0])
    (stats,) = optimizer.get_update_stats().values()
    for name, tensor in {"grad_rms": param.grad, "update_rms": param - before, "weight_rms": param}.items():
        assert stats[name].item() == pytest.approx(tensor.square().mean().sqrt().item(), rel=1e-4)


def test_ties_select_the_first_rows_of_each_window_and_then_the_others(device):
    param = nn.Parameter(torch.zeros(72, 16, device=device))
    optimizer = Muon([param], row_fraction=0.25, momentum=0.5)
    param.grad = runs.make_grad(param, 0, 0).sign().to(device)
    for step in range(2):
        before = param.detach().clone()
        optimizer.step()
        expected = [*range(16 * step, 16 * step + 16), 64 + 2 * step, 65 + 2 * step]
        assert (param != before).any(1).nonzero().flatten().tolist() == expected
        assert optimizer.state[param]["was_selected"].nonzero().flatten().tolist() == expected


def test_nan_gradient_reaches_the_parameter(device):
    (param,) = runs.make_params([(72, 16)], device)
    runs.set_gradients([param], 0)
    param.grad[40, 3] = math.nan
    Muon([param], row_fraction=0.25).step()
    assert param[40].isnan().all()


@pytest.mark.parametrize(
    ("variant", "case", "shapes"),
    [
        ("normuon", "convolution", {"row_exp_avg_sq": (12,)}),
        ("longer", "convolution", {"column_exp_avg_sq": (72,)}),
        ("normuon-tenth", "fused-experts", {"row_exp_avg_sq": (2, 2, 12), "was_selected": (2, 2, 12)}),
        ("normuon-tenth", "transposed", {"column_exp_avg_sq": (136,), "was_selected": (136,)}),
    ],
)
def test_state_has_one_float32_for_each_row(variant, case, shapes):
    params = runs.make_params([MATRICES[case][0]], dtype=torch.bfloat16)
    optimizer = row_cases.make_muon(variant, case, params)
    state = optimizer.state[runs.train(optimizer, params, [0])[0]]
    vectors = {name: state[name] for name in state.keys() - {"step", "use_muon", "momentum_buffer"}}
    assert {name: (vector.shape, vector.dtype) for name, vector in vectors.items()} == {
        name: (shape, torch.float32) for name, shape in shapes.items()
    }


def test_new_options_are_absent_from_groups_at_their_defaults():
    assert not {"row_fraction", "normuon_dim"} & Muon(runs.make_params(), algo="normuon").param_groups[0].keys()


def test_row_fraction_can_change_between_steps():
    (param,) = params = runs.make_params([(64, 16)])
    optimizer = Muon(params)
    for step, (fraction, expected_count) in enumerate([(1, 64), (np.float32(0.25), 16), (0.5, 32), (1.0, 64)]):
        optimizer.param_groups[0]["row_fraction"], before = fraction, param.detach().clone()
        runs.train(optimizer, params, [step])
        assert (param != before).any(1).sum() == expected_count


def test_groups_with_different_variants_share_a_bucket():
    params = runs.make_params([(70, 16)] * 3)
    groups = [
        {"params": [p], **VARIANTS[name]} for p, name in zip(params, ["normuon", "quarter", "longer-half"], strict=True)
    ]
    check_against_reference(ALL["muon"](groups, nesterov=False), params)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({"row_fraction": value}, r"row_fraction must be a number in \(0, 1\]")
            for value in (0, 1.5, True, math.nan)
        ),
        ({"row_fraction": 0.5, "nesterov": True}, "nesterov=False"),
        ({"row_fraction": 0.5, "algo": "adamuon"}, "not defined for algo='adamuon'"),
        ({"normuon_dim": "longer"}, 'use algo="normuon"'),
        ({"algo": "normuon", "normuon_dim": "columns"}, "normuon_dim must be one of"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        Muon(runs.make_params(), **options)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((8, 8, 3, 3), {"matrices": {"transposed": True}}, "transposed convolution"),
        ((64, 64), {"momentum_bits": 8, "matrices": {"columns": 2}}, "momentum_bits=32"),
        ((32, 32, 2, 2), {"momentum_bits": 8, "conv_mode": "batched"}, "momentum_bits=32"),
        ((16, 8, 2, 16), {"momentum_bits": 8}, "momentum_bits=32"),
    ],
)
def test_unsupported_matrices_raise_before_any_change(shape, options, message):
    params = runs.make_params([shape])
    optimizer = Muon([{"params": params, "use_muon": True, **options}], row_fraction=0.5, block_size=16)
    with pytest.raises(ValueError, match=f"Parameter .*{message}"):
        runs.train(optimizer, params)
    runs.assert_equal(params, runs.make_params([shape]))
    assert not optimizer.state


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variant", "execution"), [("longer", "triton"), ("longer-half", "triton"), ("longer-half", "torch")]
)
def test_graph_replay_matches_eager_steps(variant, execution):
    def train(wrap):
        params = runs.make_params([MATRICES["wide"][0], (136, 24)], "cuda")
        optimizer = row_cases.make_muon(variant, "wide", params, max_grad_norm=9.0, execution=execution)
        step = wrap(optimizer.step, optimizer)
        for index in range(6):
            runs.set_gradients(params, index)
            params[0].grad[0, 0] = math.nan if index == 3 else 0
            optimizer.param_groups[0].update(momentum=0.9 - 0.1 * index, betas=(0.9, 0.9 - 0.1 * index))
            step()
        assert optimizer.skipped_steps == 1
        return [*params, *runs.get_state_tensors(optimizer)]

    runs.assert_equal(train(capture), train(lambda step, _: step))


def test_offloading_and_step_in_backward_give_the_same_bits(device, monkeypatch):
    if device == "cpu":
        models.emulate_offloading_on_cpu(monkeypatch)

    def train(**modes):
        model = models.TiedModel().to(device, torch.bfloat16)
        options = {"normuon_dim": "longer", "master_weights": "split", "max_param_grad_norm": 0.05}
        return models.train(model, ALL["normuon-half"](model, **options, **modes))

    expected = train()
    runs.assert_equal(train(offload_state=True), expected)
    if device == "cuda":  # cuBLAS sums in another order for the batch sizes of the step in backward.
        expected = train(step_in_backward=True)
    runs.assert_equal(train(offload_state=True, step_in_backward=True), expected)


@pytest.mark.parametrize("options", [{"algo": "normuon", "normuon_dim": "longer"}, {"row_fraction": 0.25}])
def test_constructor_turns_variant_on_for_a_plain_checkpoint(options):
    params = runs.make_params([(8, 24), (24, 8)])
    saved = Muon(params)
    runs.train(saved, params, [0])
    copies = [torch.nn.Parameter(tensor) for tensor in runs.clone_tensors(params)]
    resumed = Muon(copies, **options)
    resumed.load_state_dict(saved.state_dict())
    saved.param_groups[0].update(options)
    runs.assert_equal(runs.train(resumed, copies, [1, 2]), runs.train(saved, params, [1, 2]))
    assert resumed.param_groups[0].items() >= options.items()
