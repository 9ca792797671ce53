"""The labels of the baselines that `step.py` compares each optimizer with, in the order of its tables."""

BASELINE_LABELS = {
    "AdamW": ["torch AdamW, fused"],
    "AdamW with clipping": ["clip_grad_norm_ + torch AdamW, fused"],
    "AdamW with statistics": ["torch AdamW, fused"],
    "AdaBelief": ["qkan TritonAdaBelief"],
    "Lion": ["bitsandbytes Lion", "flashoptim FlashLion"],
    "Lion, 8 bits": ["flashoptim FlashLion"],
    "LuminaV": ["luminav"],
    "LuminaV, one buffer": ["luminav, one buffer"],
    "LuminaV, single pass": ["luminav, single pass"],
    "TurboAdam": ["turboadam", "flashoptim FlashAdamW"],
    "TurboAdam with statistics": ["turboadam", "flashoptim FlashAdamW"],
    "Muon": ["timm Muon", "torch Muon"],
    "Muon, fast": ["timm Muon", "torch Muon"],
    "Muon with statistics": ["timm Muon", "torch Muon"],
    "AdaMuon": ["timm Muon", "torch Muon"],
    "NorMuon": ["timm Muon", "torch Muon"],
    "NorMuon, longer dim": ["timm Muon", "torch Muon"],
    "Muon, 1/4 of the rows": ["timm Muon", "torch Muon"],
    "NorMuon, 1/4 of the rows": ["timm Muon", "torch Muon"],
}
