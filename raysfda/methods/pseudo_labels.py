"""Centroid labels, and CoNMix's pseudo-label refinement (PLR)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from raysfda.guide.neighbors import l2_normalize
from raysfda.models.predictions import Predictions


def assign_centroid_labels(predictions: Predictions) -> Tensor:
    """Return the (N,) class of the nearest centroid by cosine similarity (Liang et al., ICML 2020).

    The first iteration weights the centroids by probabilities, and the second by hard labels.
    """
    features = l2_normalize(predictions.features)
    class_count = predictions.probs.shape[1]

    def find_nearest_centroids(feature_sums: Tensor, labels: Tensor) -> Tensor:
        is_empty = labels.bincount(minlength=class_count) == 0
        similarities = features @ l2_normalize(feature_sums).T
        return similarities.masked_fill_(is_empty, -torch.inf).argmax(1)

    soft_sums = predictions.probs.T @ features
    labels = find_nearest_centroids(soft_sums, predictions.labels)
    hard_sums = torch.zeros_like(soft_sums).index_add_(0, labels, features)
    return find_nearest_centroids(hard_sums, labels)


def refine_pseudo_labels(labels: Tensor, previous_labels: Tensor, previous_refined: Tensor, alpha: float) -> Tensor:
    """Return the (N, K) labels α·onehot(y) + (1 − α)·ỹ_prev·W (Kumar et al., WACV 2023).

    W[a, b] is the row-normalized Jaccard index of previous cluster a and current cluster b.

    Args:
        labels: y, (N,) centroid labels of the current epoch.
        previous_labels: (N,) centroid labels of the previous epoch.
        previous_refined: ỹ_prev, (N, K) refined labels of the previous epoch.
        alpha: α, the weight of `labels`.
    """
    class_count = previous_refined.shape[1]
    pair_counts = (previous_labels * class_count + labels).bincount(minlength=class_count**2)
    intersections = pair_counts.view(class_count, class_count).float()
    unions = intersections.sum(1, keepdim=True) + intersections.sum(0) - intersections
    transitions = F.normalize(intersections / unions.clamp_min(1), p=1, dim=1)
    refined = (previous_refined @ transitions).mul_(1 - alpha)
    refined[torch.arange(len(labels), device=labels.device), labels] += alpha
    return F.normalize(refined, p=1, dim=1)
