"""`step_in_backward` in one process: it gives the ordinary step's bits, or raises."""

import contextlib
import copy
import gc
import math
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.utils import clip_grads_with_norm_

from shardstep import AdamW
from tests.optim.memory import models
from tests.optim.memory.models import TiedModel, make_batch
from tests.utils import runs
from tests.utils.optimizer_configs import ALL, ONE_PER_OPTIMIZER


def build(name="adamw", device="cpu", model_options=(), **options):
    model = TiedModel(**dict(model_options)).to(device)
    return model, ALL[name](model, **{"step_in_backward": True} | options)


def list_changed(model, before):
    return [not torch.equal(param.detach().cpu(), old) for param, old in zip(model.parameters(), before, strict=True)]


def assert_matches_ordinary_step(name, device, model_options=(), micro_batch_count=1, **options):
    actual, expected = (
        models.train(
            *build(name, device, model_options, **options, step_in_backward=flag), micro_batch_count=micro_batch_count
        )
        for flag in (True, False)
    )
    if "muon" in name and device == "cuda":  # cuBLAS sums in another order for another batch size.
        start = list(TiedModel().parameters())
        runs.assert_updates_close(actual[: len(start)], expected[: len(start)], start=start)
    else:
        runs.assert_equal(actual, expected)


@pytest.mark.parametrize("name", [*ONE_PER_OPTIMIZER, "costate", "muon-8", "normuon-half"])
def test_matches_ordinary_step_with_accumulation_and_clipping(name, device):
    assert_matches_ordinary_step(name, device, micro_batch_count=2, max_param_grad_norm=0.05)


@pytest.mark.parametrize("checkpointed_calls", [(0, 1, 2), (0,), (2,)])
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_block_that_is_called_twice_with_checkpointing(use_reentrant, checkpointed_calls, device):
    options = {"block_order": (0, 1, 0), "use_reentrant": use_reentrant, "checkpointed_calls": checkpointed_calls}
    assert_matches_ordinary_step("adamw", device, options, micro_batch_count=2)


@pytest.mark.parametrize("use_reentrant", [None, False, True])
def test_gradients_are_freed_during_first_backward_pass(use_reentrant, device):
    model, optimizer = build(device=device, model_options={"use_reentrant": use_reentrant})
    last_block, observations = [model.blocks[1].up.weight, model.blocks[1].down.weight], []
    model.embedding.weight.register_hook(lambda _: observations.append([param.grad for param in last_block]))
    for _ in range(2):
        before = runs.clone_tensors(model.parameters())
        model(make_batch(device, 0)).backward()
        assert all(param.grad is None for param in model.parameters())
        assert list_changed(model, before) == ["unused" not in name for name, _ in model.named_parameters()]
        optimizer.step()
    assert observations == [[None, None]] * 2


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 23), unique=True, max_size=24), min_size=2, max_size=2))
def test_any_order_of_arrival_matches_and_holds_few_gradients(orders):
    """Each step uses its own subset of the layers, in its own order."""

    def train(step_in_backward):
        layers, held_counts = runs.make_params([(6, 6)] * 24 + [(6,)] * 24), [0]
        optimizer = AdamW(layers, step_in_backward=step_in_backward)
        for step, order in enumerate(orders):
            x = torch.ones(6, requires_grad=True)
            for index in order:
                x = (layers[index] @ x + layers[24 + index]).tanh()
                x.register_hook(lambda _: held_counts.append(sum(p.grad.numel() for p in layers if p.grad is not None)))
            if step:
                with optimizer.accumulate_gradients():
                    sum(layer.sum() for layer in layers[24:26]).backward()
            x.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return layers, max(held_counts)

    (actual, held_numel), (expected, _) = train(True), train(False)
    runs.assert_equal(actual, expected)
    assert held_numel <= 24 * 42 // 4


def test_schedulers_closures_and_late_parameters_match():
    def train(step_in_backward):
        model = TiedModel()
        model.blocks[0].requires_grad_(False)
        optimizer = AdamW(model.blocks.parameters(), step_in_backward=step_in_backward)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
        for step in range(5):
            model.blocks[0].requires_grad_(step >= 2)
            if step == 4:
                optimizer.add_param_group({"params": [model.head.weight]})
            model.zero_grad()
            optimizer.step(lambda step=step: model(make_batch("cpu", step)).backward())
            if step < 4:
                scheduler.step()
        return models.list_tensors(model, optimizer)

    runs.assert_equal(train(True), train(False))


def test_assigned_gradients_are_applied_and_freed_by_step(device):
    params = runs.run_optimizer(ALL["adamw"], device=device, step_in_backward=True)
    runs.assert_equal(params, runs.run_optimizer(ALL["adamw"], device=device))
    assert all(param.grad is None for param in params)


def test_gradient_with_other_strides_or_dtype_matches():
    def train(step_in_backward):
        params = [*runs.make_strided_params("cpu", torch.float32)[0], *runs.make_params([(8,)], dtype=torch.bfloat16)]
        params[-1].grad_dtype = torch.float32
        optimizer = AdamW(params, lr=0.1, step_in_backward=step_in_backward)
        for _ in range(2):
            sum(param.float().sin().sum() for param in params).backward()
            optimizer.step()
            optimizer.zero_grad()
        return params

    runs.assert_equal(train(True), train(False))


def test_statistics_and_gradient_norm_match():
    results = []
    for step_in_backward in True, False:
        options = {"track_update_stats": True, "max_param_grad_norm": 0.1, "step_in_backward": step_in_backward}
        model, optimizer = build("muon", **options)
        models.train(model, optimizer)
        results.append((optimizer.get_update_stats(), optimizer.grad_norm))
    torch.testing.assert_close(*results, equal_nan=True)


@pytest.mark.parametrize("options", [{"max_grad_norm": 1.0}, {"skip_nonfinite": True}])
def test_global_norm_options_raise(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))}.*max_param_grad_norm"):
        build(**options)
    model, optimizer = build()
    before = runs.clone_tensors(model.parameters())
    optimizer.param_groups[0].update(options)
    with pytest.raises(ValueError, match="max_param_grad_norm"):
        model(make_batch("cpu", 0)).backward()
    assert not any(list_changed(model, before))


def test_checkpoint_with_global_clipping_needs_a_replacement():
    model, optimizer = build(step_in_backward=False, max_grad_norm=1.0)
    models.train(model, optimizer, [0])
    with pytest.raises(ValueError, match="max_param_grad_norm"):
        build()[1].load_state_dict(optimizer.state_dict())
    _, resumed = build(max_param_grad_norm=math.inf)
    resumed.load_state_dict(optimizer.state_dict())
    runs.assert_equal(runs.get_state_tensors(resumed), runs.get_state_tensors(optimizer))


@pytest.mark.parametrize("scaler_class", [torch.amp.GradScaler, ShardedGradScaler])
def test_grad_scaler_raises_before_any_update(scaler_class, device):
    model, optimizer = build(device=device)
    models.train(model, optimizer, [0])
    before = runs.clone_tensors(model.parameters())
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler_class(device).scale(model(make_batch(device, 0))).backward()
    assert not any(list_changed(model, before))
    optimizer.zero_grad()
    scaler_class(device, enabled=False).scale(model(make_batch(device, 0))).backward()
    assert any(list_changed(model, before))


@pytest.mark.parametrize("use_reentrant", [None, True])
@pytest.mark.parametrize("is_accumulating", [False, True])
def test_second_backward_raises_before_any_update(is_accumulating, use_reentrant, device):
    model, optimizer = build(device=device, model_options={"use_reentrant": use_reentrant})
    model.embedding.requires_grad_(False)
    model.embedding.register_forward_hook(lambda module, args, output: output.requires_grad_())
    model(make_batch(device, 0)).backward()
    before = runs.clone_tensors(models.list_tensors(model, optimizer))
    context = optimizer.accumulate_gradients() if is_accumulating else contextlib.nullcontext()
    with pytest.raises(RuntimeError, match="accumulate_gradients"), context:
        model(make_batch(device, 1)).backward()
    runs.assert_equal(models.list_tensors(model, optimizer), before)


def set_lr_and_step(model, optimizer):
    optimizer.param_groups[0]["lr"] = 0.5
    optimizer.step()


def assign_grad_and_step(model, optimizer):
    model.head.weight.grad = torch.ones_like(model.head.weight)
    optimizer.step()


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1.0), "max_param_grad_norm"),
        (lambda model, _: clip_grads_with_norm_(model.parameters(), 1.0, torch.ones(())), "max_param_grad"),
        (lambda model, _: nn.utils.clip_grad_norm_([], max_norm=1.0), "max_param_grad_norm"),
        (lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 1.0), "max_param_grad_norm"),
        (lambda _, optimizer: optimizer.zero_grad(), r"Call step\(\) first"),
        (lambda _, optimizer: optimizer.state_dict(), r"Call step\(\) first"),
        (set_lr_and_step, "before backward"),
        (assign_grad_and_step, "register_hook"),
    ],
)
def test_code_that_expects_to_precede_the_update_raises(action, message):
    model, optimizer = build()
    model(make_batch("cpu", 0)).backward()
    with pytest.raises(RuntimeError, match=message):
        action(model, optimizer)


def interrupt_backward(model, device):
    def raise_error(grad):
        raise torch.OutOfMemoryError

    with model.embedding.weight.register_hook(raise_error), pytest.raises(torch.OutOfMemoryError):
        model(make_batch(device, 1)).backward()


@pytest.mark.parametrize("use_reentrant", [None, True])
@pytest.mark.parametrize("first_call", ["step", "zero_grad", "state_dict", "backward"])
def test_half_applied_step_raises_until_checkpoint_is_loaded(first_call, use_reentrant, device):
    model, optimizer = build(device=device, model_options={"use_reentrant": use_reentrant})
    models.train(model, optimizer, [0])
    saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    interrupt_backward(model, device)
    for call in first_call, "step":
        with pytest.raises(RuntimeError, match="inconsistent"):
            model(make_batch(device, 1)).backward() if call == "backward" else getattr(optimizer, call)()
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    runs.assert_equal(models.train(model, optimizer, [1, 2]), models.train(*build(device=device)))


@pytest.mark.parametrize("is_deleted", [False, True])
def test_new_optimizer_gets_no_gradient_of_a_half_applied_step(is_deleted):
    model, optimizer = build()
    with optimizer.accumulate_gradients():
        model(make_batch("cpu", 0)).backward()
    interrupt_backward(model, "cpu")
    if is_deleted:
        del optimizer
        gc.collect()
    AdamW(model)
    assert all(param.grad is None for param in model.parameters())


def test_later_hook_modifies_gradient_before_every_update():
    def mask_gradient(param):
        param.grad[:50] = 0

    def train(step_in_backward):
        model, optimizer = build(step_in_backward=step_in_backward)
        model.blocks[1].up.weight.register_post_accumulate_grad_hook(mask_gradient)
        return models.train(model, optimizer)

    runs.assert_equal(train(True), train(False))


def test_compiled_function_that_calls_backward_matches():
    def train(step_in_backward):
        (param,) = runs.make_params([(4,)])
        optimizer = AdamW([param], step_in_backward=step_in_backward)
        torch.compile(lambda: param.sin().sum().backward(), backend="eager")()
        optimizer.step()
        return [param]

    runs.assert_equal(train(True), train(False))


def test_lookahead_raises_before_any_update():
    model, optimizer = build()
    optimizer.param_groups[0]["lookahead_k"] = 6
    with pytest.raises(ValueError, match="Lookahead"):
        model(make_batch("cpu", 0)).backward()


def test_ddp_in_one_process_raises_before_any_update():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model, optimizer = build()
        wrapped = nn.parallel.DistributedDataParallel(model)
        with pytest.raises(RuntimeError, match=r"DDP.*fully_shard"):
            wrapped(make_batch("cpu", 0)).backward()
        assert not optimizer.state
    finally:
        torch.distributed.destroy_process_group()


def test_exception_before_any_update_loses_nothing():
    params = runs.make_params([(2,), (2,), (200,)])
    optimizer, before = AdamW(params, step_in_backward=True), runs.clone_tensors(params)
    hidden = params[2].sum()
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (params[0] * hidden).sum().backward()
    assert params[0].grad is not None
    optimizer.zero_grad()
    optimizer.step()
    runs.assert_equal(params, before)


def test_weight_that_autograd_still_needs_raises():
    (weight,), x = runs.make_params([(4, 4)]), torch.ones(4, requires_grad=True)
    optimizer = AdamW([weight], step_in_backward=True)
    with pytest.raises(RuntimeError, match="inplace"):
        (weight @ (weight.detach() @ x)).sum().backward()
    with pytest.raises(RuntimeError, match="inconsistent"):
        optimizer.step()


def test_hooks_end_with_their_optimizer_or_pass_to_a_newer_one():
    model, old_optimizer = build()
    new_optimizer = AdamW(model, step_in_backward=True)
    models.train(model, new_optimizer, [0])
    assert not old_optimizer.state
    reference = weakref.ref(new_optimizer)
    gc.disable()
    try:
        del new_optimizer
        assert reference() is None
    finally:
        gc.enable()
    model(make_batch("cpu", 0)).backward()
    assert model.head.weight.grad is not None


def test_deep_copy_steps_its_own_model():
    model, optimizer = build()
    models.train(model, optimizer, [0])
    copies = copy.deepcopy((model, optimizer))
    runs.assert_equal(models.train(*copies, [1]), models.train(model, optimizer, [1]))
