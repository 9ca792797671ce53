"""`master_weights="split"`: a float32 weight in a bfloat16 parameter and two bytes of state."""

from dataclasses import dataclass

import pytest
import torch

from shardstep import AdamW, ShardedOptimizer
from shardstep.optim import options
from shardstep.optim.rule import Recipe, Rule
from tests.utils import runs
from tests.utils.optimizer_configs import ALL, ONE_PER_OPTIMIZER


def get_master_weight(optimizer, param):
    state = optimizer.state[param]
    if "master_param" in state:
        return state["master_param"].cpu()
    remainder = state["master_remainder_high"].cpu().long() * 256 + state["master_remainder_low"].cpu()
    remainder -= 65536 * (remainder >= 32768)
    return (param.detach().cpu().float().view(torch.int32) + remainder).int().view(torch.float32)


@dataclass(frozen=True)
class SubtractGradient(Rule):
    def __call__(self, step):
        step.descend(step.grad)


class GradientSubtractor(ShardedOptimizer):
    NAME, OPTIONS = "GradientSubtractor", options.COMMON

    def __init__(self, params, lr=1.0, weight_decay=0.0, **common):
        super().__init__(params, self._own_options(locals()), common)

    def _recipe(self, layout, group, device):
        return Recipe("subtract", (SubtractGradient(),))


def assert_every_bit_survives(device, execution="auto", stride=1):
    """Cover every bfloat16 value with the remainders around a tie, and every remainder with one value."""
    high, low = torch.arange(0, 2**16, stride), torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = torch.cat([(high[:, None] << 16 | low).flatten(), 0x3F800000 | high]).int().view(torch.float32)
    param = torch.nn.Parameter(torch.zeros_like(values, dtype=torch.bfloat16, device=device))
    param.grad_dtype = torch.float32
    optimizer = GradientSubtractor([param], master_weights="split", execution=execution)
    for grad in -values, torch.zeros_like(values):
        param.grad = grad.to(device)
        optimizer.step()
        is_number, rounded = ~values.isnan(), param.detach().cpu()
        assert torch.equal(rounded.isnan(), ~is_number)
        is_stored = is_number & rounded.isfinite()
        assert torch.equal(get_master_weight(optimizer, param)[is_stored], values[is_stored])
        is_not_tie = is_number & (values.view(torch.int32) & 0xFFFF != 0x8000)
        assert torch.equal(rounded[is_not_tie], values.bfloat16()[is_not_tie])


def test_every_bit_survives_and_parameter_is_rounded_to_nearest(device):
    assert_every_bit_survives(device)


def train_with_master_weights(name, mode, device="cpu", steps=range(3)):
    params = runs.make_params(device=device, dtype=torch.bfloat16)
    optimizer = ALL[name](params, master_weights=mode)
    return optimizer, runs.train(optimizer, params, steps)


def list_master_weights(optimizer, params):
    return [get_master_weight(optimizer, param) for param in params]


@pytest.mark.parametrize("name", ONE_PER_OPTIMIZER)
def test_equals_float32_copy_with_half_of_its_bytes(name, device):
    split, semi = (train_with_master_weights(name, mode, device) for mode in ("split", "semi"))
    torch.testing.assert_close(
        list_master_weights(*split), list_master_weights(*semi), rtol=0, atol=1e-6 * (device != "cpu")
    )
    split_nbytes, semi_nbytes = (sum(t.nbytes for t in runs.get_state_tensors(run[0])) for run in (split, semi))
    assert semi_nbytes - split_nbytes == 2 * sum(param.numel() for param in split[1])


@pytest.mark.parametrize(("saved_mode", "mode"), [("split", "semi"), ("semi", "split"), ("split", False)])
def test_checkpoint_converts_between_formats(saved_mode, mode):
    saved, saved_params = train_with_master_weights("adamw", saved_mode)
    params = [torch.nn.Parameter(tensor) for tensor in runs.clone_tensors(saved_params)]
    optimizer = ALL["adamw"](params, master_weights=mode)
    optimizer.load_state_dict(saved.state_dict())
    assert ("master_param" in optimizer.state[params[0]]) == (mode == "semi")
    runs.assert_equal(list_master_weights(optimizer, params), list_master_weights(saved, saved_params))
    runs.assert_equal(runs.train(optimizer, params, [3]), runs.train(saved, saved_params, [3]))


@pytest.mark.parametrize(("saved_mode", "mode"), [("split", "semi"), ("semi", "split")])
def test_conversion_of_a_tie_keeps_the_weight(saved_mode, mode):
    param = torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    saved, optimizer = (GradientSubtractor([param], master_weights=item) for item in (saved_mode, mode))
    param.grad = -torch.tensor([1.0, 3.0]).bfloat16() * 2**-8
    saved.step()
    optimizer.load_state_dict(saved.state_dict())
    param.grad.zero_()
    optimizer.step()
    assert get_master_weight(optimizer, param).tolist() == pytest.approx([1 + 2**-8, 1 + 3 * 2**-8], abs=2**-23)


@pytest.mark.parametrize("value", [0.0, -0.0, 3.0])
def test_modified_parameter_keeps_its_new_value(value):
    optimizer, params = train_with_master_weights("adamw", "split", steps=[0])
    with torch.no_grad():
        params[0].fill_(value)
    optimizer.param_groups[0].update(lr=0.0)
    optimizer.step()
    assert (params[0] == value).all()


def test_float16_raises_and_float32_needs_no_remainder():
    with pytest.raises(ValueError, match=r'bfloat16.*"semi"'):
        runs.run_optimizer(AdamW, dtype=torch.float16, master_weights="split")
    runs.assert_equal(runs.run_optimizer(AdamW, master_weights="split"), runs.run_optimizer(AdamW))
