"""Hugging Face's Trainer."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import TrainerCallback, TrainingArguments

from ..optim.algorithms.muon.optimizer import Muon
from ..optim.algorithms.muon.routing import muon_groups
from ..optim.optimizer import ShardedOptimizer
from ..optim.wrappers import summarize
from .trainer_backward import check_arguments, step_in_last_micro_batch
from .trainer_checkpoints import load_checkpoint, save_sharded_state_in_full


def use_optimizer(trainer: Any, optimizer: type[ShardedOptimizer], **options: Any) -> None:
    """Make `trainer` build `optimizer` in place of its own AdamW, with the same weight decay groups.

    Args:
        trainer: a `transformers.Trainer` that has no optimizer yet.
        optimizer: the optimizer class.
        **options: its keywords. `lr` and `weight_decay` default to the trainer's arguments, as do `betas` and `eps`
            where those differ from Trainer's defaults.
    """
    if trainer.optimizer is not None:
        raise ValueError("The trainer has an optimizer already; call use_optimizer first, and pass no optimizers=.")
    if options.get("step_in_backward"):
        check_arguments(trainer.args)
    trainer.optimizer_cls_and_kwargs = _OptimizerBuilder, {"trainer": trainer, "target": optimizer, "options": options}
    trainer._load_optimizer_and_scheduler = partial(load_checkpoint, trainer, trainer._load_optimizer_and_scheduler)
    trainer.add_callback(_SummaryCallback())
    if options.get("shard_state"):
        save_sharded_state_in_full(trainer)
    if options.get("step_in_backward"):
        step_in_last_micro_batch(trainer)


class _OptimizerBuilder(torch.optim.Optimizer):
    """Trainer passes its own parameter groups only to a subclass of Optimizer."""

    def __new__(
        cls, groups: list[dict[str, Any]], trainer: Any, target: type[ShardedOptimizer], options: dict[str, Any]
    ) -> Any:
        args = trainer.args
        options = (
            {"lr": args.learning_rate, "weight_decay": args.weight_decay} | _get_adam_options(args, target) | options
        )
        decay_names = set(trainer.get_decay_parameter_names(trainer.model))
        names = {tensor: name for name, tensor in trainer.model.named_parameters()}
        for group in groups:
            if group["params"] and names.get(group["params"][0]) in decay_names:
                group["weight_decay"] = options["weight_decay"]
        # FSDP1's flat parameters have no names.
        if all(tensor in names for group in groups for tensor in group["params"]):
            if issubclass(target, Muon):
                groups = _split_by_role(groups, trainer.model)
            groups = [group | {"params": [(names[tensor], tensor) for tensor in group["params"]]} for group in groups]
        return target(groups, **options)


def _split_by_role(groups: list[dict[str, Any]], model: nn.Module) -> list[dict[str, Any]]:
    parts = []
    for role_group in muon_groups(model):
        tensors = {tensor for _, tensor in role_group["params"]}
        parts += [role_group | group | {"params": [p for p in group["params"] if p in tensors]} for group in groups]
    return [part for part in parts if part["params"]]


def _get_adam_options(args: Any, optimizer: type[ShardedOptimizer]) -> dict[str, Any]:
    """Trainer's defaults are AdamW's. They must not replace another optimizer's own, such as Lion's `betas`."""
    names = "adam_beta1", "adam_beta2", "adam_epsilon"
    changed = {name: value for name in names if (value := getattr(args, name)) != getattr(TrainingArguments, name)}
    options = {}
    if "adam_epsilon" in changed and "eps" in optimizer.OPTIONS:
        options["eps"] = changed["adam_epsilon"]
    if changed.keys() & {"adam_beta1", "adam_beta2"}:
        argument = inspect.signature(optimizer).parameters.get("betas")
        betas = list(argument.default if argument else (args.adam_beta1, args.adam_beta2))
        betas += [0.0] * (2 - len(betas))  # The optimizer's own check then names the number of betas that it takes.
        options["betas"] = changed.get("adam_beta1", betas[0]), changed.get("adam_beta2", betas[1]), *betas[2:]
    return options


class _SummaryCallback(TrainerCallback):  # type: ignore[misc]
    """Accelerate's wrapper forwards only the methods of torch's optimizers."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if not isinstance(wrapper := objects["optimizer"], ShardedOptimizer):
            wrapper.summary = partial(summarize, wrapper)
