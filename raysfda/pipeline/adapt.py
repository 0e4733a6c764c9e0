"""`raysfda tune` and `raysfda run`: the stages in order."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from raysfda.config.options import Options
from raysfda.data.cache import release_entries_on_exit
from raysfda.data.pixels import get_default_preprocessing
from raysfda.execution.runner import Runner, open_runner
from raysfda.models.classifier import Classifier
from raysfda.models.directory import get_preprocessing, has_model, save_model
from raysfda.naming import slugify
from raysfda.pipeline.guide import GuideInputs, build_guides, load_guide_inputs
from raysfda.pipeline.plan import Plan, make_plan
from raysfda.pipeline.run_logger import RunLogger
from raysfda.pipeline.source import SourceInputs, SourceTask, load_source_inputs, train_source_model
from raysfda.pipeline.student import (
    Student,
    create_initial_student,
    load_student_study,
    prepare_student_directory,
    save_student,
)
from raysfda.pipeline.summary import evaluate_unseen_domains, summarize_target
from raysfda.pipeline.teacher import Teacher, evaluate_baselines, list_source_models, load_teacher_study, save_teacher
from raysfda.runs.directory import SOURCE_MODEL
from raysfda.runs.result import Result
from raysfda.search.study import Study
from raysfda.tracking.tracker import RunState, Tracker
from raysfda.tracking.uri import TrackingUri

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Inputs:
    sources: list[tuple[SourceTask, SourceInputs | None]]
    guide: GuideInputs
    student: Classifier | None


@dataclass(frozen=True)
class _Session:
    plan: Plan
    runner: Runner
    run_logger: RunLogger


@release_entries_on_exit()
def adapt(recipe_name: str, options: Options, search: bool) -> Result:
    seconds: dict[str, float] = {}
    with _measure_time(seconds, "data"):
        plan = make_plan(recipe_name, options, search)
    run_directory = plan.run_directory
    tracking_uri = TrackingUri.resolve(options.tracking_uri, run_directory.root)
    start_time = time.perf_counter() - seconds["data"]
    with run_directory.lock_and_validate(plan.manifest) as run_id:
        with _measure_time(seconds, "data"):
            inputs = _load_inputs(plan)
        tracker = Tracker(
            tracking_uri, options.experiment, run_id, tracking_uri.get_artifact_location(run_directory.root)
        )
        with open_runner(plan.config.resources, run_directory.manifest_path) as runner, _track_run(tracker):
            logger.info(f"Writing to {run_directory.root}")
            session = _Session(plan, runner, RunLogger(plan, tracker))
            session.run_logger.log_parent_run(RunState.RUNNING, {})
            with _measure_time(seconds, "source"):
                _run_source_stage(session, inputs)
            with _measure_time(seconds, "adapt"):
                teachers = _run_teacher_stage(session, inputs)
            with _measure_time(seconds, "distill"):
                student = _run_student_stage(session, inputs, teachers) if len(teachers) > 1 else None
            if options.register:
                _register_delivered_model(session, options.register, teachers[0], student)
            _write_result(session, teachers, student, seconds, start_time)
    return Result.read(run_directory.root)


@contextmanager
def _measure_time(seconds: dict[str, float], stage: str) -> Iterator[None]:
    start_time = time.perf_counter()
    yield
    seconds[stage] = seconds.get(stage, 0) + time.perf_counter() - start_time


@contextmanager
def _track_run(tracker: Tracker) -> Iterator[None]:
    tracker.start()
    final_state = RunState.FAILED
    try:
        yield
        final_state = RunState.FINISHED
    except KeyboardInterrupt:
        final_state = RunState.INTERRUPTED
        raise
    finally:
        tracker.close(final_state)


def _load_inputs(plan: Plan) -> _Inputs:
    """Decode all images and download all weights, so that bad input is found before any training."""
    data = plan.data
    if plan.source_model:
        tasks = []
        preprocessing = get_preprocessing(plan.source_model.spec)
    else:
        tasks = [
            SourceTask(config, data.sources, data.classes, plan.run_directory.work_directory / path.name, path)
            for path, config in list_source_models(plan).items()
        ]
        preprocessing = get_default_preprocessing(plan.config.model.image_size)
    inputs = _Inputs(
        sources=[(task, load_source_inputs(task)) for task in tasks],
        student=create_initial_student(plan, preprocessing),
        guide=load_guide_inputs(plan),
    )
    target_domains = [domain for target in data.targets for domain in (target.train, *target.eval_domains.values())]
    for domain in target_domains + data.unseen:
        for variant in {preprocessing, *(task.preprocessing for task in tasks)}:
            domain.ensure_store(variant)
    return inputs


def _run_source_stage(session: _Session, inputs: _Inputs) -> None:
    plan = session.plan
    for target in plan.data.targets:
        target.train.make_image_table().write(plan.run_directory.get_image_table_path(target.name))
    source_directory = plan.run_directory.get_model_directory(SOURCE_MODEL)
    if plan.source_model and not has_model(source_directory):
        save_model(plan.source_model, source_directory)
    while inputs.sources:  # Removing each entry frees its initial model.
        task, source_inputs = inputs.sources.pop(0)
        train_source_model(task, source_inputs, session.runner, partial(session.run_logger.log_source_phase, task))


def _run_teacher_stage(session: _Session, inputs: _Inputs) -> list[Teacher]:
    plan = session.plan
    build_guides(plan, inputs.guide, session.runner)
    studies = []
    for target in plan.data.targets:
        evaluate_baselines(plan, target, session.runner)
        studies.append(load_teacher_study(plan, target, session.run_logger))
    _run_studies(session, studies)
    teachers = []
    for target, study in zip(plan.data.targets, studies, strict=True):
        teacher = save_teacher(plan, target, study)
        session.run_logger.tag_best_trial(teacher.trial, study.baselines + study.trials)
        session.run_logger.register_model(teacher.model_directory, [target])
        teachers.append(teacher)
    return teachers


def _run_student_stage(session: _Session, inputs: _Inputs, teachers: list[Teacher]) -> Student:
    directory = prepare_student_directory(session.plan, teachers, inputs.student)
    study = load_student_study(session.plan, directory, session.run_logger)
    _run_studies(session, [study])
    student = save_student(session.plan, teachers, study)
    session.run_logger.tag_best_trial(student.trial, study.trials)
    session.run_logger.register_model(student.model_directory, session.plan.data.targets, is_best=not student.rejection)
    return student


def _register_delivered_model(session: _Session, name: str, teacher: Teacher, student: Student | None) -> None:
    if student is None:
        session.run_logger.register_delivered_model(name, teacher.model_directory, not teacher.trial.is_baseline)
    elif student.rejection:
        logger.warning(f"No version is added to {name}, because the student is rejected.")
    else:
        session.run_logger.register_delivered_model(name, student.model_directory, is_adapted=True)


def _run_studies(session: _Session, studies: Sequence[Study]) -> None:
    if any(study.pending_trial_count for study in studies):  # The best models may change.
        session.run_logger.delete_report()
        session.plan.run_directory.result_path.delete()
    for study in studies:
        study.deadline = time.monotonic() + session.plan.time_budget_seconds
    session.runner.run_studies(studies)


def _write_result(
    session: _Session, teachers: list[Teacher], student: Student | None, seconds: dict[str, float], start_time: float
) -> None:
    plan = session.plan
    run_directory = plan.run_directory
    targets = {teacher.target.name: summarize_target(plan, session.runner, teacher, student) for teacher in teachers}
    unseen = evaluate_unseen_domains(plan, session.runner, teachers, student)
    rejection = student.rejection if student else ""
    if run_directory.result_path.is_file():  # No trial ran, but `--unseen` may have changed.
        previous = Result.read(run_directory.root)
        if (previous.unseen, previous.student_rejection) != (unseen, rejection):
            session.run_logger.delete_report()

    metrics = {f"{slugify(name)}/score": target.score for name, target in targets.items()}
    accuracies = {name: target.accuracy for name, target in targets.items()}
    accuracies |= {name: domain_accuracies.get("accuracy", {}) for name, domain_accuracies in unseen.items()}
    for name, accuracy_by_role in accuracies.items():
        metrics |= {f"{slugify(name)}/accuracy/{role}": value for role, value in accuracy_by_role.items()}
    session.run_logger.log_parent_run(RunState.FINISHED, metrics)
    Result(
        out=str(run_directory.root),
        select_by=plan.rule.name,
        uses_target_labels=plan.rule.uses_target_labels,
        source_model=run_directory.get_relative_path(run_directory.get_model_directory(SOURCE_MODEL)),
        student=run_directory.get_relative_path(student.model_directory) if student else None,
        student_study=run_directory.get_relative_path(student.study.config.directory) if student else None,
        student_rejection=rejection,
        targets=targets,
        unseen=unseen,
        excluded_images=plan.data.excluded_image_counts,
        mlflow=session.run_logger.flush_record(),
        seconds=seconds | {"total": time.perf_counter() - start_time},
    ).write()
