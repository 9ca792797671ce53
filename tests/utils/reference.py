"""The update rules as their papers and packages state them: float64, one tensor, no library code.

Each takes the parameter `p`, the gradient `g`, the state `s`, the step count `t` and the options `o`.
"""

import math
from fractions import Fraction

import torch

from .runs import get_full_tensor

QUINTIC = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]


def apply_polynomial(x, rows=QUINTIC):
    """Newton-Schulz, applied to the singular values directly."""
    u, s, v = torch.linalg.svd(x.double(), full_matrices=False)
    s = s / s.norm().clamp(min=1e-7)
    for a, b, c in rows:
        s = a * s + b * s**3 + c * s**5
    return u * s @ v


def update_average(state, name, sample, beta):
    state[name] = beta * state.get(name, 0) + (1 - beta) * sample
    return state[name]


def compute_adamw_update(p, g, s, t, o):
    (b1, b2), g = o["betas"], -g if o.get("maximize") else g
    m, v = update_average(s, "m", g, b1), update_average(s, "v", g**2, b2)
    if o.get("nesterov"):
        m = b1 * m + (1 - b1) * g
    if o.get("amsgrad"):
        v = s["max_v"] = torch.maximum(s.get("max_v", v), v)
    return m / (1 - b1**t) / ((v / (1 - b2**t)).sqrt() + o["eps"])


def compute_adabelief_update(p, g, s, t, o):
    b1, b2 = o["betas"]
    m = update_average(s, "m", g, b1)
    return m / (1 - b1**t) / ((update_average(s, "s", (g - m) ** 2, b2) / (1 - b2**t)).sqrt() + o["eps"])


def compute_lion_update(p, g, s, t, o):
    direction = (o["betas"][0] * s.get("m", 0) + (1 - o["betas"][0]) * g).sign()
    update_average(s, "m", g, o["betas"][1])
    return direction


def compute_luminav_update(p, g, s, t, o):
    (b1, b2), lr, eps = o["betas"], o["lr"], o["eps"]
    m = update_average(s, "m", g, b1)
    n, k = b1 * m + (1 - b1) * g, 1 - b1 ** (t + 1)
    if o["buffer"] == 2:
        u = (n / (o["tau"] * k * ((update_average(s, "v", (g - m) ** 2, b2) / (1 - b2**t)).sqrt() + eps))).tanh()
    else:
        z = n / (o["tau"] * ((n.square().mean() + eps).sqrt() + k * eps))
        u = (z / (1 + o["alpha_ss"] * z.abs())).tanh()
    mask = (u * g > 0).double()
    u, c = u * mask, 1 / mask.mean().clamp(o["cautious_clamp_min"], 1)

    def compute_radial_scale(c):
        r = lr * c * u.norm() / (o["bound_ratio"] * p.norm().clamp(min=1))
        return r.tanh() / r if o["bound_type"] == "radial" and r >= 1e-4 else 1

    if o["fused_single_pass"] and t > 1:
        u_scaled = s["C"] * s["S"] * u
        update_average(s, "S", compute_radial_scale(update_average(s, "C", c, o["ema_decay"])), o["ema_decay"])
    else:
        s["C"], s["S"] = c, compute_radial_scale(c)
        u_scaled = c * compute_radial_scale(c) * u
    if o["bound_type"] == "coordinate":
        limit = o["bound_ratio"] * (p**2 + 1e-4).sqrt()
        return limit * (lr * u_scaled / limit).tanh() / lr
    return u_scaled


def select_rows(m, fraction):
    """Return a mask of the rows with the greatest L1 norms in each window of 64. The earlier row wins a tie."""
    norms, mask = m.abs().sum(1).tolist(), torch.zeros(len(m), dtype=torch.bool)
    for start in range(0, len(m), 64):
        window = range(start, min(start + 64, len(m)))
        mask[sorted(window, key=lambda row: -norms[row])[: math.ceil(Fraction(str(fraction)) * len(window))]] = True
    return mask


def _normalize_neurons(orthogonal, rows, s, o):
    """NorMuon, for the orthogonalized `rows` of a matrix."""
    if o.get("normuon_dim") == "longer" and len(rows) < orthogonal.shape[1]:
        v = update_average(s, "v", orthogonal.square().mean(0), o["betas"][1])
    else:
        all_v = s.setdefault("v", torch.zeros(len(rows), 1, dtype=torch.float64))
        v = all_v[rows] = o["betas"][1] * all_v[rows] + (1 - o["betas"][1]) * orthogonal.square().mean(1, keepdim=True)
    normalized = orthogonal / (v.sqrt() + 1e-8)
    return normalized * orthogonal.norm() / normalized.norm().clamp(min=1e-300)


def _compute_matrix_update(g, s, o):
    beta, fraction, update = o["momentum"], o.get("row_fraction", 1), torch.zeros_like(g)
    if fraction < 1:
        s["m"] = s.get("m", 0) + (1 - beta) * g
        rows = select_rows(s["m"], fraction)
        orthogonal = apply_polynomial(s["m"][rows])
        s["m"][rows] *= beta ** (1 / fraction)
    else:
        m, rows = update_average(s, "m", g, beta), torch.ones(len(g), dtype=torch.bool)
        orthogonal = apply_polynomial(beta * m + (1 - beta) * g if o["nesterov"] else m)
    if o["algo"] == "adamuon":
        e = orthogonal / (update_average(s, "v", orthogonal**2, o["betas"][1]).sqrt() + o["eps"])
        return 0.2 * g.numel() ** 0.5 * e / (e.norm() + o["eps"])
    update[rows] = _normalize_neurons(orthogonal, rows, s, o) if o["algo"] == "normuon" else orthogonal
    return 0.2 * (max(g.shape) / fraction) ** 0.5 * update


def compute_muon_update(p, g, s, t, o):
    """`o["split"]` returns a tensor's matrices, each with its outputs as the rows."""
    if p.ndim < 2:
        return compute_adamw_update(p, g, s, t, o)
    update, split = torch.zeros(p.numel(), dtype=torch.float64), o.get("split", lambda w: [w.flatten(1)])
    for n, indices in enumerate(split(torch.arange(p.numel()).view(p.shape))):
        update[indices] = _compute_matrix_update(g.flatten()[indices], s.setdefault(n, {}), o)
    return update.view(p.shape)


def compute_factored_update(p, g, s, t, o):
    """Adafactor's factored second moment and update clipping (Shazeer and Stern, 2018), with a constant decay rate."""
    squares = g.flatten(1) ** 2 + 1e-30
    r, c = (update_average(s, dim, squares.mean(dim, keepdim=True), o["betas"][0]) for dim in (1, 0))
    u = g / (r * c / r.mean()).sqrt().view(p.shape)
    return u / u.square().mean().sqrt().clamp(min=1)


RULES = {
    "AdamW": compute_adamw_update,
    "AdaBelief": compute_adabelief_update,
    "Lion": compute_lion_update,
    "LuminaV": compute_luminav_update,
    "Muon": compute_muon_update,
    "Factored": compute_factored_update,
}


class ReferenceOptimizer:
    """Reads an optimizer's gradients and options, and updates its own float64 weights and state."""

    def __init__(self, optimizer, **extra_options):
        self.optimizer, self.extra_options, self.weights, self.state = optimizer, extra_options, {}, {}

    def step(self):
        """Call before the optimizer's own step."""
        params_and_groups = [
            (p, group | self.extra_options) for group in self.optimizer.param_groups for p in group["params"]
        ]
        grads = {p: get_full_tensor(p.grad).double() for p, _ in params_and_groups if p.grad is not None and p.numel()}
        norm = sum(g.square().sum() for g in grads.values()) ** 0.5
        for p, options in params_and_groups:
            weight = self.weights.setdefault(p, get_full_tensor(p).double())
            if p in grads:
                clip = min(1, options["max_grad_norm"] / (norm + 1e-6)) if options["max_grad_norm"] else 1
                state = self.state.setdefault(p, {"t": 0})
                state["t"] += 1
                update = RULES[self.optimizer.NAME](weight, grads[p] * clip, state, state["t"], options)
                mask = (update * weight >= 0).double() if options.get("cautious_weight_decay") else 1
                self.weights[p] = weight * (1 - options["lr"] * options["weight_decay"] * mask) - options["lr"] * update
