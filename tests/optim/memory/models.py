"""A small model with every awkward kind of parameter, and a training loop for it."""

import contextlib

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardstep.optim.planning.param_info import ParamInfo
from shardstep.optim.state.offload import pinned_memory
from tests.utils import runs

WIDTH, VOCAB_SIZE = 32, 150


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 130), nn.Linear(130, WIDTH)
        self.unused = nn.Linear(WIDTH, 5)

    def forward(self, x, use_reentrant=None):
        return self.compute(x) if use_reentrant is None else checkpoint(self.compute, x, use_reentrant=use_reentrant)

    def compute(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class TiedModel(nn.Module):
    """`block_order` may repeat a block. `use_reentrant` checkpoints the calls at `checkpointed_calls`."""

    def __init__(self, block_order=(0, 1), use_reentrant=None, checkpointed_calls=range(9)):
        super().__init__()
        torch.manual_seed(0)
        self.block_order, self.use_reentrant, self.checkpointed_calls = block_order, use_reentrant, checkpointed_calls
        self.embedding, self.blocks = nn.Embedding(VOCAB_SIZE, WIDTH), nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, VOCAB_SIZE, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        for call_index, block in enumerate(self.blocks[index] for index in self.block_order):
            x = block(x, self.use_reentrant if call_index in self.checkpointed_calls else None)
        return self.head(x).float().logsumexp(1).mean()


def make_batch(device, *key):
    """The tokens are distinct, so that the embedding's backward pass is deterministic."""
    return runs.make_random_tensor((VOCAB_SIZE,), *key).argsort()[:12].to(device)


def train(model, optimizer, steps=range(3), micro_batch_count=1, rank=0):
    device = next(model.parameters()).device
    for step in steps:
        for group in optimizer.param_groups:
            group["lr"] = 0.01 / (step + 1)
        for index in range(micro_batch_count):
            with optimizer.accumulate_gradients() if index < micro_batch_count - 1 else contextlib.nullcontext():
                model(make_batch(device, step, index, rank)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return list_tensors(model, optimizer)


def list_tensors(model, optimizer):
    return [*model.parameters(), *runs.get_state_tensors(optimizer)]


def emulate_offloading_on_cpu(monkeypatch):
    """Give CPU parameters arenas and staging buffers too. Only the pinning and the streams are missing."""
    monkeypatch.setattr(ParamInfo, "is_offloaded", property(lambda parameter: parameter.modes.offload_state))
    monkeypatch.setattr(pinned_memory.PinnedArena, "_register", lambda arena: None)
