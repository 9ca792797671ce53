"""A small byte-level GPT and its dataset."""

import math
import sysconfig
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

HEAD_SIZE = 64


@torch.no_grad()
def compute_max_logits(q: Tensor, k: Tensor) -> Tensor:
    """Return each head's greatest causal attention logit, which scaled_dot_product_attention does not report."""
    logits = q @ k.mT / math.sqrt(HEAD_SIZE)  # (batch, heads, queries, keys)
    is_future = torch.ones(logits.shape[-2:], dtype=torch.bool, device=logits.device).triu(1)
    return logits.masked_fill_(is_future, -math.inf).amax((0, 2, 3))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.mix = nn.Linear(width, width, bias=False)
        self.mlp: nn.Module = nn.Sequential(
            nn.Linear(width, 4 * width, bias=False), nn.GELU(), nn.Linear(4 * width, width, bias=False)
        )
        self.records_max_logits = False
        self.max_logits: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_SIZE)).permute(2, 0, 3, 1, 4)
        if self.records_max_logits:
            self.max_logits = compute_max_logits(q, k)
        attention_output = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attention_output.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class GPT(nn.Module):
    def __init__(self, width: int, layer_count: int, sequence_length: int, vocab_size: int = 256) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(sequence_length, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layer_count))
        self.norm = nn.RMSNorm(width)
        self.head = nn.Linear(width, vocab_size, bias=False)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, sequences: Tensor) -> Tensor:
        """Return the mean next-token loss. `sequences` has the shape (batch_size, sequence_length + 1)."""
        x = self.tokens(sequences[:, :-1]) + self.positions.weight
        for block in self.blocks:
            x = block(x)
        return functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1).float(), sequences[:, 1:].flatten())


class TextDataset:
    """The bytes of `path`, by default the source of Python's standard library. The last 5 % is the validation set."""

    def __init__(self, path: Path | None, sequence_length: int, device: torch.device | str) -> None:
        stdlib_directory = Path(sysconfig.get_path("stdlib"))
        packages = ["", "asyncio", "email", "http", "importlib", "logging", "multiprocessing", "unittest", "xml"]
        files = (
            [path] if path else [file for name in packages for file in sorted((stdlib_directory / name).glob("*.py"))]
        )
        data = bytearray(b"".join(file.read_bytes() for file in files))
        if len(data) < (min_length := 40 * sequence_length):
            raise SystemExit(
                f"The text has {len(data)} bytes, but sequence length {sequence_length} needs {min_length}."
            )
        tokens = torch.frombuffer(data, dtype=torch.uint8).to(device)
        splits = tokens.tensor_split([len(tokens) * 19 // 20])
        self.training, self.validation = (split.unfold(0, sequence_length + 1, 1) for split in splits)


def sample_batch(sequences: Tensor, batch_size: int, seed: int) -> Tensor:
    """Return a batch that depends only on `seed`, so that neither the world size nor a restart changes the data."""
    indices = torch.randint(len(sequences), (batch_size,), generator=torch.Generator().manual_seed(seed))
    return sequences[indices.to(sequences.device, non_blocking=True)].long()
