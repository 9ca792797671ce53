"""Runs NorMuon, row selection and a factored rule against the float64 reference, on any backend and layout."""

import functools

from shardstep import Muon
from tests.utils import runs
from tests.utils.optimizer_configs import COMMON, DECLARATIONS, FP32_NEWTON_SCHULZ
from tests.utils.reference import ReferenceOptimizer

VARIANTS = {
    "normuon": {"algo": "normuon"},
    "longer": {"algo": "normuon", "normuon_dim": "longer"},
    "quarter": {"row_fraction": 0.25},
    "normuon-tenth": {"algo": "normuon", "row_fraction": 0.1},
    "longer-half": {"algo": "normuon", "normuon_dim": "longer", "row_fraction": 0.5},
}
# The shape, the group's options, and the matrices with their outputs as the rows.
MATRICES = {
    **{name: (shape, {"matrices": matrices}, split) for name, (shape, matrices, split) in DECLARATIONS.items()},
    "tall": ((158, 24), {}, lambda w: [w]),
    "wide": ((70, 264), {}, lambda w: [w]),
    "ragged": ((67, 13), {}, lambda w: [w]),
    "long-qkv": (
        (420, 24),
        {"matrices": {"rows": [100, 20, 20]}},
        lambda w: [x.flatten(0, 1) for x in w.view(3, 140, 24).split([100, 20, 20], 1)],
    ),
    "transposed": ((24, 136), {"matrices": {"transposed": True}}, lambda w: [w.T]),
    "transposed-experts": (
        (3, 20, 12),
        {"matrices": {"stack": 1, "columns": 2, "transposed": True}},
        lambda w: [part.T for expert in w for part in expert.chunk(2, 1)],
    ),
    "convolution": ((12, 8, 3, 3), {}, lambda w: [w.flatten(1)]),
    "batched-convolution": (
        (12, 8, 2, 2),
        {"conv_mode": "batched", "normalize_spatial": False},
        lambda w: list(w.flatten(2).unbind(2)),
    ),
}


def make_muon(variant, case, params, **options):
    group = {"params": params, "use_muon": True, **MATRICES[case][1]}
    return Muon([group], **COMMON | FP32_NEWTON_SCHULZ | VARIANTS[variant] | options)


def check_against_reference(optimizer, params, steps=3, tolerance=2e-4, **reference_options):
    """Gradients have rows and columns of unequal scales, so that normalizing the wrong ones fails."""
    reference, start = ReferenceOptimizer(optimizer, **reference_options), runs.clone_tensors(params)
    for step in range(steps):
        runs.set_gradients(params, step)
        for param in params:
            param.grad = param.grad * param.grad * param.grad
        reference.step()
        optimizer.step()
    runs.assert_updates_close(params, [reference.weights[param] for param in params], tolerance, start)


def check_muon(variant, case, make_params=runs.make_params, steps=3, tolerance=2e-4, **options):
    shape, _, split = MATRICES[case]
    params = make_params([shape])
    optimizer = make_muon(variant, case, params, **options)
    check_against_reference(optimizer, params, steps, tolerance, split=split)
    return optimizer


def make_params_on(device):
    return functools.partial(runs.make_params, device=device)
