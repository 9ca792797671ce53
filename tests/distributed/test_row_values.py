"""Row and column reductions, NorMuon and row selection give the float64 reference's result on every layout."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from shardstep import capture, load_dcp_state_dict
from shardstep.dist.collectives import MeshDimGroup
from tests.optim.algorithms.muon import row_cases
from tests.utils import layouts, runs, user_rules
from tests.utils.optimizer_configs import ALL

# Shards end inside windows and inside matrices, and some hold no expert. A GPU compiles the kernels of two cases only.
CASES = [
    ("normuon-tenth", "tall", "fsdp"),
    ("longer-half", "long-qkv", "zero"),
    ("normuon-tenth", "tall", "hsdp"),
    ("longer-half", "long-qkv", "row-parallel"),
    ("longer", "grouped-queries", "column-parallel"),
    ("normuon", "heads", "fsdp"),
    ("normuon-tenth", "transposed", "columns"),
    ("normuon-tenth", "fused-experts", "fsdp"),
    ("normuon-tenth", "transposed-experts", "row-parallel"),
    ("longer-half", "batched-convolution", "row-parallel"),
][: 4 if torch.cuda.is_available() else None]


@pytest.mark.parametrize(("variant", "case", "layout"), CASES)
def test_muon_variants_match_reference(variant, case, layout, device):
    def make_params(shapes):
        return layouts.make_params(layout, shapes, device)

    optimizer = row_cases.check_muon(variant, case, make_params, steps=2, shard_state=layout == "zero")
    layouts.assert_equal_across_ranks([*optimizer.param_groups[0]["params"], *runs.get_state_tensors(optimizer)])


@pytest.mark.parametrize("layout", ["zero", "row-parallel"])
def test_factored_rule_matches_reference(layout, device):
    optimizer, params = layouts.build_optimizer(user_rules.Factored, layout, [(22, 13), (2, 6, 3)], device)
    row_cases.check_against_reference(optimizer, params)


def test_row_selection_with_8bit_momentum_matches_one_process(device):
    options = {"momentum_bits": 8, "block_size": 16}
    runs.assert_updates_close(
        layouts.run_optimizer(ALL["normuon-half"], "fsdp", [(158, 32)], device, **options),
        runs.run_optimizer(ALL["normuon-half"], [(158, 32)], device, **options),
    )


def test_only_selected_rows_are_sent(device, monkeypatch):
    world_size, sent_sizes, all_to_all = dist.get_world_size(), [], MeshDimGroup.all_to_all

    def record(group, output_buffer, input_buffer, *split_sizes):
        sent_sizes.append(len(input_buffer))
        all_to_all(group, output_buffer, input_buffer, *split_sizes)

    monkeypatch.setattr(MeshDimGroup, "all_to_all", record)
    layouts.run_optimizer(ALL["normuon-half"], "fsdp", [(64 * world_size, 8)], device, steps=2)
    assert sent_sizes[::2] == [32 * 8] * 2 * (world_size > 1)


def test_vectors_stay_equal_if_one_rank_lacks_the_gradient(device):
    optimizer, params = layouts.build_optimizer(ALL["normuon-half"], "fsdp", [(24, 16)], device)
    runs.train(optimizer, params, [0])
    runs.set_gradients(params, 1, missing_indices=[0] * (dist.get_rank() == 0))
    optimizer.step()
    layouts.assert_equal_across_ranks(runs.get_state_tensors(optimizer))
    assert runs.get_full_tensor(params[0]).isfinite().all()


def test_replicas_with_unequal_gradients_select_the_same_rows(device):
    optimizer, params = layouts.build_optimizer(ALL["normuon-half"], "replicated", [(24, 16)], device)
    runs.set_gradients(params, dist.get_rank())
    optimizer.step()
    layouts.assert_equal_across_ranks(params)


def test_custom_rules_sum_over_all_shards(device):
    user_rules.check_custom_muon(layouts.make_params("fsdp", [(22, 16)], device))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_vectors_of_sharded_experts_load_into_another_layout(device, shared_directory):
    def make_optimizer(layout):
        params = layouts.make_params(layout, [row_cases.MATRICES["fused-experts"][0]], device)
        return row_cases.make_muon("longer-half", "fused-experts", params, shard_state=layout == "zero"), params

    (source, params), (from_directory, _), (from_full, _) = map(make_optimizer, ["zero", "columns", "fsdp"])
    runs.train(source, params, [0])
    dcp.save({"optimizer": source}, checkpoint_id=shared_directory)
    load_dcp_state_dict(from_directory, shared_directory)
    source.consolidate_state_dict()
    saved = [source.state_dict() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved, device=torch.device("cpu"))
    from_full.load_state_dict(saved[0])
    for resumed in from_directory, from_full:
        runs.assert_equal(runs.get_state_tensors(resumed), runs.get_state_tensors(source))


@pytest.mark.gpu
def test_graph_replay_matches_eager_steps(device):
    def train(wrap):
        optimizer, params = layouts.build_optimizer(ALL["normuon-half"], "fsdp", [(158, 24)], device)
        step = wrap(optimizer.step, optimizer)
        for index in range(5):
            runs.set_gradients(params, index)
            step()
        return params

    runs.assert_equal(train(capture), train(lambda step, _: step))
