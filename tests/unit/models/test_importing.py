"""What the import of a weights file chooses, and what it refuses."""

import io
import logging
import zipfile
from fractions import Fraction

import pytest
import timm
import torch
from external_models import FILE_OPTIONS, add_prefix, create_custom_network
from tiny import create_untrained_classifier
from torch import nn

from raysfda import api
from raysfda.errors import InputError
from raysfda.models.checkpoints import serialize_with_torch
from raysfda.models.directory import save_model
from raysfda.models.template import Template, attach_template
from raysfda.models.user_functions import TRUST_VARIABLE
from raysfda.storage import StoragePath


def create_state(**args):
    return timm.create_model("test_resnet", **{"num_classes": 3} | args).state_dict()


def replace_head(state, *layers):
    body = {key: tensor for key, tensor in state.items() if not key.startswith("fc.")}
    return body | add_prefix(nn.Sequential(*layers).state_dict(), "fc.")


def create_archive(entry_name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(entry_name, "")
    return buffer.getvalue()


def serialize_legacy(state):
    buffer = io.BytesIO()
    torch.save(state, buffer, _use_new_zipfile_serialization=False)
    return buffer.getvalue()


def create_softmax_network():
    return nn.Sequential(*create_custom_network(), nn.Softmax(1))


@pytest.fixture
def import_checkpoint(tmp_path):
    def import_content(content, **options):
        (tmp_path / "weights.pt").write_bytes(content if isinstance(content, bytes) else serialize_with_torch(content))
        options = FILE_OPTIONS | {"backbone": "test_resnet"} | options
        return api.import_model(tmp_path / "weights.pt", out=tmp_path / "model", **options)

    return import_content


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda state: {key: state[key] for key in state if key != "bn1.bias"}, "Missing keys: 'bn1.bias'"),
        (lambda state: state | {"extra.weight": torch.ones(1)}, "Unexpected keys: 'extra.weight'"),
        (lambda state: state | {"bn1.bias": torch.ones(1)}, "Shape mismatches: 'bn1.bias'"),
        (lambda state: state | {"fc.bias": torch.full([3], torch.nan)}, "NaN"),
        (lambda state: create_state(num_classes=9), "9 outputs"),
        (lambda state: create_state(in_chans=4), "4 input channels"),
        (lambda state: add_prefix(state, "net.") | {"temperature": torch.ones(1)}, "'temperature'.*--ignore-keys"),
        (lambda state: {"model": state, "ema": create_state()}, "'model', 'ema'.*--weights-key"),
        (
            lambda state: replace_head(state, nn.Linear(96, 8), nn.GELU(), nn.Linear(8, 3)),
            "do not record the activations.*--head linear,relu,dropout,linear",
        ),
        (lambda state: [1, 2], "no state dict"),
        (lambda state: nn.Linear(1, 1), "pickled torch.nn.modules.linear.Linear.*--trust-code"),
        (serialize_legacy, "before 1.6.*--trust-code"),
        (lambda state: create_archive("model/archive_format"), "torch.export.*--trust-code"),
        (lambda state: create_archive("model/constants.pkl"), "TorchScript"),
        (lambda state: serialize_with_torch(state)[:5000], "truncated"),
        (lambda state: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda state: b"<html>", "neither"),
    ],
)
def test_refusal_names_its_cause(modify, message, import_checkpoint, tmp_path):
    with pytest.raises(InputError, match=message):
        import_checkpoint(modify(create_state()))
    assert not (tmp_path / "model").exists()


def test_options_select_weights_and_export_retains_other_entries(import_checkpoint, tmp_path, caplog):
    teacher = create_state()
    state = add_prefix(create_state(), "student.") | add_prefix(teacher, "teacher._orig_mod.") | {"step": torch.ones(1)}
    checkpoint = {"model": state, "epoch": 3, "optimizer": {"state": {}}, "ratio": Fraction(1, 2)}
    with caplog.at_level(logging.INFO, "raysfda"):
        model = import_checkpoint(checkpoint, weights_key="model/teacher", ignore_keys="step", trust_code=True)
    assert "'model/teacher._orig_mod' is imported" in caplog.text
    assert "'ratio' holds pickled objects" in caplog.text
    exported = torch.load(api.export(model, tmp_path / "exported.pt", format="original"))
    assert list(exported) == ["model", "epoch"]
    assert list(exported["model"]) == list(state)
    assert torch.equal(exported["model"]["student.fc.weight"], teacher["fc.weight"])


def test_export_retains_dtype_and_container(import_checkpoint, tmp_path):
    state = {key: tensor.half() if tensor.is_floating_point() else tensor for key, tensor in create_state().items()}
    model = import_checkpoint(state)
    torch.testing.assert_close(torch.load(api.export(model, tmp_path / "out.pt", format="original")), state)
    with pytest.raises(InputError, match=r"must end in \.pt"):
        api.export(model, tmp_path / "out.safetensors", format="original")


def test_pickled_network_is_compared_with_its_reconstruction(import_checkpoint):
    network = timm.create_model("test_resnet")
    network.fc = nn.Sequential(nn.Linear(96, 8), nn.Tanh(), nn.Linear(8, 3))
    with pytest.raises(InputError, match="computes other logits"):
        import_checkpoint(network, head="linear,relu,linear", trust_code=True)


def test_empty_class_list_does_not_select_stored_classes(import_checkpoint):
    with pytest.raises(InputError, match="--classes names 0 classes"):
        import_checkpoint({"model": create_state(), "classes": ["a", "b", "c"]}, classes=[])


def test_function_must_return_logits(import_checkpoint):
    with pytest.raises(InputError, match="no softmax"):
        import_checkpoint(create_softmax_network().state_dict(), backbone=f"{__name__}:create_softmax_network")


def test_function_of_model_from_another_machine_needs_consent(import_checkpoint, tmp_path, monkeypatch):
    function = "external_models:create_custom_network"
    model = import_checkpoint(create_custom_network().state_dict(), backbone=function)
    monkeypatch.setenv("RAYSFDA_CACHE", str(tmp_path / "other-machine"))
    with pytest.raises(InputError, match=f"{TRUST_VARIABLE}={function}"):
        api.load_model(model)
    monkeypatch.setenv(TRUST_VARIABLE, function)
    assert api.load_model(model).spec.backbone == f"function:{function}"


def test_checkpoint_cannot_name_a_function(import_checkpoint):
    checkpoint = {"arch": "external_models:create_custom_network", "model": create_custom_network().state_dict()}
    with pytest.raises(InputError, match="does not name its architecture"):
        import_checkpoint(checkpoint, backbone=None)


@pytest.mark.parametrize(
    ("template", "message"), [(None, "no original format"), (Template(True, {}, {"../file": b""}), "leaves the output")]
)
def test_original_export_needs_valid_template(template, message, tmp_path):
    model = create_untrained_classifier("test_resnet")
    if template:
        attach_template(model, template)
    save_model(model, StoragePath.parse(tmp_path / "model"))
    with pytest.raises(InputError, match=message):
        api.export(tmp_path / "model", tmp_path / "out", format="original")
