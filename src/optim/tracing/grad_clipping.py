"""Gradient clipping and step skipping, as the update kernels apply them. `executors.grad_norm` computes the norms."""

from ...kernels import ops
from ...kernels.ops import Value

PARAM_GRAD_NORM_SQUARED = "<grad norm squared>"
"""The counter that holds the squared norm of a parameter's gradient, with `max_param_grad_norm`."""


def clip_grad(grad: Value, clips_global_norm: bool, clips_param_norm: bool) -> Value:
    """Return `grad` scaled as by `clip_grad_norm_`: first over all parameters, and then over its own."""
    factor = _compute_factor("max_grad_norm", ops.sqrt(ops.grad_norm_squared())) if clips_global_norm else None
    if clips_param_norm:
        norm = ops.sqrt(ops.counter(PARAM_GRAD_NORM_SQUARED))
        if factor is None:
            return grad * _compute_factor("max_param_grad_norm", norm)
        factor *= _compute_factor("max_param_grad_norm", norm * factor)
    return grad if factor is None else grad * factor


def _compute_factor(option_name: str, norm: Value) -> Value:
    return ops.minimum(ops.hyperparameter(option_name) / (norm + 1e-6), 1.0)


def is_grad_norm_finite() -> Value:
    """Return the condition of every store if the optimizer clips by the global norm, or skips."""
    return ops.is_finite(ops.grad_norm_squared())


def is_param_grad_norm_finite() -> Value:
    """Return the condition of every store with `max_param_grad_norm`."""
    return ops.is_finite(ops.counter(PARAM_GRAD_NORM_SQUARED))
