"""The parts that `run_all.py` can run, and the runner that stores one result file for each."""

import itertools
import os
import re
import shlex
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from .environment import ROOT
from .processes import INTERRUPTED, PASSED, run_command
from .result_files import Run, read_run, write_run

_PYTEST_SUMMARY = re.compile(r"\d+ (passed|failed|skipped|deselected|error).* in \d")


class Part(NamedTuple):
    name: str
    command: list[str]
    """Runs in the repository root. "python" stands for the current interpreter."""
    timeout: float
    is_test: bool = False
    needs_gpu: bool = True


def _make_test_part(name: str, command: str, timeout: float) -> Part:
    return Part(name, command.split(), timeout, is_test=True)


def _make_benchmark_part(name: str, timeout: float, needs_gpu: bool = True) -> Part:
    return Part(name, ["python", f"benchmarks/{name}.py"], timeout, needs_gpu=needs_gpu)


_VARIANT_ARGUMENTS = [
    *("--workloads", "llama1b", "--dtypes", "fp32", "--no-baselines", "--optimizers"),
    *("Muon", "NorMuon", "NorMuon, longer dim", "Muon, 1/4 of the rows", "Muon with statistics"),
    *("AdamW", "AdamW with statistics", "TurboAdam", "TurboAdam with statistics"),
]
PARTS = [
    _make_test_part("tests", "python -m pytest -q -m gpu -n 6", 1800),
    _make_test_part("distributed-tests", "launch/test.sh one-gpu 4", 1200),
    _make_test_part(
        "framework-tests",
        "launch/local.sh one-gpu 2 -m pytest -x -q -p no:cacheprovider tests/integrations/distributed",
        1200,
    ),
    _make_benchmark_part("step", 900),
    Part("variants", ["python", "benchmarks/step.py", *_VARIANT_ARGUMENTS], 300),
    _make_benchmark_part("training", 600),
    _make_benchmark_part("memory", 1800),
    _make_benchmark_part("scaling", 600),
    _make_benchmark_part("interfaces", 900),
    _make_benchmark_part("overheads", 600),
    _make_benchmark_part("convergence", 1800),
    _make_benchmark_part("accuracy", 1800, needs_gpu=False),
    _make_benchmark_part("cpu", 3600, needs_gpu=False),
]


@dataclass
class PartRunner:
    output_directory: Path
    metadata: Run
    """The commit, hardware and versions to store with every run."""
    stop_event: threading.Event = field(default_factory=threading.Event)

    def run_parts(self, parts: Sequence[Part], job_count: int) -> list[Run]:
        """Run `parts` in order. Up to `job_count` consecutive test parts run concurrently; a benchmark runs alone."""
        self.output_directory.mkdir(parents=True, exist_ok=True)
        runs = []
        with tempfile.TemporaryDirectory() as import_directory:
            # The package's directory is named src. The link imports this tree, whether or not shardstep is installed.
            Path(import_directory, "shardstep").symlink_to(ROOT / "src")
            python_path = os.pathsep.join(filter(None, [import_directory, os.environ.get("PYTHONPATH")]))
            environment = {**os.environ, "PYTHONPATH": python_path, "PYTHON": sys.executable, "PYTHONUNBUFFERED": "1"}
            for is_test, group in itertools.groupby(parts, key=lambda part: part.is_test):
                with ThreadPoolExecutor(job_count if is_test else 1) as executor:
                    runs += executor.map(self._run_part, group, itertools.repeat(environment))
        return [run for run in runs if run is not None]

    def _run_part(self, part: Part, environment: dict[str, str]) -> Run | None:
        if self.stop_event.is_set():
            return None
        start_date, start_time = datetime.now(UTC), time.monotonic()
        path = self.output_directory.resolve() / f"{part.name}-{start_date:%Y%m%dT%H%M%S.%f}.json"
        header = {"part": part.name, "command": shlex.join(part.command), "date": start_date.isoformat()}
        # A benchmark adds its rows to this file, so they keep their metadata even if this process is killed.
        write_run(path, {**header, **self.metadata, "timeout_seconds": part.timeout, "status": INTERRUPTED, "rows": []})
        command = [sys.executable if part.command[0] == "python" else part.command[0], *part.command[1:]]
        if not part.is_test:
            command += ["--out", str(path)]
        print(f"[{part.name}] {header['command']}", flush=True)
        result = run_command(command, ROOT, environment, part.timeout, f"[{part.name}] ", self.stop_event)

        run = read_run(path) | {"status": result.status, "exit_code": result.exit_code}
        run["duration_seconds"] = round(time.monotonic() - start_time, 1)
        if part.is_test:
            run["pytest_summaries"] = [line for line in result.output_tail if _PYTEST_SUMMARY.search(line)]
        if result.status != PASSED:
            run["output_tail"] = result.output_tail
        write_run(path, run)
        return run
