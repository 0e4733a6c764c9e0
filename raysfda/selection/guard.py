"""The guard: label-free checks that reject a candidate regardless of its score.

Most losses and scores assume balanced classes, so on an imbalanced target a less accurate model
can score higher. There a candidate must pass stricter checks, or the source model is returned.
"""

from torch import Tensor

from raysfda.guide.graph import compute_label_entropy
from raysfda.models.predictions import Predictions
from raysfda.selection.rejection import RejectionReason
from raysfda.selection.scores import Reference

# Metric names. They are stored in run directories and logged to MLflow.
DIVERSITY_METRIC = "diversity"
CLASS_FRACTION_METRIC = "guard/evenness"
GUIDE_AGREEMENT_METRIC = "guard/guide_labels"
PROPAGATED_AGREEMENT_METRIC = "guard/cautious_labels"

MIN_DIVERSITY_RATIO = 0.5  # Relative to the source model's diversity.
# Thresholds on the effective class fraction. Between the two, the cause is often an inaccurate
# source model that never predicts some class.
IMBALANCE_THRESHOLD = 0.9
SEVERE_IMBALANCE_THRESHOLD = 0.8
# Above this agreement, the guide's labels have about as many errors as the source model.
MAX_SOURCE_AGREEMENT = 0.8
AGREEMENT_MARGIN = 0.02


def compute_guard_metrics(predictions: Predictions, reference: Reference) -> dict[str, float]:
    """Return the inputs of `get_rejection_reason`. Without a guide, there is only the diversity."""

    def compute_agreement(labels: Tensor) -> float:
        return (predictions.labels == labels).float().mean().item()

    metrics = {DIVERSITY_METRIC: compute_label_entropy(predictions.labels)}
    if reference.guide:
        metrics[CLASS_FRACTION_METRIC] = reference.effective_class_fraction
        metrics[GUIDE_AGREEMENT_METRIC] = compute_agreement(reference.guide_labels)
        metrics[PROPAGATED_AGREEMENT_METRIC] = compute_agreement(reference.propagated_labels)
    return metrics


def is_class_imbalanced(baseline_metrics: dict[str, float]) -> bool:
    """Return whether the source model's guard metrics indicate an imbalanced target."""
    return baseline_metrics.get(CLASS_FRACTION_METRIC, 1) < IMBALANCE_THRESHOLD


def get_rejection_reason(metrics: dict[str, float], baseline_metrics: dict[str, float]) -> RejectionReason | None:
    """Return the reason to reject a candidate, or None to accept it.

    Args:
        metrics: The candidate's guard metrics.
        baseline_metrics: The source model's guard metrics on the same target.
    """
    if metrics[DIVERSITY_METRIC] < MIN_DIVERSITY_RATIO * baseline_metrics[DIVERSITY_METRIC]:
        return RejectionReason.COLLAPSE
    if is_class_imbalanced(baseline_metrics) and not _passes_imbalance_check(metrics, baseline_metrics):
        return RejectionReason.CLASS_IMBALANCE
    # Correct clusters with permuted labels can score higher than the source model.
    min_agreement = baseline_metrics.get(GUIDE_AGREEMENT_METRIC, 0) - AGREEMENT_MARGIN
    if metrics.get(GUIDE_AGREEMENT_METRIC, 0) < min_agreement:
        return RejectionReason.GUIDE_DISAGREEMENT
    return None


def _passes_imbalance_check(metrics: dict[str, float], baseline_metrics: dict[str, float]) -> bool:
    if baseline_metrics[GUIDE_AGREEMENT_METRIC] >= MAX_SOURCE_AGREEMENT:
        return False
    names = [GUIDE_AGREEMENT_METRIC]
    if baseline_metrics[CLASS_FRACTION_METRIC] < SEVERE_IMBALANCE_THRESHOLD:
        names.append(PROPAGATED_AGREEMENT_METRIC)
    return all(metrics[name] - baseline_metrics[name] >= AGREEMENT_MARGIN for name in names)
