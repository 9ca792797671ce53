"""Measures the validation loss of a 92M-parameter GPT with each optimizer. One run takes about a minute on an H100.

python benchmarks/convergence.py --out convergence.json [--seeds 0 1] [--only "TurboAdam" "torch AdamW"]
"""

import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from harness import measure
from harness.language_model import LanguageModel, load_tokens, sample_batch
from harness.result_files import ResultWriter, make_argument_parser
from torch import Tensor

import shardstep

STEP_COUNT, WARMUP_STEP_COUNT, BATCH_SIZE, VALIDATION_BATCH_COUNT = 1500, 60, 48, 30
ADAM = {"lr": 1e-3, "betas": (0.9, 0.95), "weight_decay": 0.1}
HIGH_BETA2_ADAM = ADAM | {"betas": (0.9, 0.999)}
LION = {"lr": 2e-4, "weight_decay": 0.5}
MUON = {"lr": 2e-3, "weight_decay": 0.1, "nesterov": True}
ROW_SELECTION = MUON | {"lr": 4e-3, "nesterov": False, "row_fraction": 0.25}
OptimizerFactory = Callable[[torch.nn.Module], torch.optim.Optimizer]


def make_torch_adamw(model: torch.nn.Module, **options: object) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fused=True, **options)


OPTIMIZERS: dict[str, tuple[OptimizerFactory, float]] = {
    "torch AdamW": (partial(make_torch_adamw, **ADAM), 64),
    "TurboAdam": (partial(shardstep.TurboAdam, **ADAM), 8.5),
    "torch AdamW, beta2 = 0.999": (partial(make_torch_adamw, **HIGH_BETA2_ADAM), 64),
    "TurboAdam, beta2 = 0.999": (partial(shardstep.TurboAdam, **HIGH_BETA2_ADAM), 8.5),
    "TurboAdam, UState": (partial(shardstep.TurboAdam, **ADAM, m_codec="ustate"), 6.625),
    "TurboAdam, 3-bit v, beta2 = 0.999": (partial(shardstep.TurboAdam, **HIGH_BETA2_ADAM, v_bits=3), 7.5),
    "Lion": (partial(shardstep.Lion, **LION), 32),
    "Lion, 8 bits": (partial(shardstep.Lion, **LION, optim_bits=8), 8.25),
    "Muon": (partial(shardstep.Muon, **MUON), 32),
    "Muon, 8 bits": (partial(shardstep.Muon, **MUON, momentum_bits=8), 8.25),
    "Muon, fast": (partial(shardstep.Muon, **MUON, ns_coefficients="fast"), 32),
    "Muon, cautious weight decay": (partial(shardstep.Muon, **MUON, cautious_weight_decay=True), 32),
    "Muon, 1/4 of the rows": (partial(shardstep.Muon, **ROW_SELECTION), 32),
    "NorMuon": (partial(shardstep.Muon, **MUON, algo="normuon"), 32),
    "NorMuon, 1/4 of the rows": (partial(shardstep.Muon, **ROW_SELECTION, algo="normuon"), 32),
    "AdaMuon": (partial(shardstep.Muon, **MUON, algo="adamuon"), 64),
    "AdaBelief": (partial(shardstep.AdaBelief, **ADAM), 64),
    "LuminaV": (partial(shardstep.LuminaV, **ADAM), 64),
}
"""Each factory, with the nominal state bits per element. For Muon, those are the hidden matrices'."""


def get_lr_factor(step: int) -> float:
    """Linear warmup, then linear decay to zero over the second half."""
    return min((step + 1) / WARMUP_STEP_COUNT, 1, 2 * (1 - step / STEP_COUNT))


def train_model(model: LanguageModel, make_optimizer: OptimizerFactory, tokens: Tensor, seed: int) -> float:
    """Return the loss on the first 5 % of `tokens`, after training on the rest. `seed` determines the batches."""
    validation_tokens, training_tokens = tokens.tensor_split([len(tokens) // 20])
    torch.manual_seed(seed)
    model.reset_parameters()
    optimizer, generator = make_optimizer(model), torch.Generator(tokens.device).manual_seed(seed)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, get_lr_factor)
    for _ in range(STEP_COUNT):
        model(sample_batch(training_tokens, BATCH_SIZE, generator)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    generator.manual_seed(99)
    # torch.no_grad() would trigger a recompilation.
    losses = [
        model(sample_batch(validation_tokens, BATCH_SIZE, generator)).item() for _ in range(VALIDATION_BATCH_COUNT)
    ]
    return sum(losses) / len(losses)


def main() -> None:
    parser = make_argument_parser(__doc__, "the JSON file to update; runs that it already has are not repeated")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--only", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS), metavar="LABEL")
    parser.add_argument("--token-cache", type=Path, default=Path(tempfile.gettempdir()) / "shardstep_tokens.pt")
    args = parser.parse_args()
    measure.require_gpu()

    writer = ResultWriter(args.output_path)
    tokens, model = load_tokens(args.token_cache).to(measure.DEVICE), LanguageModel().to(measure.DEVICE)
    model.compile()
    for seed, label in itertools.product(args.seeds, args.only):
        key, (make_optimizer, state_bits) = {"optimizer": label, "seed": seed}, OPTIMIZERS[label]
        if not writer.has_row(key):
            loss = train_model(model, make_optimizer, tokens, seed)
            writer.add_row(key, {"values": {"validation_loss": loss, "state_bits": state_bits}})


if __name__ == "__main__":
    main()
