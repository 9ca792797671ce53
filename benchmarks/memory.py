"""Measures a full fine-tuning iteration of a bf16 Llama with activation checkpointing, in each memory mode.

python benchmarks/memory.py --models 1B --cases "torch AdamW, fused" "TurboAdam, both"
"""

import gc
import importlib.util
import statistics
from collections.abc import Callable
from functools import partial

import torch
from harness import measure
from harness.result_files import NOT_INSTALLED, ResultWriter, make_argument_parser
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import shardstep
from shardstep.optim.state.offload.pinned_memory import allocate_pinned, get_device_view

VOCAB_SIZE, SEQUENCE_LENGTH, TOKEN_COUNTS, LR = 128256, 2048, (2048, 8192), 1e-5
MODELS = {
    "1B": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8B": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
CALL_COUNTS = {"1B": 10, "8B": 4}
MODES = {
    "": {},
    ", in backward": {"step_in_backward": True},
    ", offloaded": {"offload_state": True},
    ", both": {"step_in_backward": True, "offload_state": True},
}


def make_torch_adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), LR, fused=True)


def make_torch_adamw_on_pinned_state(model: nn.Module) -> torch.optim.Optimizer:
    """The fused kernel accesses the moments in host memory, as in torchtitan's state offloading."""
    optimizer, params = make_torch_adamw(model), list(model.parameters())
    device = params[0].device
    optimizer.host_moments = allocate_pinned([(param.shape, param.dtype) for param in params] * 2, {device})
    views = [get_device_view(moment, device).zero_() for moment in optimizer.host_moments]
    for param, exp_avg, exp_avg_sq in zip(params, views, views[len(params) :], strict=False):
        optimizer.state[param] = {"step": torch.zeros((), device=device), "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    return optimizer


def make_torchao_offload(model: nn.Module) -> torch.optim.Optimizer:
    from torchao.optim import CPUOffloadOptimizer

    return CPUOffloadOptimizer(model.parameters(), torch.optim.AdamW, offload_gradients=True, lr=LR, fused=True)


SHARDSTEP_FACTORIES = {
    "TurboAdam": shardstep.TurboAdam,
    "AdamW": shardstep.AdamW,
    "Muon, 8 bits": partial(shardstep.Muon, momentum_bits=8),
}
TORCHAO = "torchao CPUOffloadOptimizer"
CASES: dict[str, Callable[[nn.Module], torch.optim.Optimizer]] = {
    "torch AdamW, fused": make_torch_adamw,
    "torch AdamW, fused, pinned state": make_torch_adamw_on_pinned_state,
    TORCHAO: make_torchao_offload,
    **{
        label + suffix: partial(factory, lr=LR, **modes)
        for label, factory in SHARDSTEP_FACTORIES.items()
        for suffix, modes in MODES.items()
    },
    "TurboAdam, both, split": partial(shardstep.TurboAdam, lr=LR, master_weights="split", **MODES[", both"]),
}


def build_model(name: str) -> nn.Module:
    config = LlamaConfig(
        num_attention_heads=32, num_key_value_heads=8, vocab_size=VOCAB_SIZE, use_cache=False, **MODELS[name]
    )
    torch.set_default_dtype(torch.bfloat16)
    with torch.device(measure.DEVICE):
        model = LlamaForCausalLM(config)
    torch.set_default_dtype(torch.float32)
    model.gradient_checkpointing_enable()
    return model


def measure_case(model_name: str, label: str, writer: ResultWriter) -> None:
    """The first peak includes the optimizer's constructor and the first iteration."""
    model = build_model(model_name)
    torch.cuda.reset_peak_memory_stats()
    optimizer = CASES[label](model)

    def run_iteration(batch: torch.Tensor) -> None:
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for token_count in TOKEN_COUNTS:
        batch = torch.randint(VOCAB_SIZE, (token_count // SEQUENCE_LENGTH, SEQUENCE_LENGTH), device=measure.DEVICE)
        first_ms, *times = (measure.time_call(partial(run_iteration, batch)) for _ in range(CALL_COUNTS[model_name]))
        values = {
            "iteration_ms": statistics.median(times),
            "first_iteration_ms": first_ms,
            "peak_gb": torch.cuda.max_memory_allocated() / 1e9,
            "peak_reserved_gb": torch.cuda.max_memory_reserved() / 1e9,
        }
        writer.add_row({"optimizer": label, "model": model_name, "token_count": token_count}, {"values": values})
        torch.cuda.reset_peak_memory_stats()
    for param in model.parameters():  # torchao's hooks keep the model alive.
        param.untyped_storage().resize_(0)


def main() -> None:
    parser = make_argument_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="LABEL")
    args = parser.parse_args()
    writer = ResultWriter(args.output_path)
    measure.require_gpu()
    for model_name in args.models:
        for label in args.cases:
            if label == TORCHAO and importlib.util.find_spec("torchao") is None:
                key = {"optimizer": label, "model": model_name, "token_count": TOKEN_COUNTS[0]}
                writer.add_row(key, {"status": NOT_INSTALLED, "package": "torchao"})
                continue
            measure_case(model_name, label, writer)
            gc.collect()
            torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
