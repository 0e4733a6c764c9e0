"""Each loss and label rule, compared with a literal reference implementation of its formula."""

import math

import pytest
import torch
import torch.nn.functional as F

from raysfda.guide import neighbors, propagation
from raysfda.methods import losses
from raysfda.methods.bank import MemoryBank
from raysfda.methods.mixup import apply_mixup
from raysfda.methods.pseudo_labels import assign_centroid_labels, refine_pseudo_labels
from raysfda.models.predictions import Predictions

B = 6  # Batch size.
K = 4  # Class count.
N = 20  # Target size.


@pytest.fixture(params=range(3), autouse=True)
def set_seed_and_chunk_size(request, monkeypatch):
    torch.manual_seed(request.param)
    monkeypatch.setattr(neighbors, "CHUNK_ELEMENTS", 50)


def sample_probs(row_count=B):
    return (2 * torch.randn(row_count, K)).softmax(1)


def compute_reference_entropy(probs):
    return -sum(p * p.log() for p in probs)


def assert_same_value_and_gradient(compute_actual, compute_expected):
    """Compare two scalar functions on a random (B, K) input."""
    logits = torch.randn(B, K, requires_grad=True)
    actual = compute_actual(logits)
    expected = compute_expected(logits)
    torch.testing.assert_close(actual, expected)
    (actual_gradient,) = torch.autograd.grad(actual, logits)
    (expected_gradient,) = torch.autograd.grad(expected, logits)
    torch.testing.assert_close(actual_gradient, expected_gradient, atol=1e-4, rtol=1e-3)
    assert actual_gradient.abs().sum() > 0


@pytest.mark.parametrize("row_count", [2, B])
def test_approximate_nuclear_norm(row_count):
    def compute_expected(logits):
        probs = logits[:row_count].softmax(1)
        column_norms = sorted(sum(p[k] ** 2 for p in probs).sqrt() for k in range(K))
        rank = min(row_count, K)
        return -sum(column_norms[-rank:]) / rank

    assert_same_value_and_gradient(
        lambda logits: losses.compute_nuclear_norm_loss(logits[:row_count].softmax(1)), compute_expected
    )


def test_exact_nuclear_norm():
    def compute_expected(logits):
        probs = logits.double().softmax(1)
        return -torch.linalg.eigvalsh(probs.T @ probs).sqrt().sum().float() / K

    assert_same_value_and_gradient(
        lambda logits: losses.compute_nuclear_norm_loss(logits.softmax(1), exact=True), compute_expected
    )


def test_consistency_loss_detaches_the_weak_view():
    weak_probs = sample_probs().requires_grad_()
    target_mean = sample_probs(1)[0]

    def compute_actual(logits):
        return losses.compute_consistency_loss(logits, weak_probs, target_mean)

    def compute_expected(logits):
        total = 0
        for i in range(B):
            weights = [weak_probs[i, k].item() * target_mean[k] / weak_probs[:, k].mean().item() for k in range(K)]
            total -= sum(weights[k] / sum(weights) * logits[i].softmax(0)[k].log() for k in range(K))
        return total / B

    assert_same_value_and_gradient(compute_actual, compute_expected)
    loss = compute_actual(torch.randn(B, K, requires_grad=True))
    assert torch.autograd.grad(loss, weak_probs, allow_unused=True) == (None,)


def test_diversity_matches_supplement_equation_4():
    def compute_expected(logits):
        return sum(p * (p * K).log() for p in logits.softmax(1).mean(0)) - math.log(K)

    assert_same_value_and_gradient(lambda logits: losses.diversity(logits.softmax(1)), compute_expected)


def test_entropy():
    assert_same_value_and_gradient(
        lambda logits: losses.compute_entropy(logits.softmax(1)).mean(),
        lambda logits: sum(map(compute_reference_entropy, logits.softmax(1))) / B,
    )


def test_mixup_mixes_images_and_labels_with_the_same_weights():
    labels = torch.randint(K, (B,))
    one_hot_images = F.one_hot(labels, K)[:, None, None]
    mixed_images, weights = apply_mixup(one_hot_images, 1.0, torch.default_generator)
    assert ((weights > 0) & (weights < 1)).all()
    assert_same_value_and_gradient(
        lambda logits: losses.compute_mixup_loss(logits, labels, weights),
        lambda logits: -(mixed_images[:, 0, 0] * logits.log_softmax(1)).sum() / B,
    )


def test_subsidiary_loss_averages_over_tasks():
    labels = torch.randint(2, (B, 2))

    def compute_expected(logits):
        task_logits = logits.chunk(2, dim=1)
        terms = [task_logits[t][i].softmax(0)[labels[i, t]].log() for i in range(B) for t in range(2)]
        return -sum(terms) / len(terms)

    assert_same_value_and_gradient(
        lambda logits: losses.compute_subsidiary_loss(logits.chunk(2, dim=1), labels), compute_expected
    )


def test_neighborhood_entropy():
    bank_features = F.normalize(torch.randn(N, K), dim=1)
    indices = torch.randperm(N)[:B]

    def compute_expected(features):
        total = 0
        for feature, i in zip(features, indices, strict=True):
            weights = [(bank_features[j] @ feature / feature.norm() / 0.2).exp() for j in range(N) if j != i]
            total += compute_reference_entropy([weight / sum(weights) for weight in weights])
        return total / B

    assert_same_value_and_gradient(
        lambda features: losses.compute_neighborhood_entropy(features, bank_features, indices, 0.2),
        compute_expected,
    )


@pytest.fixture
def bank():
    memory_bank = MemoryBank()
    memory_bank.replace_all_rows(Predictions(sample_probs(N), torch.randn(N, 5)))
    return memory_bank


def find_reference_neighbors(bank, i, count):
    other_indices = [j for j in range(N) if j != i]
    return sorted(other_indices, key=lambda j: -bank.features[i] @ bank.features[j])[:count]


def test_nrc_loss(bank):
    indices = torch.randperm(N)[:B]

    def compute_expected(logits):
        total = 0
        for p, i in zip(logits.softmax(1), indices.tolist(), strict=True):
            for j in find_reference_neighbors(bank, i, 3):
                expanded_indices = find_reference_neighbors(bank, j, 2)
                total -= (1 if i in expanded_indices else 0.1) * bank.scores[j] @ p
                total -= 0.1 * sum(bank.scores[m] @ p for m in expanded_indices)
        return total / B

    assert_same_value_and_gradient(
        lambda logits: bank.compute_nrc_loss(logits.softmax(1), indices, 3, 2), compute_expected
    )


def test_aad_losses(bank):
    indices = torch.randperm(N)[:B]

    def compute_actual(logits):
        probs = logits.softmax(1)
        neighbor_probs = bank.scores[bank.find_neighbors(indices, 3)]
        return losses.compute_attraction_loss(probs, neighbor_probs) + losses.compute_dispersion_loss(probs)

    def compute_expected(logits):
        p = logits.softmax(1)
        attraction = sum(bank.scores[j] @ p[i] for i in range(B) for j in find_reference_neighbors(bank, indices[i], 3))
        dispersion = sum(p[i] @ p[j] for i in range(B) for j in range(B) if i != j)
        return (dispersion - attraction) / B

    assert_same_value_and_gradient(compute_actual, compute_expected)


def test_centroid_labels_exclude_empty_classes():
    probs = sample_probs(N)
    probs[:, 0] = 1e-6
    features = torch.randn(N, 5)
    normalized_features = F.normalize(features, dim=1)
    weights = probs
    expected_labels = probs.argmax(1).tolist()
    for _ in range(2):
        centroids = {k: sum(weights[i, k] * normalized_features[i] for i in range(N)) for k in set(expected_labels)}
        expected_labels = [
            max(centroids, key=lambda k: F.cosine_similarity(feature, centroids[k], 0))
            for feature in normalized_features
        ]
        weights = F.one_hot(torch.tensor(expected_labels), K)
    assert assign_centroid_labels(Predictions(probs, features)).tolist() == expected_labels
    assert 0 not in expected_labels


def test_pseudo_label_refinement():
    previous_labels = torch.arange(N) % K
    labels = torch.randint(K, (N,))
    previous_refined = sample_probs(N)

    def compute_jaccard_index(a, b):
        return ((previous_labels == a) & (labels == b)).sum() / ((previous_labels == a) | (labels == b)).sum()

    transitions = torch.tensor([[compute_jaccard_index(a, b) for b in range(K)] for a in range(K)])
    transitions /= transitions.sum(1, keepdim=True)
    expected = 0.9 * F.one_hot(labels, K) + 0.1 * previous_refined @ transitions
    refined = refine_pseudo_labels(labels, previous_labels, previous_refined, 0.9)
    torch.testing.assert_close(refined, expected)
    assert refined.amax(1).min() >= 0.9


def test_label_propagation_matches_the_dense_graph():
    features = F.normalize(torch.rand(N, 5), dim=1)
    probs = sample_probs(N)
    similarities, indices = (features @ features.T).fill_diagonal_(-1).topk(3)
    edges = torch.zeros(N, N).scatter(1, indices, similarities**3)
    affinities = torch.minimum(edges, edges.T) + 0.2 * torch.maximum(edges, edges.T)
    affinities /= affinities.sum(0).sqrt() * affinities.sum(0).sqrt()[:, None]
    expected = probs
    for _ in range(30):
        expected = 0.9 * affinities @ expected + 0.1 * probs
    graph = propagation.build_affinity_matrix(*neighbors.find_nearest_neighbors(features, 3))
    actual = propagation.propagate_labels(graph, probs)
    torch.testing.assert_close(actual, expected / expected.sum(1, keepdim=True))
