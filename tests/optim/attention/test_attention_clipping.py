"""QK-clip in one process, against a float64 reference."""

import copy
import logging
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from shardstep import AdamW, FusedQKVProjection, MLAProjections, QKProjections
from tests.optim.attention import clipping_reference as reference
from tests.optim.attention.clipping_reference import HEAD_COUNT, LAYERS, PRECISIONS, Layer, make_stepped_optimizer
from tests.utils import runs
from tests.utils.optimizer_configs import ALL, ONE_PER_OPTIMIZER
from tests.utils.triton_compilation import compile_kernel, record_launches


@pytest.mark.parametrize("precision", PRECISIONS)
def test_matches_reference(precision, device):
    optimizer, params = make_stepped_optimizer(ALL["adamw"], precision, device)
    for step in range(2):
        reference.assert_clipping_matches_reference(optimizer, params, reference.make_maxima(step))


@pytest.mark.parametrize("name", ONE_PER_OPTIMIZER)
def test_every_optimizer_clips_and_keeps_its_other_state(name, device):
    optimizer, params = make_stepped_optimizer(ALL[name], device=device)
    expected = runs.clone_tensors(runs.get_state_tensors(optimizer))
    reference.assert_clipping_matches_reference(optimizer, params, reference.make_maxima(0), threshold=60.0)
    runs.assert_equal(runs.get_state_tensors(optimizer), expected)


def test_inductor_backend_matches_reference():
    layers = [Layer("concatenated", 3, is_transposed=True)]
    optimizer, params = make_stepped_optimizer(ALL["adamw"], layers=layers, execution="inductor")
    reference.assert_clipping_matches_reference(optimizer, params, torch.tensor([[1.0, 400, 3, 4, 200, 6]]), layers)


@pytest.mark.parametrize("precision", ["bf16", "bf16-split"])
def test_triton_kernels_compile(precision):
    (dtype, options), layers = PRECISIONS[precision], [Layer("interleaved", 1, is_transposed=True)]
    params = runs.make_params(layers[0].list_shapes(), dtype=dtype)
    optimizer = AdamW(params, execution="triton", **options)
    record_launches(optimizer.step, 90)
    launches = record_launches(lambda: reference.clip(optimizer, params, reference.make_maxima(0, layers), layers), 90)
    assert {launcher.kernel.__name__ for launcher, _ in launches} == {"scalar_kernel", "elementwise_kernel"}
    for launcher, args in launches:
        assert compile_kernel(launcher, args, 90).asm["cubin"]


@given(
    st.sampled_from(LAYERS),
    st.lists(
        st.floats(-1e4, 1e4, width=32) | st.sampled_from([math.nan, math.inf, -math.inf, 100.0]),
        min_size=HEAD_COUNT,
        max_size=HEAD_COUNT,
    ),
)
def test_any_maxima_match_reference(layer, maxima):
    optimizer, params = make_stepped_optimizer(AdamW, layers=[layer])
    reference.assert_clipping_matches_reference(optimizer, params, torch.tensor([maxima]), [layer])


def test_returns_maxima_and_keeps_its_argument(device):
    optimizer, params = make_stepped_optimizer(AdamW, device=device, layers=LAYERS[:1])
    values = [math.nan, math.inf, -math.inf, -3.0, 200.0, 0.0]
    maxima = torch.tensor([values], device=device, requires_grad=True)
    (actual,) = reference.clip(optimizer, params, maxima, LAYERS[:1]).values()
    assert actual.tolist() == [math.inf, *values[1:]]
    assert not actual.requires_grad
    runs.assert_equal([maxima], [torch.tensor([values])])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_factors_below_16_bit_resolution_are_unbiased(dtype, device):
    """Rounding to nearest would keep every weight. The step rounds too, and must not draw the same random bits."""
    params = [nn.Parameter(torch.full((64, 256), 0.75, dtype=dtype, device=device)) for _ in range(2)]
    spacing, step_count = torch.finfo(dtype).eps / 2, 8
    optimizer = AdamW(params, lr=0.3 * spacing, weight_decay=0.0)
    multiplier = 1 - 0.3 * spacing / 0.75
    max_logits = {QKProjections(*params, num_heads=1, head_dim=64): torch.tensor([100 / multiplier**2], device=device)}
    expected = 0.75
    for _ in range(step_count):
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
        optimizer.clip_attention_logits(max_logits)
        expected = (expected - 0.3 * spacing) * multiplier
    errors = (torch.cat(params).detach().double() - expected) / spacing
    independent_variance = 2 * step_count * 0.3 * 0.7
    assert abs(errors.mean()) < 4 * math.sqrt(independent_variance / errors.numel())
    assert errors.var().item() == pytest.approx(independent_variance, rel=0.05)


def test_clips_before_the_first_step_and_without_gradients(device):
    """GradScaler does not call step() after an overflow."""
    params = runs.make_params(reference.SHAPES, device)
    reference.assert_clipping_matches_reference(AdamW(params), params, reference.make_maxima(0))


def test_pending_backward_raises_after_clipping(device):
    optimizer, params = make_stepped_optimizer(AdamW, device=device)
    loss = params[0].square().sum()
    reference.clip(optimizer, params, reference.make_maxima(0))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_plans_again_only_after_state_is_replaced(caplog, device):
    optimizer, params = make_stepped_optimizer(AdamW, "bf16-semi", device)
    with caplog.at_level(logging.INFO, "shardstep"):
        reference.train(optimizer, params, range(3))
        assert caplog.text.count("Planned QK-clip") == 1
        for state in optimizer.state.values():
            state["master_param"] = state["master_param"].clone()
        reference.assert_clipping_matches_reference(optimizer, params, reference.make_maxima(3))
        assert caplog.text.count("Planned QK-clip") == 2


def test_copied_optimizer_clips_its_own_parameters():
    optimizer, params = make_stepped_optimizer(AdamW, "bf16")
    reference.train(optimizer, params)
    optimizer_copy, param_copies = copy.deepcopy((optimizer, params))
    runs.assert_equal(reference.train(optimizer_copy, param_copies), reference.train(optimizer, params))


def test_numpy_values_and_inference_mode_work_like_plain_ones():
    optimizer, params = make_stepped_optimizer(AdamW, layers=LAYERS[:1])
    expected = [param.detach() * 0.5 for param in params]
    layer = QKProjections(params[:2], params[2:], num_heads=np.int64(6), head_dim=5.0)
    with torch.inference_mode():
        optimizer.clip_attention_logits({layer: torch.full((6,), 8.0, dtype=torch.bfloat16)}, np.float32(2))
    optimizer.clip_attention_logits({layer: torch.zeros(6, dtype=torch.float64)})
    runs.assert_equal(params, expected)


def build_layers():
    layers = {name: nn.Linear(8, size) for name, size in {"q": 24, "k": 8, "qkv": 40, "frozen": 8, "lora": 8}.items()}
    layers["frozen"].requires_grad_(False)
    layers["lora"].adapter = nn.Linear(8, 2)
    return nn.ModuleDict(layers)


def describe_separate(model, key="k", **options):
    return QKProjections(model["q"], model[key], **{"num_heads": 6, "head_dim": 4, **options})


LOGITS = torch.full((6,), 400.0)
INVALID_CALLS = {
    "must map each layer": lambda m: [[LOGITS]],
    "max_logits is empty": lambda m: [{}],
    "Key 0 of max_logits is a Linear": lambda m: [{m["q"]: LOGITS}],
    "floating-point tensor, not NoneType": lambda m: [{describe_separate(m): None}],
    "floating-point tensor, not torch.int64": lambda m: [{describe_separate(m): LOGITS.long()}],
    r"q.weight: max_logits has shape \(2, 6\)": lambda m: [{describe_separate(m): LOGITS.expand(2, 6)}],
    r"shape \(2,\), expected one value for each query head": lambda m: [{describe_separate(m): LOGITS[:2]}],
    "threshold must be .*, not 0": lambda m: [{describe_separate(m): LOGITS}, 0],
    "threshold must be .*, not nan": lambda m: [{describe_separate(m): LOGITS}, math.nan],
    "threshold must be .*, not tensor": lambda m: [{describe_separate(m): LOGITS}, torch.tensor(1.0)],
    "num_heads must be an integer": lambda m: [{describe_separate(m, num_heads=0): LOGITS}],
    "query has 24 output features": lambda m: [{describe_separate(m, head_dim=8): LOGITS}],
    "or 10 key heads, which is not a divisor": lambda m: [{describe_separate(m, "qkv"): LOGITS}],
    "different numbers of output features": lambda m: [{describe_separate(m, transposed=True): LOGITS}],
    "key has a tensor of shape .* does not train": lambda m: [{describe_separate(m, "frozen"): LOGITS}],
    "key has parameters besides": lambda m: [{describe_separate(m, "lora"): LOGITS}],
    "q.weight is in two projections": lambda m: [{describe_separate(m): LOGITS, describe_separate(m): LOGITS}],
    "query is a ModuleDict, which has no": lambda m: [{QKProjections(m, m, num_heads=6, head_dim=4): LOGITS}],
    "query must be a linear layer": lambda m: [{QKProjections("q", "k", num_heads=6, head_dim=4): LOGITS}],
    "leaving 0.5 key heads": lambda m: [
        {FusedQKVProjection(m["qkv"], num_heads=4, head_dim=8, interleaved=False): LOGITS}
    ],
    "key_value has 8 output features": lambda m: [
        {MLAProjections(m["q"], m["k"], num_heads=6, nope_head_dim=2, rope_head_dim=2): LOGITS}
    ],
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_call_raises_and_changes_nothing(message):
    model = build_layers()
    optimizer, expected = AdamW(model), runs.clone_tensors(model.parameters())
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.clip_attention_logits(*INVALID_CALLS[message](model))
    runs.assert_equal(list(model.parameters()), expected)
