"""`raysfda report`: one self-contained page about a finished run."""

import logging
import os
import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jinja2
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from raysfda.data.classes import UNLABELLED, match_labels
from raysfda.data.listing import Listing, escape_surrogates
from raysfda.data.pixels import UnreadableImageError
from raysfda.errors import InputError
from raysfda.models.classifier import Classifier
from raysfda.models.directory import get_preprocessing, load_model
from raysfda.models.predictions import CLASSES_ARRAY, PROBS_ARRAY
from raysfda.pipeline.pooling import read_pooled_domain
from raysfda.report import plots
from raysfda.report.domains import Sample, compare_domains
from raysfda.report.gradcam import compute_grad_cam, overlay_heatmaps
from raysfda.report.images import decode_center_crops, encode_thumbnail, find_listings, read_files, read_target_files
from raysfda.runs.directory import RunDirectory
from raysfda.runs.image_table import ImageTable
from raysfda.runs.manifest import RunManifest
from raysfda.runs.result import MlflowRecord, Result
from raysfda.search.trial import load_trials
from raysfda.storage import StoragePath
from raysfda.tracking.artifacts import attach_file
from raysfda.tracking.uri import TRACKING_URI_VARIABLE, TrackingUri

TSNE_IMAGE_COUNT = 1200  # Over all domains.
MIN_TSNE_IMAGES_PER_DOMAIN = 100
EXAMPLE_COUNT = 8

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _RunContent:
    directory: RunDirectory
    result: Result
    epochs: pd.DataFrame
    source_model: Classifier
    source_listings: dict[str, Listing]
    target_listings: dict[str, Listing]
    image_tables: dict[str, ImageTable]


def _find_target_listings(manifest: RunManifest) -> dict[str, Listing]:
    if not manifest.pool:
        return find_listings(manifest.domains["target"], manifest.data_root)
    with suppress(InputError):
        return {manifest.pool: read_pooled_domain(manifest.pool, manifest.domains["target"], manifest.data_root)}
    return {}


def _read_run(out: StoragePath) -> _RunContent:
    result = Result.read(out)
    directory = RunDirectory(out)
    manifest = directory.read_manifest()
    return _RunContent(
        directory=directory,
        result=result,
        epochs=result.trials(),
        source_model=load_model(out / result.source_model),
        source_listings=find_listings(manifest.domains["source"], manifest.data_root),
        target_listings=_find_target_listings(manifest),
        image_tables={name: ImageTable.read(directory.get_image_table_path(name)) for name in result.targets},
    )


def _describe_target(run: _RunContent, name: str) -> dict[str, Any]:
    target = run.result.targets[name]
    classes = run.source_model.spec.classes
    all_trials = load_trials(run.directory.get_study_directory(name))
    baseline = [trial for trial in all_trials if trial.is_baseline][-1]
    trials = [trial for trial in all_trials if not trial.is_baseline]
    best_trial = next((trial for trial in trials if trial.number == target.trial), baseline)
    predictions = [baseline.read_best_predictions(), best_trial.checkpoints.read_predictions(target.epoch)]
    source_labels, teacher_labels = (top_k[CLASSES_ARRAY][:, 0] for top_k in predictions)
    true_labels = run.image_tables[name].labels
    epochs = run.epochs[run.epochs["target"] == name].dropna(axis=1, how="all")

    figures = {"Predicted class shares": plots.plot_class_fractions(classes, source_labels, teacher_labels)}
    confusion = None
    if (true_labels != UNLABELLED).any():
        figures["Accuracy by class"] = plots.plot_class_accuracies(classes, source_labels, teacher_labels, true_labels)
        confusion = plots.plot_confusion(classes, source_labels, teacher_labels, true_labels)
    if "accuracy" in epochs:
        figures["Score against accuracy"] = plots.plot_score_against_accuracy(epochs, target.trial, target.epoch)
    return {
        "name": name,
        "result": target,
        "source_score": baseline.best_candidate.score,
        "changed_percent": 100 * (source_labels != teacher_labels).mean(),
        "curves": plots.plot_learning_curves(epochs, target.trial),
        "figures": figures | plots.plot_search(trials),
        "confusion": confusion,
        "examples": _describe_examples(run, name, predictions),
    }


def _describe_examples(run: _RunContent, name: str, predictions: list[dict[str, np.ndarray]]) -> list[dict[str, Any]]:
    """Describe the images on which the source model and the teacher disagree with the highest confidence."""
    labels = [top_k[CLASSES_ARRAY][:, 0] for top_k in predictions]
    confidences = [top_k[PROBS_ARRAY][:, 0].astype(float) for top_k in predictions]
    disagreements = (labels[0] != labels[1]) * confidences[0] * confidences[1]
    row_indices = [index for index in np.argsort(-disagreements)[:EXAMPLE_COUNT].tolist() if disagreements[index]]
    image_table = run.image_tables[name]
    files = read_target_files(run.target_listings.get(name), image_table, row_indices)
    if not files:
        return []
    models = [run.source_model, load_model(run.directory.root / run.result.targets[name].teacher)]
    crops = [decode_center_crops(list(files.values()), get_preprocessing(model.spec)) for model in models]
    overlays = [
        overlay_heatmaps(images, compute_grad_cam(model, images)) for model, images in zip(models, crops, strict=True)
    ]
    classes = run.source_model.spec.classes
    examples = []
    for example_index, row_index in enumerate(files):
        true_label = image_table.labels[row_index]
        views = [
            (encode_thumbnail(images[example_index]), classes[model_labels[row_index]], model_confidences[row_index])
            for images, model_labels, model_confidences in zip(overlays, labels, confidences, strict=True)
        ]
        examples.append(
            {
                "path": image_table.paths[row_index],
                "true_class": None if true_label == UNLABELLED else classes[true_label],
                "image": encode_thumbnail(crops[0][example_index]),
                "views": views,
            }
        )
    return examples


def _describe_domains(run: _RunContent) -> dict[str, Any] | None:
    domain_count = len(run.image_tables) + len(run.source_listings)
    sample_size = max(MIN_TSNE_IMAGES_PER_DOMAIN, TSNE_IMAGE_COUNT // domain_count)
    samples = {
        f"{name} (source)": _sample_source_images(run.source_model, listing, sample_size)
        for name, listing in run.source_listings.items()
    }
    for name, image_table in run.image_tables.items():
        row_indices = range(min(sample_size, len(image_table.paths)))  # Hash order makes this a random sample.
        files = read_target_files(run.target_listings.get(name), image_table, row_indices)
        samples[name] = Sample(list(files.values()), image_table.labels[list(files)])
    role = "Student" if run.result.student else "Teacher"
    adapted_model = load_model(
        run.directory.root / (run.result.student or next(iter(run.result.targets.values())).teacher)
    )
    return compare_domains({"Source model": run.source_model, role: adapted_model}, samples)


def _sample_source_images(model: Classifier, listing: Listing, sample_size: int) -> Sample:
    """Only the features of these images reach the page."""
    indices = np.random.default_rng(0).permutation(len(listing.paths))[:sample_size].tolist()
    contents = read_files(listing, indices)
    files = {}
    for index in filter(contents.__contains__, indices):
        with suppress(UnreadableImageError):
            get_preprocessing(model.spec).decode(contents[index])
            files[index] = contents[index]
    return Sample(list(files.values()), match_labels(listing, model.spec.classes)[list(files)])


def write_report(out: StoragePath, tracking_uri: str | None) -> StoragePath:
    run = _read_run(out)
    with plt.rc_context(plots.STYLE), warnings.catch_warnings(action="ignore"):
        targets = [_describe_target(run, name) for name in run.result.targets]
        domains = _describe_domains(run)
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    page = environment.get_template("page.html").render(
        name=out.name, result=run.result, targets=targets, domains=domains, full_width_title=plots.FULL_WIDTH_PLOT_TITLE
    )
    run.directory.report_path.write(escape_surrogates(page).encode())
    _attach_report(run.directory, run.result.mlflow, tracking_uri)
    return run.directory.report_path


def _attach_report(directory: RunDirectory, record: MlflowRecord, uri: str | None) -> None:
    # result.json has the URI without its password, which the environment may supply.
    environment_uri = TrackingUri(os.environ.get(TRACKING_URI_VARIABLE, ""))
    stored_uri = environment_uri.uri if environment_uri.redacted == record["tracking_uri"] else record["tracking_uri"]
    tracking_uri = TrackingUri.resolve(uri or stored_uri, directory.root)
    try:
        attach_file(tracking_uri, str(record["run_id"]), directory.report_path)
    except Exception as error:
        message = f"The report is written, but not attached to MLflow at {tracking_uri.redacted}: {error}"
        logger.warning(tracking_uri.redact_credentials(message))
