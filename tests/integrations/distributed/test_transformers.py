import copy
import os
from unittest import mock

import accelerate
import pytest
import torch
import torch.distributed as dist
import transformers

from shardstep import AdamW, Muon, TurboAdam
from shardstep.integrations.transformers import use_optimizer
from tests.utils import runs

DATA = [{"input_ids": row, "labels": row} for row in (runs.make_random_tensor((48, 12), 0).abs() * 15).long()]
FSDP2 = {"fsdp": "full_shard", "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}


@pytest.fixture(autouse=True)
def _reset_accelerate():
    with mock.patch.dict(os.environ):
        yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def build_llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 96, "hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1))


def build_trainer(output_directory, device, **options):
    arguments = transformers.TrainingArguments(
        output_directory, max_steps=4, save_steps=2, per_device_train_batch_size=2, learning_rate=0.01,
        weight_decay=0.1, use_cpu=device == "cpu", disable_tqdm=True, **options,
    )  # fmt: skip
    return transformers.Trainer(build_llama(), arguments, train_dataset=DATA)


@pytest.mark.parametrize(
    ("optimizer_class", "parallelism"),
    [(Muon, "ddp"), (Muon, "zero"), (TurboAdam, "zero"), pytest.param(Muon, "fsdp2", marks=pytest.mark.gpu)],
)
def test_trainer_resumes_exactly(optimizer_class, parallelism, device, shared_directory):
    def train(checkpoint):
        trainer = build_trainer(shared_directory, device, **(FSDP2 if parallelism == "fsdp2" else {}))
        use_optimizer(trainer, optimizer_class, shard_state=parallelism == "zero")
        trainer.train(checkpoint)
        dist.all_reduce(torch.zeros(1))
        optimizer = trainer.optimizer.optimizer
        routes = {name: optimizer.state[p].get("use_muon") for name, p in trainer.model.named_parameters()}
        assert [name for name in routes if routes[name]] == [
            name for name in routes if "proj" in name and optimizer_class is Muon
        ]
        assert {float(state["step"]) for state in optimizer.state.values()} == {4}
        return runs.clone_tensors(trainer.model.parameters())

    runs.assert_equal(train(None), train(str(shared_directory / "checkpoint-2")))


class SaveRequest(transformers.TrainerCallback):
    """Requests a checkpoint in step 3, on the last rank alone."""

    def __init__(self, trainer, is_preemption):
        self.trainer, self.is_preemption = trainer, is_preemption

    def on_step_end(self, args, state, control, **objects):
        if state.global_step == 3 and args.process_index == args.world_size - 1:
            if self.is_preemption:
                managers = (getattr(item, "jit_manager", None) for item in self.trainer.callback_handler.callbacks)
                next(filter(None, managers))._enable_checkpoint()
            else:
                control.should_save = True


@pytest.mark.parametrize("method", ["callback", "preemption", "each node"])
def test_every_save_trigger_writes_full_state(method, device, shared_directory, monkeypatch):
    def train(shard_state, directory):
        trainer = build_trainer(directory, device, enable_jit_checkpoint=method == "preemption" and shard_state)
        use_optimizer(trainer, AdamW, shard_state=shard_state)
        trainer.add_callback(SaveRequest(trainer, method == "preemption"))
        if not shard_state:
            trainer.args.save_steps = 3
        trainer.train()
        dist.all_reduce(torch.zeros(1))
        return torch.load(directory / "checkpoint-3" / "optimizer.pt", map_location="cpu")["state"]

    if method == "each node":
        monkeypatch.setattr(transformers.TrainingArguments, "should_save", True)
        shared_directory = shared_directory / str(dist.get_rank())
    actual = train(True, shared_directory / "sharded")
    monkeypatch.setattr(SaveRequest, "on_step_end", lambda *args, **objects: None)
    torch.testing.assert_close(actual, train(False, shared_directory / "replicated"), rtol=0, atol=0)


@pytest.mark.parametrize(
    "parallelism",
    ["zero", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("SHARDED_STATE_DICT", "FULL_STATE_DICT"))],
)
@pytest.mark.parametrize(("optimizer_class", "tolerance"), [(AdamW, 1e-3), (TurboAdam, 0.25)])
def test_checkpoint_of_trainer_default_adamw_resumes(parallelism, optimizer_class, tolerance, device, shared_directory):
    options = {} if parallelism == "zero" else FSDP2 | {"fsdp_config": {"version": 2, "state_dict_type": parallelism}}
    reference = build_trainer(shared_directory, device, **copy.deepcopy(options))
    reference.train()
    dist.all_reduce(torch.zeros(1))
    trainer = build_trainer(shared_directory, device, save_strategy="no", **options)
    use_optimizer(trainer, optimizer_class, shard_state=parallelism == "zero")
    trainer.train(str(shared_directory / "checkpoint-2"))
    assert {float(state["step"]) for state in trainer.optimizer.state.values()} == {4}
    assert ("1q" in trainer.optimizer.summary()) == (optimizer_class is TurboAdam)
    actual, expected = (runs.clone_tensors(item.model.parameters()) for item in (trainer, reference))
    runs.assert_updates_close(actual, expected, tolerance, runs.clone_tensors(build_llama().parameters()))


def test_saving_sharded_state_without_use_optimizer_raises(device, shared_directory):
    trainer = build_trainer(shared_directory, device, save_strategy="no")
    trainer.optimizer = Muon(trainer.model, shard_state=True)
    trainer.train()
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="use_optimizer"):
            trainer._save_optimizer_and_scheduler(shared_directory)


@pytest.mark.parametrize("parallelism", ["zero", pytest.param("fsdp2", marks=pytest.mark.gpu)])
def test_accelerate_matches_one_process_and_resumes(parallelism, device, shared_directory):
    def train(model, optimizer, steps):
        for step in steps:
            model(**{key: value[None].to(device) for key, value in DATA[step].items()}).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return runs.clone_tensors(model.parameters())

    def prepare_accelerator():
        plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2) if parallelism == "fsdp2" else None
        accelerator, model = accelerate.Accelerator(cpu=device == "cpu", fsdp_plugin=plugin), build_llama()
        optimizer = Muon(model, lr=0.01, ns_dtype=torch.float32, shard_state=parallelism == "zero")
        return accelerator, *accelerator.prepare(model, optimizer)

    accelerator, model, optimizer = prepare_accelerator()
    train(model, optimizer, [0, 1])
    if parallelism == "zero":
        optimizer.optimizer.consolidate_state_dict()
    accelerator.save_state(shared_directory)
    dist.all_reduce(torch.zeros(1))
    uninterrupted = train(model, optimizer, [2, 3])
    accelerator, model, optimizer = prepare_accelerator()
    accelerator.load_state(shared_directory)
    runs.assert_equal(train(model, optimizer, [2, 3]), uninterrupted)

    unsharded = build_llama().to(device)
    start = runs.clone_tensors(unsharded.parameters())
    runs.assert_updates_close(
        uninterrupted, train(unsharded, Muon(unsharded, lr=0.01, ns_dtype=torch.float32), range(4)), 0.01, start
    )


@pytest.mark.gpu
def test_trainer_steps_in_backward_under_fsdp2_from_first_iteration(device, shared_directory):
    def train(checkpoint=None, **modes):
        arguments = {"max_grad_norm": 0, "gradient_accumulation_steps": 2, **copy.deepcopy(FSDP2)}
        trainer, has_grads = build_trainer(shared_directory, device, **arguments), []
        use_optimizer(trainer, TurboAdam, max_param_grad_norm=0.1, **modes)
        callback = transformers.TrainerCallback()
        callback.on_pre_optimizer_step = lambda *_, model, **__: has_grads.append(model.lm_head.weight.grad is not None)
        trainer.add_callback(callback)
        trainer.train(checkpoint)
        dist.all_reduce(torch.zeros(1))
        assert set(has_grads) == {not modes}
        return runs.clone_tensors(trainer.model.parameters())

    expected, modes = train(), {"step_in_backward": True, "offload_state": True}
    runs.assert_equal(train(**modes), expected)
    runs.assert_equal(train(str(shared_directory / "checkpoint-2"), **modes), expected)
