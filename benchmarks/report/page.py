"""Generates the tables of docs/benchmarks.md, between `<!-- begin NAME -->` and `<!-- end NAME -->`."""

import re
from collections.abc import Callable, Sequence

from harness.result_files import NOT_RUN, Result, Run

from .interconnect import estimate_communication_ms, estimate_iteration_share
from .markdown import format_sources, format_table, format_value
from .selection import STEP_WORKLOADS, ResultIndex, select_fastest_baseline

_ELEMENTWISE_OPTIMIZERS = ["AdamW", "AdamW with clipping", "AdaBelief", "Lion", "Lion, 8 bits", "LuminaV", "TurboAdam"]
_MUON_OPTIMIZERS = ["Muon", "Muon, fast"]
_VARIANT_BASES = {
    **dict.fromkeys(["NorMuon", "NorMuon, longer dim", "Muon, 1/4 of the rows", "Muon with statistics"], "Muon"),
    "AdamW with statistics": "AdamW",
    "TurboAdam with statistics": "TurboAdam",
}
_CPU_WORKLOADS = ["25M", "1.6M", "0.06M"]
_Pairs = list[tuple[Result | None, Result | None]]


def _get_step_pairs(index: ResultIndex, optimizer: str, dtype: str, workloads: Sequence[str]) -> tuple[str, _Pairs]:
    """Return the fastest baseline's label, and the optimizer's and the baseline's results for each workload."""
    baseline = select_fastest_baseline(index, optimizer, dtype)
    pairs = [
        tuple(index.use_result(optimizer=label, workload=workload, dtype=dtype) for label in (optimizer, baseline))
        for workload in workloads
    ]
    return baseline, pairs


def _format_comparison(baseline: str, pairs: _Pairs) -> list[str]:
    has_separate_runs = any(first and second and first.run is not second.run for first, second in pairs)
    times = [format_value(result, "step_ms") for pair in pairs for result in pair]
    return [f"{baseline} †" if has_separate_runs else baseline, *times]


def _make_comparison_headings(workloads: Sequence[str]) -> list[str]:
    return ["baseline", *(f"{workload}{suffix}, ms" for workload in workloads for suffix in ("", " baseline"))]


def render_step_times(index: ResultIndex) -> str:
    tables = []
    for dtype, optimizers in ("fp32", _ELEMENTWISE_OPTIMIZERS + _MUON_OPTIMIZERS), ("bf16", _ELEMENTWISE_OPTIMIZERS):
        rows = [
            [optimizer, *_format_comparison(*_get_step_pairs(index, optimizer, dtype, STEP_WORKLOADS))]
            for optimizer in optimizers
        ]
        tables.append(format_table([f"{dtype} parameters", *_make_comparison_headings(STEP_WORKLOADS)], rows))
    return "\n\n".join(tables)


def render_variants(index: ResultIndex) -> str:
    """Each ratio is to the plain optimizer in the variant's own run."""
    rows = []
    for label, base_label in _VARIANT_BASES.items():
        key = {"workload": "llama1b", "dtype": "fp32"}
        if (result := index.use_result(optimizer=label, **key)) is None:
            rows.append([label, NOT_RUN, "", ""])
            continue
        base_ms = next(
            row["values"]["step_ms"] for row in result.run["rows"] if row["key"] == {"optimizer": base_label, **key}
        )
        rows.append([label, format_value(result, "step_ms"), base_label, f"{result.values['step_ms'] / base_ms:.2f}"])
    return format_table(["variant", "llama1b, ms", "plain optimizer", "ratio"], rows)


def render_memory(index: ResultIndex) -> str:
    rows = []
    for optimizer in ["AdamW", "AdaBelief", "Lion", "Lion, 8 bits", "LuminaV", "TurboAdam", "Muon"]:
        baseline, [pair] = _get_step_pairs(index, optimizer, "fp32", ["llama1b"])
        state = [format_value(result, "state_bytes_per_element", ".2f") for result in pair]
        rows.append([optimizer, baseline, *state, *(format_value(result, "temporary_gb", ".2f") for result in pair)])
    headings = ["state, bytes per element", "baseline state, bytes per element"]
    return format_table(["optimizer", "baseline", *headings, "temporary, GB", "baseline temporary, GB"], rows)


def render_training(index: ResultIndex) -> str:
    models, rows = [model for (model,) in index.list_keys("model")], []
    for (optimizer,) in index.list_keys("optimizer"):
        rows.append([optimizer])
        for model in models:
            result = index.use_result(optimizer=optimizer, model=model)
            rows[-1] += [format_value(result, "iteration_ms"), format_value(result, "peak_gb", ".1f")]
    headings = [f"{model} {quantity}" for model in models for quantity in ("iteration, ms", "peak memory, GB")]
    return format_table(["optimizer", *headings], rows)


def render_memory_modes(index: ResultIndex) -> str:
    workloads, rows = sorted(index.list_keys("model", "token_count")), []
    for (optimizer,) in index.list_keys("optimizer"):
        results = [index.use_result(optimizer=optimizer, model=model, token_count=count) for model, count in workloads]
        cells = (
            f"{format_value(result, 'iteration_ms')} ms, {result.values['peak_gb']:.1f} GB"
            if result and result.values
            else format_value(result, "iteration_ms")
            for result in results
        )
        rows.append([optimizer, *cells])
    return format_table(["optimizer", *(f"{model}, {count:,} tokens" for model, count in workloads)], rows)


def render_convergence(index: ResultIndex) -> str:
    seeds, rows, missing_labels = sorted(seed for (seed,) in index.list_keys("seed")), [], []
    for (optimizer,) in index.list_keys("optimizer"):
        if not any(result.values for result in index.results if result.key["optimizer"] == optimizer):
            missing_labels.append(optimizer)
            continue
        results = [index.use_result(optimizer=optimizer, seed=seed) for seed in seeds]
        state_bits = next(format_value(result, "state_bits", "g") for result in results if result and result.values)
        rows.append([optimizer, state_bits, *(format_value(result, "validation_loss", ".3f") for result in results)])
    table = format_table(["optimizer", "state, bits per element", *(f"loss, seed {seed}" for seed in seeds)], rows)
    return f"{table}\n\n{NOT_RUN.capitalize()}: {'; '.join(missing_labels)}." if missing_labels else table


def _render_rows(index: ResultIndex, key_headings: dict[str, str], columns: list[tuple[str, str, str | None]]) -> str:
    """Return a row for each result. A column is a heading, a value's name and its format."""
    rows = []
    for key in index.list_keys(*key_headings):
        result = index.use_result(**dict(zip(key_headings, key, strict=True)))
        rows.append([*key, *(format_value(result, name, format_spec) for _, name, format_spec in columns)])
    return format_table([*key_headings.values(), *(heading for heading, _, _ in columns)], rows)


def render_scaling(index: ResultIndex) -> str:
    columns = [
        ("compute, ms", "compute_ms", None),
        ("load imbalance (modeled)", "load_imbalance", ".2f"),
        ("sent, GB", "sent_gb", ".2f"),
        ("temporary, GB", "temporary_gb", ".2f"),
    ]
    return _render_rows(index, {"model": "model", "world_size": "ranks"}, columns)


def render_interconnect(index: ResultIndex) -> str:
    rows = []
    for model, world_size in index.list_keys("model", "world_size"):
        if world_size > 1:
            values = index.use_result(model=model, world_size=world_size).values
            share = 100 * estimate_iteration_share(values, model, world_size)
            rows.append([model, world_size, f"{estimate_communication_ms(values, world_size):.0f}", f"{share:.0f}"])
    return format_table(["model", "GPUs", "communication, ms (modeled)", "share of an iteration, % (modeled)"], rows)


def render_accuracy(index: ResultIndex) -> str:
    columns = [
        ("max error, %", "max_error_percent", ".1f"),
        ("timm max error, %", "baseline_max_error_percent", ".1f"),
        ("max error ratio", "max_error_ratio", ".2f"),
    ]
    return _render_rows(index, {"input": "input"}, columns)


def render_cpu(index: ResultIndex) -> str:
    rows = []
    for cpu, dtype, optimizer, baseline in index.list_keys("cpu", "dtype", "optimizer", "implementation"):
        if baseline == "shardstep":
            continue
        key = {"cpu": cpu, "dtype": dtype, "optimizer": optimizer}
        pairs = [
            tuple(index.use_result(**key, workload=workload, implementation=name) for name in ("shardstep", baseline))
            for workload in _CPU_WORKLOADS
        ]
        if any(result for pair in pairs for result in pair):
            rows.append([cpu, dtype, optimizer, *_format_comparison(baseline, pairs)])
    return format_table(["CPU", "dtype", "optimizer", *_make_comparison_headings(_CPU_WORKLOADS)], rows)


_TABLES: dict[str, tuple[str, Callable[[ResultIndex], str]]] = {
    "step-time": ("step", render_step_times),
    "variants": ("variants", render_variants),
    "memory": ("step", render_memory),
    "training": ("training", render_training),
    "memory-modes": ("memory", render_memory_modes),
    "convergence": ("convergence", render_convergence),
    "scaling": ("scaling", render_scaling),
    "interconnect": ("scaling", render_interconnect),
    "accuracy": ("accuracy", render_accuracy),
    "cpu": ("cpu", render_cpu),
}
"""Each table's part and renderer, by the name in its markers."""


def render_page(text: str, runs: Sequence[Run]) -> str:
    """Return `text` with every table regenerated from `runs`."""
    for name, (part, render_table) in _TABLES.items():
        begin, end = f"<!-- begin {name} -->", f"<!-- end {name} -->"
        match = re.search(f"{begin}(.*){end}", text, re.DOTALL)
        if match is None:
            raise ValueError(f"The page lacks the markers {begin} and {end}.")
        index = ResultIndex(runs, part)
        table = render_table(index)
        text = f"{text[: match.start(1)]}\n\n{table}\n\n{format_sources(index.used_results)}\n\n{text[match.end(1) :]}"
    return text
