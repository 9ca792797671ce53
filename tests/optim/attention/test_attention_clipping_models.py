"""QK-clip's effect on the attention logits of real models."""

import copy
import math

import pytest
import torch
from torch import nn

from shardstep import FusedQKVProjection, MLAProjections, Muon, QKProjections

SIZES = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
MLP = {"intermediate_size": 16}
LATENT_SIZES = {"q_lora_rank": 12, "kv_lora_rank": 10, "qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 5}
HEADS = {"num_heads": 4, "head_dim": 8}
# The config's options, and the projections of an attention module.
ARCHITECTURES = {
    "gpt2": ({}, lambda m: FusedQKVProjection(m.c_attn, **HEADS, interleaved=False)),
    "gpt_neox": (MLP, lambda m: FusedQKVProjection(m.query_key_value, **HEADS, interleaved=True)),
    "qwen2": (MLP | {"num_key_value_heads": 2}, lambda m: QKProjections(m.q_proj, m.k_proj, **HEADS)),
    "deepseek_v3": (
        MLP | LATENT_SIZES | {"num_key_value_heads": 4},
        lambda m: MLAProjections(m.q_b_proj, m.kv_b_proj, num_heads=4, nope_head_dim=6, rope_head_dim=4),
    ),
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_transformers_logits_are_scaled_and_values_are_not(architecture):
    transformers = pytest.importorskip("transformers")
    records = []

    def record_attention(module, query, key, value, attention_mask, scaling, **_):
        group_size = query.shape[1] // key.shape[1]
        logits = scaling * query @ key.repeat_interleave(group_size, 1).mT
        records.append((module, group_size, logits.detach(), value.detach()))
        return (logits.softmax(-1) @ value.repeat_interleave(group_size, 1)).transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("record_logits", record_attention)
    options, make_projections = ARCHITECTURES[architecture]
    config = transformers.AutoConfig.for_model(architecture, **SIZES, **options)
    model = transformers.AutoModel.from_config(config, attn_implementation="record_logits").eval()
    for param in model.parameters():  # The biases start at 0, where scaling them would not show.
        nn.init.normal_(param)
    tokens = torch.randint(32, (2, 7))
    model(tokens)
    ((module, group_size, logits, values),) = records
    max_logits = logits.amax((0, 2, 3))
    group_maxima = max_logits.view(-1, group_size).amax(1).repeat_interleave(group_size)
    threshold = group_maxima.mean().item()

    Muon(model).clip_attention_logits({make_projections(module): max_logits}, threshold)
    model(tokens)
    *_, clipped_logits, clipped_values = records[1]
    factors = (threshold / group_maxima).clamp(max=1)
    assert factors.min() < 0.99 and factors.max() == 1
    torch.testing.assert_close(clipped_logits, logits * factors.view(-1, 1, 1), rtol=0, atol=1e-5 * threshold)
    assert torch.equal(clipped_values, values)


class RetrievalModel(nn.Module):
    """Each token must attend to itself alone. The loss falls for as long as the logits grow."""

    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(16, 32), nn.Linear(16, 32)

    def forward(self, x):
        q, k = (layer(x).unflatten(-1, (4, 8)).transpose(1, 2) for layer in (self.query, self.key))
        logits = q @ k.mT / math.sqrt(8)
        self.max_logits = logits.detach().amax((0, 2, 3))
        return (logits.softmax(-1) @ x.unsqueeze(1) - x.unsqueeze(1)).square().mean()


def test_logits_that_otherwise_explode_stay_near_the_threshold(device):
    def train(model, clips):
        optimizer, history = Muon(model, lr=0.05), []
        layer = QKProjections(model.query, model.key, **HEADS)
        for _ in range(150):
            model(batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            if clips:
                optimizer.clip_attention_logits({layer: model.max_logits}, threshold)
            history.append(model.max_logits)
        return torch.stack(history).cpu()

    model, batch, threshold = RetrievalModel().to(device), torch.randn(16, 8, 16).to(device), 20.0
    unclipped, clipped = train(copy.deepcopy(model), clips=False), train(model, clips=True)
    assert unclipped[-1].min() > 5 * threshold
    # A forward pass sees one step's growth on top of the threshold.
    assert 0.9 * threshold < clipped[50:].min() <= clipped.max() < 1.1 * threshold
