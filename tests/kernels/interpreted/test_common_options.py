"""Split master weights, per-parameter clipping, cautious weight decay and statistics, through Triton's interpreter."""

import pytest
import torch

from tests.optim.memory.test_split_master_weights import assert_every_bit_survives
from tests.utils import runs
from tests.utils.optimizer_configs import ALL

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


def test_split_master_weight_keeps_every_bit():
    assert_every_bit_survives("cpu", "triton", stride=37)


@pytest.mark.parametrize("name", ["turboadam", "muon"])
def test_options_match_eager_backend(name):
    options = {"max_param_grad_norm": 5.0, "cautious_weight_decay": True, "track_update_stats": True}
    results = []
    for execution in "triton", "torch":
        params = runs.make_params([(40, 17), (5,)])
        optimizer = ALL[name](params, execution=execution, **options)
        results.append((runs.train(optimizer, params, range(2)), optimizer.get_update_stats()))
    runs.assert_updates_close(results[0][0], results[1][0])
    torch.testing.assert_close(results[0][1], results[1][1], rtol=1e-4, atol=0)
