"""Runs the test directories that need their own processes. On a GPU, use launch/test.sh for tests/distributed."""

import re
import shutil
import sys

import pytest

from tests.utils import processes

# A skip in a child process is invisible in this one's report, so tests that need a GPU are deselected instead.
CPU_OPTIONS = ["-m", "not gpu", "-rs"]


def assert_passed_without_skips(output):
    assert re.search(r"\d+ passed", output), output
    assert not re.search(r"\d+ skipped", output), output


def test_distributed_suite_passes_on_four_ranks():
    assert_passed_without_skips(processes.run_command("launch/test.sh", "cpu", 4, *CPU_OPTIONS))


def test_interpreted_suite_passes():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/kernels/interpreted"]
    assert_passed_without_skips(
        processes.run_command(*command, *CPU_OPTIONS, TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
    )


def test_framework_suite_passes_on_two_ranks():
    command = [
        "launch/local.sh",
        "cpu",
        2,
        "-m",
        "pytest",
        "-x",
        "-q",
        "-p",
        "no:cacheprovider",
        "tests/integrations/distributed",
    ]
    assert_passed_without_skips(processes.run_command(*command, *CPU_OPTIONS))


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs the CUDA toolkit")
@pytest.mark.parametrize(
    "keywords",
    [
        "test_update_rules",
        "test_quantization or test_precision or misaligned_gradients or declared_matrices",
        "(same_bits and (turboadam or normuon)) or (delay_on and turboadam-update) or every_bit",
        "around_tile_size or matches_its_polynomial or zero_and_large_coefficients",
    ],
)
def test_compute_sanitizer_reports_no_errors(keywords):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "gpu", "-k", keywords]
    # Inside the caching allocator's large blocks, an out-of-bounds access would not be detected.
    output = processes.run_command(
        "compute-sanitizer", *command, "--ignore=tests/test_launches.py", PYTORCH_NO_CUDA_MEMORY_CACHING="1"
    )
    assert " passed" in output
    assert "ERROR SUMMARY: 0 errors" in output
