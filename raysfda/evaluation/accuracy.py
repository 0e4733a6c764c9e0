"""Accuracy in percent over the labeled images. Both arguments are (N,) class indices."""

import numpy as np

from raysfda.data.classes import UNLABELLED


def compute_accuracy(predicted: np.ndarray, labels: np.ndarray) -> float:
    is_labeled = labels != UNLABELLED
    return 100 * float((predicted[is_labeled] == labels[is_labeled]).mean())


def compute_class_accuracies(predicted: np.ndarray, labels: np.ndarray) -> dict[int, float]:
    """Return the accuracy by class index, for each class that occurs in `labels`."""
    is_labeled = labels != UNLABELLED
    image_counts = np.bincount(labels[is_labeled])
    correct_counts = np.bincount(labels[is_labeled], weights=(predicted == labels)[is_labeled])
    return {
        int(label): 100 * float(correct_counts[label] / image_counts[label]) for label in np.flatnonzero(image_counts)
    }


def compute_class_mean_accuracy(predicted: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean of the per-class accuracies, which is VisDA's metric."""
    return float(np.mean(list(compute_class_accuracies(predicted, labels).values())))
