"""QK-clip with `offload_state` and `step_in_backward`."""

import pytest
import torch

from shardstep import AdamW, capture
from tests.optim.attention import clipping_reference as reference
from tests.optim.memory import models
from tests.utils import runs

MODES = {
    "offloaded": {"offload_state": True},
    "in backward": {"step_in_backward": True},
    "offloaded in backward": {"offload_state": True, "step_in_backward": True},
}


def train(device, master_weights, wrap=lambda fn, _: fn, **options):
    params = runs.make_params(reference.SHAPES, device, torch.bfloat16)
    optimizer = AdamW(params, lr=0.01, master_weights=master_weights, **options)

    def run_iteration(maxima):
        sum(param.square().sum() for param in params).backward()
        optimizer.step()
        optimizer.zero_grad()
        reference.clip(optimizer, params, maxima)

    wrapped = wrap(run_iteration, optimizer)
    for step in range(4):
        wrapped(reference.make_maxima(step).to(device))
    return runs.clone_tensors([*params, *runs.get_state_tensors(optimizer)])


@pytest.mark.parametrize(("mode", "master_weights"), list(zip(MODES, ["semi", False, "split"], strict=True)))
def test_mode_changes_no_bit(mode, master_weights, device, monkeypatch):
    if device == "cpu":
        models.emulate_offloading_on_cpu(monkeypatch)
    runs.assert_equal(train(device, master_weights, **MODES[mode]), train(device, master_weights))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_replay_changes_no_bit(mode):
    runs.assert_equal(train("cuda", "split", capture, **MODES[mode]), train("cuda", "split"))


def test_clipping_between_backward_and_step_raises():
    params = runs.make_params(reference.SHAPES)
    optimizer = AdamW(params, step_in_backward=True)
    params[0].sum().backward()
    with pytest.raises(RuntimeError, match=r"clip_attention_logits\(\) was called between backward\(\) and step\(\)"):
        reference.clip(optimizer, params, reference.make_maxima(0))
    optimizer.step()
    reference.assert_clipping_matches_reference(optimizer, params, reference.make_maxima(0))
