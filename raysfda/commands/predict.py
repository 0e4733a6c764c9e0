"""`raysfda predict` and `raysfda evaluate`. Images stream through the model, without a store or Ray."""

import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import batched, chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from raysfda.commands.output_files import guard_output_file, list_model_files
from raysfda.commands.prediction_files import SCHEMA, write_predictions
from raysfda.data.class_names import make_class_names_unique
from raysfda.data.classes import UNLABELLED, match_labels
from raysfda.data.listing import Listing, escape_surrogates
from raysfda.data.reading import SkippedImage, check_skipped_fraction, format_skipped_images, map_images
from raysfda.errors import InputError
from raysfda.evaluation.accuracy import compute_accuracy, compute_class_accuracies, compute_class_mean_accuracy
from raysfda.models.classifier import Classifier
from raysfda.models.directory import get_preprocessing, load_model
from raysfda.storage import StoragePath
from raysfda.training.device import Device, Precision, disable_malloc_trim

_ROWS_PER_BATCH = 4096

log = logging.getLogger(__name__)


class _Prediction(NamedTuple):
    listing_index: int
    class_index: int
    confidence: float


def iterate_prediction_batches(model: Classifier, listing: Listing, precision: Precision) -> Iterator[pa.RecordBatch]:
    """Yield the predictions as batches of SCHEMA. Each unreadable image is logged and has no row."""
    for predictions in batched(_predict_images(model, listing, precision), _ROWS_PER_BATCH):
        listing_indices, class_indices, confidences = zip(*predictions, strict=True)
        paths = [escape_surrogates(listing.paths[index]) for index in listing_indices]
        labels = [model.spec.classes[index] for index in class_indices]
        yield pa.record_batch([paths, labels, confidences], SCHEMA)


def predict_to_file(
    model_directory: StoragePath,
    listing: Listing,
    output_file: StoragePath,
    precision: Precision = "fp32",
    overwrite: bool = False,
) -> None:
    """Write the predictions as .csv or .parquet. See `guard_output_file` for `overwrite`."""
    input_files = chain(list_model_files(model_directory), listing.list_input_files())
    with guard_output_file(output_file, input_files, overwrite):
        batches = iterate_prediction_batches(load_model(model_directory), listing, precision)
        write_predictions(batches, output_file)


def evaluate(model: Classifier, listings: Sequence[Listing]) -> dict[str, dict[str, Any]]:
    """Return the overall, class-mean and per-class accuracy of each domain by name."""
    label_arrays = [match_labels(listing, model.spec.classes) for listing in listings]
    for listing, labels in zip(listings, label_arrays, strict=True):
        if (labels == UNLABELLED).all():
            remedy = listing.label_info.ambiguity or "Use `raysfda predict`."
            raise InputError(f"{listing.name} has no labels that match the model's classes. {remedy}")
    return {
        listing.name: _evaluate_domain(model, listing, labels)
        for listing, labels in zip(listings, label_arrays, strict=True)
    }


def _evaluate_domain(model: Classifier, listing: Listing, labels: np.ndarray) -> dict[str, Any]:
    predictions = _predict_images(model, listing, "fp32", check_skipped_fraction)
    index_pairs = np.fromiter((prediction[:2] for prediction in predictions), dtype=(np.int64, 2))
    true_labels = labels[index_pairs[:, 0]]
    predicted_labels = index_pairs[:, 1]
    image_count = int((true_labels != UNLABELLED).sum())
    class_names = make_class_names_unique(model.spec.classes)
    class_accuracies = compute_class_accuracies(predicted_labels, true_labels)
    return {
        "accuracy": compute_accuracy(predicted_labels, true_labels),
        "class_mean_accuracy": compute_class_mean_accuracy(predicted_labels, true_labels),
        "images": image_count,
        "left_out": len(labels) - image_count,
        "classes": {class_names[index]: accuracy for index, accuracy in class_accuracies.items()},
    }


def _check_any_readable(listing: Listing, skipped: Sequence[SkippedImage]) -> None:
    if len(skipped) == len(listing.paths):
        raise InputError(f"{listing.name}: no image can be read: {format_skipped_images(skipped)}.")


def _predict_images(
    model: Classifier,
    listing: Listing,
    precision: Precision,
    check_skipped: Callable[[Listing, Sequence[SkippedImage]], None] = _check_any_readable,
) -> Iterator[_Prediction]:
    disable_malloc_trim()
    device = Device.detect(precision)
    device.prepare_model(model.eval(), model)
    preprocessing = get_preprocessing(model.spec)
    skipped: list[SkippedImage] = []

    def iterate_crops() -> Iterator[tuple[int, np.ndarray]]:
        for index, result in enumerate(map_images(listing, lambda _, data: preprocessing.decode(data))):
            if isinstance(result, SkippedImage):
                skipped.append(result)
                check_skipped(listing, skipped)
            else:
                yield index, preprocessing.crop_center(result)

    for batch in batched(iterate_crops(), device.get_inference_batch_size(model.spec.image_size)):
        listing_indices, crops = zip(*batch, strict=True)
        with torch.no_grad():
            top1 = model(device.to_device(np.stack(crops))).softmax(1).max(1)
        yield from map(_Prediction, listing_indices, top1.indices.tolist(), top1.values.tolist())
    if skipped:
        lines = "".join(f"\n  {escape_surrogates(image.path)}: {image.reason}" for image in skipped)
        log.warning(f"{listing.name}: skipped {len(skipped):,} of {len(listing.paths):,} images as unreadable:{lines}")
