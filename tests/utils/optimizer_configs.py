"""The optimizer configurations that the shared tests run over. Add an entry to cover a new optimizer."""

from functools import partial

import torch

from shardstep import AdaBelief, AdamW, Lion, LuminaV, Muon, TurboAdam

SMALL_BLOCKS = {"block_size": 16, "min_m_compress_elements": 64, "min_v_compress_elements": 64}
FP32_NEWTON_SCHULZ = {"ns_dtype": torch.float32}
COMMON = {"lr": 0.01, "weight_decay": 0.1}

# These have an independent implementation in `reference`.
UNQUANTIZED = {
    "adamw": partial(AdamW, **COMMON),
    "amsgrad": partial(AdamW, **COMMON, amsgrad=True, maximize=True, betas=(0.8, 0.5)),
    "adabelief": partial(AdaBelief, **COMMON),
    "lion": partial(Lion, **COMMON),
    "luminav": partial(LuminaV, **COMMON),
    "luminav-1": partial(LuminaV, **COMMON, buffer=1, bound_type="coordinate"),
    "luminav-single-pass": partial(LuminaV, **COMMON, fused_single_pass=True),
    "muon": partial(Muon, **COMMON, **FP32_NEWTON_SCHULZ, nesterov=True),
    "adamuon": partial(Muon, **COMMON, **FP32_NEWTON_SCHULZ, algo="adamuon", eps=1e-3),
    "normuon-half": partial(Muon, **COMMON, **FP32_NEWTON_SCHULZ, algo="normuon", row_fraction=0.5),
}
QUANTIZED = {
    "turboadam": partial(TurboAdam, **COMMON, **SMALL_BLOCKS),
    "ustate": partial(TurboAdam, **COMMON, **SMALL_BLOCKS, m_codec="ustate", m_block_size=8, v_bits=6),
    "costate": partial(TurboAdam, **COMMON, **SMALL_BLOCKS, m_codec="costate", error_feedback=True, v_bits=3),
    "lion-8": partial(Lion, **COMMON, optim_bits=8, block_size=16, min_8bit_size=64),
    "muon-8": partial(Muon, **COMMON, **FP32_NEWTON_SCHULZ, momentum_bits=8, block_size=16),
}
ALL = UNQUANTIZED | QUANTIZED
# These have no reductions or matrix products, so every layout gives bitwise equal results.
BITWISE = ["adamw", "amsgrad", "adabelief", "lion", "turboadam", "ustate", "lion-8"]
# Row selection has its own tests on each layout and in Triton's interpreter, with matrices of several windows.
WITHOUT_ROW_SELECTION = [name for name in ALL if "row_fraction" not in ALL[name].keywords]
ONE_PER_OPTIMIZER = ["adamw", "adabelief", "lion-8", "luminav-single-pass", "adamuon", "turboadam"]

# Fused parameters: the shape, the `matrices` declaration, and the same split done by indexing.
DECLARATIONS = {
    "qkv": ((48, 16), {"rows": [32, 8, 8]}, lambda w: list(w.split([32, 8, 8]))),
    "heads": ((48, 16), {"rows": 6}, lambda w: list(w.chunk(6))),
    "alternating": ((48, 16), {"rows": [1, 1]}, lambda w: [w[::2], w[1::2]]),
    "grouped-queries": (
        (42, 16),
        {"rows": [10, 2, 2]},
        lambda w: [x.flatten(0, 1) for x in w.view(3, 14, 16).split([10, 2, 2], 1)],
    ),
    "experts": ((4, 32, 16), {"stack": 1}, list),
    "fused-experts": ((2, 12, 20), {"stack": 1, "columns": [1, 1]}, lambda w: [e[:, n::2] for e in w for n in (0, 1)]),
}
