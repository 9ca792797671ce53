"""Muon's parameter groups, and parameters that hold several matrices."""

import re

import pytest
import torch
from torch import nn

from shardstep import Muon, muon_groups
from shardstep.optim.executors.matrix import matrix_pipeline
from tests.utils import runs
from tests.utils.optimizer_configs import ALL, DECLARATIONS


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(64, 16), nn.Parameter(torch.randn(1, 9, 16))
        self.patches, self.depthwise = (nn.Conv2d(3, 16, 4, bias=False), nn.Conv1d(16, 16, 5, groups=16, bias=False))
        self.layer = nn.ModuleDict({"qkv": nn.Linear(16, 48), "output": nn.Linear(16, 16, bias=False)})
        self.lora_a, self.lora_b = nn.Linear(1024, 2, bias=False), nn.Linear(2, 16, bias=False)
        self.experts = nn.Parameter(torch.randn(4, 32, 16))
        self.lm_head = nn.Linear(16, 64, bias=False)


def get_rule_labels(optimizer):
    rows = [re.split(r"  +", line) for line in optimizer.summary().splitlines()[1:] if not line.startswith("total")]
    return {row[0]: row[2] for row in rows}


@pytest.mark.parametrize("wrap", [lambda model: model, torch.compile])
def test_module_is_routed_by_layer_type(wrap):
    assert get_rule_labels(Muon(wrap(Model()))) == {
        **dict.fromkeys(
            ["tokens.weight", "positions", "depthwise.weight", "layer.qkv.bias", "lm_head.weight"], "adamw"
        ),
        **dict.fromkeys(["patches.weight", "layer.qkv.weight", "layer.output.weight"], "muon"),
        **dict.fromkeys(["lora_a.weight", "lora_b.weight"], "muon"),
        "experts": "muon, 4 matrices",
    }


def test_muon_groups_accepts_declarations_and_overrides():
    groups = muon_groups(Model(), {"*.qkv.*": {"rows": 3}})
    groups[0].update(use_fallback=True)
    labels = get_rule_labels(Muon(groups))
    assert (labels["layer.qkv.weight"], labels["layer.qkv.bias"], labels["experts"]) == (
        "muon, 3 matrices",
        "adamw",
        "adamw",
    )
    with pytest.raises(ValueError, match="matches 'qkv'"):
        muon_groups(Model(), {"qkv": {"rows": 3}})


@pytest.mark.parametrize("trainable", ["", "lora", "tokens"])
def test_scheduler_scales_muon_and_fallback_lr(trainable):
    model = Model()
    for name, param in model.named_parameters():
        param.requires_grad_(name.startswith(trainable))
    params = [p for p in model.parameters() if p.requires_grad]
    optimizer = Muon(model.parameters(), lr=0.5, fallback_lr=0.25, weight_decay=1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    before = runs.clone_tensors(params)
    for param in params:
        param.grad = torch.zeros_like(param)
    for _ in range(2):
        optimizer.step()
        scheduler.step()
    assert optimizer.state.keys() == set(params)
    factors = [0.5 * 0.75 if optimizer.state[p]["use_muon"] else 0.75 * 0.875 for p in params]
    torch.testing.assert_close(params, [w * factor for w, factor in zip(before, factors, strict=True)])


def test_adamw_lr_is_deprecated_alias_of_fallback_lr():
    with pytest.warns(FutureWarning, match="fallback_lr"):
        assert Muon(runs.make_params(), lr=0.5, adamw_lr=0.125).defaults["fallback_lr_scale"] == 0.25


@pytest.mark.parametrize("name", ["muon", "adamuon"])
@pytest.mark.parametrize("case", DECLARATIONS)
def test_declared_matrices_match_separate_parameters(name, case, device):
    shape, declaration, split = DECLARATIONS[case]
    params = runs.make_params([shape], device)
    separate = [nn.Parameter(part.clone()) for part in split(params[0].detach())]
    start = runs.clone_tensors(separate)
    optimizer, reference = (
        ALL[name]([{"params": params, "matrices": declaration}]),
        ALL[name]([{"params": separate, "use_muon": True}]),
    )
    for step in range(3):
        runs.set_gradients(params, step)
        for part, grad in zip(separate, split(params[0].grad), strict=True):
            part.grad = grad.contiguous()
        optimizer.step()
        reference.step()
    runs.assert_updates_close(split(params[0]), separate, start=start)


def test_result_is_independent_of_bucket_size(device, monkeypatch):
    shapes = [(24, 48)] * 5 + [(48, 24), (17, 17)]
    expected = runs.run_optimizer(ALL["adamuon"], shapes, device)
    monkeypatch.setattr(matrix_pipeline, "BUCKET_NUMEL", 10_000)
    runs.assert_updates_close(runs.run_optimizer(ALL["adamuon"], shapes, device), expected)


def test_parametrized_weight_is_routed_by_layer_type():
    labels = get_rule_labels(Muon(nn.utils.parametrizations.weight_norm(nn.Conv1d(32, 64, 7, bias=False))))
    assert labels == {"parametrizations.weight.original0": "adamw", "parametrizations.weight.original1": "muon"}
