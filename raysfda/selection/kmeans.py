"""k-means on the features' device. scikit-learn's takes about as long as an epoch on a GPU."""

import math

import torch
from torch import Generator, Tensor

RESTART_COUNT = 2
MAX_ITERATIONS = 20


def assign_kmeans_clusters(points: Tensor, cluster_count: int) -> Tensor:
    """Return the (N,) cluster indices of (N, D) `points`, from the restart with the least inertia."""
    rng = torch.Generator().manual_seed(0)
    points = points - points.mean(0)  # Centering reduces the distances' rounding error.
    fits = [_run_lloyd(points, _initialize_centers(points, cluster_count, rng)) for _ in range(RESTART_COUNT)]
    _, clusters = min(fits, key=lambda fit: fit[0])
    return clusters


def _initialize_centers(points: Tensor, cluster_count: int, rng: Generator) -> Tensor:
    """Greedy k-means++: sample candidates by squared distance, and add the one of least inertia."""
    candidate_count = 2 + int(math.log(cluster_count))
    uniforms = torch.rand(cluster_count, candidate_count, generator=rng).to(points.device)
    squared_norms = points.square().sum(1)
    min_distances = (4 * squared_norms.max()).expand(len(points))  # An upper bound.
    center_indices = []
    for uniform in uniforms:
        cumulative = min_distances.cumsum(0)
        indices = torch.searchsorted(cumulative, uniform * cumulative[-1])
        indices.clamp_max_(len(points) - 1)
        norm_sums = squared_norms[indices, None] + squared_norms
        distances = torch.addmm(norm_sums, points[indices], points.T, alpha=-2)
        distances = distances.clamp_min_(0).minimum(min_distances)
        best = distances.sum(1).argmin(0, keepdim=True)
        min_distances = distances[best][0]
        center_indices.append(indices[best])
    return points[torch.cat(center_indices)]


def _run_lloyd(points: Tensor, centers: Tensor) -> tuple[float, Tensor]:
    """Return the inertia minus the points' constant squared norms, and the cluster indices."""
    previous_clusters = None
    for _ in range(MAX_ITERATIONS):
        squared_norms = centers.square().sum(1)
        distances, clusters = torch.addmm(squared_norms, points, centers.T, alpha=-2).min(1)
        if previous_clusters is not None and clusters.equal(previous_clusters):
            break
        sizes = clusters.bincount(minlength=len(centers))[:, None]
        means = torch.zeros_like(centers).index_add_(0, clusters, points) / sizes
        centers = means.where(sizes > 0, centers)
        previous_clusters = clusters
    return distances.sum().item(), clusters
