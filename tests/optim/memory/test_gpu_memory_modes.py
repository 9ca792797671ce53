"""What only a GPU shows: memory use, stream ordering and CUDA graphs."""

import gc
import io
import itertools

import pytest
import torch
from torch import nn

from shardstep import AdamW, TurboAdam, capture
from shardstep.optim.backward.buckets import BackwardBucket
from shardstep.optim.state.offload import pinned_memory
from shardstep.optim.state.offload.staging import StagedState
from tests.optim.memory import models
from tests.utils import runs
from tests.utils.optimizer_configs import ALL

pytestmark = pytest.mark.gpu
BOTH = {"offload_state": True, "step_in_backward": True}
MODES = [{"offload_state": True}, {"step_in_backward": True}, BOTH]


def build(name, **options):
    model = models.TiedModel().cuda()
    return model, ALL[name](model, **options)


def build_deep_model():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(1024, 1024, device="cuda") for _ in range(48)))


@pytest.mark.parametrize("optimizer_class", [AdamW, TurboAdam])
def test_first_iteration_holds_neither_state_nor_gradients(optimizer_class):
    model, inputs = build_deep_model(), torch.ones(2, 1024, device="cuda")
    model(inputs).sum().backward()  # cuBLAS allocates its workspace.
    model.zero_grad()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    start_nbytes, old_arenas = torch.cuda.memory_allocated(), set(pinned_memory._ARENAS)
    optimizer = optimizer_class(model, **BOTH)
    model(inputs).sum().backward()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - start_nbytes < 0.75 * sum(param.nbytes for param in model.parameters())

    tensors = [tensor for tensor in runs.get_state_tensors(optimizer) if tensor.ndim]
    assert all(tensor.is_pinned() for tensor in tensors)
    pinned_nbytes = sum(len(pinned_memory._ARENAS[key]) for key in set(pinned_memory._ARENAS) - old_arenas)
    assert pinned_nbytes <= 1.01 * sum(tensor.nbytes for tensor in tensors)
    del optimizer, tensors
    gc.collect()
    assert set(pinned_memory._ARENAS) <= old_arenas


def test_steady_state_does_not_synchronize():
    for modes in MODES:
        model, optimizer = build("muon", max_param_grad_norm=1.0, track_update_stats=True, **modes)
        models.train(model, optimizer, [0, 1])
        batch = models.make_batch("cuda", 0)
        torch.cuda.set_sync_debug_mode("error")
        try:
            model(batch).backward()
            optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert optimizer.state[model.head.weight]["step"] == 3


@pytest.mark.parametrize("name", ["turboadam", "muon"])
@pytest.mark.parametrize("delayed", ["backward", "update", "upload", "download"])
def test_delay_on_any_stream_changes_no_bit(name, delayed, monkeypatch):
    """The delays exceed the time of the kernels, so a missing wait would read or overwrite the wrong data."""
    cycle_counts = itertools.cycle([4_000_000, 0, 0, 1_000_000, 0])

    def add_delay(method, get_stream=None):
        def delay_and_call(self, *args):
            with get_stream(self).use_stream() if get_stream else torch.no_grad():
                torch.cuda._sleep(next(cycle_counts))
            return method(self, *args)

        return delay_and_call

    def train(modes):
        model, inputs = build_deep_model()[:20], torch.ones(2, 1024, device="cuda")
        optimizer = ALL[name](model, lr=1e-3, **modes)
        for layer in model if modes and delayed == "backward" else ():
            layer.weight.register_hook(lambda _: torch.cuda._sleep(next(cycle_counts)))
        for step in range(4):
            model(inputs + step).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return runs.clone_tensors(models.list_tensors(model, optimizer))

    # Newton-Schulz batches differ from the ordinary step's, so Muon's reference is this mode without delays.
    expected = train({"step_in_backward": True} if name == "muon" else {})
    if delayed == "update":
        monkeypatch.setattr(BackwardBucket, "run", add_delay(BackwardBucket.run))
    elif delayed != "backward":
        method = add_delay(getattr(StagedState, delayed), lambda staged: staged._stream)
        monkeypatch.setattr(StagedState, delayed, method)
    runs.assert_equal(train(BOTH), expected)


@pytest.mark.parametrize("name", ["turboadam", "muon"])
@pytest.mark.parametrize("modes", MODES)
@pytest.mark.parametrize("accumulation", [None, "inside", "outside"])
def test_captured_iteration_equals_eager(name, modes, accumulation):
    def train(wrap):
        model, optimizer = build(name, max_param_grad_norm=0.05, **modes)
        call_count = 0

        def accumulate(batch):
            with optimizer.accumulate_gradients():
                model(batch[:5]).backward()

        def run_iteration(batch):
            nonlocal call_count
            call_count += 1
            if accumulation == "inside":
                accumulate(batch)
            model(batch).backward()
            optimizer.step()
            optimizer.zero_grad()

        run = wrap(run_iteration, optimizer)
        for step in range(5):
            for group in optimizer.param_groups:
                group["lr"] = 0.01 / (step + 1)
            if accumulation == "outside":
                accumulate(models.make_batch("cuda", step, 1))
            run(models.make_batch("cuda", step))
        return models.list_tensors(model, optimizer), call_count

    (actual, call_count), (expected, _) = train(capture), train(lambda fn, _: fn)
    runs.assert_equal(actual, expected)
    assert call_count == 2


def test_user_graph_with_both_options_equals_eager():
    (model, optimizer), batch, stream = build("turboadam", **BOTH), models.make_batch("cuda", 0), torch.cuda.Stream()
    reference_model, reference = build("turboadam")
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        model(batch).backward()
        optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        model(batch).backward()
        optimizer.step()
    for step in range(3):
        optimizer.param_groups[0]["lr"] = reference.param_groups[0]["lr"] = 0.01 / (step + 1)
        if step:
            graph.replay()
        reference_model(batch).backward()
        reference.step()
        reference.zero_grad()
    runs.assert_equal(models.list_tensors(model, optimizer), models.list_tensors(reference_model, reference))


def test_capturing_step_without_backward_raises():
    _, optimizer = build("adamw", step_in_backward=True)
    with pytest.raises(ValueError, match="backward"):
        capture(optimizer.step, optimizer)


def test_state_dict_waits_for_a_running_step_and_loads_on_the_host():
    params = runs.make_params(device="cuda")
    optimizer = ALL["adamw"](params, offload_state=True)
    runs.train(optimizer, params, [0])
    torch.cuda._sleep(200_000_000)
    optimizer.step()
    torch.save(optimizer.state_dict(), buffer := io.BytesIO())
    saved = torch.load(io.BytesIO(buffer.getvalue()))["state"][0]["exp_avg"]
    torch.cuda.synchronize()
    assert saved.is_cpu and torch.equal(saved, optimizer.state[params[0]]["exp_avg"])


def test_moving_state_to_gpu_as_lightning_does_leaves_it_offloaded():
    model, optimizer = build("adamw", offload_state=True)
    models.train(model, optimizer, [0])
    state, plan = optimizer.state[model.head.weight], optimizer._plan
    expected = state["exp_avg"] * 2
    state["exp_avg"] = expected.cuda()
    assert state["exp_avg"].is_pinned() and torch.equal(state["exp_avg"], expected)
    models.train(model, optimizer, [1])
    assert optimizer._plan is plan
