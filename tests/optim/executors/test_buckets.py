"""The buckets of a plan can run alone, and the matrix pipeline runs any `MatrixTransform`."""

import pytest

from shardstep.optim.executors.matrix import matrix_pipeline
from tests.utils import runs, user_rules
from tests.utils.optimizer_configs import ALL

SHAPES = [(24, 48), (37,), (48, 24), (24, 48), (5,), (17, 17)]


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize(("name", "min_bucket_count"), [("luminav", 1), ("costate", 5), ("muon", 3), ("adamuon", 3)])
def test_buckets_run_alone_match_step_bitwise(name, min_bucket_count, is_reversed, device, monkeypatch):
    monkeypatch.setattr(matrix_pipeline, "BUCKET_NUMEL", 10_000)
    actual, expected = runs.make_params(SHAPES, device), runs.make_params(SHAPES, device)
    optimizer, reference = (ALL[name](params, max_grad_norm=50.0) for params in (actual, expected))
    assert len(runs.train_one_bucket_at_a_time(optimizer, actual, is_reversed)) >= min_bucket_count
    runs.assert_equal(actual, runs.train(reference, expected))
    runs.assert_equal(runs.get_state_tensors(optimizer), runs.get_state_tensors(reference))


@pytest.mark.parametrize("bucket_numel", [1500, 10**6])
def test_pipeline_runs_custom_matrix_transform(bucket_numel, device, monkeypatch):
    monkeypatch.setattr(matrix_pipeline, "BUCKET_NUMEL", bucket_numel)
    user_rules.check_matrix_transform(runs.make_params([shape for shape in SHAPES if len(shape) == 2], device))
