"""`--register`, `--pool`, and what MLflow records about a run's model and data."""

import shutil
from pathlib import Path

import pytest
import torch
from external_models import FORMS
from run_checks import read_mlflow_runs
from tiny import TINY

from raysfda import api

SETTINGS = {key: value for key, value in TINY.items() if not key.startswith("model.")} | {"adapt.epochs": 1}


def list_datasets(run):
    return sorted((use.dataset.name, use.tags[0].value) for use in run.inputs.dataset_inputs)


@pytest.fixture(scope="module")
def months(domains, tmp_path_factory):
    """January adapts a timm directory. February adapts the promoted version to two pooled directories."""
    root = tmp_path_factory.mktemp("months")
    torch.manual_seed(0)
    source = FORMS["timm_directory"](root).source
    options = {"register": "shop.v1", "experiment": "monthly", "set": SETTINGS}
    january = api.run("shot", source_model=source, target=domains["dusk"], out=root / "jan" / "month", **options)
    client, _, _ = read_mlflow_runs(january)
    for alias in ("champion", "best"):
        client.set_registered_model_alias("shop.v1", alias, "1")
    targets = [shutil.copytree(domains[name], root / name / "images") for name in ("fog", "snow")]
    options |= {"source_model": "models:/shop.v1@champion", "target": targets, "pool": "feb", "unseen": domains["dusk"]}
    options["out"] = root / "feb" / "month"
    return january, api.run("shot", **options), options


def test_register_adds_one_tagged_version_and_moves_no_alias(months):
    january, february, options = months
    assert "models:/shop.v1/1" in str(january)
    assert api.run("shot", **options).mlflow["registered"] == february.mlflow["registered"] == "models:/shop.v1/2"
    client, parent, _ = read_mlflow_runs(february)
    aliases = client.get_registered_model("shop.v1").aliases
    assert {alias: int(version) for alias, version in aliases.items()} == {"champion": 1, "best": 1}
    version = client.get_model_version("shop.v1", "2")
    (digest,) = (use.dataset.digest for use in parent.inputs.dataset_inputs if use.dataset.name == "feb")
    assert version.run_id == parent.info.run_id
    assert (
        version.tags.items()
        >= {"parent_model": "models:/shop.v1/1", "data_digest": digest, "run": february.out}.items()
    )


def test_registered_version_is_exported_and_imported(months, domains, tmp_path):
    _, february, _ = months
    expected = api.predict(february.path("models/teacher-feb"), domains["fog"])
    exported = api.export("models:/shop.v1/2", tmp_path / "exported", format="original")
    for model in (exported, api.import_model("models:/shop.v1/2", out=tmp_path / "copy")):
        assert api.predict(model, domains["fog"]).equals(expected)


def test_pool_is_one_target_with_all_images(months):
    import pandas as pd

    _, february, _ = months
    assert (list(february.targets), february.student) == (["feb"], None)
    assert pd.read_parquet(february.path("domains/feb.parquet")).path.nunique() == 96
    assert "96 images of feb" in Path(api.report(february.out)).read_text()


def test_record_has_real_model_datasets_and_distinct_names(months):
    january, february, _ = months
    _, parent, children = read_mlflow_runs(february)
    (trial,) = (run for run in children if run.info.run_name == f"{parent.info.run_name}: feb trial 0")
    assert read_mlflow_runs(january)[1].info.run_name == "month" != parent.info.run_name
    for run in (parent, *children):
        assert (run.data.params["model.backbone"], run.data.params["model.image_size"]) == ("test_resnet", "32")
        assert not any(key.startswith("source.") for key in run.data.params)
    assert (trial.data.params["method"], trial.data.params["adapt.epochs"]) == ("shot", "1")
    assert list_datasets(parent) == [("dusk", "unseen"), ("feb", "target")]
    assert list_datasets(trial) == [("feb", "target")]


def test_registered_transformers_model_is_imported(domains, tmp_path):
    from mlflow import MlflowClient

    source = FORMS["mlflow_transformers"](tmp_path).source
    client = MlflowClient()
    client.create_registered_model("external")
    client.create_model_version("external", source.as_uri())
    model = api.import_model("models:/external/1", out=tmp_path / "model")
    assert api.predict(model, domains["fog"]).equals(api.predict(source, domains["fog"]))


@pytest.mark.parametrize("name", ["", "a/b", "it's"])
def test_invalid_registered_name_is_refused_before_training(name, domains, tmp_path):
    with pytest.raises(api.InputError, match="--register takes a name"):
        api.run("shot", source=domains["fog"], target=domains["dusk"], out=tmp_path / "out", register=name)
