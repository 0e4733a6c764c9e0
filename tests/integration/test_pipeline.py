"""Complete runs in this process, with real MLflow."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
from run_checks import assert_run_complete, read_mlflow_runs, read_weights_hash
from tiny import CLASSES, TINY, make_domain

from raysfda import api
from raysfda.config.recipe_files import list_built_in_recipes
from raysfda.errors import InputError


def evaluate_accuracy(result, model, domain):
    return api.evaluate(result.path(model), f"domain={domain}")["domain"]["accuracy"]


def test_result_json_matches_evaluation(finished_run, domains):
    content = json.loads(Path(finished_run.out, "result.json").read_text())
    assert (content["format"], content["source_model"], content["student"]) == (1, "models/source", "models/student")
    assert set(content["seconds"]) == {"data", "source", "adapt", "distill", "total"}
    dusk = content["targets"]["dusk"]
    assert dusk["teacher"] == "models/teacher-dusk"
    for role, model in (("source", "models/source"), ("teacher", dusk["teacher"]), ("student", "models/student")):
        evaluation = api.evaluate(finished_run.path(model), [domains["dusk"], domains["snow"]])
        assert dusk["accuracy"][role] == evaluation["dusk"]["accuracy"]
        assert dusk["class_mean_accuracy"][role] == evaluation["dusk"]["class_mean_accuracy"]
        assert role == "teacher" or content["unseen"]["snow"]["accuracy"][role] == evaluation["snow"]["accuracy"]
    epochs = finished_run.trials().query("target == 'dusk'")
    assert dusk["accuracy"]["oracle"] == epochs.accuracy.max()
    assert dusk["score"] == epochs.query("barred == ''").score.max()
    assert "raysfda report" in str(finished_run)
    assert "mlflow ui" in str(finished_run)


def test_mlflow_record(finished_run):
    assert_run_complete(finished_run, trial_count=5)
    _, parent, children = read_mlflow_runs(finished_run)
    runs = {run.info.run_name.partition(": ")[2]: run for run in children}
    assert {run.data.tags["mlflow.parentRunId"] for run in children} == {parent.info.run_id}
    assert {"source", "dusk unadapted", "student trial 1"} <= runs.keys()
    assert runs["dusk trial 0"].data.params["adapt.lambda1"] == "4.0"
    assert {"loss/consistency", "scores/entropy", "pseudo_label_accuracy"} <= runs["dusk trial 0"].data.metrics.keys()
    assert all(run.data.tags["device"].endswith("fp32") for run in children)
    pruned_runs = [run for run in children if run.data.tags["state"] == "pruned" and run.data.tags["stage"] == "adapt"]
    assert len(pruned_runs) == sum(target.trials["pruned"] for target in finished_run.targets.values()) > 0
    assert {run.info.status for run in pruned_runs} == {"KILLED"}
    assert sum("winner" in run.data.tags for run in children) == 3


def test_every_candidate_retains_predictions_and_only_best_retains_weights(finished_run):
    study_directory = Path(finished_run.out, "studies", "target-dusk")
    assert len(list(study_directory.glob("*/epoch-*.npz"))) == len(finished_run.trials().query("target == 'dusk'"))
    assert len(list(study_directory.glob("*/*.pt"))) == (finished_run.targets["dusk"].trial is not None)


@pytest.mark.parametrize("recipe", ["conmix", "guided"])
def test_target_labels_affect_neither_weights_nor_selection(recipe, domains, run_options, tmp_path):
    paths = sorted(domains["dusk"].glob("*/*"))
    true_labels = [path.parent.name for path in paths]
    labelings = {"true": true_labels, "shuffled": random.Random(0).sample(true_labels, 48), "none": ["."] * 48}
    outcomes = []
    accuracies = set()
    for kind, labels in labelings.items():
        for index, (path, label) in enumerate(zip(paths, labels, strict=True)):
            (tmp_path / kind / label).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, tmp_path / kind / label / f"{index}.png")
        options = {"target": [f"a={tmp_path / kind}", domains["fog"]], "out": tmp_path / f"{kind}-out"}
        result = api.tune(recipe, **run_options | options, trials=2, select_by="guide_blend")
        target = result.targets["a"]
        hashes = [read_weights_hash(result.path(model)) for model in (target.teacher, result.student)]
        outcomes.append((hashes, target.trial, target.epoch, result.student_rejection, result.trials().score.tolist()))
        accuracies.add(target.accuracy.get("teacher"))
    assert outcomes[0] == outcomes[1] == outcomes[2]
    assert len(accuracies) == 3


@pytest.mark.parametrize("recipe", list_built_in_recipes())
def test_recipe_adapts_after_source_images_are_deleted(recipe, run_options, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSFDA_CACHE", str(tmp_path / "owner" / "cache"))
    sources = [make_domain(tmp_path / "owner" / str(seed), seed, per_class=6) for seed in (0, 5)]
    model = api.train_source(recipe, source=sources, out=tmp_path / "model", set=TINY | {"source.epochs": 2})
    shutil.rmtree(tmp_path / "owner")
    assert sorted(path.name for path in Path(model).iterdir()) == ["manifest.json", "weights.safetensors"]
    result = api.run(recipe, **run_options | {"source_model": model})
    assert result.student is None
    assert result.targets["dusk"].trials == {"finished": 1, "pruned": 0, "failed": 0}
    assert result.trials()["scores/entropy"].nunique() == 4
    assert api.load_model(result.path(result.targets["dusk"].teacher)).spec.subsidiary is None


def test_diverged_trial_fails_alone_and_is_not_selected(run_options):
    run_options["set"]["search.adapt.lr"] = {"choice": [0.003, 1e20]}
    result = api.tune("conmix", **run_options, trials=5)
    target = result.targets["dusk"]
    assert 0 < target.trials["failed"] < 5
    assert target.params.get("adapt.lr") != 1e20
    reasons = [run.data.tags["reason"] for run in read_mlflow_runs(result)[2] if run.info.status == "FAILED"]
    assert len(reasons) == target.trials["failed"]
    assert all("diverged" in reason for reason in reasons)


def test_teacher_is_source_model_if_every_trial_diverges(run_options, source_model):
    run_options["set"]["adapt.lr"] = 1e20
    result = api.run("conmix", **run_options)
    assert "unadapted source model: every trial diverged" in str(result)
    assert result.targets["dusk"].trial is None
    assert read_weights_hash(result.path("models/teacher-dusk")) == read_weights_hash(source_model)


def test_teacher_is_source_model_on_imbalanced_target(run_options, domains, tmp_path, source_model):
    shutil.copytree(domains["studio"], tmp_path / "partial", ignore=shutil.ignore_patterns("bike"))
    result = api.tune("conmix", **run_options | {"target": tmp_path / "partial"}, trials=2, select_by="guide_blend")
    assert "imbalanced" in result.targets["partial"].note
    assert read_weights_hash(result.path("models/teacher-partial")) == read_weights_hash(source_model)


@pytest.mark.parametrize(("student_lr", "is_rejected"), [(1e-9, True), (0.05, False)])
def test_student_is_registered_as_best_only_if_it_matches_its_teachers(student_lr, is_rejected, run_options, tmp_path):
    run_options["target"] = [make_domain(tmp_path / name, seed=0) for name in ("first", "second")]
    run_options["set"] |= {"distill.lr": student_lr, "distill.epochs": 12, "distill.batch_size": 16}
    result = api.run("conmix", **run_options)
    accuracy = result.targets["first"].accuracy
    assert (accuracy["teacher"] - accuracy["student"] > 10) == is_rejected
    assert ("Use each target's teacher (models/teacher-first, models/teacher-second)" in str(result)) == is_rejected
    assert_run_complete(result, trial_count=1)


def test_oracle_selects_best_accuracy_and_is_marked(run_options):
    result = api.tune("conmix", **run_options, trials=2, select_by="oracle")
    assert result.targets["dusk"].accuracy["teacher"] == result.trials().accuracy.max()
    assert result.uses_target_labels
    assert "WITH target labels" in str(result)
    assert "(oracle)" in read_mlflow_runs(result)[1].info.run_name


def test_validation_selects_and_test_list_is_evaluated(run_options, domains):
    run_options |= {"target": [domains["dusk"], domains["fog"]], "test": f"dusk={domains['snow']}"}
    result = api.run("conmix", **run_options, validation=[f"dusk={domains['studio']}", f"fog={domains['snow']}"])
    target = result.targets["dusk"]
    assert result.select_by == "validation"
    assert target.score == evaluate_accuracy(result, target.teacher, domains["studio"])
    assert target.accuracy["teacher"] == evaluate_accuracy(result, target.teacher, domains["snow"])
    assert target.accuracy["student"] == evaluate_accuracy(result, result.student, domains["snow"])


def test_images_with_two_roles_are_excluded_and_counted(run_options, domains, tmp_path):
    for name, other_name in (("test", "studio"), ("unseen", "dusk")):
        shutil.copytree(domains["snow"], tmp_path / name)
        for index in range(5):
            shutil.copy(domains[other_name] / "bike" / f"{index}.png", tmp_path / name / "=cat" / f"copy-{index}.png")
    roles = {"validation": domains["studio"], "test": tmp_path / "test", "unseen": tmp_path / "unseen"}
    result = api.run("conmix", **run_options, **roles)
    assert result.excluded_images == {"--test test": 5, "--unseen unseen": 5}
    expected = evaluate_accuracy(result, "models/teacher-dusk", domains["snow"])
    assert result.targets["dusk"].accuracy["teacher"] == result.unseen["unseen"]["accuracy"]["teacher"] == expected
    assert "--unseen unseen: 5 image(s)" in str(result)


def test_role_with_no_images_of_its_own_is_rejected(run_options, domains):
    with pytest.raises(InputError, match=r"--unseen 'copy' is also in .*--target"):
        api.run("conmix", **run_options, unseen=f"copy={domains['dusk']}")
    with pytest.raises(InputError, match="--test 'fog' is also in --validation"):
        api.run("conmix", **run_options, validation=domains["fog"], test=domains["fog"])


def test_ensemble_selects_highest_agreement_with_mean_prediction(run_options):
    result = api.tune("conmix", **run_options, trials=3, select_by="ensemble")
    study_directory = run_options["out"] / "studies" / "target-dusk"
    assert len(list(study_directory.glob("*/*.pt"))) == 3

    def load_top_k(row):
        name = "unadapted-source" if row.trial < 0 else f"trial-{row.trial:04d}"
        return np.load(study_directory / name / f"epoch-{row.epoch:03d}.npz")

    epochs = result.trials().query("barred == ''")
    total = np.zeros((48, 3))
    for top_k in map(load_top_k, epochs.itertuples()):
        total[np.arange(48)[:, None], top_k["classes"]] += top_k["probs"]
    best_epochs = epochs.sort_values(["score", "epoch"]).groupby("trial").tail(1).sort_values("trial")
    agreements = [(load_top_k(row)["classes"][:, 0] == total.argmax(1)).mean() for row in best_epochs.itertuples()]
    expected = best_epochs.iloc[np.argmax(agreements)]
    target = result.targets["dusk"]
    assert (-1 if target.trial is None else target.trial, target.epoch) == (expected.trial, expected.epoch)


def test_search_over_methods_and_source_models(run_options, domains, tmp_path):
    (tmp_path / "mixed.yaml").write_text("""
        search:
          method: {choice: [conmix, shot, sticker]}
          source.label_smoothing: {choice: [0.1, 0.0], when: {method: [conmix, shot]}}
          adapt.lambda1: {log: [1, 8]}
          adapt.lr:
            - {linear: [0.01, 0.02], when: {method: shot}}
            - {log: [0.001, 0.005]}
    """)
    run_options |= {"source_model": None, "source": domains["studio"], "select_by": "guide_agreement"}
    run_options["set"] |= {"source.epochs": 1, "adapt.epochs": 1}
    api.tune(tmp_path / "mixed.yaml", **run_options, trials=7)
    epochs = api.tune(tmp_path / "mixed.yaml", **run_options, trials=9).trials()
    trials = epochs.query("trial >= 0")
    assert (len(trials), trials.method.nunique(), len(list(run_options["out"].glob("models/source*")))) == (9, 3, 3)
    assert (trials["adapt.lambda1"].notna() == (trials.method == "conmix")).all()
    assert ((trials["adapt.lr"] >= 0.01) == (trials.method == "shot")).all()
    assert epochs["guard/evenness"].nunique() == 1  # It depends only on the reference, which all variants share.


@pytest.mark.parametrize("recipe", ["conmix", "guided", "nrc"])
def test_target_of_one_image_trains(recipe, run_options, domains):
    result = api.run(recipe, **run_options | {"target": domains["dusk"] / CLASSES[0] / "0.png"})
    assert result.targets["0"].trials["finished"] == 1


def test_time_budget_ends_search_after_first_trial(run_options):
    assert_run_complete(api.tune("conmix", **run_options, trials=1000, time_budget=0.001), trial_count=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "/no/such/directory"}, "does not exist"),
        ({"target": ()}, "--target"),
        ({"source_model": None}, "either --source"),
        ({"source_model": "/tmp"}, "not a model directory"),
        ({"select_by": "v_mesure"}, "Did you mean 'v_measure'"),
        ({"trials": 0}, "trials .*0"),
        ({"time_budget": "soon"}, "--time-budget"),
        ({"workers": 2}, "need Ray"),
        ({"tracking_uri": "./mlruns"}, "sqlite"),
        ({"tracking_uri": "databricks"}, "Databricks"),
        ({"set": {"model.image_size": 64}}, "source model has 32"),
        ({"set": {"method": "sticker"}}, "train-source sticker"),
        ({"set": {"method": "guided", "guide.model": "vit_tiny_patch16_224"}}, "guide.model=DIRECTORY"),
    ],
)
def test_invalid_input_is_rejected_before_training(run_options, options, message, tmp_path):
    (tmp_path / "minimal.yaml").write_text("method: conmix")
    with pytest.raises(InputError, match=message):
        api.tune(tmp_path / "minimal.yaml", **run_options | options | {"set": TINY | options.get("set", {})})
    assert not list(tmp_path.glob("out/*/"))


def test_guide_from_local_directory(run_options, tmp_path):
    timm.models.save_for_hf(timm.create_model("test_vit"), tmp_path, safe_serialization=True)
    run_options["set"] |= {"guide.model": str(tmp_path), "guide.image_size": 48}
    assert api.run("guided", **run_options).trials()["scores/guide_blend"].notna().all()
