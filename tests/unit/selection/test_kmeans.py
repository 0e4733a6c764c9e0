import numpy as np
import pytest
import torch
from sklearn.cluster import KMeans

from raysfda.selection.kmeans import assign_kmeans_clusters


def compute_inertia(points, clusters):
    groups = (points[clusters == cluster] for cluster in clusters.unique())
    return sum((group - group.mean(0)).square().sum().item() for group in groups)


@pytest.mark.parametrize("cluster_count", [1, 7, 31])
def test_inertia_matches_scikit_learn(cluster_count):
    ratios = []
    for seed in range(8):
        rng = torch.Generator().manual_seed(seed)
        centers = 5 + torch.randn(cluster_count, 32, generator=rng)
        points = centers.repeat(20, 1) + torch.randn(20 * cluster_count, 32, generator=rng)
        expected = KMeans(cluster_count, n_init=2, random_state=seed).fit(points).inertia_
        clusters = assign_kmeans_clusters(points, cluster_count)
        ratios.append(compute_inertia(points, clusters) / expected)
    assert np.mean(ratios) == pytest.approx(1, abs=0.03)


def test_fewer_distinct_points_than_clusters():
    clusters = assign_kmeans_clusters(torch.eye(2).repeat(5, 1), 4).view(5, 2)
    assert (clusters == clusters[0]).all()
    assert clusters[0, 0] != clusters[0, 1]


def test_single_point():
    assert assign_kmeans_clusters(torch.ones(1, 3), 1).tolist() == [0]
