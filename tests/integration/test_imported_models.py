"""An imported model reproduces the original, can be adapted, and is exported in the form that came in."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import torchvision
from external_models import FILE_OPTIONS, FORMS, SavedModel, calibrate, make_classify, make_transform
from PIL import Image
from tiny import CLASSES, TINY
from torch import nn
from torchvision import transforms

from raysfda import api
from raysfda.cli.main import main
from raysfda.models.directory import get_preprocessing, save_model
from raysfda.report.gradcam import compute_grad_cam
from raysfda.storage import StoragePath

SETTINGS = {key: value for key, value in TINY.items() if not key.startswith("model.")} | {"adapt.epochs": 1}
# Each is also adapted by default. `make faults` adapts the other forms.
RECIPES_BY_FORM = {
    "transformers_resnet": "conmix",
    "transformers_vit": "guided",
    "transformers_convnext": "shot",
    "transformers_swin": "nrc",
    "timm_non_square_crop": "aad",
}
SLOW_FORMS = ("auxiliary_heads", "mlflow_pytorch")


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Gray images of several aspect ratios, so that grayscale models receive identical pixels too."""
    directory = tmp_path_factory.mktemp("images")
    rng = np.random.default_rng(0)
    for index, shape in enumerate([(40, 48), (57, 41), (36, 90)]):
        Image.fromarray(rng.integers(0, 256, shape, dtype=np.uint8)).convert("RGB").save(directory / f"{index}.png")
    return directory


def load_crops(model, directory):
    preprocessing = get_preprocessing(model.spec)
    files = sorted(directory.rglob("*.png"))
    return np.stack([preprocessing.crop_center(preprocessing.decode(file.read_bytes())) for file in files])


@torch.no_grad()
def assert_reproduces(model_directory, classify, domain):
    """Compare the logits, and the output of `predict`, with those of the owner's `classify`."""
    model = api.load_model(model_directory)
    files = sorted(domain.rglob("*.png"))
    expected = torch.cat([classify(Image.open(file)) for file in files])
    if expected.shape[1] == 1:
        expected = nn.functional.pad(expected, (1, 0))
    torch.testing.assert_close(model(torch.from_numpy(load_crops(model, domain))), expected, rtol=0, atol=1e-4)
    predictions = api.predict(model_directory, domain).sort_values("path")
    top1 = expected.softmax(1).max(1)
    assert predictions.label.tolist() == [model.spec.classes[index] for index in top1.indices]
    np.testing.assert_allclose(predictions.confidence, top1.values, atol=1e-4)


def export_original(model_directory, saved, tmp_path):
    path = tmp_path / "exported" / saved.source.name
    api.export(model_directory, path, format="original")
    return saved.load(path)


def mark_campaign_unless(name, is_default):
    return pytest.param(name, marks=() if is_default else pytest.mark.campaign)


@pytest.mark.parametrize("form", [mark_campaign_unless(name, name not in SLOW_FORMS) for name in FORMS])
def test_import_and_export_reproduce_logits(form, images, tmp_path):
    saved = FORMS[form](tmp_path)
    model_directory = api.import_model(saved.source, out=tmp_path / "model", **saved.options)
    assert_reproduces(model_directory, saved.load(saved.source), images)

    model = api.load_model(model_directory)
    assert np.isfinite(compute_grad_cam(model, load_crops(model, images))).all()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1 + 0.05 * torch.randn_like(parameter))
    save_model(model, StoragePath.parse(tmp_path / "changed"))
    assert_reproduces(tmp_path / "changed", export_original(tmp_path / "changed", saved, tmp_path), images)


@pytest.mark.parametrize("form", [mark_campaign_unless(name, name in RECIPES_BY_FORM) for name in FORMS])
def test_adapted_model_loads_in_original_library(form, images, domains, tmp_path):
    saved = FORMS[form](tmp_path)
    source = api.import_model(saved.source, out=tmp_path / "model", **saved.options) if saved.options else saved.source
    # Two targets add the student, which always differs from the source model. A teacher may not.
    result = api.run(
        RECIPES_BY_FORM.get(form, "shot"),
        source_model=source,
        target=[domains["dusk"], domains["fog"]],
        out=tmp_path / "out",
        set=SETTINGS | {"model.frozen_stages": 2, "distill.epochs": 1},
    )
    assert [target.trials["finished"] for target in result.targets.values()] == [1, 1]
    student = result.path(result.student)
    before, after = (list(api.load_model(model).backbone.parameters()) for model in (source, student))
    assert torch.equal(before[0], after[0])
    assert not torch.equal(before[-1], after[-1])
    assert_reproduces(student, export_original(student, saved, tmp_path), images)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_shot_files_round_trip(images, tmp_path):
    backbone = torchvision.models.shufflenet_v2_x0_5()
    backbone.fc = nn.Identity()
    bottleneck = nn.ModuleDict({"bottleneck": nn.Linear(1024, 256), "bn": nn.BatchNorm1d(256)})
    classifier = nn.ModuleDict({"fc": nn.utils.weight_norm(nn.Linear(256, 3))})
    network = calibrate(nn.Sequential(backbone, *bottleneck.values(), *classifier.values()))
    modules = {"source_F.pt": backbone, "source_B.pt": bottleneck, "source_C.pt": classifier}

    def load(directory):
        for name, module in modules.items():
            module.load_state_dict(torch.load(directory / name))
        return make_classify(network, make_transform(transforms.Resize((37, 37)), transforms.CenterCrop(32)))

    for name, module in modules.items():
        torch.save(module.state_dict(), tmp_path / name)
    files = sorted(tmp_path.glob("source_*"))
    model_directory = api.import_model(files, backbone="shufflenet_v2_x0_5", out=tmp_path / "model", **FILE_OPTIONS)
    assert_reproduces(model_directory, load(tmp_path), images)
    assert_reproduces(model_directory, export_original(model_directory, SavedModel(tmp_path, load), tmp_path), images)


def test_imported_directory_is_not_needed_afterward(images, tmp_path):
    saved = FORMS["timm_directory"](tmp_path)
    classify = saved.load(saved.source)
    model_directory = api.import_model(f"local-dir:{saved.source}", out=tmp_path / "model")
    shutil.rmtree(saved.source)
    assert_reproduces(model_directory, classify, images)
    assert_reproduces(model_directory, export_original(model_directory, saved, tmp_path), images)


def test_hub_name_is_read_from_hub_cache(images, tmp_path, monkeypatch):
    from huggingface_hub import constants

    saved = FORMS["transformers_vit"](tmp_path)
    repository = tmp_path / "hub-cache" / "models--owner--name"
    shutil.copytree(saved.source, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    assert_reproduces("owner/name", saved.load(saved.source), images)
    with pytest.raises(api.InputError, match="does not exist as a path, and cannot be downloaded"):
        api.load_model("owner/other")


def test_export_replaces_only_its_own_files(tmp_path):
    saved = FORMS["timm_directory"](tmp_path)
    arguments = ["export", str(saved.source), "--format", "original", "--out", str(tmp_path / "exported")]
    assert [main(arguments), main(arguments)] == [0, 0]
    (tmp_path / "exported" / "model.safetensors").write_text("edited")
    (tmp_path / "exported" / "config.json").unlink()
    assert main(arguments) == 2
    assert [file.read_text() for file in (tmp_path / "exported").iterdir()] == ["edited"]
    assert main([*arguments, "--overwrite"]) == 0
    assert (tmp_path / "exported" / "config.json").read_bytes() == (saved.source / "config.json").read_bytes()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"problem_type": "multi_label_classification"}, "one class per image"),
        ({"num_hidden_layers": 5}, "no weights for"),
        ({"auto_map": {"AutoModelForImageClassification": "code.Model"}}, "code of its own"),
        ({"model_type": "bert"}, "as a transformers image classifier"),
    ],
)
def test_unsuitable_transformers_model_is_refused(changes, message, tmp_path):
    config_file = FORMS["transformers_vit"](tmp_path).source / "config.json"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | changes))
    with pytest.raises(api.InputError, match=message):
        api.load_model(config_file.parent)


def test_transformers_model_without_processor_needs_stated_preprocessing(images, tmp_path):
    saved = FORMS["transformers_vit"](tmp_path)
    classify = saved.load(saved.source)
    (saved.source / "preprocessor_config.json").unlink()
    with pytest.raises(api.InputError, match=r"no preprocessor_config\.json"):
        api.load_model(saved.source)
    options = FILE_OPTIONS | {"resize": 32, "resize_mode": "squash"}
    assert_reproduces(api.import_model(saved.source, out=tmp_path / "model", **options), classify, images)


@pytest.mark.parametrize("form", ["transformers_swin", "grayscale", "non_square", "distilled_deit", "sigmoid_logit"])
@pytest.mark.campaign
def test_onnx_export_matches_predict(form, images, tmp_path):
    import onnxruntime

    saved = FORMS[form](tmp_path)
    model_directory = api.import_model(saved.source, out=tmp_path / "model", **saved.options)
    model = api.load_model(model_directory)
    crops = np.random.default_rng(0).integers(0, 256, (3, *model.spec.input_size, 3), dtype=np.uint8)
    session = onnxruntime.InferenceSession(api.export(model_directory, tmp_path / "model.onnx"))
    expected = model(torch.from_numpy(crops)).softmax(1).detach()
    np.testing.assert_allclose(session.run(None, {"images": crops})[0], expected, atol=1e-4)


SERVE_WITHOUT_RAYSFDA = """
import pathlib, sys
sys.modules["raysfda"] = None
import mlflow, pandas
files = sorted(pathlib.Path(sys.argv[2]).iterdir())
table = pandas.DataFrame({"image": [file.read_bytes() for file in files]})
print(mlflow.pyfunc.load_model(sys.argv[1]).predict(table).confidence.tolist())
"""


def save_logged_model(model, directory):
    from raysfda.pipeline.model_source import open_model_directory
    from raysfda.tracking.registry import save_pyfunc

    with open_model_directory(model) as model_directory:
        return save_pyfunc(model_directory, directory)


@pytest.mark.parametrize("form", ["transformers_resnet", "timm_non_square_crop"])
def test_served_model_matches_predict(form, images, tmp_path):
    import mlflow
    import pandas as pd

    source = FORMS[form](tmp_path).source
    logged_model = save_logged_model(source, tmp_path)
    assert ("transformers==" in (logged_model / "requirements.txt").read_text()) == form.startswith("transformers")
    table = pd.DataFrame({"image": [file.read_bytes() for file in sorted(images.iterdir())]})
    served = mlflow.pyfunc.load_model(str(logged_model)).predict(table)
    np.testing.assert_allclose(served.confidence, api.predict(source, images).confidence, atol=1e-5)
    assert api.predict(logged_model, images).label.tolist() == served.label.tolist()


@pytest.mark.campaign
def test_logged_model_includes_code_of_user_function(images, tmp_path, monkeypatch):
    (tmp_path / "user_layers.py").write_text("import yaml\nfrom torch.nn import *\n")
    (tmp_path / "user_network.py").write_text(
        "import user_layers as nn\n"
        "def build():\n"
        "    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    torch.save(__import__("user_network").build().state_dict(), tmp_path / "weights.pt")
    options = {"backbone": "user_network:build", "classes": CLASSES, "image_size": 32}
    model_directory = api.import_model(tmp_path / "weights.pt", out=tmp_path / "imported", **options)
    logged_model = save_logged_model(model_directory, tmp_path)
    assert "pyyaml==" in (logged_model / "requirements.txt").read_text().lower()
    command = [sys.executable, "-I", "-c", SERVE_WITHOUT_RAYSFDA, logged_model, images]
    confidences = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    np.testing.assert_allclose(confidences, api.predict(model_directory, images).confidence, atol=1e-5)


@pytest.mark.campaign
def test_timm_model_does_not_import_transformers(images, tmp_path):
    source = FORMS["timm_directory"](tmp_path).source
    script = "import sys; from raysfda import api; api.predict(*sys.argv[1:]); print('transformers' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, source, images], text=True) == "False\n"
