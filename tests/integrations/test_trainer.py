"""`use_optimizer` in one process. Saving and loading on several ranks is tested in distributed/."""

import pytest
import safetensors.torch
import torch
import transformers

from shardstep import AdamW, Lion, Muon
from shardstep.integrations.transformers import use_optimizer
from tests.utils import golden, released_runs, runs

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
CONFIGS = {
    "2-D norms": transformers.CohereConfig(**SIZES, use_qk_norm=True, bos_token_id=1, eos_token_id=2),
    "2-D biases, decayed vectors": transformers.GptOssConfig(
        **SIZES, num_key_value_heads=4, head_dim=4, num_local_experts=4, num_experts_per_tok=2
    ),
}
DATA = [{"input_ids": row, "labels": row} for row in (runs.make_random_tensor((32, 8), 0).abs() * 7).long()]


def build_trainer(output_directory, config=CONFIGS["2-D norms"], **arguments):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.model.layers[0].self_attn.k_proj.requires_grad_(False)
    arguments = transformers.TrainingArguments(
        output_directory, max_steps=4, save_steps=2, learning_rate=0.01, weight_decay=0.5, use_cpu=True,
        disable_tqdm=True, **arguments,
    )  # fmt: skip
    return transformers.Trainer(model, arguments, train_dataset=DATA)


def list_groups(trainer):
    names = {parameter: name for name, parameter in trainer.model.named_parameters()}
    return [([names[p] for p in group["params"]], group["weight_decay"]) for group in trainer.optimizer.param_groups]


@pytest.mark.parametrize("name", CONFIGS)
def test_adamw_matches_trainer_default_and_exchanges_checkpoints(name, tmp_path):
    def train(directory, uses_shardstep, checkpoint=None):
        trainer = build_trainer(tmp_path / directory, CONFIGS[name], adam_beta1=0.8, adam_beta2=0.9, adam_epsilon=1e-4)
        if uses_shardstep:
            use_optimizer(trainer, AdamW)
        trainer.train(checkpoint and str(tmp_path / checkpoint / "checkpoint-2"))
        return list_groups(trainer), runs.clone_tensors(trainer.model.parameters())

    expected_groups, expected = train("torch", False)
    for groups, actual in train("shardstep", True), train("a", True, "torch"), train("b", False, "shardstep"):
        assert groups == expected_groups
        torch.testing.assert_close(actual, expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    ("optimizer_class", "arguments", "expected"),
    [
        (Lion, {"adam_beta1": 0.95, "adam_epsilon": 1e-6}, {"betas": (0.95, 0.99)}),
        (Muon, {}, {"betas": (0.9, 0.95), "eps": 1e-7}),
    ],
)
def test_trainer_adam_arguments_apply_only_if_set(optimizer_class, arguments, expected, tmp_path):
    trainer = build_trainer(tmp_path, **arguments)
    use_optimizer(trainer, optimizer_class)
    assert all(expected.items() <= group.items() for group in trainer.create_optimizer().param_groups)


def test_muon_uses_trainer_decay_exclusions_and_overrides(tmp_path):
    trainer = build_trainer(tmp_path, CONFIGS["2-D biases, decayed vectors"])
    use_optimizer(trainer, Muon, weight_decay=0.25, overrides={"lm_head.*": {"lr": 1e-4}})
    groups = trainer.create_optimizer().param_groups
    by_name = {name: group for group in groups for name in group["param_names"]}
    decay_names = trainer.get_decay_parameter_names(trainer.model)
    assert all(group["weight_decay"] == 0.25 * (name in decay_names) for name, group in by_name.items())
    assert [name for name, group in by_name.items() if group["lr"] != 0.01] == ["lm_head.weight"]
    assert groups[0]["use_muon"]


@pytest.mark.parametrize("name", released_runs.TRAINER_RUNS)
def test_format_1_checkpoint_keeps_its_param_groups(name, tmp_path):
    record, checkpoint = torch.load(golden.DIRECTORY / "format_1_routing.pt")[name], tmp_path / "checkpoint-2"
    released_runs.build_trainer(name, tmp_path).train()
    safetensors.torch.save_file(record["model"], checkpoint / "model.safetensors", {"format": "pt"})
    for key in "optimizer", "scheduler":
        torch.save(record[key], checkpoint / f"{key}.pt")
    trainer = released_runs.build_trainer(name, tmp_path)
    trainer.train(str(checkpoint))
    torch.testing.assert_close(runs.clone_tensors(trainer.model.parameters()), record["expected"], rtol=0, atol=2e-5)


def test_memory_options_match_ordinary_step_with_accumulation_and_resume(tmp_path):
    def train(directory, checkpoint=None, **modes):
        arguments = {"max_grad_norm": 0, "gradient_accumulation_steps": 3, "logging_steps": 1}
        trainer = build_trainer(tmp_path / directory, gradient_checkpointing=True, **arguments)
        trainer.model.bfloat16()
        use_optimizer(trainer, Muon, master_weights="split", max_param_grad_norm=0.1, **modes)
        trainer.train(checkpoint)
        return runs.clone_tensors(trainer.model.parameters()), trainer.state.log_history[3]["grad_norm"]

    modes = {"step_in_backward": True, "offload_state": True}
    expected, expected_norm = train("ordinary")
    for actual, norm in train("new", **modes), train("resumed", str(tmp_path / "ordinary" / "checkpoint-2"), **modes):
        runs.assert_equal(actual, expected)
        assert norm == pytest.approx(expected_norm, rel=0.01)


def test_step_in_backward_never_skips_trainer_clipping(tmp_path):
    with pytest.raises(ValueError, match=r"max_grad_norm=0.*max_param_grad_norm"):
        use_optimizer(build_trainer(tmp_path), AdamW, step_in_backward=True)
    trainer = build_trainer(tmp_path, save_strategy="no")
    trainer.optimizer = AdamW(trainer.model, step_in_backward=True)
    with pytest.raises(RuntimeError, match="max_param_grad_norm"):
        trainer.train()
