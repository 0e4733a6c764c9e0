"""The commands that reproduce the papers' analyses and tables."""

import pytest
from tiny import TINY

from raysfda import api
from raysfda.commands import suitability


def test_suitability_of_rotating_isotropic_noise(domains):
    results = api.suitability(source=[domains["studio"], domains["dusk"]], set=TINY)
    assert len(results) == 6
    # Rotation does not change the distribution of these images, so its angle is unpredictable.
    assert results["image_rotation"]["dsm"] > 0.6
    assert results["image_rotation"]["tsm"] < 0.45


@pytest.mark.parametrize(
    ("a_distance", "probe_accuracy", "expected"),
    [
        (0.5, 0.36, {"dsm": 0.75, "tsm": 0.36, "suitable": True}),
        (0.5, 0.34, {"dsm": 0.75, "tsm": 0.34, "suitable": False}),
        (2.0, 1.0, {"dsm": 0.0, "tsm": 1.0, "suitable": False}),
    ],
)
def test_suitability_from_known_probe_results(
    a_distance,
    probe_accuracy,
    expected,
    domains,
    monkeypatch,
):
    monkeypatch.setattr(suitability, "compute_a_distance", lambda *_: a_distance)
    monkeypatch.setattr(suitability, "compute_probe_accuracy", lambda *_: probe_accuracy)
    assert api.suitability(source=domains["studio"], set=TINY)["sticker"] == expected


def run_benchmark(recipe, protocol, task, domains, output_directory):
    return api.benchmark(
        recipe,
        [domains[name] for name in ("studio", "dusk", "fog")],
        protocol=protocol,
        tasks=[task],
        seeds=[0, 1],
        out=output_directory,
        set=TINY | {"source.epochs": 1, "adapt.epochs": 1},
    )


@pytest.mark.parametrize(
    ("protocol", "task", "has_oracle"),
    [
        ("single-target", "fog:dusk", True),
        ("multi-target", "fog:rest", True),
        ("multi-source", "rest:fog", True),
        ("open-domain", "fog:dusk", False),
    ],
)
def test_benchmark_writes_tables(protocol, task, has_oracle, domains, tmp_path):
    table = run_benchmark("shot", protocol, task, domains, tmp_path)
    assert list(table) == [task.replace(":", "→"), "mean"]
    assert "±" in table.loc["label-free pick", "mean"]
    assert ("oracle" in table.index) == has_oracle
    assert sorted(file.suffix for file in tmp_path.glob("*.*")) == [".csv", ".md", ".tex"]


def test_benchmark_reuses_finished_runs_and_source_models(domains, tmp_path):
    arguments = ("single-target", "fog:dusk", domains, tmp_path)
    table = run_benchmark("shot", *arguments)
    modification_times = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("epoch-*.json")}
    assert modification_times
    assert run_benchmark("shot", *arguments).equals(table)
    run_benchmark("nrc", *arguments)
    assert {file: file.stat().st_mtime_ns for file in modification_times} == modification_times
    assert len(list(tmp_path.glob("sources/*"))) == 2  # One for each seed.
