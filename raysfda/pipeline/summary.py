"""Evaluation of the delivered models, for result.json."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from raysfda.evaluation.accuracy import compute_accuracy, compute_class_mean_accuracy
from raysfda.execution.runner import Runner
from raysfda.models.directory import get_preprocessing, read_manifest
from raysfda.models.predictions import CLASSES_ARRAY, PROBS_ARRAY, read_arrays, write_arrays
from raysfda.naming import compute_digest
from raysfda.pipeline.domain import Domain
from raysfda.pipeline.plan import Plan
from raysfda.pipeline.student import Student
from raysfda.pipeline.teacher import Teacher
from raysfda.runs.directory import SOURCE_MODEL
from raysfda.runs.result import Accuracies, TargetResult
from raysfda.search.rules import ACCURACY_METRIC
from raysfda.search.trial import Trial
from raysfda.selection.guard import is_class_imbalanced
from raysfda.storage import StoragePath
from raysfda.training.passes import predict_fp32_labels

_IMBALANCE_NOTE = "Its classes appear imbalanced, so the guard required a larger gain."


@dataclass(frozen=True)
class _EvaluatedModel:
    directory: StoragePath
    top_k: dict[str, np.ndarray] | None = None  # Predictions from training. Only their near ties are recomputed.


def _predict_labels(plan: Plan, runner: Runner, domain: Domain, model: _EvaluatedModel) -> np.ndarray:
    """Return the labels that `predict` gives. Those of training's bf16 passes can differ."""
    spec, sha256 = read_manifest(model.directory)
    store_key = domain.ensure_store(get_preprocessing(spec))
    path = plan.run_directory.work_directory / "labels" / f"{compute_digest(sha256, store_key)}.npz"
    if not path.is_file():
        labels = runner.call_function(predict_fp32_labels, [store_key], model.directory, store_key, model.top_k)
        write_arrays(path, {"labels": labels})
    return read_arrays(path)["labels"]


def _evaluate_models(plan: Plan, runner: Runner, domain: Domain, models: dict[str, _EvaluatedModel]) -> Accuracies:
    if not domain.has_labels:
        return Accuracies()
    predictions = {role: _predict_labels(plan, runner, domain, model) for role, model in models.items()}
    return Accuracies(
        accuracy={role: compute_accuracy(labels, domain.labels) for role, labels in predictions.items()},
        class_mean_accuracy={
            role: compute_class_mean_accuracy(labels, domain.labels) for role, labels in predictions.items()
        },
    )


def summarize_target(plan: Plan, runner: Runner, teacher: Teacher, student: Student | None) -> TargetResult:
    target = teacher.target

    def make_evaluated_model(directory: StoragePath, predictions: dict[str, np.ndarray]) -> _EvaluatedModel:
        return _EvaluatedModel(
            directory, {name: predictions[target.accuracy_prefix + name] for name in (CLASSES_ARRAY, PROBS_ARRAY)}
        )

    source_model = plan.run_directory.get_model_directory(SOURCE_MODEL)
    models = {
        "source": make_evaluated_model(source_model, teacher.baseline.read_best_predictions()),
        "teacher": make_evaluated_model(teacher.model_directory, teacher.trial.read_best_predictions()),
    }
    if student:
        models["student"] = make_evaluated_model(student.model_directory, student.predictions[target.name])
    accuracies = _evaluate_models(plan, runner, target.accuracy_domain, models)
    best_candidate = teacher.trial.best_candidate
    if accuracy := accuracies.get("accuracy"):
        other_accuracies = [
            candidate.metrics[ACCURACY_METRIC]
            for trial in teacher.study.baselines + teacher.study.trials
            for candidate in trial.candidates
            if trial is not teacher.baseline and candidate is not best_candidate
        ]
        accuracy["oracle"] = max(accuracy["source"], accuracy["teacher"], *other_accuracies)
    if teacher.trial.is_baseline:
        note = _explain_baseline_selection(teacher.study.trials)
    else:
        note = _IMBALANCE_NOTE if is_class_imbalanced(teacher.baseline.best_candidate.metrics) else ""
    return TargetResult(
        teacher=plan.run_directory.get_relative_path(teacher.model_directory),
        params=teacher.trial.params,
        score=best_candidate.score,
        trials=teacher.study.count_trials_by_state(),
        trial=None if teacher.trial.is_baseline else teacher.trial.number,
        epoch=best_candidate.epoch,
        note=note,
        **accuracies,
    )


def evaluate_unseen_domains(
    plan: Plan, runner: Runner, teachers: list[Teacher], student: Student | None
) -> dict[str, Accuracies]:
    models = {"source": _EvaluatedModel(plan.run_directory.get_model_directory(SOURCE_MODEL))}
    if student:
        models["student"] = _EvaluatedModel(student.model_directory)
    else:
        models["teacher"] = _EvaluatedModel(teachers[0].model_directory)
    return {domain.name: _evaluate_models(plan, runner, domain, models) for domain in plan.data.unseen}


def _explain_baseline_selection(trials: list[Trial]) -> str:
    rejections = Counter(trial.best_candidate.rejection for trial in trials if trial.is_selectable)
    descriptions = "; ".join(reason.description for reason, _ in rejections.most_common() if reason)
    if not rejections:
        explanation = "every trial diverged or failed"
    elif None in rejections:
        explanation = "no trial scored higher" + (descriptions and f", and some were rejected ({descriptions})")
    else:
        explanation = f"the guard rejected every trial ({descriptions})"
    return f"The teacher is the unadapted source model: {explanation}."
