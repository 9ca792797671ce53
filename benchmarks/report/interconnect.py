"""A model of the time that Muon's all-to-alls take on a cluster, from the counts that `scaling.py` records."""

from typing import NamedTuple

from harness.result_files import Values


class Link(NamedTuple):
    latency_ms: float
    gb_per_s: float


GPUS_PER_NODE, TOKENS_PER_GPU, TRAINING_TFLOP_PER_S = 8, 8192, 400
INSIDE_NODE, BETWEEN_NODES = Link(0.02, 300), Link(0.5, 40)
ACTIVE_PARAMETER_COUNTS = {"8B dense": 8e9, "30B, 128 experts": 3e9}


def estimate_communication_ms(values: Values, world_size: int) -> float:
    """With several nodes, every byte counts as leaving its node."""
    link = INSIDE_NODE if world_size <= GPUS_PER_NODE else BETWEEN_NODES
    return values["all_to_all_count"] * link.latency_ms + 1e3 * values["sent_gb"] / link.gb_per_s


def estimate_iteration_share(values: Values, model: str, world_size: int) -> float:
    """Return the step's share of an iteration, if its communication overlaps nothing."""
    step_ms = values["compute_ms"] + estimate_communication_ms(values, world_size)
    forward_backward_ms = 6 * ACTIVE_PARAMETER_COUNTS[model] * TOKENS_PER_GPU / TRAINING_TFLOP_PER_S / 1e9
    return step_ms / (step_ms + forward_backward_ms)
