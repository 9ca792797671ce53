"""Trains a small GPT with FSDP2 or ZeRO, and resumes from its latest checkpoint at any world size.

torchrun --standalone --nproc-per-node gpu examples/train_gpt.py --optimizer muon --checkpoints checkpoints
"""

import argparse
import math
import os
import shutil
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gpt import GPT, HEAD_SIZE, TextDataset, sample_batch
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import shardstep

OPTIMIZERS = {
    "muon": partial(shardstep.Muon, lr=4e-3, nesterov=True),
    "adamuon": partial(shardstep.Muon, lr=4e-3, nesterov=True, algo="adamuon"),
    "normuon": partial(shardstep.Muon, lr=4e-3, nesterov=True, algo="normuon"),
    "adamw": partial(shardstep.AdamW, lr=2e-3),
    "adabelief": partial(shardstep.AdaBelief, lr=2e-3),
    "lion": partial(shardstep.Lion, lr=4e-4),
    "luminav": partial(shardstep.LuminaV, lr=2e-3),
    "turboadam": partial(shardstep.TurboAdam, lr=2e-3),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", choices=OPTIMIZERS, default="muon")
    parser.add_argument("--text", type=Path, help="default: the source of Python's standard library")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument(
        "--batch", type=int, help="the global batch size; default: 24, rounded up to a multiple of the world size"
    )
    parser.add_argument("--context", type=int, default=64, help="the sequence length")
    parser.add_argument("--width", type=int, default=128, help="a multiple of 64")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--zero", action="store_true", help="use DDP with ZeRO-1 instead of FSDP2")
    parser.add_argument("--capture", action="store_true", help="replay each iteration from a CUDA graph")
    parser.add_argument("--qk-clip", type=float, metavar="THRESHOLD", help="clip the attention logits, such as at 100")
    parser.add_argument(
        "--log-stats", action="store_true", help="print each parameter's gradient, update and weight RMS"
    )
    parser.add_argument("--checkpoints", type=Path, help="a directory that all ranks can access")
    parser.add_argument("--interval", type=int, default=100, help="steps between validations and checkpoints")
    return parser.parse_args()


def get_lr_factor(step: int, step_count: int) -> float:
    """Linear warmup, then cosine decay. It depends only on `step`, so there is no scheduler state to save."""
    return min((step + 1) / (0.05 * step_count + 1), 1) * (1 + math.cos(math.pi * step / step_count)) / 2


def list_checkpoint_steps(directory: Path) -> list[int]:
    """DCP writes .metadata last, so a checkpoint that has this file is complete."""
    return sorted(int(file.parent.name) for file in directory.glob("[0-9]*/.metadata"))


def save_checkpoint(model: torch.nn.Module, optimizer: torch.optim.Optimizer, directory: Path, step: int) -> None:
    model_state, optimizer_state = get_state_dict(model, optimizer)
    dcp.save({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=directory / str(step))
    if dist.get_rank() == 0:
        for old_step in list_checkpoint_steps(directory)[:-2]:
            shutil.rmtree(directory / str(old_step))


def load_latest_checkpoint(model: torch.nn.Module, optimizer: torch.optim.Optimizer, directory: Path) -> int:
    """Return the step to resume from, which is 0 if `directory` has no checkpoint."""
    if not (steps := list_checkpoint_steps(directory)):
        return 0
    model_state, optimizer_state = get_state_dict(model, optimizer)
    state = {"model": model_state, "optimizer": optimizer_state}
    dcp.load(state, checkpoint_id=directory / str(steps[-1]))
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return steps[-1]


def format_update_stats(optimizer: shardstep.ShardedOptimizer) -> str:
    """The statistics are the same on all ranks. Formatting them synchronizes with the host, so do it rarely."""
    return "\n".join(
        f"  {name:<32}" + "".join(f"  {key} {value:.2e}" for key, value in stats.items())
        for name, stats in optimizer.get_update_stats().items()
    )


def main() -> None:
    args = parse_arguments()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    args.batch = args.batch or math.ceil(24 / world_size) * world_size
    if args.batch % world_size:
        raise SystemExit(f"--batch {args.batch} must be a multiple of the world size, {world_size}.")
    if args.capture and args.zero:
        raise SystemExit("--capture requires FSDP2 in this example; remove --zero.")
    dataset = TextDataset(args.text, args.context, device)

    torch.manual_seed(0)
    model: torch.nn.Module = GPT(args.width, args.layers, args.context).to(device)
    attention_layers = {}
    for block in model.blocks if args.qk_clip is not None else ():
        block.records_max_logits = True
        attention_layers[block] = shardstep.FusedQKVProjection(
            block.qkv, num_heads=args.width // HEAD_SIZE, head_dim=HEAD_SIZE, interleaved=False
        )
    if args.zero:
        model = DistributedDataParallel(model)
    else:
        mesh = init_device_mesh(device.type, (world_size,))
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
    optimizer = OPTIMIZERS[args.optimizer](
        model,
        weight_decay=0.1,
        decay_1d=False,
        max_grad_norm=1.0,
        shard_state=args.zero,
        track_update_stats=args.log_stats,
    )
    peak_lrs = [group["lr"] for group in optimizer.param_groups]
    start_step = load_latest_checkpoint(model, optimizer, args.checkpoints) if args.checkpoints else 0

    def train_step(batch: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Return the loss, and with --qk-clip each layer's greatest logits over all ranks."""
        loss = model(batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if not attention_layers:
            return loss.detach(), []
        max_logits = {layer: block.max_logits for block, layer in attention_layers.items()}
        return loss.detach(), list(optimizer.clip_attention_logits(max_logits, args.qk_clip).values())

    run_train_step = shardstep.capture(train_step, optimizer) if args.capture else train_step
    for step in tqdm(
        range(start_step, args.steps), initial=start_step, total=args.steps, disable=rank > 0, mininterval=1
    ):
        for group, peak_lr in zip(optimizer.param_groups, peak_lrs, strict=True):
            group["lr"] = peak_lr * get_lr_factor(step, args.steps)
        loss, maxima = run_train_step(sample_batch(dataset.training, args.batch, seed=step)[rank::world_size])
        if (step + 1) % args.interval == 0 or step + 1 == args.steps:
            with torch.no_grad():
                validation_batch = sample_batch(dataset.validation, 8 * args.batch, seed=0)[rank::world_size]
                losses = torch.stack([loss, model(validation_batch)])
            dist.all_reduce(losses, dist.ReduceOp.AVG)
            if rank == 0:
                tqdm.write(f"step {step + 1}: training loss {losses[0]:.4f}, validation loss {losses[1]:.4f}")
                if maxima:
                    tqdm.write(f"  greatest attention logit {torch.cat(maxima).max():.3f}")
                if args.log_stats:
                    tqdm.write(format_update_stats(optimizer))
            if args.checkpoints:
                save_checkpoint(model, optimizer, args.checkpoints, step + 1)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
