"""Attention layers of every kind, and QK-clip in float64, written with the views that a forward pass would take."""

import math
from typing import NamedTuple

import torch

from shardstep import FusedQKVProjection, MLAProjections, QKProjections
from tests.utils import runs

HEAD_COUNT, HEAD_DIM, ROPE_DIM, VALUE_DIM, WIDTH = 6, 5, 2, 3, 8
THRESHOLD = 100.0


class Layer(NamedTuple):
    kind: str
    key_head_count: int = HEAD_COUNT
    is_transposed: bool = False

    def list_shapes(self):
        """Each projection has a weight and a bias."""
        query_size, key_size = HEAD_COUNT * HEAD_DIM, self.key_head_count * HEAD_DIM
        sizes = {
            "separate": [query_size, key_size],
            "latent": [HEAD_COUNT * (HEAD_DIM + ROPE_DIM), HEAD_COUNT * (HEAD_DIM + VALUE_DIM)],
        }.get(self.kind, [query_size + 2 * key_size])
        return [shape for size in sizes for shape in [(size, WIDTH)[:: -1 if self.is_transposed else 1], (size,)]]

    def make_projections(self, params):
        options = {"num_heads": HEAD_COUNT, "transposed": self.is_transposed}
        if self.kind == "separate":
            return QKProjections(params[:2], params[2:], head_dim=HEAD_DIM, **options)
        if self.kind == "latent":
            return MLAProjections(params[:2], params[2:], nope_head_dim=HEAD_DIM, rope_head_dim=ROPE_DIM, **options)
        return FusedQKVProjection(params, head_dim=HEAD_DIM, interleaved=self.kind == "interleaved", **options)

    def compute_multipliers(self, maxima, threshold):
        """Return what each of the layer's parameters is multiplied by."""
        factors = torch.ones(self.key_head_count, 1, dtype=torch.float64)
        for index, group in enumerate(maxima.view(self.key_head_count, -1).tolist()):
            if not any(math.isnan(value) or value == math.inf for value in group):
                factors[index] = threshold / max(*group, threshold)
        roots = factors.sqrt().expand(-1, HEAD_DIM)
        queries, values = roots.repeat(1, HEAD_COUNT // self.key_head_count), torch.ones_like(roots)
        vectors = {
            "separate": [queries, roots],
            "concatenated": [torch.cat([queries.flatten(), roots.flatten(), values.flatten()])],
            "interleaved": [torch.cat([queries, roots, values], 1)],
            "latent": [
                torch.cat([roots, factors.expand(-1, ROPE_DIM)], 1),
                torch.cat([roots, values[:, :VALUE_DIM]], 1),
            ],
        }[self.kind]
        weight_shape = (1, -1) if self.is_transposed else (-1, 1)
        return [multiplier for vector in vectors for multiplier in (vector.reshape(weight_shape), vector.flatten())]


LAYERS = [
    Layer("separate"),
    Layer("separate", 2),
    Layer("concatenated", 3),
    Layer("concatenated", is_transposed=True),
    Layer("interleaved"),
    Layer("interleaved", 2, is_transposed=True),
    Layer("latent"),
]
SHAPES = [shape for layer in LAYERS for shape in layer.list_shapes()]


def make_projections(params, layers=LAYERS):
    remaining = iter(params)
    return [layer.make_projections([next(remaining) for _ in layer.list_shapes()]) for layer in layers]


def make_maxima(step, layers=LAYERS):
    """Return a row for each layer. About a third of the heads exceed the threshold."""
    return 85.0 * (0.4 * runs.make_random_tensor((len(layers), HEAD_COUNT), step, 7)).exp()


def compute_multipliers(maxima, layers=LAYERS, threshold=THRESHOLD):
    pairs = zip(layers, maxima.cpu(), strict=True)
    return [multiplier for layer, row in pairs for multiplier in layer.compute_multipliers(row, threshold)]


def clip(optimizer, params, maxima, layers=LAYERS, **options):
    rows = maxima.to(params[0].device)
    return optimizer.clip_attention_logits(dict(zip(make_projections(params, layers), rows, strict=True)), **options)


def train(optimizer, params, steps=range(2), **options):
    for step in steps:
        runs.train(optimizer, params, [step])
        clip(optimizer, params, make_maxima(step), **options)
    return params


def get_master_weight(optimizer, param):
    state, value = optimizer.state[param], runs.get_full_tensor(param).float()
    if "master_param" in state:
        return runs.get_full_tensor(state["master_param"]).clone()
    if "master_remainder_high" not in state:
        return value.clone()
    high, low = (runs.get_full_tensor(state[f"master_remainder_{name}"]) for name in ("high", "low"))
    return (value.view(torch.int32) + 256 * high.view(torch.int8).int() + low.int()).view(torch.float32)


def assert_clipping_matches_reference(optimizer, params, maxima, layers=LAYERS, **options):
    """The master weights are exact to float32, or else the parameters to their dtype. Unscaled rows keep their bits."""
    old_params, old_weights = runs.clone_tensors(params), [get_master_weight(optimizer, param) for param in params]
    clip(optimizer, params, maxima, layers, **options)
    multipliers = compute_multipliers(maxima, layers, options.get("threshold", THRESHOLD))
    for param, old_param, old_weight, multiplier in zip(params, old_params, old_weights, multipliers, strict=True):
        actual, weight = runs.get_full_tensor(param), get_master_weight(optimizer, param)
        expected, is_unscaled = old_weight.double() * multiplier, (multiplier == 1).expand(param.shape)
        has_master = any(key.startswith("master") for key in optimizer.state[param])
        info, float32_error = torch.finfo(param.dtype), torch.finfo(torch.float32).eps
        # One rounding of the multiplier and one of the product; then up to one unit in the last place of the parameter.
        tolerance = float32_error + info.eps * (param.dtype != torch.float32)
        torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=info.eps * info.smallest_normal)
        if has_master:
            torch.testing.assert_close(weight.double(), expected, rtol=float32_error, atol=0)
        assert torch.equal(actual[is_unscaled].view(torch.uint8), old_param[is_unscaled].view(torch.uint8))
        assert torch.equal(weight[is_unscaled], old_weight[is_unscaled])


PRECISIONS = {
    "fp32": (torch.float32, {}),
    "bf16": (torch.bfloat16, {}),
    "fp16": (torch.float16, {}),
    "bf16-nearest": (torch.bfloat16, {"stochastic_rounding": False}),
    "bf16-semi": (torch.bfloat16, {"master_weights": "semi"}),
    "fp16-full": (torch.float16, {"master_weights": "full"}),
    "bf16-split": (torch.bfloat16, {"master_weights": "split"}),
}


def make_stepped_optimizer(make_optimizer, precision="fp32", device="cpu", layers=LAYERS, **options):
    dtype, precision_options = PRECISIONS[precision]
    params = runs.make_params([shape for layer in layers for shape in layer.list_shapes()], device, dtype)
    optimizer = make_optimizer(params, **precision_options, **options)
    return optimizer, runs.train(optimizer, params, [0])
