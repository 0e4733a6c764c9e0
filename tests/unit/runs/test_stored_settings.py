"""A rerun takes the stored value of each key that the user did not set."""

import pytest

from raysfda.config import recipe as recipe_module
from raysfda.config.added_keys import VALUES_BEFORE_ADDITION
from raysfda.config.recipe import load_recipe
from raysfda.runs.fingerprint import (
    compute_settings_fingerprint,
    describe_changes,
    get_method_settings,
    restore_stored_settings,
)
from raysfda.runs.manifest import RunManifest

METHOD_SEARCH = {"search.method": {"choice": ["conmix", "guided"]}}


def make_manifest(name="conmix", overrides=None, presets=(), search=True):
    recipe = load_recipe(name, overrides, presets, search)
    identity = compute_settings_fingerprint(recipe)
    manifest = RunManifest(id="0", identity=identity, method_settings=get_method_settings(recipe), presets=presets)
    return RunManifest.model_validate_json(manifest.model_dump_json())


def restore_recipe(manifest, name="conmix", overrides=None, presets=(), search=True):
    recipe = restore_stored_settings(load_recipe(name, overrides, presets, search), manifest, presets)
    return recipe, describe_changes(manifest.identity, compute_settings_fingerprint(recipe))


def test_unset_values_and_distributions_are_restored():
    overrides = {"adapt.epochs": 2, "adapt.alpha": 1, "search.adapt.batch_size": {"choice": [8, 16]}}
    recipe, changes = restore_recipe(make_manifest(overrides=overrides | {"trials": 3}), overrides={"trials": 5})
    assert changes == []
    assert (recipe.make_config().adapt.epochs, recipe.make_config().trials) == (2, 5)
    assert recipe.distributions == load_recipe("conmix", overrides).distributions
    assert list(recipe.distributions) == list(load_recipe("conmix", overrides).distributions)


@pytest.mark.parametrize(
    ("rerun", "expected_key"),
    [
        ({"overrides": {"adapt.epochs": 4}}, "adapt.epochs"),
        ({"overrides": {"adapt.lambda1": 4.0}}, "search.adapt.lambda1"),
        ({"overrides": {"search.adapt.lr": {"log": [0.1, 0.2]}}}, "search.adapt.lr"),
        ({"presets": ["no-label-smoothing"]}, "source.label_smoothing"),
        ({"name": "shot"}, "method"),
        ({"search": False}, "search.adapt.lr"),
    ],
)
def test_change_by_user_is_reported(rerun, expected_key):
    _, changes = restore_recipe(make_manifest(), **rerun)
    assert expected_key in [change.split()[0] for change in changes]


def test_search_does_not_continue_run_without_search():
    assert restore_recipe(make_manifest(search=False))[1]


def test_change_in_user_recipe_file_is_reported(tmp_path):
    path = tmp_path / "custom.yaml"
    path.write_text("extends: conmix\nadapt: {epochs: 2}")
    manifest = make_manifest(str(path))
    path.write_text("extends: conmix\nadapt: {epochs: 3}")
    assert restore_recipe(manifest, str(path))[1] == ["adapt.epochs was 2 and is now 3"]


def test_changed_preset_does_not_reject_run_that_used_it(monkeypatch):
    manifest = make_manifest(presets=["quick"])
    monkeypatch.setattr(recipe_module, "read_presets", lambda: {"quick": {"adapt.epochs": 9, "adapt.alpha": 1}})
    recipe, changes = restore_recipe(manifest, presets=["quick"])
    assert (recipe.make_config().adapt.epochs, changes) == (3, [])
    assert "adapt.alpha" in recipe.distributions


def test_added_key_takes_value_from_before_its_addition(monkeypatch):
    manifest = make_manifest()
    del manifest.identity["adapt.batch_size"]
    del manifest.identity["adapt.weight_decay"]
    monkeypatch.setitem(VALUES_BEFORE_ADDITION, "adapt.batch_size", 7)
    recipe, changes = restore_recipe(manifest)
    assert (recipe.make_config().adapt.batch_size, changes) == (7, [])
    assert restore_recipe(manifest, overrides={"adapt.batch_size": 8})[1] == ["adapt.batch_size was 7 and is now 8"]


@pytest.mark.parametrize("has_method_settings", [True, False])
def test_each_searched_method_keeps_its_own_defaults(has_method_settings):
    manifest = make_manifest(overrides=METHOD_SEARCH)
    manifest.method_settings = manifest.method_settings if has_method_settings else {}
    recipe, changes = restore_recipe(manifest, overrides=METHOD_SEARCH)
    assert changes == []
    assert [recipe.make_config({"method": name}).adapt.batch_size for name in ("conmix", "guided")] == [64, 32]
