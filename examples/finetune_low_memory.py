"""Fully fine-tunes a pretrained language model in little more GPU memory than its bf16 weights and activations.

python examples/finetune_low_memory.py
python examples/finetune_low_memory.py --model YOUR_8B_MODEL --sequence-length 2048 --batch-size 1 --lr 1e-5
"""

import argparse
import pydoc_data.topics
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_cosine_schedule_with_warmup

import shardstep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--sequence-length", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--out", dest="output_directory", type=Path, help="where to save the model")
    args = parser.parse_args()

    # Most CPUs emulate bf16 matrix products, far more slowly than they do fp32.
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    text = args.text.read_text() if args.text else "\n".join(pydoc_data.topics.topics.values())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False)["input_ids"], device=device)
    validation_batch, *batches = tokens.unfold(0, args.sequence_length, args.sequence_length).split(args.batch_size)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
    model.gradient_checkpointing_enable({"use_reentrant": False})

    optimizer = shardstep.TurboAdam(
        model,
        lr=args.lr,
        step_in_backward=True,  # No gradient outlives its layer's backward pass.
        offload_state=True,  # 1.06 bytes per parameter, in host memory.
        max_param_grad_norm=1.0,  # A global norm would need all gradients at once.
    )
    scheduler = get_cosine_schedule_with_warmup(optimizer, args.steps // 10, args.steps)

    @torch.no_grad()
    def compute_validation_loss() -> float:
        return model.eval()(validation_batch, labels=validation_batch).loss.item()

    initial_loss = compute_validation_loss()
    model.train()
    for step in range(args.steps):
        batch = batches[step % len(batches)]
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        scheduler.step()
        if (step + 1) % 10 == 0:
            print(f"step {step + 1}: loss {loss.item():.3f}, gradient norm {optimizer.grad_norm.item():.2f}")
    print(f"validation loss {initial_loss:.3f} -> {compute_validation_loss():.3f}")
    if device == "cuda":
        print(f"peak GPU memory {torch.cuda.max_memory_allocated() / 1e9:.2f} GB")
    if args.output_directory:
        model.save_pretrained(args.output_directory)


if __name__ == "__main__":
    main()
