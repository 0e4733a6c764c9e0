"""The student stage: one model for all targets, trained on the teachers' labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from raysfda.config.recipe import KeyGroup, Params
from raysfda.data.pixels import Preprocessing
from raysfda.errors import InputError, RunError
from raysfda.methods.distill import Distill
from raysfda.models.backbones import create_classifier, get_frozen_parts
from raysfda.models.classifier import TORCHVISION_PREFIX, Classifier
from raysfda.models.directory import get_preprocessing, has_model, read_manifest, save_model
from raysfda.models.predictions import CLASSES_ARRAY, PROBS_ARRAY
from raysfda.naming import compute_digest, slugify
from raysfda.pipeline.plan import Plan
from raysfda.pipeline.roles import Target
from raysfda.pipeline.run_logger import RunLogger
from raysfda.pipeline.source import FIT_METRIC
from raysfda.pipeline.teacher import SCORE_METRIC, Teacher, compute_label_metrics, make_scoring
from raysfda.runs.directory import STUDENT_MODEL
from raysfda.search.rules import SelectionRule
from raysfda.search.study import Study, StudyConfig
from raysfda.search.trial import Candidate, Trial, load_trials
from raysfda.selection.student_guard import MAX_GUIDE_AGREEMENT_DROP, describe_student_shortfall
from raysfda.storage import StoragePath
from raysfda.training.checkpoints import CheckpointManager, EpochResult
from raysfda.training.job import Job, write_labels

_STUDY_PREFIX = "student-"
_LABELS_FILE = "labels.npz"


@dataclass(frozen=True)
class Student:
    study: Study
    trial: Trial
    model_directory: StoragePath
    predictions: dict[str, dict[str, np.ndarray]]  # By target name, in the form of a teacher's.
    rejection: str  # Why the teachers should be used instead, if they should.


def _get_initial_model_directory(plan: Plan) -> StoragePath:
    return plan.run_directory.work_directory / STUDENT_MODEL


def _sort_targets(plan: Plan) -> list[Target]:
    """The order of the pooled images must not depend on the order of the options."""
    return sorted(plan.data.targets, key=lambda target: target.name)


def create_initial_student(plan: Plan, preprocessing: Preprocessing) -> Classifier | None:
    """Return the initial student, which may need a download, or None if it is stored or not needed."""
    if len(plan.data.targets) < 2 or has_model(_get_initial_model_directory(plan)):
        return None
    config = plan.config
    source_model = plan.source_model
    if plan.is_student_source_copy:
        return source_model
    backbone = config.distill.backbone or (source_model.spec if source_model else config.model).backbone
    if backbone.startswith(TORCHVISION_PREFIX):
        raise InputError(f"distill.backbone must be a timm backbone, got {backbone}.")
    settings = config.model.model_copy(update={"backbone": backbone})
    model = create_classifier(settings, plan.data.classes, preprocessing, config.seed)
    get_frozen_parts(model, settings.frozen_stages)
    return model


def prepare_student_directory(plan: Plan, teachers: Sequence[Teacher], initial_model: Classifier | None) -> StoragePath:
    """Write the inputs of the study for these teachers, and delete the weights of studies for earlier ones."""
    if initial_model:
        save_model(initial_model, _get_initial_model_directory(plan))
    trials = {teacher.target.name: teacher.trial for teacher in teachers}
    digest = compute_digest({name: [trial.number, trial.best_candidate.epoch] for name, trial in trials.items()})
    studies_directory = plan.run_directory.studies_directory
    directory = studies_directory / f"{_STUDY_PREFIX}{digest[:8]}"
    for name in studies_directory.list_names():
        if name.startswith(_STUDY_PREFIX) and name != directory.name:
            for trial in load_trials(studies_directory / name):
                trial.checkpoints.delete_stale_checkpoints()
    labels = [trials[target.name].read_best_predictions()[CLASSES_ARRAY][:, 0] for target in _sort_targets(plan)]
    write_labels(directory / _LABELS_FILE, np.concatenate(labels))
    return directory


def _make_job(plan: Plan, directory: StoragePath, params: Params, checkpoints: CheckpointManager) -> Job:
    config = plan.recipe.make_config(params)
    initial_model = _get_initial_model_directory(plan)
    preprocessing = get_preprocessing(read_manifest(initial_model)[0])
    targets = _sort_targets(plan)
    return Job(
        checkpoints=checkpoints,
        method=Distill,
        config=config.distill,
        initial_model=initial_model,
        train_stores=tuple(target.train.ensure_store(preprocessing) for target in targets),
        model_settings=plan.config.model,
        seed=config.seed,
        precision=config.precision,
        labels_path=directory / _LABELS_FILE,
        eval_stores={
            f"{slugify(target.name)}/{role}": domain.ensure_store(preprocessing)
            for target in targets
            for role, domain in target.eval_domains.items()
        },
    )


def _split_by_target(plan: Plan, pooled: dict[str, np.ndarray]) -> dict[str, dict[str, np.ndarray]]:
    predictions = {}
    start = 0
    for target in _sort_targets(plan):
        stop = start + len(target.train.labels)
        prefix = f"{slugify(target.name)}/"
        on_train = {name: pooled[name][start:stop] for name in (CLASSES_ARRAY, PROBS_ARRAY)}
        on_eval = {name.removeprefix(prefix): array for name, array in pooled.items() if name.startswith(prefix)}
        predictions[target.name] = on_train | on_eval
        start = stop
    return predictions


def _score_epoch(plan: Plan, trial: Trial, result: EpochResult) -> Candidate:
    predictions = _split_by_target(plan, trial.checkpoints.read_predictions(result.epoch))
    target_metrics = [compute_label_metrics(target, predictions[target.name]) for target in _sort_targets(plan)]
    metrics = dict(result.metrics)
    for name in sorted(set().union(*target_metrics)):
        metrics[name] = float(np.mean([values[name] for values in target_metrics if name in values]))
    score = metrics[plan.rule.label_metric or FIT_METRIC]
    metrics[SCORE_METRIC] = score
    return Candidate(epoch=result.epoch, score=score, rejection=None, metrics=metrics, time=result.timestamp)


def load_student_study(plan: Plan, directory: StoragePath, run_logger: RunLogger) -> Study:
    return Study.load(
        StudyConfig(
            directory=directory,
            recipe=plan.recipe,
            key_group=KeyGroup.DISTILL,
            trial_count=min(plan.config.trials, plan.config.distill.trials),
            rule=SelectionRule(FIT_METRIC),
            make_job=partial(_make_job, plan, directory),
            score_epoch=partial(_score_epoch, plan),
            on_trial_update=run_logger.make_trial_callback(STUDENT_MODEL, stage="distill"),
        )
    )


def save_student(plan: Plan, teachers: Sequence[Teacher], study: Study) -> Student:
    """Write the model of the study's best trial, and compare it with each teacher."""
    trial = study.get_best_trial()
    if trial is None:
        reason = study.trials[0].reason
        raise RunError(f"The teachers are registered, but every trial of the student failed. The first: {reason}")
    directory = plan.run_directory.get_model_directory(STUDENT_MODEL)
    save_model(trial.checkpoints.load_model(_get_initial_model_directory(plan), trial.best_candidate.epoch), directory)
    predictions = _split_by_target(plan, trial.read_best_predictions())
    shortfalls = [
        f"on {teacher.target.name}, {shortfall}"
        for teacher in teachers
        if (shortfall := _describe_shortfall(plan, teacher, predictions[teacher.target.name]))
    ]
    teacher_paths = ", ".join(plan.run_directory.get_relative_path(teacher.model_directory) for teacher in teachers)
    rejection = (
        f"The student is rejected and is not registered as best: {'; '.join(shortfalls)}. "
        f"Use each target's teacher ({teacher_paths}), or raise distill.epochs in a new run."
    )
    return Student(study, trial, directory, predictions, rejection if shortfalls else "")


def _describe_shortfall(plan: Plan, teacher: Teacher, predictions: dict[str, np.ndarray]) -> str | None:
    if metric := plan.rule.label_metric:
        drop = teacher.trial.best_candidate.score - compute_label_metrics(teacher.target, predictions)[metric]
        is_short = drop > 100 * MAX_GUIDE_AGREEMENT_DROP
        return f"its {metric} is {drop:.0f} points below the teacher's" if is_short else None
    guide_labels = None
    if plan.needs_guide:
        guide_labels = make_scoring(plan, teacher.target).read_reference(torch.device("cpu")).guide_labels.numpy()
    teacher_labels = teacher.trial.read_best_predictions()[CLASSES_ARRAY][:, 0]
    return describe_student_shortfall(predictions[CLASSES_ARRAY][:, 0], teacher_labels, guide_labels)
