import gc
import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.utils")
torch.set_num_threads(1)
# test_launches.py runs these directories in subprocesses that have the given environment variable.
REQUIRED_VARIABLES = {
    "distributed": "RANK",
    "integrations/distributed": "RANK",
    "kernels/interpreted": "TRITON_INTERPRET",
}
collect_ignore = [directory for directory, variable in REQUIRED_VARIABLES.items() if variable not in os.environ]
# `./run frameworks` runs each of these files in its framework's environment.
collect_ignore.append("integrations/config_files")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True, scope="module")
def _freeze_old_objects():
    """Keep the objects of imported packages out of garbage collections, and of the optimizers' scans for modules."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Small CPU parameters use the eager backend, and GPU parameters use Triton."""
    return request.param
