"""Label-free scores of a model's predictions. Higher is better, and memory is O(N)."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from sklearn.metrics import adjusted_mutual_info_score, v_measure_score
from torch import Tensor

from raysfda.extensions import resolve_extension
from raysfda.guide.graph import Guide, compute_prior_weight
from raysfda.guide.neighbors import iterate_similarity_chunks, l2_normalize
from raysfda.models.predictions import Predictions
from raysfda.selection.kmeans import assign_kmeans_clusters

SAMPLE_SIZE = 10_000  # Stores are in hash order, so a prefix is a uniform sample.
GUIDE_NEIGHBOR_COUNT = 5
SND_TEMPERATURE = 0.05

# Metric names. They are stored in run directories and logged to MLflow.
SELECTED_SCORE_METRIC = "score"
SCORE_METRIC_PREFIX = "scores/"


@dataclass(frozen=True)
class Reference:
    """The data that all candidates on one target are compared with."""

    source: Predictions  # The source model's predictions on the target.
    guide: Guide | None = None

    @cached_property
    def effective_class_fraction(self) -> float:
        assert self.guide is not None
        return self.guide.estimate_class_fraction(self.source.probs)

    @cached_property
    def guide_labels(self) -> Tensor:
        """(N,) source predictions, refined by the guide."""
        assert self.guide is not None
        prior_weight = compute_prior_weight(self.effective_class_fraction)
        return self.guide.refine_labels(self.source.probs, prior_weight).argmax(1)

    @cached_property
    def propagated_labels(self) -> Tensor:
        """(N,) source predictions, propagated over the guide's graph without refinement."""
        assert self.guide is not None
        return self.guide.propagate_probs(self.source.probs).argmax(1)


@dataclass(frozen=True)
class Evidence:
    """The input of a score. It contains no target labels."""

    probs: Tensor  # (N, K)
    features: Tensor  # (N, D)
    reference: Reference

    @cached_property
    def labels(self) -> np.ndarray:
        """(N,) predicted class indices."""
        return self.probs.argmax(1).cpu().numpy()

    @cached_property
    def clusters(self) -> np.ndarray:
        """k-means cluster indices of the first SAMPLE_SIZE features, with K clusters."""
        features = l2_normalize(self.features[:SAMPLE_SIZE])
        cluster_count = min(self.probs.shape[1], len(features))
        return assign_kmeans_clusters(features, cluster_count).cpu().numpy()

    @cached_property
    def singular_values(self) -> Tensor:
        return torch.linalg.svdvals(self.probs[:SAMPLE_SIZE])

    @cached_property
    def neighbour_information(self) -> float:
        """Adjusted mutual information between an image's label and its guide neighbors' labels."""
        guide = self.reference.guide
        assert guide is not None
        neighbors = guide.neighbours[:SAMPLE_SIZE, :GUIDE_NEIGHBOR_COUNT].cpu().numpy()
        labels = self.labels[:SAMPLE_SIZE].repeat(neighbors.shape[1])
        return _compute_ami(labels, self.labels[neighbors].ravel())


Score = Callable[[Evidence], float]


def _compute_entropy(probs: Tensor) -> Tensor:
    return torch.special.entr(probs).sum(-1)


def _compute_ami(labels: np.ndarray, other_labels: np.ndarray) -> float:
    # scikit-learn scores two constant labelings as 1, which would reward a collapsed model.
    with warnings.catch_warnings(action="ignore"):
        return adjusted_mutual_info_score(labels, other_labels) if np.ptp(labels) else 0.0


def compute_negative_entropy(evidence: Evidence) -> float:
    return -_compute_entropy(evidence.probs).mean().item()


def compute_info_max(evidence: Evidence) -> float:
    """Return H(p̄) − mean H(p)."""
    return _compute_entropy(evidence.probs.mean(0)).item() + compute_negative_entropy(evidence)


def compute_bnm(evidence: Evidence) -> float:
    """Return the nuclear norm of the probabilities, divided by its upper bound."""
    values = evidence.singular_values
    return values.sum().item() / (min(SAMPLE_SIZE, len(evidence.probs)) * len(values)) ** 0.5


def compute_rankme(evidence: Evidence) -> float:
    """Return the effective rank of the probabilities."""
    values = evidence.singular_values
    return _compute_entropy(values / values.sum()).exp().item()


def compute_snd(evidence: Evidence) -> float:
    """Return the soft neighborhood density of the probabilities."""
    probs = l2_normalize(evidence.probs)
    indices = torch.arange(min(SAMPLE_SIZE, len(probs)), device=probs.device)
    chunks = iterate_similarity_chunks(probs[indices] / SND_TEMPERATURE, probs, indices)
    total = sum(_compute_entropy(chunk.softmax(1).nan_to_num_()).sum().item() for chunk in chunks)
    return total / len(indices)


def compute_class_ami(evidence: Evidence) -> float:
    return _compute_ami(evidence.labels[:SAMPLE_SIZE], evidence.clusters)


def compute_v_measure(evidence: Evidence) -> float:
    if not np.ptp(evidence.labels):
        return 0.0
    with warnings.catch_warnings(action="ignore"):
        return v_measure_score(evidence.labels[:SAMPLE_SIZE], evidence.clusters)


def compute_guide_neighbor_ami(evidence: Evidence) -> float:
    return evidence.neighbour_information


def compute_guide_agreement(evidence: Evidence) -> float:
    return float((evidence.labels == evidence.reference.guide_labels.cpu().numpy()).mean())


def compute_guide_blend(evidence: Evidence) -> float:
    """Average two complementary scores.

    Agreement inherits the errors in the guide's labels. Neighbor AMI does not, but it is invariant
    to a permutation of the classes.
    """
    return (compute_guide_agreement(evidence) + compute_guide_neighbor_ami(evidence)) / 2


# The keys are the values of --select-by, and part of the stored metric names.
GUIDE_FREE_SCORES: dict[str, Score] = {
    "entropy": compute_negative_entropy,
    "info_max": compute_info_max,
    "bnm": compute_bnm,
    "rankme": compute_rankme,
    "class_ami": compute_class_ami,
    "v_measure": compute_v_measure,
}
GUIDE_SCORES: dict[str, Score] = {
    "guide_neighbours": compute_guide_neighbor_ami,
    "guide_agreement": compute_guide_agreement,
    "guide_blend": compute_guide_blend,
}
SCORES: dict[str, Score] = {**GUIDE_FREE_SCORES, **GUIDE_SCORES, "snd": compute_snd}


def find_score(name: str) -> Score:
    """Return the built-in score `name`, or import the external score `module:function`."""
    return resolve_extension("score", name, SCORES)


def needs_guide(name: str) -> bool:
    """Return whether the score uses the guide. An external score sets `needs_guide = True`."""
    return name in GUIDE_SCORES or getattr(find_score(name), "needs_guide", False)


def compute_scores(
    predictions: Predictions,
    reference: Reference,
    score_name: str,
) -> dict[str, float]:
    """Return every inexpensive score as `scores/NAME`, and the selected one as `score`.

    Args:
        predictions: A candidate's predictions on the target.
        reference: Guide scores are included if it has a guide.
        score_name: The selected score. `snd` and external scores run only when selected.
    """
    evidence = Evidence(predictions.probs, predictions.features, reference)
    scores = GUIDE_FREE_SCORES | (GUIDE_SCORES if reference.guide else {})
    metrics = {SCORE_METRIC_PREFIX + name: float(score(evidence)) for name, score in scores.items()}
    if score_name in scores:
        metrics[SELECTED_SCORE_METRIC] = metrics[SCORE_METRIC_PREFIX + score_name]
    else:
        metrics[SELECTED_SCORE_METRIC] = float(find_score(score_name)(evidence))
    return metrics
