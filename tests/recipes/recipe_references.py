"""Other projects' Muon recipes in float64, written from their mathematics.

Each function takes a weight, its gradient, a dict for its state and the step count, and returns the new weight.
"""

import math

import torch

from tests.utils.reference import update_average

JORDAN_COEFFICIENTS = [(3.4445, -4.7750, 2.0315)] * 5
POLAR_EXPRESS_COEFFICIENTS = [
    (8.156554525, -22.48329293, 15.87876992),
    (4.042929935, -2.808917466, 0.5000178451),
    (3.891667802, -2.772484153, 0.5060648179),
    (3.285753658, -2.368129493, 0.4644902423),
    (2.346541326, -1.709782838, 0.4232355117),
]


def orthogonalize(matrix, coefficients, safety_factor, eps):
    """Apply the polynomials to the singular values."""
    u, s, vh = torch.linalg.svd(matrix / (safety_factor * matrix.norm() + eps), full_matrices=False)
    for a, b, c in coefficients:
        s = a * s + b * s**3 + c * s**5
    return u * s @ vh


def apply_update(weight, direction, lr, weight_decay, scale=1.0, is_cautious=False):
    mask = direction * weight >= 0 if is_cautious else 1
    return weight - lr * weight_decay * weight * mask - lr * scale * direction


def step_adamw(weight, grad, state, count, lr, betas, eps, weight_decay, is_cautious=False):
    m = update_average(state, "m", grad, betas[0]) / (1 - betas[0] ** count)
    v = update_average(state, "v", grad**2, betas[1]) / (1 - betas[1] ** count)
    return apply_update(weight, m / (v.sqrt() + eps), lr, weight_decay, is_cautious=is_cautious)


def compute_nesterov_average(state, grad, momentum):
    return (1 - momentum) * grad + momentum * update_average(state, "m", grad, momentum)


def step_jordan(weight, grad, state, count, lr, weight_decay, momentum=0.95):
    direction = orthogonalize(compute_nesterov_average(state, grad, momentum), JORDAN_COEFFICIENTS, 1, 1e-7)
    return apply_update(weight, direction, lr, weight_decay, math.sqrt(max(1, weight.size(0) / weight.size(1))))


def step_moonlight(weight, grad, state, count, lr, weight_decay):
    state["m"] = 0.95 * state.get("m", 0) + grad
    direction = orthogonalize(grad + 0.95 * state["m"], JORDAN_COEFFICIENTS, 1, 1e-7)
    return apply_update(weight, direction, lr, weight_decay, 0.2 * math.sqrt(max(weight.shape)))


def step_moonlight_adamw(weight, grad, state, count, lr, weight_decay):
    m, v = update_average(state, "m", grad, 0.9), update_average(state, "v", grad**2, 0.95)
    return apply_update(weight, m / (v.sqrt() + 1e-8), lr, weight_decay, math.sqrt(1 - 0.95**count) / (1 - 0.9**count))


def step_dion(weight, grad, state, count, lr, weight_decay, muon_beta2=None, fraction=1.0, is_cautious=False):
    """dion's Muon in one process. With `muon_beta2` it is NorMuon, and with `fraction` too, Dion3."""
    row_count, column_count = weight.shape
    m = state["m"] = state.get("m", 0) + grad
    rows = m.abs().sum(1).topk(math.ceil(fraction * row_count)).indices
    selected = orthogonalize(m[rows], POLAR_EXPRESS_COEFFICIENTS, 1.02, 1e-8)
    m[rows] *= 0.95
    if muon_beta2:
        v = state.setdefault("v", weight.new_zeros(row_count, 1))
        v[rows] = muon_beta2 * v[rows] + (1 - muon_beta2) * selected.square().mean(1, keepdim=True)
        normalized = selected / (v[rows].sqrt() + 1e-8)
        selected = normalized * selected.norm() / normalized.norm()
    direction = torch.zeros_like(weight).index_copy(0, rows, selected)
    return apply_update(weight, direction, lr, weight_decay, math.sqrt(row_count / column_count), is_cautious)


def step_nanochat(weight, grad, state, count, lr, weight_decay, has_muon_eq_and_muon_plus):
    row_count, column_count = weight.shape
    x = compute_nesterov_average(state, grad, 0.95)
    if has_muon_eq_and_muon_plus:
        x = x / x.norm(dim=1, keepdim=True).clamp(min=1e-6) * x.norm() / math.sqrt(row_count)
    x = orthogonalize(x, POLAR_EXPRESS_COEFFICIENTS, 1.01, 1e-6)
    if has_muon_eq_and_muon_plus:
        x = x * math.sqrt(min(weight.shape)) / x.norm()
    v = update_average(state, "v", x.square().mean(int(row_count >= column_count), keepdim=True), 0.9)
    normalized = x / v.clamp(min=1e-10).sqrt()
    lr *= math.sqrt(max(1, row_count / column_count))
    return apply_update(weight, normalized * x.norm() / normalized.norm(), lr, weight_decay, is_cautious=True)
