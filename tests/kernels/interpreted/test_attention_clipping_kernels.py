"""QK-clip through the Triton backend, in Triton's interpreter."""

import pytest

from shardstep import AdamW
from tests.optim.attention import clipping_reference as reference
from tests.optim.attention.clipping_reference import LAYERS, PRECISIONS
from tests.utils import runs

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


@pytest.mark.parametrize(("precision", "layer"), list(zip(PRECISIONS, LAYERS, strict=True)), ids=str)
def test_matches_reference(precision, layer):
    optimizer, params = reference.make_stepped_optimizer(AdamW, precision, layers=[layer], execution="triton")
    maxima = reference.make_maxima(0, [layer]).clamp(max=100)
    maxima[0, -2] = 300
    reference.assert_clipping_matches_reference(optimizer, params, maxima, [layer])


def test_stochastic_rounding_equals_eager_backend():
    def clip(execution):
        optimizer, params = reference.make_stepped_optimizer(
            AdamW, "bf16", layers=LAYERS[5:6], lr=0, execution=execution
        )
        reference.clip(optimizer, params, 3 * reference.make_maxima(0, LAYERS[5:6]), LAYERS[5:6])
        return params

    runs.assert_equal(clip("triton"), clip("torch"))
