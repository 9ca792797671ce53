"""The benchmark page matches the stored results, and the runner handles failures, timeouts and partial runs."""

import shutil
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "benchmarks"))

import run_all  # noqa: E402
from harness import cases, environment, processes  # noqa: E402
from harness.baselines import BASELINE_LABELS  # noqa: E402
from harness.parts import PARTS, Part  # noqa: E402
from harness.result_files import load_runs  # noqa: E402
from report import chart, interconnect, page  # noqa: E402

PREAMBLE = f"""
import os, signal, subprocess, sys, time
from pathlib import Path
sys.path.append({str(ROOT / "benchmarks")!r})
from harness.result_files import ResultWriter

def add_step_row(optimizer, outcome):
    ResultWriter(Path(sys.argv[-1])).add_row(dict(optimizer=optimizer, workload="gpt2", dtype="fp32"), outcome)
"""


def make_part(name, program, timeout=120, **options):
    return Part(name, ["python", "-c", PREAMBLE + program], timeout, **options)


@pytest.fixture
def run_main(tmp_path, monkeypatch):
    """Run `run_all.main` on the given parts and a copy of the page. It returns the exit status and the new runs."""
    monkeypatch.setattr(run_all, "PAGE_PATH", Path(shutil.copy(run_all.PAGE_PATH, tmp_path)))
    monkeypatch.setattr(chart, "draw_chart", lambda runs, path: None)
    monkeypatch.setattr(environment, "get_hardware", lambda: {"gpu": "Test GPU"})
    monkeypatch.setattr(processes, "GRACE_SECONDS", 1)

    def run_with_parts(parts, *arguments):
        monkeypatch.setattr(run_all, "PARTS", parts)
        exit_status = run_all.main([*arguments, "--commit=abc1234", f"--output-directory={tmp_path / 'results'}"])
        return exit_status, load_runs([tmp_path / "results"])

    return run_with_parts


def get_table_lines(text):
    return [line for line in text.splitlines() if line.startswith("|")]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_page_matches_stored_results():
    text = run_all.PAGE_PATH.read_text()
    expected = page.render_page(text, load_runs([run_all.RESULTS_DIRECTORY]))
    assert text == expected, "Run `python benchmarks/run_all.py --report-only`."


def test_page_without_markers_raises():
    with pytest.raises(ValueError, match="lacks the markers <!-- begin step-time -->"):
        page.render_page("# Benchmarks", [])


@pytest.mark.parametrize("content", ["{", "[]", '{"rows": []}'])
def test_invalid_result_file_raises(tmp_path, content):
    (tmp_path / "invalid.json").write_text(content)
    with pytest.raises(ValueError, match=r"invalid\.json"):
        load_runs([tmp_path])


def test_parts_refer_to_existing_paths():
    paths = [argument for part in PARTS for argument in part.command if "/" in argument and " " not in argument]
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_every_step_case_is_selectable():
    labels = {*BASELINE_LABELS, *(label for labels in BASELINE_LABELS.values() for label in labels)}
    assert labels == {case.label for case in cases.ELEMENTWISE_CASES + cases.MUON_CASES}


def test_missing_and_failing_baselines_are_recorded_but_shardstep_errors_propagate():
    def raise_error(case):
        raise RuntimeError("out of memory")

    missing, failing, own = (cases.BenchmarkCase("", f"{name}.AdamW") for name in ("absent", "torch", "shardstep"))
    assert missing.run_measurement(raise_error) == {"status": "not installed", "package": "absent"}
    assert failing.run_measurement(raise_error) == {"status": "failed", "error": "RuntimeError('out of memory')"}
    with pytest.raises(RuntimeError, match="out of memory"):
        own.run_measurement(raise_error)


def test_runner_continues_after_failures(run_main):
    parts = [
        make_part("failing", "print('1 failed, 2 passed in 0.1s'); sys.exit(3)", is_test=True),
        Part("missing", ["launch/missing.sh"], 120),
        make_part("passing", "import importlib.util; assert importlib.util.find_spec('shardstep')"),
    ]
    exit_status, runs = run_main(parts)
    assert exit_status == 1
    assert [(run["status"], run["exit_code"]) for run in runs] == [("failed", 3), ("failed", None), ("passed", 0)]
    assert runs[0]["pytest_summaries"] == runs[0]["output_tail"] == ["1 failed, 2 passed in 0.1s"]
    assert all(run["commit"] == "abc1234" and run["hardware"] == {"gpu": "Test GPU"} for run in runs)
    assert all(run["versions"]["torch"] for run in runs)


@pytest.mark.skipif(sys.platform != "linux", reason="finds child processes through /proc")
@pytest.mark.parametrize("sigint_handler", ["signal.SIG_IGN", "signal.default_int_handler"])
def test_timeout_kills_descendants_and_keeps_finished_rows(run_main, sigint_handler):
    program = f"""
signal.signal(signal.SIGINT, {sigint_handler})
child = subprocess.Popen(["sleep", "60"], start_new_session=True)
add_step_row("AdamW", dict(values=dict(step_ms=1, pid=child.pid)))
time.sleep(60)
"""
    exit_status, runs = run_main([make_part("step", program), make_part("next", "")], "--timeout=step=3")
    assert exit_status == 1
    assert [run["status"] for run in runs] == ["timed out", "passed"]
    assert runs[0]["duration_seconds"] < 30
    child_pid, deadline = runs[0]["rows"][0]["values"]["pid"], time.monotonic() + 10
    while is_running(child_pid):
        assert time.monotonic() < deadline, f"process {child_pid} outlived its part"
        time.sleep(0.01)
    assert "incomplete (timed out)" in run_all.PAGE_PATH.read_text()


def test_sigterm_stops_the_current_part_and_skips_the_rest(run_main):
    program = "os.kill(os.getppid(), signal.SIGTERM); time.sleep(60)"
    exit_status, runs = run_main([make_part("first", program), make_part("second", "")])
    assert (exit_status, [run["status"] for run in runs]) == (1, ["interrupted"])


def test_partial_run_updates_only_its_own_rows(run_main):
    program = """
add_step_row("AdaBelief", dict(values=dict(step_ms=7777)))
add_step_row("qkan TritonAdaBelief", dict(status="not installed", package="qkan"))
"""
    old_lines = get_table_lines(run_all.PAGE_PATH.read_text())
    assert run_main([make_part("step", program)])[0] == 0
    text = run_all.PAGE_PATH.read_text()
    [(old_line, new_line)] = [(a, b) for a, b in zip(old_lines, get_table_lines(text), strict=True) if a != b]
    assert new_line.split(" | ") == ["| AdaBelief", "qkan TritonAdaBelief †", "7777", *old_line.split(" | ")[3:]]
    [source] = [line for line in text.splitlines() if "commit `abc1234`" in line]
    assert source.startswith("- For optimizer `AdaBelief`; workload `gpt2`; dtype `fp32`: Test GPU")
    assert source.endswith("Not installed: qkan.")


def test_only_test_parts_run_concurrently(run_main, tmp_path):
    # Each test part exits only after both have started. A benchmark fails if another one holds the lock file.
    barrier = f"""
Path({str(tmp_path)!r}, f"{{os.getpid()}}.pid").touch()
while len(list(Path({str(tmp_path)!r}).glob("*.pid"))) < 2:
    time.sleep(0.01)
"""
    exclusive = f"path = Path({str(tmp_path)!r}, 'lock'); path.touch(exist_ok=False); time.sleep(0.5); path.unlink()"
    parts = [make_part(name, barrier, timeout=30, is_test=True) for name in "ab"]
    exit_status, runs = run_main([*parts, *(make_part(name, exclusive) for name in "cd")], "--jobs=4")
    assert (exit_status, len(runs)) == (0, 4)


def test_arguments_reach_only_the_selected_parts(run_main):
    program = "print(sys.argv[1:]); sys.exit(1)"
    parts = [make_part("tests", program, is_test=True), make_part("step", program), make_part("unselected", program)]
    _, runs = run_main(parts, "tests -x", "--pytest-args=-p no:benchmark", "step --optimizers 'Lion, 8 bits'")
    [test_output], [step_output] = (run["output_tail"] for run in runs)
    assert test_output == "['-x', '-p', 'no:benchmark']"
    assert step_output.startswith("['--optimizers', 'Lion, 8 bits', '--out', ")


def test_gpu_part_without_gpu_raises(run_main, monkeypatch):
    monkeypatch.setattr(environment, "get_hardware", lambda: {"gpu": None})
    with pytest.raises(SystemExit, match=r"\['tests'\] need a CUDA device"):
        run_main([make_part("tests", "", is_test=True)])


def test_report_only_prints_figures_without_matplotlib(run_main, tmp_path, monkeypatch, capsys):
    (tmp_path / "results").mkdir()
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert run_main(PARTS, "--report-only", "interfaces") == (0, [])
    output = capsys.readouterr()
    assert "| ZeRO, one rank of 8 | AdamW | shardstep |" in output.out
    assert "matplotlib is not installed" in output.err


def test_interconnect_model_adds_latency_and_transfer_time():
    values = {"all_to_all_count": 10, "sent_gb": 3.0, "compute_ms": 20.0}
    assert interconnect.estimate_communication_ms(values, 8) == pytest.approx(10.2)
    assert interconnect.estimate_communication_ms(values, 64) == pytest.approx(80)
    assert interconnect.estimate_iteration_share(values, "8B dense", 64) == pytest.approx(100 / (100 + 983.04))
