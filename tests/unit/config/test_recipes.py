import pytest

from raysfda.config.options import parse_time_budget
from raysfda.config.recipe import KeyGroup, load_recipe
from raysfda.config.recipe_files import list_built_in_recipes, read_presets
from raysfda.config.schema import get_method_keys, make_config
from raysfda.errors import InputError


@pytest.fixture
def load_recipe_text(tmp_path):
    def write_and_load(text):
        (tmp_path / "custom.yaml").write_text(text, newline="")
        return load_recipe(str(tmp_path / "custom.yaml"))

    return write_and_load


@pytest.mark.parametrize("name", list_built_in_recipes())
def test_first_trial_has_method_defaults(name):
    recipe = load_recipe(name)
    assert recipe.make_config(recipe.get_default_params(KeyGroup.ADAPT)).adapt == make_config({"method": name}).adapt


@pytest.mark.parametrize("preset", read_presets())
def test_preset_fixes_its_keys(preset):
    keys = set(read_presets()[preset])
    method = next(name for name in list_built_in_recipes() if keys <= get_method_keys(name))
    assert load_recipe(method, preset_names=[preset]).fixed_keys == keys


def test_overridden_key_is_not_searched():
    recipe = load_recipe("conmix", {"adapt.lambda1": 2})
    assert "adapt.lambda1" not in recipe.distributions
    assert recipe.make_config().adapt.lambda1 == 2


@pytest.mark.parametrize(
    "text",
    [
        "method: shot\nadapt: {lr: 0.002}\nsearch: {adapt.lr: {log: [0.001, 0.1]}}",
        "\ufeffmethod: shot\r\nadapt.lr: 2e-3\r\nsearch:\r\n  adapt:\r\n    lr: {log: [1e-3, 1E-1]}\r\nmodel:\r\n",
        "extends: shot\nadapt: {lr: '0.002'}\nsearch: {adapt.lr: {log: [.001, .1]}, adapt.pseudo_label_weight: null}",
    ],
)
def test_equivalent_notations_give_one_recipe(load_recipe_text, text):
    recipe = load_recipe_text(text)
    params = recipe.get_default_params(KeyGroup.ADAPT)
    assert params["adapt.lr"] == 0.002
    assert "adapt.pseudo_label_weight" not in params
    assert recipe.distributions["adapt.lr"][0].log == (0.001, 0.1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("adapt: {lamda1: 1}", "Did you mean 'adapt.lambda1'"),
        ("adapt: {lr: -1}", "adapt.lr .*-1"),
        ("adapt: {lr: .nan}", "finite"),
        ("adapt: {lr: yes}", "adapt.lr .*True"),
        ("adapt:\n  lr: 0,01", "adapt.lr .*'0,01'"),
        ("adapt: {epochs: 2.5}", "adapt.epochs"),
        ("seed: 1\nseed: 2", "line 3.*twice"),
        ("adapt: {lr: 1}\nadapt.lr: 2", "twice"),
        ("adapt:\n\tlr: 1", "not valid YAML"),
        ("method: conmx", "Did you mean 'conmix'"),
        ("method: nowhere.at_all:Mine", "Cannot import"),
        ("search: {adapt.lr: {log: [0.1, 0.01]}}", "lower bound"),
        ("search: {adapt.lambda1: {log: [0, 1]}}", "above 0"),
        ("search: {adapt.lr: {lg: [1, 2]}}", "Did you mean 'log'"),
        ("search: {adapt.lr: [0.1, 0.2]}", "name its kind"),
        ("search: {adapt.lr: {choice: []}}", "at least 1"),
        ("search: {adapt.alpha: {linear: [0, 2]}}", "adapt.alpha .*2"),
        ("search: {adapt.epochs: {linear: [1, 5]}}", "takes integers"),
        ("search: {source.lr: {log: [0.01, 0.1]}}", "must be a `choice`"),
        ("search: {seed: {choice: [1, 2]}}", "cannot be searched"),
        ("search: {method: {choice: [conmix, shot]}, adapt.lr: {log: [1, 2], when: {method: nrc}}}", "not among"),
    ],
)
def test_invalid_recipe_raises_specific_error(load_recipe_text, text, message):
    with pytest.raises(InputError, match=message):
        load_recipe_text(f"extends: conmix\n{text}")


def test_default_is_clamped_to_its_distribution(load_recipe_text):
    recipe = load_recipe_text("method: shot\nsearch: {adapt.lr: {log: [0.1, 0.2]}}")
    assert recipe.get_default_params(KeyGroup.ADAPT) == {"adapt.lr": 0.1}


@pytest.mark.parametrize(("batch_size", "expected_lr"), [(16, 0.1), (32, 0.3)])
def test_first_distribution_whose_condition_holds_is_sampled(load_recipe_text, batch_size, expected_lr):
    recipe = load_recipe_text("""
        method: shot
        search:
          adapt.lr: [{log: [0.1, 0.2], when: {adapt.batch_size: 16}}, {log: [0.3, 0.4]}]
          adapt.batch_size: {choice: [16, 32]}
    """)

    def sample_value(key, optuna_name, distribution, params):
        return batch_size if key == "adapt.batch_size" else distribution.extreme_values[0]

    assert recipe.sample_params(KeyGroup.ADAPT, sample_value)["adapt.lr"] == expected_lr


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("2h", 7200), ("1h 30m", 5400), ("1.5m", 90), (5, 5)])
def test_time_budget_is_parsed(text, seconds):
    assert parse_time_budget(text) == seconds


@pytest.mark.parametrize("text", ["soon", "-1h", "0", "1h30"])
def test_invalid_time_budget_is_rejected(text):
    with pytest.raises(InputError, match="--time-budget must be a duration"):
        parse_time_budget(text)
