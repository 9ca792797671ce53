"""QK-clip on a GPU: no synchronization, and CUDA graphs."""

import functools

import pytest
import torch

from shardstep import AdamW, capture
from tests.optim.attention import clipping_reference as reference
from tests.optim.attention.clipping_reference import make_stepped_optimizer
from tests.utils import runs
from tests.utils.optimizer_configs import ALL

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("execution", ["triton", "torch"])
def test_steady_state_call_does_not_synchronize(execution):
    optimizer, params = make_stepped_optimizer(AdamW, "bf16-split", "cuda", execution=execution)
    maxima, old_params = reference.make_maxima(0).cuda(), runs.clone_tensors(params)
    reference.clip(optimizer, params, torch.zeros_like(maxima))
    torch.cuda.set_sync_debug_mode("error")
    try:
        reference.clip(optimizer, params, maxima)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not all(map(torch.equal, runs.clone_tensors(params), old_params))


@pytest.mark.parametrize(("name", "precision"), [("adamw", "bf16"), ("adamw", "bf16-split"), ("muon", "fp32")])
def test_replay_equals_eager(name, precision):
    def train(wrap):
        optimizer, params = make_stepped_optimizer(ALL[name], precision, "cuda")
        is_captured = []

        def step_and_clip(maxima):
            is_captured.append(torch.cuda.is_current_stream_capturing())
            optimizer.step()
            return torch.stack(list(reference.clip(optimizer, params, maxima).values()))

        run_iteration = wrap(step_and_clip, optimizer)
        for step in range(6):
            runs.set_gradients(params, step)
            maxima = reference.make_maxima(step).cuda()
            assert torch.equal(run_iteration(maxima), maxima)
        return [*params, *runs.get_state_tensors(optimizer)], is_captured

    (actual, is_captured), (expected, _) = train(capture), train(lambda fn, _: fn)
    runs.assert_equal(actual, expected)
    assert is_captured == [False, True]


def test_first_call_during_capture_raises():
    optimizer, params = make_stepped_optimizer(AdamW, device="cuda")
    clip = functools.partial(reference.clip, optimizer, params, reference.make_maxima(0).cuda())
    with pytest.raises(RuntimeError, match="Call it once before capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        clip()
