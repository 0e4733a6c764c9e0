"""Domain options, --overwrite and the cache, through the command line."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from unit.data.data_files import create_pixels, encode_image, write_files, write_lines

from raysfda import api
from raysfda.cli.main import main


@pytest.fixture
def run_command(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSFDA_CACHE", str(tmp_path / "cache"))

    def run_command(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        output = capsys.readouterr()
        return output.err if status else output.out

    return run_command


@pytest.mark.parametrize("name", ["labels.csv", "model.onnx"])
def test_existing_file_needs_overwrite(source_model, domains, run_command, tmp_path, name):
    output_file = write_lines(tmp_path / name, ["the user's file"])
    command = ["predict", source_model, domains["dusk"]] if name == "labels.csv" else ["export", source_model]
    assert "--overwrite" in run_command(*command, "--out", output_file, status=2)
    assert output_file.read_text() == "the user's file\n"
    run_command(*command, "--out", output_file, "--overwrite")
    assert b"Alarm_Clock" in output_file.read_bytes()


def test_inspect_prints_compositing_ranges_and_ambiguity(run_command, tmp_path):
    files = [encode_image(create_pixels(0, 4)), encode_image(np.full((4, 4), 4095, np.uint16))]
    output = run_command("inspect", write_files(tmp_path / "images", ["train/0.png", "test/0.png"], files))
    assert "1 image(s) composited" in output
    assert "from the range 0:4095" in output
    assert "::split=train" in output


def test_import_reads_numbered_and_repeated_class_names(run_command, tmp_path):
    torch.save(timm.create_model("test_resnet", num_classes=4).state_dict(), tmp_path / "weights.pt")
    class_file = write_lines(tmp_path / "classes.txt", ["1 crane", "2 Cardigan", "3 cardigan", "4 crane"])
    options = ["--backbone", "test_resnet", "--classes", class_file, "--out", tmp_path / "model"]
    run_command("import-model", tmp_path / "weights.pt", *options)
    assert api.load_model(tmp_path / "model").spec.classes == ["crane", "Cardigan", "cardigan", "crane"]


def test_domain_options_apply_to_run_evaluate_and_report_and_the_cache_is_pruned(
    source_model, run_options, domains, run_command, tmp_path
):
    target = shutil.copytree(domains["dusk"], tmp_path / "bands" / "train").parent
    for file in target.rglob("*.png"):
        pixels = np.asarray(Image.open(file))
        file.write_bytes(encode_image(np.dstack([pixels, np.zeros_like(pixels[..., 0])])))
    shutil.copytree(domains["fog"], target / "test")
    domain = f"{target}::split=train::alpha=ignore"

    expected = api.evaluate(source_model, domains["dusk"])["dusk"]
    assert json.loads(run_command("evaluate", source_model, domain, "--json"))["bands"] == expected
    result = api.run("shot", **run_options | {"target": domain})
    assert result.targets["bands"].accuracy["source"] == pytest.approx(expected["accuracy"])
    run_command("report", run_options["out"])
    assert "48 images of bands" in (run_options["out"] / "report.html").read_text()

    entries = json.loads(run_command("cache", "list", "--json"))["entries"]
    assert [(entry["kind"], entry["in_use"]) for entry in entries] == [("images", False)]
    assert entries[0]["name"] in run_command("cache", "prune", "--keep-gb", "1")
    assert "Removed 1 entries" in run_command("cache", "prune")
    assert api.cache()["entries"] == []
    assert "--keep-gb" in run_command("cache", "prune", "--keep-gb", "-1", status=2)
