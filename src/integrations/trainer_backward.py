"""Adapts Hugging Face's Trainer to `step_in_backward`."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import TrainerCallback

from ..optim.wrappers import unwrap_optimizer


def check_arguments(args: Any) -> None:
    if args.max_grad_norm is not None and args.max_grad_norm > 0:
        raise ValueError(
            f"Trainer cannot clip to max_grad_norm={args.max_grad_norm}, because step_in_backward applies the "
            "gradients first. Set max_grad_norm=0 in TrainingArguments, and pass max_param_grad_norm to use_optimizer "
            "to clip each parameter by its own norm."
        )
    if args.fp16:
        raise ValueError("fp16=True uses a GradScaler, which step_in_backward cannot work with. Use bf16=True.")


def step_in_last_micro_batch(trainer: Any) -> None:
    trainer.accelerator.backward = partial(_run_backward, trainer, trainer.accelerator.backward)
    # Trainer would log the norm of the freed gradients, which is 0. It logs nothing for None.
    trainer._get_grad_norm = lambda *args, **kwargs: unwrap_optimizer(trainer.optimizer).grad_norm
    trainer.add_callback(_HookCallback())


def _run_backward(trainer: Any, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    is_last = trainer.accelerator.sync_gradients
    with contextlib.nullcontext() if is_last else unwrap_optimizer(trainer.optimizer).accumulate_gradients():
        backward(*args, **kwargs)


class _HookCallback(TrainerCallback):  # type: ignore[misc]
    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        check_arguments(args)
        # Accelerate's FSDP2 has replaced the parameters. Before the first step, this hooks the new ones.
        unwrap_optimizer(objects["optimizer"]).zero_grad()
