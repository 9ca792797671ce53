"""Contract tests for the private torch APIs in `shardstep.optim._compat`. They fail if a torch release changes one."""

import subprocess
import sys
import textwrap

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardstep.optim import _compat


def run_python(source, *args):
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, args)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stderr


def test_disable_dynamo_runs_a_function_eagerly_inside_compiled_code():
    def add_compiling_flag(tensor):
        return tensor + torch.compiler.is_compiling()

    def call_compiled(function):
        return torch.compile(lambda tensor: function(tensor) * 2, backend="eager")(torch.zeros(())).item()

    assert call_compiled(add_compiling_flag) == 2
    assert call_compiled(_compat.disable_dynamo(add_compiling_flag)) == 0


def test_disable_dynamo_does_not_import_dynamo_before_the_first_call():
    # Loading the module by path keeps the imports of shardstep's other modules out of the result.
    source = """
        import runpy, sys
        function = runpy.run_path(sys.argv[1])["disable_dynamo"](lambda value: value + 1)
        assert "torch._dynamo" not in sys.modules
        assert function(1) == 2
    """
    run_python(source, _compat.__file__)


def test_assert_on_device_raises_the_message_for_a_zero_flag():
    _compat.assert_on_device(torch.ones((), dtype=torch.int64), "stale graph")
    with pytest.raises(RuntimeError, match="stale graph"):
        _compat.assert_on_device(torch.zeros((), dtype=torch.int64), "stale graph")


@pytest.mark.gpu
def test_assert_on_device_checks_the_flag_at_every_graph_replay():
    # A failed device-side assertion invalidates the CUDA context, so it needs a separate process.
    run_python("""
        import os, torch
        from shardstep.optim._compat import assert_on_device
        flag, graph = torch.ones((), dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
        assert_on_device(flag, "stale graph")
        with torch.cuda.graph(graph):
            assert_on_device(flag, "stale graph")
        graph.replay()
        flag.zero_()
        torch.cuda.synchronize()
        try:
            graph.replay()
            torch.cuda.synchronize()
        except RuntimeError as error:
            assert "device-side assert" in str(error), error
            os._exit(0)
        raise SystemExit("The replay did not raise.")
    """)


def test_foreach_copy_casts_and_writes_through_views(device):
    table = torch.zeros(3, dtype=torch.float64, device=device)
    sources = [torch.tensor(0.5, device=device), torch.tensor(2.0, dtype=torch.bfloat16, device=device)]
    _compat.foreach_copy([table[0], table[2]], sources)
    assert table.tolist() == [0.5, 0.0, 2.0]


def test_foreach_zero_clears_mixed_dtypes_strided_views_and_nan_in_place(device):
    matrix = torch.ones(2, 2, device=device)
    vector = torch.full((3,), torch.nan, dtype=torch.bfloat16, device=device)
    _compat.foreach_zero([matrix[:, 0], vector, torch.empty(0, device=device)])
    assert matrix.tolist() == [[0, 1], [0, 1]]
    assert vector.tolist() == [0, 0, 0]


def test_convolution_is_the_base_class_of_every_convolution():
    classes = nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
    assert all(issubclass(cls, _compat.Convolution) for cls in classes)
    assert not issubclass(nn.Linear, _compat.Convolution)


def test_tensor_guard_accepts_other_tensors_with_equal_metadata(device):
    tensors = [torch.zeros(2, 3, device=device), torch.zeros(4, dtype=torch.bfloat16, device=device)]
    guard = _compat.make_tensor_guard(tensors)
    assert guard.check(*tensors)
    assert guard.check(*map(torch.ones_like, tensors))


@pytest.mark.parametrize(
    "change_metadata",
    [
        pytest.param(lambda tensor: tensor.bfloat16(), id="dtype"),
        pytest.param(lambda tensor: tensor[:2], id="shape"),
        pytest.param(lambda tensor: tensor.t(), id="strides"),
        pytest.param(lambda tensor: tensor.to("meta"), id="device"),
        pytest.param(lambda tensor: tensor.to_sparse(), id="layout"),
        pytest.param(lambda tensor: torch._neg_view(tensor), id="negated_view"),
        pytest.param(lambda tensor: torch._efficientzerotensor(tensor.shape, device=tensor.device), id="zero_tensor"),
    ],
)
def test_tensor_guard_rejects_changed_metadata(device, change_metadata):
    first, second = torch.zeros(4, device=device), torch.zeros(3, 3, device=device)
    assert not _compat.make_tensor_guard([first, second]).check(first, change_metadata(second))


def test_profile_range_records_only_while_a_profiler_runs():
    assert not isinstance(_compat.profile_range("outside"), torch.profiler.record_function)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities) as profiler, _compat.profile_range("inside"):
        torch.ones(1)
    assert "inside" in {event.name for event in profiler.events()}


def test_get_version_counts_in_place_writes_only():
    tensor = torch.zeros(2)
    initial_version = _compat.get_version(tensor)
    tensor.add(1)
    assert _compat.get_version(tensor) == initial_version
    tensor.fill_(1)
    tensor[:1].mul_(2)
    assert _compat.get_version(tensor) == initial_version + 2


def test_is_zero_tensor_distinguishes_zeros_without_storage():
    assert _compat.is_zero_tensor(torch._efficientzerotensor(3))
    assert not _compat.is_zero_tensor(torch.zeros(3))


def test_get_load_hooks_returns_the_hooks_in_the_order_that_torch_calls_them():
    optimizer, calls = torch.optim.SGD([nn.Parameter(torch.zeros(1))]), []
    optimizer.register_load_state_dict_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_load_state_dict_pre_hook(lambda *_: calls.append("prepended"), prepend=True)
    optimizer.register_load_state_dict_post_hook(lambda *_: calls.append("post"))
    optimizer.register_load_state_dict_post_hook(lambda *_: calls.append("removed")).remove()
    optimizer.load_state_dict(optimizer.state_dict())
    pre_hooks, post_hooks = _compat.get_load_hooks(optimizer)
    for hook in pre_hooks + post_hooks:
        hook()
    assert (len(pre_hooks), len(post_hooks)) == (2, 1)
    assert calls == ["prepended", "pre", "post"] * 2


def test_get_members_returns_direct_parameters_and_submodules():
    module = nn.Module()
    module.scale, module.linear = nn.Parameter(torch.ones(1)), nn.Linear(1, 1)
    params, submodules = _compat.get_members(module)
    assert list(params) == ["scale"]
    assert params["scale"] is module.scale
    assert submodules == {"linear": module.linear}
    assert _compat.get_members(nn.Linear.__new__(nn.Linear)) == ({}, {})


def test_get_fsdp1_shapes_recognizes_flattened_parameters(tmp_path):
    assert _compat.get_fsdp1_shapes(nn.Parameter(torch.zeros(3))) is None
    # FSDP1 needs a default process group, which must not outlive the test.
    source = """
        import sys, torch
        import torch.distributed as dist
        from torch.distributed.fsdp import FullyShardedDataParallel
        from shardstep.optim._compat import get_fsdp1_shapes
        dist.init_process_group("gloo", store=dist.FileStore(sys.argv[1], 1), rank=0, world_size=1)
        for use_orig_params, expected in (False, [[(3, 2), (3,)]]), (True, [[], []]):
            module = torch.nn.Linear(2, 3)
            model = FullyShardedDataParallel(module, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
            actual = [get_fsdp1_shapes(param) for param in model.parameters()]
            assert actual == expected, actual
        dist.destroy_process_group()
    """
    run_python(source, tmp_path / "store")


@pytest.mark.parametrize("is_nested", [False, True])
def test_hook_can_identify_its_backward_call_and_queue_a_callback(is_nested):
    weight, inputs, events = nn.Parameter(torch.ones(2)), torch.ones(2, requires_grad=True), []
    output = checkpoint(weight.mul, inputs, use_reentrant=is_nested)
    outer_ids = []
    output.register_hook(lambda _: outer_ids.append(_compat.get_backward_id()))

    def record_context(_):
        is_outer = _compat.get_backward_id() == outer_ids[0]
        events.append((is_outer, _compat.find_reentrant_node(), _compat.is_accumulating_leaf()))
        _compat.queue_backward_callback(lambda: events.append(_compat.is_accumulating_leaf()))

    weight.register_post_accumulate_grad_hook(record_context)
    output.sum().backward()
    assert events == [(not is_nested, output.grad_fn if is_nested else None, True), False]
    assert _compat.get_backward_id() == -1
