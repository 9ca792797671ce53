"""The examples, under torchrun."""

import functools
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.utils import processes

TRAIN = ["examples/train_gpt.py", "--width", "64", "--context", "16", "--layers", "1", "--optimizer", "muon"]
THRESHOLD = 0.05
"""Without QK-clip, this model's greatest logit is 0.13."""
TRAIN.append(f"--qk-clip={THRESHOLD}")
# Without a compiler, ranks use the eager backend and start sooner. Sharded runs of `run_training` do compile.
UNCOMPILED = {"CXX": "false"}


def parse_validation_losses(output):
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): .*validation loss ([\d.]+)", output)}


@functools.cache
def get_training_output(step_count, hardware, rank_count, *options):
    environment = UNCOMPILED if (hardware, rank_count) == ("cpu", 1) else {}
    command = ["launch/local.sh", hardware, rank_count, *TRAIN, f"--steps={step_count}", "--interval=10", *options]
    return processes.run_command(*command, **environment)


def run_training(*arguments):
    return parse_validation_losses(get_training_output(*arguments))


@pytest.mark.parametrize(
    "arguments",
    [
        ("cpu", 2),
        *(
            pytest.param(("one-gpu", *arguments), marks=pytest.mark.gpu)
            for arguments in [(3,), (3, "--zero"), (1, "--capture"), (3, "--capture")]
        ),
    ],
    ids=str,
)
def test_sharded_loss_decreases_and_matches_single_process(arguments):
    losses = run_training(40, *arguments, "--log-stats")
    assert losses == pytest.approx(run_training(40, arguments[0], 1), abs=0.01)
    assert losses[40] < losses[10] - 0.3
    output = get_training_output(40, *arguments, "--log-stats")
    assert float(re.findall(r"greatest attention logit ([\d.]+)", output)[-1]) == pytest.approx(THRESHOLD, rel=0.25)
    # The weights were initialized with a standard deviation of 0.02.
    weight_rms = re.findall(r"head.weight +grad_rms \S+ +update_rms \S+ +weight_rms (\S+)", output)
    assert 0.02 < float(weight_rms[0]) < float(weight_rms[-1]) < 0.1


def test_mixture_of_experts_loss_decreases():
    output = processes.run_command("launch/local.sh", "cpu", 4, "examples/train_moe.py", "--steps=20", **UNCOMPILED)
    losses = re.findall(r"loss ([\d.]+)", output)
    assert float(losses[-1]) < float(losses[0]) - 2


def list_rank_pids(torchrun):
    return [
        int(pid) for file in Path(f"/proc/{torchrun.pid}/task").glob("*/children") for pid in file.read_text().split()
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")
def test_training_resumes_after_killed_ranks_at_different_world_sizes(tmp_path):
    """KILLS=20 makes this a stress test."""
    kill_count, generator = int(os.environ.get("KILLS", 2)), random.Random(0)
    steps = 20 * max(kill_count, 2)
    command = [*TRAIN, f"--steps={steps}", "--interval=5"]

    def find_latest_step(pattern):
        return max((int(path.relative_to(tmp_path).parts[0]) for path in tmp_path.glob(pattern)), default=0)

    for kill_index in range(kill_count):
        # After the last kill, torchrun itself restarts the ranks, and they finish the run.
        environment = {
            **os.environ,
            **UNCOMPILED,
            "PYTHON": sys.executable,
            "RESTARTS": str(int(kill_index == kill_count - 1)),
        }
        launch = ["launch/local.sh", "cpu", str([3, 2, 1, 4][kill_index % 4]), *command, f"--checkpoints={tmp_path}"]
        launch += ["--zero"] * (kill_index % 3 == 1)
        resumed_from, deadline = find_latest_step("*/.metadata"), time.monotonic() + 300
        with (tmp_path / "log").open("w") as log:
            torchrun = subprocess.Popen(launch, cwd=processes.ROOT, env=environment, stdout=log, stderr=log)
        try:
            # A save is in progress while its directory has data but no metadata.
            while not (
                find_latest_step("*/.metadata") > resumed_from
                and (kill_index % 2 or find_latest_step("*/*.distcp") > find_latest_step("*/.metadata"))
            ):
                assert torchrun.poll() is None and time.monotonic() < deadline, (tmp_path / "log").read_text()[-4000:]
                time.sleep(0.001)
            time.sleep(kill_index % 2 * generator.uniform(0, 0.03))
            os.kill(generator.choice(list_rank_pids(torchrun)), signal.SIGKILL)
            assert (torchrun.wait(300) == 0) == (kill_index == kill_count - 1), (tmp_path / "log").read_text()[-4000:]
        finally:
            torchrun.terminate()
    expected = run_training(steps, "cpu", 1)
    assert parse_validation_losses((tmp_path / "log").read_text())[steps] == pytest.approx(expected[steps], abs=0.02)
