"""The teacher stage: one study for each target."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from raysfda.config.recipe import KeyGroup, Params
from raysfda.config.schema import Config
from raysfda.errors import RunError
from raysfda.evaluation.accuracy import compute_accuracy
from raysfda.execution.runner import Runner
from raysfda.models.directory import get_preprocessing, read_manifest, save_model
from raysfda.models.predictions import CLASSES_ARRAY
from raysfda.pipeline.guide import get_guide_path
from raysfda.pipeline.plan import Plan
from raysfda.pipeline.roles import VALIDATION_ROLE, Target
from raysfda.pipeline.run_logger import RunLogger
from raysfda.pipeline.source import compute_source_key
from raysfda.runs.directory import SOURCE_MODEL
from raysfda.search.rules import ACCURACY_METRIC, VALIDATION_ACCURACY_METRIC
from raysfda.search.study import Study, StudyConfig
from raysfda.search.trial import BASELINE_PREFIX, TRIAL_FILE, Candidate, Trial, TrialState
from raysfda.selection.guard import get_rejection_reason
from raysfda.storage import StoragePath
from raysfda.training.checkpoints import CheckpointManager, EpochResult
from raysfda.training.job import PSEUDO_LABELS_KEY, Job, evaluate_source_model
from raysfda.training.scoring import Scoring

PSEUDO_LABEL_ACCURACY_METRIC = "pseudo_label_accuracy"
SCORE_METRIC = "score"


@dataclass(frozen=True)
class Teacher:
    target: Target
    study: Study
    trial: Trial
    model_directory: StoragePath

    @property
    def baseline(self) -> Trial:
        """The default source model's trial."""
        return self.study.baselines[-1]


def get_source_model_directory(plan: Plan, config: Config) -> StoragePath:
    source_key = compute_source_key(config)
    is_default = plan.source_model or source_key == compute_source_key(plan.config)
    return plan.run_directory.get_model_directory(SOURCE_MODEL if is_default else f"{SOURCE_MODEL}-{source_key}")


def list_source_models(plan: Plan) -> dict[StoragePath, Config]:
    """Return each source model of the search, with a configuration that trains it. The default is first."""
    models: dict[StoragePath, Config] = {}
    for config in plan.source_configs:
        models.setdefault(get_source_model_directory(plan, config), config)
    return models


def compute_label_metrics(target: Target, predictions: dict[str, np.ndarray]) -> dict[str, float]:
    """Return accuracies for the user to read. Only a rule with a `label_metric` selects by one."""
    metrics = {}
    if target.accuracy_domain.has_labels:
        predicted = predictions[f"{target.accuracy_prefix}{CLASSES_ARRAY}"][:, 0]
        metrics[ACCURACY_METRIC] = compute_accuracy(predicted, target.accuracy_domain.labels)
    if target.validation:
        predicted = predictions[f"{VALIDATION_ROLE}/{CLASSES_ARRAY}"][:, 0]
        metrics[VALIDATION_ACCURACY_METRIC] = compute_accuracy(predicted, target.validation.labels)
    if target.train.has_labels and PSEUDO_LABELS_KEY in predictions:
        metrics[PSEUDO_LABEL_ACCURACY_METRIC] = compute_accuracy(predictions[PSEUDO_LABELS_KEY], target.train.labels)
    return metrics


def make_scoring(plan: Plan, target: Target, source_model_name: str = SOURCE_MODEL) -> Scoring:
    study_directory = plan.run_directory.get_study_directory(target.name)
    return Scoring(
        score_name=plan.rule.worker_score,
        baseline_directory=study_directory / f"{BASELINE_PREFIX}{source_model_name}",
        reference_directory=study_directory / f"{BASELINE_PREFIX}{SOURCE_MODEL}",
        guide_path=get_guide_path(plan, target),
    )


def _make_job(plan: Plan, target: Target, config: Config, checkpoints: CheckpointManager) -> Job:
    source_model = get_source_model_directory(plan, config)
    preprocessing = get_preprocessing(read_manifest(source_model)[0])
    return Job(
        checkpoints=checkpoints,
        method=config.method_class,
        config=config.adapt,
        initial_model=source_model,
        train_stores=(target.train.ensure_store(preprocessing),),
        model_settings=config.model,
        seed=config.seed,
        precision=config.precision,
        scoring=make_scoring(plan, target, source_model.name),
        eval_stores={role: domain.ensure_store(preprocessing) for role, domain in target.eval_domains.items()},
        assets=config.method_class.load_assets(config.adapt, config.seed),
    )


def _score_epoch(
    plan: Plan, target: Target, baseline_metrics: dict[str, float] | None, trial: Trial, result: EpochResult
) -> Candidate:
    """The guard compares the epoch with `baseline_metrics`, unless that is None."""
    metrics = result.metrics | compute_label_metrics(target, trial.checkpoints.read_predictions(result.epoch))
    rejection = None
    if plan.rule.label_metric:
        metrics[SCORE_METRIC] = metrics[plan.rule.label_metric]
    elif baseline_metrics is not None:
        rejection = get_rejection_reason(result.metrics, baseline_metrics)
    return Candidate(
        epoch=result.epoch, score=metrics[SCORE_METRIC], rejection=rejection, metrics=metrics, time=result.timestamp
    )


def evaluate_baselines(plan: Plan, target: Target, runner: Runner) -> None:
    """Store each source model as a finished trial of the target's study, unless that is done."""
    for index, (source_model, config) in enumerate(list_source_models(plan).items()):
        directory = make_scoring(plan, target, source_model.name).baseline_directory
        if (directory / TRIAL_FILE).is_file():
            continue
        trial = Trial(directory=directory, number=-1 - index, status=TrialState.FINISHED)
        if not trial.checkpoints.read_epoch_results():
            job = _make_job(plan, target, config, trial.checkpoints)
            runner.call_function(evaluate_source_model, job.required_stores, job)
        result = trial.checkpoints.read_epoch_results()[0]
        trial.device = result.device
        trial.candidates.append(_score_epoch(plan, target, None, trial, result))
        trial.save()


def load_teacher_study(plan: Plan, target: Target, run_logger: RunLogger) -> Study:
    """Call `evaluate_baselines` first."""

    def make_job(params: Params, checkpoints: CheckpointManager) -> Job:
        return _make_job(plan, target, plan.recipe.make_config(params), checkpoints)

    baseline = CheckpointManager(make_scoring(plan, target).reference_directory).read_epoch_results()[0]
    return Study.load(
        StudyConfig(
            directory=plan.run_directory.get_study_directory(target.name),
            recipe=plan.recipe,
            key_group=KeyGroup.ADAPT,
            trial_count=plan.config.trials,
            rule=plan.rule,
            make_job=make_job,
            score_epoch=partial(_score_epoch, plan, target, baseline.metrics),
            on_trial_update=run_logger.make_trial_callback(target.name, stage="adapt"),
        )
    )


def save_teacher(plan: Plan, target: Target, study: Study) -> Teacher:
    """Write the model of the study's best trial."""
    if all(trial.is_retryable for trial in study.trials):
        raise RunError(
            f"Every trial for {target.name} failed. The same command retries them. The first: {study.trials[0].reason}"
        )
    trial = study.get_best_trial()
    assert trial is not None  # A baseline is always selectable.
    if trial.is_baseline:
        source_model = plan.run_directory.get_model_directory(trial.directory.name.removeprefix(BASELINE_PREFIX))
    else:
        source_model = study.make_job(trial).initial_model
    directory = plan.run_directory.get_teacher_directory(target.name)
    save_model(trial.checkpoints.load_model(source_model, trial.best_candidate.epoch), directory, subsidiary=False)
    return Teacher(target, study, trial, directory)
