"""Fast PyTorch optimizers that are right on any sharding and resume at any world size."""

from .optim.algorithms.adabelief import AdaBelief
from .optim.algorithms.adamw import AdamW
from .optim.algorithms.lion import Lion
from .optim.algorithms.luminav import LuminaV
from .optim.algorithms.muon.optimizer import Muon
from .optim.algorithms.muon.routing import muon_groups
from .optim.algorithms.turboadam import TurboAdam
from .optim.attention.projections import FusedQKVProjection, MLAProjections, QKProjections
from .optim.cuda_graphs.capture import capture
from .optim.optimizer import ShardedOptimizer
from .optim.state.dcp.loading import load_dcp_state_dict
from .optim.wrappers import summarize

__all__ = [
    "AdaBelief",
    "AdamW",
    "FusedQKVProjection",
    "Lion",
    "LuminaV",
    "MLAProjections",
    "Muon",
    "QKProjections",
    "ShardedOptimizer",
    "TurboAdam",
    "capture",
    "load_dcp_state_dict",
    "muon_groups",
    "summarize",
]
