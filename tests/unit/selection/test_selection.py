"""Scores, the guard and the ensemble, on simulated predictions."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from raysfda.evaluation.probes import compute_a_distance
from raysfda.guide.graph import Guide
from raysfda.models.predictions import Predictions
from raysfda.selection import guard
from raysfda.selection.ensemble import compute_ensemble_agreement
from raysfda.selection.rejection import RejectionReason
from raysfda.selection.scores import GUIDE_SCORES, Reference, compute_scores

CLASS_COUNT = 6
IMAGE_COUNT = 300
BALANCED_LABELS = torch.arange(IMAGE_COUNT) % CLASS_COUNT
IMBALANCED_LABELS = BALANCED_LABELS % 2


def simulate_predictions(true_labels, accuracy):
    """Predict the true label with probability `accuracy`, and otherwise a random one."""
    is_correct = torch.rand(len(true_labels)) < accuracy
    labels = torch.where(is_correct, true_labels, torch.randint(CLASS_COUNT, true_labels.shape))
    logits = 4 * F.one_hot(labels, CLASS_COUNT) + 0.3 * torch.randn(len(labels), CLASS_COUNT)
    return Predictions(logits.softmax(1), logits + F.one_hot(true_labels, CLASS_COUNT))


def make_reference(true_labels, source_accuracy):
    """Simulate a source model, and a guide whose clusters are the true classes."""
    torch.manual_seed(0)
    features = 2 * F.one_hot(true_labels, 16) + 0.35 * torch.randn(len(true_labels), 16)
    source = simulate_predictions(true_labels, source_accuracy)
    return Reference(source, Guide.from_features(features))


def compute_score(predictions, reference, name):
    return compute_scores(predictions, reference, name)["score"]


def run_guard(candidate, reference):
    metrics = guard.compute_guard_metrics(candidate, reference)
    baseline_metrics = guard.compute_guard_metrics(reference.source, reference)
    return guard.get_rejection_reason(metrics, baseline_metrics)


def compute_entropy(weights):
    return -sum(probability * math.log(probability) for probability in weights / sum(weights))


def test_scores_match_their_definitions():
    reference = make_reference(BALANCED_LABELS[:30], 0.6)
    probs = reference.source.probs.double().numpy()
    normalized = probs / np.linalg.norm(probs, axis=1, keepdims=True)
    similarities = [np.delete(normalized, i, 0) @ normalized[i] for i in range(30)]
    singular_values = np.linalg.svd(probs, compute_uv=False)
    mean_entropy = np.mean([compute_entropy(row) for row in probs])
    expected = {
        "entropy": -mean_entropy,
        "info_max": compute_entropy(probs.mean(0)) - mean_entropy,
        "bnm": singular_values.sum() / math.sqrt(30 * CLASS_COUNT),
        "rankme": math.exp(compute_entropy(singular_values)),
        "snd": np.mean([compute_entropy(np.exp(row / 0.05)) for row in similarities]),
    }
    actual = {name: compute_score(reference.source, reference, name) for name in expected}
    assert actual == pytest.approx(expected, rel=1e-4)


def test_stored_names_match_format_1():
    reference = make_reference(BALANCED_LABELS, 0.6)
    assert list(compute_scores(reference.source, reference, "snd")) == [
        "scores/entropy",
        "scores/info_max",
        "scores/bnm",
        "scores/rankme",
        "scores/class_ami",
        "scores/v_measure",
        "scores/guide_neighbours",
        "scores/guide_agreement",
        "scores/guide_blend",
        "score",
    ]
    assert list(guard.compute_guard_metrics(reference.source, reference)) == [
        "diversity",
        "guard/evenness",
        "guard/guide_labels",
        "guard/cautious_labels",
    ]
    assert list(reference.guide.to_arrays()) == ["features", "cosines", "neighbours"]


def test_guide_round_trips_through_arrays():
    guide = make_reference(BALANCED_LABELS, 0.6).guide
    loaded = Guide.from_arrays(guide.to_arrays(), torch.device("cpu"))
    torch.testing.assert_close(vars(loaded), vars(guide), rtol=0, atol=0)


@pytest.mark.parametrize("name", GUIDE_SCORES)
def test_guide_scores_increase_with_accuracy(name):
    reference = make_reference(BALANCED_LABELS, 0.5)
    candidates = [simulate_predictions(BALANCED_LABELS, accuracy) for accuracy in (0.3, 0.6, 1)]
    scores = [compute_score(candidate, reference, name) for candidate in candidates]
    assert scores[0] < scores[1] < scores[2]
    assert scores[2] == pytest.approx(1, abs=0.02)


def test_collapsed_candidate_scores_zero_and_is_rejected():
    reference = make_reference(BALANCED_LABELS, 0.5)
    probs = torch.eye(CLASS_COUNT)[[0] * IMAGE_COUNT]
    collapsed = Predictions(probs, torch.ones(IMAGE_COUNT, CLASS_COUNT))
    metrics = compute_scores(collapsed, reference, "entropy")
    assert metrics["score"] == metrics["scores/v_measure"] == metrics["scores/class_ami"] == 0
    assert run_guard(collapsed, reference) == RejectionReason.COLLAPSE
    assert not run_guard(simulate_predictions(BALANCED_LABELS, 0.9), reference)


def test_imbalanced_target_is_detected():
    reference = make_reference(IMBALANCED_LABELS, 0.9)
    assert reference.effective_class_fraction < guard.IMBALANCE_THRESHOLD


def test_biased_model_on_balanced_target_is_not_detected_as_imbalance():
    reference = make_reference(BALANCED_LABELS, 0.8)
    is_biased = torch.rand(IMAGE_COUNT, 1) < 0.4
    probs = torch.where(is_biased, torch.eye(CLASS_COUNT)[0], reference.source.probs)
    assert reference.guide.estimate_class_fraction(probs) > guard.IMBALANCE_THRESHOLD


@pytest.mark.parametrize(("source_accuracy", "accuracy"), [(0.95, 0.7), (0.55, 0.4)])
def test_imbalance_check_rejects_less_accurate_candidate(source_accuracy, accuracy):
    reference = make_reference(IMBALANCED_LABELS, source_accuracy)
    assert run_guard(simulate_predictions(IMBALANCED_LABELS, accuracy), reference) == RejectionReason.CLASS_IMBALANCE


def test_imbalance_check_accepts_much_more_accurate_candidate():
    reference = make_reference(IMBALANCED_LABELS, 0.55)
    assert not run_guard(simulate_predictions(IMBALANCED_LABELS, 0.95), reference)


@pytest.mark.parametrize(
    ("class_fraction", "source_agreement", "gain", "is_rejected"),
    [
        pytest.param(0.85, 0.45, 0.05, False, id="mild imbalance ignores propagated labels"),
        pytest.param(0.75, 0.45, 0.05, True, id="severe imbalance checks propagated labels"),
        pytest.param(0.85, 0.45, 0.01, True, id="gain below the margin"),
        pytest.param(0.85, 0.85, 0.05, True, id="source model agrees with the guide"),
    ],
)
def test_imbalance_check_thresholds(class_fraction, source_agreement, gain, is_rejected):
    baseline_metrics = {
        "diversity": 1.5,
        "guard/evenness": class_fraction,
        "guard/guide_labels": source_agreement,
        "guard/cautious_labels": 0.6,
    }
    metrics = baseline_metrics | {
        "guard/guide_labels": source_agreement + gain,
        "guard/cautious_labels": 0.4,
    }
    assert bool(guard.get_rejection_reason(metrics, baseline_metrics)) == is_rejected


def test_permuted_labels_are_rejected_despite_higher_score():
    reference = make_reference(BALANCED_LABELS, 0.7)
    permuted = simulate_predictions(torch.tensor([1, 2, 0, 3, 4, 5])[BALANCED_LABELS], 1)
    source_score = compute_score(reference.source, reference, "guide_blend")
    assert compute_score(permuted, reference, "guide_blend") > source_score
    assert run_guard(permuted, reference) == RejectionReason.GUIDE_DISAGREEMENT
    assert not run_guard(reference.source, reference)


def test_ensemble_agreement_is_highest_for_most_accurate_candidate():
    torch.manual_seed(0)
    candidates = [simulate_predictions(BALANCED_LABELS, accuracy).to_top_k() for accuracy in (0.5, 0.9, 0.6, 0.7)]
    assert np.argmax(compute_ensemble_agreement(candidates, candidates)) == 1


def test_a_distance_ranges_from_0_to_2():
    features, other_features = np.random.default_rng(0).normal(size=(2, 300, 4))
    assert compute_a_distance(features, other_features) < 0.3
    assert compute_a_distance(features, other_features + 9) == 2
