"""The benchmarks run to their last result, at sizes that are too small to time."""

import sys

import pytest
from processes import REPOSITORY, start_process, wait_for_exit


def run_benchmark(name, arguments, tmp_path):
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    with start_process(command, tmp_path / "log", cwd=REPOSITORY) as process:
        return wait_for_exit(process)


def parse_table(output):
    return [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("| ")]


def test_gpu_check_passes_every_step(tmp_path):
    output = run_benchmark("gpu_check", [], tmp_path)
    for step_name in ("CUDA tests", "search", "epoch benchmark"):
        assert f"PASSED: {step_name}" in output


@pytest.mark.campaign
@pytest.mark.parametrize(
    ("name", "arguments", "last_row"),
    [
        ("epoch", "--backbones test_resnet --images 16 --image-size 32 --rounds 1 --memory", "test_resnet"),
        ("predict", "--backbone test_resnet --images 16", "logged model"),
        ("driver", "--trials 10", "10"),
        ("scale", "--images 64 --graph 64 8 4", "graph and labels"),
    ],
)
def test_benchmark_on_generated_images_prints_last_row(name, arguments, last_row, tmp_path):
    assert parse_table(run_benchmark(name, arguments.split(), tmp_path))[-1][0] == last_row


@pytest.mark.campaign
def test_search_benchmark_evaluates_each_selected_model(source_model, domains, tmp_path):
    output = run_benchmark("search", [source_model, domains["dusk"], "--trials=2", "--epochs=2"], tmp_path)
    during_search, after_reload = ([float(cell) for cell in row[1:]] for row in parse_table(output)[-2:])
    assert after_reload == pytest.approx(during_search, abs=3)  # bf16 can change one image.


@pytest.mark.campaign
def test_parity_benchmark_averages_its_seeds(source_model, domains, tmp_path):
    rows = parse_table(run_benchmark("parity", [source_model, domains["dusk"], "--seeds=2", "--epochs=1"], tmp_path))
    first, second, mean = ([float(cell) for cell in row[1:]] for row in rows[2:5])
    assert mean == pytest.approx([sum(pair) / 2 for pair in zip(first, second, strict=True)], abs=0.02)
    assert min(mean[:2]) > 0
