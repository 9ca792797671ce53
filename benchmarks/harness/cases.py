"""The optimizer configurations that the benchmarks measure: shardstep's and the third-party baselines."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .result_files import FAILED, NOT_INSTALLED, UNSUPPORTED, Outcome, Values


class BenchmarkCase(NamedTuple):
    label: str
    class_path: str
    options: dict[str, Any] = {}  # noqa: RUF012
    get_min_bytes: Callable[[int], float] | None = None
    """Maps the parameter's item size to the minimum bytes that a step reads and writes per element."""
    clips_before_step: bool = False

    @property
    def package(self) -> str:
        return self.class_path.partition(".")[0]

    @property
    def is_baseline(self) -> bool:
        return self.package != "shardstep"

    @property
    def implementation(self) -> str:
        return self.label if self.is_baseline else "shardstep"

    @property
    def optimizer_class(self) -> type[torch.optim.Optimizer]:
        module_name, class_name = self.class_path.rsplit(".", 1)
        return getattr(importlib.import_module(module_name), class_name)

    def build_optimizer(self, params: Any, **options: Any) -> torch.optim.Optimizer:
        return self.optimizer_class(params, **self.options | options)

    def make_step_function(self, params: Any) -> Callable[[], object]:
        optimizer = self.build_optimizer(params)
        if self.clips_before_step:
            return lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), optimizer.step())
        return optimizer.step

    def run_measurement(self, measure_values: Callable[..., Values | None], *args: object) -> Outcome:
        """Call `measure_values(self, *args)`, which returns None if it does not support this case.

        A baseline that is missing or raises is recorded as such. An exception in shardstep propagates.
        """
        if self.is_baseline and importlib.util.find_spec(self.package) is None:
            return {"status": NOT_INSTALLED, "package": self.package}
        try:
            values = measure_values(self, *args)
        except Exception as error:
            if not self.is_baseline:
                raise
            return {"status": FAILED, "error": repr(error)[:200]}
        return {"status": UNSUPPORTED} if values is None else {"values": values}


_FLASHOPTIM_OPTIONS = {"lr": 1e-4, "master_weight_bits": None}
ELEMENTWISE_CASES = [
    BenchmarkCase("AdamW", "shardstep.AdamW", {}, lambda itemsize: 7 * itemsize),
    BenchmarkCase("torch AdamW, fused", "torch.optim.AdamW", {"fused": True}),
    BenchmarkCase("AdamW with clipping", "shardstep.AdamW", {"max_grad_norm": 1.0}, lambda itemsize: 8 * itemsize),
    BenchmarkCase("clip_grad_norm_ + torch AdamW, fused", "torch.optim.AdamW", {"fused": True}, clips_before_step=True),
    BenchmarkCase("AdamW with statistics", "shardstep.AdamW", {"track_update_stats": True}),
    BenchmarkCase("AdaBelief", "shardstep.AdaBelief", {}, lambda itemsize: 7 * itemsize),
    BenchmarkCase("qkan TritonAdaBelief", "qkan.optim.TritonAdaBelief"),
    BenchmarkCase("Lion", "shardstep.Lion", {"weight_decay": 0.1}, lambda itemsize: 5 * itemsize),
    BenchmarkCase("bitsandbytes Lion", "bitsandbytes.optim.Lion", {"weight_decay": 0.1}),
    BenchmarkCase("Lion, 8 bits", "shardstep.Lion", {"optim_bits": 8}, lambda itemsize: 3 * itemsize + 2.06),
    BenchmarkCase("flashoptim FlashLion", "flashoptim.FlashLion", _FLASHOPTIM_OPTIONS),
    BenchmarkCase("LuminaV", "shardstep.LuminaV", {}, lambda itemsize: 11 * itemsize),
    BenchmarkCase("luminav", "luminav.LuminaV"),
    BenchmarkCase("LuminaV, one buffer", "shardstep.LuminaV", {"buffer": 1}, lambda itemsize: 10 * itemsize),
    BenchmarkCase("luminav, one buffer", "luminav.LuminaV", {"buffer": 1}),
    BenchmarkCase(
        "LuminaV, single pass", "shardstep.LuminaV", {"fused_single_pass": True}, lambda itemsize: 7 * itemsize
    ),
    BenchmarkCase("luminav, single pass", "luminav.LuminaV", {"fused_single_pass": True}),
    BenchmarkCase("TurboAdam", "shardstep.TurboAdam", {}, lambda itemsize: 3 * itemsize + 2.125),
    BenchmarkCase("TurboAdam with statistics", "shardstep.TurboAdam", {"track_update_stats": True}),
    BenchmarkCase("turboadam", "turboadam.TurboAdam"),
    BenchmarkCase("flashoptim FlashAdamW", "flashoptim.FlashAdamW", _FLASHOPTIM_OPTIONS),
]
MUON_CASES = [
    BenchmarkCase("Muon", "shardstep.Muon", {"nesterov": True}),
    BenchmarkCase("Muon, fast", "shardstep.Muon", {"nesterov": True, "ns_coefficients": "fast"}),
    BenchmarkCase("Muon with statistics", "shardstep.Muon", {"nesterov": True, "track_update_stats": True}),
    BenchmarkCase("AdaMuon", "shardstep.Muon", {"nesterov": True, "algo": "adamuon"}),
    BenchmarkCase("NorMuon", "shardstep.Muon", {"nesterov": True, "algo": "normuon"}),
    BenchmarkCase(
        "NorMuon, longer dim", "shardstep.Muon", {"nesterov": True, "algo": "normuon", "normuon_dim": "longer"}
    ),
    BenchmarkCase("Muon, 1/4 of the rows", "shardstep.Muon", {"row_fraction": 0.25}),
    BenchmarkCase("NorMuon, 1/4 of the rows", "shardstep.Muon", {"algo": "normuon", "row_fraction": 0.25}),
    BenchmarkCase("timm Muon", "timm.optim.Muon", {"nesterov": True}),
    BenchmarkCase("torch Muon", "torch.optim.Muon"),
]
_CASES_BY_LABEL = {case.label: case for case in [*ELEMENTWISE_CASES, *MUON_CASES]}
FASTEST_BASELINES = {
    "AdamW": _CASES_BY_LABEL["torch AdamW, fused"],
    "AdaBelief": _CASES_BY_LABEL["qkan TritonAdaBelief"],
    "Lion": _CASES_BY_LABEL["flashoptim FlashLion"],
    "LuminaV": _CASES_BY_LABEL["luminav"],
    "TurboAdam": _CASES_BY_LABEL["flashoptim FlashAdamW"],
    "Muon": BenchmarkCase("timm Muon", "timm.optim.Muon"),
}
