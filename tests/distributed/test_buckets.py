"""With their collectives, buckets can run alone, and the matrix pipeline runs any `MatrixTransform`."""

import pytest
import torch.distributed as dist

from shardstep.optim.executors import elementwise
from shardstep.optim.executors.matrix import matrix_pipeline
from tests.utils import layouts, runs, user_rules
from tests.utils.optimizer_configs import ALL

SHAPES = [(22, 16), (9,), (16, 22), (22, 16), (40, 130), (7,)]


@pytest.mark.parametrize("layout", ["zero", "fsdp"])
@pytest.mark.parametrize("name", ["luminav", "costate", "adamuon"])
def test_buckets_run_alone_match_step_bitwise(name, layout, device, monkeypatch):
    monkeypatch.setattr(matrix_pipeline, "BUCKET_NUMEL", 4000)
    monkeypatch.setattr(elementwise, "ALL_GATHER_BYTES", 2000)
    reference, expected = layouts.build_optimizer(ALL[name], layout, SHAPES, device, max_grad_norm=20.0)
    runs.train(reference, expected)
    for is_reversed in False, True:
        optimizer, actual = layouts.build_optimizer(ALL[name], layout, SHAPES, device, max_grad_norm=20.0)
        buckets = runs.train_one_bucket_at_a_time(optimizer, actual, is_reversed)
        # Without ZeRO's all-gathers, all element-wise updates share one bucket.
        assert len(buckets) > 1 or (name == "luminav" and (layout == "fsdp" or dist.get_world_size() == 1))
        runs.assert_equal(actual, expected)
        runs.assert_equal(runs.get_state_tensors(optimizer), runs.get_state_tensors(reference))


@pytest.mark.parametrize("layout", ["zero", "fsdp", "row-parallel"])
def test_custom_matrix_transform_receives_full_matrices(layout, device):
    params = layouts.make_params(layout, [shape for shape in SHAPES if len(shape) == 2], device)
    user_rules.check_matrix_transform(params, shard_state=layout == "zero")


def test_profiler_shows_zero_all_gather(device):
    ranges = runs.record_profiler_ranges(*layouts.build_optimizer(ALL["adamw"], "zero", SHAPES, device))
    assert ranges.count("zero_all_gather") == (dist.get_world_size() > 1)
